"""A model with its loss, cut into the pieces that save memory."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array

from jaxlm import layers as tl
from jaxlm import shapes
from jaxlm.core import lifting, passes, placement, tree
from jaxlm.layers.combinators import Layers, is_plain_list, is_serial
from jaxlm.layers.losses import means
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree
from jaxlm.transforms.fused_loss import FusedLoss
from jaxlm.transforms.output_layer import has_weights, replace_head
from jaxlm.transforms.sparse_head import SparseHead

Block = tuple[Layers, Sequence[tl.Layer]]  # Ordinary layers, then reversible.


def is_sequence(layer: tl.Layer) -> bool:
  """Whether, in training, it does nothing but run its sublayers in turn."""
  return (
    is_serial(layer)
    or isinstance(layer, tl.ReversibleSerial | tl.Accelerate)
    or (isinstance(layer, Wrapper) and layer.sets_context)
  )


@dataclasses.dataclass(eq=False)
class Region:
  """One use of a wrapper that sets the context, inside `outer` if in any."""

  wrapper: Wrapper
  outer: 'Region | None'


def unroll(
  layer: tl.Layer, scope: passes.Scope, region: Region | None = None
) -> Iterator[tuple[lifting.Lifted, Region | None]]:
  """Lifts the layers inside sequences, in order, each with its region."""
  if not is_sequence(layer):
    yield lifting.Lifted(layer, scope), region
    return
  if isinstance(layer, Wrapper) and layer.sets_context:
    region = Region(layer, region)
  _, inner = scope.enter(layer.path_name, layer.transparent)
  for sublayer in layer.sublayers:
    yield from unroll(sublayer, inner, region)


def _flatten(layer: tl.Layer) -> Iterator[tl.Layer]:
  """Named parts stay whole if they can, and so keep their names and keys."""
  is_reversible = isinstance(layer, tl.ReversibleLayer)
  hides = not is_reversible and tree.find(layer, tl.ReversibleLayer)
  if is_sequence(layer) and (hides or is_plain_list(layer)):
    for sublayer in layer.sublayers:
      yield from _flatten(sublayer)
  else:
    yield layer


def _preamble(loss: tl.Layer) -> tuple[list[tl.Layer], list[tl.Layer]]:
  """A loss's first layer if it leaves the outputs alone, and the others."""
  first, *rest = list(_flatten(loss)) or [loss]
  if isinstance(first, tl.Parallel):
    top = first.sublayers[0]
    if is_serial(top) and not top.sublayers:
      return [first], rest
  return [], [loss]


def in_chunks(head: Layers, loss: tl.Layer, n_tokens: int) -> tl.Layer | None:
  """An output layer and then a metric; None if they cannot run in chunks."""
  first, rest = _preamble(loss)
  end = tl.Serial(head, rest)
  if end.pointwise and has_weights(end) and means.is_mean(end):
    return tl.Serial(first, tl.ChunkPositions(end, n_tokens))
  return None


def allows_fusing(layer: tl.Layer) -> bool:
  """Whether a tree has any Metric, and each is `fused` or an Objective's."""
  if tree.find(layer, tl.Objective):
    return True
  metrics = tree.find(layer, tl.Metric)
  return bool(metrics) and all(x.fused for x in metrics)


def fuse_loss(model_with_loss: tl.Layer) -> tl.Layer:
  """The same layers, with the output layer and the loss fused if they allow."""

  def fused(end: tl.Layer) -> Layers:
    *_, last = tree.layers(end)
    can_fuse = (
      has_weights(end)
      and isinstance(last, tl.Metric)
      and end.n_out == 1
      and means.is_mean(end)
    )
    return first, FusedLoss(end) if can_fuse else end

  is_plain = is_serial(model_with_loss) and not model_with_loss.has_backward
  if not (is_plain and allows_fusing(model_with_loss)):
    return model_with_loss
  first, loss = _preamble(model_with_loss.sublayers[-1])
  rest = model_with_loss
  name = None if rest.transparent else rest.path_name
  if tree.find(rest, tl.Objective):
    model = tl.Serial(rest.sublayers[:-1], name=name)
    return _with_sparse_head(model, first, tl.Serial(loss)) or rest
  if first:  # It is not pointwise, so it moves to before the output layer.
    rest = tl.Serial(rest.sublayers[:-1], loss, name=name)
  result = replace_head(rest, fused)
  return result if tree.find(result, FusedLoss) else model_with_loss


def _with_sparse_head(
  model: tl.Layer, first: Layers, loss: tl.Layer
) -> tl.Layer | None:
  """A model and an Objective, whose output layer runs where it has a loss."""
  objective, *others = _flatten(loss)
  if not isinstance(objective, tl.Objective):
    return None
  spread, log_probs, *rest = objective.sublayers

  def sparse(head: tl.Layer) -> Layers:
    if (head.n_in, head.n_out) != (1, 1):
      return head, first, loss
    return first, spread, SparseHead([head, log_probs]), rest, others

  return replace_head(model, sparse)


def chunk_loss(layers: Layers, loss_chunk_size: int) -> tl.Layer:
  """The layers in a Serial, whose output layer and loss run in chunks."""
  whole = tl.Serial(layers)
  if not loss_chunk_size:
    return whole
  first, loss = _preamble(whole.sublayers[-1])

  def chunked(end: tl.Layer) -> Layers:
    if (layer := in_chunks([], end, loss_chunk_size)) is None:
      if not means.is_mean(tl.Serial(loss)):
        raise ValueError(f'With loss_chunk_size, {means.REQUIREMENT}')
      last: tl.Layer = tl.Serial(whole.sublayers[:-1], loss)
      while is_serial(last) and not last.pointwise:
        last = [x for x in last.sublayers if not x.pointwise][-1]
      raise ValueError(
        'loss_chunk_size needs an output layer and one loss that treat each '
        'position alone, with nothing between but LogSoftmax; this model has '
        f'{last.name} there.'
      )
    return first, layer

  return replace_head(tl.Serial(whole.sublayers[:-1], loss), chunked)


def extract_reversible_blocks(
  layers: Layers, loss_chunk_size: int = 0
) -> tuple[list[tuple[list[tl.Layer], list[tl.Layer]]], tl.Layer]:
  """Cuts a model with its loss for ReversibleSerialTrainer, copying no layer.

  Returns blocks of (ordinary layers, the reversible ones that follow), and the
  ordinary layers at the end as the loss layer. A `tl.Cache` around reversible
  layers is cut away, and with it their mask for added losses; to keep it, give
  the trainer no blocks and the whole model as its loss layer.
  """
  blocks: list[tuple[list[tl.Layer], list[tl.Layer]]] = [([], [])]
  for layer in _flatten(chunk_loss(layers, loss_chunk_size)):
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
  layers = [(tl.Serial(a), tl.ReversibleSerial(b).sublayers) for a, b in blocks]
  return tl.Serial(layers, loss_layer)


def init_reversible_blocks(
  blocks: Sequence[Block], loss_layer: Layers, input_signature: Tree, rng: Array
) -> None:
  """Draws the weights straight into the host's memory."""
  with placement.drawing_on_cpu():
    join(blocks, loss_layer).init(shapes.signature(input_signature), rng)
