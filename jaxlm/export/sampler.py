"""The whole sampler as one function, for any batch size and prompt length.

Layers never meet those two sizes, which are symbols while it is exported. The
model is mapped over the rows, and reads a prompt in chunks of one length.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm.core import passes, tree
from jaxlm.decoding import checks, sampling, session, steps
from jaxlm.inference.language_model import LanguageModel
from jaxlm.shapes import Tree

PLATFORMS = ('cpu', 'cuda', 'tpu')
# Besides the weights: each input's dtype, and its shape in symbols.
INPUTS = {
  'inp': (np.int32, 'batch, n'),
  'length': (np.int32, ''),
  'top_k': (np.int32, ''),
  'top_p': (np.float32, ''),
  'temperature': (np.float32, ''),
  'seed': (np.int32, ''),
  'prompt_lengths': (np.int32, 'batch'),
  'repetition_penalty': (np.float32, ''),
}
_CHUNK = 32
_DEFAULT_MAX_LEN = 2048


class Sampler:
  """Maps weights and INPUTS to [batch, max_len] new tokens.

  The first `length` columns count. A row repeats its end token once it has
  one. For a bad request, every entry is -1 - i, and `faults[i]` says why.
  """

  def __init__(self, lm: LanguageModel, max_len: int | None = None) -> None:
    self._lm, self._model = lm, lm.model('predict')
    window = checks.window_size(self._model)
    if max_len is not None and not 2 <= max_len <= window:
      raise ValueError(f'max_len is from 2 to {window} here, not {max_len}.')
    if lm.takes_source and not tree.unwrap(self._model).masks_source_padding:
      raise ValueError(
        'To take a source of any length, an export pads it, and this model '
        'does not set masks_source_padding.'
      )
    trained = (lm.max_len or checks.NO_LIMIT) + (not lm.has_start_token)
    self.max_len = max_len or min(trained, _DEFAULT_MAX_LEN)
    self.weights = jax.device_get(tl.named(self._model))
    self._state = jax.device_get(self._model.state)
    width = self.max_len * lm.takes_source
    capacity = session.capacity(self._model, self.max_len + 1, width)
    self._context = functools.partial(
      tl.Context, dtype=lm.dtype, capacity=capacity
    )
    self.faults = list(self._rules(0, sampling.Sampling(), np.ones(1), 1, True))

  def _rules(
    self,
    length: Any,
    settings: sampling.Sampling,
    n: Any,
    width: Any,
    fits: Any,
  ) -> dict[str, Any]:
    """What a request must keep to, and whether one with `n` ids a row does."""
    lm, size = self._lm, self.max_len
    shortest = int(not lm.has_start_token)
    used = 0 if lm.takes_source else n.max()
    is_valid = jnp.array([length >= 0, *settings.valid().values()]).all()
    return {
      'Expected length, top_k and temperature of 0 or more, top_p from 0 to 1, '
      'and repetition_penalty above 0.': is_valid,
      f'A prompt has from {shortest} to as many tokens as inp has columns.': (
        (n.min() >= shortest) & (n.max() <= width)
      ),
      f'A row may have at most {size} tokens, with room for a new one.': (
        (n.max() <= size) & (jnp.maximum(length, 1) <= size - used)
      ),
      'An id is outside the vocabulary.': fits,
    }

  def __call__(
    self,
    weights: dict[str, Array],
    inp: Array,
    length: Array,
    top_k: Array,
    top_p: Array,
    temperature: Array,
    seed: Array,
    prompt_lengths: Array,
    repetition_penalty: Array,
  ) -> Array:
    lm, size = self._lm, self.max_len
    with passes.scratch():
      tree.assign(self._model, 'weights', weights)
      nested = self._model.weights
    settings = sampling.Sampling(repetition_penalty, temperature, top_k, top_p)
    valid = jnp.arange(size) < prompt_lengths[:, None]
    ids = inp.take(jnp.arange(size), axis=1, mode='clip') * valid
    sources = ids[:, None] if lm.takes_source else None
    # A two-input model's own row has nothing but its start token.
    n_own = prompt_lengths * (not lm.takes_source)
    logits, state, fits = self._prefill(nested, ids, n_own, sources)

    def feed_row(state: Tree, token: Array, source: Any) -> tuple[Array, Tree]:
      feed = steps.feeder(self._model, nested, source, self._context())
      logits, state = feed(state, token[None])
      return logits[0], state

    vocab = np.arange(logits.shape[1])
    unknown = checks.unknown_ids(lm.tokenizer, len(vocab), lm.end_tokens)
    rules = steps.SamplingConfig(
      settings, np.isin(vocab, unknown), np.isin(vocab, lm.end_tokens)
    )
    is_own = jnp.arange(size) < n_own[:, None]
    rows = jnp.arange(inp.shape[0])[:, None]
    seen = jnp.zeros(logits.shape, bool).at[rows, ids].max(is_own)
    held = self._rules(
      length, settings, prompt_lengths, inp.shape[1], fits.all()
    )
    verdicts = jnp.array(list(held.values()))
    hashes = sampling.prompt_hashes(ids, valid)
    repeats = jnp.tril(hashes[:, None] == hashes, -1).sum(1)
    keys = sampling.row_keys(seed, hashes, repeats)
    progress = steps.SamplingState(keys, seen, jnp.full_like(n_own, length))
    first, progress = steps.pick(logits, progress, rules)
    _, rest, _ = steps.sample(
      functools.partial(jax.vmap(feed_row), source=sources),
      (state, first, progress),
      rules,
      (length - 1) * verdicts.all(),
      size - 1,
    )

    tokens = jnp.concatenate([first.tokens, rest.tokens], axis=1)
    is_end = jnp.asarray(rules.is_stop)[tokens]
    last = jnp.where(is_end.any(1), is_end.argmax(1), size)[:, None]
    tokens = tokens[rows, jnp.minimum(jnp.arange(size), last)]
    return jnp.where(verdicts.all(), tokens, -1 - verdicts.argmin())

  def _prefill(
    self, weights: Tree, ids: Array, lengths: Array, sources: Array | None
  ) -> tuple[Array, Tree, Array]:
    """Each row's logits and state, and whether its ids are in range."""
    pads = not tree.state_advances(self._model)
    chunk = _CHUNK if pads and sources is None else 1
    tokens = jnp.pad(ids, [(0, 0), (1, chunk)])  # After the start token.

    def read(start: Any, past: Any, row: Array, n: Array, source: Any) -> Any:
      logits, state, fits = past
      valid = (start + jnp.arange(chunk) <= n)[None]
      new_logits, new_state, aux = steps.prefill(
        self._model,
        weights,
        state,
        jax.lax.dynamic_slice_in_dim(row, start, chunk)[None],
        source,
        self._context(valid if pads else None),
      )
      if logits is not None:  # A short row may have nothing in this chunk.
        keep: Any = functools.partial(jnp.where, start > n)
        new_logits = keep(logits, new_logits)
        new_state = new_state if pads else jax.tree.map(keep, state, new_state)
      return new_logits[0], new_state, fits & aux.in_range()

    def read_all(start: Any, past: Any, axis: int | None = 0) -> Any:
      each = jax.vmap(read, (None, axis, 0, 0, 0))
      return each(start, past, tokens, lengths, sources)

    # The first chunk makes the caches, and so stands outside the loop.
    fresh = jax.tree.map(jnp.asarray, self._state)
    result = read_all(0, (None, fresh, True), axis=None)
    if sources is not None:
      return result
    n_chunks = jnp.minimum(lengths.max(), self.max_len) // chunk + 1
    return jax.lax.fori_loop(
      1, n_chunks, lambda i, past: read_all(i * chunk, past), result
    )
