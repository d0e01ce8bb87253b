"""Multi-head attention: causal, masked and cross.

Between layers, queries, keys and values are [batch, length, heads * d_head].
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels.attention.score_options import Bias, ScoreBias, Scoring
from jaxlm.layers import initializers as init
from jaxlm.layers.activations import Sigmoid
from jaxlm.layers.attention import patterns
from jaxlm.layers.attention.heads import (
  Heads,
  head_size,
  merge,
  output_projection,
)
from jaxlm.layers.basic import Dense
from jaxlm.layers.combinators import (
  Branch,
  Fn,
  Layers,
  Multiply,
  Parallel,
  Select,
  Serial,
)
from jaxlm.layers.convolution import CausalDepthwiseConv
from jaxlm.layers.normalization import RMSNorm
from jaxlm.layers.sparse.sparse_dense import FactoredDense, LocallyConvDense
from jaxlm.layers.wrappers import Cache


def _checked(window: int | None) -> int | None:
  if window is not None and window < 1:
    raise ValueError(f'window must be positive or None, not {window}.')
  return window


def _positive(name: str, value: float | None) -> float | None:
  if value is not None and not 0 < value < math.inf:
    raise ValueError(f'{name} must be a positive number or None, not {value}.')
  return None if value is None else float(value)


@configurable
def alibi(query: Array, key: Array, head: Array, n_heads: int) -> Array:
  """ALiBi (Press et al., 2022), as the `bias` of causal attention.

  A score falls in proportion to the distance from the key to the query. If
  `n_heads` is a power of two, head h has the slope 2 ** (-8 (h + 1) / n_heads).
  Heads past the last power of two take slopes between those, as in the paper's
  code.

  Args:
    query: int[queries, 1], the queries' positions.
    key: int[1, keys], the keys' positions.
    head: The index of the head, a scalar.
    n_heads: The number of query heads.

  Returns:
    float[queries, keys].
  """
  n = 2 ** (n_heads.bit_length() - 1)
  steps = np.concatenate([np.arange(n) + 1, np.arange(n_heads - n) + 0.5])
  return jnp.asarray(2 ** (-8 * steps / n), jnp.float32)[head] * (key - query)


@configurable
class DotProductCausalAttention(Heads):
  """(q, k, v) -> what each position reads from itself and those before it.

  Each is [batch, length, heads * d_head], and keys and values may have fewer
  heads. With a `window`, a position sees that many, itself included, and the KV
  cache is a ring of that size. The arguments are those of `CausalAttention`.
  """

  def __init__(
    self,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: str = 'train',
    n_heads: int = 1,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    bias: ScoreBias | None = None,
  ) -> None:
    super().__init__(3, 1, n_heads, dropout, mode, max_inference_length)
    self._pattern = patterns.Causal(_checked(window))
    self._scoring = Scoring(
      _positive('scale', scale), _positive('soft_cap', soft_cap)
    )
    if bias is not None and (isinstance(bias, Layer) or not callable(bias)):
      raise ValueError(
        'bias is a function of (query, key, head, n_heads), such as alibi, or '
        f'None; got {bias!r}. For biases in the projections, set use_bias.'
      )
    self._bias = bias
    settings = {
      'attention_scale': self._scoring.scale,
      'attention_soft_cap': self._scoring.soft_cap,
      'attention_bias': bias is not None,
    }
    self.weight_settings = {
      **self.weight_settings,
      **{name: value for name, value in settings.items() if value},
    }

  def forward(self, inputs: tuple[Array, Array, Array]) -> Array:
    q, k, v = self.split(*inputs)
    scoring = self._scoring
    if self._bias is not None:
      positions = self.positions(inputs[0])[:, None]
      bias = Bias.of_heads(self._bias, self._n_heads, q.shape[0], positions)
      scoring = dataclasses.replace(scoring, bias=bias)
    return merge(self.attend(self._pattern, q, k, v, scoring))


class PureAttention(Heads):
  """(q, k, v, mask) -> (what each query reads where the mask is true, mask).

  The mask broadcasts to [batch, heads, queries, keys]. With a `window`, a
  position sees those less than that far from it, on both sides.
  """

  def __init__(
    self,
    n_heads: int = 1,
    dropout: float = 0.0,
    mode: str = 'train',
    window: int | None = None,
  ) -> None:
    super().__init__(4, 2, n_heads, dropout, mode)
    self._window = _checked(window)

  def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    q, k, v = self.split(*inputs[:3])
    mask = inputs[3]
    visible = jnp.asarray(mask, bool)
    if self._window is not None:
      distance = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
      visible &= abs(distance) < self._window
    return merge(self.attend_where(visible, q, k, v)), mask


def _projections(
  d_feature: int,
  n_heads: int,
  n_kv_heads: int | None,
  d_head: int | None,
  use_bias: bool,
  qk_norm: bool | Callable[[], Layer],
  output_initializer: init.Initializer | None = None,
  after: Callable[[], Layer | None] = lambda: None,
  output_bias: bool = True,
) -> list[Layer]:
  """The layers that make queries, keys, values and the output."""
  size = d_head or head_size(d_feature, n_heads)
  n_kv_heads = n_kv_heads or n_heads
  if n_heads % n_kv_heads:
    raise ValueError(
      f'n_kv_heads={n_kv_heads} does not divide {n_heads} heads.'
    )

  def project(name: str, n: int, normalise: object) -> Layer:
    dense = Dense(n * size, use_bias=use_bias, axes=('embed', 'heads'))
    norm = [
      Fn('SplitHeads', lambda x: x.reshape(*x.shape[:-1], n, size)),
      (qk_norm if callable(qk_norm) else RMSNorm)().named(f'{name}_norm'),
      Fn('MergeHeads', lambda x: x.reshape(*x.shape[:-2], n * size)),
    ]
    layers = Serial(dense.named(name), after(), norm if normalise else None)
    return layers if len(layers.sublayers) > 1 else dense

  return [
    project('q', n_heads, qk_norm),
    project('k', n_kv_heads, qk_norm),
    project('v', n_kv_heads, False),
    output_projection(d_feature, output_initializer, use_bias and output_bias),
  ]


@configurable
def CausalAttention(
  d_feature: int,
  n_heads: int = 1,
  dropout: float = 0.0,
  max_inference_length: int = 2048,
  use_dconv: bool = False,
  mode: str = 'train',
  n_kv_heads: int | None = None,
  d_head: int | None = None,
  window: int | None = None,
  qk_norm: bool | Callable[[], Layer] = False,
  rotary: Callable[..., Layer] | None = None,
  use_bias: bool = True,
  output_initializer: init.Initializer | None = None,
  rotate_inputs: bool = False,
  scale: float | None = None,
  soft_cap: float | None = None,
  bias: ScoreBias | None = None,
  output_gate: bool = False,
  output_bias: bool = True,
) -> Layer:
  """Causal self-attention on [batch, length, d_feature].

  Args:
    d_feature: The output's width.
    n_heads: The number of query heads.
    dropout: The rate at which training drops attention weights.
    max_inference_length: How many positions predict mode takes.
    use_dconv: Whether a causal depthwise convolution follows each projection.
    mode: 'train', 'eval' or 'predict'.
    n_kv_heads: The number of key and value heads, by default `n_heads`.
    d_head: A head's width, by default d_feature / n_heads.
    window: How many positions each one sees, itself included; None for all.
    qk_norm: Whether each head's queries and keys are RMS-normalised, or what
      makes their norm.
    rotary: `Rotary`, or another function of (d_head, mode=) that gives a layer
      on queries and keys.
    use_bias: Whether the four projections have biases.
    output_initializer: For the output projection's kernel.
    rotate_inputs: Whether `rotary` turns the whole input, before the query and
      key projections, as in llaminate.
    scale: What multiplies the product of a query and a key; by default
      d_head ** -0.5.
    soft_cap: If given, scaled scores become soft_cap * tanh(scores / soft_cap),
      as in Gemma 2.
    bias: A function of (query, key, head, n_heads), such as `alibi`, whose
      result is added to one head's scores after the cap. It gets the positions
      within a document as int[queries, 1] and int[1, keys], and the head's
      index as a traced scalar. It must not close over weights.
    output_gate: Whether the sigmoid of a fifth projection of the input
      multiplies what the heads read, as in Qwen3.5.
    output_bias: If false, the output projection has no bias even with
      `use_bias`, as in Qwen2.
  """
  q, k, v, output = _projections(
    d_feature,
    n_heads,
    n_kv_heads,
    d_head,
    use_bias,
    qk_norm,
    output_initializer,
    lambda: CausalDepthwiseConv(mode=mode) if use_dconv else None,
    output_bias,
  )
  size = d_head or d_feature // n_heads
  if rotary and rotate_inputs:
    project = [
      Select([0, 0, 0]),
      rotary(d_feature, mode=mode),
      Parallel(q, k, v),
    ]
  else:
    project = [Branch(q, k, v), *([rotary(size, mode=mode)] if rotary else [])]
  attend = DotProductCausalAttention(
    dropout, max_inference_length, mode, n_heads, window, scale, soft_cap, bias
  )
  mix: list[Layers] = [project, attend]
  if output_gate:
    gate = Dense(n_heads * size, use_bias=use_bias, axes=('embed', 'heads'))
    mix = [Branch(mix, [gate.named('gate'), Sigmoid()]), Multiply()]
  layer = Serial(mix, output, name='CausalAttention')
  layer.sizes = {'n_kv_heads': n_kv_heads or n_heads, 'd_head': size}
  return layer


@configurable
def AttentionQKV(
  d_feature: int,
  n_heads: int = 1,
  dropout: float = 0.0,
  mode: str = 'train',
  cache_KV_in_predict: bool = False,
  q_sparsity: int | str | None = None,
  result_sparsity: int | str | None = None,
  *,
  n_kv_heads: int | None = None,
  d_head: int | None = None,
  window: int | None = None,
  qk_norm: bool = False,
  use_bias: bool = True,
) -> Layer:
  """(queries, keys, values, mask) -> (output, mask), with projections.

  For cross-attention, `cache_KV_in_predict` projects the source only once. A
  sparsity makes that projection a FactoredDense and a convolution with so many
  modules, and 'noop' leaves it out. The other arguments are those of
  CausalAttention and PureAttention.
  """
  if window is not None and mode == 'predict':
    raise ValueError('Only causal attention decodes with a window.')
  q, k, v, output = _projections(
    d_feature, n_heads, n_kv_heads, d_head, use_bias, qk_norm
  )
  if cache_KV_in_predict:
    k, v = Cache(k, mode), Cache(v, mode)

  def sparse(dense: Layer, sparsity: int | str | None) -> Layer:
    if sparsity is None:
      return dense
    if sparsity == 'noop':
      return Serial()
    n = int(sparsity)
    return Serial(
      FactoredDense(n, d_feature, d_feature),
      LocallyConvDense(n, d_feature // n, mode, 3, 3),
      name=dense.path_name,
    )

  return Serial(
    Parallel(sparse(q, q_sparsity), k, v),
    PureAttention(n_heads, dropout, mode, window),
    sparse(output, result_sparsity),
    name='Attention',
  )


@configurable
def Attention(
  d_feature: int,
  n_heads: int = 1,
  dropout: float = 0.0,
  mode: str = 'train',
  n_kv_heads: int | None = None,
  d_head: int | None = None,
  window: int | None = None,
  qk_norm: bool = False,
  use_bias: bool = True,
) -> Layer:
  """Masked self-attention: (x, mask) -> (output, mask)."""
  attention = AttentionQKV(
    d_feature,
    n_heads,
    dropout,
    mode,
    n_kv_heads=n_kv_heads,
    d_head=d_head,
    window=window,
    qk_norm=qk_norm,
    use_bias=use_bias,
  )
  return Serial(Select([0, 0, 0]), attention)


def PaddingMask(pad: int = 0) -> Layer:
  """[batch, length] ids -> [batch, 1, 1, length], false at `pad`."""

  def mask(ids: Array) -> Array:
    if ids.ndim != 2 or not ids.shape[1]:
      raise ValueError('Expected ids of shape [batch, length], with a length.')
    return (ids != pad)[:, None, None, :]

  return Fn(f'PaddingMask({pad})', mask)


def EncoderDecoderMask() -> Layer:
  """(targets, source mask) -> the mask as [batch, 1, target, source]."""

  def spread(targets: Array, mask: Array) -> Array:
    mask = mask.reshape(len(mask), 1, 1, -1)
    return jnp.repeat(mask, targets.shape[1], axis=2)

  return Fn('EncoderDecoderMask', spread)
