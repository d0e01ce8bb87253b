"""Initializers as Trax calls them: `initializer(shape, rng)`."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlm.config import configurable
from jaxlm.kernels import hardware

# From a weight's shape and a random key to its first value.
Initializer = Callable[[Sequence[int], Array], Array]


def draw(
  initializer: Initializer, shape: Sequence[int], rng: Array, dtype: DTypeLike
) -> Array:
  """Calls an initializer, and returns its array of `shape` as `dtype`.

  On a CPU, a weight too large for the host's memory is an error before it is
  allocated.
  """
  if jax.default_backend() == 'cpu' and not isinstance(rng, jax.core.Tracer):
    # The random bits, and then the floats.
    what = f'Drawing weights of shape {tuple(shape)}'
    hardware.require_host_memory(8 * math.prod(shape), what)
  return jnp.asarray(initializer(tuple(shape), rng), dtype)


@configurable
def ConstantInitializer(value: float = 0.0) -> Initializer:
  """An initializer that fills a weight with `value`."""
  return lambda shape, rng: jnp.full(shape, value)


@configurable
def RandomNormalInitializer(stddev: float = 0.01) -> Initializer:
  """An initializer that draws from a normal distribution with mean 0."""
  return lambda shape, rng: stddev * jax.random.normal(rng, shape)


@configurable
def RandomUniformInitializer(lim: float = 1.0) -> Initializer:
  """An initializer that draws uniformly between -lim and lim."""
  return lambda shape, rng: jax.random.uniform(rng, shape, float, -lim, lim)


def ScaledInitializer(
  out_dim: int,
  in_dim: int,
  scale: float,
  mode: Literal['fan_in', 'fan_out', 'fan_avg'],
  distribution: Literal['normal', 'truncated_normal', 'uniform'],
) -> Initializer:
  """An initializer that draws with mean 0 and variance scale / fan.

  As in Trax, axes other than these two do not count towards the fan, not even
  a convolution's window. For a vector, both fans are its size.

  Args:
    out_dim: The axis of a weight whose size is fan_out.
    in_dim: The axis whose size is fan_in.
    scale: The variance times the fan.
    mode: Which fan: 'fan_in', 'fan_out', or 'fan_avg' for their mean.
    distribution: 'normal', 'uniform', or 'truncated_normal', which is cut at
      two standard deviations and widened to keep the variance.
  """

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
  """A normal initializer with variance 2 * scale / (fan_in + fan_out).

  fan_in and fan_out are the sizes of a weight's axes `in_dim` and `out_dim`.
  """
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_avg', 'normal')


@configurable
def GlorotUniformInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  """A uniform initializer with variance 2 * scale / (fan_in + fan_out).

  fan_in and fan_out are the sizes of a weight's axes `in_dim` and `out_dim`.
  """
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_avg', 'uniform')


@configurable
def LeCunNormalInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  """A normal initializer with variance scale / fan_in.

  fan_in is the size of a weight's axis `in_dim`.
  """
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_in', 'normal')


@configurable
def LeCunUniformInitializer(
  out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
  """A uniform initializer with variance scale / fan_in.

  fan_in is the size of a weight's axis `in_dim`.
  """
  return ScaledInitializer(out_dim, in_dim, scale, 'fan_in', 'uniform')


@configurable
def KaimingNormalInitializer(
  out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
  """A normal initializer for a layer that follows a ReLU.

  The variance is 2 / (sqrt(1 + param ** 2) * fan_in), as in Trax. `param` is
  the slope of a leaky ReLU, and fan_in the size of a weight's axis `in_dim`.
  """
  return LeCunNormalInitializer(out_dim, in_dim, 2 / math.hypot(1, param))


@configurable
def KaimingUniformInitializer(
  out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
  """A uniform initializer for a layer that follows a ReLU.

  The variance is 2 / (sqrt(1 + param ** 2) * fan_in), as in Trax. `param` is
  the slope of a leaky ReLU, and fan_in the size of a weight's axis `in_dim`.
  """
  return LeCunUniformInitializer(out_dim, in_dim, 2 / math.hypot(1, param))


@configurable
def OrthogonalInitializer(stddev: float = 1.0) -> Initializer:
  """An initializer that draws an orthogonal matrix, times `stddev`.

  The last axis of a weight gives the columns, and all others the rows.
  """
  return lambda shape, rng: jax.nn.initializers.orthogonal(stddev)(rng, shape)
