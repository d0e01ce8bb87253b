"""For decoding with LSH: the positions of the newest tokens of each bucket.

A table is [batch, heads, rounds, buckets, size], oldest first, with -1 where an
entry is empty. Positions are -1 at padding.
"""

import jax.numpy as jnp
from jax import Array

from jaxlm.kernels.attention.banded_attention import inverse_permutation


def _rows(buckets: Array) -> tuple[Array, ...]:
  return jnp.indices(buckets.shape, sparse=True)[:3]


def build(buckets: Array, positions: Array, n_buckets: int, size: int) -> Array:
  """The table after a prompt.

  Args:
    buckets: [batch, heads, rounds, length], each token's in each round.
    positions: [batch, length].
    n_buckets: How many buckets a round has.
    size: How many entries a bucket has.
  """
  positions = positions[:, None, None]
  buckets = jnp.where(positions >= 0, buckets, n_buckets)
  where, shape = (*_rows(buckets), buckets), (*buckets.shape[:3], n_buckets)
  place = inverse_permutation(jnp.argsort(buckets, stable=True))
  age = jnp.zeros(shape, int).at[where].max(place, mode='drop')[where] - place
  entries = jnp.where(age < size, size - 1 - age, size)
  table = jnp.full((*shape, size), -1)
  return table.at[(*where, entries)].set(positions, mode='drop')


def push(table: Array, buckets: Array, position: Array) -> tuple[Array, Array]:
  """Adds a token to each row, given its buckets [batch, heads, rounds].

  `position` is [batch]. Returns the new table, and the positions that those
  buckets held before: [batch, heads, rounds * size].
  """
  position = jnp.broadcast_to(position[:, None, None], buckets.shape)
  where = *_rows(buckets), buckets
  old = table[where]
  new = jnp.concatenate([old[..., 1:], position[..., None]], axis=-1)
  table = table.at[where].set(jnp.where(position[..., None] >= 0, new, old))
  return table, old.reshape(*old.shape[:2], -1)
