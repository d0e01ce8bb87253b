"""The Reformer (Kitaev et al., 2020): reversible blocks on two streams.

docs/long-context.md describes the options.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.attention.heads import head_size
from jaxlm.models import transformer
from jaxlm.models.parts import (
  AttentionTypes,
  ConfigurableParts,
  Sparsity,
  depth,
)
from jaxlm.models.stock import stock


def two_streams() -> tl.Layer:
  """In float32 whatever the precision, or subtraction would not undo a sum."""
  return tl.Fn('TwoStreams', lambda x: (x.astype(jnp.float32),) * 2, n_out=2)


def mean_of_streams() -> tl.Layer:
  return tl.Fn('MeanOfStreams', lambda a, b: (a + b) / 2)


def block(
  parts: ConfigurableParts, name: str, *attentions: Any, last_swap: bool = True
) -> tl.Layer:
  """Each attention, and then the feed-forward, adds to one stream in turn."""
  bodies = [[parts.norm(), attention] for attention in attentions]
  halves = [
    [tl.ReversibleHalfResidual(body), tl.ReversibleSwap()]
    for body in (*bodies, parts.feed_forward())
  ]
  layers = [layer for half in halves for layer in half]
  whole = tl.ReversibleSerial(layers if last_swap else layers[:-1], name=name)
  whole.is_block = True
  if not last_swap:
    whole.weight_settings = {'use_two_swaps_per_encoder_block': False}
  return whole


@configurable
def ReformerLM(
  vocab_size: int,
  d_model: int = 512,
  d_ff: int = 2048,
  d_attention_key: int = 64,
  d_attention_value: int = 64,
  n_layers: int = 6,
  n_heads: int = 8,
  dropout: float = 0.1,
  max_len: int = 2048,
  attention_type: AttentionTypes = tl.SelfAttention,
  pos_type: str | None = None,
  pos_axial_shape: Sequence[int] | None = (),
  pos_d_axial_embs: Sequence[int] | None = None,
  pos_start_from_zero_prob: float = 1.0,
  pos_max_offset_to_add: int = 0,
  ff_activation: Callable[[], tl.Layer] = tl.FastGelu,
  ff_use_sru: int | Sequence[int] = 0,
  ff_chunk_size: int = 0,
  ff_sparsity: Sparsity = 0,
  loss_sparsity_type: str | None = 'mult',
  loss_sparsity: int = 0,
  loss_d_lowrank: int = 0,
  loss_sparsity_prob: float | None = None,
  attention_chunk_size: int = 0,
  mode: str = 'train',
) -> tl.Layer:
  """[batch, length] ids -> logits, of which row t predicts id t."""
  parts = ConfigurableParts.of(locals())
  # Its inputs would otherwise be held through the stack's whole backward pass.
  last_norm = parts.norm()
  last_norm.has_early_gradient = True
  model = tl.Serial(
    tl.ShiftRight(mode=mode),
    parts.embedding(vocab_size),
    parts.drop(),
    parts.positions(),
    two_streams(),
    tl.ReversibleSerial(
      [
        block(parts, f'block_{i}', parts.attention(i, True))
        for i in depth(n_layers)
      ]
    ),
    tl.Concatenate(),
    last_norm,
    parts.drop(),
    parts.head(vocab_size, 2 * d_model),
  )
  return stock(model, attention_type, ff_activation)


@configurable
def Reformer(
  input_vocab_size: int,
  output_vocab_size: int | None = None,
  d_model: int = 512,
  d_ff: int = 2048,
  n_encoder_layers: int = 6,
  n_decoder_layers: int = 6,
  n_heads: int = 8,
  dropout: float = 0.1,
  max_len: int = 2048,
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
  ff_dropout: float | None = None,
  mode: str = 'train',
  pos_type: str | None = None,
  pos_axial_shape: Sequence[int] | None = None,
  pos_d_axial_embs: Sequence[int] | None = None,
  ff_use_sru: int | Sequence[int] = 0,
  ff_chunk_size: int = 0,
  ff_sparsity: Sparsity = 0,
) -> tl.Layer:
  """(source padded with 0, target) -> (logits for the target, target)."""
  parts = ConfigurableParts.of(locals())
  size = head_size(d_model, n_heads)

  def cross_attention() -> Any:  # On the stack (x, mask, encoded source).
    return [
      tl.Select([0, 2, 1]),
      tl.EncDecAttention(n_heads, size, size, True, mode, dropout, dropout),
    ]

  def stack(parts: ConfigurableParts, blocks: list[tl.Layer]) -> Any:
    reversible = [two_streams(), tl.ReversibleSerial(blocks), mean_of_streams()]
    return [parts.drop(), parts.positions(), reversible, parts.norm()]

  def encoder(parts: ConfigurableParts) -> Any:
    blocks = [
      block(parts, f'encoder_{i}', parts.attention(i, False))
      for i in depth(n_encoder_layers)
    ]
    return stack(parts, blocks)

  def decoder(parts: ConfigurableParts) -> Any:
    blocks = [
      block(parts, f'decoder_{i}', parts.attention(i, True), cross_attention())
      for i in depth(n_decoder_layers)
    ]
    return stack(parts, blocks)

  sizes = input_vocab_size, output_vocab_size
  return transformer.translator(
    parts.for_encoder(), parts, sizes, encoder, decoder, names=(None, None)
  )
