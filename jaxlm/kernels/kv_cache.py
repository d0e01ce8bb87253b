"""The keys and values that causal attention has seen, per row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding


class KVCache(NamedTuple):
  """A ring in which position p has slot p % capacity.

  Full attention gets a ring as long as its context, so it never wraps.
  """

  keys: Array  # [batch, heads, capacity, d_head]
  values: Array
  last: Array  # [batch, 1], the newest position held, or -1.

  @classmethod
  def empty(cls, k: Array, v: Array, capacity: int) -> 'KVCache':
    keys, values = (
      jnp.zeros((*x.shape[:2], capacity, x.shape[3]), x.dtype) for x in (k, v)
    )
    return cls(keys, values, jnp.full((len(k), 1), -1))

  @jax.jit
  def positions(self) -> Array:
    """The position in each slot, [batch, capacity]; negative if it is empty."""
    capacity = self.keys.shape[2]
    slots = jnp.arange(capacity)
    lap = self.last - self.last % capacity
    return lap + jnp.where(lap + slots > self.last, slots - capacity, slots)

  @jax.jit
  def write(self, k: Array, v: Array, positions: Array) -> 'KVCache':
    """Stores a chunk at `positions`, [batch, length]; -1 marks padding."""
    capacity = self.keys.shape[2]
    last = jnp.maximum(self.last, positions.max(1, keepdims=True))
    kept = (positions >= 0) & (positions > last - capacity)
    slots = jnp.where(kept, positions % capacity, capacity)
    keys, values = (
      sharding.by_heads(_store, old, new, slots[:, None])
      for old, new in ((self.keys, k), (self.values, v))
    )
    return KVCache(keys, values, last)


def _store(old: Array, new: Array, slots: Array) -> Array:
  # With a slice in place of the head index, XLA's CPU backend copies the whole
  # cache twice a step.
  rows, heads, _ = jnp.indices(new.shape[:3], sparse=True)
  return old.at[rows, heads, slots].set(new, mode='drop')
