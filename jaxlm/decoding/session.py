"""Prefill: the logits after some prompts, and the caches to go on from."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array

from jaxlm import hosts, shapes, sharding
from jaxlm import layers as tl
from jaxlm.core import cache, printing, tree
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.decoding import steps
from jaxlm.kernels import hardware
from jaxlm.layers.combinators import is_serial
from jaxlm.shapes import Tree, power_of_two
from jaxlm.transforms.output_layer import has_weights, replace_head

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
  tokens = np.concatenate(rows)
  ids = np.zeros((*valid.shape, *tokens.shape[1:]), np.int32)
  ids[valid] = tokens
  return ids, valid


def pad_sources(model: tl.Layer, rows: Sequence[Any], length: int = 0) -> Any:
  """A two-input model's sources as one array, or None for another model."""
  if model.n_in == 1:
    return None
  length = max(length, *map(len, rows))
  if tree.unwrap(model).masks_source_padding:
    length = bucket(length, tl.max_len(model))
  return pad(rows, length)[0]


def id_mask(ids: Collection[int], vocab_size: int) -> np.ndarray:
  """bool[vocab_size], true at those of `ids` that are in range."""
  mask, known = np.zeros(vocab_size, bool), np.fromiter(ids, np.int64, len(ids))
  mask[known[(known >= 0) & (known < vocab_size)]] = True
  return mask


def capacity(
  model: tl.Layer, length: int | None, source_width: int = 0
) -> int | None:
  """The positions that caches need, for rows of `length` tokens or of any.

  Some models join the source to the target, so it counts too.
  """
  lengths = filter(None, (length, tl.max_len(model)))
  return min((n + source_width for n in lengths), default=None)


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


def _prefill(model: tl.Layer, *args: Any) -> tuple[Array, Tree, AuxOutputs]:
  logits, state, aux = steps.prefill(model, *args)
  # The loop donates the state, so it must share no buffer with the model's.
  return logits, jax.tree.map(jnp.copy, state), aux


_Rows = tuple[Array, Tree, Array | None]  # Logits, the model's state, a source.
_resize = jax.jit(cache.resize, static_argnums=1)


@jax.jit
def _take(rows: _Rows, places: Array) -> _Rows:
  logits, state, source = rows
  source = None if source is None else source[places]
  return logits[places], cache.take_rows(state, places), source


@functools.partial(jax.jit, donate_argnums=0)
def _replace(old: _Rows, new: _Rows, places: Array) -> _Rows:
  """Copies a row at a time, since few rows change and each is large."""
  changed = jnp.argsort(places < 0)

  def move(i: Array, old: _Rows) -> _Rows:
    row, place = changed[i], places[changed[i]]
    logits, source = jax.tree.map(
      lambda a, b: a.at[row].set(b[place]), old[::2], new[::2]
    )
    return logits, cache.copy_row(old[1], row, new[1], place), source

  return jax.lax.fori_loop(0, (places >= 0).sum(), move, old)


def _feed(
  model: tl.Layer, weights: Tree, state: Tree, tokens: Array, inputs: Any
) -> tuple[Array, Tree]:
  return steps.feeder(model, weights, *inputs)(state, tokens)


class PrefixCache:
  """A model's caches after one prompt, for a later prompt that begins with it.

  Give one to each `stream` of a conversation, and a turn reads only what is
  new. That changes a result only as rounding may. It holds one more copy of the
  caches, and starts afresh when the weights change or the caches have to grow.

  Attributes:
    n_reused: How many tokens the latest prompt did not have to read.
  """

  def __init__(self) -> None:
    self.n_reused = 0
    self._tokens: tuple[int, ...] = ()
    self._session: Session | None = None

  def resume(self, new: 'Session', prompt: Sequence[int]) -> Sequence[int]:
    """Gives `new` the kept state if it fits. Returns what is left to read."""
    old, n = self._session, len(self._tokens)
    continues = n < len(prompt) and self._tokens == tuple(prompt[:n])
    self.n_reused = 0
    if old and continues and old.starts_as(new):
      self.n_reused, new.state = n, old.state
    return prompt[self.n_reused :]

  def keep(self, session: 'Session', prompt: Sequence[int]) -> None:
    """Remembers a session of one row, which has just read `prompt`."""
    self._tokens = tuple(prompt)
    self._session = session.select(np.zeros(1, int), keeps=True)


class Session:
  """A batch of prompts that has been fed to a model, which is left unchanged.

  Args:
    model: In predict mode. Decoding goes on from its state.
    prompts: Rows of ids, each with its start token.
    source: The first input of a two-input model.
    dtype: The dtype of matrix products.
    length: If given, no row will grow longer, so caches may be small.
    values: Weights and state, in place of those that the model has now.
    prefix_cache: For a batch of one prompt, without a source.
  """

  def __init__(
    self,
    model: tl.Layer,
    prompts: Sequence[Any],
    source: np.ndarray | None = None,
    dtype: Any = None,
    length: int | None = None,
    values: tuple[Tree, Tree] | None = None,
    prefix_cache: PrefixCache | None = None,
  ) -> None:
    while isinstance(model, tl.Accelerate):
      model = model.sublayer
    if (_prefill,) not in model.programs:
      _require_no_training_layers(model)
    weights, self.state = values or (model.weights, model.state)
    self.model, self.weights = model, sharding.put(weights, None)
    self._origin = [model, *jax.tree.leaves((weights, self.state))]
    self._mesh = sharding.mesh_of(self.weights)
    self.length = length
    self.source_width = width = 0 if source is None else source.shape[1]
    if length is not None:  # Rounded, so that few sizes are compiled.
      length = max(_MIN_CAPACITY, power_of_two(length + width)) - width
    size = capacity(model, length, width)
    self._context = tl.Context(dtype=dtype, capacity=size)
    self._source = self.shard(source)
    if prefix_cache is None or len(prompts) > 1 or source is not None:
      self._read(prompts)
    else:
      self._read([prefix_cache.resume(self, prompts[0])])
      prefix_cache.keep(self, prompts[0])

  def _read(self, prompts: Sequence[Any]) -> None:
    model = self.model
    # Padding would advance the state of a layer that keeps a position there.
    longest, padded = max(map(len, prompts)), not tree.state_advances(model)
    if longest <= CHUNK or reads_whole(model):
      chunk = total = bucket(longest) if padded else longest
    else:
      chunk, total = CHUNK, longest + -longest % CHUNK * padded
    tokens, valid = pad(prompts, total)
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

  def feed(self, tokens: np.ndarray) -> None:
    """Reads one more token for each row, [batch, 1, ...]."""
    self.logits, self.state = self.program(_feed, donate_argnums=1)(
      self.weights, self.state, self.shard(tokens), self.inputs
    )

  def starts_as(self, other: 'Session') -> bool:
    """Whether both began with one model, its very arrays, and one capacity."""
    pairs = itertools.zip_longest(self._origin, other._origin)
    return self._context == other._context and all(a is b for a, b in pairs)

  def can_take_rows_of(self, other: 'Session') -> bool:
    """Whether `resize_like` would give each row the shapes of the other's."""
    if (other._context, other.source_width) == (
      self._context,
      self.source_width,
    ):
      return True

    def row(state: Tree) -> Tree:
      resized = cache.resize(state, other._context.capacity or 0)
      return cache.take_rows(resized, jnp.zeros(1, int))

    own, theirs = (jax.eval_shape(row, x.state) for x in (self, other))
    is_alike = shapes.abstract(own) == shapes.abstract(theirs)
    return is_alike and self.source_width == other.source_width

  def resize_like(self, other: 'Session') -> None:
    """Grows the caches to the capacity of another session's."""
    if other._context != self._context:
      self.state = _resize(self.state, other._context.capacity or 0)
    self._context, self.length = other._context, other.length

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
    """A session of the rows at `places`. This one stays valid if `keeps`."""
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
    cache.require_rows(self.state, len(self.logits))
    return self._rows

  def program(
    self, function: Callable[..., Any], *static: Any, **options: Any
  ) -> Any:
    """`function(model, *static, ...)`, compiled, and kept with the model."""
    programs, key = self.model.programs, (function, *static)
    if key not in programs:
      bound = functools.partial(function, self.model, *static)
      programs[key] = hardware.jit(bound, mesh=self._mesh, **options)
    return programs[key]


def _require_no_training_layers(model: tl.Layer) -> None:
  """Such a layer would take each step for a whole sequence."""
  for path, layer in tree.walk(model):
    if layer.mode == 'train' and not layer.is_noise:
      raise ValueError(
        f'{printing.locate(layer, path)} is in train mode. '
        "Pass it the model's mode."
      )
