"""The arithmetic that a model needs, whatever a kernel spends on it."""

import math
from typing import Any

import jax
from jax.extend import core

from jaxlm import layers as tl
from jaxlm import shapes
from jaxlm.core import passes, tree
from jaxlm.layers.attention import heads
from jaxlm.shapes import Tree

CONVENTION = (
  "3 x the forward pass's matrix products, at 2 FLOPs a multiply-add; "
  'attention counts the pairs that a whole row may see; recomputation, hashing '
  'and the optimizer do not count'
)


def training_flops(model: tl.Layer, batch: Tree) -> int:
  """The FLOPs of one training step on `batch`, counted as CONVENTION says.

  It traces the model, and reads only the shapes of its weights and the batch.
  """

  def forward(batch: Tree, *named: Tree) -> Tree:
    with passes.scratch():
      for kind, arrays in zip(tree.KINDS, named, strict=True):
        tree.assign(model, kind, arrays)
      # A pass that shows its outputs runs in no chunks or custom gradients.
      return model.apply(batch, model.weights, model.state, outputs={})

  values = (tree.signatures(model, kind) for kind in tree.KINDS)
  with heads.tallying() as attention:
    jaxpr = jax.make_jaxpr(forward)(shapes.abstract(batch), *values).jaxpr
  return 3 * 2 * (_multiplications(jaxpr) + sum(attention))


def _multiplications(jaxpr: Any) -> int:
  """The multiply-adds of the matrix products and convolutions in a jaxpr."""
  total = 0
  for eqn in jaxpr.eqns:
    name, params = eqn.primitive.name, eqn.params
    if name == 'dot_general':
      (summed, _), _ = params['dimension_numbers']
      depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
      total += eqn.outvars[0].aval.size * depth
    elif name == 'conv_general_dilated':
      kernel = eqn.invars[1].aval
      n_filters = kernel.shape[params['dimension_numbers'].rhs_spec[0]]
      total += eqn.outvars[0].aval.size * kernel.size // n_filters
    inner = [*map(_multiplications, core.jaxprs_in_params(params))]
    total += max(inner, default=0) * (params['length'] if name == 'scan' else 1)
  return total
