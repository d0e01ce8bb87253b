"""Matrix products at a chosen precision."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import hardware, int8, precision
from jaxlm.kernels.int8 import Int8

_FEW_ROWS = 32


def project(x: Array, kernel: Array | Int8, dtype: Any = None) -> Array:
  """x @ kernel on the last axis, with the operands rounded to `dtype`."""
  if isinstance(kernel, Int8):
    return int8.project(x, kernel, dtype)
  result_type = jnp.result_type(x, kernel)
  dtype = dtype or result_type
  # With one batch axis, the gradients need no transposed copies.
  rows = _product(x.reshape(-1, x.shape[-1]), kernel.astype(dtype), 0, dtype)
  return rows.astype(result_type).reshape(*x.shape[:-1], kernel.shape[-1])


def _product(rows: Array, matrix: Array, axis: int, result_type: Any) -> Array:
  """Sums over an axis of the matrix, whose precision the rows take."""
  axes: Any = ([1], [axis]), ([], [])
  rows = rows.astype(matrix.dtype)
  is_narrow = matrix.dtype == jnp.bfloat16 and hardware.platform(rows) == 'cpu'

  def product(a: Array, b: Array) -> Array:
    return jax.lax.dot_general(a, b, axes, None, result_type)

  if matrix.dtype == jnp.float32 and 1 in (len(rows), matrix.shape[1 - axis]):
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
