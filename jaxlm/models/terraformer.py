"""The Terraformer (Jaszczur et al., 2021): a Reformer with no cross-attention.

Its decoder reads the encoded source and then the target, as one sequence.
docs/long-context.md describes the options.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin
import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.attention.heads import head_size
from jaxlm.layers.wrappers import Wrapper
from jaxlm.models import reformer
from jaxlm.models.parts import (
  AttentionTypes,
  ConfigurableParts,
  Sparsity,
  depth,
)
from jaxlm.models.stock import stock, tested
from jaxlm.models.transformer import real_tokens
from jaxlm.shapes import Tree


def _join(source: Array, mask: Array, target: Array) -> Array:
  """Each row's real source, then its target, and last the source's padding."""
  is_padding = jnp.pad(~mask[:, 0, 0], [(0, 0), (0, target.shape[1])])
  order = jnp.argsort(is_padding, stable=True)
  return jnp.concatenate([source, target], 1)[
    jnp.arange(len(mask))[:, None], order
  ]


def _strip(x: Array, mask: Array) -> Array:
  """The target's part of what `_join` gave."""
  places = mask[:, 0].sum(-1) + jnp.arange(x.shape[1] - mask.shape[-1])
  return x[jnp.arange(len(x))[:, None], places]


@tested
class _AfterSource(Wrapper):
  """Tells a decoder of (*streams, mask, target) which joined tokens are real.

  In predict mode only the first call has a source.
  """

  sets_context = one_position_per_token = True

  def __init__(self, decoder: Any, max_len: int, mode: str) -> None:
    super().__init__(decoder, mode)
    self.max_len = max_len if mode == 'predict' else None

  def counted_within(self, inputs: Tree, counted: Tree) -> Array:
    *_, mask, target = inputs
    if counted is None or counted.shape != target.shape[:2]:
      counted = jnp.ones(target.shape[:2], bool)
    return _join(mask[:, 0, 0], mask, counted)

  def forward(self, inputs: tuple[Array, ...]) -> Tree:
    (*streams, mask, target), context = inputs, self.context
    if context.segments is not None:
      raise ValueError('A Terraformer does not take packed rows.')
    if self.cache is not None:
      streams, mask = [x[:, :0] for x in streams], mask[..., :0]
    if self.max_len is not None:
      self.cache = ()
      self.positions(target)
      complaint = (
        f'a source of {{value}} tokens exceeds max_len={self.max_len}.'
      )
      self.require_below(self.max_len + 1, mask.sum(-1), complaint)
    # Padding at the very end needs no mask, unless more tokens will follow.
    if not context.is_plain or (self.mode == 'predict' and mask.size):
      real = context.mask(jnp.ones(target.shape[:2], bool))
      valid = _join(mask[:, 0, 0], mask, real)
      context = dataclasses.replace(context, valid=valid)
    counted = self.counted_within((mask, target), context.counted)
    self.context = dataclasses.replace(context, counted=counted)
    return self.sublayer((*streams, mask, target))


def _stacks(
  blocks: Sequence[tuple[tl.Layer, int]], n_layers_forget: int, dense: bool
) -> list[Any]:
  """Reversible stacks of (block, its width), cut where activations are kept."""
  n = n_layers_forget
  if not n or len(blocks) <= n + 1:
    return [tl.ReversibleSerial([block for block, _ in blocks])]
  _, width = blocks[n - 1]
  merged = [reformer.mean_of_streams(), tl.Dense(width), reformer.two_streams()]
  cut = merged if dense else tl.Select([0, 1])
  return [_stacks(blocks[:n], 0, dense), cut, _stacks(blocks[n:], n, dense)]


@configurable
def ConfigurableTerraformer(
  input_vocab_size: int,
  output_vocab_size: int | None = None,
  d_model: int = 512,
  d_ff: int = 2048,
  d_attention_key: int | None = None,
  d_attention_value: int | None = None,
  n_encoder_layers: int = 6,
  n_decoder_layers: int = 6,
  n_heads: int = 8,
  dropout: float = 0.1,
  max_len: int = 2048,
  encoder_attention_type: AttentionTypes = tl.SelfAttention,
  encoder_decoder_attention_type: AttentionTypes = tl.SelfAttention,
  pos_type: str | None = 'fixed-base',
  pos_axial_shape: Sequence[int] | None = (),
  pos_d_axial_embs: Sequence[int] | None = None,
  pos_start_from_zero_prob: float = 1.0,
  pos_max_offset_to_add: int = 0,
  ff_activation: Callable[[], tl.Layer] = tl.Relu,
  ff_use_sru: int | Sequence[int] = 0,
  ff_chunk_size: int = 0,
  ff_dropout: float | None = None,
  ff_sparsity: Sparsity = 0,
  loss_sparsity_type: str | None = 'mult',
  loss_sparsity: int = 0,
  loss_d_lowrank: int = 0,
  loss_sparsity_prob: float | None = None,
  attention_chunk_size: int = 0,
  n_layers_forget: int = 0,
  forget_dense: bool = True,
  n_decoder_attention_layers: int = 2,
  use_bfloat16: bool = False,
  reversible_encoder: bool = False,
  use_two_swaps_per_encoder_block: bool = True,
  center_layernorm: bool = True,
  half_before_layer: int | None = None,
  double_after_layer: int | None = None,
  mode: str = 'train',
) -> tl.Layer:
  """(source padded with 0, target) -> (logits for the target, target).

  Each may have `max_len` tokens. The encoder and the blocks before
  `half_before_layer` have half the width, and those after `double_after_layer`
  twice the width.
  """
  full = ConfigurableParts.of(locals()).attending(
    encoder_decoder_attention_type, n_source_positions=max_len
  )
  head_size(d_model, n_heads)
  if (half_before_layer or 0) > (double_after_layer or n_decoder_layers) + 1:
    raise ValueError(
      'half_before_layer comes after the layers that it may halve.'
    )

  def at(block: int) -> ConfigurableParts:
    times = 2 if double_after_layer and block > double_after_layer else 1
    over = 2 if block < (half_before_layer or 0) else 1
    names = 'd_model', 'd_ff', 'd_attention_key', 'd_attention_value'
    sizes = {name: getattr(full, name) for name in names}
    scaled = {name: n and n * times // over for name, n in sizes.items()}
    return dataclasses.replace(full, **scaled)

  first = at(0)
  encoder = first.for_encoder().attending(
    encoder_attention_type, d_attention_key=None, d_attention_value=None
  )
  encoder_blocks = [
    reformer.block(
      encoder,
      f'encoder_{i}',
      encoder.attention(i, False),
      last_swap=use_two_swaps_per_encoder_block,
    )
    for i in depth(n_encoder_layers)
  ]
  decoder_blocks = []
  for i in depth(n_decoder_layers):
    parts, width = at(i), at(i + 1).d_model
    attentions = [
      parts.attention(i, True) for _ in depth(n_decoder_attention_layers)
    ]
    block = reformer.block(parts, f'decoder_{i}', *attentions)
    pairs = [
      tl.ReversibleConcatenatePair()
      for _ in range((width // parts.d_model).bit_length() - 1)
    ]
    decoder_blocks.append((tl.ReversibleSerial(block, pairs), width))

  def join(*inputs: Array) -> tuple[Array, ...]:
    *streams, mask, target = inputs
    a, b = (
      _join(streams[i], mask, target).astype(jnp.float32) for i in (0, -1)
    )
    return a, b, mask

  forgetting = n_layers_forget, forget_dense
  embedding = first.embedding(input_vocab_size)
  embed_source = [embedding, encoder.drop(), encoder.positions()]
  embed_target = [
    tl.ShiftRight(mode=mode),
    first.embedding(output_vocab_size) if output_vocab_size else embedding,
    first.drop(),
    first.positions(),
  ]
  encode = [
    tl.Select([0, 1]),
    reformer.two_streams(),
    _stacks([(b, first.d_model) for b in encoder_blocks], *forgetting),
  ]
  if not reversible_encoder:
    dense = tl.Dense(first.d_model, use_bfloat16=use_bfloat16)
    encode += [reformer.mean_of_streams(), dense, tl.LayerNorm()]
  decode = [
    tl.PureLayer(lambda xs: join(*xs), 3 + reversible_encoder, 3, 'Join'),
    _stacks(decoder_blocks, *forgetting),
    reformer.mean_of_streams(),
    tl.Fn('Strip', _strip),
    tl.LayerNorm(),
  ]
  model = tl.Serial(  # source, target
    tl.Cache(
      [tl.Branch([], tl.PaddingMask()), embed_source], mode, real_tokens
    ),
    tl.Parallel([], [], tl.Branch(embed_target, [])),  # source, mask, x, target
    tl.Cache(encode, mode, lambda inputs: inputs[1][:, 0, 0]),
    _AfterSource(decode, max_len, mode),  # decoded, target
    at(n_decoder_layers).head(output_vocab_size or input_vocab_size),
  )
  model.masks_source_padding = True
  attention_types = encoder_attention_type, encoder_decoder_attention_type
  return stock(model, attention_types, ff_activation)


# Its name before 2021, under which gin files bind its arguments too.
Reformer2 = gin.configurable('Reformer2', module='jaxlm.models')(
  ConfigurableTerraformer.__wrapped__  # type: ignore[attr-defined]
)
