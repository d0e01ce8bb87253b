"""What LSH attention remembers while decoding: the newest of each bucket.

A table is [batch, heads, rounds, buckets, size], oldest first, with -1 where a
slot is empty. Positions are -1 at padding.
"""

import jax.numpy as jnp
from jax import Array

from jaxlm.kernels.attention.banded_attention import places


def _rows(buckets: Array) -> tuple[Array, ...]:
  return jnp.indices(buckets.shape, sparse=True)[:3]


def build(buckets: Array, positions: Array, n_buckets: int, size: int) -> Array:
  """From [batch, heads, rounds, length] buckets, [batch, length] positions."""
  positions = positions[:, None, None]
  buckets = jnp.where(positions >= 0, buckets, n_buckets)
  where, shape = (*_rows(buckets), buckets), (*buckets.shape[:3], n_buckets)
  place = places(jnp.argsort(buckets, stable=True))
  age = jnp.zeros(shape, int).at[where].max(place, mode='drop')[where] - place
  slots = jnp.where(age < size, size - 1 - age, size)
  table = jnp.full((*shape, size), -1)
  return table.at[(*where, slots)].set(positions, mode='drop')


def push(table: Array, buckets: Array, position: Array) -> tuple[Array, Array]:
  """Adds a token to each row, given its buckets [batch, heads, rounds].

  Returns the table, and what those buckets held before: [batch, heads, slots].
  """
  position = jnp.broadcast_to(position[:, None, None], buckets.shape)
  where = *_rows(buckets), buckets
  old = table[where]
  new = jnp.concatenate([old[..., 1:], position[..., None]], axis=-1)
  table = table.at[where].set(jnp.where(position[..., None] >= 0, new, old))
  return table, old.reshape(*old.shape[:2], -1)
