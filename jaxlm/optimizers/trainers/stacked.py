"""An optimizer on stacks of blocks' weights, which still sees one block."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.optimizers.optimizer import Optimizer, Params
from jaxlm.optimizers.trainers.base_trainer import flatten, unflatten, weight_of
from jaxlm.optimizers.trainers.gradients import Named
from jaxlm.shapes import Tree
from jaxlm.transforms.scan_layer import stack_arrays

# The names of the weights in each stack, under the first of them.
Rows = Mapping[str, Sequence[str]]

_unstack = jax.jit(jnp.unstack)


class Unstacked:
  """Takes the stacks apart. That suits any optimizer, but compiles each block.

  `spread` and `collect` convert slots to and from those of the plain weights.
  """

  def __init__(self, optimizer: Optimizer, rows: Rows) -> None:
    self._optimizer, self._rows = optimizer, rows

  def _apart(self, stacked: Named) -> Named:
    plain = {name: x for name, x in stacked.items() if name not in self._rows}
    for name, names in self._rows.items():
      plain.update(zip(names, jnp.unstack(stacked[name]), strict=True))
    return plain

  def new_slots(self, weights: Named) -> Tree:
    return self._optimizer.new_slots(self._apart(weights))

  def tree_update(
    self, step: Array, grads: Named, weights: Named, *rest: Any
  ) -> tuple[Named, Tree, Named]:
    new, slots, stats = self._optimizer.tree_update(
      step, self._apart(grads), self._apart(weights), *rest
    )
    for name, names in self._rows.items():
      new[name] = jnp.stack([new.pop(each) for each in names])
    return new, slots, stats

  def spread(self, slots: Tree) -> Tree:
    return slots

  collect = spread


class Mapped(Optimizer):
  """Maps an optimizer that treats each array alone over the stacks.

  Its slots are those of the other weights, and then of each height of stack.
  """

  def __init__(
    self,
    optimizer: Optimizer,
    rows: Rows,
    weights: Mapping[str, Any],
    plain_slots: Tree,
  ) -> None:
    super().__init__(clip_grad_norm=optimizer.clip_grad_norm)
    self._optimizer, self._plain = optimizer, plain_slots
    heights = {name: len(rows.get(name, ())) for name in weights}
    self._groups = {
      n: [name for name in weights if heights[name] == n]
      for n in sorted(set(heights.values()))
    }
    self._layout = jax.eval_shape(self.new_slots, weights)

    def plain_keys(n: int, path: Any, key: str) -> list[str]:
      """A slot that is no weight's, such as a count, is alike in all rows."""
      name = weight_of(path, rows)
      return [key.replace(name, x) for x in rows[name]] if name else [key] * n

    self._keys: list[Any] = [
      plain_keys(n, path, key) if n else key
      for n, slots in zip(self._groups, self._layout, strict=True)
      for (path, _), key in zip(
        jax.tree.leaves_with_path(slots), flatten(slots), strict=True
      )
    ]

  def has_every_slot(self) -> bool:
    """False if the optimizer tells blocks apart by their names."""
    return set(jax.tree.leaves(self._keys)) == set(flatten(self._plain))

  def _map(self, f: Callable[..., Tree], *groups: Sequence[Tree]) -> list[Tree]:
    return [
      (jax.vmap(f) if n else f)(*args)
      for n, *args in zip(self._groups, *groups, strict=True)
    ]

  def _grouped(self, named: Named) -> list[Named]:
    return [{n: named[n] for n in names} for names in self._groups.values()]

  def new_slots(self, weights: Named) -> Tree:
    return self._map(self._optimizer.new_slots, self._grouped(weights))

  def move(
    self, step: Array, grads: Named, weights: Named, slots: Tree, params: Params
  ) -> tuple[Named, Tree]:
    move: Any = functools.partial(self._optimizer.move, step)
    results = self._map(
      lambda *args: move(*args, params),
      self._grouped(grads),
      self._grouped(weights),
      slots,
    )
    new = {name: x for group, _ in results for name, x in group.items()}
    return new, [slots for _, slots in results]

  def spread(self, slots: Tree) -> Tree:
    found: Named = {}
    for keys, x in zip(self._keys, jax.tree.leaves(slots), strict=True):
      is_plain = isinstance(keys, str)
      found.update(
        [(keys, x)] if is_plain else zip(keys, _unstack(x), strict=True)
      )
    return unflatten(self._plain, found)

  def collect(self, slots: Tree) -> Tree:
    flat = flatten(slots)
    arrays = [
      flat[keys]
      if isinstance(keys, str)
      else stack_arrays([flat[k] for k in keys])
      for keys in self._keys
    ]
    return jax.tree.unflatten(jax.tree.structure(self._layout), arrays)


def adapt(
  optimizer: Optimizer,
  rows: Rows,
  weights: Mapping[str, Any],
  plain_slots: Tree,
) -> Unstacked | Mapped:
  """`weights` are stacked, and `plain_slots` are not; only shapes are read."""
  if rows and optimizer.is_per_array:
    mapped = Mapped(optimizer, rows, weights, plain_slots)
    if mapped.has_every_slot():
      return mapped
  return Unstacked(optimizer, rows)
