"""Moving a layer's values to and from checkpoints."""

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxlm import checkpoints, shapes
from jaxlm.layers import frame, tree
from jaxlm.layers.initialiser import Initialiser
from jaxlm.shapes import Tree

if TYPE_CHECKING:
  from jaxlm.layers.base import Layer

Path = str | os.PathLike[str]


def save(
  layer: 'Layer', path: Path, weights_only: bool, input_signature: Tree
) -> None:
  weights, state, signature = values_of(layer)
  signature = input_signature or signature
  if signature is None and not weights:
    raise ValueError(f'{layer.name} has nothing to save; call init first.')
  saved = checkpoints.Saved(weights, {} if weights_only else state, signature)
  checkpoints.write_file(path, saved)


def load(
  layer: 'Layer',
  saved: checkpoints.Saved,
  path: Path,
  weights_only: bool = False,
  input_signature: Tree = None,
) -> None:
  """Initialises a layer with saved values, which errors say are from `path`."""
  signature = input_signature or saved.signature or layer.input_signature
  if signature is None:
    raise ValueError(f'{path} does not say its inputs; give input_signature.')
  if input_signature is None and isinstance(signature, tuple | list):
    # A Loop saves the whole batch, of which the model takes the top.
    signature = shapes.splice_signatures(signature[: layer.n_in])

  # In a pass of its own, so that a mismatch leaves the layer as it was.
  trial = frame.Pass(parent=frame.current_pass())
  with frame.inside(frame.Call(trial, None)):
    Initialiser.for_loading(layer, signature)
    fill(layer, saved, path, weights_only)
  for own, slot in trial.slots.items():
    vars(frame.resolve(own)).update(vars(slot))


def values_of(layer: 'Layer') -> checkpoints.Saved:
  weights, state = tree.named(layer), tree.named(layer, 'state')
  return checkpoints.Saved(weights, state, layer.input_signature)


def adopt(layer: 'Layer', source: 'Layer', signature: Tree = None) -> None:
  """Initialises `layer` with the values of the same model in another mode."""
  if source.input_signature is None and signature is None:
    raise ValueError(f'{source.name} has no weights yet; call its init first.')
  load(layer, values_of(source), 'the other mode', True, signature)
  share(layer, source)


def share(layer: 'Layer', source: 'Layer') -> None:
  """Copies all weights, and any state that has the same name and shape."""
  weights, state = tree.named(source), tree.named(source, 'state')
  fits = {
    name: state[name]
    for name, own in tree.named(layer, 'state').items()
    if name in state and np.shape(state[name]) == np.shape(own)
  }
  fill(layer, checkpoints.Saved(weights, fits, None), 'the other mode')


def fill(
  layer: 'Layer',
  saved: checkpoints.Saved,
  path: Path,
  weights_only: bool = False,
) -> None:
  """Replaces an initialised layer's values with the saved ones."""
  wanted = tree.named(layer)
  weights = saved.weights
  if isinstance(weights, list):
    weights = _by_position(weights, list(wanted), path, 'weights')
    weights = _from_trax(layer, weights)
  require_names(weights, wanted, path)
  weights = fitted(weights, wanted, path)

  fresh = tree.named(layer, 'state')
  state = {} if weights_only or not fresh else saved.state
  if isinstance(state, list):
    names = [
      name
      for prefix, leaf in tree.unique(layer).values()
      # Trax's Dropout keeps its rate in the state.
      for name in ([prefix] if leaf.name == 'Dropout' else fresh)
      if f'{name}.'.startswith(f'{prefix}.') and not leaf.sublayers
    ]
    state = _by_position(state, names, path, 'state (try weights_only=True)')
  tree.assign(layer, 'state', fitted(state, fresh, path))
  tree.assign(layer, 'weights', weights)


def _from_trax(layer: 'Layer', weights: dict[str, Any]) -> dict[str, Any]:
  with frame.scratch():
    tree.assign(layer, 'weights', weights)
    for _, each in tree.unique(layer).values():
      if not each.sublayers:
        each.weights = each.from_trax(each.weights)
    return tree.named(layer)


def _by_position(
  arrays: list[np.ndarray], names: list[str], path: Path, what: str
) -> dict[str, np.ndarray]:
  if len(arrays) != len(names):
    raise ValueError(
      f'{path} has {len(arrays)} arrays of {what}, but this model has '
      f'{len(names)}.'
    )
  return dict(zip(names, arrays, strict=True))


def require_names(
  arrays: Collection[str], wanted: Collection[str], path: Path
) -> None:
  if missing := [name for name in wanted if name not in arrays]:
    raise ValueError(f'These are missing from {path}: {_some(missing)}.')
  if extra := [name for name in arrays if name not in wanted]:
    raise ValueError(f'This model has no place for {_some(extra)}, in {path}.')


def fitted(
  arrays: Mapping[str, Any], wanted: Mapping[str, Any], path: Path
) -> dict[str, jax.Array]:
  """The arrays that are wanted, on the device, with their shapes checked."""
  found = {}
  for name in filter(arrays.__contains__, wanted):
    array, like = arrays[name], wanted[name]
    if name.endswith('.table') and array.shape == (1, *like.shape):
      array = array[0]  # Trax's position tables once had a batch axis.
    if array.shape != np.shape(like):
      raise ValueError(
        f'{name} has shape {array.shape} in {path}, but {np.shape(like)} in '
        'this model.'
      )
    found[name] = array.astype(shapes.abstract(like).dtype, copy=False)
  return jax.device_put(found)


def _some(names: list[str]) -> str:
  more = f' and {len(names) - 3} more' if len(names) > 3 else ''
  return ', '.join(names[:3]) + more
