"""Reversible layers (Gomez et al., 2017), whose outputs give their inputs back.

A stack of them stores only its output for the backward pass.
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxlm.config import configurable
from jaxlm.core import lifting, passes, tree
from jaxlm.core.auxiliary import AuxOutputs, Result
from jaxlm.core.layer import Layer
from jaxlm.core.lifting import Arguments, Lifted
from jaxlm.kernels import derivatives
from jaxlm.layers.combinators import (
  Combinator,
  Layers,
  Serial,
  as_stack,
  bare,
  in_turn,
)
from jaxlm.layers.reversible.reversal import (
  Record,
  Rerun,
  ReversibleLayer,
  Stack,
  Undone,
  run_steps,
  undo_steps,
  zero_gradient,
)
from jaxlm.shapes import Tree


class _Composite(ReversibleLayer, Combinator):
  """Finds its inputs in the course of finding its gradient."""

  def reverse(self, output: Tree, *args: Any, **kwargs: Any) -> Tree:
    grad = jax.tree.map(zero_gradient, output)
    return self.reverse_and_grad(output, grad, *args, **kwargs)[0]


class ReversibleSelect(ReversibleLayer):
  """A Select that keeps every input."""

  transparent = True

  def __init__(
    self,
    indices: Sequence[int],
    n_in: int | None = None,
    name: str | None = None,
  ) -> None:
    n_in = max(indices) + 1 if n_in is None else n_in
    if set(indices) != set(range(n_in)):
      raise ValueError(
        f'To be reversible, indices must have each of the {n_in} inputs; got '
        f'{list(indices)}.'
      )
    name = name or f'ReversibleSelect{list(indices)}'.replace(' ', '')
    super().__init__(n_in, len(indices), name)
    self._indices = list(indices)

  def forward(self, inputs: Tree) -> Tree:
    return bare([as_stack(inputs)[i] for i in self._indices])

  def reverse(self, output: Tree, *args: Any, **kwargs: Any) -> Tree:
    places = map(self._indices.index, range(self.n_in))
    return bare([as_stack(output)[i] for i in places])


def ReversibleSwap() -> ReversibleLayer:
  """(a, b) -> (b, a), in a reversible stack."""
  return ReversibleSelect([1, 0], name='ReversibleSwap')


class ReversibleConcatenatePair(ReversibleLayer):
  """(a, b) -> two streams of twice the width, each with both."""

  def __init__(self) -> None:
    super().__init__(2, 2)

  def forward(self, inputs: Stack) -> Stack:
    return (jnp.concatenate(inputs, axis=-1),) * 2

  def reverse(self, output: Stack, *args: Any, **kwargs: Any) -> Stack:
    return tuple(jnp.split(output[0], 2, axis=-1))


@configurable
class ReversibleHalfResidual(_Composite):
  """(a, b, ...) -> (a + f(b, ...), b, ...); f is the layers, then attention."""

  def __init__(
    self,
    *residual_layers: Layers,
    attention_layer: Layer | None = None,
    name: str | None = None,
  ) -> None:
    f = Serial(Serial(residual_layers), attention_layer)
    super().__init__(f.n_in + 1, f.n_in + 1, name, sublayers=f.sublayers)

  def forward(self, inputs: Stack) -> Stack:
    total, *rest = as_stack(inputs, self.n_in)
    residual = in_turn(self.sublayers, tuple(rest))[0]
    if residual.shape != total.shape:
      raise ValueError(f'Its layers gave {residual.shape}, not {total.shape}.')
    return total + residual.astype(total.dtype), *rest

  def undo(
    self, rerun: Rerun, output: Stack, grad: Tree, weights: Tree, *rest: Any
  ) -> Undone:
    # From a = 0, one run gives both what to subtract and the gradient.
    total, *others = output
    (residual, *_), pull = jax.vjp(
      rerun, (jnp.zeros_like(total), *others), weights
    )
    return (total - residual, *others), pull(tuple(grad))


@configurable
class ReversibleSerial(_Composite, Serial):
  """A Serial of reversible layers, whose gradient stores only its output."""

  def __init__(self, *layers: Layers, name: str | None = None) -> None:
    Serial.__init__(self, *layers, name=name)
    _require_reversible(self.sublayers)

  def with_sublayers(self, sublayers: Sequence[Layer]) -> Self:
    _require_reversible(sublayers)
    return super().with_sublayers(sublayers)

  def forward(self, inputs: Tree) -> Tree:
    call = passes.running()
    # Saving memory has no point here, or would hide the layers' outputs.
    if call.run.init or call.run.captures or 'predict' in tree.modes(self):
      return super().forward(inputs)
    steps = self._steps(call.scope)

    def primal(stack: Stack, args: list[Arguments]) -> Tree:
      return run_steps(steps, stack, args)

    def forward(stack: Stack, args: list[Arguments]) -> Tree:
      result = run_steps(steps, stack, args, sequential=True)
      return result, (result, args)

    def backward(saved: Tree, grads: Tree) -> Tree:
      ((stack, records), args), (dy, d_records) = saved, grads
      d_losses = [record.aux.losses for record in d_records]
      _, dx, dws = undo_steps(
        steps, stack, dy, args, records, d_losses, sequential=True
      )
      return dx, [Arguments(dw, None, None, None) for dw in dws]  # type: ignore[arg-type]

    run = derivatives.with_custom_gradient(primal, forward, backward)
    args = [step.arguments() for step in steps]
    stack, records = run(as_stack(inputs, self.n_in), args)
    for step, record in zip(steps, records, strict=True):
      step.finish(Result((), record.new_state, record.aux))
    return bare(stack)

  def undo(
    self, rerun: Rerun, output: Tree, grad: Tree, weights: Tree, *rest: Any
  ) -> Undone:
    state, new_state, rng = rest
    _, scope = passes.Scope().enter(self.path_name, self.transparent)
    steps = self._steps(scope)

    def split(kind: str, values: Tree) -> list[Tree]:
      with passes.scratch():
        setattr(self, kind, values)
        return [getattr(step.layer, kind) for step in steps]

    own, share = jax.vjp(lambda weights: split('weights', weights), weights)
    old, new = split('state', state), split('state', new_state)
    args = [
      Arguments(*x, rng, self.context) for x in zip(own, old, strict=True)
    ]
    records = [Record(*x, AuxOutputs()) for x in zip(old, new, strict=True)]
    x, dx, dw = undo_steps(
      steps, as_stack(output), as_stack(grad), args, records, [{}] * len(steps)
    )
    return bare(x), (bare(dx), *share(dw))

  def _steps(self, scope: passes.Scope) -> list[Lifted]:
    return [
      step
      for layer in self.sublayers
      for step in lifting.unroll(layer, scope, is_stack)
    ]


def _require_reversible(layers: Sequence[Layer]) -> None:
  for i, layer in enumerate(layers):
    if not isinstance(layer, ReversibleLayer):
      raise ValueError(
        f'ReversibleSerial takes reversible layers, but layers[{i}] is '
        f'{layer.name}. Put it in a ReversibleHalfResidual.'
      )


def is_stack(layer: Layer) -> bool:
  """Whether a layer is a reversible stack."""
  return isinstance(layer, ReversibleSerial)


def runs_in_turn(layer: Layer) -> bool:
  """Whether a layer does nothing but run its sublayers one after another."""
  return type(layer).forward in (Serial.forward, ReversibleSerial.forward)
