"""The reversible protocol, and passes forward and back through such layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxlm.core import passes
from jaxlm.core.auxiliary import AuxOutputs, Means, Result
from jaxlm.core.layer import Layer
from jaxlm.core.lifting import Arguments, Lifted
from jaxlm.kernels import hardware, precision
from jaxlm.layers.combinators import bare
from jaxlm.shapes import Tree

Stack = tuple[Tree, ...]
Undone = tuple[Tree, tuple[Tree, Tree]]  # inputs, (their gradient, weights')
Rerun = Callable[[Tree, Tree], Tree]  # (inputs, weights) -> outputs


class Record(NamedTuple):
  """What one layer's forward pass leaves besides its outputs."""

  state: Tree  # Before it ran.
  new_state: Tree
  aux: AuxOutputs


class Replay(NamedTuple):
  """A layer's forward pass, as its backward pass needs to repeat it.

  Attributes:
    step: The layer.
    args: What it read, with the choices that it then made.
    new_state: The state that it left.
    loss_grads: The gradient of each loss that it added, shaped as those are.
  """

  step: Lifted
  args: Arguments
  new_state: Tree
  loss_grads: Means

  def run(self, x: Tree, weights: Tree) -> Result:
    return self.step(x, self.args._replace(weights=weights))


class ReversibleLayer(Layer):
  """A layer whose inputs can be recomputed from its outputs.

  A subclass writes `forward`, and `reverse` or else `reverse_and_grad`.
  """

  def reverse(
    self,
    output: Tree,
    weights: Tree = (),
    state: Tree = (),
    new_state: Tree = (),
    rng: Array | None = None,
  ) -> Tree:
    """Returns the inputs that gave `output`."""
    raise NotImplementedError(f'{type(self).__name__} defines no reverse.')

  def reverse_and_grad(
    self,
    output: Tree,
    grad: Tree,
    weights: Tree = (),
    state: Tree = (),
    new_state: Tree = (),
    rng: Array | None = None,
  ) -> Undone:
    """Returns the inputs, and the gradients of the inputs and the weights."""

    def rerun(x: Tree, weights: Tree) -> Tree:
      return self.pure_fn(x, weights, state, rng)[0]

    return self.undo(rerun, output, grad, weights, state, new_state, rng)

  def undo(
    self, rerun: Rerun, output: Tree, grad: Tree, weights: Tree, *rest: Any
  ) -> Undone:
    """`reverse_and_grad`, given a way to repeat the forward pass."""
    x = self.reverse(output, weights, *rest)
    return x, jax.vjp(rerun, x, weights)[1](grad)

  def undo_in_stack(self, replay: Replay, y: Tree, dy: Tree) -> Undone:
    """`reverse_and_grad` at the layer's place in a stack, with added losses."""

    def rerun(x: Tree, weights: Tree) -> Tree:
      outputs = replay.run(x, weights).outputs
      return tuple(outputs) if self.n_out != 1 else outputs

    step, (weights, state, key, context, choices), new_state, _ = replay
    run = passes.Pass(known_choices=choices or {})
    call = passes.Call(run, key, context, step.scope.copy(), step.paths[0])
    call.own_variables = self.own_variables
    with (
      self.blamed('reverse', call.path, y),
      passes.inside(call),
      precision.of_products(context.dtype),
    ):
      self.weights, self.state = weights, state
      rest = weights, state, new_state, call.rng
      if type(self).reverse_and_grad is ReversibleLayer.reverse_and_grad:
        x, grads = self.undo(rerun, y, dy, *rest)
      else:
        x, grads = self.reverse_and_grad(y, dy, *rest)
      if not replay.loss_grads:
        return x, grads
      _, pull = jax.vjp(lambda *a: replay.run(*a).aux.losses, x, weights)
      more = pull(replay.loss_grads)
    dx, dw = (_add(*pair) for pair in zip(grads, more, strict=True))
    return x, (dx, dw)


def _add(first: Tree, second: Tree) -> Tree:
  """Adds gradients, of which one may have lists where the other has tuples."""
  others, layout = jax.tree.flatten(second)
  pairs = zip(jax.tree.leaves(first), others, strict=False)
  return jax.tree.unflatten(
    layout, [b if b.dtype == jax.dtypes.float0 else a + b for a, b in pairs]
  )


def zero_gradient(x: Array) -> Any:
  return jax.custom_derivatives.zero_from_primal(x)


def run_steps(
  steps: Sequence[Lifted],
  stack: Stack,
  args: Sequence[Arguments],
  sequential: bool = False,
) -> tuple[Stack, list[Record]]:
  """Runs layers in turn, each on the top of the stack and its own `args`.

  If `sequential`, one is done before the compiler lets the next begin.
  """
  records = []
  with passes.scratch() as run:  # So that a shared layer's state is passed on.
    run.captures = bool(run.parent and run.parent.captures)
    for step, own in zip(steps, args, strict=True):
      step.layer.state = own.state
    for step, own in zip(steps, args, strict=True):
      layer = step.layer
      x, own = bare(stack[: layer.n_in]), own._replace(state=layer.state)
      y, layer.state, aux = _fenced(step, own.weights, sequential)(x, own)
      stack = (tuple(y) if layer.n_out != 1 else (y,)) + stack[layer.n_in :]
      records.append(Record(own.state, layer.state, aux))
  return stack, records


def merged_aux(records: Sequence[Record]) -> AuxOutputs:
  aux = AuxOutputs()
  for record in records:
    aux.merge(record.aux)
  return aux


def replayed(args: Arguments, record: Record) -> Arguments:
  """The arguments with which a layer does again what `record` says it did."""
  return args._replace(state=record.state, choices=record.aux.choices)


def undo_steps(
  steps: Sequence[Lifted],
  stack: Stack,
  grads: Stack,
  args: Sequence[Arguments],
  records: Sequence[Record],
  loss_grads: Sequence[Means],
  sequential: bool = False,
) -> tuple[Stack, Stack, list[Tree]]:
  """The inputs of `run_steps`, their gradients, and those of the weights.

  Args:
    steps: Reversible layers.
    stack: What `run_steps` gave.
    grads: Its gradient.
    args: What `run_steps` was given.
    records: What it gave for each layer.
    loss_grads: For each layer, the gradient of its record's `aux.losses`.
    sequential: As for `run_steps`.
  """
  weight_grads: list[Tree] = []
  every = zip(steps, args, records, loss_grads, strict=True)
  for step, own, record, own_loss_grads in reversed([*every]):
    n_in, n_out = step.layer.n_in, step.layer.n_out
    undo = _fenced(functools.partial(_undo, step), own.weights, sequential)
    y, dy = bare(stack[:n_out]), bare(grads[:n_out])
    rest = replayed(own, record), record.new_state, own_loss_grads
    x, (dx, dw) = undo(y, dy, *rest)
    x, dx = (tuple(a) if n_in != 1 else (a,) for a in (x, dx))
    stack, grads = x + stack[n_out:], dx + grads[n_out:]
    weight_grads.insert(0, dw if jax.tree.leaves(own.weights) else own.weights)
  return stack, grads, weight_grads


def _undo(step: Lifted, y: Tree, dy: Tree, *rest: Any) -> Undone:
  assert isinstance(step.layer, ReversibleLayer)
  return step.layer.undo_in_stack(Replay(step, *rest), y, dy)


def _fenced(
  f: Callable[..., Tree], weights: Tree, sequential: bool
) -> Callable[..., Tree]:
  is_large = sequential and jax.tree.leaves(weights)
  return functools.partial(hardware.in_one_piece, f) if is_large else f
