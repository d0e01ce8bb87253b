"""Matrix products at a chosen precision."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import sharding
from jaxlm.kernels import hardware, int8, precision
from jaxlm.kernels.int8 import Int8

_FEW_ROWS = 32
_ALIGNED_ABOVE = 512  # Rows and columns, below which padding does not pay.


def project(x: Array, kernel: Array | Int8, dtype: Any = None) -> Array:
  """x @ kernel on the last axis, with the operands rounded to `dtype`."""
  if x.ndim > 2 and sharding.splits_length(x):
    # Two axes that are both split cannot be joined without gathering one.
    return jax.vmap(project, (0, None, None))(x, kernel, dtype)
  if isinstance(kernel, Int8):
    return int8.project(x, kernel, dtype)
  result_type = jnp.result_type(x, kernel)
  dtype = dtype or result_type
  # With one batch axis, the gradients need no transposed copies.
  rows = _product(x.reshape(-1, x.shape[-1]), kernel.astype(dtype), 0, dtype)
  return rows.astype(result_type).reshape(*x.shape[:-1], kernel.shape[-1])


def project_several(
  x: Array, kernels: Sequence[Array], axes: sharding.Axes, dtype: Any = None
) -> list[Array]:
  """`project` for several kernels that have these logical axes, at once."""
  n_shards = [1]
  if mesh := sharding.traced_mesh(kernels):
    n_shards = [
      w.shape[1]
      // sharding.weight_sharding(mesh, w.shape, axes).shard_shape(w.shape)[1]
      for w in kernels
    ]
  if len({*n_shards}) > 1 or len({w.dtype for w in kernels}) > 1:
    return [project(x, w, dtype) for w in kernels]
  # Each device joins its own columns, so that none has to move.
  parts = [w.reshape(len(w), n_shards[0], -1) for w in kernels]
  joined = jnp.concatenate(parts, 2).reshape(len(parts[0]), -1)
  y = project(x, joined, dtype)
  # Or XLA would cut the product up again, to go with the slices.
  y = jax.lax.optimization_barrier(y.astype(dtype or y.dtype)).astype(y.dtype)
  y = y.reshape(*x.shape[:-1], n_shards[0], -1)
  ends = np.cumsum([w.shape[2] for w in parts[:-1]])
  return [each.reshape(*x.shape[:-1], -1) for each in jnp.split(y, ends, -1)]


def _product(rows: Array, matrix: Array, axis: int, result_type: Any) -> Array:
  """Sums over an axis of the matrix, whose precision the rows take."""
  axes: Any = ([1], [axis]), ([], [])
  rows = rows.astype(matrix.dtype)
  is_cpu, width = hardware.platform(rows) == 'cpu', matrix.shape[1 - axis]
  is_narrow = matrix.dtype == jnp.bfloat16 and is_cpu
  if width % 8 and min(width, len(rows)) > _ALIGNED_ABOVE and not is_cpu:
    # Such as GPT-2's 50,257 ids, which would rule out the fastest kernels.
    padding = [(0, -width % 128), (0, 0)][:: 1 if axis else -1]
    # Without the barriers, XLA would take the padding out again.
    matrix = jax.lax.optimization_barrier(jnp.pad(matrix, padding))
    padded = _product(rows, matrix, axis, result_type)
    return jax.lax.optimization_barrier(padded)[:, :width]

  def product(a: Array, b: Array) -> Array:
    return jax.lax.dot_general(a, b, axes, None, result_type)

  if matrix.dtype == jnp.float32 and 1 in (len(rows), width):
    return precision.with_vector(product, rows, matrix)
  if len(rows) > 1 or not is_narrow:
    return product(rows, matrix)
  # For one row, XLA's CPU backend would widen the whole matrix first.
  twice = jnp.concatenate([rows, -rows])
  twice = jax.lax.dot_general(twice, matrix, axes, None, jnp.float32)
  return ((twice[:1] - twice[1:]) / 2).astype(result_type)


def project_onto_rows(
  x: Array, table: Array | Int8, dtype: Any = None
) -> Array:
  """x @ table.T."""
  if x.ndim > 2 and sharding.splits_length(x):  # As in `project`.
    return jax.vmap(project_onto_rows, (0, None, None))(x, table, dtype)
  if isinstance(table, Int8):
    return project(x, table, dtype)
  rows = x.reshape(-1, x.shape[-1])
  if table.dtype == dtype == jnp.bfloat16:
    # GPT-2's logits lie near -100, where bfloat16 has steps of a half.
    y = _product(rows, table, 1, jnp.float32)
  elif len(rows) >= _FEW_ROWS:
    y = project(rows, table.T, dtype)
  else:
    # Without the barrier, XLA's CPU backend may transpose the table each time.
    y = jax.lax.optimization_barrier(project(table, rows.T, dtype)).T
  return y.reshape(*x.shape[:-1], len(table))


def project_heads(x: Array, kernel: Array | Int8, dtype: Any = None) -> Array:
  """[batch, length, d] @ [heads, d, size] -> [batch, heads, length, size]."""
  if isinstance(kernel, Int8):
    y = project(x, kernel, dtype)
    return y.reshape(*x.shape[:2], *kernel.scales.shape).swapaxes(1, 2)
  (batch, length, _), (n_heads, d, _) = x.shape, kernel.shape
  if batch * length >= _FEW_ROWS:
    y = project(x, kernel.swapaxes(0, 1).reshape(d, -1), dtype)
    return y.reshape(batch, length, n_heads, -1).swapaxes(1, 2)
  # Transposing the kernel would cost more than the product.
  copies = jnp.broadcast_to(x, (n_heads, *x.shape))
  return jax.vmap(project, (0, 0, None), 1)(copies, kernel, dtype)
