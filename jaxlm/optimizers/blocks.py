"""A model with its loss, cut into the pieces that save memory."""

from collections.abc import Callable, Iterator, Sequence

from jax import Array

from jaxlm import layers as tl
from jaxlm import shapes
from jaxlm.layers import tree
from jaxlm.layers.combinators import Layers
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree

Block = tuple[Layers, Sequence[tl.Layer]]  # Ordinary layers, then reversible.


def _flatten(
  layer: tl.Layer, opens: Callable[[tl.Layer], bool]
) -> Iterator[tl.Layer]:
  if not opens(layer):
    yield layer
    return
  for sublayer in layer.sublayers:
    yield from _flatten(sublayer, opens)


def _is_list(layer: tl.Layer) -> bool:
  """Whether its layers can stand in its place, and keep their names."""
  return isinstance(layer, tl.Serial) and layer.transparent


def _hides_reversible_layers(layer: tl.Layer) -> bool:
  is_plain = isinstance(layer, tl.Serial | tl.Accelerate) or (
    isinstance(layer, Wrapper) and layer.sets_context
  )
  return (
    is_plain
    and not isinstance(layer, tl.ReversibleLayer)
    and bool(tree.find(layer, tl.ReversibleLayer))
  )


def chunk_loss(layers: Layers, loss_chunk_size: int) -> tl.Layer:
  """The layers in a Serial, whose output layer and loss run in chunks."""
  model = tl.Serial(layers)
  if not loss_chunk_size:
    return model
  flat = list(
    _flatten(
      model,
      lambda x: (
        _is_list(x)
        and not x.pointwise
        and not isinstance(x, tl.ReversibleLayer)
      ),
    )
  )
  start = len(flat)
  while start and flat[start - 1].pointwise:
    start -= 1
  tail = tl.Serial(flat[start:])
  has_head = any(layer.weight_axes for _, layer in tree.walk(tail))
  if not has_head or len(tree.find(tail, tl.Metric)) != 1:
    raise ValueError(
      'loss_chunk_size needs an output layer and a loss that treat each '
      f'position alone, with nothing between; {flat[start - 1].name} may not.'
    )
  return tl.Serial(flat[:start], tl.ChunkPositions(tail, loss_chunk_size))


def extract_reversible_blocks(
  layers: Layers, loss_chunk_size: int = 0
) -> tuple[list[tuple[list[tl.Layer], list[tl.Layer]]], tl.Layer]:
  """Cuts a model with its loss for ReversibleSerialTrainer, copying no layer.

  Returns blocks of (ordinary layers, the reversible ones that follow), and the
  ordinary layers at the end as the loss layer.
  """
  blocks: list[tuple[list[tl.Layer], list[tl.Layer]]] = [([], [])]
  for layer in _flatten(
    chunk_loss(layers, loss_chunk_size),
    lambda layer: _is_list(layer) or _hides_reversible_layers(layer),
  ):
    is_reversible = isinstance(layer, tl.ReversibleLayer)
    if blocks[-1][1] and not is_reversible:
      blocks.append(([], []))
    blocks[-1][is_reversible].append(layer)
  ordinary, reversible = blocks.pop()
  if reversible:
    raise ValueError('The last layer must be a loss, and not reversible.')
  return blocks, tl.Serial(ordinary)


def join(blocks: Sequence[Block], loss_layer: Layers) -> tl.Layer:
  """The inverse of `extract_reversible_blocks`."""
  pairs = [(tl.Serial(a), tl.ReversibleSerial(b)) for a, b in blocks]
  return tl.Serial(
    [layer for pair in pairs for layer in pair if layer.sublayers],
    tl.Serial(loss_layer),
  )


def init_reversible_blocks(
  blocks: Sequence[Block], loss_layer: Layers, input_signature: Tree, rng: Array
) -> None:
  """Draws the weights straight into the host's memory."""
  with tree.drawing_on_cpu():
    join(blocks, loss_layer).init(shapes.signature(input_signature), rng)
