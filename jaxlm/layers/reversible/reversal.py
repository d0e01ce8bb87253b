"""The reversible protocol, and passes forward and back through such layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxlm.core import passes
from jaxlm.core.context import Context
from jaxlm.core.errors import AuxOutputs
from jaxlm.core.layer import Layer
from jaxlm.core.lifting import Choices, Lifted
from jaxlm.kernels import hardware, precision
from jaxlm.layers.combinators import bare
from jaxlm.shapes import Tree

Stack = tuple[Tree, ...]
Undone = tuple[Tree, tuple[Tree, Tree]]  # inputs, (their gradient, weights')
Again = Callable[[Tree, Tree], Tree]  # (inputs, weights) -> outputs


class ReversibleLayer(Layer):
  """A subclass writes `forward`, and `reverse` or else `reverse_and_grad`."""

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

    def again(x: Tree, weights: Tree) -> Tree:
      return self.pure_fn(x, weights, state, rng)[0]

    return self.undo(again, output, grad, weights, state, new_state, rng)

  def undo(
    self, again: Again, output: Tree, grad: Tree, weights: Tree, *rest: Any
  ) -> Undone:
    """`reverse_and_grad`, given a way to repeat the forward pass."""
    x = self.reverse(output, weights, *rest)
    return x, jax.vjp(again, x, weights)[1](grad)


def zero_gradient(x: Array) -> Any:
  return jax.custom_derivatives.zero_from_primal(x)


class Record(NamedTuple):
  """What the backward pass needs of a layer's forward pass."""

  state: Tree
  new_state: Tree
  choices: Choices


def run_steps(
  steps: Sequence[Lifted],
  stack: Stack,
  weights: Sequence[Tree],
  states: Sequence[Tree],
  key: Array | None,
  context: Context,
  choices: Sequence[Choices | None] | None = None,
  apart: bool = False,
) -> tuple[Stack, AuxOutputs, list[Record]]:
  """Runs layers in turn. Each list has an entry for each of them.

  If `apart`, one is done before the compiler lets the next begin.
  """
  aux, records = AuxOutputs(), []
  with passes.scratch():  # So that the state of a shared layer is passed on.
    for step, state in zip(steps, states, strict=True):
      step.layer.state = state
    for i, step in enumerate(steps):
      layer, known = step.layer, choices[i] if choices else None
      x, state = bare(stack[: layer.n_in]), layer.state
      (y, layer.state, more), made = _apart(step, weights[i], apart)(
        x, weights[i], state, key, context, known
      )
      stack = (tuple(y) if layer.n_out != 1 else (y,)) + stack[layer.n_in :]
      aux.absorb(more)
      records.append(Record(state, layer.state, made))
  return stack, aux, records


def undo_steps(
  steps: Sequence[Lifted],
  stack: Stack,
  grads: Stack,
  weights: Sequence[Tree],
  records: Sequence[Record],
  key: Array | None,
  context: Context,
  apart: bool = False,
) -> tuple[Stack, Stack, list[Tree]]:
  """The inputs of `run_steps`, their gradients, and those of the weights."""
  weight_grads: list[Tree] = []
  for step, own, record in reversed(
    [*zip(steps, weights, records, strict=True)]
  ):
    n_in, n_out = step.layer.n_in, step.layer.n_out
    undo = _apart(functools.partial(_undo, step), own, apart)
    y, dy = bare(stack[:n_out]), bare(grads[:n_out])
    x, (dx, dw) = undo(y, dy, own, record, key, context)
    x, dx = (tuple(a) if n_in != 1 else (a,) for a in (x, dx))
    stack, grads = x + stack[n_out:], dx + grads[n_out:]
    weight_grads.insert(0, dw if jax.tree.leaves(own) else own)
  return stack, grads, weight_grads


def _apart(
  f: Callable[..., Tree], weights: Tree, apart: bool
) -> Callable[..., Tree]:
  is_large = apart and jax.tree.leaves(weights)
  return functools.partial(hardware.in_one_piece, f) if is_large else f


def _undo(
  step: Lifted,
  y: Tree,
  dy: Tree,
  weights: Tree,
  record: Record,
  key: Array | None,
  context: Context,
) -> Undone:
  def again(x: Tree, weights: Tree) -> Tree:
    result, _ = step(x, weights, record.state, key, context, record.choices)
    return tuple(result.outputs) if layer.n_out != 1 else result.outputs

  layer = step.layer
  assert isinstance(layer, ReversibleLayer)
  run = passes.Pass(choices=record.choices)
  call = passes.Call(run, key, context, step.scope.copy(), step.paths[0])
  call.own_variables, values = (
    layer.own_variables,
    (weights, record.state, record.new_state),
  )
  with (
    layer.blamed('reverse', call.path, y),
    passes.inside(call),
    precision.of_products(context.dtype),
  ):
    layer.weights, layer.state = weights, record.state
    if type(layer).reverse_and_grad is ReversibleLayer.reverse_and_grad:
      return layer.undo(again, y, dy, *values, call.rng)
    return layer.reverse_and_grad(y, dy, *values, call.rng)
