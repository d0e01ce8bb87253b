"""Moving a layer's values to and from checkpoints."""

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm import checkpoints, hosts, shapes, sharding
from jaxlm.core import passes, placement, settings, tree
from jaxlm.core.initialization import InitPass
from jaxlm.shapes import Tree

if TYPE_CHECKING:
  from jaxlm.core.layer import Layer

Path = str | os.PathLike[str]


def save(
  layer: 'Layer', path: Path, weights_only: bool, input_signature: Tree
) -> None:
  saved = values_of(layer)
  weights, signature = saved.weights, input_signature or saved.signature
  if tree.is_quantized(layer):
    raise ValueError('Weights in 8 bits are not saved; load without quantize.')
  if signature is None and not weights:
    raise ValueError(f'{layer.name} has nothing to save; call init first.')
  state = {} if weights_only else saved.state
  saved = saved._replace(state=state, signature=signature)
  is_shared = not all(
    getattr(w, 'is_fully_addressable', True) for w in jax.tree.leaves(weights)
  )
  if not is_shared:
    checkpoints.write_file(path, saved)
    return
  saved = saved._replace(
    weights=hosts.fetch(weights), state=hosts.fetch(saved.state)
  )
  with hosts.together():
    if hosts.is_chief():
      checkpoints.write_file(path, saved)


def load(
  layer: 'Layer',
  saved: checkpoints.Saved,
  path: Path,
  weights_only: bool = False,
  input_signature: Tree = None,
  mesh: Mesh | None = None,
  dtype: Any = None,
) -> None:
  """Initialises a layer with saved values, which errors say are from `path`.

  Weights go straight to their places on `mesh`, and matrices to `dtype`.
  """
  signature = input_signature or saved.signature or layer.input_signature
  if signature is None:
    raise ValueError(f'{path} does not say its inputs; give input_signature.')
  if input_signature is None and isinstance(signature, tuple | list):
    # A Loop saves the whole batch, of which the model takes the top.
    signature = shapes.splice_signatures(signature[: layer.n_in])

  # In a pass of its own, so that a mismatch leaves the layer as it was.
  trial = passes.Pass(parent=passes.current_pass())
  with passes.inside(passes.Call(trial, None)):
    InitPass.for_loading(layer, signature)
    fill(layer, saved, path, weights_only, mesh, dtype)
  for own, slot in trial.slots.items():
    vars(passes.resolve(own)).update(vars(slot))


def values_of(layer: 'Layer') -> checkpoints.Saved:
  weights, state = tree.named(layer), tree.named(layer, 'state')
  signature = layer.input_signature or tree.unwrap(layer).input_signature
  declared, length = settings.of(layer), tree.trained_length(layer)
  return checkpoints.Saved(weights, state, signature, None, declared, length)


def fill(
  layer: 'Layer',
  saved: checkpoints.Saved,
  path: Path,
  weights_only: bool = False,
  mesh: Mesh | None = None,
  dtype: Any = None,
) -> None:
  """Replaces an initialised layer's values with the saved ones."""
  wanted = tree.signatures(layer)
  weights = saved.weights
  if isinstance(weights, list):
    weights = _by_position(weights, list(wanted), path, 'weights')
    weights = _from_trax(layer, weights)
  require_names(weights, wanted, path)
  if dtype is not None:
    matrices = (name for name, w in wanted.items() if len(np.shape(w)) > 1)
    wanted |= {n: shapes.ShapeDtype(wanted[n].shape, dtype) for n in matrices}
  weights, state = checked(weights, wanted, path), saved.state
  settings.require_same(layer, saved.settings, path)
  wanted = at_places(wanted, mesh and placement.shardings(layer, mesh))
  if saved.fetch is not None:
    weights, state = saved.fetch(wanted)
  weights = placed(weights, wanted)

  fresh = tree.signatures(layer, 'state')
  state = {} if weights_only or not fresh else state
  if isinstance(state, list):
    names = [
      name
      for prefix, leaf in tree.unique(layer).values()
      # Trax's Dropout keeps its rate in the state.
      for name in ([prefix] if leaf.name == 'Dropout' else fresh)
      if f'{name}.'.startswith(f'{prefix}.') and not leaf.sublayers
    ]
    state = _by_position(state, names, path, 'state (try weights_only=True)')
  tree.assign(layer, 'state', placed(checked(state, fresh, path), fresh))
  tree.assign(layer, 'weights', weights)
  tree.set_trained_length(layer, saved.trained_length)


def _from_trax(layer: 'Layer', weights: dict[str, Any]) -> dict[str, Any]:
  with passes.scratch():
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
    raise ValueError(f'These are missing from {path}: {tree.some(missing)}.')
  if extra := [name for name in arrays if name not in wanted]:
    raise ValueError(
      f'This model has no place for {tree.some(extra)}, in {path}.'
    )


def at_places(wanted: Tree, places: Tree) -> Tree:
  """Shapes that also say where their arrays belong, unless `places` is None."""
  if places is None:
    return shapes.abstract(wanted)
  return jax.tree.map(
    lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
    shapes.abstract(wanted),
    places,
  )


def checked(
  arrays: Mapping[str, Any], wanted: Mapping[str, Any], path: Path
) -> dict[str, Any]:
  """The arrays that are wanted, which must have those shapes."""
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
    found[name] = array
  return found


def placed(found: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
  """Replaces each array with one of the dtype and sharding that are wanted."""
  # The largest go first, while there is most room for a copy on the way.
  for name in sorted(found, key=lambda name: -found[name].size):
    array, dtype, place = found[name], wanted[name].dtype, wanted[name].sharding
    if isinstance(array, checkpoints.Stored):
      found[name] = sharding.put(array.read(dtype), place).block_until_ready()
    else:
      found[name] = sharding.put(array.astype(dtype, copy=False), place)
  return found
