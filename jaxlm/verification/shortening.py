"""A deep model without its repeated blocks, which is quick to compile."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from jaxlm import layers as tl
from jaxlm.core import passes, tree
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
      type(each) if each.sublayers else (type(each), each.name)
      for _, each in tree.walk(layer)
    )
    variants = kept.setdefault(outline, [])
    if len(variants) == _MAX_VARIANTS or any(
      likeness.are_alike(layer, other) for other in variants
    ):
      found.add(path)
    else:
      variants.append(layer)
    return path in found

  _prune(model, passes.Scope(), is_repeat)
  return found


def without(model: tl.Layer, paths: Collection[str]) -> tl.Layer:
  """The model without the layers at `paths`, and without Dropout layers.

  It shares the other layers, and so their weights.
  """
  return _prune(
    model, passes.Scope(), lambda p, x: p in paths or type(x) is tl.Dropout
  )


def _prune(
  layer: tl.Layer, scope: passes.Scope, drops: Callable[[str, tl.Layer], bool]
) -> tl.Layer:
  in_turn = type(layer).forward in (
    tl.Serial.forward,
    tl.ReversibleSerial.forward,
  )
  is_combinator = type(layer) in (tl.Parallel, tl.ReversibleHalfResidual)
  # Other layers may reach their sublayers by other ways.
  if not (in_turn or is_combinator or isinstance(layer, Wrapper)):
    list(tree.walk(layer, scope))  # Later layers get the names after these.
    return layer
  _, inner = scope.enter(layer.path_name, layer.transparent)
  parts = []
  for each in layer.sublayers:
    path, _ = inner.copy().enter(each.path_name, each.transparent)
    if not drops(path, each):
      parts.append(_prune(each, inner, drops))
      continue
    list(tree.walk(each, inner))
    if not in_turn:
      parts.append(tl.Select(range(each.n_in)))
  twin = copy.copy(layer)
  twin._sublayers = parts
  if isinstance(twin, Wrapper):
    twin.sublayer = parts[0]
  return twin
