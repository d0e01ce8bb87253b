"""Causal attention in plain XLA, in memory that is linear in length."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import derivatives
from jaxlm.kernels.attention import bands, masks
from jaxlm.kernels.attention import dense_attention as dense
from jaxlm.kernels.attention.banded_attention import attend_in_bands
from jaxlm.shapes import Tree

_UNROLLED = 1024  # Up to this length a few large products beat a loop.
_BLOCK = 256


def attend(q: Array, k: Array, v: Array, mask: masks.CausalMask) -> Array:
  length, window = q.shape[2], mask.window
  bounds = mask.as_bounds(length)
  if window and length > 4 * max(window, 64):
    local = bands.intervals(*bounds, window, mask.stride)
    return attend_in_bands(q, k, v, [local], mask.dropout)
  if length <= _UNROLLED:
    return _unrolled(q, k, v, mask)

  def blocks(x: Array, filler: int = 0) -> Array:
    x = masks.pad(x, _BLOCK, filler)
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, _BLOCK, *x.shape[3:]), 2, 0)

  arrays = jax.tree.map(blocks, (q * q.shape[-1] ** -0.5, k, v, mask.dropout))
  y = _in_a_loop(*arrays, tuple(blocks(x, -1) for x in bounds))
  return jax.lax.collapse(jnp.moveaxis(y, 0, 2), 2, 4)[:, :, :length]


def _unrolled(q: Array, k: Array, v: Array, mask: masks.CausalMask) -> Array:
  """Blocks of queries skip the keys that the mask hides from all of them."""
  length, dropout, blocks = q.shape[2], mask.dropout, []
  first, last, numbers = mask.as_bounds(length)
  reach = mask.window if mask.window and mask.bounds is None else length
  for start in range(0, length, 128):
    own = slice(start, start + 128)
    seen = slice(max(start + 1 - reach, 0), own.stop)
    visible = masks.band(first[..., own], last[..., own], numbers[..., seen])
    operands = q[:, :, own], k[:, :, seen], v[:, :, seen], visible
    blocks.append(dense.attend(*operands, dropout and dropout.cut(own, seen)))
  return jnp.concatenate(blocks, axis=2)


def _operands(args: Tree, i: Array, j: Array) -> tuple[Any, ...]:
  """What a dense kernel takes, for block i of the queries and j of the keys."""
  q, k, v, dropout, (first, last, numbers) = args
  dropout = dropout and dropout.part(lambda x: x[i], lambda x: x[j])
  return q[i], k[j], v[j], masks.band(first[i], last[i], numbers[j]), dropout


def _first_block(args: Tree, i: Array) -> Array:
  """Earlier blocks of keys lie before every query's window or document."""
  first, last, _ = args[-1]
  earliest = first[i].min(where=last[i] >= 0, initial=i * _BLOCK)
  return jnp.maximum(earliest // _BLOCK, 0)


def _forward(*args: Any) -> tuple[Array, Tree]:
  def add(operands: Tree, j: Array, sums: Tree) -> Tree:
    return dense.merge(sums, dense.forward(*_operands(*operands, j)))

  def row(i: Array) -> tuple[Array, Array]:
    own, log = dense.forward(*_operands(args, i, i))
    sums = own.astype(jnp.float32), log
    y, log = derivatives.bounded_loop(
      _first_block(args, i), i, len(args[0]), add, (args, i), sums
    )
    return y.astype(own.dtype), log

  y, log_normaliser = jax.lax.map(row, jnp.arange(len(args[0])))
  return y, (args, log_normaliser, y)


def _backward(saved: Tree, dy: Array) -> Tree:
  args, log_normaliser, y = saved
  by_query = log_normaliser, dense.mean_gradient(y, dy), dy

  def add(operands: Tree, j: Array, sums: Tree) -> Tree:
    args, by_query, i = operands
    parts = dense.backward(*_operands(args, i, j), *(x[i] for x in by_query))
    return jax.tree.map(_add_at, sums, (i, j, j), parts)

  def row(i: Array, sums: Tree) -> Tree:
    return derivatives.bounded_loop(
      _first_block(args, i), i + 1, len(dy), add, (args, by_query, i), sums
    )

  sums = tuple(jnp.zeros(x.shape, jnp.float32) for x in args[:3])
  sums = jax.lax.fori_loop(0, len(dy), row, sums)
  return *(x.astype(dy.dtype) for x in sums), None, None


def _add_at(x: Array, i: Array, part: Array) -> Array:
  return jax.lax.dynamic_update_index_in_dim(x, x[i] + part, i, 0)


# Each array is [blocks, batch, heads, tokens, ...].
_in_a_loop = derivatives.with_custom_gradient(
  lambda *args: _forward(*args)[0], _forward, _backward
)
