"""Matrices in 8 bits, as differences from a mean row, scaled both ways."""

import dataclasses
import functools
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import hardware

_TOP = 127
_FINE = 2 * _TOP  # Steps of an input's second byte, in one of its first.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8:
  """A weight in 8 bits: values * scales * spreads + mean, with inputs last."""

  values: Array  # int8[*outputs, inputs]
  scales: Array  # float32[*outputs]
  mean: Array  # float32[inputs]
  spreads: Array  # float32[inputs]
  # The shape and dtype that it had, and the axes that became the last.
  shape: tuple[int, ...] = dataclasses.field(metadata={'static': True})
  dtype: Any = dataclasses.field(metadata={'static': True})
  inputs: tuple[int, ...] = dataclasses.field(metadata={'static': True})

  @property
  def size(self) -> int:
    return self.values.size


def is_int8(value: Any) -> TypeGuard[Int8]:
  return isinstance(value, Int8)


@functools.partial(jax.jit, static_argnums=1)
def quantize(weight: Array, inputs: tuple[int, ...]) -> Int8:
  """`inputs` are the axes that a product sums over."""
  rows = jnp.moveaxis(weight, inputs, range(-len(inputs), 0))
  rows = jax.lax.collapse(rows, weight.ndim - len(inputs)).astype(jnp.float32)
  # Outliers among the inputs tend to meet weights that all outputs share.
  mean = rows.mean(range(rows.ndim - 1))
  # What those weights do not share is small, and so needs finer steps.
  spreads = rows.std(range(rows.ndim - 1))
  rows, scales = _scaled((rows - mean) / jnp.where(spreads, spreads, 1))
  arrays = jnp.rint(rows).astype(jnp.int8), scales[..., 0], mean, spreads
  return Int8(*arrays, weight.shape, weight.dtype, inputs)


def dequantize(weight: Array | Int8) -> Array:
  """The array that an Int8 stands for. Any other weight is left as it is."""
  if not isinstance(weight, Int8):
    return weight
  rows = weight.values * weight.scales[..., None] * weight.spreads + weight.mean
  sizes = [weight.shape[axis] for axis in weight.inputs]
  rows = rows.reshape(*weight.scales.shape, *sizes).astype(weight.dtype)
  return jnp.moveaxis(rows, range(-len(sizes), 0), weight.inputs)


def _scaled(rows: Array) -> tuple[Array, Array]:
  scales = abs(rows).max(-1, keepdims=True) / _TOP
  return rows / jnp.where(scales, scales, 1), scales


@functools.partial(jax.jit, static_argnums=2)
def project(x: Array, weight: Int8, dtype: Any = None) -> Array:
  """[..., inputs] -> [..., all outputs], in float32."""
  rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
  shared = (rows * weight.mean).sum(-1, keepdims=True)
  rows, matrix = rows * weight.spreads, weight.values.reshape(-1, x.shape[-1])
  if hardware.platform((x, weight)) == 'cpu':
    y = _in_integers(rows, matrix)
  else:  # An accelerator widens the matrix as it reads it.
    rows, matrix = (a.astype(dtype or x.dtype) for a in (rows, matrix))
    y = jnp.matmul(rows, matrix.T, preferred_element_type=jnp.float32)
  return (y * weight.scales.ravel() + shared).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _in_integers(rows: Array, matrix: Array) -> Array:
  """An input goes as two bytes, so that an outlier does not drown the rest."""
  rows, scales = _scaled(rows)
  coarse = jnp.rint(rows)
  both = jnp.concatenate([coarse, jnp.rint((rows - coarse) * _FINE)])
  # With the matrix on the right, XLA would repack it at every call.
  sums = jax.lax.dot_general(
    matrix, both.astype(jnp.int8), (([1], [1]), ([], [])), None, jnp.int32
  )
  first, second = jnp.split(sums.astype(jnp.float32), 2, axis=1)
  return (first + second / _FINE).T * scales


# Rounding has no gradient, and an adapter's has to pass through its base.
_in_integers.defjvps(lambda d_rows, _, rows, matrix: d_rows @ matrix.T, None)


def take(weight: Int8, ids: Array) -> Array:
  """Rows of a table; NaN for an id past its end."""
  values, scales = (
    jnp.take(x, ids, axis=0) for x in (weight.values, weight.scales)
  )
  return values * scales[..., None] * weight.spreads + weight.mean
