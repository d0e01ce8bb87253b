"""Whether a loss on a batch is the weighted mean of the losses on its parts."""

from collections.abc import Sequence

import jax
from jax.extend import core

from jaxlm.core import passes, tree
from jaxlm.core.errors import LayerError
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Parallel, Serial, as_stack, bare
from jaxlm.layers.losses.metrics import Metric

REQUIREMENT = (
  'the loss must be one tl.Metric, at most scaled, so that each part can be '
  'weighted by its tokens. To add a term such as a z-loss, write one tl.Metric '
  "whose function gives each token's sum."
)
# The operands in which each primitive is affine, if the others are constants.
_AFFINE = {
  'neg': (0,),
  'convert_element_type': (0,),
  'add': (0, 1),
  'sub': (0, 1),
  'mul': (0, 1),
  'div': (0,),
}


def is_mean(layer: Layer) -> bool:
  """Whether a layer's first output is a * m + b, for its one Metric's mean m.

  Only then do microbatches and chunks combine to the value of the whole batch.
  """
  layer = tree.unwrap(layer)
  if len(tree.find(layer, Metric)) != 1:
    return False
  if isinstance(layer, Parallel):
    return is_mean(layer.sublayers[0])
  if type(layer).forward is not Serial.forward:
    return type(layer).forward is Metric.forward
  parts = layer.sublayers
  i = next(i for i, part in enumerate(parts) if tree.find(part, Metric))
  return is_mean(parts[i]) and _is_affine(parts[i + 1 :])


def _is_affine(layers: Sequence[Layer]) -> bool:
  """Whether layers give a * x + b for the scalar x on top of the stack."""
  if not layers:
    return True
  tail = Serial(layers)
  if not tail.n_in or tree.signatures(tail) or tree.signatures(tail, 'state'):
    return False

  def run(x: jax.Array) -> jax.Array:
    # A layer that computes with the rest of the stack fails on None.
    return as_stack(tail(bare([x, *[None] * (tail.n_in - 1)])))[0]

  try:
    with passes.scratch():
      jaxpr = jax.make_jaxpr(run)(1.0).jaxpr
  except LayerError:
    return False
  varying = set(jaxpr.invars)
  for equation in jaxpr.eqns:
    operands = [
      i
      for i, x in enumerate(equation.invars)
      if not isinstance(x, core.Literal) and x in varying
    ]
    if operands:
      allowed = _AFFINE.get(equation.primitive.name, ())
      is_float = equation.params.get('new_dtype', 'float32') == 'float32'
      if len(operands) > 1 or operands[0] not in allowed or not is_float:
        return False
      varying.update(equation.outvars)
  return len(jaxpr.outvars) == 1
