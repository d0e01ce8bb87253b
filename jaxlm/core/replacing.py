"""Model surgery. Scan, remat and `tl.replace` all go through `rewrite`."""

import copy
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

import jax

from jaxlm.core import passes, tree
from jaxlm.core.layer import Layer
from jaxlm.kernels import int8


def rewrite(
  layer: Layer,
  visit: Callable[[str, Layer], Layer | None],
  arrange: Callable[[Layer, list[Layer]], Sequence[Layer]] | None = None,
  scope: passes.Scope | None = None,
) -> Layer:
  """A tree that shares every layer of `layer` in which nothing has changed.

  Args:
    layer: Is left as it is.
    visit: From a path and its layer to what takes that layer's place, or to
      None to go on among its sublayers. Outer layers come first.
    arrange: From a layer and its new sublayers to those that it gets, which may
      be fewer.
    scope: That of `layer`, if it is within another.
  """
  scope = scope or passes.Scope()
  path, _ = scope.copy().enter(layer.path_name, layer.transparent)
  if (new := visit(path, layer)) is not None:
    list(tree.walk(layer, scope))  # Later layers get the names after these.
    return new
  _, inner = scope.enter(layer.path_name, layer.transparent)
  parts = [rewrite(each, visit, arrange, inner) for each in layer.sublayers]
  parts = list(arrange(layer, parts)) if arrange else parts
  is_same = parts == list(layer.sublayers)
  return layer if is_same else layer.with_sublayers(parts)


def replace(
  model: Layer, pattern: str | Sequence[str], fn: Callable[[Layer], Layer]
) -> Layer:
  """Returns `model` with `fn(layer)` in place of each layer that matches.

  The result shares all other layers with `model`, which is unchanged, and their
  weights keep their names. A new layer takes the old one's name, and those of
  its weights that fit; any others are drawn. If the result of `fn` holds the
  old layer, as `tl.Serial(old, patch)` does, that keeps its name and weights,
  and the added layers are named under it.

  Args:
    model: Any layer, initialised or not.
    pattern: A glob such as 'block_*.FeedForward', or a list of them, over the
      paths of layers and the names of `tl.named`. Of nested layers that match,
      the outermost is replaced. A layer that adds nothing to names, such as an
      unnamed Serial, matches only its exact path.
    fn: Makes a layer with as many inputs and outputs as the one it is given. It
      is called once for a layer that is shared.
  """
  globs = tree.globs(pattern)
  uses = dict(tree.walk(model))
  made: dict[Layer, Layer] = {}
  matched: set[str] = set()

  def find(path: str, layer: Layer) -> Layer | None:
    if not _matches(path, layer, globs):
      return None
    matched.add(path)
    if layer not in made:
      made[layer] = _fitted(fn(layer), layer, path, uses.keys())
    return layer

  def visit(path: str, layer: Layer) -> Layer | None:
    # A shared layer stays shared, but a patch is only for the use that it
    # names.
    new = made.get(layer)
    return new if new and (path in matched or not _holds(new, layer)) else None

  rewrite(model, find)
  for glob in globs:
    if not any(_matches(path, layer, [glob]) for path, layer in uses.items()):
      some = tree.some([path for path, x in uses.items() if not x.transparent])
      raise ValueError(f'No layer matches {glob!r}. Paths are like {some}.')
  result = rewrite(model, visit)
  _require_same_paths(model, result)
  if model.input_signature is not None:
    _initialise(result, model)
  return result


def _matches(path: str, layer: Layer, globs: Sequence[str]) -> bool:
  if layer.transparent:
    return path in globs
  own = () if layer.sublayers else tree.own_names(layer, path)
  return any(fnmatchcase(name, x) for name in (path, *own) for x in globs)


def _holds(outer: Layer, inner: Layer) -> bool:
  return inner.own_variables in tree.unique(outer)


def _fitted(new: Layer, old: Layer, path: str, taken: Collection[str]) -> Layer:
  """`new`, named so that the other layers of the model keep their paths."""
  if not isinstance(new, Layer):
    raise TypeError(f'For {path}, fn must return a layer, and not {new!r}.')
  if (new.n_in, new.n_out) != (old.n_in, old.n_out):
    raise ValueError(
      f'{path} has {old.n_in} inputs and {old.n_out} outputs, but its '
      f'replacement {new.name} has {new.n_in} and {new.n_out}.'
    )
  if not _holds(new, old):
    # A copy, since `fn` may give one layer for several places.
    is_named = old.transparent or new.path_name == old.path_name
    return new if is_named else _renamed(new, old.path_name)
  own_name = path.rpartition('.')[2]

  def make_way(_: str, layer: Layer) -> Layer | None:
    if layer is old:
      return layer
    if layer.transparent:
      return None
    if _holds(layer, old):  # Its name would get into those of the weights.
      layer = _renamed(layer, None)
      return rewrite(layer, make_way)
    joint = '_' if f'{path}.{layer.path_name}' in taken else '.'
    return _renamed(layer, own_name + joint + layer.path_name)

  return rewrite(new, make_way)


def _renamed(layer: Layer, name: str | None) -> Layer:
  """The same layer, with the same weights, under another name or none."""
  twin = copy.copy(layer)
  twin.own_variables = layer.own_variables
  if name is None:
    twin.transparent = True
  return twin if name is None else twin.named(name)


def _require_same_paths(model: Layer, result: Layer) -> None:
  before = tree.unique(model)
  for variables, (path, layer) in tree.unique(result).items():
    old, _ = before.get(variables, (path, layer))
    if old != path and layer.has_own_init and not layer.sublayers:
      raise ValueError(
        f'The replacement would rename the weights of {old} to {path}. Give '
        'the new layers names of their own, with .named().'
      )


def _initialise(result: Layer, model: Layer) -> None:
  """New layers take the weights that were at their paths, or else draw some."""
  new = {
    path: layer
    for path, layer in tree.unique(result).values()
    if layer.has_own_init and not tree.has_weights(layer)
  }
  result.init(model.input_signature, use_cache=True)
  old, wanted = tree.stored(model), tree.signatures(result)
  fitting = {
    name: int8.dequantize(old[name]).astype(wanted[name].dtype)
    for path, layer in new.items()
    for name in tree.own_names(layer, path)
    if name in old and old[name].shape == wanted[name].shape
  }
  tree.assign(result, 'weights', jax.device_put(fitting))
