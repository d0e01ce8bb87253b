"""How exact matrix products are.

Unless told otherwise, an accelerator rounds the float32 operands of a product:
a GPU to TensorFloat-32, and a TPU to bfloat16. So layers always tell it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_EXACT = 'highest', 'tensorfloat32'  # On a CPU.


class tensorfloat32:
  """Float32 arrays, whose products an accelerator may round to 10 bits or more.

  It serves as a dtype, since NumPy takes any class with a `dtype` for one.
  """

  dtype = np.dtype('float32')


def of_products(dtype: Any) -> contextlib.AbstractContextManager[Any]:
  """Gives the products traced in a block the precision of a compute dtype."""
  if dtype is tensorfloat32:
    return jax.default_matmul_precision('tensorfloat32')
  is_narrow = dtype is not None and jnp.dtype(dtype).itemsize < 4
  return jax.default_matmul_precision('default' if is_narrow else 'highest')


def with_vector(product: Callable[..., Array], a: Array, b: Array) -> Array:
  """`product(a, b)`, in which one side is a single row or column.

  At the highest precision, XLA's CPU backend runs such a product ten times
  slower. Asking it for float32 by name is fast, but a TPU takes no such name.
  """

  def by_name(a: Array, b: Array) -> Array:
    with jax.default_matmul_precision('F32_F32_F32'):
      return product(a, b)

  is_exact = jax.config.jax_default_matmul_precision in _EXACT
  is_float32 = jnp.result_type(a, b) == jnp.float32
  if is_exact and is_float32 and jax.default_backend() == 'cpu':
    return jax.lax.platform_dependent(a, b, cpu=by_name, default=product)
  return product(a, b)


def name(dtype: Any) -> str:
  """The name under which a compute dtype is asked for."""
  if dtype is tensorfloat32:
    return 'tensorfloat32'
  return jnp.dtype(dtype or 'float32').name


def as_now(f: Callable[..., Any]) -> Callable[..., Any]:
  """`f`, held to the matmul precision that is in force now.

  JAX traces a custom derivative later, when the caller's setting has ended.
  """
  setting = jax.config.jax_default_matmul_precision

  def run(*args: Any) -> Any:
    with jax.default_matmul_precision(setting):
      return f(*args)

  return run
