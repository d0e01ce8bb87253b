"""Activation functions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels import hardware
from jaxlm.layers.combinators import PureLayer


def _activation(name: str, f: Callable[[Array], Array], *args: float) -> Layer:
  """A layer that applies `f`, and records its name and `args` with weights."""
  layer = PureLayer(f, name=name)
  layer.weight_settings = {'activation': [name, *args] if args else name}
  return layer


def _recomputed(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
  """`f`, whose gradient keeps only its input where arithmetic is cheap."""
  return lambda x: (f if hardware.platform(x) == 'cpu' else jax.checkpoint(f))(
    x
  )


@jax.custom_jvp
def _relu(x: Array) -> Array:
  return jnp.maximum(x, 0)


# From the output, which the next layer stores anyway, and not from the input.
_relu.defjvps(lambda dx, y, x: jnp.where(y > 0, dx, 0))


@configurable
def Relu() -> Layer:
  """The rectified linear unit: max(x, 0) for each element."""
  return _activation('Relu', _relu)


@configurable
def SquaredRelu() -> Layer:
  """max(x, 0) ** 2 for each element."""
  return _activation('SquaredRelu', lambda x: jnp.square(_relu(x)))


@configurable
def LeakyRelu(a: float = 0.01) -> Layer:
  """For each element, x if it is positive, and otherwise a * x."""
  return _activation('LeakyRelu', lambda x: jax.nn.leaky_relu(x, a), a)


@configurable
def Elu(a: float = 1.0) -> Layer:
  """The exponential linear unit: x if positive, else a * (exp(x) - 1)."""
  return _activation('Elu', lambda x: jax.nn.elu(x, a), a)


@configurable
def Selu(
  alpha: float = 1.6732632423543772, lmbda: float = 1.0507009873554805
) -> Layer:
  """The scaled exponential linear unit: `lmbda` times Elu(alpha)."""
  return _activation(
    'Selu', lambda x: lmbda * jax.nn.elu(x, alpha), alpha, lmbda
  )


@configurable
def Gelu() -> Layer:
  """The Gaussian error linear unit: x * (1 + erf(x / sqrt(2))) / 2."""
  return _activation('Gelu', _recomputed(lambda x: jax.nn.gelu(x, False)))


@configurable
def FastGelu() -> Layer:
  """The approximation of Gelu with tanh in place of erf, as in GPT-2."""
  return _activation('FastGelu', _recomputed(lambda x: jax.nn.gelu(x, True)))


@configurable
def Swish() -> Layer:
  """x * sigmoid(x) for each element, which is also called SiLU."""
  return _activation('Swish', jax.nn.silu)


@configurable
def Glu() -> Layer:
  """The gated linear unit, from [..., 2 * d] to [..., d].

  It multiplies the first half of the last axis by the sigmoid of the second.
  """
  return _activation('Glu', jax.nn.glu)


@configurable
def Sigmoid() -> Layer:
  """The logistic function: 1 / (1 + exp(-x)) for each element."""
  return _activation('Sigmoid', jax.nn.sigmoid)


@configurable
def Tanh() -> Layer:
  """The hyperbolic tangent of each element."""
  return _activation('Tanh', jnp.tanh)


@configurable
def HardSigmoid() -> Layer:
  """clip(1 + x, 0, 1) for each element, as in Trax.

  It rises between x = -1 and x = 0, unlike `jax.nn.hard_sigmoid`.
  """
  return _activation('HardSigmoid', lambda x: jnp.clip(1 + x, 0, 1))


@configurable
def HardTanh() -> Layer:
  """clip(x, -1, 1) for each element."""
  return _activation('HardTanh', jax.nn.hard_tanh)


@configurable
def Softplus() -> Layer:
  """log(1 + exp(x)) for each element."""
  return _activation('Softplus', jax.nn.softplus)


@configurable
def Exp() -> Layer:
  """The exponential of each element."""
  return _activation('Exp', jnp.exp)


@configurable
def Log() -> Layer:
  """The natural logarithm of each element."""
  return _activation('Log', jnp.log)
