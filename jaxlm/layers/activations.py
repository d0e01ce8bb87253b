"""Activation functions."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.layers.base import Layer
from jaxlm.layers.combinators import PureLayer


@jax.custom_jvp
def _relu(x: Array) -> Array:
  return jnp.maximum(x, 0)


# From the output, which the next layer stores anyway, and not from the input.
_relu.defjvps(lambda dx, y, x: jnp.where(y > 0, dx, 0))


@configurable
def Relu() -> Layer:
  return PureLayer(_relu, name='Relu')


@configurable
def SquaredRelu() -> Layer:
  return PureLayer(lambda x: jnp.square(_relu(x)), name='SquaredRelu')


@configurable
def LeakyRelu(a: float = 0.01) -> Layer:
  return PureLayer(lambda x: jax.nn.leaky_relu(x, a), name='LeakyRelu')


@configurable
def Elu(a: float = 1.0) -> Layer:
  return PureLayer(lambda x: jax.nn.elu(x, a), name='Elu')


@configurable
def Selu(
  alpha: float = 1.6732632423543772, lmbda: float = 1.0507009873554805
) -> Layer:
  return PureLayer(lambda x: lmbda * jax.nn.elu(x, alpha), name='Selu')


@configurable
def Gelu() -> Layer:
  """The exact form, with erf."""
  return PureLayer(lambda x: jax.nn.gelu(x, approximate=False), name='Gelu')


@configurable
def FastGelu() -> Layer:
  """The tanh form, as in GPT-2."""
  return PureLayer(lambda x: jax.nn.gelu(x, approximate=True), name='FastGelu')


@configurable
def Swish() -> Layer:
  return PureLayer(jax.nn.silu, name='Swish')


@configurable
def Glu() -> Layer:
  """Gates the first half of the last axis with the sigmoid of the second."""
  return PureLayer(jax.nn.glu, name='Glu')


@configurable
def Sigmoid() -> Layer:
  return PureLayer(jax.nn.sigmoid, name='Sigmoid')


@configurable
def Tanh() -> Layer:
  return PureLayer(jnp.tanh, name='Tanh')


@configurable
def HardSigmoid() -> Layer:
  """Trax's form, which rises from -1 to 0."""
  return PureLayer(lambda x: jnp.clip(1 + x, 0, 1), name='HardSigmoid')


@configurable
def HardTanh() -> Layer:
  return PureLayer(jax.nn.hard_tanh, name='HardTanh')


@configurable
def Softplus() -> Layer:
  return PureLayer(jax.nn.softplus, name='Softplus')


@configurable
def Exp() -> Layer:
  return PureLayer(jnp.exp, name='Exp')


@configurable
def Log() -> Layer:
  return PureLayer(jnp.log, name='Log')
