"""Which keys a query of self-attention sees, in parallel and while decoding.

A pattern maps queries, keys and values, [batch, heads, length, d_head], to its
output and its new cache. It has no weights.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import sharding
from jaxlm.core.context import Context
from jaxlm.kernels.attention import bands, bucket_table, dispatch, masks
from jaxlm.kernels.attention.banded_attention import (
  Band,
  attend_in_bands,
  sizes_for,
  take,
)
from jaxlm.kernels.attention.dense_attention import attend
from jaxlm.kernels.attention.score_options import Scoring
from jaxlm.layers.attention.hashing import Hashing
from jaxlm.layers.attention.kv_cache import KVCache

# A KVCache for `Causal`, one with a bucket table for `CausalHashed`, a pair of
# those for `Mixed`, and None where nothing is decoded.
PatternCache = Any


class AttentionInputs(NamedTuple):
  """What a pattern takes from its layer, besides queries, keys and values.

  Attributes:
    context: The chunk's padding and documents, and the choice of kernel.
    positions: int[batch or 1, length], of each token in its document.
    dropout: On the attention weights.
    max_len: The model's, which sets the default number of LSH buckets.
    capacity: How many positions the cache must hold; None for no cache.
    cache: What the pattern returned for the last chunk; None at the first.
    hash_key: From a seed to the PRNG key for LSH.
    max_capacity: The most that `capacity` can ever be.
    scoring: The scale, soft cap and bias, for `Causal`. Both sides of the bias
      have this chunk's positions.
  """

  context: Context
  positions: Array
  dropout: masks.Dropout | None
  max_len: int
  capacity: int | None
  cache: PatternCache
  hash_key: Callable[[int], Array]
  max_capacity: int | None = None
  scoring: Scoring = Scoring()

  @property
  def real(self) -> Array:
    """[batch or 1, 1, length], false at padding."""
    return self.context.mask(jnp.ones(self.positions.shape, bool))[:, None]

  @property
  def numbers(self) -> Array:
    """The positions, with -1 at padding."""
    return self.context.mask(self.positions, -1)

  def buckets(self, hashing: Hashing, x: Array) -> Array:
    """[batch, heads, length, d_head] -> int[batch, heads, rounds, length]."""
    return hashing(x, self.hash_key, self.max_len)


class Pattern(Protocol):
  """A rule for which keys each query sees, and the cache that it needs."""

  def __call__(
    self, q: Array, k: Array, v: Array, inputs: AttentionInputs
  ) -> tuple[Array, PatternCache]:
    """The output, [batch, heads, length, d_value], and the new cache."""

  def n_seen(self, length: int) -> np.ndarray:
    """The most keys that each position of a row can see."""


def unit(x: Array) -> Array:
  """Scales the last axis to a root mean square of 1, as shared-QK keys are."""
  square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
  return (x * jax.lax.rsqrt(square + 1e-6)).astype(x.dtype)


def _each_round(band: Callable[[Array], Band], buckets: Array) -> list[Band]:
  """The band of each round of [batch, heads, length, rounds], from one sort."""
  stacked = jax.vmap(band, -1)(buckets)
  return [
    jax.tree.map(operator.itemgetter(i), stacked)
    for i in range(buckets.shape[-1])
  ]


@dataclasses.dataclass(frozen=True)
class Causal:
  """Causal attention: a position sees itself and those before it.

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
    self, q: Array, k: Array, v: Array, inputs: AttentionInputs
  ) -> tuple[Array, PatternCache]:
    context, positions, past = inputs.context, inputs.positions, inputs.cache
    window, stride, cache = self.window, self.stride, None
    # Each token gets a number, and sees the keys numbered `first` to `last`.
    numbers = context.indices(q.shape[2]) if past is None else inputs.numbers
    reach = positions
    if window is not None:
      reach = jnp.minimum(reach, window - stride + positions % stride)
    first, last = numbers - reach, numbers - (self.skips_self & (reach > 0))
    if inputs.capacity is not None:
      sizes = inputs.capacity, inputs.max_capacity, window
      cache = (past or KVCache.empty(k, v, *sizes)).write(k, v, numbers)

    if cache is None or past is None:
      mask = self._mask(inputs, (first, last, numbers))
      return dispatch.attend_causally(q, k, v, mask, context.kernel), cache

    if window is None or q.shape[2] == 1:
      filled = cache.prefix(context.n_filled)
      return filled.read(q, first, last, inputs.scoring), cache
    # The chunk has overwritten entries that its first tokens still need.
    k = jnp.concatenate([past.keys, k], axis=2)
    v = jnp.concatenate([past.values, v], axis=2)
    keys = jnp.concatenate([past.positions(), numbers], axis=1)
    visible = masks.band(first, last, keys)[:, None]
    scoring = inputs.scoring.with_bias(keys=keys[:, None])
    return attend(q, k, v, visible, None, scoring), cache

  def _mask(
    self, inputs: AttentionInputs, bounds: masks.Bounds
  ) -> masks.CausalMask:
    context, is_prompt = inputs.context, inputs.capacity is not None
    is_simple = self.stride == 1 and not self.skips_self
    if is_simple and context.is_plain:
      return masks.CausalMask(
        self.window, inputs.dropout, scoring=inputs.scoring
      )
    # Padding takes places in a row, but none in a window.
    is_simple &= self.window is None or context.valid is None
    starts = context.mask(bounds[2] - inputs.positions, -1)
    return masks.CausalMask(
      self.window,
      inputs.dropout,
      jax.tree.map(lambda x: x[:, None], bounds),
      starts[:, None] if is_simple else None,
      self.stride if context.segments is None else 1,
      is_prompt,
      inputs.scoring,
    )


@dataclasses.dataclass(frozen=True)
class CausalHashed:
  """Causal LSH attention, in which queries also serve as keys.

  A position sees the `n_local` before it and, in each round of `hashing`, the
  newest `chunk_len` of its own bucket. No later token can change that set, so
  decoding gives what evaluation does.
  """

  hashing: Hashing
  n_local: int

  def n_seen(self, length: int) -> np.ndarray:
    n_hashed = self.hashing.n_hashes * self.hashing.chunk_len
    return np.arange(length).clip(1, self.n_local + n_hashed)

  def __call__(
    self, q: Array, k: Array, v: Array, inputs: AttentionInputs
  ) -> tuple[Array, PatternCache]:
    size = self.hashing.chunk_len
    n_buckets = math.prod(self.hashing.factors(inputs.max_len))
    if inputs.capacity is None:
      return self._in_parallel(q, unit(k), v, inputs), None
    k, buckets = unit(k), inputs.buckets(self.hashing, q)
    kv_cache, table = inputs.cache or (
      KVCache.empty(k, v, inputs.capacity, inputs.max_capacity),
      None,
    )
    kv_cache = kv_cache.write(k, v, inputs.numbers)
    if table is None:
      table = bucket_table.build(buckets, inputs.numbers, n_buckets, size)
      return self._in_parallel(q, k, v, inputs, buckets), (kv_cache, table)

    def step(table: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
      query, buckets, position = token
      table, mates = bucket_table.push(table, buckets, position)
      keys = self._keys(mates, position[:, None, None])
      k, v = (
        sharding.by_heads(take, x, keys, is_cache=True)
        for x in (kv_cache.keys, kv_cache.values)
      )
      return table, attend(query[:, :, None], k, v, keys[:, :, None] >= 0)

    tokens = (
      jnp.moveaxis(q, 2, 0),
      jnp.moveaxis(buckets, 3, 0),
      inputs.numbers.T,
    )
    table, y = jax.lax.scan(step, table, tokens)
    return jnp.moveaxis(y[:, :, :, 0], 0, 2), (kv_cache, table)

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
    inputs: AttentionInputs,
    buckets: Any = None,
  ) -> Array:
    if q.shape[2] <= self.n_local + 1:
      everything = Causal(skips_self=True)
      return everything(q, k, v, inputs._replace(capacity=None))[0]
    buckets = inputs.buckets(self.hashing, q) if buckets is None else buckets
    starts = inputs.positions[:, None] == 0
    arrays = buckets.swapaxes(2, 3), inputs.real, starts, inputs.dropout
    return sharding.by_heads(self._in_bands, q, k, v, *arrays)

  def _in_bands(
    self,
    q: Array,
    k: Array,
    v: Array,
    buckets: Array,
    real: Array,
    starts: Array,
    dropout: masks.Dropout | None,
  ) -> Array:
    """Sorts and attends. `buckets` is [batch, heads, length, rounds]."""
    documents, block = jnp.cumsum(real & starts, axis=-1), sizes_for(q).block

    def band(buckets: Array, reach: int = self.hashing.chunk_len) -> Band:
      return bands.predecessors(real, documents, buckets, reach, block)

    union = [band(jnp.zeros_like(documents), self.n_local)]
    union += _each_round(band, buckets)
    return attend_in_bands(q, k, v, union, dropout)


@dataclasses.dataclass(frozen=True)
class BothWays:
  """Bidirectional attention, to all positions or to neighbouring chunks.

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
    self, q: Array, k: Array, v: Array, inputs: AttentionInputs
  ) -> tuple[Array, PatternCache]:
    if inputs.context.segments is not None:
      raise ValueError('Only causal attention takes packed rows.')
    k = unit(k) if self.hashing else k
    size, length = self.chunk_len, q.shape[2]
    if size is None or length <= size * len(self.offsets):
      visible = inputs.real[:, :, None]
      if self.skips_self:
        visible &= ~jnp.eye(length, dtype=bool)
      y = attend(q, k, v, visible, inputs.dropout)
      return jnp.where(visible.any(-1, keepdims=True), y, v), None
    buckets = jnp.zeros((1, 1, 1, length), int)
    if self.hashing:
      buckets = inputs.buckets(self.hashing, q)
    arrays = buckets.swapaxes(2, 3), inputs.real, inputs.dropout
    return sharding.by_heads(self._in_bands, q, k, v, *arrays), None

  def _in_bands(
    self,
    q: Array,
    k: Array,
    v: Array,
    buckets: Array,
    real: Array,
    dropout: masks.Dropout | None,
  ) -> Array:
    """Sorts and attends. `buckets` is [batch, heads, length, rounds]."""

    def band(buckets: Array) -> Band:
      assert self.chunk_len is not None
      shape = self.chunk_len, self.offsets, self.skips_self
      return bands.chunks(real, buckets, *shape)

    return attend_in_bands(q, k, v, _each_round(band, buckets), dropout)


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
    self, q: Array, k: Array, v: Array, inputs: AttentionInputs
  ) -> tuple[Array, PatternCache]:
    n, length, plain = self.std_length, q.shape[2], self._plain
    is_causal = isinstance(plain, Causal)
    if inputs.capacity is None and length <= n:
      return plain(q, k, v, inputs)
    near, far = (inputs._replace(cache=c) for c in inputs.cache or (None, None))
    # Without padding or documents, the rest cannot be among the first n.
    end = n if inputs.context.is_plain and inputs.capacity is None else length
    dropout = inputs.dropout and inputs.dropout.cut(slice(end), slice(end))
    near = near._replace(positions=inputs.positions[:, :end], dropout=dropout)
    early, first = plain(q[:, :, :end], k[:, :, :end], v[:, :, :end], near)
    early = jnp.pad(early, [(0, 0), (0, 0), (0, length - end), (0, 0)])
    late, second = self.hashed(q, k, v, far)
    last = inputs.positions if is_causal else inputs.positions.max(1)[:, None]
    y = jnp.where((last < n)[:, None, :, None], early, late)
    return y, first and (first, second)
