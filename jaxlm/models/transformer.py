"""The Transformers of "Attention Is All You Need", as Trax has them.

They normalise before each sublayer, learn their positions and end in logits.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm.config import configurable


@dataclasses.dataclass(frozen=True)
class _Parts:
  """The pieces that the four models are made of, at one size."""

  d_model: int
  d_ff: int
  n_heads: int
  max_len: int
  dropout: float
  shared_axes: Sequence[int] | None
  mode: str
  activation: Callable[[], tl.Layer]

  def drop(self) -> tl.Layer:
    return tl.Dropout(self.dropout, self.shared_axes, self.mode)

  def residual(self, *layers: tl.Layer) -> tl.Layer:
    return tl.Residual(tl.LayerNorm(), layers, self.drop())

  def stack(
    self, n_layers: int, *attentions: Callable[[], tl.Layer]
  ) -> list[tl.Layer]:
    """Positions, blocks with these kinds of attention, and a final norm."""
    blocks = [
      tl.Serial(
        [attention() for attention in attentions],
        self.feed_forward(),
        name=f'block_{i}',
      )
      for i in range(n_layers)
    ]
    positions = tl.PositionalEncoding(self.max_len, mode=self.mode)
    return [self.drop(), positions, *blocks, tl.LayerNorm()]

  def feed_forward(self) -> tl.Layer:
    return self.residual(
      tl.FeedForward(
        self.d_model,
        self.d_ff,
        self.activation,
        dropout=self.dropout,
        dropout_shared_axes=self.shared_axes,
        mode=self.mode,
      )
    )

  def causal_attention(self) -> tl.Layer:
    return self.residual(
      tl.CausalAttention(
        self.d_model, self.n_heads, self.dropout, self.max_len, mode=self.mode
      )
    )

  def masked_attention(self) -> tl.Layer:
    """On the stack (x, mask)."""
    return self.residual(
      tl.Attention(self.d_model, self.n_heads, self.dropout, self.mode)
    )

  def cross_attention(self) -> tl.Layer:
    """On the stack (x, source mask, encoded source)."""
    return self.residual(
      tl.Select([0, 2, 2, 1, 2]),
      tl.AttentionQKV(
        self.d_model, self.n_heads, self.dropout, self.mode, True
      ),
    )


def _head(n_outputs: int) -> tl.Layer:
  return tl.Dense(n_outputs, axes=('embed', 'vocab')).named('head')


@configurable
def TransformerDecoder(
  vocab_size: int | None = None,
  d_model: int = 512,
  d_ff: int = 2048,
  n_layers: int = 6,
  n_heads: int = 8,
  max_len: int = 2048,
  dropout: float = 0.1,
  dropout_shared_axes: Sequence[int] | None = None,
  mode: str = 'train',
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Layer:
  """Ids, or vectors if `vocab_size` is None -> [batch, length, d_model].

  It has no shift: output t depends on inputs up to and including t.
  """
  parts = _Parts(
    d_model,
    d_ff,
    n_heads,
    max_len,
    dropout,
    dropout_shared_axes,
    mode,
    ff_activation,
  )
  return tl.Serial(
    tl.Embedding(vocab_size, d_model) if vocab_size else tl.Dense(d_model),
    parts.stack(n_layers, parts.causal_attention),
  )


@configurable
def TransformerLM(
  vocab_size: int,
  d_model: int = 512,
  d_ff: int = 2048,
  n_layers: int = 6,
  n_heads: int = 8,
  max_len: int = 2048,
  dropout: float = 0.1,
  dropout_shared_axes: Sequence[int] | None = None,
  mode: str = 'train',
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Layer:
  """[batch, length] ids -> logits, of which row t predicts id t."""
  parts = _Parts(
    d_model,
    d_ff,
    n_heads,
    max_len,
    dropout,
    dropout_shared_axes,
    mode,
    ff_activation,
  )
  return tl.Serial(
    tl.ShiftRight(mode=mode),
    tl.Embedding(vocab_size, d_model),
    parts.stack(n_layers, parts.causal_attention),
    _head(vocab_size),
  )


@configurable
def TransformerEncoder(
  vocab_size: int,
  n_classes: int = 10,
  d_model: int = 512,
  d_ff: int = 2048,
  n_layers: int = 6,
  n_heads: int = 8,
  max_len: int = 2048,
  dropout: float = 0.1,
  dropout_shared_axes: Sequence[int] | None = None,
  mode: str = 'train',
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Layer:
  """[batch, length] ids, padded with 0 -> [batch, n_classes] logits."""

  def mean_of_real_positions(x: Array, mask: Array) -> Array:
    real = mask[:, 0, 0, :, None]
    return x.sum(1, where=real) / jnp.maximum(real.sum(1), 1)

  mode = 'eval' if mode == 'predict' else mode  # It takes rows whole.
  parts = _Parts(
    d_model,
    d_ff,
    n_heads,
    max_len,
    dropout,
    dropout_shared_axes,
    mode,
    ff_activation,
  )
  return tl.Serial(
    tl.Branch([], tl.PaddingMask()),
    tl.Embedding(vocab_size, d_model),
    parts.stack(n_layers, parts.masked_attention),
    tl.Fn('MaskedMean', mean_of_real_positions),
    _head(n_classes),
  )


@configurable
def Transformer(
  input_vocab_size: int,
  output_vocab_size: int | None = None,
  d_model: int = 512,
  d_ff: int = 2048,
  n_encoder_layers: int = 6,
  n_decoder_layers: int = 6,
  n_heads: int = 8,
  max_len: int = 2048,
  dropout: float = 0.1,
  dropout_shared_axes: Sequence[int] | None = None,
  mode: str = 'train',
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
) -> tl.Layer:
  """(source padded with 0, target) -> (logits for the target, target).

  The two sides share one embedding unless `output_vocab_size` is given.
  """
  embedding = tl.Embedding(input_vocab_size, d_model)
  decoder = _Parts(
    d_model,
    d_ff,
    n_heads,
    max_len,
    dropout,
    dropout_shared_axes,
    mode,
    ff_activation,
  )
  encoder = dataclasses.replace(
    decoder, mode='eval' if mode == 'predict' else mode
  )
  encode = tl.Serial(
    tl.Branch([], tl.PaddingMask()),
    embedding,
    encoder.stack(n_encoder_layers, encoder.masked_attention),
    name='encoder',
  )
  decode = tl.Serial(
    tl.ShiftRight(mode=mode),
    tl.Embedding(output_vocab_size, d_model)
    if output_vocab_size
    else embedding,
    decoder.stack(
      n_decoder_layers, decoder.causal_attention, decoder.cross_attention
    ),
    name='decoder',
  )
  model = tl.Serial(  # source, target
    tl.Cache(encode, mode),  # encoded, mask, target
    tl.Select([2, 1, 0, 2]),  # target, mask, encoded, target
    decode,  # decoded, mask, encoded, target
    tl.Select([0], n_in=3),  # decoded, target
    _head(output_vocab_size or input_vocab_size),
  )
  model.masks_source_padding = True
  return model
