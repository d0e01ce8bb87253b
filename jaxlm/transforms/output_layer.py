"""Finding the end of a model that treats each position alone."""

from collections.abc import Callable

from jaxlm.core import tree
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Layers, Serial, is_serial


def has_weights(layers: Layer) -> bool:
  """Whether any layer of a tree declares weights, or holds a matrix."""
  return any(layer.weight_axes for layer in tree.layers(layers)) or any(
    x.ndim > 1 for x in tree.signatures(layers).values()
  )


def replace_head(
  model: Layer, new: Callable[[Layer], Layers], tail: Layers = None
) -> Layer:
  """Swaps the layers at the end of a Serial that treat each position alone.

  They are sought far enough back to have weights, and keep their names.
  """
  rest, head = list(model.sublayers), Serial(tail)
  while rest and rest[-1].pointwise:
    head = Serial(rest.pop(), head.sublayers)
  opens = rest and is_serial(rest[-1]) and not rest[-1].has_backward
  if opens and not has_weights(head):
    end = replace_head(rest.pop(), new, head.sublayers)
  else:
    end = Serial(new(head))
  name = None if model.transparent else model.path_name
  return Serial(rest, end, name=name)
