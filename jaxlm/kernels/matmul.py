"""Matrix products at a chosen precision."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def project(x: Array, kernel: Array, dtype: Any = None) -> Array:
  """x @ kernel on the last axis, with the operands rounded to `dtype`."""
  result_type = jnp.result_type(x, kernel)
  dtype = dtype or result_type
  # With one batch axis, the gradients need no transposed copies.
  rows = x.reshape(-1, x.shape[-1]).astype(dtype) @ kernel.astype(dtype)
  return rows.astype(result_type).reshape(*x.shape[:-1], kernel.shape[-1])
