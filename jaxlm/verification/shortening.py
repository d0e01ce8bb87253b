"""A deep model without its repeated blocks, which is quick to compile."""

from collections.abc import Callable, Collection
from typing import Any

from jaxlm import layers as tl
from jaxlm.core import replacing, tree
from jaxlm.layers.reversible.residuals import runs_in_turn
from jaxlm.layers.wrappers import Wrapper
from jaxlm.transforms import likeness

_MAX_VARIANTS = 3  # Of blocks that have the same layers, but other settings.


def repeats(model: tl.Layer) -> set[str]:
  """The paths of blocks that are like earlier ones, in an initialised model.

  Each has weights, and outputs of the shapes of its inputs.
  """
  found: set[str] = set()
  kept: dict[Any, list[tl.Layer]] = {}

  def is_repeat(path: str, layer: tl.Layer) -> bool:
    keeps_shapes = layer.input_signature == layer.traced_outputs
    if not (layer.traced_outputs and keeps_shapes and tree.signatures(layer)):
      return False
    outline = tuple(
      type(each) if each.sublayers else (type(each), each.path_name)
      for each in tree.layers(layer)
    )
    variants = kept.setdefault(outline, [])
    if len(variants) == _MAX_VARIANTS or any(
      likeness.are_alike(layer, other) for other in variants
    ):
      found.add(path)
    else:
      variants.append(layer)
    return path in found

  _prune(model, is_repeat)
  return found


def without(model: tl.Layer, paths: Collection[str]) -> tl.Layer:
  """The model without the layers at `paths`, and without Dropout layers.

  It shares the other layers, and so their weights.
  """
  return _prune(model, lambda path, layer: path in paths or layer.is_noise)


def _prune(model: tl.Layer, drops: Callable[[str, tl.Layer], bool]) -> tl.Layer:
  gaps: set[tl.Layer] = set()

  def visit(path: str, layer: tl.Layer) -> tl.Layer | None:
    if layer is not model and drops(path, layer):
      gaps.add(identity := tl.Select(range(layer.n_in)))
      return identity
    # A layer of another kind may reach into its sublayers' weights.
    is_plain = type(layer) in (tl.Parallel, tl.ReversibleHalfResidual)
    opens = is_plain or runs_in_turn(layer) or isinstance(layer, Wrapper)
    return None if opens else layer

  def close_gaps(layer: tl.Layer, parts: list[tl.Layer]) -> list[tl.Layer]:
    return [x for x in parts if x not in gaps or not runs_in_turn(layer)]

  return replacing.rewrite(model, visit, close_gaps)
