"""What linear attention and state space models share."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.core.cache import LayerCache
from jaxlm.core.layer import Layer
from jaxlm.kernels import recurrence
from jaxlm.layers.basic import Dense
from jaxlm.layers.combinators import Serial
from jaxlm.layers.convolution import CausalDepthwiseConv
from jaxlm.layers.weighted import Weight, Weighted


class _State(LayerCache):
  matrix: Array  # float32[batch, heads, d_key, d_value]

  axes = {'matrix': ('batch', 'heads', None, None)}  # noqa: RUF012


class LinearRecurrence(Layer):
  """(q, k, v, log_decay, rate) -> y, by a recurrence on a matrix for each head.

  At each token the state S, of [d_key, d_value], becomes
  `exp(log_decay) * S + rate * outer(k, v)`, and y is `q @ S`. A row runs in
  parallel chunks, and in predict mode S is the whole cache. Each document of a
  packed row starts from zeros, and padding leaves S as it is.

  q and k are [batch, length, key_heads, d_key], v and y are [batch, length,
  heads, d_value], and log_decay and rate are [batch, length, heads]. Each key
  head serves a group of neighbouring heads. It computes in float32.

  Args:
    delta_rule: Whether `v - k @ S`, with the decayed S, is written in place of
      v. That is stable for keys of unit length and rates from 0 to 2.
    mode: 'train', 'eval' or 'predict'.
  """

  def __init__(self, delta_rule: bool = False, mode: str = 'train') -> None:
    super().__init__(n_in=5, mode=mode)
    self._delta_rule = delta_rule
    self.weight_settings = {'delta_rule': delta_rule}

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    context = self.context
    q, k, v, log_decay, rate = (
      context.mask(x.astype(jnp.float32)) for x in inputs
    )
    batch, length, n_heads, d_value = v.shape
    if n_heads % k.shape[2]:
      raise ValueError(f'{k.shape[2]} key heads do not divide {n_heads} heads.')
    log_decay = jnp.maximum(log_decay, recurrence.FORGET)
    if context.segments is not None:
      starts = context.mask(context.positions(length) == 0)
      log_decay = jnp.where(starts[..., None], recurrence.FORGET, log_decay)

    empty = jnp.zeros((batch, n_heads, k.shape[3], d_value))
    y, state = sharding.by_heads(
      lambda v, q, k, *rest: recurrence.recur(q, k, v, *rest, self._delta_rule),
      *(x.swapaxes(1, 2) for x in (v, q, k, log_decay, rate)),
      empty if self.cache is None else self.cache.matrix,
    )
    self.cache = _State(state)
    return y.swapaxes(1, 2)


def _log_rates(shape: Sequence[int], rng: Array) -> Array:
  return jnp.log(jax.random.uniform(rng, shape, minval=1, maxval=16))


def _step_biases(shape: Sequence[int], rng: Array) -> Array:
  """Their softplus is log-uniform from 0.001 to 0.1."""
  low, high = math.log(0.001), math.log(0.1)
  steps = jnp.exp(jax.random.uniform(rng, shape, minval=low, maxval=high))
  return jnp.log(jnp.expm1(steps))


class Decay(Weighted):
  """[..., heads] -> (log_decay, time step), as Mamba makes them from an input.

  The step is `softplus(x + step_bias)`, and the log of the decay is that times
  `-exp(log_rate)`.
  """

  pointwise = True

  def __init__(self) -> None:
    weights = {
      'log_rate': Weight(_log_rates, (None,), ('heads',)),
      'step_bias': Weight(_step_biases, (None,), ('heads',)),
    }
    super().__init__(weights, n_out=2)

  def forward(self, x: Array) -> tuple[Array, Array]:
    log_rate, step_bias = self.weights
    step = jax.nn.softplus(x.astype(jnp.float32) + step_bias)
    return -jnp.exp(log_rate) * step, step


def projection(name: str, width: int, use_bias: bool = False) -> Layer:
  """A Dense layer whose outputs a mesh splits by heads."""
  return Dense(width, use_bias=use_bias, axes=('embed', 'heads')).named(name)


def convolved(dense: Layer, size: int, use_bias: bool, mode: str) -> Layer:
  """A named projection, then a short causal convolution and Swish."""
  convolution = CausalDepthwiseConv(size, _taps, use_bias=use_bias, mode=mode)
  convolution.activation = jax.nn.silu
  return Serial(dense, convolution.named(f'{dense.path_name}_conv'))


def _taps(shape: Sequence[int], rng: Array) -> Array:
  """Each channel has its own kernel, so only its length counts as fan-in."""
  return jax.random.uniform(rng, shape, minval=-1) * shape[0] ** -0.5


def split_heads(x: Array, n: int) -> Array:
  """[batch, length, n * d] -> [batch, length, n, d]."""
  return x.reshape(*x.shape[:2], n, -1)
