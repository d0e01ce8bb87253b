"""Prompts that a model has read: their logits, and a cache to go on from."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array

from jaxlm import hosts, sharding
from jaxlm import layers as tl
from jaxlm.core import printing, tree
from jaxlm.decoding import steps
from jaxlm.kernels import hardware
from jaxlm.shapes import Tree, power_of_two
from jaxlm.transforms.output_layer import has_weights, is_serial, replace_head

_MIN_CAPACITY = 256
CHUNK = 2048  # Tokens that are read at once, if a row cannot be read whole.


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
  rounded = max(16, power_of_two(length))
  if length > 128 and length <= rounded * 3 // 4:
    rounded = rounded * 3 // 4
  return max(length, min(rounded, limit or rounded))


def pad(rows: Sequence[Any], length: int) -> tuple[np.ndarray, np.ndarray]:
  """Rows of ids as one array with zeros at the right, and where it is real."""
  valid = np.arange(length) < np.array([len(row) for row in rows])[:, None]
  ids = np.zeros(valid.shape, np.int32)
  ids[valid] = np.concatenate(rows)
  return ids, valid


def pad_sources(
  model: tl.Layer, rows: Sequence[Any], length: int = 0
) -> np.ndarray:
  length = max(length, *map(len, rows))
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


def reads_whole(model: tl.Layer) -> bool:
  """Whether a model in predict mode can take a long row in bounded memory.

  That needs a limit to its length, and an output layer that can run apart.
  """
  heads: list[tl.Layer] = []
  replace_head(model if is_serial(model) else tl.Serial(model), heads.append)
  return bool(tl.max_len(model)) and has_weights(heads[0])


def _memory(n_devices: int) -> int:
  """The bytes that so many devices have. CPU devices share the host's."""
  if stats := jax.local_devices()[0].memory_stats():
    return stats['bytes_limit'] * n_devices
  return psutil.virtual_memory().total * jax.process_count()


def _prefill(model: tl.Layer, *args: Any) -> tuple[Array, Tree, Any]:
  logits, state, aux = steps.prefill(model, *args)
  # The loop donates the state, so it must share no buffer with the model's.
  return logits, jax.tree.map(jnp.copy, state), aux


@jax.jit
def _take(values: Tree, places: Array) -> Tree:
  return jax.tree.map(lambda x: x[places], values)


@functools.partial(jax.jit, donate_argnums=0)
def _replace(old: Tree, new: Tree, places: Array) -> Tree:
  """Copies a row at a time, since few rows change and each is large."""
  slots = jnp.argsort(places < 0)

  def move(i: Array, old: Tree) -> Tree:
    slot = slots[i]
    return jax.tree.map(lambda a, b: a.at[slot].set(b[places[slot]]), old, new)

  return jax.lax.fori_loop(0, (places >= 0).sum(), move, old)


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
      size = capacity(model, max(_MIN_CAPACITY, power_of_two(length)))
    self._context = tl.Context(dtype=dtype, capacity=size)

    longest, padded = max(map(len, prompts)), takes_padding(model)
    if longest <= CHUNK or reads_whole(model):
      chunk = total = bucket(longest) if padded else longest
    else:
      chunk, total = CHUNK, longest + -longest % CHUNK * padded
    tokens, valid = pad(prompts, total)
    self._source, self.state = self.shard(source), model.state
    for start in range(0, total, chunk):
      ids, real = (x[:, start : start + chunk] for x in (tokens, valid))
      context = dataclasses.replace(
        self._context, valid=real if padded else None
      )
      ids, context = self.shard((ids, context))
      logits, self.state, aux = self.program(_prefill)(
        self.weights, self.state, ids, self._source, context
      )
      aux.enforce()
      if start:  # A shorter row may have ended before this chunk.
        logits = jnp.where(self.shard(real[:, :1]), logits, self.logits)
      self.logits: Array = logits
    if np.isnan(hosts.fetch(self.logits)).any():
      raise FloatingPointError('The model gives NaN; its weights are broken.')
    self.vocab_size = self.logits.shape[1]

  @property
  def inputs(self) -> tuple[Array | None, tl.Context]:
    return self._source, self._context

  def shard(self, rows: Tree) -> Tree:
    """Puts [batch, ...] arrays where the model's programs expect them."""
    return sharding.shard_batch(sharding.put(rows, None), self._mesh)

  def require_memory(self, n_rows: int, what: str, extra: int = 0) -> None:
    """Refuses more rows like these, with `extra` bytes each, than can fit."""
    # Sampling makes several arrays as large as the logits.
    arrays = jax.tree.leaves([self.state, [self.logits] * 4])
    each = sum(np.size(x) * jnp.result_type(x).itemsize for x in arrays)
    needed = n_rows * (each // len(self.logits) + extra)
    if needed > (there := _memory(self._mesh.size if self._mesh else 1)):
      raise ValueError(
        f'{what} needs {needed / 2**30:,.1f} GiB for its caches, and there are '
        f'{there / 2**30:,.1f}. Lower it, or ask for fewer tokens.'
      )

  def select(self, places: np.ndarray, keeps: bool) -> 'Session':
    """A session of the rows at `places`; unless it `keeps`, this is spent."""
    twin = copy.copy(self)
    if not np.array_equal(places, range(len(self.logits))):
      twin._rows = _take(self._movable(), self.shard(places))
    elif keeps:
      twin._rows = hardware.copy(self._rows)
    return twin

  def replace(self, other: 'Session', places: np.ndarray) -> None:
    """Row i becomes the other's row `places[i]`, unless that is -1."""
    self._rows = _replace(self._rows, other._movable(), places)

  @property
  def _rows(self) -> Tree:
    return self.logits, self.state, self._source

  @_rows.setter
  def _rows(self, values: Tree) -> None:
    self.logits, self.state, self._source = values

  def _movable(self) -> Tree:
    for x in jax.tree.leaves(self.state):
      if x.shape[:1] != self.logits.shape[:1]:
        raise ValueError(
          f"A layer's cache has an array of shape {x.shape}, which does not "
          f'begin with the {len(self.logits)} rows. Put the batch axis first, '
          'or pass batch_size=1.'
        )
    return self._rows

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
