"""Attention over a union of bands, in time and memory linear in length.

A band puts the tokens in some order and cuts that into blocks, each of which
reads a few neighbouring blocks. A pair of tokens belongs to the first band that
holds it, and one softmax spans all the bands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import sharding
from jaxlm.kernels import derivatives, hardware
from jaxlm.kernels.attention import dense_attention as dense
from jaxlm.kernels.attention.masks import Dropout
from jaxlm.kernels.attention.score_options import HIDDEN, Scoring

_STATIC = {'static': True}


class BandSizes(NamedTuple):
  """How bands are cut up on one platform. Results do not depend on it.

  Attributes:
    block: The most tokens in a block. Larger blocks copy each key fewer times,
      and compute more scores that are then masked.
    scores: About how many are computed at a time, for a group of blocks.
  """

  block: int
  scores: int


# A CPU wants a group's scores in its cache. An accelerator wants few and large
# launches, and blocks that fill the tiles of its matrix units.
SIZES = {
  'cpu': BandSizes(block=32, scores=2**20),
  'gpu': BandSizes(block=64, scores=2**26),
  'tpu': BandSizes(block=128, scores=2**26),
}


def sizes_for(x: Array) -> BandSizes:
  """The entry of `SIZES` for the platform that computes `x`."""
  return SIZES.get(hardware.platform(x), SIZES['gpu'])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Band:
  """A set of pairs of tokens that lie near each other in some order.

  Attributes:
    order: The tokens' indices, sorted. It broadcasts to [batch, heads, length].
    tags: Integers that describe each token, in an array of that shape or a
      tuple of them.
    holds: Says from a query's tags and a key's whether the band has the pair.
    block: The number of tokens in a block.
    offsets: The blocks whose keys a block reads, counted from itself.
    n_blocks: After how many blocks a row wraps round; by default, all.
  """

  order: Array
  tags: Array | tuple[Array, ...]
  holds: Callable[[Any, Any], Array] = dataclasses.field(metadata=_STATIC)
  block: int = dataclasses.field(metadata=_STATIC)
  offsets: range = dataclasses.field(metadata=_STATIC)
  n_blocks: Array | None = None


_Inputs = tuple[Array, Array, Array, Scoring, Dropout | None]  # q, k, v first.
# With the logsumexp and the output.
_Residuals = tuple[_Inputs, Sequence[Band], Array, Array]


def inverse_permutation(order: Array) -> Array:
  """Where each index comes in `order`, a permutation on its last axis."""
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
  scoring: Scoring = Scoring(),
) -> Array:
  """Self-attention over the pairs in `bands`: [batch, heads, length, d_value].

  The other arguments are those of `dense_attention.attend`. A query that no
  band gives a key reads its own value.
  """
  k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
  return sharding.by_heads(_attend, q, k, v, scoring, dropout, tuple(bands))


def _blocks(band: Band, q: Array) -> tuple[Array, Array]:
  """The tokens of each block's queries and keys, with -1 where there is none.

  Both are [groups, batch, heads, blocks, tokens]. Groups are run in turn.
  """
  length, width = q.shape[2], len(band.offsets)
  n = -(-length // band.block)
  n_scores = math.prod(q.shape[:2]) * n * width * band.block**2
  n_groups = min(-(-n_scores // sizes_for(q).scores), n)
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
  scoring: Scoring,
  dropout: Dropout | None,
  bands: Sequence[Band],
  group: tuple[Array, Array],
) -> dense.Operands:
  """What a dense kernel takes, for a group of blocks of the last band.

  Each array has one more axis: [batch, heads, blocks, tokens, ...].
  """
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
  part = (lambda x: take(x, queries)), (lambda x: take(x, keys))
  dropout, scoring = dropout and dropout.part(*part), scoring.part(*part)
  if scoring.parameters is not None:
    scoring = scoring.with_bias(parameters=scoring.parameters[:, :, None])
  qkv = scoring.scaled(take(q, queries)), take(k, keys), take(v, keys)
  return *qkv, visible, dropout, scoring


def _forward(
  q: Array,
  k: Array,
  v: Array,
  scoring: Scoring,
  dropout: Dropout | None,
  bands: Sequence[Band],
) -> tuple[Array, _Residuals]:
  inputs = q, k, v, scoring, dropout

  def attend(bands: Sequence[Band]) -> tuple[Array, Array]:
    def run(group: tuple[Array, Array]) -> tuple[Array, Array]:
      return jax.vmap(dense.forward)(*_operands(*inputs, bands, group))

    def unsort(x: Array) -> Array:
      x = jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 5)
      return take(x, inverse_permutation(bands[-1].order))

    return jax.tree.map(unsort, jax.lax.map(run, _blocks(bands[-1], q)))

  parts = (attend(bands[: i + 1]) for i in range(len(bands)))
  y, logsumexp = dense.merge(*parts)
  y = jnp.where(logsumexp > HIDDEN / 2, y.astype(v.dtype), v)
  return y, (inputs, bands, logsumexp, y)


def _add_at(x: Array, tokens: Array, values: Array) -> Array:
  """The transpose of `take`: adds `values` to x at the indices `tokens`."""
  tokens = jnp.broadcast_to(tokens, values.shape[:-1])
  add = jax.vmap(jax.vmap(lambda x, i, y: x.at[i].add(y, mode='clip')))
  return add(x, tokens, values.astype(x.dtype))


def _backward(
  residuals: _Residuals, dy: Array
) -> tuple[Array | Scoring | None, ...]:
  # With a constant zero, all layers would copy their sums from one array, which
  # would be held throughout.
  (inputs, bands, logsumexp, y), dy, zero = jax.lax.optimization_barrier(
    (residuals, dy, jnp.float32(0))
  )
  q, k, v, scoring, dropout = inputs
  sees = logsumexp > HIDDEN / 2
  by_query = jnp.where(sees, logsumexp, 0), dense.mean_gradient(y, dy), dy

  def add(
    bands: Sequence[Band], sums: dense.Gradients, group: tuple[Array, Array]
  ) -> tuple[dense.Gradients, None]:
    queries, keys = group
    part = jax.vmap(dense.backward)(
      *_operands(q, k, v, scoring, dropout, bands, group),
      *(take(x, queries) for x in by_query),
    )
    dq, dk, dv = map(_add_at, sums[:3], (queries, keys, keys), part[:3])
    return dense.Gradients(dq, dk, dv, sums.add_bias(part.bias)), None

  sums = jax.tree.map(
    lambda x: x + zero, dense.Gradients.zeros(q, k, v, scoring)
  )
  sums = sums._replace(v=jnp.where(sees, sums.v, dy))
  for i, band in enumerate(bands):
    step = functools.partial(add, bands[: i + 1])
    sums, _ = jax.lax.scan(step, sums, _blocks(band, q))
  sums = sums._replace(q=scoring.scaled(sums.q))
  return *sums.cotangents(q.dtype, scoring), None, None


_attend = derivatives.with_custom_gradient(
  lambda *args: _forward(*args)[0], _forward, _backward
)
