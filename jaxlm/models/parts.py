"""The pieces that Trax's Transformers and Reformers are made of."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.layers.attention import heads
from jaxlm.layers.basic import divide

Factory = Callable[..., tl.Layer]
AttentionTypes = Factory | Sequence[Factory]  # A list cycles over the blocks.
Sparsity = int | str | Sequence[float]
MAX_DEPTH = 4096


def depth(n_layers: int) -> range:
  """The indices of a stack's blocks. An absurd count is refused."""
  if not 0 <= n_layers <= MAX_DEPTH:
    raise ValueError(
      f'A number of layers is from 0 to {MAX_DEPTH:,}, not {n_layers:,}.'
    )
  return range(n_layers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
  """The plain pieces, at one size. Fields are named as models' arguments."""

  d_model: int
  d_ff: int
  n_heads: int
  max_len: int
  dropout: float
  mode: str
  ff_activation: Callable[[], tl.Layer]
  dropout_shared_axes: Sequence[int] | None = (-2,)
  enc_dec_attention_sparsity: Any = 0
  center_layernorm: bool = True
  use_bfloat16: bool = False

  @classmethod
  def of(cls, arguments: Mapping[str, Any]) -> Self:
    """Takes what it has fields for from a model's `locals()`."""
    names = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: arguments[name] for name in names & set(arguments)})

  def for_encoder(self) -> Self:
    """An encoder takes its rows whole, even while the decoder decodes."""
    is_predict = self.mode == 'predict'
    return dataclasses.replace(self, mode='eval') if is_predict else self

  def drop(self) -> tl.Layer:
    return tl.Dropout(self.dropout, self.dropout_shared_axes, self.mode)

  def norm(self) -> tl.Layer:
    return tl.LayerNorm(center=self.center_layernorm)

  def embedding(self, vocab_size: int) -> tl.Layer:
    if not vocab_size:
      raise ValueError('The vocab_size of the input must be given.')
    return tl.Embedding(vocab_size, self.d_model, self.use_bfloat16)

  def positions(self) -> tl.Layer | None:
    return tl.PositionalEncoding(self.max_len, mode=self.mode)

  def attention(self, block: int, causal: bool) -> Any:
    """On x if `causal`, and else on (x, mask), where it leaves the mask."""
    args = self.d_model, self.n_heads, self.dropout
    if causal:
      return tl.CausalAttention(*args, self.max_len, mode=self.mode)
    return tl.Attention(*args, self.mode)

  def cross_attention(self) -> Any:
    """On the stack (x, source mask, encoded source)."""
    sparsity = self.enc_dec_attention_sparsity
    if not isinstance(sparsity, Sequence):
      sparsity = (sparsity, 'noop') if sparsity else ()
    args = self.d_model, self.n_heads, self.dropout, self.mode
    return [tl.Select([0, 2, 2, 1, 2]), tl.AttentionQKV(*args, True, *sparsity)]

  def feed_forward(self) -> Any:
    """With its norm and its dropout."""
    feed_forward = tl.FeedForward(
      self.d_model,
      self.d_ff,
      self.ff_activation,
      dropout=self.dropout,
      dropout_shared_axes=self.dropout_shared_axes,
      mode=self.mode,
    )
    return [self.norm(), feed_forward, self.drop()]

  def head(self, n_outputs: int) -> tl.Layer:
    return tl.Dense(n_outputs, axes=('embed', 'vocab')).named('head')

  def output_layer(self, embedding: tl.Layer, n_outputs: int) -> Any:
    """A translator's head, which may be tied to the target's `embedding`."""
    return self.head(n_outputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigurableParts(Parts):
  """The pieces with options; docs/long-context.md describes those."""

  attention_type: AttentionTypes = tl.SelfAttention
  attention_chunk_size: int = 0
  d_attention_key: int | None = None
  d_attention_value: int | None = None
  n_source_positions: int = 0  # That causal attention sees before its own.
  pos_type: str | None = None
  pos_axial_shape: Sequence[int] | None = None
  pos_d_axial_embs: Sequence[int] | None = None
  pos_start_from_zero_prob: float = 1.0
  pos_max_offset_to_add: int = 0
  ff_dropout: float | None = None
  ff_chunk_size: int = 0
  ff_use_sru: int | Sequence[int] = 0
  ff_sparsity: Sparsity = 0
  ff_sparsity_type: str = '1inN'
  loss_sparsity_type: str | None = 'mult'
  loss_sparsity: int = 0
  loss_d_lowrank: int = 0
  loss_sparsity_prob: float | None = None

  def attending(self, attention_type: AttentionTypes, **more: Any) -> Self:
    return dataclasses.replace(self, attention_type=attention_type, **more)

  def positions(self) -> tl.Layer | None:
    kind, mode = self.pos_type, self.mode
    if not kind:
      if self.pos_axial_shape:
        warnings.warn(
          "pos_axial_shape has no effect without pos_type='axial'.",
          stacklevel=1,
        )
      return tl.PositionalEncoding(
        self.max_len,
        self.dropout,
        use_bfloat16=self.use_bfloat16,
        start_from_zero_prob=self.pos_start_from_zero_prob,
        max_offset_to_add=self.pos_max_offset_to_add,
        mode=mode,
      )
    if kind == 'no':
      return None
    if kind == 'sin-cos':
      return tl.SinCosPositionalEncoding(mode=mode)
    if kind == 'fixed-base':
      if self.d_model % 8:
        raise ValueError(
          "pos_type='fixed-base' has 8 digits, which do not divide "
          f'd_model={self.d_model}.'
        )
      return tl.FixedBasePositionalEncoding(mode=mode)
    shape, widths = self.pos_axial_shape, self.pos_d_axial_embs
    # Trax takes any other name for axial; here a misspelt type is refused.
    if 'axial' not in str(kind).lower():
      raise ValueError(
        "pos_type is None, 'axial', 'fixed-base', 'sin-cos' or 'no'; got "
        f'{kind!r}.'
      )
    if (
      not shape
      or len(shape) != len(widths or ())
      or sum(widths or ()) != self.d_model
    ):
      raise ValueError(
        'pos_d_axial_embs needs a width for each axis of pos_axial_shape, and '
        f'they add up to d_model={self.d_model}; got {widths} and {shape}.'
      )
    return tl.AxialPositionalEncoding(
      shape,
      widths or (),
      dropout=self.dropout,
      dropout_broadcast_dims=range(1, len(shape) + 1),
      mode=mode,
    )

  def attention(self, block: int, causal: bool) -> Any:
    kinds = self.attention_type
    kinds = kinds if isinstance(kinds, Sequence) else [kinds]
    if not kinds:
      raise ValueError('A list of attention types cannot be empty.')
    layer = self._build_attention(kinds[block % len(kinds)], causal)
    if causal and layer.n_in > 1:
      raise ValueError(
        f"{layer.name} is not causal, so it can't be a decoder's."
      )
    for each in tree.find(layer, heads.Heads):
      each.fit_to_model(self.max_len, self.n_source_positions)
    if self.attention_chunk_size:
      layer = tl.Chunk(layer, self.attention_chunk_size)
    if (layer.n_in, layer.n_out) != (2, 1):
      return layer
    rows = tl.Fn('MaskAsRows', lambda x, mask: (x, mask[:, 0, 0], mask), 3)
    return [rows, layer]

  def _build_attention(self, kind: Factory, causal: bool) -> tl.Layer:
    """Trax's attention layers take one of two sets of arguments."""
    n_heads, rate, mode = self.n_heads, self.dropout, self.mode
    try:
      return kind(
        n_heads=n_heads,
        d_qk=self.d_attention_key or heads.head_size(self.d_model, n_heads),
        d_v=self.d_attention_value or heads.head_size(self.d_model, n_heads),
        causal=causal,
        masked=not causal,
        output_dropout=rate,
        attention_dropout=rate,
        mode=mode,
      )
    except TypeError:
      if 'd_qk' in inspect.signature(kind).parameters:
        raise
      return kind(self.d_model, n_heads=n_heads, dropout=rate, mode=mode)

  def feed_forward(self) -> Any:
    layers = [self.norm(), self._pointwise(), self.drop()]
    if self.ff_chunk_size:
      layers = [tl.ChunkPositions(layers, self.ff_chunk_size)]
    if not (sru := self.ff_use_sru):
      return layers
    n_layers, n_units = sru if isinstance(sru, Sequence) else (sru, 32)
    if min(n_layers, n_units) < 0:
      raise ValueError(f'ff_use_sru cannot be negative: {sru}.')
    recurrence = tl.Serial(
      self.norm(),
      tl.Dense(n_units),
      [tl.SRU(n_units, mode=self.mode) for _ in depth(n_layers)],
      tl.Dense(self.d_model, axes=('mlp', 'embed')),
      name='recurrence',
    )
    return tl.Residual(recurrence, shortcut=layers)

  def _pointwise(self) -> tl.Layer:
    sparsity: Any = self.ff_sparsity
    kind, d_ff, mode = self.ff_sparsity_type, self.d_ff, self.mode
    if not sparsity:
      rate = self.dropout if self.ff_dropout is None else self.ff_dropout
      return tl.FeedForward(
        self.d_model,
        d_ff,
        lambda: tl.Serial(tl.Dropout(rate, [-2], mode), self.ff_activation()),
        mode=mode,
        use_bfloat16=self.use_bfloat16,
      )
    if isinstance(sparsity, str):
      sparsity = [float(x) if '.' in x else int(x) for x in sparsity.split()]
    n, *more = sparsity if isinstance(sparsity, Sequence) else [sparsity]
    rank = divide(d_ff, n, 'ff_sparsity')
    if kind == 'Block' and not more:
      return tl.BlockSparseFF(d_ff, n, mode=mode)
    if kind != '1inN' or len(more) not in (0, 1, 3):
      raise ValueError(
        "ff_sparsity_type is 'Block' with a number of experts, or '1inN' with "
        'N, (N, rank) or (N, rank, temperature, quant_prob) as ff_sparsity; '
        f'got {kind!r} and {sparsity}.'
      )
    options: Any = {'use_bfloat16': self.use_bfloat16, 'mode': mode}
    return tl.SparseFF(d_ff, n, *(more or [rank]), **options)

  def head(self, n_outputs: int, d_input: int | None = None) -> tl.Layer:
    if self.loss_sparsity and self.loss_sparsity_type in (
      'mult',
      'local',
      'local3',
    ):
      divide(n_outputs, self.loss_sparsity, 'loss_sparsity')
      if self.loss_sparsity_type != 'mult':
        divide(d_input or self.d_model, self.loss_sparsity, 'loss_sparsity')
    return tl.SparseDenseWithOptions(
      n_outputs,
      None,
      self.loss_sparsity_type,
      self.loss_sparsity,
      self.loss_d_lowrank,
      self.loss_sparsity_prob,
      self.mode,
      use_bfloat16=self.use_bfloat16,
    ).named('head')
