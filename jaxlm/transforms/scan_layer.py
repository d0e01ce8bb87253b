"""Like blocks as one `jax.lax.scan`, which compiles once at any depth."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import shapes
from jaxlm.core import lifting, passes, tree
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.core.layer import Layer
from jaxlm.core.lifting import Arguments, Lifted
from jaxlm.layers.combinators import as_stack, bare
from jaxlm.layers.reversible import reversal
from jaxlm.layers.reversible.residuals import is_stack
from jaxlm.layers.reversible.reversal import Record, ReversibleLayer, Undone
from jaxlm.shapes import Tree

stack_arrays = jax.jit(jnp.stack)
_row = jax.jit(lambda stack, i: stack[i])


def _scan(body: Callable[..., Tree], stack: Tree, rows: Tree) -> Tree:
  """`jax.lax.scan`, whose first iteration may change the stack's precision."""
  first, rest = (
    jax.tree.map(lambda x, i=i: x[i], rows) for i in (0, slice(1, None))
  )
  after, _ = jax.eval_shape(body, stack, first)
  if shapes.abstract(after) == shapes.abstract(stack):
    return jax.lax.scan(body, stack, rows)
  stack, early = body(stack, first)
  stack, late = jax.lax.scan(body, stack, rest)
  return stack, jax.tree.map(
    lambda x, xs: jnp.append(x[None], xs, 0), early, late
  )


class Scanned(Layer):
  """Runs groups of blocks in a loop, one group in each iteration.

  It is a leaf, whose arrays are those of a group with one more axis in front.
  The blocks keep their own paths, and so their keys.

  Args:
    groups: Lists of blocks, each like the other lists.
    paths: The path of each of those blocks.
  """

  def __init__(
    self, groups: Sequence[Sequence[Layer]], paths: Sequence[Sequence[str]]
  ) -> None:
    width = max(block.n_in for block in groups[0])
    super().__init__(width, width)
    self.groups, self._paths = groups, paths
    axes = [axes for block in groups[0] for axes in tree.weight_axes(block)]
    self.weight_axes = {str(i): (None, *own) for i, own in enumerate(axes)}
    self._views: dict[tuple[passes.Variables, tree.Kind], tree.View] = {}
    for kind in tree.KINDS:
      first = (x for b in groups[0] for x in tree.signatures(b, kind).values())
      stacked = [
        jax.ShapeDtypeStruct((len(groups), *x.shape), x.dtype) for x in first
      ]
      setattr(self, kind, tuple(stacked))

  def _gathered_weights(self) -> Tree:
    return tree.gather(self, 'weights')  # Each block gathers its own, in turn.

  def collect(self) -> None:
    """Stacks the blocks' weights and state, and holds the stacks."""
    for kind in tree.KINDS:
      columns = zip(*self.arrays(kind), strict=True)
      setattr(self, kind, tuple(map(stack_arrays, columns)))

  def arrays(self, kind: tree.Kind) -> list[list[Any]]:
    """What the blocks hold, for each group."""
    return [
      [x for block in group for x in tree.named(block, kind).values()]
      for group in self.groups
    ]

  def take_over(self) -> None:
    """From now on, the blocks' arrays are views of this layer's stacks.

    It has work to do only if some were assigned since the last time.
    """
    views = self._views
    if views and all(getattr(*key) is view for key, view in views.items()):
      return
    self.collect()
    for kind in tree.KINDS:
      for i, group in enumerate(self.groups):
        rows = (
          tree.LazyArray(x.shape[1:], x.dtype, self._reader(kind, column, i))
          for column, x in enumerate(getattr(self.own_variables, kind))
        )
        for own in (own for block in group for own in tree.unique(block)):
          if jax.tree.leaves(old := tree.held(own, kind)):
            new = jax.tree.map(lambda _, rows=rows: next(rows), old)
            views[own, kind] = tree.View(new)
            setattr(own, kind, views[own, kind])

  def _reader(self, kind: str, column: int, i: int) -> Callable[[], Array]:
    return lambda: _row(getattr(self.own_variables, kind)[column], i)

  def _steps(self, index: Array) -> list[Lifted]:
    """The first group's layers, which draw the keys of the group at `index`."""
    columns = zip(self.groups[0], zip(*self._paths, strict=True), strict=True)
    return [
      step
      for block, paths in columns
      for step in lifting.unroll(
        block, passes.Scope.in_scan(paths, index), is_stack
      )
    ]

  def _by_step(
    self, steps: Sequence[Lifted], kind: tree.Kind, arrays: Tree
  ) -> list[Tree]:
    """From a group's flat arrays to the weights or the state of each step."""
    with passes.scratch():
      remaining = iter(arrays)
      for block in self.groups[0]:
        names = tree.signatures(block, kind)
        tree.assign(block, kind, {name: next(remaining) for name in names})
      return [getattr(step.layer, kind) for step in steps]

  def _arguments(
    self, steps: Sequence[Lifted], row: Arguments, outer: Any
  ) -> list[Arguments]:
    """Each step's, from a row of the stacks and the outer key and context."""
    known: Any = row.choices  # A dictionary for each step.
    return [
      Arguments(weights, state, outer.key, outer.context, choices)
      for weights, state, choices in zip(
        self._by_step(steps, 'weights', row.weights),
        self._by_step(steps, 'state', row.state),
        known or [None] * len(steps),
        strict=True,
      )
    ]

  def forward(self, inputs: Tree) -> Tree:
    call = passes.running()

    def body(stack: reversal.Stack, own: Tree) -> Tree:
      index, row = own
      steps = self._steps(index)
      stack, records = reversal.run_steps(
        steps,
        stack,
        self._arguments(steps, row, call),
        sequential=isinstance(self, ReversibleLayer),
      )
      state = tuple(jax.tree.leaves([x.new_state for x in records]))
      # The backward pass also needs to know which step added which loss.
      losses = [
        {name: [None] * len(means) for name, means in x.aux.losses.items()}
        for x in records
      ]
      aux = reversal.merged_aux(records)
      aux.choices = {(call.path, 0): ([x.aux.choices for x in records], losses)}
      return stack, (state, aux)

    known, _ = call.run.known_choices.get((call.path, 0), (None, None))
    rows = Arguments(self.weights, self.state, None, None, known)  # type: ignore[arg-type]
    stack, (self.state, aux) = _scan(
      body, as_stack(inputs, self.n_in), (jnp.arange(len(self.groups)), rows)
    )
    self.aux_channel.merge(self._unstack_captured(aux))
    return bare(stack)

  def _unstack_captured(self, aux: AuxOutputs) -> AuxOutputs:
    """Files each block's captured outputs under its own path."""
    captured = type(aux.captured)()
    for i, paths in enumerate(self._paths):
      for first, own in zip(self._paths[0], paths, strict=True):
        for path, values in aux.captured.items():
          if f'{path}.'.startswith(f'{first}.'):
            row = jax.tree.map(lambda x, i=i: x[i], values)
            captured[own + path.removeprefix(first)] = row
    return dataclasses.replace(aux, captured=captured)


class ReversibleScanned(Scanned, ReversibleLayer):
  """For a ReversibleSerial, whose gradient then undoes the groups in a loop."""

  def undo_in_stack(self, replay: reversal.Replay, y: Tree, dy: Tree) -> Undone:
    outer = replay.args
    [(known, added)] = (outer.choices or {}).values()

    def body(flow: Tree, own: Tree) -> Tree:
      index, row, new_state, loss_grads = own
      steps = self._steps(index)
      args = self._arguments(steps, row, outer)
      new_states = self._by_step(steps, 'state', new_state)
      records = [
        Record(each.state, new, AuxOutputs(choices=each.choices or {}))
        for each, new in zip(args, new_states, strict=True)
      ]
      unused = {name: iter(grads) for name, grads in loss_grads.items()}
      by_step = [
        {name: [next(unused[name]) for _ in x] for name, x in each.items()}
        for each in added
      ]
      stack, grads, weight_grads = reversal.undo_steps(
        steps, flow[0], flow[1], args, records, by_step, sequential=True
      )
      return (stack, grads), tuple(jax.tree.leaves(weight_grads))

    rows = outer._replace(key=None, context=None, choices=known)  # type: ignore[arg-type]
    (x, dx), dw = jax.lax.scan(
      body,
      (as_stack(y), as_stack(dy)),
      (jnp.arange(len(self.groups)), rows, replay.new_state, replay.loss_grads),
      reverse=True,
    )
    return bare(x), (bare(dx), dw)
