"""Initializers as Trax calls them: `initializer(shape, rng)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.kernels import hardware

Initializer = Callable[[Sequence[int], Array], Array]


def draw(
  initializer: Initializer, shape: Sequence[int], rng: Array, dtype: Any
) -> Array:
  if jax.default_backend() == 'cpu' and not isinstance(rng, jax.core.Tracer):
    # The random bits, and then the floats.
    what = f'Drawing weights of shape {tuple(shape)}'
    hardware.require_host_memory(8 * math.prod(shape), what)
  return jnp.asarray(initializer(tuple(shape), rng), dtype)


@configurable
def ConstantInitializer(value: float = 0.0) -> Initializer:
  return lambda shape, rng: jnp.full(shape, value)


@configurable
def RandomNormalInitializer(stddev: float = 0.01) -> Initializer:
  return lambda shape, rng: stddev * jax.random.normal(rng, shape)


@configurable
def RandomUniformInitializer(lim: float = 1.0) -> Initializer:
  return lambda shape, rng: jax.random.uniform(rng, shape, float, -lim, lim)


def ScaledInitializer(
  out_dim: int,
  in_dim: int,
  scale: float,
  mode: Literal['fan_in', 'fan_out', 'fan_avg'],
  distribution: Literal['normal', 'truncated_normal', 'uniform'],
) -> Initializer:
  """Draws with variance scale / fan. As in Trax, other axes do not count."""

  def init(shape: Sequence[int], rng: Array) -> Array:
    sizes = tuple(shape) if len(shape) > 1 else (math.prod(shape),) * 2
    fan_in, fan_out = sizes[in_dim], sizes[out_dim]
    fans = {'fan_in': fan_in, 'fan_out': fan_out}
    variance = scale / {**fans, 'fan_avg': (fan_in + fan_out) / 2}[mode]
    if distribution == 'uniform':
      return RandomUniformInitializer(math.sqrt(3 * variance))(shape, rng)
    if distribution == 'normal':
      return RandomNormalInitializer(math.sqrt(variance))(shape, rng)
    # Cutting a normal at two deviations leaves this much of its spread.
    stddev = math.sqrt(variance) / 0.8796256610342398
    return stddev * jax.random.truncated_normal(rng, -2, 2, shape)

  if distribution not in ('normal', 'truncated_normal', 'uniform'):
    raise ValueError(f'There is no distribution {distribution!r}.')
  return init


@configurable
def GlorotNormalInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_avg', 'normal')


@configurable
def GlorotUniformInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_avg', 'uniform')


@configurable
def LeCunNormalInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_in', 'normal')


@configurable
def LeCunUniformInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_in', 'uniform')


@configurable
def KaimingNormalInitializer(
  out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
  return LeCunNormalInitializer(out_dim, in_dim, 2 / math.hypot(1, param))


@configurable
def KaimingUniformInitializer(
  out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
  return LeCunUniformInitializer(out_dim, in_dim, 2 / math.hypot(1, param))


@configurable
def OrthogonalInitializer(stddev: float = 1.0) -> Initializer:
  return lambda shape, rng: jax.nn.initializers.orthogonal(stddev)(rng, shape)
