"""Which keys a query of self-attention sees, in parallel and while decoding.

A pattern maps queries, keys and values, [batch, heads, length, d_head], to its
output and its new cache. It has no weights.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import sharding
from jaxlm.core.context import Context
from jaxlm.kernels.attention import bands, bucket_table, dispatch, masks
from jaxlm.kernels.attention.banded_attention import attend_in_bands, take
from jaxlm.kernels.attention.dense_attention import attend
from jaxlm.layers.attention.kv_cache import KVCache
from jaxlm.layers.choices import choose
from jaxlm.shapes import Tree


class AttentionInputs(NamedTuple):
  """What a pattern knows of the layer that it works for."""

  context: Context
  positions: Array
  dropout: masks.Dropout | None
  max_len: int  # The model's.
  capacity: int | None  # How many positions a cache may get; None for no cache.
  cache: Tree
  hash_key: Callable[[int], Array]  # From a seed.
  max_capacity: int | None = None  # The most that `capacity` can ever be.

  @property
  def real(self) -> Array:
    """[batch or 1, 1, length], false at padding."""
    return self.context.mask(jnp.ones(self.positions.shape, bool))[:, None]

  @property
  def numbers(self) -> Array:
    """The positions, with -1 at padding."""
    return self.context.mask(self.positions, -1)


class Pattern(Protocol):
  def __call__(
    self, q: Array, k: Array, v: Array, scene: AttentionInputs
  ) -> tuple[Array, Tree]: ...

  def n_seen(self, length: int) -> np.ndarray:
    """The most keys that each position of a row can see."""


def unit(x: Array) -> Array:
  """Shared queries as keys: scaled to a root mean square of 1."""
  square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
  return (x * jax.lax.rsqrt(square + 1e-6)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Causal:
  """A position and those before it.

  Attributes:
    window: How many that may be; None for all.
    stride: A window starts at a multiple of this, which makes it chunks.
    skips_self: Whether a position sees itself only if it is the first.
  """

  window: int | None = None
  stride: int = 1
  skips_self: bool = False

  def n_seen(self, length: int) -> np.ndarray:
    t = np.arange(length)
    reach = np.minimum(
      t, (self.window or length) - self.stride + t % self.stride
    )
    return np.maximum(reach + 1 - self.skips_self, 1)

  def __call__(
    self, q: Array, k: Array, v: Array, scene: AttentionInputs
  ) -> tuple[Array, Tree]:
    context, positions, past = scene.context, scene.positions, scene.cache
    window, stride, cache = self.window, self.stride, None
    # Each token gets a number, and sees the keys numbered `first` to `last`.
    numbers = context.indices(q.shape[2]) if past is None else scene.numbers
    reach = positions
    if window is not None:
      reach = jnp.minimum(reach, window - stride + positions % stride)
    first, last = numbers - reach, numbers - (self.skips_self & (reach > 0))
    if scene.capacity is not None:
      sizes = scene.capacity, scene.max_capacity, window
      cache = (past or KVCache.empty(k, v, *sizes)).write(k, v, numbers)

    if cache is None or past is None:
      mask = self._mask(scene, (first, last, numbers))
      return dispatch.attend_causally(q, k, v, mask, context.kernel), cache

    if window is None or q.shape[2] == 1:
      return cache.read(q, first, last), cache
    # The chunk has overwritten slots that its first tokens still need.
    k = jnp.concatenate([past.keys, k], axis=2)
    v = jnp.concatenate([past.values, v], axis=2)
    keys = jnp.concatenate([past.positions(), numbers], axis=1)
    return attend(q, k, v, masks.band(first, last, keys)[:, None]), cache

  def _mask(
    self, scene: AttentionInputs, bounds: masks.Bounds
  ) -> masks.CausalMask:
    context, is_prompt = scene.context, scene.capacity is not None
    is_simple = self.stride == 1 and not self.skips_self
    if is_simple and context.is_plain:
      return masks.CausalMask(self.window, scene.dropout)
    # Padding takes places in a row, but none in a window.
    is_simple &= self.window is None or context.valid is None
    starts = context.mask(bounds[2] - scene.positions, -1)
    return masks.CausalMask(
      self.window,
      scene.dropout,
      jax.tree.map(lambda x: x[:, None], bounds),
      starts[:, None] if is_simple else None,
      self.stride if context.segments is None else 1,
      is_prompt,
    )


@dataclasses.dataclass(frozen=True)
class Hashing:
  """Angular LSH: a vector's bucket is the nearest of some random directions."""

  n_hashes: int
  n_buckets: int | Sequence[int] | None
  chunk_len: int
  seed: int

  def __post_init__(self) -> None:
    if self.n_hashes < 1:
      raise ValueError(f'n_hashes must be positive, not {self.n_hashes}.')
    factors = self.factors(1)
    if not factors or any(n < 2 or n % 2 for n in factors):
      raise ValueError(
        'n_buckets is a positive even number, a list of them or None; got '
        f'{self.n_buckets}.'
      )

  def factors(self, max_len: int) -> Sequence[int]:
    """The sizes of independent hashes that make up a bucket."""
    if self.n_buckets is not None:
      given = self.n_buckets
      return given if isinstance(given, Sequence) else [given]
    n = 2 * max(1, max_len // self.chunk_len)
    first = 2 ** math.ceil(math.log2(n) / 2)
    return [n] if n <= 128 else [first, n // (2 * first) * 2]

  def __call__(self, x: Array, scene: AttentionInputs) -> Array:
    """Gives the buckets, [batch, heads, rounds, length]."""
    key, buckets = scene.hash_key(self.seed), jnp.zeros((), int)
    for i, n in enumerate(self.factors(scene.max_len)):
      shape = x.shape[1], x.shape[3], n // 2
      # A round's directions do not depend on how many rounds there are.
      directions = _directions(key, i, self.n_hashes, shape)
      scores = jnp.einsum(
        'bhld,rhdn->bhlrn',
        x.astype(jnp.float32),
        directions,
        precision='highest',
      )
      buckets = buckets * n + choose(scores, mirrored=True, time_axis=2)
    return buckets.swapaxes(2, 3)


def _directions(
  key: Array, factor: int, n_rounds: int, shape: tuple[int, ...]
) -> Array:
  def draw(i: Array) -> Array:
    own = jax.random.fold_in(jax.random.fold_in(key, i), factor)
    return jax.random.normal(own, shape, jnp.float32)

  # Outside training the key is known, and a decode step should not draw anew.
  with jax.ensure_compile_time_eval():
    return jax.vmap(draw)(jnp.arange(n_rounds))


@dataclasses.dataclass(frozen=True)
class CausalHashed:
  """The `n_local` positions before, and the newest of the same bucket.

  Nothing later can change that set, so it decodes exactly.
  """

  hashing: Hashing
  n_local: int

  def n_seen(self, length: int) -> np.ndarray:
    n_hashed = self.hashing.n_hashes * self.hashing.chunk_len
    return np.arange(length).clip(1, self.n_local + n_hashed)

  def __call__(
    self, q: Array, k: Array, v: Array, scene: AttentionInputs
  ) -> tuple[Array, Tree]:
    size = self.hashing.chunk_len
    n_buckets = math.prod(self.hashing.factors(scene.max_len))
    if scene.capacity is None:
      return self._in_parallel(q, unit(k), v, scene), None
    k, buckets = unit(k), self.hashing(q, scene)
    memory, table = scene.cache or (
      KVCache.empty(k, v, scene.capacity, scene.max_capacity),
      None,
    )
    memory = memory.write(k, v, scene.numbers)
    if table is None:
      table = bucket_table.build(buckets, scene.numbers, n_buckets, size)
      return self._in_parallel(q, k, v, scene, buckets), (memory, table)

    def step(table: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
      query, buckets, position = token
      table, mates = bucket_table.push(table, buckets, position)
      keys = self._keys(mates, position[:, None, None])
      k, v = (
        sharding.by_heads(take, x, keys) for x in (memory.keys, memory.values)
      )
      return table, attend(query[:, :, None], k, v, keys[:, :, None] >= 0)

    tokens = jnp.moveaxis(q, 2, 0), jnp.moveaxis(buckets, 3, 0), scene.numbers.T
    table, y = jax.lax.scan(step, table, tokens)
    return jnp.moveaxis(y[:, :, :, 0], 0, 2), (memory, table)

  def _keys(self, mates: Array, position: Array) -> Array:
    """The positions that one token sees, each once; the rest are negative."""
    local = jnp.maximum(position - 1, 0) - jnp.arange(self.n_local)
    local = jnp.broadcast_to(local, (*mates.shape[:2], self.n_local))
    mates = jnp.where(mates < position - self.n_local, mates, -1)
    if self.hashing.n_hashes > 1:
      mates = jnp.sort(mates)
      is_new = jnp.diff(mates, prepend=-1) > 0
      mates = jnp.where(is_new, mates, -1)
    return jnp.concatenate([local, mates], axis=-1)

  def _in_parallel(
    self,
    q: Array,
    k: Array,
    v: Array,
    scene: AttentionInputs,
    buckets: Any = None,
  ) -> Array:
    if q.shape[2] <= self.n_local + 1:
      everything = Causal(skips_self=True)
      return everything(q, k, v, scene._replace(capacity=None))[0]
    buckets = self.hashing(q, scene) if buckets is None else buckets
    real = scene.real
    documents = jnp.cumsum(real & (scene.positions[:, None] == 0), axis=-1)
    groups = [(jnp.zeros_like(documents), self.n_local)]
    groups += [
      (each, self.hashing.chunk_len) for each in jnp.moveaxis(buckets, 2, 0)
    ]
    union = [bands.predecessors(real, documents, *group) for group in groups]
    return attend_in_bands(q, k, v, union, scene.dropout)


@dataclasses.dataclass(frozen=True)
class BothWays:
  """Earlier and later positions: all, or those of neighbouring chunks.

  Attributes:
    chunk_len: None for all positions.
    offsets: The chunks that one sees, counted from itself.
    skips_self: Whether a position sees itself only if it is alone.
    hashing: If given, each round cuts chunks from the tokens sorted by bucket.
  """

  chunk_len: int | None = None
  offsets: range = range(1)
  skips_self: bool = False
  hashing: Hashing | None = None

  def n_seen(self, length: int) -> np.ndarray:
    n_rounds = self.hashing.n_hashes if self.hashing else 1
    n_near = (self.chunk_len or length) * len(self.offsets) * n_rounds
    return np.full(length, min(n_near, length))

  def __call__(
    self, q: Array, k: Array, v: Array, scene: AttentionInputs
  ) -> tuple[Array, Tree]:
    if scene.context.segments is not None:
      raise ValueError('Only causal attention takes packed rows.')
    k = unit(k) if self.hashing else k
    size, length = self.chunk_len, q.shape[2]
    if size is None or length <= size * len(self.offsets):
      visible = scene.real[:, :, None]
      if self.skips_self:
        visible &= ~jnp.eye(length, dtype=bool)
      y = attend(q, k, v, visible, scene.dropout)
      return jnp.where(visible.any(-1, keepdims=True), y, v), None
    rounds: Any = [0]
    if self.hashing:
      rounds = jnp.moveaxis(self.hashing(q, scene), 2, 0)
    union = [
      bands.chunks(scene.real, buckets, size, self.offsets, self.skips_self)
      for buckets in rounds
    ]
    return attend_in_bands(q, k, v, union, scene.dropout), None


@dataclasses.dataclass(frozen=True)
class Mixed:
  """Ordinary attention up to `std_length`, and `hashed` beyond.

  Causal attention goes by a query's position, and other by its row's length.
  """

  std_length: int
  hashed: CausalHashed | BothWays

  @property
  def _plain(self) -> Causal | BothWays:
    is_causal = isinstance(self.hashed, CausalHashed)
    return (Causal if is_causal else BothWays)(self.std_length)

  def n_seen(self, length: int) -> np.ndarray:
    last = np.arange(length) if isinstance(self._plain, Causal) else length - 1
    early, late = self._plain.n_seen(length), self.hashed.n_seen(length)
    return np.where(last < self.std_length, early, late)

  def __call__(
    self, q: Array, k: Array, v: Array, scene: AttentionInputs
  ) -> tuple[Array, Tree]:
    n, length, plain = self.std_length, q.shape[2], self._plain
    is_causal = isinstance(plain, Causal)
    if scene.capacity is None and length <= n:
      return plain(q, k, v, scene)
    near, far = (scene._replace(cache=c) for c in scene.cache or (None, None))
    # Without padding or documents, the rest cannot be among the first n.
    end = n if scene.context.is_plain and scene.capacity is None else length
    dropout = scene.dropout and scene.dropout.cut(slice(end), slice(end))
    near = near._replace(positions=scene.positions[:, :end], dropout=dropout)
    early, first = plain(q[:, :, :end], k[:, :, :end], v[:, :, :end], near)
    early = jnp.pad(early, [(0, 0), (0, 0), (0, length - end), (0, 0)])
    late, second = self.hashed(q, k, v, far)
    last = scene.positions if is_causal else scene.positions.max(1)[:, None]
    y = jnp.where((last < n)[:, None, :, None], early, late)
    return y, first and (first, second)
