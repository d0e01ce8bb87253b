"""Transformers with a choice of attention, positions and sparsity.

docs/long-context.md describes the options.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.models import transformer
from jaxlm.models.parts import AttentionTypes, ConfigurableParts, Sparsity


@configurable
def ConfigurableTransformerLM(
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
  ff_dropout: float | None = 0.1,
  ff_chunk_size: int = 0,
  ff_use_sru: int | Sequence[int] = 0,
  ff_sparsity: Sparsity = 0,
  ff_sparsity_type: str = '1inN',
  loss_sparsity_type: str | None = 'mult',
  loss_sparsity: int = 0,
  loss_d_lowrank: int = 0,
  loss_sparsity_prob: float | None = None,
  attention_chunk_size: int = 0,
  attention_type: AttentionTypes = tl.CausalAttention,
  pos_type: str | None = None,
  pos_axial_shape: Sequence[int] | None = None,
  pos_d_axial_embs: Sequence[int] | None = None,
  pos_start_from_zero_prob: float = 1.0,
  pos_max_offset_to_add: int = 0,
) -> tl.Layer:
  """[batch, length] ids -> logits, of which row t predicts id t."""
  parts = ConfigurableParts.of(locals())
  return transformer.language_model(parts, vocab_size, n_layers)


@configurable
def ConfigurableTransformer(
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
  ff_dropout: float | None = 0.1,
  ff_chunk_size: int = 0,
  ff_use_sru: int | Sequence[int] = 0,
  ff_sparsity: Sparsity = 0,
  ff_sparsity_type: str = '1inN',
  loss_sparsity_type: str | None = 'mult',
  loss_sparsity: int = 0,
  loss_d_lowrank: int = 0,
  loss_sparsity_prob: float | None = None,
  attention_chunk_size: int = 0,
  encoder_attention_type: AttentionTypes = tl.Attention,
  encoder_decoder_attention_type: AttentionTypes = tl.CausalAttention,
  pos_type: str | None = None,
  pos_axial_shape: Sequence[int] | None = None,
  pos_d_axial_embs: Sequence[int] | None = None,
  enc_dec_attention_sparsity: Any = 0,
) -> tl.Layer:
  """(source padded with 0, target) -> (logits for the target, target)."""
  parts = ConfigurableParts.of(locals())
  return transformer.translator(
    parts.attending(encoder_attention_type).for_encoder(),
    parts.attending(encoder_decoder_attention_type),
    (input_vocab_size, output_vocab_size),
    lambda parts: transformer.stack(parts, n_encoder_layers, causal=False),
    lambda parts: transformer.stack(parts, n_decoder_layers, crosses=True),
  )
