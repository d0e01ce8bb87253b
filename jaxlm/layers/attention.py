"""Multi-head attention: causal, masked and cross.

Between layers, queries, keys and values are [batch, length, heads * d_head].
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.kernels import attention as kernels
from jaxlm.kernels.kv_cache import KVCache
from jaxlm.layers import initializers as init
from jaxlm.layers.base import Layer
from jaxlm.layers.combinators import Branch, Fn, Parallel, Select, Serial
from jaxlm.layers.convolution import CausalDepthwiseConv
from jaxlm.layers.core import Dense, dropout_rate
from jaxlm.layers.normalization import RMSNorm
from jaxlm.layers.wrappers import Cache


class _Heads(Layer):
  """What the two weightless cores share."""

  def __init__(
    self,
    n_in: int,
    n_out: int,
    n_heads: int,
    window: int | None,
    dropout: float,
    mode: str,
  ) -> None:
    if window is not None and window < 1:
      raise ValueError(f'window must be positive or None, not {window}.')
    super().__init__(n_in, n_out, mode=mode)
    self._n_heads, self._window = n_heads, window
    self._rate = dropout_rate(dropout, mode)

  def _split(self, q: Array, k: Array, v: Array) -> list[Array]:
    """To [batch, heads, length, d_head]; k and v may have fewer heads."""
    n_kv_heads = k.shape[-1] // _head_size(q.shape[-1], self._n_heads)
    dtype = self.context.dtype or jnp.result_type(q, k, v)
    return [
      x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2).astype(dtype)
      for x, n in ((q, self._n_heads), (k, n_kv_heads), (v, n_kv_heads))
    ]

  def _dropout(self, q: Array) -> kernels.Dropout | None:
    if not self._rate:
      return None
    return kernels.Dropout(self._rate, jax.random.split(self.rng, len(q)))


def _merge(x: Array) -> Array:
  return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def _head_size(d_feature: int, n_heads: int) -> int:
  if d_feature % n_heads:
    raise ValueError(
      f'n_heads={n_heads} does not divide the width {d_feature}.'
    )
  return d_feature // n_heads


@configurable
class DotProductCausalAttention(_Heads):
  """(q, k, v) -> what each position reads from itself and those before it.

  With a `window`, a position sees that many, itself included, and the cache
  is a ring of that size.
  """

  def __init__(
    self,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: str = 'train',
    n_heads: int = 1,
    window: int | None = None,
  ) -> None:
    super().__init__(3, 1, n_heads, window, dropout, mode)
    self.max_len = max_inference_length if mode == 'predict' else None
    self._capacity = min(window or max_inference_length, max_inference_length)

  def forward(self, inputs: tuple[Array, Array, Array]) -> Array:
    context, cache, window = self.context, self.cache, self._window
    positions = self.positions(inputs[0])
    q, k, v = self._split(*inputs)
    # Each token gets a number, and sees the keys from `reach` below it.
    reach = positions if window is None else jnp.minimum(positions, window - 1)
    numbers = (
      context.indices(q.shape[2])
      if cache is None
      else context.mask(positions, -1)
    )
    if self.mode == 'predict':
      past = cache or KVCache.empty(k, v, self._capacity)
      self.cache = past.write(k, v, numbers)

    if cache is None:
      visible = None
      if not context.is_plain:
        visible = kernels.band(numbers - reach, numbers, numbers)
      return _merge(
        kernels.attend_causally(q, k, v, window, self._dropout(q), visible)
      )

    if window is None or q.shape[2] == 1:
      k, v, keys = self.cache.keys, self.cache.values, self.cache.positions()
    else:  # The chunk has overwritten slots that its first tokens still need.
      k = jnp.concatenate([cache.keys, k], axis=2)
      v = jnp.concatenate([cache.values, v], axis=2)
      keys = jnp.concatenate([cache.positions(), numbers], axis=1)
    visible = kernels.band(numbers - reach, numbers, keys)
    return _merge(kernels.attend(q, k, v, visible))


class PureAttention(_Heads):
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
    super().__init__(4, 2, n_heads, window, dropout, mode)

  def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    if self.context.segments is not None:
      raise ValueError('Masked and cross attention do not take packed rows.')
    q, k, v = self._split(*inputs[:3])
    mask = inputs[3]
    visible = jnp.asarray(mask, bool)
    if self._window is not None:
      distance = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
      visible &= abs(distance) < self._window
    y = kernels.attend(q, k, v, visible, self._dropout(q))
    # A query that sees nothing must not read the padding instead.
    return _merge(y * visible.any(-1, keepdims=True)), mask


def _projections(
  d_feature: int,
  n_heads: int,
  n_kv_heads: int | None,
  d_head: int | None,
  use_bias: bool,
  qk_norm: bool,
  output_initializer: init.Initializer | None = None,
  after: Callable[[], Layer | None] = lambda: None,
) -> list[Layer]:
  """The layers that make queries, keys, values and the output."""
  size = d_head or _head_size(d_feature, n_heads)
  n_kv_heads = n_kv_heads or n_heads
  if n_heads % n_kv_heads:
    raise ValueError(
      f'n_kv_heads={n_kv_heads} does not divide {n_heads} heads.'
    )

  def project(name: str, n: int, normalise: bool) -> Layer:
    dense = Dense(n * size, use_bias=use_bias, axes=('embed', 'heads'))
    norm = [
      Fn('SplitHeads', lambda x: x.reshape(*x.shape[:-1], n, size)),
      RMSNorm().named(f'{name}_norm'),
      Fn('MergeHeads', lambda x: x.reshape(*x.shape[:-2], n * size)),
    ]
    layers = Serial(dense.named(name), after(), norm if normalise else None)
    return layers if len(layers.sublayers) > 1 else dense

  output = Dense(
    d_feature,
    output_initializer or init.GlorotUniformInitializer(),
    use_bias=use_bias,
    axes=('heads', 'embed'),
  )
  return [
    project('q', n_heads, qk_norm),
    project('k', n_kv_heads, qk_norm),
    project('v', n_kv_heads, False),
    output.named('output'),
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
  qk_norm: bool = False,
  rotary: Callable[..., Layer] | None = None,
  use_bias: bool = True,
  output_initializer: init.Initializer | None = None,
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
    qk_norm: Whether each head's queries and keys are RMS-normalised.
    rotary: `Rotary`, or another function of (d_head, mode=) that gives a layer
      on queries and keys.
    use_bias: Whether the four projections have biases.
    output_initializer: For the output projection's kernel.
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
  )
  return Serial(
    Branch(q, k, v),
    rotary and rotary(d_head or d_feature // n_heads, mode=mode),
    DotProductCausalAttention(
      dropout, max_inference_length, mode, n_heads, window
    ),
    output,
    name='CausalAttention',
  )


@configurable
def AttentionQKV(
  d_feature: int,
  n_heads: int = 1,
  dropout: float = 0.0,
  mode: str = 'train',
  cache_KV_in_predict: bool = False,
  *,
  n_kv_heads: int | None = None,
  d_head: int | None = None,
  window: int | None = None,
  qk_norm: bool = False,
  use_bias: bool = True,
) -> Layer:
  """(queries, keys, values, mask) -> (output, mask), with projections.

  For cross-attention, `cache_KV_in_predict` projects the source only once. The
  other arguments are those of CausalAttention and PureAttention.
  """
  if window is not None and mode == 'predict':
    raise ValueError('Only causal attention decodes with a window.')
  q, k, v, output = _projections(
    d_feature, n_heads, n_kv_heads, d_head, use_bias, qk_norm
  )
  if cache_KV_in_predict:
    k, v = Cache(k, mode), Cache(v, mode)
  return Serial(
    Parallel(q, k, v),
    PureAttention(n_heads, dropout, mode, window),
    output,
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
    if ids.ndim != 2:
      raise ValueError('Expected ids of shape [batch, length].')
    return (ids != pad)[:, None, None, :]

  return Fn(f'PaddingMask({pad})', mask)


def EncoderDecoderMask() -> Layer:
  """(targets, source mask) -> the mask as [batch, 1, target, source]."""

  def spread(targets: Array, mask: Array) -> Array:
    mask = mask.reshape(len(mask), 1, 1, -1)
    return jnp.repeat(mask, targets.shape[1], axis=2)

  return Fn('EncoderDecoderMask', spread)
