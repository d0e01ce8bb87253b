"""Whether an optimizer can update groups of weights one at a time."""

import copy
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxlm import shapes
from jaxlm.optimizers.optimizer import Optimizer
from jaxlm.optimizers.trainers.base_trainer import weight_of
from jaxlm.optimizers.trainers.gradients import Named
from jaxlm.shapes import Tree


def require_separable(
  optimizer: Optimizer,
  weights: Mapping[str, jax.ShapeDtypeStruct],
  groups: Sequence[Sequence[str]],
) -> None:
  """Raises if a group's update reads the gradients or weights of another.

  `clip_grad_norm` does not count. Only the shapes of `weights` are read.
  """
  unclipped = copy.copy(optimizer)
  unclipped.clip_grad_norm = None
  weights = shapes.abstract(dict(weights))
  params = {name: np.float32(x) for name, x in optimizer.opt_params.items()}

  def update(
    grads: Named, weights: Named, slots: Tree, step: jax.Array
  ) -> Tree:
    return unclipped.tree_update(step, grads, weights, slots, params, False)[:2]

  inputs = weights, weights, jax.eval_shape(optimizer.new_slots, weights), 0
  traced, outputs = jax.make_jaxpr(update, return_shape=True)(*inputs)
  # The weight that each array belongs to; '' for a count or the like.
  ins, outs = (
    [weight_of(path, weights) for path, _ in jax.tree.leaves_with_path(values)]
    for values in (inputs, outputs)
  )
  for half in (groups[::2], groups[1::2]):
    own = {'', *(name for group in half for name in group)}
    _, is_read = partial_eval.dce_jaxpr(traced.jaxpr, [x in own for x in outs])
    pairs = zip(ins, is_read, strict=True)
    if len(groups) > 1 and any(read and x not in own for x, read in pairs):
      raise ValueError(
        'The memory-efficient trainer updates one layer at a time, but this '
        "optimizer's update of one depends on others. To clip by the global "
        'norm, use clip_grad_norm, as in Adam(clip_grad_norm=1.0); otherwise '
        'use the plain trainer.'
      )
