"""The Transformers of "Attention Is All You Need", as Trax has them.

They normalise before each sublayer, learn their positions and end in logits.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.models.parts import Parts, depth
from jaxlm.models.stock import stock

P = TypeVar('P', bound=Parts)


def stack(
  parts: Parts, n_layers: int, causal: bool = True, crosses: bool = False
) -> list[Any]:
  """Positions, blocks and a final norm. If `crosses`, blocks read a source."""

  def residual(attention: Any) -> tl.Layer:
    return tl.Residual(parts.norm(), attention, parts.drop())

  blocks = [
    tl.Block(
      residual(parts.attention(i, causal)),
      residual(parts.cross_attention()) if crosses else None,
      tl.Residual(parts.feed_forward()),
      name=f'block_{i}',
    )
    for i in depth(n_layers)
  ]
  return [parts.drop(), parts.positions(), *blocks, parts.norm()]


def language_model(parts: Parts, vocab_size: int, n_layers: int) -> tl.Layer:
  model = tl.Serial(
    tl.ShiftRight(mode=parts.mode),
    parts.embedding(vocab_size),
    stack(parts, n_layers),
    parts.head(vocab_size),
  )
  return stock(model, *vars(parts).values())


def real_tokens(source: Array) -> Array:
  """The [batch, length] mask of source ids that are not the padding, 0."""
  return source != 0


def translator(
  encoder: P,
  decoder: P,
  vocab_sizes: tuple[int, int | None],
  encoder_stack: Callable[[P], Any],
  decoder_stack: Callable[[P], Any],
  names: tuple[str | None, str | None] = ('encoder', 'decoder'),
  serial: Callable[..., tl.Serial] = tl.Serial,
) -> tl.Layer:
  """Wires an encoder of (x, mask) to a decoder of (x, mask, encoded source)."""
  n_inputs, n_outputs = vocab_sizes
  embedding = encoder.embedding(n_inputs)
  encode = tl.Serial(
    tl.Branch([], tl.PaddingMask()),
    embedding,
    encoder_stack(encoder),
    name=names[0],
  )
  embedding = decoder.embedding(n_outputs) if n_outputs else embedding
  decode = tl.Serial(
    tl.ShiftRight(mode=decoder.mode),
    embedding,
    decoder_stack(decoder),
    name=names[1],
  )
  model = serial(  # source, target
    tl.Cache(encode, decoder.mode, real_tokens),  # encoded, mask, target
    tl.Select([2, 1, 0, 2]),  # target, mask, encoded, target
    decode,  # decoded, mask, encoded, target
    tl.Select([0], n_in=3),  # decoded, target
    decoder.output_layer(embedding, n_outputs or n_inputs),
  )
  model.masks_source_padding = True
  return stock(model, *vars(encoder).values(), *vars(decoder).values())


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
  parts = Parts.of(locals())
  model = tl.Serial(
    tl.Embedding(vocab_size, d_model) if vocab_size else tl.Dense(d_model),
    stack(parts, n_layers),
  )
  return stock(model, ff_activation)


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
  return language_model(Parts.of(locals()), vocab_size, n_layers)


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

  parts = Parts.of(locals()).for_encoder()
  return tl.Serial(
    tl.Branch([], tl.PaddingMask()),
    tl.Embedding(vocab_size, d_model),
    stack(parts, n_layers, causal=False),
    tl.Fn('MaskedMean', mean_of_real_positions),
    parts.head(n_classes),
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
  parts = Parts.of(locals())
  return translator(
    parts.for_encoder(),
    parts,
    (input_vocab_size, output_vocab_size),
    lambda parts: stack(parts, n_encoder_layers, causal=False),
    lambda parts: stack(parts, n_decoder_layers, crosses=True),
  )
