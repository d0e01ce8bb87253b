"""T5 (Raffel et al., 2020), and its version 1.1, on which Flan-T5 is built."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.attention.heads import head_size
from jaxlm.models.description import Described, Description
from jaxlm.models.parts import Parts
from jaxlm.models.transformer import stack, translator


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Spec(Description):
  """The arguments of `T5`, with none left to a default."""

  d_model: int
  d_ff: int
  n_encoder_layers: int
  n_decoder_layers: int
  n_heads: int
  d_head: int
  n_buckets: int
  max_distance: int
  ff_activation: Callable[[], tl.Layer]
  gated: bool
  tie_embeddings: bool
  scale_outputs: bool
  epsilon: float

  def build(self, mode: str = 'train') -> tl.Layer:
    more = {'spec': self, 'mode': mode, 'dropout_shared_axes': None}
    parts = _T5Parts.of(vars(self) | more)
    return translator(
      parts.for_encoder(),
      parts,
      (self.vocab_size, None),
      lambda parts: parts.side(self.n_encoder_layers, causal=False),
      lambda parts: parts.side(self.n_decoder_layers, causal=True),
      serial=functools.partial(Described, self),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _T5Parts(Parts):
  """T5's pieces.

  One relative bias serves all of a side's blocks. It travels on the stack, so
  that the blocks share no layer, and can be scanned. The encoder's stack is
  (x, mask, bias), and the decoder's (x, bias, source mask, encoded source).
  """

  spec: T5Spec

  def side(self, n_layers: int, causal: bool) -> list[Any]:
    """The decoder if `causal`, and else the encoder, after the embedding."""
    sizes = self.spec.n_buckets, self.spec.max_distance
    return [
      tl.RelativeBias(self.n_heads, not causal, *sizes),
      tl.Swap() if causal else tl.Select([1, 2, 0]),
      stack(self, n_layers, causal, crosses=causal),
      tl.Select([0], n_in=2) if causal else tl.Select([0, 1], n_in=3),
      self.drop(),
    ]

  def norm(self) -> tl.Layer:
    return tl.RMSNorm(self.spec.epsilon)

  def embedding(self, vocab_size: int) -> tl.Layer:
    normal = tl.RandomNormalInitializer(1.0)
    return tl.Embedding(vocab_size, self.d_model, kernel_initializer=normal)

  def positions(self) -> None:
    return None

  def attention(self, block: int, causal: bool) -> tl.Layer:
    options = self._attention_options()
    options['relative_bias'] = lambda *_: tl.Dup()
    if causal:
      return tl.CausalAttention(**options, max_inference_length=self.max_len)
    return tl.Attention(**options)

  def cross_attention(self) -> list[tl.Layer]:
    return [
      tl.Select([0, 3, 3, 2, 1, 3]),
      tl.AttentionQKV(**self._attention_options(), cache_KV_in_predict=True),
      tl.Select([0, 2, 1]),
    ]

  def _attention_options(self) -> dict[str, Any]:
    # T5 does not scale its scores. Its queries start smaller instead.
    stddev = (self.d_model * self.spec.d_head) ** -0.5
    return {
      'd_feature': self.d_model,
      'n_heads': self.n_heads,
      'd_head': self.spec.d_head,
      'dropout': self.dropout,
      'mode': self.mode,
      'use_bias': False,
      'scale': 1.0,
      'query_initializer': tl.RandomNormalInitializer(stddev),
    }

  def feed_forward(self) -> list[tl.Layer]:
    arguments = self.d_model, self.d_ff, self.ff_activation, self.spec.gated
    layer = tl.FeedForward(
      *arguments, self.dropout, use_bias=False, mode=self.mode
    )
    return [self.norm(), layer, self.drop()]

  def output_layer(self, embedding: Any, n_outputs: int) -> list[Any]:
    factor = self.d_model**-0.5
    scale = tl.Fn('Scale', lambda x: x * factor)
    scale.weight_settings = {'scale_outputs': True}
    dense = tl.Dense(n_outputs, use_bias=False, axes=('embed', 'vocab'))
    dense.named('head')
    head = tl.Unembedding(embedding) if self.spec.tie_embeddings else dense
    return [scale if self.spec.scale_outputs else None, head]


@configurable
def T5(
  vocab_size: int,
  d_model: int = 512,
  d_ff: int = 2048,
  n_encoder_layers: int = 6,
  n_decoder_layers: int = 6,
  n_heads: int = 8,
  d_head: int | None = None,
  max_len: int = 512,
  n_buckets: int = 32,
  max_distance: int = 128,
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
  gated: bool = False,
  tie_embeddings: bool = True,
  scale_outputs: bool | None = None,
  epsilon: float = 1e-6,
  dropout: float = 0.1,
  mode: str = 'train',
) -> tl.Layer:
  """(source padded with 0, target) -> (logits for the target, target).

  Both are [batch, length] ids, and row t of the [batch, length, vocab_size]
  logits predicts id t. The defaults are T5-Small's. Version 1.1 has
  `ff_activation=tl.FastGelu`, `gated=True` and `tie_embeddings=False`.

  Args:
    vocab_size: The number of ids. The two sides share one embedding.
    d_model: The width of the residual stream.
    d_ff: The feed-forward width.
    n_encoder_layers: The number of the encoder's blocks.
    n_decoder_layers: The number of the decoder's blocks.
    n_heads: The number of attention heads.
    d_head: A head's width, by default d_model / n_heads.
    max_len: The longest source and target in decoding. No weight depends on it.
    n_buckets: That of each side's `tl.RelativeBias`.
    max_distance: That of each side's `tl.RelativeBias`.
    ff_activation: Makes the feed-forward activation.
    gated: Whether that activation gates a second projection.
    tie_embeddings: Whether the head is the embedding table.
    scale_outputs: Whether the head's input is divided by sqrt(d_model); by
      default, if it is tied.
    epsilon: That of the RMS norms.
    dropout: The rate on activations and on attention weights.
    mode: 'train', 'eval' or 'predict'.
  """
  d_head = d_head or head_size(d_model, n_heads)
  scale_outputs = tie_embeddings if scale_outputs is None else scale_outputs
  arguments = {name: x for name, x in locals().items() if name != 'mode'}
  return T5Spec(**arguments).build(mode)
