"""Matrix products at a chosen precision."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_FEW_ROWS = 32


def project(x: Array, kernel: Array, dtype: Any = None) -> Array:
  """x @ kernel on the last axis, with the operands rounded to `dtype`."""
  result_type = jnp.result_type(x, kernel)
  dtype = dtype or result_type
  # With one batch axis, the gradients need no transposed copies.
  rows = x.reshape(-1, x.shape[-1]).astype(dtype) @ kernel.astype(dtype)
  return rows.astype(result_type).reshape(*x.shape[:-1], kernel.shape[-1])


def project_onto_rows(x: Array, table: Array, dtype: Any = None) -> Array:
  """x @ table.T."""
  if x.size >= _FEW_ROWS * x.shape[-1]:
    return project(x, table.T, dtype)
  # Without the barrier, XLA's CPU backend may transpose the table at each call.
  y = project(table, x.reshape(-1, x.shape[-1]).T, dtype)
  return jax.lax.optimization_barrier(y).T.reshape(*x.shape[:-1], len(table))


def project_heads(x: Array, kernel: Array, dtype: Any = None) -> Array:
  """[batch, length, d] @ [heads, d, size] -> [batch, heads, length, size]."""
  (batch, length, _), (n_heads, d, _) = x.shape, kernel.shape
  if batch * length >= _FEW_ROWS:
    y = project(x, kernel.swapaxes(0, 1).reshape(d, -1), dtype)
    return y.reshape(batch, length, n_heads, -1).swapaxes(1, 2)
  # Transposing the kernel would cost more than the product.
  copies = jnp.broadcast_to(x, (n_heads, *x.shape))
  return jax.vmap(project, (0, 0, None), 1)(copies, kernel, dtype)
