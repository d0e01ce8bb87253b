"""The modern decoder, of which GPT-2, CTRL and Llama are settings."""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.models.decoder_spec import (
  ABSOLUTE_POSITIONS,
  BlockSpec,
  Decoder,
  DecoderSpec,
)
from jaxlm.models.layer_spec import Factory, LayerSpec
from jaxlm.models.parts import depth

Positions = str | Factory | None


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
  positions: Positions | Sequence[Positions] = 'rotary',
  window: int | Sequence[int | None] | None = None,
  qk_norm: bool | Callable[[], tl.Layer] = False,
  attention: Factory | Sequence[Factory] = tl.CausalAttention,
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
  feed_forward: Factory | Sequence[Factory | None] | None = tl.FeedForward,
  output_norm: Callable[[], tl.Layer] | None = None,
  residual: str = 'sequential',
) -> Decoder:
  """A decoder-only language model, with pre-norm residual blocks.

  It maps [batch, length] ids to [batch, length, vocab_size] logits, of which
  row t predicts id t. The defaults are Llama's layout.

  `attention`, `feed_forward`, `window` and `positions` also take a list, which
  cycles over the blocks. A factory is a function or a Layer subclass, and gets
  only the arguments that it names: `def Mixer(d_model, mode)` is enough. What
  `functools.partial` or `with_settings` has set on it stands. An argument here
  that is not at its default, and that no block takes, is an error.

  Args:
    vocab_size: The number of ids.
    d_model: The width of the residual stream.
    d_ff: The feed-forward width, by default 4 * d_model.
    n_layers: The number of blocks.
    n_heads: The number of query heads.
    n_kv_heads: The number of key and value heads, by default `n_heads`.
    d_head: A head's width, by default d_model / n_heads.
    max_len: The longest context.
    positions: 'rotary', 'learned', 'sinusoidal' or None. For other rotary
      settings, a factory that is called as `tl.Rotary` is.
    window: How many positions attention sees; None for all.
    qk_norm: Whether queries and keys are RMS-normalised, or what makes their
      norm.
    attention: Makes the layer that mixes positions. As `tl.CausalAttention`,
      it is given `d_model` by position, and by keyword `n_heads`, `n_kv_heads`,
      `d_head`, `window`, `qk_norm`, `rotary`, `use_bias`, `output_initializer`,
      `dropout`, `max_inference_length` and `mode`.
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
      With an `output_norm` they never do.
    dropout: The rate after the embedding and after each sublayer.
    attention_dropout: The rate on attention weights.
    mode: 'train', 'eval' or 'predict'.
    ff_bias: In place of `use_bias`, for the feed-forward projections.
    feed_forward: Makes the position-wise layer, or is None for none. As
      `tl.FeedForward`, it is given `d_model` and `d_ff` by position, and by
      keyword `activation`, `gated`, `use_bias`, `output_initializer` and
      `mode`.
    output_norm: Makes a norm after each sublayer too, as in Gemma's sandwich.
    residual: 'sequential', or 'parallel' to give both of a block's sublayers
      its input, as in GPT-NeoX.

  Returns:
    A Serial, whose `description` is the `DecoderSpec` that it was built from.
  """
  return describe(**locals()).build(mode)


_SIGNATURE = inspect.signature(DecoderLM)


class _Offer(NamedTuple):
  """A setting that a block's factory gets, if it takes it."""

  value: Any
  argument: str  # The argument of DecoderLM that it comes from.


class _Settings:
  """Hands settings to factories, and notes which of them some factory took."""

  def __init__(self, arguments: dict[str, Any]) -> None:
    self._arguments = arguments
    # Each offer that a factory left, with its keyword and the factory's name.
    self._left: list[tuple[_Offer, str, str]] = []
    self._taken: list[_Offer] = []

  def give(self, factory: Factory | None, **offers: _Offer) -> Any:
    """A LayerSpec with the offers that `factory` takes, or None for None."""
    if factory is None:
      self._left += [(x, name, 'None') for name, x in offers.items()]
      return None
    own, settings = LayerSpec.of(factory), {}
    by_keyword = {*offers, *own.keywords, 'mode'} - {'d_ff'}
    has_place_for_d_ff = 'd_ff' in own.positional_sizes(by_keyword)
    for name, offer in offers.items():
      if own.takes(name) or (name == 'd_ff' and has_place_for_d_ff):
        settings[name] = own.keywords.get(name, offer.value)
      if name in settings and settings[name] == offer.value:
        self.mark_taken(offer)
      elif (offer, name, own.name) not in self._left:
        self._left.append((offer, name, own.name))
    return LayerSpec.of(own, **settings)

  def mark_taken(self, offer: _Offer) -> None:
    if offer not in self._taken:
      self._taken.append(offer)

  def require_effect(self) -> None:
    """Raises for an argument that was changed, and that no factory took."""
    for offer, keyword, _ in self._left:
      name = offer.argument
      given, default = (
        self._arguments[name],
        _SIGNATURE.parameters[name].default,
      )
      # A mixer need not be told that it has no window, or no rotary positions.
      is_absence = name in ('window', 'positions') and offer.value is None
      if given == default or is_absence or offer in self._taken:
        continue
      takers = dict.fromkeys(x for o, _, x in self._left if o == offer)
      raise ValueError(
        f'DecoderLM.{name}={_shown(given)} has no effect: the factories that '
        f'it is for ({", ".join(takers)}) take no `{keyword}`, or have their '
        f'own. Have one take it, or set {name} to its default, '
        f'{_shown(default)}.'
      )


def describe(**arguments: Any) -> DecoderSpec:
  """The description that `DecoderLM(**arguments)` builds. It ignores gin."""
  bound = _SIGNATURE.bind(**arguments)
  bound.apply_defaults()
  args, settings = (
    types.SimpleNamespace(**bound.arguments),
    _Settings(bound.arguments),
  )

  def offer(argument: str) -> _Offer:
    return _Offer(bound.arguments[argument], argument)

  is_absolute = args.positions in ABSOLUTE_POSITIONS
  rotaries = [
    _rotary(kind, args.max_len)
    for kind in _cycle('positions', None if is_absolute else args.positions)
  ]
  if is_absolute:
    settings.mark_taken(offer('max_len'))
  windows = _cycle('window', args.window)
  mixers = _factories('attention', args.attention)
  feed_forwards = _factories('feed_forward', args.feed_forward, optional=True)
  norm = LayerSpec.of(args.norm)
  output_norm = args.output_norm and LayerSpec.of(args.output_norm)
  # A norm of zeros would multiply their gradient by epsilon ** -0.5.
  starts_at_zero = args.zero_init and not output_norm
  zeros = tl.ConstantInitializer() if starts_at_zero else None
  initializer = _Offer(zeros, 'zero_init')

  def block(i: int) -> BlockSpec:
    rotary = rotaries[i % len(rotaries)]
    mixer = settings.give(
      mixers[i % len(mixers)],
      n_heads=offer('n_heads'),
      n_kv_heads=offer('n_kv_heads'),
      d_head=offer('d_head'),
      window=_Offer(windows[i % len(windows)], 'window'),
      qk_norm=offer('qk_norm'),
      rotary=_Offer(rotary, 'positions'),
      use_bias=offer('use_bias'),
      output_initializer=initializer,
      dropout=offer('attention_dropout'),
      max_inference_length=offer('max_len'),
    )
    if rotary and mixer.keywords.get('rotary') is rotary:
      settings.mark_taken(offer('max_len'))
    feed_forward = settings.give(
      feed_forwards[i % len(feed_forwards)],
      d_ff=_Offer(args.d_ff or 4 * args.d_model, 'd_ff'),
      activation=offer('ff_activation'),
      gated=offer('gated'),
      use_bias=offer('use_bias' if args.ff_bias is None else 'ff_bias'),
      output_initializer=initializer,
    )
    return BlockSpec(
      mixer=mixer,
      feed_forward=feed_forward,
      norm=norm,
      output_norm=output_norm,
      residual=args.residual,
      dropout=args.dropout,
    )

  blocks = tuple(map(block, depth(args.n_layers)))
  settings.require_effect()
  return DecoderSpec(
    vocab_size=args.vocab_size,
    d_model=args.d_model,
    blocks=blocks,
    final_norm=norm,
    max_len=args.max_len,
    positions=args.positions if is_absolute else None,
    scale_embeddings=args.scale_embeddings,
    tie_embeddings=args.tie_embeddings,
    head_bias=args.head_bias,
    start_token=args.start_token,
    dropout=args.dropout,
  )


def _cycle(argument: str, value: Any) -> Sequence[Any]:
  """An argument that cycles over the blocks, as a list."""
  if isinstance(value, str) or not isinstance(value, Sequence):
    return [value]
  if not value:
    raise ValueError(
      f'DecoderLM.{argument} is an empty list. Give one value, or a list of '
      'values that cycles over the blocks.'
    )
  return value


def _factories(
  argument: str, value: Any, optional: bool = False
) -> Sequence[Factory | None]:
  """As `_cycle`, for functions that make layers."""
  for each in (factories := _cycle(argument, value)):
    is_factory = callable(each) and not isinstance(each, tl.Layer)
    if not (is_factory or (optional and each is None)):
      raise ValueError(
        f'DecoderLM.{argument} takes functions or classes that make a layer, '
        f'not {_shown(each)}. Each block calls its own, so write `Name` and '
        'not `Name(...)`; in gin, `@Name`.'
      )
  return factories


def _rotary(kind: Positions, max_len: int) -> LayerSpec | None:
  """What a mixer gets as `rotary`, for one entry of `positions`."""
  if kind is None:
    return None
  factory = tl.Rotary if kind == 'rotary' else kind
  if not callable(factory) or isinstance(factory, tl.Layer):
    raise ValueError(
      "positions is 'rotary', 'learned', 'sinusoidal', None or a factory like "
      f'Rotary, not {_shown(kind)}. A list cannot have the second or third.'
    )
  spec = LayerSpec.of(factory)
  if 'max_len' in spec.keywords or not spec.takes('max_len'):
    return spec
  return LayerSpec.of(spec, max_len=max_len)


def _shown(value: Any) -> str:
  """A value as an error message gives it."""
  if isinstance(value, tl.Layer):
    return f'the layer {value.name}'
  return LayerSpec.of(value).name if callable(value) else repr(value)
