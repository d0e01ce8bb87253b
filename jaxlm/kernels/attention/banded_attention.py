"""Attention over a union of bands, in time and memory linear in length.

A band puts the tokens in some order and cuts that into blocks, each of which
reads a few neighbouring blocks. A pair of tokens belongs to the first band that
holds it, and one softmax spans all the bands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import sharding
from jaxlm.kernels import derivatives, hardware
from jaxlm.kernels.attention import dense_attention as dense
from jaxlm.kernels.attention.masks import Dropout
from jaxlm.shapes import Tree

# Scores at a time. A CPU wants them in its cache, and an accelerator wants few
# and large launches.
_SCORES = {'cpu': 2**20}
_MANY_SCORES = 2**28
_STATIC = {'static': True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Band:
  """Its arrays broadcast to [batch, heads, length].

  Attributes:
    order: The token at each place.
    tags: Integers for each token.
    holds: Says from a query's tags and a key's whether the band has the pair.
    block: The number of places in a block.
    offsets: Where the blocks that a block reads are, from itself.
    n_blocks: After how many blocks a row wraps round; by default, all.
  """

  order: Array
  tags: Tree
  holds: Callable[[Tree, Tree], Array] = dataclasses.field(metadata=_STATIC)
  block: int = dataclasses.field(metadata=_STATIC)
  offsets: range = dataclasses.field(metadata=_STATIC)
  n_blocks: Array | None = None


def places(order: Array) -> Array:
  """The inverse of a permutation on the last axis."""
  counting = jnp.arange(order.shape[-1])
  return jnp.put_along_axis(order, order, counting, -1, inplace=False)


def take(x: Array, tokens: Array) -> Array:
  """[batch, heads, length, ...] at the indices [batch, heads, ...]."""
  rows = jnp.broadcast_shapes(x.shape[:2], tokens.shape[:2])
  x, tokens = (jnp.broadcast_to(a, rows + a.shape[2:]) for a in (x, tokens))
  return jax.vmap(jax.vmap(lambda x, i: x.at[i].get(mode='clip')))(x, tokens)


def attend_in_bands(
  q: Array,
  k: Array,
  v: Array,
  bands: Sequence[Band],
  dropout: Dropout | None = None,
) -> Array:
  """As `attend`. A query that no band gives a key reads its own value."""
  k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
  q *= q.shape[-1] ** -0.5
  y, sees = sharding.by_heads(_attend, q, k, v, tuple(bands), dropout)
  return jnp.where(sees, y, v)


def _blocks(band: Band, q: Array) -> tuple[Array, Array]:
  """The tokens of each block's queries and keys, with -1 where there is none.

  Both are [groups, batch, heads, blocks, tokens]. Groups are run in turn.
  """
  length, width = q.shape[2], len(band.offsets)
  n = -(-length // band.block)
  n_scores = math.prod(q.shape[:2]) * n * width * band.block**2
  limit = _SCORES.get(hardware.platform(q), _MANY_SCORES)
  n_groups = min(-(-n_scores // limit), n)
  size = -(-n // n_groups) * n_groups

  filler = [(0, 0), (0, 0), (0, size * band.block - length)]
  queries = jnp.pad(band.order, filler, constant_values=-1)
  queries = queries.reshape(*queries.shape[:2], size, band.block)
  wrap = n if band.n_blocks is None else band.n_blocks[..., None]
  neighbours = jnp.arange(size)[None, None, :, None] + np.array(band.offsets)
  keys = take(queries, neighbours % jnp.maximum(wrap, 1))
  # A row with few blocks would meet some of them twice.
  keys = jnp.where((np.arange(width) < wrap)[..., None], keys, -1)

  def grouped(x: Array) -> Array:
    x = x.reshape(*x.shape[:2], n_groups, size // n_groups, -1)
    return jnp.moveaxis(x, 2, 0)

  return grouped(queries), grouped(keys)


def _operands(
  q: Array,
  k: Array,
  v: Array,
  bands: Sequence[Band],
  dropout: Dropout | None,
  group: tuple[Array, Array],
) -> tuple[Any, ...]:
  """What a dense kernel takes, for a group of blocks of the last band."""
  queries, keys = group

  def holds(band: Band) -> Array:
    return band.holds(
      jax.tree.map(lambda x: take(x, queries)[..., None], band.tags),
      jax.tree.map(lambda x: take(x, keys)[..., None, :], band.tags),
    )

  visible = (queries >= 0)[..., None] & (keys >= 0)[..., None, :]
  visible &= holds(bands[-1])
  for band in bands[:-1]:
    visible &= ~holds(band)
  visible = jnp.broadcast_to(visible, q.shape[:2] + visible.shape[2:])
  dropout = dropout and dropout.part(
    lambda x: take(x, queries), lambda x: take(x, keys)
  )
  return take(q, queries), take(k, keys), take(v, keys), visible, dropout


def _forward(
  q: Array, k: Array, v: Array, bands: Sequence[Band], dropout: Dropout | None
) -> tuple[tuple[Array, Array], Tree]:
  def attend(bands: Sequence[Band]) -> Tree:
    def run(group: tuple[Array, Array]) -> tuple[Array, Array]:
      return jax.vmap(dense.forward)(*_operands(q, k, v, bands, dropout, group))

    def unsort(x: Array) -> Array:
      x = jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 5)
      return take(x, places(bands[-1].order))

    return jax.tree.map(unsort, jax.lax.map(run, _blocks(bands[-1], q)))

  y, total = dense.merge(*(attend(bands[: i + 1]) for i in range(len(bands))))
  sees, y = total > dense.HIDDEN / 2, y.astype(v.dtype)
  total = jnp.where(sees, total, 0)
  return (y, sees), (q, k, v, bands, dropout, total, y)


def _add_at(x: Array, tokens: Array, values: Array) -> Array:
  tokens = jnp.broadcast_to(tokens, values.shape[:-1])
  add = jax.vmap(jax.vmap(lambda x, i, y: x.at[i].add(y, mode='clip')))
  return add(x, tokens, values.astype(x.dtype))


def _backward(saved: Tree, grads: tuple[Array, Any]) -> Tree:
  (q, k, v, bands, dropout, total, y), dy = jax.lax.optimization_barrier(
    (saved, grads[0])
  )
  by_query = total, dense.mean_gradient(y, dy), dy

  def add(
    bands: Sequence[Band], sums: Tree, group: tuple[Array, Array]
  ) -> Tree:
    queries, keys = group
    parts = jax.vmap(dense.backward)(
      *_operands(q, k, v, bands, dropout, group),
      *(take(x, queries) for x in by_query),
    )
    return jax.tree.map(_add_at, sums, (queries, keys, keys), parts), None

  sums = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
  for i, band in enumerate(bands):
    step = functools.partial(add, bands[: i + 1])
    sums, _ = jax.lax.scan(step, sums, _blocks(band, q))
  return *(x.astype(q.dtype) for x in sums), None, None


_attend = derivatives.with_custom_gradient(
  lambda *args: _forward(*args)[0], _forward, _backward
)
