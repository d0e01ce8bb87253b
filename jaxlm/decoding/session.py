"""One prefill, and then a compiled loop that updates the cache in place."""

import functools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm import sharding
from jaxlm.decoding import sampling
from jaxlm.kernels import hardware
from jaxlm.layers import printing, tree
from jaxlm.shapes import Tree

_MAX_STEPS = 256  # In one call of the compiled loop.


def as_ids(ids: Any, what: str) -> np.ndarray:
  """Checks for integers that survive the trip to the device."""
  ids = np.asarray(ids)
  if ids.size and ids.dtype.kind not in 'iu':
    raise ValueError(f'{what} must be integer ids, not {ids.dtype}.')
  if ids.size and not 0 <= ids.min() <= ids.max() < 2**31:
    worst = ids.min() if ids.min() < 0 else ids.max()
    raise ValueError(f'{what}: id {worst} is outside the vocabulary.')
  return ids.astype(np.int32)


def bucket(length: int, limit: int | None = None) -> int:
  """Rounds a length up, so that few shapes are ever compiled."""
  rounded = max(16, 1 << (length - 1).bit_length())
  if length > 128 and length <= rounded * 3 // 4:
    rounded = rounded * 3 // 4
  return max(length, min(rounded, limit or rounded))


def pad(rows: Sequence[Any], length: int) -> tuple[np.ndarray, np.ndarray]:
  """Rows of ids as one array with zeros at the right, and where it is real."""
  valid = np.arange(length) < np.array([len(row) for row in rows])[:, None]
  ids = np.zeros(valid.shape, np.int32)
  ids[valid] = np.concatenate(rows)
  return ids, valid


def pad_sources(model: tl.Layer, rows: Sequence[Any]) -> np.ndarray:
  length = max(map(len, rows))
  if tree.unwrap(model).masks_source_padding:
    length = bucket(length, tl.max_len(model))
  return pad(rows, length)[0]


def takes_padding(model: tl.Layer) -> bool:
  """False if a layer keeps state as Trax's do, which padding might advance."""
  return not tl.named(model, 'state')


def run_model(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, Any]:
  """Gives the logits, new state and notes of a one- or two-input model."""
  inputs = tokens if source is None else (source, tokens)
  outputs, state, notes = model.apply(inputs, weights, state, context=context)
  logits = outputs[0] if model.n_out > 1 else outputs
  return logits.astype(jnp.float32), state, notes


class _Cursor(NamedTuple):
  """What changes from one step to the next."""

  state: Tree
  logits: Array  # [batch, vocab], for the next token.
  keys: Array  # [batch, 2]; the second word counts the row's tokens.
  seen: Array  # [batch, vocab]
  remaining: Array  # [batch], the tokens that each row still wants.


def _prefill(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, Any]:
  logits, state, notes = run_model(
    model, weights, state, tokens, source, context
  )
  last = jnp.ravel(context.count(tokens.shape[1])) - 1
  # The loop donates the state, so it must share no buffer with the model's.
  state = jax.tree.map(jnp.copy, state)
  return logits[jnp.arange(len(logits)), last], state, notes


def _steps(
  model: tl.Layer,
  weights: Tree,
  cursor: _Cursor,
  fixed: tuple[Array | None, tl.Context, sampling.Sampling, Array, Array],
  n_steps: Array,
) -> tuple[Array, Array, _Cursor]:
  source, context, settings, is_banned, is_stop = fixed

  def unfinished(carry: tuple[Array, Array, _Cursor]) -> Array:
    i, _, cursor = carry
    return (i < n_steps) & (cursor.remaining.max() > 0)

  def step(carry: tuple[Array, Array, _Cursor]) -> tuple[Array, Array, _Cursor]:
    i, tokens, (state, logits, keys, seen, remaining) = carry
    logits = sampling.penalise(logits, seen, settings.repetition_penalty)
    token = sampling.choose(
      jnp.where(is_banned, -jnp.inf, logits), keys, settings
    )
    # Finished rows run on. Nothing reads them, so their notes do not matter.
    logits, state, _ = run_model(
      model, weights, state, token[:, None], source, context
    )
    cursor = _Cursor(
      state,
      logits[:, 0],
      keys + jnp.array([0, 1], jnp.uint32),
      seen | (token[:, None] == jnp.arange(seen.shape[1])),
      jnp.where(is_stop[token], 0, remaining - 1),
    )
    return i + 1, tokens.at[:, i].set(token), cursor

  tokens = jnp.zeros((len(cursor.logits), _MAX_STEPS), jnp.int32)
  return jax.lax.while_loop(unfinished, step, (jnp.int32(0), tokens, cursor))


class Session:
  """A batch of prompts that has been fed to a model, which is left unchanged.

  Args:
    model: In predict mode. Decoding goes on from its state.
    prompts: Rows of ids, each with its start token.
    source: The first input of a two-input model.
    dtype: The dtype of matrix products.
  """

  def __init__(
    self,
    model: tl.Layer,
    prompts: Sequence[Any],
    source: np.ndarray | None = None,
    dtype: Any = None,
  ) -> None:
    while isinstance(model, tl.Accelerate):
      model = model.sublayer
    if 'prefill' not in model.programs:
      _require_no_training_layers(model)
      model.programs['prefill'] = hardware.jit(
        functools.partial(_prefill, model)
      )
      model.programs['steps'] = hardware.jit(
        functools.partial(_steps, model), donate_argnums=1
      )
    self._steps = model.programs['steps']
    self._mesh = sharding.mesh_of(model.weights)
    self._weights = jax.device_put(model.weights)
    self._context = tl.Context(dtype=dtype)

    length = max(map(len, prompts))
    padded = takes_padding(model)
    tokens, valid = pad(prompts, bucket(length) if padded else length)
    context = tl.Context(valid if padded else None, dtype=dtype)
    tokens, self._source, context = sharding.shard_batch(
      (tokens, source, context), self._mesh
    )
    self._logits, self.state, notes = model.programs['prefill'](
      self._weights, model.state, tokens, self._source, context
    )
    notes.enforce()
    if np.isnan(self._logits).any():
      raise FloatingPointError('The model gives NaN; its weights are broken.')
    self.vocab_size = self._logits.shape[1]

  def sample(
    self,
    settings: sampling.Sampling,
    keys: np.ndarray,
    counts: Sequence[int] | np.ndarray,
    stop: Collection[int] = (),
    ban: Collection[int] = (),
    seen: Sequence[Any] = (),
    latency: float = 0.5,
  ) -> Iterator[np.ndarray]:
    """Yields [batch, steps] blocks until every row has stopped or has enough.

    Args:
      settings: How to choose each token.
      keys: uint32[batch, 2]. Token i of a row uses its key plus (0, i).
      counts: How many tokens each row wants; any more in a block are garbage.
      stop: Ids that finish a row.
      ban: Ids that are never chosen.
      seen: The ids of each row that the repetition penalty starts with.
      latency: Roughly the seconds that one block may take.
    """
    batch, vocab_size = self._logits.shape
    was_seen = np.zeros((batch, vocab_size), bool)
    for row, ids in zip(was_seen, seen, strict=False):
      row[:] = _members(ids, vocab_size)
    is_banned = _members(ban, vocab_size)
    if is_banned.all():
      raise ValueError('Every id is banned.')
    fixed = jax.device_put(
      (
        self._source,
        self._context,
        settings,
        is_banned,
        _members(stop, vocab_size),
      )
    )
    rows = keys, was_seen, np.asarray(counts, np.int32)
    rows = sharding.shard_batch(jax.device_put(rows), self._mesh)
    cursor = _Cursor(self.state, self._logits, *rows)

    n_steps = 1
    while True:
      start = time.perf_counter()
      n, tokens, cursor = self._steps(
        self._weights, cursor, fixed, np.int32(n_steps)
      )
      if n := int(n):
        seconds = time.perf_counter() - start
        yield np.asarray(tokens)[:, :n]
      if n < n_steps:
        return
      n_steps = int(np.clip(latency * n / seconds, 1, _MAX_STEPS))


def _require_no_training_layers(model: tl.Layer) -> None:
  """Such a layer would take each step for a whole sequence."""
  for path, layer in tree.walk(model):
    if layer.mode == 'train' and not isinstance(layer, tl.Dropout):
      raise ValueError(
        f'{printing.locate(layer, path)} is in train mode. '
        "Pass it the model's mode."
      )


def _members(ids: Collection[int], vocab_size: int) -> np.ndarray:
  return np.isin(np.arange(vocab_size), list(ids))
