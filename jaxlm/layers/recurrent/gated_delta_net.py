"""Gated DeltaNet (Yang et al., 2024), as in Qwen3.5."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers import initializers as init
from jaxlm.layers.attention.heads import head_size, output_projection
from jaxlm.layers.basic import divide
from jaxlm.layers.combinators import Branch
from jaxlm.layers.normalization import RMSNorm
from jaxlm.layers.recurrent.linear_recurrence import (
  Decay,
  LinearRecurrence,
  convolved,
  projection,
  split_heads,
)


@configurable
class GatedDeltaNet(Layer):
  """Linear attention by the delta rule, on [batch, length, d_model].

  Each head keeps a [d_head, d_value] matrix, which decays by a gate and in
  which a token replaces what its key had stored. So the cache does not grow.

  Args:
    d_model: The output's width.
    n_heads: The number of value heads.
    d_head: The width of a query and a key, by default d_model / n_heads.
    d_value: The width of a value, by default `d_head`.
    n_key_heads: The number of query and key heads, by default `n_heads`.
    kernel_size: Of the convolution over queries, keys and values.
    epsilon: Of the norm on each head's output.
    output_initializer: For the output projection's kernel.
    mode: 'train', 'eval' or 'predict'.
  """

  only_calls_sublayers = True

  def __init__(
    self,
    d_model: int,
    n_heads: int = 1,
    d_head: int | None = None,
    d_value: int | None = None,
    n_key_heads: int | None = None,
    kernel_size: int = 4,
    epsilon: float = 1e-6,
    output_initializer: init.Initializer | None = None,
    mode: str = 'train',
  ) -> None:
    d_head = d_head or head_size(d_model, n_heads)
    self._n_heads, self._n_key_heads = n_heads, n_key_heads or n_heads
    divide(n_heads, self._n_key_heads, 'n_key_heads')
    d_value = d_value or d_head
    keys, values = self._n_key_heads * d_head, n_heads * d_value
    inputs = Branch(
      *(
        convolved(projection(name, width), kernel_size, False, mode)
        for name, width in (('q', keys), ('k', keys), ('v', values))
      ),
      projection('gate', values),
      projection('rate', n_heads),
      [projection('step', n_heads), Decay()],
    )
    parts = (
      LinearRecurrence(True, mode),
      RMSNorm(epsilon),
      output_projection(d_model, output_initializer),
    )
    super().__init__(sublayers=[inputs, *parts], mode=mode)
    self.weight_settings = {'n_key_heads': self._n_key_heads}
    self.sizes = {'d_head': d_head, 'd_value': d_value, **self.weight_settings}

  def forward(self, x: Array) -> Array:
    inputs, recurrence, norm, output = self.sublayers
    q, k, v, gate, rate, log_decay, _ = inputs(x)
    q, k = (_unit(split_heads(each, self._n_key_heads)) for each in (q, k))
    v, rate = (
      split_heads(v, self._n_heads),
      jax.nn.sigmoid(rate.astype(jnp.float32)),
    )
    y = recurrence((q * q.shape[-1] ** -0.5, k, v, log_decay, rate))
    return output(norm(y).reshape(gate.shape) * jax.nn.silu(gate))


def _unit(x: Array) -> Array:
  x = x.astype(jnp.float32)
  return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
