"""The cache contract: what a sampler may do to a model's decoding state.

A layer's cache is any pytree. A plain array has the batch axis first, is moved
and sharded by rows, and cannot be rewound or resized. A `LayerCache` says more.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxlm import sharding
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes


def static(default: Any = dataclasses.MISSING) -> Any:
  """Marks a field of a LayerCache as a setting, and not an array."""
  return dataclasses.field(default=default, metadata={'static': True})


@dataclass_transform(frozen_default=True)
class LayerCache:
  """A decode cache that declares its axes, and how to rewind and resize it.

  A subclass lists its arrays as annotations, and becomes a frozen dataclass and
  a pytree. A layer stores one in `self.cache`, alone or within any pytree.

  Attributes:
    axes: The logical axes of each field, such as ('batch', 'heads', None). Rows
      move along 'batch', and a mesh splits each axis by its rule. A field that
      is not listed has the batch axis first.
  """

  axes: ClassVar[Mapping[str, Axes]] = {}

  def __init_subclass__(cls) -> None:
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

  def replace(self, **fields: Any) -> Self:
    """A copy with other values in some fields."""
    return dataclasses.replace(self, **fields)  # type: ignore[type-var]

  def rewind(self, n: Array) -> Self | None:
    """The cache without each row's last `n` tokens, int[batch, 1].

    None says that it cannot, as a recurrent state cannot. Speculative decoding
    then feeds the accepted tokens to the older cache, which takes a second
    pass.
    """
    return None

  def resize(self, capacity: int) -> Self:
    """The cache as the layer would have it under a larger `context.capacity`.

    Without this, a longer request waits until the running ones have ended.
    """
    return self

  def reorder(self, prompt: Self, gather: Callable[[Array], Array]) -> Any:
    """A quicker way for beam search to apply `gather` to every array, or None.

    The arrays are [beams, batch, ...]. All the beams of a row began as the
    cache `prompt`, so what they still share with it need not move.
    """
    return None


class PositionCounter(LayerCache):
  """How many real tokens of a sequence have been decoded.

  The first layer to ask for a sequence's positions holds its count. The others
  hold only its name.

  Attributes:
    count: int[batch, 1], or None in all layers but that one.
    sequence: The path of the layer that has the count.
    limit: The least `max_len` among the layers that read the count.
    follows_tokens: Whether it gains one for each token that the model is fed.
  """

  count: Array | None
  sequence: str = static()
  limit: int | None = static(None)
  follows_tokens: bool = static(True)

  def rewind(self, n: Array) -> Self | None:
    if self.count is None or not self.follows_tokens:
      return self if self.count is None else None
    return self.replace(count=self.count - n)


class NoRewind(LayerCache):
  """Stands beside a cache whose positions are not the model's tokens."""


class WithCache(NamedTuple):
  """The state of a layer that has begun to decode."""

  state: Tree
  cache: dict[str, Tree]  # An entry for each use of the layer.


def _is_declared(node: Any) -> bool:
  return isinstance(node, LayerCache)


def has_declared(cache: Tree) -> bool:
  """Whether a pytree has a LayerCache in it."""
  return any(map(_is_declared, jax.tree.leaves(cache, _is_declared)))


def _leaf_axes(tree: Tree, default: Axes) -> Iterator[Axes]:
  """The logical axes of each array in a tree, in order."""
  for node in jax.tree.leaves(
    tree, lambda x: isinstance(x, WithCache | LayerCache)
  ):
    if isinstance(node, WithCache):
      yield from _leaf_axes(node.state, ())
      yield from _leaf_axes(node.cache, ('batch',))
    elif isinstance(node, LayerCache):
      for field in dataclasses.fields(node):  # type: ignore[arg-type]
        if not field.metadata.get('static'):
          axes = node.axes.get(field.name, ('batch',))
          yield from _leaf_axes(getattr(node, field.name), axes)
    else:
      yield default


def map_with_axes(
  f: Callable[..., Any], tree: Tree, *others: Tree, default: Axes = ()
) -> Tree:
  """Maps `f(logical axes, array, *others)` over a model's state.

  An array that is in no cache has the axes `default`.
  """
  axes = _leaf_axes(tree, default)
  return jax.tree.map(lambda *xs: f(next(axes), *xs), tree, *others)


def _batch_index(axes: Axes, rows: Any) -> tuple[Any, ...]:
  return *[slice(None)] * axes.index('batch'), rows


def require_rows(state: Tree, n_rows: int) -> None:
  """Raises unless the batch axis of each cached array has `n_rows` entries."""

  def check(axes: Axes, x: Array) -> None:
    if 'batch' in axes and x.shape[axes.index('batch') :][:1] != (n_rows,):
      raise ValueError(
        f"A layer's cache has an array of shape {x.shape}, which does not "
        f'begin with the {n_rows} rows. Put the batch axis first, declare it '
        'in a tl.LayerCache, or pass batch_size=1.'
      )

  map_with_axes(check, state)


def take_rows(state: Tree, rows: Array) -> Tree:
  """A model's state with only those rows, int[n], in each cache."""
  return map_with_axes(
    lambda axes, x: x[_batch_index(axes, rows)] if 'batch' in axes else x, state
  )


def copy_row(state: Tree, row: Array, source: Tree, source_row: Array) -> Tree:
  """A model's state in which one row of each cache comes from `source`."""

  def copy(axes: Axes, old: Array, new: Array) -> Array:
    if 'batch' not in axes:
      return old
    values = new[_batch_index(axes, source_row)]
    return old.at[_batch_index(axes, row)].set(values)

  return map_with_axes(copy, state, source)


def reorder_beams(prompt: Tree, state: Tree, parents: Array) -> Tree:
  """Gives each beam the state of its parent.

  Args:
    prompt: The state that the search began with.
    state: Like it, with a leading axis for the beams.
    parents: int[batch, beams].
  """
  rows = jnp.arange(len(parents))

  def gather(x: Array, axis: int = 1) -> Array:
    return jnp.moveaxis(jnp.moveaxis(x, axis, 1)[parents.T, rows], 1, axis)

  def by_axes(axes: Axes, x: Array) -> Array:
    axis = 1 + axes.index('batch') if 'batch' in axes else x.ndim
    if x.shape[axis : axis + 1] == rows.shape:
      return gather(x, axis)
    return x[parents[0]]  # It is the same for all rows, or there is only one.

  def prefer_own(old: Any, new: Any, gathered: Any) -> Any:
    own = new.reorder(old, gather) if _is_declared(new) else None
    return gathered if own is None else own

  # The compiler drops the gathers that a cache's own `reorder` replaces.
  gathered = map_with_axes(by_axes, state)
  return jax.tree.map(prefer_own, prompt, state, gathered, is_leaf=_is_declared)


def rewind(before: Tree, after: Tree, n: Array) -> Tree | None:
  """The state `after` without each row's last `n` tokens, int[batch, 1].

  It is None if a part that has changed since `before` cannot be rewound.
  """

  def back(old: Any, new: Any) -> Any:
    if isinstance(new, NoRewind):
      return None
    arrays = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    if all(a is b for a, b in arrays):
      return new
    return new.rewind(n) if _is_declared(new) else None

  news, layout = jax.tree.flatten(after, _is_declared)
  parts = list(map(back, jax.tree.leaves(before, _is_declared), news))
  return (
    None if any(x is None for x in parts) else jax.tree.unflatten(layout, parts)
  )


def resize(state: Tree, capacity: int) -> Tree:
  """A model's state with each cache that can grow sized for `capacity`."""
  return jax.tree.map(
    lambda x: x.resize(capacity) if _is_declared(x) else x,
    state,
    is_leaf=_is_declared,
  )


def shard(cache: Tree) -> Tree:
  """Constrains a traced cache to its mesh, on the axes that it declares."""
  if (mesh := sharding.traced_mesh(cache)) is None:
    return cache

  def constrain(axes: Axes, x: Array) -> Array:
    declared = sharding.weight_sharding(mesh, jnp.shape(x), axes).spec
    rest = [PartitionSpec.UNCONSTRAINED] * (jnp.ndim(x) - len(declared))
    place = NamedSharding(mesh, PartitionSpec(*declared, *rest))
    return jax.lax.with_sharding_constraint(x, place)

  return map_with_axes(constrain, cache, default=('batch',))


def counters(state: Tree) -> list[PositionCounter]:
  """The counter of each sequence that a model has begun to decode."""
  leaves = jax.tree.leaves(state, lambda x: isinstance(x, PositionCounter))
  return [
    x for x in leaves if isinstance(x, PositionCounter) and x.count is not None
  ]


def positions_left(state: Tree) -> tuple[int, int] | None:
  """How many more tokens a model can be fed, and the limit that says so."""
  limited = [x for x in counters(state) if x.limit]
  left = (
    (c.limit - int(c.count.max()), c.limit) for c in jax.device_get(limited)
  )
  return min(left, default=None)
