"""Activation functions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import PureLayer


def _activation(name: str, f: Callable[[Array], Array], *args: float) -> Layer:
  layer = PureLayer(f, name=name)
  layer.weight_settings = {'activation': [name, *args] if args else name}
  return layer


@jax.custom_jvp
def _relu(x: Array) -> Array:
  return jnp.maximum(x, 0)


# From the output, which the next layer stores anyway, and not from the input.
_relu.defjvps(lambda dx, y, x: jnp.where(y > 0, dx, 0))


@configurable
def Relu() -> Layer:
  return _activation('Relu', _relu)


@configurable
def SquaredRelu() -> Layer:
  return _activation('SquaredRelu', lambda x: jnp.square(_relu(x)))


@configurable
def LeakyRelu(a: float = 0.01) -> Layer:
  return _activation('LeakyRelu', lambda x: jax.nn.leaky_relu(x, a), a)


@configurable
def Elu(a: float = 1.0) -> Layer:
  return _activation('Elu', lambda x: jax.nn.elu(x, a), a)


@configurable
def Selu(
  alpha: float = 1.6732632423543772, lmbda: float = 1.0507009873554805
) -> Layer:
  return _activation(
    'Selu', lambda x: lmbda * jax.nn.elu(x, alpha), alpha, lmbda
  )


@configurable
def Gelu() -> Layer:
  """The exact form, with erf."""
  return _activation('Gelu', lambda x: jax.nn.gelu(x, approximate=False))


@configurable
def FastGelu() -> Layer:
  """The tanh form, as in GPT-2."""
  return _activation('FastGelu', lambda x: jax.nn.gelu(x, approximate=True))


@configurable
def Swish() -> Layer:
  return _activation('Swish', jax.nn.silu)


@configurable
def Glu() -> Layer:
  """Gates the first half of the last axis with the sigmoid of the second."""
  return _activation('Glu', jax.nn.glu)


@configurable
def Sigmoid() -> Layer:
  return _activation('Sigmoid', jax.nn.sigmoid)


@configurable
def Tanh() -> Layer:
  return _activation('Tanh', jnp.tanh)


@configurable
def HardSigmoid() -> Layer:
  """Trax's form, which rises from -1 to 0."""
  return _activation('HardSigmoid', lambda x: jnp.clip(1 + x, 0, 1))


@configurable
def HardTanh() -> Layer:
  return _activation('HardTanh', jax.nn.hard_tanh)


@configurable
def Softplus() -> Layer:
  return _activation('Softplus', jax.nn.softplus)


@configurable
def Exp() -> Layer:
  return _activation('Exp', jnp.exp)


@configurable
def Log() -> Layer:
  return _activation('Log', jnp.log)
