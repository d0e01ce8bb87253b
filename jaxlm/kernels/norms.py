"""LayerNorm and RMSNorm, in forms that XLA compiles to few kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import derivatives

Affine = dict[str, Array]  # Any of 'scale' and 'bias', each [d].


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def normalise(
  x: Array, affine: Affine, center: bool, epsilon: float, dtype: Any = None
) -> Array:
  """Normalises the last axis of `x` in float32, and then scales and shifts it.

  Args:
    x: [..., d].
    affine: The scale and the bias, if there are any.
    center: Whether the mean is subtracted first.
    epsilon: Added to the variance.
    dtype: Of the result; by default, that of the operands.
  """
  dtype = dtype or jnp.result_type(x, *affine.values(), float)

  def standardised(x: Array) -> tuple[Array, Array]:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    x = x - x.mean(-1, keepdims=True) if center else x
    factor = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    return x * factor, factor

  def primal(x: Array, affine: Affine) -> Array:
    # With axes of size 1, a GPU would take two kernels for a single row.
    y, _ = standardised(x.ravel() if x.size == x.shape[-1] else x)
    y = y * affine.get('scale', 1) + affine.get('bias', 0)
    return y.astype(dtype).reshape(x.shape)

  def backward(inputs: tuple[Array, Affine], dy: Array) -> tuple[Array, Affine]:
    # Recomputing is quicker than storing, and the barrier makes XLA do it.
    x, affine, dy = jax.lax.optimization_barrier((*inputs, dy))
    (y, factor), rows = standardised(x), tuple(range(x.ndim - 1))
    dy = dy.astype(y.dtype)
    g = dy * affine.get('scale', 1)
    dx = g - y * (g * y).mean(-1, keepdims=True)
    dx -= g.mean(-1, keepdims=True) if center else 0
    terms = {'scale': dy * y, 'bias': dy}
    grads = {k: terms[k].sum(rows).astype(w.dtype) for k, w in affine.items()}
    return (dx * factor).astype(x.dtype), grads

  return derivatives.with_custom_gradient(
    primal, lambda *inputs: (primal(*inputs), inputs), backward
  )(x, affine)
