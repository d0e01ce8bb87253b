"""Like blocks as one loop, which compiles once however many there are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import shapes
from jaxlm.core import lifting, passes, tree
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import as_stack, bare
from jaxlm.layers.reversible import reversal
from jaxlm.layers.reversible.residuals import is_stack
from jaxlm.layers.reversible.reversal import Record, ReversibleLayer, Undone
from jaxlm.shapes import Tree

stack_arrays = jax.jit(jnp.stack)
_row = jax.jit(lambda stack, i: stack[i])


def _scan(turn: Callable[..., Tree], stack: Tree, rows: Tree) -> Tree:
  """`jax.lax.scan`, whose first turn may change the precision of the stack."""
  first, rest = (
    jax.tree.map(lambda x, i=i: x[i], rows) for i in (0, slice(1, None))
  )
  after, _ = jax.eval_shape(turn, stack, first)
  if shapes.abstract(after) == shapes.abstract(stack):
    return jax.lax.scan(turn, stack, rows)
  stack, early = turn(stack, first)
  stack, late = jax.lax.scan(turn, stack, rest)
  return stack, jax.tree.map(
    lambda x, xs: jnp.append(x[None], xs, 0), early, late
  )


class Scanned(Layer):
  """Runs `turns` in order. Each is a list of blocks, like the other lists.

  It is a leaf, whose arrays are those of a turn with one more axis in front.
  The blocks keep their own paths, and so their keys.
  """

  def __init__(
    self, turns: Sequence[Sequence[Layer]], paths: Sequence[Sequence[str]]
  ) -> None:
    width = max(block.n_in for block in turns[0])
    super().__init__(width, width)
    self.turns, self._paths = turns, paths
    axes = [axes for block in turns[0] for axes in tree.weight_axes(block)]
    self.weight_axes = {str(i): (None, *own) for i, own in enumerate(axes)}
    self._slots = [[s for b in turn for s in tree.unique(b)] for turn in turns]
    self._lent: dict[tuple[passes.Variables, tree.Kind], tree.Lent] = {}
    for kind in tree.KINDS:
      first = (x for b in turns[0] for x in tree.signatures(b, kind).values())
      stacked = [
        jax.ShapeDtypeStruct((len(turns), *x.shape), x.dtype) for x in first
      ]
      setattr(self, kind, tuple(stacked))

  def _for_use(self, weights: Tree) -> Tree:
    return weights  # A block gathers its own when its turn comes.

  def collect(self) -> None:
    """Copies the blocks' values into this layer."""
    for kind in tree.KINDS:
      columns = zip(*self.arrays(kind), strict=True)
      setattr(self, kind, tuple(map(stack_arrays, columns)))

  def arrays(self, kind: tree.Kind) -> list[list[Any]]:
    """What the blocks hold, for each turn."""
    return [
      [x for block in turn for x in tree.named(block, kind).values()]
      for turn in self.turns
    ]

  def take_over(self) -> None:
    """From now on, the blocks' values are read from this layer's.

    It has work to do only if some were assigned since the last time.
    """
    lent = self._lent
    if lent and all(getattr(*key) is value for key, value in lent.items()):
      return
    self.collect()
    for kind in tree.KINDS:
      for i, slots in enumerate(self._slots):
        rows = (
          tree.Deferred(x.shape[1:], x.dtype, self._reader(kind, column, i))
          for column, x in enumerate(getattr(self.own_variables, kind))
        )
        for slot in slots:
          own = tree.held(slot, kind)
          if jax.tree.leaves(own):
            own = jax.tree.map(lambda _, rows=rows: next(rows), own)
            lent[slot, kind] = tree.Lent(own)
            setattr(slot, kind, lent[slot, kind])

  def _reader(self, kind: str, column: int, i: int) -> Callable[[], Array]:
    return lambda: _row(getattr(self.own_variables, kind)[column], i)

  def _steps(self, turn: Array) -> list[lifting.Lifted]:
    """The first turn's layers, which draw the keys of turn number `turn`."""
    columns = zip(self.turns[0], zip(*self._paths, strict=True), strict=True)
    return [
      step
      for block, paths in columns
      for step in lifting.unroll(block, passes.Scope.of(paths, turn), is_stack)
    ]

  def _spread(
    self, steps: Sequence[lifting.Lifted], kind: tree.Kind, arrays: Tree
  ) -> list[Tree]:
    """From a turn's arrays to the values of each step."""
    with passes.scratch():
      remaining = iter(arrays)
      for block in self.turns[0]:
        names = tree.signatures(block, kind)
        tree.assign(block, kind, {name: next(remaining) for name in names})
      return [getattr(step.layer, kind) for step in steps]

  def forward(self, inputs: Tree) -> Tree:
    call = passes.running()

    def turn(stack: reversal.Stack, own: Tree) -> Tree:
      i, weights, state, choices = own
      steps = self._steps(i)
      stack, aux, records = reversal.run_steps(
        steps,
        stack,
        self._spread(steps, 'weights', weights),
        self._spread(steps, 'state', state),
        call.key,
        call.context,
        choices,
        apart=isinstance(self, ReversibleLayer),
      )
      _, state, choices = zip(*records, strict=True)
      return stack, (tuple(jax.tree.leaves(state)), aux, choices)

    known = (call.run.choices or {}).get((call.path, 0))
    stack, (self.state, aux, choices) = _scan(
      turn,
      as_stack(inputs, self.n_in),
      (jnp.arange(len(self.turns)), self.weights, self.state, known),
    )
    self.aux_outputs.absorb(aux)
    lifting.record({(call.path, 0): choices})
    return bare(stack)


class ReversibleScanned(Scanned, ReversibleLayer):
  """For a ReversibleSerial, whose gradient then undoes the turns in a loop."""

  def undo(
    self, again: Any, output: Tree, grad: Tree, weights: Tree, *rest: Any
  ) -> Undone:
    call, (state, new_state, _) = passes.running(), rest

    def turn(flow: Tree, own: Tree) -> Tree:
      i, weights, *states, choices = own
      steps = self._steps(i)
      spread = functools.partial(self._spread, steps)
      states = [spread('state', each) for each in states]
      records = [Record(*parts) for parts in zip(*states, choices, strict=True)]
      *flow, grads = reversal.undo_steps(
        steps,
        flow[0],
        flow[1],
        spread('weights', weights),
        records,
        call.key,
        call.context,
        apart=True,
      )
      return flow, tuple(jax.tree.leaves(grads))

    choices = (call.run.choices or {})[call.path, 0]
    (x, dx), dw = jax.lax.scan(
      turn,
      [as_stack(output), as_stack(grad)],
      (jnp.arange(len(self.turns)), weights, state, new_state, choices),
      reverse=True,
    )
    return bare(x), (bare(dx), dw)
