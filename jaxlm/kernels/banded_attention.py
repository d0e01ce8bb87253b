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

from jaxlm.kernels import dense_attention as dense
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
  dropout: dense.Dropout | None = None,
) -> Array:
  """As `attend`. A query that no band gives a key reads its own value."""
  k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
  noise = dropout and _Noise.draw(dropout, q.shape[1:3])
  y, sees = _attend(q * q.shape[-1] ** -0.5, k, v, tuple(bands), noise)
  return jnp.where(sees, y, v)


class _Noise(NamedTuple):
  """Dropout that goes by a pair's tokens, from a random odd number for each.

  Going by places would let later tokens, which move those, change the mask.
  """

  rate: float
  queries: Array
  keys: Array

  @classmethod
  def draw(cls, dropout: dense.Dropout, shape: tuple[int, ...]) -> '_Noise':
    bits = jax.vmap(lambda rng: jax.random.bits(rng, (2, *shape)))(dropout.rngs)
    return cls(dropout.rate, *jnp.unstack(bits | 1, axis=1))

  def between(self, queries: Array, keys: Array) -> Callable[[Array], Array]:
    def drop(product: Array, weights: Array) -> Array:
      is_dropped = product >> 8 < jnp.uint32(self.rate * 2**24)
      return jnp.where(is_dropped, 0, weights / (1 - self.rate))

    rows, columns = take(self.queries, queries), take(self.keys, keys)
    return jax.tree_util.Partial(drop, rows[..., None] * columns[..., None, :])


class _Blocks:
  """The last of some bands, laid out for computing."""

  def __init__(self, bands: Sequence[Band], q: Array) -> None:
    *self._earlier, self._band = bands
    band, length = bands[-1], q.shape[2]
    n = -(-length // band.block)
    limit = _SCORES.get(jax.default_backend(), _MANY_SCORES)
    scores = math.prod(q.shape[:2]) * n * band.block**2 * len(band.offsets)
    self._n_groups = min(-(-scores // limit), n)
    self._wrap = n if band.n_blocks is None else band.n_blocks[..., None]
    self._size = -(-n // self._n_groups) * self._n_groups
    filler = [(0, 0), (0, 0), (0, self._size * band.block - length)]
    order = jnp.pad(band.order, filler, constant_values=-1)
    self._queries = order.reshape(*order.shape[:2], self._size, band.block)
    self._places = places(band.order)

  def _neighbours(self, sign: int) -> Array:
    """[batch, 1, blocks, offsets]. Each column is a permutation."""
    blocks = jnp.arange(self._size)[None, None, :, None]
    moved = blocks + sign * np.array(self._band.offsets)
    wrap = jnp.maximum(self._wrap, 1)
    return jnp.where(blocks < wrap, moved % wrap, blocks)

  def _visible(self, queries: Array, keys: Array) -> Array:
    def holds(band: Band) -> Array:
      return band.holds(
        jax.tree.map(lambda x: take(x, queries)[..., None], band.tags),
        jax.tree.map(lambda x: take(x, keys)[..., None, :], band.tags),
      )

    visible = (queries >= 0)[..., None] & (keys >= 0)[..., None, :]
    visible &= holds(self._band)
    for band in self._earlier:
      visible &= ~holds(band)
    return visible

  def map(
    self,
    f: Callable[..., Tree],
    q: Array,
    k: Array,
    v: Array,
    noise: _Noise | None,
    *more: Array,
  ) -> Tree:
    """Runs a dense kernel on each block. `more` has a value for each query."""
    keys = take(self._queries, self._neighbours(1))
    # A row with few blocks would meet some of them twice.
    is_new = np.arange(len(self._band.offsets))[None] < self._wrap
    keys = jnp.where(is_new[..., None], keys, -1).reshape(*keys.shape[:3], -1)

    def run(group: tuple[Array, Array]) -> Tree:
      queries, keys = group
      visible = self._visible(queries, keys)
      return jax.vmap(f)(
        take(q, queries),
        take(k, keys),
        take(v, keys),
        jnp.broadcast_to(visible, q.shape[:2] + visible.shape[2:]),
        noise and noise.between(queries, keys),
        *(take(x, queries) for x in more),
      )

    def split(x: Array) -> Array:
      x = x.reshape(*x.shape[:2], self._n_groups, -1, x.shape[-1])
      return jnp.moveaxis(x, 2, 0)

    def join(x: Array) -> Array:
      x = jnp.moveaxis(x, 0, 2)
      return x.reshape(*x.shape[:2], -1, x.shape[-1])

    groups = split(self._queries), split(keys)
    return jax.tree.map(join, jax.lax.map(run, groups))

  def by_query(self, x: Array) -> Array:
    """Puts a result of `map` back in the order of the tokens."""
    return take(x, self._places)

  def by_key(self, x: Array) -> Array:
    """The same, adding up over the blocks that read a token."""
    size, n = self._band.block, len(self._band.offsets)
    readers = take(self._neighbours(-1), self._places // size)
    parts = [
      take(x, (readers[..., i] * n + i) * size + self._places % size)
      for i in range(n)
    ]
    return functools.reduce(jnp.add, parts)


def _forward(
  q: Array, k: Array, v: Array, bands: Sequence[Band], noise: _Noise | None
) -> tuple[tuple[Array, Array], Tree]:
  outputs, logs = [], []
  for i in range(len(bands)):
    blocks = _Blocks(bands[: i + 1], q)
    y, log = map(blocks.by_query, blocks.map(dense.forward, q, k, v, noise))
    outputs.append(y)
    logs.append(log)
  total = functools.reduce(jnp.logaddexp, logs)
  sees = total > dense.HIDDEN / 2
  total = jnp.where(sees, total, 0)
  shares = [y * jnp.exp(s - total) for y, s in zip(outputs, logs, strict=True)]
  y = functools.reduce(jnp.add, shares).astype(v.dtype)
  return (y, sees), (q, k, v, bands, noise, total, y)


def _backward(saved: Tree, grads: tuple[Array, Any]) -> Tree:
  (q, k, v, bands, noise, total, y), dy = jax.lax.optimization_barrier(
    (saved, grads[0])
  )
  mean = dense.mean_gradient(y, dy)
  dq, dk, dv = map(jnp.zeros_like, (q, k, v))
  for i in range(len(bands)):
    blocks = _Blocks(bands[: i + 1], q)
    parts = blocks.map(dense.backward, q, k, v, noise, total, mean, dy)
    dq += blocks.by_query(parts[0])
    dk += blocks.by_key(parts[1])
    dv += blocks.by_key(parts[2])
  return dq, dk, dv, None, None


@jax.custom_vjp
def _attend(*args: Any) -> tuple[Array, Array]:
  return _forward(*args)[0]


_attend.defvjp(_forward, _backward)
