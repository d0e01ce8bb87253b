"""Multi-head attention: causal, masked and cross.

Between layers, queries, keys and values are [batch, length, heads * d_head].
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels.attention.score_options import ScoreBias
from jaxlm.layers import initializers as init
from jaxlm.layers.activations import Sigmoid
from jaxlm.layers.attention.dot_product import (
  DotProductCausalAttention,
  PureAttention,
)
from jaxlm.layers.attention.heads import (
  head_size,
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

# From (n_heads, bidirectional) to a layer such as `RelativeBias`.
BiasFactory = Callable[[int, bool], Layer]


def _relative_bias(
  make: BiasFactory | None, n_heads: int, bidirectional: bool, depth: int
) -> list[Layer]:
  """Runs the layer that `make` gives under the top `depth` of the stack."""
  if make is None:
    return []
  if isinstance(make, Layer) or not callable(make):
    raise ValueError(
      'relative_bias is a function or a class that makes a layer: write '
      '`RelativeBias` and not `RelativeBias(...)`; in gin, `@RelativeBias`.'
    )
  layer = make(n_heads, bidirectional)

  def sink(n_top: int, n_under: int) -> Layer:
    return Select([*range(n_top, n_top + n_under), *range(n_top)])

  return [sink(depth, layer.n_in), layer, sink(layer.n_out, depth)]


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
  query_initializer: init.Initializer | None = None,
) -> list[Layer]:
  """The layers that make queries, keys, values and the output."""
  size = d_head or head_size(d_feature, n_heads)
  n_kv_heads = n_kv_heads or n_heads
  if n_heads % n_kv_heads:
    raise ValueError(
      f'n_kv_heads={n_kv_heads} does not divide {n_heads} heads.'
    )

  def project(name: str, n: int, normalise: object, **more: Any) -> Layer:
    dense = Dense(n * size, use_bias=use_bias, axes=('embed', 'heads'), **more)
    norm = [
      Fn('SplitHeads', lambda x: x.reshape(*x.shape[:-1], n, size)),
      (qk_norm if callable(qk_norm) else RMSNorm)().named(f'{name}_norm'),
      Fn('MergeHeads', lambda x: x.reshape(*x.shape[:-2], n * size)),
    ]
    layers = Serial(dense.named(name), after(), norm if normalise else None)
    return layers if len(layers.sublayers) > 1 else dense

  # Without one, gin may choose the initializer.
  of_q = {'kernel_initializer': query_initializer} if query_initializer else {}
  return [
    project('q', n_heads, qk_norm, **of_q),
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
  relative_bias: BiasFactory | None = None,
  query_initializer: init.Initializer | None = None,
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
    relative_bias: `RelativeBias`, or another function of (n_heads,
      bidirectional) that gives a layer, for a learned `bias`. That layer runs
      on the stack under the input, and its first output is the bias. So with
      `lambda *_: Dup()`, attention maps (x, bias) to (output, bias).
    query_initializer: For the query projection's kernel.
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
    query_initializer,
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
  biases = _relative_bias(relative_bias, n_heads, False, depth=1)
  scoring = scale, soft_cap, bias, bool(biases)
  attend = DotProductCausalAttention(
    dropout, max_inference_length, mode, n_heads, window, *scoring
  )
  mix: list[Layers] = [project, attend]
  if output_gate:
    gate = Dense(n_heads * size, use_bias=use_bias, axes=('embed', 'heads'))
    mix = [Branch(mix, [gate.named('gate'), Sigmoid()]), Multiply()]
  layer = Serial(biases, mix, output, name='CausalAttention')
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
  scale: float | None = None,
  relative_bias: BiasFactory | None = None,
  query_initializer: init.Initializer | None = None,
) -> Layer:
  """(queries, keys, values, mask) -> (output, mask), with projections.

  For cross-attention, `cache_KV_in_predict` projects the source only once. A
  sparsity makes that projection a FactoredDense and a convolution with so many
  modules, and 'noop' leaves it out. The other arguments are those of
  CausalAttention and PureAttention. A `relative_bias` is bidirectional, and its
  layer runs on the stack under the mask.
  """
  if window is not None and mode == 'predict':
    raise ValueError('Only causal attention decodes with a window.')
  if relative_bias is not None and mode == 'predict':
    raise ValueError('Only causal attention decodes with a relative_bias.')
  sizes = d_feature, n_heads, n_kv_heads, d_head
  q, k, v, output = _projections(
    *sizes, use_bias, qk_norm, query_initializer=query_initializer
  )
  biases = _relative_bias(relative_bias, n_heads, True, depth=4)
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
    biases,
    Parallel(sparse(q, q_sparsity), k, v),
    PureAttention(n_heads, dropout, mode, window, scale, bool(biases)),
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
  scale: float | None = None,
  relative_bias: BiasFactory | None = None,
  query_initializer: init.Initializer | None = None,
) -> Layer:
  """Masked self-attention: (x, mask) -> (output, mask), as `AttentionQKV`."""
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
    scale=scale,
    relative_bias=relative_bias,
    query_initializer=query_initializer,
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
