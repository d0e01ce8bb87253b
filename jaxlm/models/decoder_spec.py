"""A decoder as data, and the layers that such a description builds.

`DecoderLM` turns its arguments into a `DecoderSpec`. An importer asks that for
the names and shapes of its weights, and an export reads it from the model.
"""

import dataclasses
import re
from typing import Any

from jaxlm import layers as tl
from jaxlm.models.description import Described, Description
from jaxlm.models.layer_spec import Factory, LayerSpec
from jaxlm.models.stock import stock, tested

ABSOLUTE_POSITIONS = ('learned', 'sinusoidal')
_RESIDUALS = ('sequential', 'parallel')


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSpec:
  """One block of a decoder, on a residual stream of [batch, length, d_model].

  The mixer and the feed-forward each make a branch, which is
  `dropout(output_norm(layer(norm(x))))`, and is added to the stream.

  Attributes:
    mixer: The layer that mixes positions, such as attention or a recurrence.
    feed_forward: The position-wise layer, or None for a block without one.
    norm: Opens each branch.
    output_norm: If given, closes each branch, as in a sandwich norm.
    residual: 'sequential' gives the feed-forward the stream after the mixer's
      branch was added. 'parallel' gives both the block's input, as in GPT-NeoX.
    dropout: The rate on each branch's output.
  """

  mixer: LayerSpec
  feed_forward: LayerSpec | None
  norm: LayerSpec
  output_norm: LayerSpec | None = None
  residual: str = 'sequential'
  dropout: float = 0.0

  def __post_init__(self) -> None:
    if self.residual not in _RESIDUALS:
      raise ValueError(
        f'residual is one of {_RESIDUALS}, not {self.residual!r}.'
      )

  def has(self, factory: Factory) -> LayerSpec | None:
    """The mixer or the feed-forward, if `factory` makes it."""
    both = filter(None, (self.mixer, self.feed_forward))
    return next((layer for layer in both if layer.is_made_by(factory)), None)

  def build(self, index: int, d_model: int, mode: str) -> tl.Layer:
    """The layers, whose weights' names begin with `block_{index}.`."""
    branches = [
      [
        self.norm(),
        layer.build(d_model, mode),
        self.output_norm() if self.output_norm else None,
        tl.Dropout(self.dropout, mode=mode),
      ]
      for layer in (self.mixer, self.feed_forward)
      if layer is not None
    ]
    if self.residual == 'parallel' and len(branches) > 1:
      residuals = [tl.Residual(tl.Branch(*branches), tl.Add())]
    else:
      residuals = [tl.Residual(*branch) for branch in branches]
    return tl.Block(*residuals, name=f'block_{index}')


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderSpec(Description):
  """A decoder-only language model: an embedding, blocks, a norm and a head.

  Attributes:
    vocab_size: The number of token ids.
    d_model: The width of the residual stream.
    blocks: One description for each block, in order.
    final_norm: The norm before the head.
    max_len: The longest context of `positions`. Mixers have their own limits.
    positions: What is added to the embeddings: 'learned', 'sinusoidal' or None.
      Rotary positions are a setting of the mixers.
    scale_embeddings: Whether embeddings are multiplied by sqrt(d_model).
    tie_embeddings: Whether the head is the embedding table.
    head_bias: Whether the logits have a bias.
    start_token: Whether id 0 stands before each document.
    dropout: The rate on the embeddings.
  """

  vocab_size: int
  d_model: int
  blocks: tuple[BlockSpec, ...]
  final_norm: LayerSpec
  max_len: int = 2048
  positions: str | None = None
  scale_embeddings: bool = False
  tie_embeddings: bool = False
  head_bias: bool = False
  start_token: bool = True
  dropout: float = 0.0

  def __post_init__(self) -> None:
    if self.positions not in (*ABSOLUTE_POSITIONS, None):
      raise ValueError(
        "A DecoderSpec's positions are 'learned', 'sinusoidal' or None, not "
        f'{self.positions!r}. Rotary positions are a setting of its mixers.'
      )

  def build(self, mode: str = 'train') -> 'Decoder':
    """The model for 'train', 'eval' or 'predict' mode, with no weights yet."""
    embedding = tl.Embedding(self.vocab_size, self.d_model)
    trunk = [
      embedding,
      _scale(self.d_model**0.5) if self.scale_embeddings else None,
      self._positions(mode),
      tl.Dropout(self.dropout, mode=mode),
      [x.build(i, self.d_model, mode) for i, x in enumerate(self.blocks)],
      self.final_norm(),
    ]
    shifted = (
      [tl.ShiftRight(mode=mode), trunk]
      if self.start_token
      else tl.Shifted(trunk, mode)
    )
    model = Decoder(self, shifted, self._head(embedding))
    return stock(model, *self._factories())

  def settings(self, *factories: Factory) -> dict[str, Any]:
    """The keyword arguments of the first mixer or feed-forward of a kind.

    The kind is the first of `factories` that a block has; with none, it is {}.
    """
    found = (block.has(x) for x in factories for block in self.blocks)
    return next((dict(layer.keywords) for layer in found if layer), {})

  @property
  def attention_dropout(self) -> float:
    """The rate on the attention weights of the first block that has any."""
    attention = self.settings(tl.CausalAttention, tl.LatentAttention)
    return attention.get('dropout', 0.0)

  def weight_shapes(self) -> dict[str, tuple[int, ...]]:
    """The shape of each weight by its name, as `tl.named` would give them.

    It draws no weights, reads no gin bindings, and traces only one block of
    each kind, so its cost does not grow with the depth.
    """
    kinds = list(dict.fromkeys(self.blocks))
    short = dataclasses.replace(self, blocks=tuple(kinds))
    shapes = {}
    in_kind: list[dict[str, tuple[int, ...]]] = [{} for _ in kinds]
    for name, shape in Description.weight_shapes(short).items():
      if match := re.fullmatch(r'block_(\d+)\.(.*)', name):
        in_kind[int(match[1])][match[2]] = shape
      else:
        shapes[name] = shape
    for i, block in enumerate(self.blocks):
      own = in_kind[kinds.index(block)]
      shapes |= {f'block_{i}.{name}': shape for name, shape in own.items()}
    return shapes

  def _positions(self, mode: str) -> tl.Layer | None:
    if self.positions == 'learned':
      return tl.PositionalEncoding(self.max_len, mode=mode)
    if self.positions == 'sinusoidal':
      return tl.SinusoidalPositions(self.max_len, mode)
    return None

  def _head(self, embedding: tl.Embedding) -> list[tl.Layer]:
    size = self.vocab_size
    head: tl.Layer
    if self.tie_embeddings:
      head = tl.Unembedding(embedding)
    else:
      head = tl.Dense(size, use_bias=False, axes=('embed', 'vocab'))
      head.named('head')
    if not self.head_bias:
      return [head]
    bias = tl.Weights(tl.ConstantInitializer(), (size,)).named('head_bias')
    add = tl.Add()
    bias.pointwise = add.pointwise = True
    return [head, bias, add]

  def _factories(self) -> list[Any]:
    """All that is given to make layers with, once each; no initializers."""
    found: list[Any] = [self.final_norm]
    for block in self.blocks:
      found += block.norm, block.output_norm
      for layer in filter(None, (block.mixer, block.feed_forward)):
        settings = layer.keywords | {'output_initializer': None}
        found += layer.func, *layer.args, *settings.values()
    distinct = {id(x): x for x in found}
    return list(distinct.values())


def _scale(factor: float) -> tl.Layer:
  layer = tl.Fn('Scale', lambda x: x * factor)
  layer.weight_settings = {'scale_embeddings': True}
  return layer


@tested
class Decoder(Described):
  """The layers that a `DecoderSpec` builds: [batch, length] ids -> logits."""

  description: DecoderSpec
