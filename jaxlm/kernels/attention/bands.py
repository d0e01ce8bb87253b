"""The bands of local, chunked and hashed attention.

`real` is false at padding, and broadcasts to [batch, heads, length].
`max_block` is the platform's `BandSizes.block`.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxlm.kernels.attention.banded_attention import (
  Band,
  inverse_permutation,
  take,
)


def _offsets(reach: int, block: int) -> range:
  """The blocks, counted from a query's, that cover `reach` earlier tokens."""
  return range(-reach // block, 1)


def _real_first(real: Array, groups: Array | int = 0) -> Array:
  """The order that sorts tokens by group and then by time, padding last."""
  last = jnp.iinfo(jnp.int32).max
  return jnp.argsort(jnp.where(real, groups, last), stable=True)


def _between(query: tuple[Array, ...], key: tuple[Array, ...]) -> Array:
  (first, last, _), (_, _, number) = query, key
  return (first <= number) & (number <= last)


def intervals(
  first: Array,
  last: Array,
  numbers: Array,
  window: int,
  stride: int,
  max_block: int,
) -> Band:
  """Shows each query the keys numbered `first` to `last`, within its window.

  Real tokens are numbered from 0, and padding -1. Windows start at multiples of
  `stride`, which can save reading a block.
  """
  block = min(max_block, stride if stride >= 16 else window)
  reach = window - (block if stride % block == 0 else 1)
  tags = jnp.maximum(first, 0), last, numbers
  order = _real_first(numbers >= 0)
  return Band(order, tags, _between, block, _offsets(reach, block))


def _just_before(reach: int, query: Array, key: Array) -> Array:
  return (query - key - 1).astype(jnp.uint32) < reach


def predecessors(
  real: Array, documents: Array, buckets: Array, reach: int, max_block: int
) -> Band:
  """Shows a query the last `reach` earlier keys of its document and bucket."""
  order = _real_first(real, buckets)
  is_real, *groups = (take(x, order) for x in (real, documents, buckets))
  starts = sum(group != jnp.roll(group, 1, -1) for group in groups) > 0
  # Tokens are numbered in this order, with a gap that no band spans before
  # each group. All padding has one number, so it precedes nothing.
  numbers = jnp.cumsum(1 + reach * starts, axis=-1)
  tags = take(jnp.where(is_real, numbers, -reach), inverse_permutation(order))
  block = min(max_block, reach)
  holds = functools.partial(_just_before, reach)
  return Band(order, tags, holds, block, _offsets(reach, block))


def _near(
  offsets: range,
  skips_self: bool,
  query: tuple[Array, ...],
  key: tuple[Array, ...],
) -> Array:
  (place, chunk, n_chunks), (other_place, other, _) = query, key
  laps = [other - chunk + lap for lap in (-n_chunks, 0, n_chunks)]
  near = sum((offsets.start <= lap) & (lap < offsets.stop) for lap in laps) > 0
  near &= (chunk >= 0) & (other >= 0)
  return near & (place != other_place) if skips_self else near


def chunks(
  real: Array, buckets: Array, size: int, offsets: range, skips_self: bool
) -> Band:
  """Sorts by bucket, and shows each chunk its neighbours on both sides.

  They wrap round at the row's own length.
  """
  order = _real_first(real, buckets)
  place, n_chunks = (
    inverse_permutation(order),
    -(-real.sum(-1, keepdims=True) // size),
  )
  tags = jnp.broadcast_arrays(
    place, jnp.where(real, place // size, -1), n_chunks
  )
  holds = functools.partial(_near, offsets, skips_self)
  return Band(order, tuple(tags), holds, size, offsets, n_chunks)
