"""A trained model with its tokenizer: logits, scores and generation."""

import functools
import operator
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Union

import jax
import numpy as np
import optax
from jax import Array

from jaxlm import hosts, sharding, tokenizers
from jaxlm import layers as tl
from jaxlm.checkpoints import Saved, Stored
from jaxlm.data.preparing import token_id
from jaxlm.decoding import (
  Beam,
  Completion,
  Generator,
  Sampling,
  checks,
  session,
  steps,
)
from jaxlm.decoding.checks import Prompt
from jaxlm.decoding.rows import window_at
from jaxlm.kernels import hardware
from jaxlm.layers import files, modes, quantising
from jaxlm.layers.errors import Bound
from jaxlm.shapes import ShapeDtype, power_of_two, splice_signatures

ModelFn = Callable[..., tl.Layer]
Stop = Collection[int | str] | int | str | None
Draft = Union['LanguageModel', Literal['lookup'], None]
_DRAFT_LENGTH = 7
_SCORED_AT_ONCE = 2048  # Tokens; it bounds the memory that logits take.


class Attribution(NamedTuple):
  code: Any
  perplexity: float  # Of the text after the code.
  probability: float  # Of the code, given the text and a uniform prior.


class LanguageModel:
  """Any model that maps ids to logits, ready to use.

  For a two-input model, a prompt is the source.

  Args:
    model_fn: Builds the layers, given `mode`.
    weights: A layer that has them, or anything that `init_from_file` reads.
    tokenizer: Anything that `tokenizers.load` takes. Without one, use ids.
    dtype: Of matrix products: 'float32', 'bfloat16' or 'auto'.
    mesh: Sizes such as 'data=2,model=4'; by default, one device.
    end_tokens: The ids that end a text; by default the tokenizer's, if any.
    control_codes: Ids that open a text, besides the tokenizer's.
    quantize: 'int8' holds the large matrices in 8 bits.
  """

  def __init__(
    self,
    model_fn: ModelFn,
    weights: tl.Layer | Saved | str | os.PathLike[str],
    tokenizer: tokenizers.Source | None = None,
    dtype: Any = 'float32',
    mesh: sharding.MeshLike = None,
    end_tokens: Sequence[int] | None = None,
    control_codes: Sequence[int] = (),
    quantize: str | None = None,
  ) -> None:
    self.quantize = quantising.checked(quantize)
    self.tokenizer = None if tokenizer is None else tokenizers.load(tokenizer)
    if end_tokens is None:
      end = self.tokenizer.end_token if self.tokenizer else None
      end_tokens = [] if end is None else [end]
    self.end_tokens = list(end_tokens)
    self.control_codes, self._leads = list(control_codes), set(control_codes)
    if own := self.tokenizer:
      named = (int(own.encode(name)[0]) for name in own.control_codes)
      self.control_codes += [i for i in named if i not in control_codes]
      self._leads = {*self.control_codes, *own.encode('').tolist()}  # And <s>.
    self._model_fn, self.dtype = model_fn, hardware.compute_dtype(dtype)
    self._held_as = None  # The dtype of the matrices, if it is not their own.
    mesh = None if mesh is None else sharding.make_mesh(mesh)
    self._eval = model_fn(mode='eval')
    checks.require_shift(self._eval)
    if isinstance(weights, tl.Layer):
      modes.adopt(self._eval, weights)
    elif isinstance(weights, Saved):
      if any(isinstance(w, Stored) for w in jax.tree.leaves(weights.weights)):
        self._held_as = self.dtype
      files.load(
        self._eval, weights, 'the checkpoint', mesh=mesh, dtype=self._held_as
      )
    else:
      self._eval.init_from_file(weights)
    if quantize:
      quantising.quantise(self._eval)
    if mesh is not None:
      tl.place(self._eval, mesh)
    self._mesh = sharding.mesh_of(self._eval.weights)
    self.takes_text = self.tokenizer is not None
    self.takes_source = self._eval.n_in > 1
    self.has_start_token = checks.has_start_token(self._eval)
    decoder = model_fn(mode='predict')
    self.max_len = tl.max_len(decoder)
    self._window = checks.window_size(decoder)

  def model(self, mode: str = 'eval') -> tl.Layer:
    """New layers with these weights. Output t predicts token t, as in Trax."""
    model = self._model_fn(mode=mode)
    one_token = splice_signatures([ShapeDtype((1, 1), 'int32')] * model.n_in)
    signature = one_token if mode == 'predict' else None
    dtype = None if mode == 'train' else self._held_as
    if self.quantize:
      quantising.adopt(model, self._eval, signature)
    else:
      modes.adopt(model, self._eval, signature, dtype)
    return model

  def logits(self, tokens: Any, source: Any = None) -> Array:
    """[batch, length] ids -> logits, in which row t predicts token t + 1."""
    tokens = session.as_ids(tokens, 'tokens')
    if tokens.ndim != 2 or not tokens.size:
      raise ValueError(f'Expected [batch, length] ids, not {tokens.shape}.')
    length = tokens.shape[1]
    if length >= self._window:
      raise ValueError(
        f'{length} tokens{" and the start token" * self.has_start_token} do '
        f'not fit in max_len={self.max_len}.'
      )
    sources = self._sources(source, len(tokens))
    logits = self._run(self._logits, list(tokens), sources, length + 1)
    return logits[:, 1 : length + 1]

  def score(
    self, texts: Sequence[Prompt], source: Sequence[Prompt] | None = None
  ) -> list[np.ndarray]:
    """The log-probability of each token of each text or list of ids.

    Without a start token, the first has none. Past max_len, a token gets the
    context that `generate` would give it.
    """
    rows = [checks.encode(t, self.tokenizer) for t in checks.listed(texts)]
    sources, window = self._sources(source, len(rows)), self._window
    kept = window // 2
    # (row, where the window starts, how many of its tokens are only context)
    jobs = [
      (i, start, kept if start else int(not self.has_start_token))
      for i, row in enumerate(rows)
      for start in range(
        0, max(len(row) - kept, min(len(row), 1)), window - kept
      )
    ]
    by_length: dict[int, list[tuple[int, int, int]]] = {}
    for i, start, skip in jobs:
      length = session.bucket(min(len(rows[i]) - start, window), window)
      by_length.setdefault(length, []).append((i, start, skip))

    scores = [np.zeros(len(row), np.float32) for row in rows]
    for length, group in by_length.items():
      size = min(max(_SCORED_AT_ONCE // length, 1), power_of_two(len(group)))
      for first in range(0, len(group), size):
        batch = group[first : first + size]
        batch += batch[-1:] * (size - len(batch))  # One shape for all.
        pieces = [
          window_at(rows[i], start, window, self._leads)
          for i, start, _ in batch
        ]
        picked = sources and [sources[i] for i, _, _ in batch]
        results = hosts.fetch(
          self._run(self._log_probs, pieces, picked, length)
        )
        for (i, start, skip), piece, result in zip(
          batch, pieces, results, strict=True
        ):
          new = result[skip : len(piece)]
          scores[i][start + skip : start + len(piece)] = new
    return [row[not self.has_start_token :] for row in scores]

  def attribute(
    self, text: Prompt, codes: Sequence[int | str] | None = None
  ) -> list[Attribution]:
    """Ranks control codes, by default the model's, by their fit to a text."""
    ids = checks.encode(text, self.tokenizer)
    codes = self.control_codes if codes is None else checks.listed(codes)
    if self.tokenizer is not None:
      if isinstance(text, str):  # The code takes the place of any <s>.
        ids = ids[len(self.tokenizer.encode('')) :]
      codes = [token_id(self.tokenizer, code) for code in codes]
    if not len(ids) or not codes:
      raise ValueError(
        'Attribution needs a text, and a model or a call with control codes.'
      )
    scores = self.score([np.append(code, ids) for code in codes])
    totals = np.array([row[-len(ids) :].sum(dtype=float) for row in scores])
    shares = np.exp(totals - np.logaddexp.reduce(totals))
    return [
      Attribution(
        self.tokenizer.decode([int(codes[i])]) if self.tokenizer else codes[i],
        float(np.exp(-totals[i] / len(ids))),
        float(shares[i]),
      )
      for i in np.argsort(-totals, kind='stable')
    ]

  def generate(
    self,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int] = 100,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    stop: Stop = None,
    ban: Collection[int] = (),
    draft: Draft = None,
    *,
    seed: int = 0,
    logprobs: int | None = None,
    draft_length: int = _DRAFT_LENGTH,
    batch_size: int | None = None,
    on_result: Callable[[int, Any], object] = lambda index, result: None,
  ) -> list[Any]:
    """Continues each string with a string, and each list of ids with ids.

    Args:
      prompts: Of any lengths. A result does not depend on the other prompts,
        except that repeats of one prompt get different samples.
      max_new_tokens: The most that a row gets, or a list with each row's. It
        may exceed max_len.
      temperature: 0 is greedy.
      top_k: Samples from this many of the likeliest tokens; 0 for all.
      top_p: Samples from the fewest tokens that have this probability.
      repetition_penalty: Above 1, makes the row's earlier tokens less likely.
      stop: Ids or strings that end a row. They are left out of the result.
        None means the model's end tokens.
      ban: Ids that are never sampled.
      draft: Guesses tokens, so that one pass may give several: a cheaper model,
        or 'lookup' for repeats in the text so far. It changes a result only
        as rounding may.
      seed: The same one gives the same samples.
      logprobs: If given, each result is a Completion, which lists its tokens
        with their log-probabilities and this many of the likeliest ids.
      draft_length: How many tokens are guessed at a time.
      batch_size: How many rows run at once; by default 32 for each device that
        the batch is split over. A row that ends hands its place to the next.
      on_result: Gets each prompt's index and result, in order, when it is done.
    """
    prompts = checks.listed(prompts)
    wanted = checks.limits(max_new_tokens, len(prompts))
    found = [Completion('' if isinstance(p, str) else [], []) for p in prompts]
    results: list[Any] = []

    def report() -> None:
      while (i := len(results)) < len(prompts) and not wanted[i]:
        results.append(found[i].output if logprobs is None else found[i])
        on_result(i, results[i])

    for row, new in self._generator(
      prompts,
      tuple(wanted),
      Sampling(repetition_penalty, temperature, top_k, top_p),
      self._stops(stop),
      ban,
      seed,
      n_top=logprobs,
      batch_size=batch_size,
      draft=self._guesser(draft),
      n_guesses=draft_length,
    ):
      found[row.index] = Completion(*map(operator.iadd, found[row.index], new))
      wanted[row.index] = row.wanted
      report()
    report()
    return results

  def stream(
    self,
    prompt: Prompt,
    max_new_tokens: int | None = 100,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    stop: Stop = None,
    ban: Collection[int] = (),
    draft: Draft = None,
    *,
    seed: int = 0,
    logprobs: int | None = None,
    draft_length: int = _DRAFT_LENGTH,
  ) -> Iterator[Any]:
    """Yields what `generate` would give for one prompt, a piece at a time.

    No piece splits a character. With `max_new_tokens=None` there is no end.
    """
    settings = Sampling(repetition_penalty, temperature, top_k, top_p)
    for _, new in self._generator(
      [prompt],
      checks.limits(max_new_tokens, 1),
      settings,
      self._stops(stop),
      ban,
      seed,
      latency=0.03,
      n_top=logprobs,
      draft=self._guesser(draft),
      n_guesses=draft_length,
    ):
      if any(new):
        yield new.output if logprobs is None else new

  def beam_search(
    self,
    prompts: Sequence[Prompt],
    n_beams: int = 4,
    max_new_tokens: int = 100,
    length_penalty: float = 1.0,
    stop: Collection[int] | int | None = None,
    ban: Collection[int] = (),
  ) -> list[list[Beam]]:
    """For each prompt, its best (continuation, log-probability) pairs.

    They rank by log-probability over length ** `length_penalty`, best first.
    Both count the end token, which the continuation leaves out. The other
    arguments are those of `generate`, except that `stop` takes only ids.
    """
    return self._generator.beam_search(
      checks.listed(prompts),
      n_beams,
      max_new_tokens,
      length_penalty,
      self._stops(stop),
      ban,
    )

  def _guesser(self, draft: Draft) -> Any:
    if isinstance(draft, LanguageModel):
      if draft._mesh != self._mesh:
        raise ValueError("Load the draft with the model's own mesh.")
      return draft._generator
    if draft not in (None, 'lookup'):
      raise ValueError(
        f"draft is 'lookup' or a model from jaxlm.load, not {draft!r}."
      )
    return draft

  def _stops(self, stop: Stop) -> Collection[int | str]:
    if isinstance(stop, int | np.integer | str):
      return [stop]
    return self.end_tokens if stop is None else stop

  @functools.cached_property
  def _generator(self) -> Generator:
    model = self._model_fn(mode='predict')
    if not modes.mirror(model, self._eval):
      model = self.model('predict')
    return Generator(model, self.tokenizer, self.dtype, self._leads)

  @functools.cached_property
  def _logits(self) -> Any:
    return hardware.jit(functools.partial(self._evaluate, False))

  @functools.cached_property
  def _log_probs(self) -> Any:
    return hardware.jit(functools.partial(self._evaluate, True))

  def _evaluate(
    self, picks: bool, weights: Any, state: Any, tokens: Array, source: Any
  ) -> Any:
    context = tl.Context(dtype=self.dtype)
    logits, _, notes = steps.run_model(
      self._eval, weights, state, tokens, source, context
    )
    size = logits.shape[-1]
    # The shift hides a row's last id from the embedding's own check.
    notes.watch(
      Bound(
        'The input',
        size,
        f'id {{value}} is outside the vocabulary of {size} ids.',
      ),
      tokens,
    )
    if picks:
      logits = -optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
    return logits, notes

  def _run(
    self, program: Any, rows: list[Any], sources: Any, length: int
  ) -> Array:
    """Pads at the right, which a causal model does not see."""
    tokens, _ = session.pad(rows, session.bucket(length, self._window))
    source = session.pad_sources(self._eval, sources) if sources else None
    batch = sharding.shard_batch((tokens, source), self._mesh)
    result, notes = program(self._eval.weights, self._eval.state, *batch)
    notes.enforce()
    return result

  def _sources(self, source: Any, n_rows: int) -> list[np.ndarray]:
    rows = [] if source is None else checks.listed(source)
    if len(rows) != n_rows * self.takes_source:
      raise ValueError(
        'A two-input model takes `source=` with a row for each target, and '
        'other models take none.'
      )
    return [checks.encode(row, self.tokenizer) for row in rows]
