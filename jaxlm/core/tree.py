"""A tree of layers seen as nested tuples, as Trax has it, or as flat names."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import jax

from jaxlm import shapes, sharding
from jaxlm.core import passes
from jaxlm.core.context import PositionCounter
from jaxlm.kernels.int8 import Int8
from jaxlm.shapes import Tree

if TYPE_CHECKING:
  from jaxlm.core.layer import Layer

T = TypeVar('T')
Kind = Literal['weights', 'state']
KINDS: tuple[Kind, Kind] = ('weights', 'state')


class Shared(NamedTuple):
  """Stands in for a shared layer's values at each use after the first."""


class WithCache(NamedTuple):
  """The state of a layer that has begun to decode."""

  state: Tree
  cache: dict[str, Tree]


@dataclasses.dataclass(frozen=True)
class Deferred:
  """An array that is made whenever it is asked for."""

  shape: tuple[int, ...]
  dtype: Any
  read: Callable[[], jax.Array]

  def __deepcopy__(self, memo: Any) -> jax.Array:
    return self.read()


@dataclasses.dataclass(frozen=True)
class Lent:
  """In a slot, for a tree of Deferred arrays that another layer keeps."""

  values: Tree


def held(slot: passes.Variables, kind: Kind) -> Tree:
  values = getattr(slot, kind)
  return values.values if isinstance(values, Lent) else values


def _read(value: Any) -> Any:
  return value.read() if isinstance(value, Deferred) else value


def walk(
  layer: 'Layer', scope: passes.Scope | None = None
) -> Iterator[tuple[str, 'Layer']]:
  """Yields the path of every use of every layer, depth first."""
  path, scope = (scope or passes.Scope()).enter(
    layer.path_name, layer.transparent
  )
  yield path, layer
  for sublayer in layer.sublayers:
    yield from walk(sublayer, scope)


def unique(layer: 'Layer') -> dict[passes.Variables, tuple[str, 'Layer']]:
  """Every layer once, under the path of its first use."""
  found: dict[passes.Variables, tuple[str, Layer]] = {}
  for path, each in walk(layer):
    found.setdefault(each.own_variables, (path, each))
  return found


def unwrap(layer: 'Layer') -> 'Layer':
  """Looks through wrappers, whose values are simply their sublayer's."""
  return unwrap(layer.sublayers[0]) if layer.is_wrapper else layer


def gather(layer: 'Layer', kind: Kind, seen: set[passes.Variables]) -> Tree:
  """A leaf's own values, or a tuple with an entry for each sublayer."""
  layer = unwrap(layer)
  if layer.own_variables in seen:
    return Shared()
  seen.add(layer.own_variables)
  slot = passes.resolve(layer.own_variables)
  slot.exposed = True
  if layer.sublayers:
    values = tuple(gather(sub, kind, seen) for sub in layer.sublayers)
  else:
    values = getattr(slot, kind)
    if isinstance(values, Lent):
      values = jax.tree.map(_read, values.values)
  if kind == 'state' and slot.cache:
    return WithCache(values, slot.cache)
  return values


def scatter(
  layer: 'Layer', kind: Kind, values: Tree, seen: dict[passes.Variables, Tree]
) -> None:
  """The inverse of `gather`."""
  layer = unwrap(layer)
  if isinstance(values, Shared):
    return
  if layer.own_variables in seen:
    first = set(map(id, jax.tree.leaves(seen[layer.own_variables])))
    if not first.issuperset(map(id, jax.tree.leaves(values))):
      raise ValueError(f'{layer.name} is shared, but got two sets of {kind}.')
    return
  seen[layer.own_variables] = values
  slot = passes.resolve(layer.own_variables)
  slot.exposed = True
  if kind == 'state':
    values, slot.cache = values if type(values) is WithCache else (values, {})
  else:
    slot.trained_length = None
  if not layer.sublayers:
    setattr(slot, kind, () if values is None else values)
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


def entries(
  layer: 'Layer', kind: Kind, exposes: bool = False
) -> Iterator[tuple[str, Any, sharding.Axes]]:
  for own, (path, leaf) in unique(layer).items():
    slot = passes.resolve(own)
    slot.exposed |= exposes
    declared = iter(leaf.weight_axes.items() if kind == 'weights' else ())
    for keys, value in jax.tree.leaves_with_path(held(slot, kind), _is_int8):
      default = jax.tree_util.keystr(keys, simple=True, separator='.')
      name, axes = next(declared, (default, ()))
      whole = f'{path}.{name}' if name else path
      if _is_int8(value):
        inputs = leaf.int8_inputs[name]
        outputs = tuple(x for i, x in enumerate(axes) if i not in inputs)
        yield whole, value.values, (*outputs, axes[inputs[0]])
        yield f'{whole}_scales', value.scales, outputs
        yield f'{whole}_mean', value.mean, ()
        yield f'{whole}_spreads', value.spreads, ()
      else:
        yield whole, value, axes


def _is_int8(value: Any) -> bool:
  return isinstance(value, Int8)


def is_quantized(layer: 'Layer') -> bool:
  values = (held(passes.resolve(own), 'weights') for own in unique(layer))
  return any(map(_is_int8, jax.tree.leaves(list(values), _is_int8)))


def named(
  layer: 'Layer', kind: Kind = 'weights', but: Container[str] = ()
) -> dict[str, Any]:
  """Each array by its name, such as 'block_0.FeedForward.up.kernel'.

  The order is Trax's, and the names are the same in every mode. The decode
  cache is not included.
  """
  found = entries(layer, kind, exposes=True)
  return {name: _read(value) for name, value, _ in found if name not in but}


def signatures(layer: 'Layer', kind: Kind = 'weights') -> dict[str, Any]:
  """The shapes of `named`, which take no memory."""
  return {name: shapes.abstract(x) for name, x, _ in entries(layer, kind)}


def weight_axes(layer: 'Layer') -> list[sharding.Axes]:
  return [axes for _, _, axes in entries(layer, 'weights')]


def assign(layer: 'Layer', kind: Kind, values: Mapping[str, Any]) -> None:
  """The inverse of `named`. Arrays that `values` lacks stay as they are."""
  found = entries(layer, kind, exposes=True)
  arrays = iter([values[n] if n in values else _read(x) for n, x, _ in found])
  for own in unique(layer):
    slot = passes.resolve(own)
    setattr(slot, kind, jax.tree.map(lambda _: next(arrays), held(slot, kind)))


def trained_length(layer: 'Layer') -> int | None:
  """The tokens in the longest row that a tree's weights have trained on.

  It is 0 for new weights, and None if some were assigned with no such record.
  """
  slots = map(passes.resolve, unique(layer))
  lengths: list[Any] = [
    x.trained_length for x in slots if jax.tree.leaves(held(x, 'weights'))
  ]
  return None if None in lengths else max(lengths, default=0)


def set_trained_length(layer: 'Layer', length: int | None) -> None:
  for own in unique(layer):
    passes.resolve(own).trained_length = length


def some(names: list[str]) -> str:
  more = f' and {len(names) - 3} more' if len(names) > 3 else ''
  return ', '.join(names[:3]) + more


def n_weights(layer: 'Layer') -> int:
  return sum(math.prod(x.shape) for x in signatures(layer).values())


def modes(layer: 'Layer') -> set[str]:
  """The modes that the layers in a tree were built in."""
  return {each.mode for _, each in walk(layer) if each.mode is not None}


def is_built_in(layer: 'Layer') -> bool:
  """Whether a tree has only jaxlm's classes, about which more is known."""
  return all(type(x).__module__.startswith('jaxlm.') for _, x in walk(layer))


def find(layer: 'Layer', kind: type[T]) -> list[T]:
  """Every use in a tree of a class of layer."""
  return [each for _, each in walk(layer) if isinstance(each, kind)]


def max_len(layer: 'Layer') -> int | None:
  """The longest sequence that every layer in a tree can take."""
  limits = (each.max_len for _, each in walk(layer))
  return min(filter(None, limits), default=None)


def room(state: Tree) -> tuple[int, int] | None:
  """How many more tokens a decoder can be fed, and the limit that says so."""
  leaves = jax.tree.leaves(
    state, is_leaf=lambda x: isinstance(x, PositionCounter)
  )
  clocks = [c for c in leaves if isinstance(c, PositionCounter) and c.limit]
  return min(
    ((c.limit - int(c.count.max()), c.limit) for c in jax.device_get(clocks)),
    default=None,
  )
