"""An EvalTask's metrics, in one compiled program."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.kernels import hardware
from jaxlm.optimizers.steps import unpack
from jaxlm.shapes import Tree
from jaxlm.training.tasks import EvalTask


class Evaluator:
  """Runs `model` once on each batch, and every metric on the result."""

  def __init__(
    self, model: tl.Layer, task: EvalTask, mesh: Mesh, compute_dtype: Any
  ) -> None:
    self._task, self._mesh = task, mesh
    self._context = tl.Context(dtype=hardware.compute_dtype(compute_dtype))
    # A Serial passes on the part of the stack that its layer does not take.
    self._layers = [tl.Serial(layer) for layer in (model, *task.metrics)]
    stack = self._layers[0].output_signature(
      shapes.signature(task.sample_batch)
    )
    for metric in self._layers[1:]:
      metric.init(stack, use_cache=True)
    self._run = hardware.jit(self._measure)

  def _measure(self, values: Tree, batch: Tree, rng: jax.Array) -> Tree:
    model, *metrics = self._layers
    (weights, state), *rest = values
    batch, context = unpack(batch, self._context)
    stack, _, notes = model.apply(batch, weights, state, rng, context)
    readings = []
    for metric, (weights, state) in zip(metrics, rest, strict=True):
      outputs, _, more = metric.apply(stack, weights, state, rng, context)
      total = more.totals[0] if len(more.totals) == 1 else 1.0
      readings.append((jax.tree.leaves(outputs)[0].mean(), total))
      notes.absorb(more)
    return jax.numpy.array(readings), notes

  def __call__(self, rng: jax.Array) -> list[tuple[str, float]]:
    values = [(layer.weights, layer.state) for layer in self._layers]
    values = sharding.onto(values, self._mesh)
    results = [
      self._run(values, sharding.shard_batch(batch, self._mesh), rng)
      for batch in self._task.batches()
    ]
    if not results:
      return []
    for _, notes in results:
      notes.enforce()
    means, totals = np.array([r for r, _ in results], float).transpose(2, 0, 1)
    weights = totals if self._task.restarts else np.ones_like(totals)
    averages = (means * weights).sum(0) / weights.sum(0)
    return list(zip(self._task.metric_names, averages.tolist(), strict=True))
