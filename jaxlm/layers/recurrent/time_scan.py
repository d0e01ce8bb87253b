"""A layer run over time. Padding holds its carry, and a document resets it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core import passes
from jaxlm.core.context import Context
from jaxlm.core.lifting import Arguments, lift
from jaxlm.layers.combinators import (
  Combinator,
  Layers,
  as_layer,
  as_stack,
  bare,
)
from jaxlm.shapes import Tree


def document_starts(context: Context) -> Array | None:
  """[batch, length], true at the first token of each packed document."""
  if context.segments is None:
    return None
  return context.mask(context.positions(context.segments.shape[1]) == 0)


def _pick(rows: Any, chosen: Tree, other: Tree) -> Tree:
  def pick(a: Array, b: Array) -> Array:
    return jnp.where(jnp.expand_dims(rows, range(1, a.ndim)), a, b)

  return other if rows is None else jax.tree.map(pick, chosen, other)


@configurable
class Scan(Combinator):
  """Runs a layer along `axis`. Its last `n_carry` outputs are its next inputs.

  Axis 1 is taken for time. In predict mode the carry goes on from the last
  call. With `remat`, the backward pass recomputes the inside of each step.
  """

  def __init__(
    self,
    layer: Layers,
    axis: int = 0,
    n_carry: int = 1,
    remat: bool = False,
    mode: str = 'train',
  ) -> None:
    layer = as_layer(layer)
    super().__init__(
      layer.n_in, layer.n_out, None, sublayers=[layer], mode=mode
    )
    self._axis, self._n_carry, self._remat = axis, n_carry, remat

  def forward(self, inputs: Tree) -> Tree:
    [layer], axis, stack = self.sublayers, self._axis, as_stack(inputs)
    n_xs, n_ys = self.n_in - self._n_carry, self.n_out - self._n_carry
    xs = tuple(jnp.moveaxis(x, axis, 0) for x in stack[:n_xs])
    first, inner = stack[n_xs:], self.context.for_another_sequence()
    context = self.context if axis == 1 else inner
    if passes.initialising():
      y = as_stack(layer(bare([*(x[0] for x in xs), *first]), context=inner))
      ys = [jnp.broadcast_to(a, (len(xs[0]), *a.shape)) for a in y[:n_ys]]
      return bare([*(jnp.moveaxis(a, 0, axis) for a in ys), *y[n_ys:]])
    run = lift(layer)
    weights = run.arguments().weights

    def step(past: Tree, now: Tree) -> Tree:
      (carry, state), (x, key, is_padding, restarts) = past, now
      carry = _pick(restarts, first, carry)
      args = Arguments(weights, state, key, inner)
      y, state, aux = run(bare(x + carry), args, captures=False)
      y, aux.choices = as_stack(y), {}
      return (_pick(is_padding, carry, y[n_ys:]), state), (y[:n_ys], aux)

    is_padding = None if context.valid is None else ~context.valid
    flags = jax.tree.map(jnp.transpose, (is_padding, document_starts(context)))
    (last, layer.state), (ys, aux) = jax.lax.scan(
      jax.checkpoint(step) if self._remat else step,
      (self.cache or first, layer.state),
      (xs, jax.random.split(self.rng, len(xs[0])), *flags),
    )
    self.aux_channel.merge(aux.pooled())
    self.cache = last
    return bare([*(jnp.moveaxis(y, 0, axis) for y in ys), *last])
