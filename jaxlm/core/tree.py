"""A tree of layers seen as nested tuples, as Trax has it, or as flat names."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeVar

import jax

from jaxlm import shapes, sharding
from jaxlm.core import passes
from jaxlm.core.cache import WithCache
from jaxlm.core.node import Node
from jaxlm.kernels.int8 import is_int8
from jaxlm.shapes import Tree

T = TypeVar('T')
N = TypeVar('N', bound=Node)
Kind = Literal['weights', 'state']
KINDS: tuple[Kind, Kind] = ('weights', 'state')


class Shared(NamedTuple):
  """Stands in for a shared layer's values at each use after the first."""


@dataclasses.dataclass(frozen=True)
class LazyArray:
  """An array that is computed whenever it is read, as a row of a stack is."""

  shape: tuple[int, ...]
  dtype: Any
  read: Callable[[], jax.Array]

  def __deepcopy__(self, memo: Any) -> jax.Array:
    return self.read()


@dataclasses.dataclass(frozen=True)
class View:
  """A layer's weights or state as LazyArrays, which another layer holds."""

  values: Tree


def held(variables: passes.Variables, kind: Kind) -> Tree:
  """A layer's own weights or state, with any LazyArray left unread."""
  values = getattr(variables, kind)
  return values.values if isinstance(values, View) else values


def _read(value: Any) -> Any:
  if is_int8(value):
    return jax.tree.map(_read, value)
  return value.read() if isinstance(value, LazyArray) else value


def walk(
  layer: N, scope: passes.Scope | None = None
) -> Iterator[tuple[str, N]]:
  """Yields the path of every use of every layer, depth first."""
  path, scope = (scope or passes.Scope()).enter(
    layer.path_name, layer.transparent
  )
  yield path, layer
  for sublayer in layer.sublayers:
    yield from walk(sublayer, scope)


def layers(layer: N) -> list[N]:
  """Every use of every layer, depth first. It is quicker than `walk`."""
  found, stack = [], [layer]
  while stack:
    found.append(each := stack.pop())
    stack += reversed(each.sublayers)
  return found


def mark_stock(layer: N) -> N:
  """Declares that tests cover a tree as it is now; see `Layer.is_stock`."""
  layer.stock_variables = [each.own_variables for each in layers(layer)]
  return layer


def unique(layer: N) -> dict[passes.Variables, tuple[str, N]]:
  """Every layer once, under the path of its first use."""
  found: dict[passes.Variables, tuple[str, N]] = {}
  for path, each in walk(layer):
    found.setdefault(each.own_variables, (path, each))
  return found


def unwrap(layer: N) -> N:
  """Looks through wrappers, whose values are simply their sublayer's."""
  return unwrap(layer.sublayers[0]) if layer.is_wrapper else layer


def gather(
  layer: Node, kind: Kind, seen: set[passes.Variables] | None = None
) -> Tree:
  """A leaf's own values, or a tuple with an entry for each sublayer."""
  layer, seen = unwrap(layer), set() if seen is None else seen
  if layer.own_variables in seen:
    return Shared()
  seen.add(layer.own_variables)
  variables = passes.resolve(layer.own_variables)
  variables.exposed = True
  if layer.sublayers:
    values = tuple(gather(sub, kind, seen) for sub in layer.sublayers)
  else:
    values = getattr(variables, kind)
    if isinstance(values, View):
      values = jax.tree.map(_read, values.values)
  if kind == 'state' and variables.cache:
    return WithCache(values, variables.cache)
  return values


def scatter(
  layer: Node,
  kind: Kind,
  values: Tree,
  seen: dict[passes.Variables, Tree] | None = None,
) -> None:
  """The inverse of `gather`."""
  layer, seen = unwrap(layer), {} if seen is None else seen
  if isinstance(values, Shared):
    return
  if layer.own_variables in seen:
    first = set(map(id, jax.tree.leaves(seen[layer.own_variables])))
    if not first.issuperset(map(id, jax.tree.leaves(values))):
      raise ValueError(f'{layer.name} is shared, but got two sets of {kind}.')
    return
  seen[layer.own_variables] = values
  variables = passes.resolve(layer.own_variables)
  variables.exposed = True
  if kind == 'state':
    values, variables.cache = (
      values if type(values) is WithCache else (values, {})
    )
  else:
    variables.trained_length = None
  if not layer.sublayers:
    setattr(variables, kind, () if values is None else values)
    return
  if values is None or (isinstance(values, tuple | list) and not values):
    values = [()] * len(layer.sublayers)
  if not isinstance(values, tuple | list) or len(values) != len(
    layer.sublayers
  ):
    raise ValueError(
      f'The {kind} of {layer.name} must be a tuple with one entry for each of '
      f'its {len(layer.sublayers)} sublayers.'
    )
  for sublayer, entry in zip(layer.sublayers, values, strict=True):
    scatter(sublayer, kind, entry, seen)


def _own_entries(
  layer: Node, path: str, kind: Kind, split_int8: bool
) -> Iterator[tuple[str, Any, sharding.Axes]]:
  values = held(passes.resolve(layer.own_variables), kind)
  declared = iter(layer.weight_axes.items() if kind == 'weights' else ())
  for keys, value in jax.tree.leaves_with_path(values, is_int8):
    default = jax.tree_util.keystr(keys, simple=True, separator='.')
    name, axes = next(declared, (default, ()))
    whole = f'{path}.{name}' if name else path
    if is_int8(value) and split_int8:
      outputs = tuple(x for i, x in enumerate(axes) if i not in value.inputs)
      yield whole, value.values, (*outputs, *axes[value.inputs[0] :][:1])
      yield f'{whole}_scales', value.scales, outputs
      yield f'{whole}_mean', value.mean, ()
      yield f'{whole}_spreads', value.spreads, ()
    else:
      yield whole, value, axes


def own_names(layer: Node, path: str) -> list[str]:
  """The names of the weights that the layer at `path` has, or has declared."""
  found = [name for name, *_ in _own_entries(layer, path, 'weights', False)]
  return found or [f'{path}.{name}' for name in layer.weight_axes]


def entries(
  layer: Node, kind: Kind, exposes: bool = False, split_int8: bool = True
) -> Iterator[tuple[str, Any, sharding.Axes]]:
  """Yields the name, value and logical axes of each array of a tree.

  Args:
    layer: The tree.
    kind: 'weights' or 'state'.
    exposes: Whether the caller keeps the values, so they must not be donated.
    split_int8: Whether a weight in 8 bits comes as its four arrays, or whole.
  """
  for own, (path, each) in unique(layer).items():
    passes.resolve(own).exposed |= exposes
    yield from _own_entries(each, path, kind, split_int8)


def _all_weights(layer: Node) -> list[Any]:
  values = [held(passes.resolve(own), 'weights') for own in unique(layer)]
  return jax.tree.leaves(values, is_int8)


def has_weights(layer: Node) -> bool:
  """Whether any layer of a tree holds a weight yet."""
  return bool(_all_weights(layer))


def is_quantized(layer: Node) -> bool:
  """Whether any weight of a tree is held in 8 bits."""
  return any(map(is_int8, _all_weights(layer)))


def named(
  layer: Node, kind: Kind = 'weights', but: Container[str] = ()
) -> dict[str, Any]:
  """Each array by its name, such as 'block_0.FeedForward.up.kernel'.

  The order is Trax's, and the names are the same in every mode. The decode
  cache is not included.

  Args:
    layer: An initialised layer.
    kind: 'weights' or 'state'.
    but: Names to leave out.
  """
  found = entries(layer, kind, exposes=True)
  return {name: _read(value) for name, value, _ in found if name not in but}


def stored(layer: Node, but: Container[str] = ()) -> dict[str, Any]:
  """As `named`, but a weight in 8 bits is one Int8."""
  found = entries(layer, 'weights', exposes=True, split_int8=False)
  return {name: _read(value) for name, value, _ in found if name not in but}


def signatures(
  layer: Node, kind: Kind = 'weights', split_int8: bool = True
) -> dict[str, jax.ShapeDtypeStruct]:
  """The shapes of `named`, which take no memory."""
  narrow = jax.dtypes.canonicalize_dtype
  return {
    name: jax.ShapeDtypeStruct(x.shape, narrow(x.dtype))
    if is_int8(x)
    else shapes.abstract(x)
    for name, x, _ in entries(layer, kind, split_int8=split_int8)
  }


def weight_axes(layer: Node) -> list[sharding.Axes]:
  """The logical axes of each array of `named`."""
  return [axes for _, _, axes in entries(layer, 'weights')]


def globs(pattern: str | Sequence[str]) -> list[str]:
  return [pattern] if isinstance(pattern, str) else list(pattern)


def matches(name: str, pattern: str | Sequence[str]) -> bool:
  """Whether a glob matches a weight's name, or the path of a layer above it."""
  either = (x for glob in globs(pattern) for x in (glob, f'{glob}.*'))
  return any(fnmatchcase(name, x) for x in either)


def matching(layer: Node, pattern: str | Sequence[str]) -> list[str]:
  """The names of the weights that a pattern `matches`. Each glob needs one."""
  names = list(signatures(layer))
  for glob in globs(pattern):
    if not any(matches(name, glob) for name in names):
      raise ValueError(
        f'No weight matches {glob!r}. Their names are like {some(names)}.'
      )
  return [name for name in names if matches(name, pattern)]


def assign(
  layer: Node, kind: Kind, values: Mapping[str, Any], split_int8: bool = True
) -> None:
  """The inverse of `named`, with no checks. Arrays that `values` lacks stay."""
  found = entries(layer, kind, True, split_int8)
  arrays = iter([values[n] if n in values else _read(x) for n, x, _ in found])
  is_leaf = None if split_int8 else is_int8
  for own in unique(layer):
    variables = passes.resolve(own)
    old = held(variables, kind)
    new = jax.tree.map(lambda _: next(arrays), old, is_leaf=is_leaf)
    setattr(variables, kind, new)


def trained_length(layer: Node) -> int | None:
  """The tokens in the longest row that a tree's weights have trained on.

  It is 0 for new weights, and None if some were assigned with no such record.
  """
  every = map(passes.resolve, unique(layer))
  lengths: list[Any] = [
    x.trained_length for x in every if jax.tree.leaves(held(x, 'weights'))
  ]
  return None if None in lengths else max(lengths, default=0)


def set_trained_length(layer: Node, length: int | None) -> None:
  for own in unique(layer):
    passes.resolve(own).trained_length = length


def some(names: list[str]) -> str:
  """The first few names, for an error."""
  more = f' and {len(names) - 3} more' if len(names) > 3 else ''
  return ', '.join(names[:3]) + more


def n_weights(layer: Node) -> int:
  """How many numbers a tree's weights have. A shared layer counts once."""
  return sum(math.prod(x.shape) for x in signatures(layer).values())


def modes(layer: Node) -> set[str]:
  """The modes that the layers in a tree were built in."""
  return {each.mode for each in layers(layer) if each.mode is not None}


def state_advances(layer: Node) -> bool:
  """Whether any layer's `state` moves on with the tokens that it decodes.

  Such state cannot skip padding, or follow a row to another place in a batch.
  """

  def advances(each: Node) -> bool:
    variables = passes.resolve(each.own_variables)
    if each.state_advances is not None:
      return each.state_advances
    has_state = bool(jax.tree.leaves(held(variables, 'state')))
    return has_state and variables.state_changed is not False

  return any(advances(each) for each in layers(layer))


def find(layer: Node, kind: type[T]) -> list[T]:
  """Every use in a tree of a class of layer."""
  return [each for each in layers(layer) if isinstance(each, kind)]


def max_len(layer: Node) -> int | None:
  """The longest sequence that every layer in a tree can take."""
  limits = (each.max_len for each in layers(layer))
  return min(filter(None, limits), default=None)
