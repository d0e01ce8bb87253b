"""The modern decoder, of which GPT-2, CTRL and Llama are settings."""

import functools
import itertools
from collections.abc import Callable, Sequence

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.models.parts import depth
from jaxlm.models.stock import stock

_POSITIONS = ('rotary', 'learned', 'sinusoidal', None)


def DecoderBlock(
  index: int,
  norm: Callable[[], tl.Layer],
  attention: tl.Layer,
  feed_forward: tl.Layer,
  dropout: float,
  mode: str,
) -> tl.Layer:
  return tl.Block(
    tl.Residual(norm(), attention, tl.Dropout(dropout, mode=mode)),
    tl.Residual(norm(), feed_forward, tl.Dropout(dropout, mode=mode)),
    name=f'block_{index}',
  )


@configurable
def DecoderLM(
  vocab_size: int,
  d_model: int = 512,
  d_ff: int | None = None,
  n_layers: int = 6,
  n_heads: int = 8,
  n_kv_heads: int | None = None,
  d_head: int | None = None,
  max_len: int = 2048,
  positions: str | None = 'rotary',
  window: int | Sequence[int | None] | None = None,
  qk_norm: bool = False,
  attention: Callable[..., tl.Layer] = tl.CausalAttention,
  norm: Callable[[], tl.Layer] = tl.RMSNorm,
  ff_activation: Callable[[], tl.Layer] = tl.Swish,
  gated: bool = True,
  use_bias: bool = False,
  tie_embeddings: bool = False,
  scale_embeddings: bool = False,
  head_bias: bool = False,
  start_token: bool = True,
  zero_init: bool = True,
  dropout: float = 0.0,
  attention_dropout: float = 0.0,
  mode: str = 'train',
  ff_bias: bool | None = None,
) -> tl.Layer:
  """[batch, length] ids -> logits, of which row t predicts id t.

  Args:
    vocab_size: The number of ids.
    d_model: The width of the residual stream.
    d_ff: The feed-forward width, by default 4 * d_model.
    n_layers: The number of blocks.
    n_heads: The number of query heads.
    n_kv_heads: The number of key and value heads, by default `n_heads`.
    d_head: A head's width, by default d_model / n_heads.
    max_len: The longest context.
    positions: 'rotary', 'learned', 'sinusoidal' or None.
    window: How many positions attention sees. A list cycles over the blocks,
      and None in it means all.
    qk_norm: Whether queries and keys are RMS-normalised.
    attention: Called with CausalAttention's arguments.
    norm: Makes the norm before each sublayer and before the head.
    ff_activation: Makes the feed-forward activation.
    gated: Whether that activation gates a second projection.
    use_bias: Whether the blocks' projections have biases.
    tie_embeddings: Whether the head is the embedding table.
    scale_embeddings: Whether embeddings are multiplied by sqrt(d_model).
    head_bias: Whether the logits have a bias.
    start_token: Whether id 0 stands before each document. Without it, the
      logits for a document's first token mean nothing.
    zero_init: Whether the projections into the residual stream start at zero.
    dropout: The rate after the embedding and after each sublayer.
    attention_dropout: The rate on attention weights.
    mode: 'train', 'eval' or 'predict'.
    ff_bias: In place of `use_bias`, for the feed-forward projections.
  """
  arguments = dict(locals())
  if positions not in _POSITIONS:
    raise ValueError(f'positions is one of {_POSITIONS}, not {positions!r}.')
  output_initializer = tl.ConstantInitializer() if zero_init else None
  rotary = functools.partial(tl.Rotary, max_len=max_len)

  def block(index: int, window: int | None) -> tl.Layer:
    mix = attention(
      d_model,
      n_heads=n_heads,
      n_kv_heads=n_kv_heads,
      d_head=d_head,
      window=window,
      qk_norm=qk_norm,
      rotary=rotary if positions == 'rotary' else None,
      use_bias=use_bias,
      output_initializer=output_initializer,
      dropout=attention_dropout,
      max_inference_length=max_len,
      mode=mode,
    )
    feed_forward = tl.FeedForward(
      d_model,
      d_ff or 4 * d_model,
      ff_activation,
      gated,
      use_bias=use_bias if ff_bias is None else ff_bias,
      output_initializer=output_initializer,
      mode=mode,
    )
    return DecoderBlock(index, norm, mix, feed_forward, dropout, mode)

  embedding = tl.Embedding(vocab_size, d_model)
  scale = tl.Fn('Scale', lambda x: x * d_model**0.5)
  scale.weight_settings = {'scale_embeddings': True}
  windows = itertools.cycle(
    window if isinstance(window, Sequence) else [window]
  )
  trunk = [
    embedding,
    scale if scale_embeddings else None,
    tl.PositionalEncoding(max_len, mode=mode)
    if positions == 'learned'
    else None,
    tl.SinusoidalPositions(max_len, mode)
    if positions == 'sinusoidal'
    else None,
    tl.Dropout(dropout, mode=mode),
    [block(i, next(windows)) for i in depth(n_layers)],
    norm(),
  ]
  head = (
    tl.Unembedding(embedding)
    if tie_embeddings
    else tl.Dense(vocab_size, use_bias=False, axes=('embed', 'vocab')).named(
      'head'
    )
  )
  bias = tl.Weights(tl.ConstantInitializer(), (vocab_size,)).named('head_bias')
  add = tl.Add()
  bias.pointwise = add.pointwise = True
  model = tl.Serial(
    [tl.ShiftRight(mode=mode), trunk]
    if start_token
    else tl.Shifted(trunk, mode),
    head,
    [bias, add] if head_bias else None,
  )
  vars(model)['decoder_arguments'] = arguments  # For export to transformers.
  return stock(model, attention, norm, ff_activation)
