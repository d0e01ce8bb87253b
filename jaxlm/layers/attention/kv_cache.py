"""The KV cache: the keys and values that causal attention has seen, per row."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.core.cache import LayerCache, static
from jaxlm.kernels import hardware
from jaxlm.kernels.attention import dense_attention as dense
from jaxlm.kernels.attention import masks
from jaxlm.kernels.attention.score_options import Scoring
from jaxlm.shapes import power_of_two

_BLOCK_BYTES = 2**18  # Of keys. Less is not worth a turn of a loop.
_MOVED_AT_ONCE = 16  # Entries.


class KVCache(LayerCache):
  """A ring buffer in which position p has the entry p % capacity.

  Full attention gets a ring as long as its context, so it never wraps.

  Attributes:
    keys: [batch, heads, capacity, d_head].
    values: Likewise.
    last: int[batch, 1], the newest position held, or -1.
    max_capacity: The largest that it can be resized to.
    window: How many positions attention sees, if not all.
  """

  keys: Array
  values: Array
  last: Array
  max_capacity: int = static()
  window: int | None = static(None)

  axes = dict.fromkeys(('keys', 'values'), ('batch', 'heads', None, None))

  @classmethod
  def empty(
    cls,
    k: Array,
    v: Array,
    capacity: int,
    max_capacity: int | None = None,
    window: int | None = None,
  ) -> Self:
    """For keys and values like these, and `capacity` positions or a window."""
    most = min(max_capacity or capacity, window or max_capacity or capacity)
    keys, values = (
      jnp.zeros((*x.shape[:2], min(capacity, most), x.shape[3]), x.dtype)
      for x in (k, v)
    )
    return cls(keys, values, jnp.full((len(k), 1), -1), most, window)

  def rewind(self, n: Array) -> Self | None:
    # A window's ring has overwritten entries that would be needed again.
    wraps = self.keys.shape[2] == self.window
    return None if wraps else self.replace(last=self.last - n)

  def resize(self, capacity: int) -> Self:
    more = max(min(capacity, self.max_capacity) - self.keys.shape[2], 0)
    keys, values = (
      jnp.pad(x, [(0, 0), (0, 0), (0, more), (0, 0)])
      for x in (self.keys, self.values)
    )
    return self.replace(keys=keys, values=values)

  def prefix(self, n: int | None) -> Self:
    """The cache without its empty end, if all positions are below `n`."""
    if n is None or n >= self.keys.shape[2]:
      return self
    return self.replace(keys=self.keys[:, :, :n], values=self.values[:, :, :n])

  @jax.jit
  def positions(self) -> Array:
    """The position in each entry, [batch, capacity]; negative where empty."""
    capacity = self.keys.shape[2]
    entries = jnp.arange(capacity)
    lap = self.last - self.last % capacity
    return lap + jnp.where(
      lap + entries > self.last, entries - capacity, entries
    )

  @jax.jit
  def write(self, k: Array, v: Array, positions: Array) -> 'KVCache':
    """Stores a chunk at `positions`, [batch, length]; -1 marks padding."""
    capacity = self.keys.shape[2]
    last = jnp.maximum(self.last, positions.max(1, keepdims=True))
    kept = (positions >= 0) & (positions > last - capacity)
    entries = jnp.where(kept, positions % capacity, capacity)
    keys, values = (
      sharding.by_heads(_store, old, new, entries[:, None], is_cache=True)
      for old, new in ((self.keys, k), (self.values, v))
    )
    return self.replace(keys=keys, values=values, last=last)

  @jax.jit
  def read(
    self, q: Array, first: Array, last: Array, scoring: Scoring = Scoring()
  ) -> Array:
    """Attends to the cache, and gives [batch, heads, length, d_value].

    Args:
      q: [batch, heads, length, d_head].
      first: [batch, length], the earliest position that each query sees.
      last: Likewise, the latest.
      scoring: Its bias, if any, has the positions of the queries.
    """
    capacity = self.keys.shape[2]
    n_entries = _BLOCK_BYTES * capacity // (self.keys.size * q.dtype.itemsize)
    size = max(32, power_of_two(n_entries + 1) // 2)
    bounds = jax.tree.map(lambda x: x[:, None], (first, last, self.positions()))
    scoring = scoring.with_bias(keys=bounds[2])
    # On a GPU, each turn of such a loop would wait for the host.
    if capacity < 4 * size or capacity % size or hardware.platform(q) != 'cpu':
      return dense.attend(
        q, self.keys, self.values, masks.band(*bounds), None, scoring
      )
    q = scoring.scaled(q)
    return sharding.by_heads(
      functools.partial(_read_filled, size),
      q,
      self.keys,
      self.values,
      *bounds,
      scoring,
    )

  def reorder(self, prompt: Self, gather: Callable[[Array], Array]) -> Any:
    """On a CPU, moves only the entries that were written after the prompt."""
    capacity, size = self.keys.shape[-2], _MOVED_AT_ONCE
    if capacity % size or hardware.platform(self) != 'cpu':
      return None

    def block(i: Array, x: Array) -> Array:
      at = i * size % capacity
      part = gather(jax.lax.dynamic_slice_in_dim(x, at, size, -2))
      return jax.lax.dynamic_update_slice_in_dim(x, part, at, -2)

    first = (prompt.last.min() + 1) // size
    end = jnp.minimum(self.last.max() // size + 1, first + capacity // size)
    keys, values = (
      jax.lax.fori_loop(first, end, block, x) for x in (self.keys, self.values)
    )
    return self.replace(keys=keys, values=values, last=gather(self.last))


def _read_filled(
  size: int,
  q: Array,
  k: Array,
  v: Array,
  first: Array,
  last: Array,
  positions: Array,
  scoring: Scoring,
) -> Array:
  """Attends `size` entries at a time, up to the last that has been written."""

  def block(i: Any) -> tuple[Array, Array]:
    keys, values, numbers = (
      jax.lax.dynamic_slice_in_dim(x, i * size, size, 2)
      for x in (k, v, positions)
    )
    visible = masks.band(first, last, numbers)
    y, logsumexp = dense.forward(
      q, keys, values, visible, None, scoring.with_bias(keys=numbers)
    )
    return y.astype(jnp.float32), logsumexp

  n_blocks = jnp.minimum(last.max(), k.shape[2] - 1) // size + 1
  y, _ = jax.lax.fori_loop(
    1, n_blocks, lambda i, sums: dense.merge(sums, block(i)), block(0)
  )
  return y.astype(v.dtype)


def _store(old: Array, new: Array, entries: Array) -> Array:
  """Writes `new` at `entries`, [batch, 1, length], and skips any too large."""
  # With a slice in place of the head index, XLA's CPU backend copies the whole
  # cache twice a step.
  rows, heads, _ = jnp.indices(new.shape[:3], sparse=True)
  return old.at[rows, heads, entries].set(new, mode='drop')
