"""One prefill, and then a compiled loop that updates the cache in place."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import hosts, sharding
from jaxlm import layers as tl
from jaxlm.decoding import sampling, steps
from jaxlm.kernels import hardware
from jaxlm.layers import printing, tree
from jaxlm.shapes import Tree

_MAX_STEPS = 256  # In one call of the compiled loop.
_MIN_CAPACITY = 256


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


def capacity(model: tl.Layer, length: int) -> int | None:
  """A cache size for `length` tokens, if it is known to be enough.

  A layer of the user's own might give attention more positions than tokens.
  """
  is_known = tree.is_built_in(model) and takes_padding(model)
  return length if is_known and length < (tl.max_len(model) or 0) else None


def _prefill(model: tl.Layer, *args: Any) -> tuple[Array, Tree, Any]:
  logits, state, notes = steps.prefill(model, *args)
  # The loop donates the state, so it must share no buffer with the model's.
  return logits, jax.tree.map(jnp.copy, state), notes


def _steps(
  model: tl.Layer,
  weights: Tree,
  start: tuple[Tree, steps.Drawn, steps.Cursor],
  inputs: tuple[Array | None, tl.Context],
  rules: steps.Rules,
  n_steps: Array,
) -> Any:
  feed = steps.feeder(model, weights, *inputs)
  return steps.draw(feed, start, rules, n_steps, _MAX_STEPS)


_pick = jax.jit(steps.pick, static_argnums=3)


class Session:
  """A batch of prompts that has been fed to a model, which is left unchanged.

  Args:
    model: In predict mode. Decoding goes on from its state.
    prompts: Rows of ids, each with its start token.
    source: The first input of a two-input model.
    dtype: The dtype of matrix products.
    length: If given, no row will grow longer, so the cache may be small.
  """

  def __init__(
    self,
    model: tl.Layer,
    prompts: Sequence[Any],
    source: np.ndarray | None = None,
    dtype: Any = None,
    length: int | None = None,
  ) -> None:
    while isinstance(model, tl.Accelerate):
      model = model.sublayer
    if (_prefill,) not in model.programs:
      _require_no_training_layers(model)
    self.model, self.weights = model, sharding.put(model.weights, None)
    self._mesh = sharding.mesh_of(self.weights)
    size = None
    if length is not None:
      length += 0 if source is None else source.shape[1]  # Some join the two.
      size = capacity(model, max(_MIN_CAPACITY, 1 << (length - 1).bit_length()))
    plain = tl.Context(dtype=dtype, capacity=size)

    longest, padded = max(map(len, prompts)), takes_padding(model)
    tokens, valid = pad(prompts, bucket(longest) if padded else longest)
    context = dataclasses.replace(plain, valid=valid if padded else None)
    tokens, source, context = sharding.shard_batch(
      (tokens, source, context), self._mesh
    )
    self.inputs = jax.device_put(source), plain
    self.logits, self.state, notes = self.program(_prefill)(
      self.weights, model.state, tokens, source, context
    )
    notes.enforce()
    if np.isnan(hosts.fetch(self.logits)).any():
      raise FloatingPointError('The model gives NaN; its weights are broken.')
    self.vocab_size = self.logits.shape[1]

  def program(
    self, function: Callable[..., Any], *static: Any, **options: Any
  ) -> Any:
    """`function(model, *static, ...)`, compiled, and kept with the model."""
    programs, key = self.model.programs, (function, *static)
    if key not in programs:
      bound = functools.partial(function, self.model, *static)
      programs[key] = hardware.jit(bound, **options)
    return programs[key]

  def masks(
    self, ban: Collection[int], stop: Collection[int]
  ) -> tuple[np.ndarray, np.ndarray]:
    """Which ids are banned, and which finish a row."""
    if (is_banned := _members(ban, self.vocab_size)).all():
      raise ValueError('Every id is banned.')
    return is_banned, _members(stop, self.vocab_size)

  def sample(
    self,
    settings: sampling.Sampling,
    keys: np.ndarray,
    counts: Sequence[int] | np.ndarray,
    stop: Collection[int] = (),
    ban: Collection[int] = (),
    seen: Sequence[Any] = (),
    latency: float = 0.5,
    n_top: int | None = None,
  ) -> Iterator[steps.Drawn]:
    """Yields [batch, steps] blocks until every row has stopped or has enough.

    Args:
      settings: How to choose each token.
      keys: uint32[batch, 2]. Token i of a row uses its key plus (0, i).
      counts: How many tokens each row wants; any more in a block are garbage.
      stop: Ids that finish a row.
      ban: Ids that are never chosen.
      seen: The ids of each row that the repetition penalty starts with.
      latency: Roughly the seconds that one block may take.
      n_top: If given, blocks have log-probabilities and so many alternatives.
    """
    was_seen = np.zeros(self.logits.shape, bool)
    for row, ids in zip(was_seen, seen, strict=False):
      row[:] = _members(ids, self.vocab_size)
    rules = jax.device_put(steps.Rules(settings, *self.masks(ban, stop)))
    rows = keys, was_seen, np.asarray(counts, np.int32)
    rows = sharding.shard_batch(jax.device_put(rows), self._mesh)
    n_top = n_top and min(n_top, self.vocab_size)
    # The first token does not wait for the loop to compile.
    drawn, cursor = _pick(self.logits, steps.Cursor(*rows), rules, n_top)
    yield jax.tree.map(np.array, hosts.fetch(drawn))

    program, start = (
      self.program(_steps, donate_argnums=1),
      (self.state, drawn, cursor),
    )
    n_steps = 1
    while True:
      began = time.perf_counter()
      n, drawn, start = program(
        self.weights, start, self.inputs, rules, np.int32(n_steps)
      )
      if n := int(n):
        seconds = time.perf_counter() - began
        yield jax.tree.map(lambda x, n=n: x[:, :n], hosts.fetch(drawn))
      if n < n_steps:
        return
      n_steps = int(np.clip(latency * n / seconds, 1, _MAX_STEPS))
      n_steps = hosts.gather(n_steps)[0]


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
