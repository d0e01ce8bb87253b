"""One set of weights for a model's several modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlm import shapes
from jaxlm.core import binding, tree
from jaxlm.core.layer import Layer
from jaxlm.shapes import Tree

# What a model that is not for decoding raises for mode='predict'.
REFUSALS = ValueError, NotImplementedError, AssertionError


def decoder(model_fn: Callable[..., Layer]) -> Layer | None:
  """The model in predict mode, or None if it is not for decoding."""
  try:
    return model_fn(mode='predict')
  except REFUSALS:
    return None


def adopt(
  layer: Layer, source: Layer, signature: Tree = None, dtype: Any = None
) -> None:
  """Initialises `layer` with the values of the same model in another mode."""
  if source.input_signature is None and signature is None:
    raise ValueError(f'{source.name} has no weights yet; call its init first.')
  binding.load(
    layer,
    binding.values_of(source),
    'the other mode',
    True,
    signature,
    dtype=dtype,
  )
  _share_state(layer, source)


def mirror(layer: Layer, source: Layer) -> bool:
  """`adopt` without its pass, unless a layer might need that.

  It checks no shapes, so both must come from the same function.
  """
  if not tree.is_built_in(layer):
    return False
  twins = dict(tree.unique(source).values())
  leaves = {
    path: each
    for path, each in tree.unique(layer).values()
    if each._has_own_init and not each.sublayers
  }
  if not all(each.pure_init and path in twins for path, each in leaves.items()):
    return False
  for path, each in leaves.items():
    each.weights = twins[path].weights
  return True


def share(layer: Layer, source: Layer) -> None:
  """Copies all weights, and any state that has the same name and shape."""
  binding.fill(
    layer, binding.values_of(source), 'the other mode', weights_only=True
  )
  _share_state(layer, source)


def release(layer: Layer, source: Layer) -> None:
  """Leaves only shapes in `layer`, so that `source` can free old weights."""
  common = tree.unique(source)
  for slot in tree.unique(layer).keys() - common.keys():
    slot.weights = shapes.abstract(tree.held(slot, 'weights'))


def _share_state(layer: Layer, source: Layer) -> None:
  state, own = tree.named(source, 'state'), tree.named(layer, 'state')
  fits = {
    name: state[name]
    for name in own
    if name in state and np.shape(state[name]) == np.shape(own[name])
  }
  tree.assign(layer, 'state', binding.placed(fits, shapes.abstract(own)))
