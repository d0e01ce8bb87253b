"""Weights by name: giving a layer those of a checkpoint, a layer or a dict.

`bind` is the one way in which weights move between models. `load` first gives
a new layer its shapes.
"""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxlm import checkpoints, hosts, shapes, sharding
from jaxlm.core import passes, placement, tree
from jaxlm.core.initialization import InitPass
from jaxlm.core.node import Node
from jaxlm.kernels.int8 import is_int8
from jaxlm.shapes import Tree

Path = str | os.PathLike[str]
Source = checkpoints.Saved | Node | Mapping[str, Any]
Settings = dict[str, list[Any]]


def save(
  layer: Node, path: Path, weights_only: bool, input_signature: Tree
) -> None:
  """Writes a layer's named weights and state as one file."""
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
  layer: Node,
  source: Source,
  origin: Path = 'the other mode',
  weights_only: bool = False,
  input_signature: Tree = None,
  mesh: Mesh | None = None,
  dtype: Any = None,
  same_function: bool = False,
  as_held: bool = False,
) -> None:
  """Initialises a layer without drawing weights, and then `bind`s it.

  Args:
    layer: In any mode. If anything fails, it is left as it was.
    source: As for `bind`, and so are the other arguments but these two.
    origin: Names the source in errors.
    weights_only: Whether the state starts fresh.
    input_signature: By default, the source's.
    mesh: Where the weights go.
    dtype: In place of their layers' own, for the operands of products and for
      any matrix that has it already.
    same_function: Whether `source` is a layer that the same function built,
      which spares most models a trace of the whole.
    as_held: Whether a matrix that `source` has in bfloat16 stays so.
  """
  if same_function and isinstance(source, Node) and _copy_leaves(layer, source):
    return
  if isinstance(source, Node) and not (
    input_signature or tree.unwrap(source).input_signature
  ):
    raise ValueError(f'{source.name} has no weights yet; call its init first.')
  signature = input_signature or _saved(source).signature
  if (signature := signature or layer.input_signature) is None:
    raise ValueError(f'{origin} does not say its inputs; give input_signature.')
  if input_signature is None and isinstance(signature, tuple | list):
    # A Loop saves the whole batch, of which the model takes the top.
    signature = shapes.splice_signatures(signature[: layer.n_in])
  with passes.scratch() as trial:
    InitPass(layer, shapes_only=True).initialise(signature)
    bind(layer, source, origin, weights_only, mesh, dtype, as_held)
  trial.commit()


def _copy_leaves(layer: Node, source: Node) -> bool:
  """Copies weights by path, unless a layer's init might do more than draw."""
  twins = dict(tree.unique(source).values())
  layers = dict(tree.unique(layer).values())
  is_pure = all(x.pure_init or not x.has_own_init for x in layers.values())
  has_state = tree.signatures(layer, 'state') or tree.signatures(
    source, 'state'
  )
  leaves = {
    path: each
    for path, each in layers.items()
    if not each.sublayers and (each.has_own_init or tree.has_weights(each))
  }
  if has_state or not is_pure or leaves.keys() - twins.keys():
    return False
  for path, each in leaves.items():
    tree.scatter(each, 'weights', tree.gather(twins[path], 'weights'))
  return True


def unbind(layer: Node, source: Node) -> None:
  """Leaves only shapes in `layer`, so that `source` can free old weights."""
  for own in tree.unique(layer).keys() - tree.unique(source).keys():
    own.weights = shapes.abstract(tree.held(own, 'weights'))


def product_operands(model: Node) -> dict[str, tuple[int, ...]]:
  """The weights that layers declare they multiply by, and their input axes."""
  return {
    f'{path}.{name}': inputs
    for path, layer in tree.unique(model).values()
    for name, inputs in layer.int8_inputs.items()
  }


def values_of(layer: Node, but: Collection[str] = ()) -> checkpoints.Saved:
  """A layer's named arrays, with all else that a checkpoint says of them."""
  weights, state = tree.stored(layer, but), tree.named(layer, 'state')
  signature = layer.input_signature or tree.unwrap(layer).input_signature
  declared, length = settings_of(layer), tree.trained_length(layer)
  return checkpoints.Saved(weights, state, signature, None, declared, length)


def _saved(source: Source) -> checkpoints.Saved:
  if isinstance(source, Node):
    return values_of(source)
  if isinstance(source, checkpoints.Saved):
    return source
  # On a CPU, the model would share the memory of a caller's NumPy array.
  arrays = {
    k: x if isinstance(x, jax.Array) else np.array(x) for k, x in source.items()
  }
  return checkpoints.Saved(arrays, {}, None)


def bind(
  layer: Node,
  source: Source,
  origin: Path = 'the other mode',
  weights_only: bool = False,
  mesh: Mesh | None = None,
  dtype: Any = None,
  as_held: bool = False,
) -> None:
  """Gives an initialised layer other weights, of the same names and shapes.

  Args:
    layer: In any mode.
    source: A checkpoint; a dictionary such as `tl.named` gives; or a layer in
      any mode, which also gives any state of the same name and shape.
    origin: Names the source in errors.
    weights_only: Whether the layer keeps its own state.
    mesh: Where the weights go. By default they stay where they are.
    dtype: In place of their layers' own, for the operands of products and for
      any matrix that has it already.
    as_held: Whether a matrix that `source` has in bfloat16 stays so.
  """
  saved, wanted = _saved(source), tree.signatures(layer, split_int8=False)
  weights, state = saved.weights, saved.state
  if isinstance(weights, list):
    weights = _by_position(weights, list(wanted), origin, 'weights')
    weights = _from_trax(layer, weights)
  # `tl.named` gives a weight in 8 bits as four arrays.
  is_split = tree.is_quantized(layer) and len(weights) > len(wanted)
  wanted = tree.signatures(layer) if is_split else wanted
  require_names(weights, wanted, origin)
  if (dtype is not None or as_held) and not is_split:
    operands = () if as_held else product_operands(layer)
    dtype = dtype or jnp.bfloat16
    wanted |= {
      name: w.update(dtype=dtype)
      for name, w in wanted.items()
      if w.ndim > 1 and (name in operands or weights[name].dtype == dtype)
    }
  weights = checked(weights, wanted, origin)
  require_same_settings(layer, saved.settings, origin)
  wanted = at_places(wanted, mesh and placement.shardings(layer, mesh))
  if saved.fetch is not None:
    weights, state = saved.fetch(wanted)
  weights = placed(weights, wanted)

  fresh = tree.signatures(layer, 'state')
  state = {} if weights_only or not fresh else state
  if isinstance(state, list):
    names = _trax_state_names(layer, fresh)
    state = _by_position(state, names, origin, 'state (try weights_only=True)')
  if isinstance(source, Node):  # Another mode's state may be another thing.
    fit = (
      n for n in fresh if n in state and fresh[n].shape == np.shape(state[n])
    )
    state = {name: state[name] for name in fit}
  tree.assign(layer, 'state', placed(checked(state, fresh, origin), fresh))
  tree.assign(layer, 'weights', weights, is_split)
  tree.set_trained_length(layer, saved.trained_length)


def _trax_state_names(layer: Node, names: Collection[str]) -> list[str]:
  """A name for each array of state in a Trax checkpoint of the layer."""
  return [
    name
    for path, each in tree.unique(layer).values()
    for name in ([path] if each.has_trax_state else names)
    if f'{name}.'.startswith(f'{path}.') and not each.sublayers
  ]


def _from_trax(layer: Node, weights: dict[str, Any]) -> dict[str, Any]:
  with passes.scratch():
    tree.assign(layer, 'weights', weights)
    for _, each in tree.unique(layer).values():
      if not each.sublayers:
        own = each.from_trax(tree.gather(each, 'weights'))
        tree.scatter(each, 'weights', own)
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
  """Raises unless the arrays from `path` have just the names wanted."""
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
    if is_int8(array):
      continue
    if isinstance(array, checkpoints.Stored):
      found[name] = sharding.put(array.read(dtype), place).block_until_ready()
    else:
      found[name] = sharding.put(array.astype(dtype, copy=False), place)
  return found


def settings_of(model: Node) -> Settings:
  """The `weight_settings` of a tree, as {'block_0.Attention.n_heads': [8]}.

  Shapes do not show them: weights trained with two heads also fit a model with
  eight, and compute something else there.

  A key names the place of the layer that declares the setting, and not its
  class, so a subclass may stand in for it. The list has a value for each such
  layer there. Layers after the last weights do not count.
  """
  uses = list(tree.walk(model))
  while uses and not uses[-1][1].has_own_init:
    uses.pop()
  found: Settings = {}
  for path, layer in uses:
    place = ''.join(path.rpartition('.')[:2])
    for name, value in layer.weight_settings.items():
      found.setdefault(place + name, []).append(value)
  return json.loads(json.dumps(found, default=float))


def require_same_settings(
  model: Node, saved: Settings | None, origin: Any
) -> None:
  """Raises if the weights from `origin` were trained under other settings."""
  if saved is None:
    return
  own, changes = settings_of(model), dict[str, str]()
  for key in {**saved, **own}:
    if saved.get(key) != own.get(key):
      change = (
        f'{key} was {_shown(saved.get(key))} and is {_shown(own.get(key))}'
      )
      changes.setdefault(key.rpartition('.')[2], change)  # One for all blocks.
  if changes:
    raise ValueError(
      f'The weights of {origin} would mean something else in this model: '
      f'{"; ".join(changes.values())}. Build it as they were trained.'
    )


def _shown(values: list[Any] | None) -> str:
  return 'absent' if values is None else ', '.join(map(repr, values))
