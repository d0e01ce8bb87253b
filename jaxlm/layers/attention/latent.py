"""Multi-head latent attention (DeepSeek-AI, 2024)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.core import tree
from jaxlm.core.layer import Layer
from jaxlm.kernels.attention.score_options import Scoring
from jaxlm.layers import initializers as init
from jaxlm.layers.attention import patterns
from jaxlm.layers.attention.heads import (
  Heads,
  head_size,
  merge,
  output_projection,
)
from jaxlm.layers.attention.kv_cache import KVCache
from jaxlm.layers.basic import Dense
from jaxlm.layers.combinators import Branch, Parallel, Serial
from jaxlm.layers.normalization import RMSNorm
from jaxlm.layers.positions.rotary import Rotary
from jaxlm.layers.weighted import Weight, Weighted


@dataclasses.dataclass(frozen=True)
class _Latent:
  """Causal attention whose cache has one head: each latent and its rotated key.

  Attributes:
    entries: [batch, 1, length, d_latent + d_rotary], for this chunk.
    to_keys: [d_latent, heads, d_head].
    to_values: [d_latent, heads, d_value].
  """

  entries: Array
  to_keys: Array
  to_values: Array

  def n_seen(self, length: int) -> np.ndarray:
    return patterns.Causal().n_seen(length)

  def __call__(
    self, q: Array, k: Array, v: Array, inputs: patterns.AttentionInputs
  ) -> tuple[Array, patterns.PatternCache]:
    cache, numbers = inputs.cache, inputs.numbers
    if inputs.capacity is not None:
      both = (
        self.entries,
        self.entries[..., :0],
      )  # The keys serve as values too.
      sizes = inputs.capacity, inputs.max_capacity
      cache = (cache or KVCache.empty(*both, *sizes)).write(*both, numbers)
    if inputs.cache is None:
      y, _ = patterns.Causal()(q, k, v, inputs._replace(capacity=None))
      return y, cache
    # Later chunks move the two projections onto the query and the output, so no
    # key or value of an earlier token is made again.
    d_latent, _, d_head = self.to_keys.shape
    absorbed = jnp.einsum('bhld,rhd->bhlr', q[..., :d_head], self.to_keys)
    q = jnp.concatenate([absorbed, q[..., d_head:]], -1)
    filled = cache.prefix(inputs.context.n_filled)
    filled = filled.replace(values=filled.keys)
    y = filled.read(q, 0 * numbers, numbers, inputs.scoring)[..., :d_latent]
    return jnp.einsum('bhlr,rhd->bhld', y, self.to_values), cache


class FromLatent(Heads, Weighted):
  """(q, its rotated part, the rotated key, the latent) -> what each one reads.

  All are [batch, length, width]. Its kernel makes each head's keys and values
  from the latent.
  """

  def __init__(
    self,
    n_heads: int,
    d_head: int,
    d_value: int,
    scale: float,
    gain: float,
    **options: Any,
  ) -> None:
    super().__init__(4, 1, n_heads, **options)
    shape, axes = (
      (lambda x: (x[3].shape[-1], n_heads * (d_head + d_value))),
      (None, 'heads'),
    )
    self.declare(
      {'kernel': Weight(init.GlorotUniformInitializer(), shape, axes)}
    )
    self._d_head, self._scoring = d_head, Scoring(scale * gain)
    # The gain comes with a scaling of positions, which trained weights may get.
    self.weight_settings = {**self.weight_settings, 'attention_scale': scale}

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    dtype = self.context.dtype or jnp.result_type(*inputs)
    q, q_rotated, k_rotated, latent = (x.astype(dtype) for x in inputs)

    def heads(x: Array) -> Array:
      return x.reshape(*x.shape[:2], self._n_heads, -1).swapaxes(1, 2)

    k, v = jnp.split(
      heads(self.project(latent)).astype(dtype), [self._d_head], -1
    )
    q = jnp.concatenate([heads(q), heads(q_rotated)], -1)
    k = jnp.concatenate([k, k_rotated[:, None].repeat(self._n_heads, 1)], -1)
    kernel = self.weights.astype(dtype).reshape(
      latent.shape[-1], self._n_heads, -1
    )
    pattern = _Latent(
      jnp.concatenate([latent, k_rotated], -1)[:, None],
      *jnp.split(kernel, [self._d_head], -1),
    )
    return merge(self.attend(pattern, q, k, v, self._scoring))


@configurable
def LatentAttention(
  d_model: int,
  n_heads: int = 1,
  d_head: int | None = None,
  d_value: int | None = None,
  d_rotary: int | None = None,
  d_latent: int | None = None,
  d_query_latent: int | None = None,
  rotary: Callable[..., Layer] | None = Rotary,
  scale: float | None = None,
  epsilon: float = 1e-6,
  dropout: float = 0.0,
  max_inference_length: int = 2048,
  output_initializer: init.Initializer | None = None,
  mode: str = 'train',
) -> Layer:
  """Causal self-attention whose keys and values come from one short latent.

  It takes [batch, length, d_model]. Its cache holds `d_latent + d_rotary`
  numbers for a token, however many heads there are.

  Args:
    d_model: The output's width.
    n_heads: The number of heads.
    d_head: The width of a query's and a key's part without positions, by
      default d_model / n_heads.
    d_value: The width of a value, by default `d_head`.
    d_rotary: The width of their part with positions, by default half of
      `d_head`. All heads share that part of the key.
    d_latent: The width of the latent, by default 4 * d_head.
    d_query_latent: If given, queries come from a latent of this width too.
    rotary: As for `CausalAttention`.
    scale: Multiplies the scores; by default (d_head + d_rotary) ** -0.5.
    epsilon: Of the latents' norms.
    dropout: The rate at which training drops attention weights.
    max_inference_length: How many positions predict mode takes.
    output_initializer: For the output projection's kernel.
    mode: 'train', 'eval' or 'predict'.
  """
  d_head = d_head or head_size(d_model, n_heads)
  d_rotary = d_rotary or max(d_head // 4, 1) * 2
  d_value, d_latent = d_value or d_head, d_latent or 4 * d_head

  def dense(name: str, width: int, *axes: str | None) -> Layer:
    return Dense(width, use_bias=False, axes=axes).named(name)

  def compress(name: str, width: int) -> list[Layer]:
    return [
      dense(name, width, 'embed', None),
      RMSNorm(epsilon).named(f'{name}_norm'),
    ]

  rotate = rotary(d_rotary, mode=mode) if rotary else None
  rotaries = tree.find(Serial(rotate), Rotary)
  gain = math.prod(x.scaling.score_gain for x in rotaries if x.scaling)
  source = None if d_query_latent else 'embed'
  queries = [
    compress('q_latent', d_query_latent) if d_query_latent else None,
    Branch(
      dense('q', n_heads * d_head, source, 'heads'),
      dense('q_rotary', n_heads * d_rotary, source, 'heads'),
    ),
  ]
  layer = Serial(
    Branch(
      queries,
      dense('k_rotary', d_rotary, 'embed', None),
      compress('latent', d_latent),
    ),
    Parallel([], rotate) if rotate else None,
    FromLatent(
      n_heads,
      d_head,
      d_value,
      scale or (d_head + d_rotary) ** -0.5,
      gain,
      dropout=dropout,
      mode=mode,
      capacity=max_inference_length,
    ).named('kv'),
    output_projection(d_model, output_initializer),
    name='LatentAttention',
  )
  layer.sizes = {'d_head': d_head, 'd_value': d_value}
  layer.sizes |= {'d_rotary': d_rotary, 'd_latent': d_latent}
  return layer
