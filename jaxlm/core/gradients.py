"""A layer's `backward` as its gradient."""

from typing import TYPE_CHECKING

import jax

from jaxlm.core import passes
from jaxlm.kernels import precision
from jaxlm.shapes import Tree

if TYPE_CHECKING:
  from jaxlm.core.layer import Layer, Result


def forward_with_custom_gradient(layer: 'Layer', x: Tree) -> Tree:
  """Runs `layer` in the current pass, under `jax.custom_vjp`."""

  def primal(*args: Tree) -> 'Result':
    x, weights, state, rng, context = args
    return layer.apply(x, weights, state, rng, context, custom_gradient=False)

  def forward(*args: Tree) -> tuple['Result', Tree]:
    result = primal(*args)
    return result, (args, result)

  def backward(saved: Tree, grads: 'Result') -> Tree:
    (x, weights, state, rng, context), (y, new_state, _) = saved
    call = passes.Call(
      passes.Pass(),
      rng,
      context,
      own_variables=layer.own_variables,
      own_key=rng,
    )
    with (
      layer.blamed('backward', layer.path_name, x),
      passes.inside(call),
      precision.of_products(context.dtype),
    ):
      layer.weights, layer.state = weights, state
      dx, dw = layer.backward(
        x, y, grads.outputs, weights, state, new_state, rng
      )
    return dx, dw if jax.tree.leaves(weights) else weights, None, None, None

  function = jax.custom_vjp(primal)
  function.defvjp(forward, backward)
  result = function(x, layer.weights, layer.state, layer.rng, layer.context)
  layer.state = result.state
  layer.aux_outputs.absorb(result.aux)
  return result.outputs
