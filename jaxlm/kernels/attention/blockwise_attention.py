"""Causal attention in plain XLA, in memory that is linear in length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import derivatives, hardware
from jaxlm.kernels.attention import bands, masks
from jaxlm.kernels.attention import dense_attention as dense
from jaxlm.kernels.attention.banded_attention import attend_in_bands, sizes_for
from jaxlm.kernels.attention.score_options import Scoring

_UNROLLED = 1024  # Up to this length a few large products beat a loop.
_BLOCK = 256


class _Blocks(NamedTuple):
  """A sequence in blocks: tokens' arrays are [blocks, batch, heads, tokens]."""

  q: Array  # Already scaled.
  k: Array
  v: Array
  scoring: Scoring
  dropout: masks.Dropout | None
  bounds: masks.Bounds

  def operands(self, i: Array, j: Array) -> dense.Operands:
    """What a dense kernel takes, for block i of queries and block j of keys."""
    q, k, v, scoring, dropout, (first, last, numbers) = self
    part = (lambda x: x[i]), (lambda x: x[j])
    dropout, scoring = dropout and dropout.part(*part), scoring.part(*part)
    qkv = q[i], k[j], v[j]
    return *qkv, masks.band(first[i], last[i], numbers[j]), dropout, scoring

  def first_seen(self, i: Array) -> Array:
    """The first block of keys in the window or document of block i."""
    first, last, _ = self.bounds
    earliest = first[i].min(where=last[i] >= 0, initial=i * _BLOCK)
    return jnp.maximum(earliest // _BLOCK, 0)


_Residuals = tuple[_Blocks, Array, Array]  # With the logsumexp and the output.


def attend(q: Array, k: Array, v: Array, mask: masks.CausalMask) -> Array:
  """As `dispatch.attend_causally`, on any device and under any mask."""
  length, window, scoring = q.shape[2], mask.window, mask.scoring
  bounds = mask.as_bounds(length)
  if window and length > 4 * max(window, 64):
    local = bands.intervals(*bounds, window, mask.stride, sizes_for(q).block)
    return attend_in_bands(q, k, v, [local], mask.dropout, scoring)
  if length <= _UNROLLED and hardware.platform(q) == 'cpu':
    return _unrolled(q, k, v, mask)
  if length <= _UNROLLED:
    # The gradient would otherwise keep a copy of the keys for each block.
    return jax.checkpoint(_unrolled, policy=_unless_slice)(q, k, v, mask)

  def blocks(x: Array, filler: int = 0) -> Array:
    x = masks.pad(x, _BLOCK, filler)
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, _BLOCK, *x.shape[3:]), 2, 0)

  q, k, v, dropout = jax.tree.map(
    blocks, (scoring.scaled(q), k, v, mask.dropout)
  )
  bounds = jax.tree.map(lambda x: blocks(x, -1), tuple(bounds))
  y = _in_a_loop(
    _Blocks(q, k, v, scoring.part(blocks, blocks), dropout, bounds)
  )
  return jax.lax.collapse(jnp.moveaxis(y, 0, 2), 2, 4)[:, :, :length]


def _unless_slice(primitive: Any, *_: Any, **__: Any) -> bool:
  return primitive is not jax.lax.slice_p


def _unrolled(q: Array, k: Array, v: Array, mask: masks.CausalMask) -> Array:
  """Blocks of queries skip the keys that the mask hides from all of them."""
  length, blocks = q.shape[2], []
  first, last, numbers = mask.as_bounds(length)
  reach = mask.window if mask.window and mask.bounds is None else length
  for start in range(0, length, 128):
    own = slice(start, start + 128)
    seen = slice(max(start + 1 - reach, 0), own.stop)
    visible = masks.band(first[..., own], last[..., own], numbers[..., seen])
    operands = q[:, :, own], k[:, :, seen], v[:, :, seen], visible
    dropout = mask.dropout and mask.dropout.cut(own, seen)
    blocks.append(dense.attend(*operands, dropout, mask.scoring.cut(own, seen)))
  return jnp.concatenate(blocks, axis=2)


def _forward(blocks: _Blocks) -> tuple[Array, _Residuals]:
  n_blocks = len(blocks.q)

  def add(
    operands: tuple[_Blocks, Array], j: Array, sums: tuple[Array, Array]
  ) -> tuple[Array, Array]:
    blocks, i = operands
    return dense.merge(sums, dense.forward(*blocks.operands(i, j)))

  def row(i: Array) -> tuple[Array, Array]:
    own, logsumexp = dense.forward(*blocks.operands(i, i))
    sums = own.astype(jnp.float32), logsumexp
    y, logsumexp = derivatives.bounded_loop(
      blocks.first_seen(i), i, n_blocks, add, (blocks, i), sums
    )
    return y.astype(own.dtype), logsumexp

  y, logsumexp = jax.lax.map(row, jnp.arange(n_blocks))
  return y, (blocks, logsumexp, y)


def _backward(residuals: _Residuals, dy: Array) -> tuple[tuple[object, ...]]:
  blocks, logsumexp, y = residuals
  by_query = logsumexp, dense.mean_gradient(y, dy), dy

  def add(
    operands: tuple[_Blocks, tuple[Array, ...], Array],
    j: Array,
    sums: dense.Gradients,
  ) -> dense.Gradients:
    blocks, by_query, i = operands
    part = dense.backward(*blocks.operands(i, j), *(x[i] for x in by_query))
    dq, dk, dv = map(_add_at, sums[:3], (i, j, j), part[:3])
    return dense.Gradients(dq, dk, dv, sums.add_bias(part.bias))

  def row(i: Array, sums: dense.Gradients) -> dense.Gradients:
    return derivatives.bounded_loop(
      blocks.first_seen(i), i + 1, len(dy), add, (blocks, by_query, i), sums
    )

  sums = jax.lax.fori_loop(0, len(dy), row, dense.Gradients.zeros(*blocks[:4]))
  grads = *sums.cotangents(dy.dtype, blocks.scoring), None, None
  return (_Blocks._make(grads),)


def _add_at(x: Array, i: Array, part: Array) -> Array:
  return jax.lax.dynamic_update_index_in_dim(x, x[i] + part, i, 0)


_in_a_loop = derivatives.with_custom_gradient(
  lambda blocks: _forward(blocks)[0], _forward, _backward
)
