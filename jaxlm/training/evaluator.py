"""An EvalTask's metrics, in one compiled program."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.core import passes, tree
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.data import inputs
from jaxlm.kernels import hardware
from jaxlm.layers.losses.means import is_mean
from jaxlm.optimizers.trainers import blocks
from jaxlm.optimizers.trainers.execution import Execution, unpack
from jaxlm.shapes import Tree
from jaxlm.training.tasks import EvalTask
from jaxlm.transforms import repeating
from jaxlm.transforms.output_layer import replace_head
from jaxlm.transforms.scan_layer import Scanned


class Evaluator:
  """Runs `model` once on each batch, and every metric on the result.

  A large output layer runs in chunks if all metrics are `fused`. With a
  `loss_chunk_size`, it does for each metric that allows it. A batch runs in
  `n_microbatches` if all metrics are plain means. `prepare` adds extras to each
  batch first.
  """

  def __init__(
    self,
    model: tl.Layer,
    task: EvalTask,
    execution: Execution,
    loss_chunk_size: int = 0,
    n_microbatches: int = 1,
    prepare: Callable[[Tree], Tree] | None = None,
  ) -> None:
    self._prepare = prepare or (lambda batch: batch)
    self.task, self._mesh, self._context = (
      task,
      execution.mesh,
      execution.context,
    )
    self._n_parts = n_microbatches if all(map(is_mean, task.metrics)) else 1
    # A Serial passes on the part of the stack that its layer does not take.
    self._holders: list[tl.Layer] = [*map(tl.Serial, (model, *task.metrics))]
    stack = self._holders[0].output_signature(
      shapes.signature(
        inputs.with_extras(task.sample_batch) if prepare else task.sample_batch
      )
    )
    for metric in self._holders[1:]:
      metric.init(stack, use_cache=True)
    trunk, *self._metrics = self._holders
    if loss_chunk_size or (
      task.metrics and all(map(blocks.allows_fusing, task.metrics))
    ):
      head: list[tl.Layer] = []
      trunk = replace_head(trunk, head.append)
      self._metrics = [
        (loss_chunk_size and blocks.in_chunks(head, metric, loss_chunk_size))
        or blocks.fuse_loss(tl.Serial(head, metric))
        for metric in self._metrics
      ]
    self._trunk = repeating.rewrite(trunk, execution.scan)
    self._run = hardware.jit(
      self._measure,
      mesh=self._mesh,
      out_shardings=sharding.replicated(self._mesh),
    )

  def values(self) -> Tree:
    """What the model and the metrics hold now."""
    return [(layer.weights, layer.state) for layer in self._holders]

  def _measure(self, values: Tree, batch: Tree, rng: Any) -> Tree:
    batch, context = unpack(batch, self._context)

    def apply(layer: tl.Layer, x: Tree) -> Any:
      return layer.apply(x, layer.weights, layer.state, rng, context)

    with passes.scratch():
      for layer, own in zip(self._holders, values, strict=True):
        layer.weights, layer.state = own
      for loop in tree.find(self._trunk, Scanned):
        loop.collect()
      stack, _, aux = apply(self._trunk, batch)
      readings, seen = [], set[str]()
      for metric in self._metrics:
        outputs, _, more = apply(metric, stack)
        total = more.denominators[0] if len(more.denominators) == 1 else 1.0
        readings.append((jax.tree.leaves(outputs)[0].mean(), total))
        # An output layer that runs for each metric reports only once.
        more.losses, more.metrics = (
          {name: x for name, x in own.items() if name not in seen}
          for own in (more.losses, more.metrics)
        )
        seen |= {*more.losses, *more.metrics}
        aux.merge(more)
    return jax.numpy.array(readings), aux

  def reported_names(self) -> list[str]:
    """The names of what layers report, which takes a trace to find."""
    batch = self._prepare(self.task.sample_batch)
    with passes.scratch():
      values = shapes.abstract(self.values())
    _, aux = jax.eval_shape(self._measure, values, batch, None)
    return [*aux.losses, *aux.metrics, *aux.maxima]

  def _parts(self, batch: Tree) -> list[Tree]:
    n, rows = self._n_parts, len(jax.tree.leaves(batch)[0])
    if n == 1 or rows % (n * sharding.n_batch_shards(self._mesh)):
      return [batch]
    # Taking every nth row leaves each device its own rows.
    return [jax.tree.map(lambda x, i=i: x[i::n], batch) for i in range(n)]

  def __call__(
    self, values: Tree, rng: jax.Array, with_reports: bool = True
  ) -> list[tuple[str, float]]:
    """The task's metrics, and then what layers report, over all batches."""
    values = sharding.onto(values, self._mesh)
    results = [
      [
        self._run(values, sharding.shard_batch(part, self._mesh), rng)
        for part in self._parts(batch)
      ]
      for batch in map(self._prepare, self.task.batches())
    ]
    if not results:
      return []
    for _, aux in itertools.chain(*results):
      aux.enforce()
    readings = np.array([_pooled([r for r, _ in parts]) for parts in results])
    if not self.task.restarts:
      readings[..., 1] = 1
    means, totals = _pooled(readings).T
    averages = np.where(totals, means, np.nan).tolist()
    found = list(zip(self.task.metric_names, averages, strict=True))
    reports = [(x.losses, x.metrics) for _, x in itertools.chain(*results)]
    sums = jax.tree.map(lambda *x: np.sum(x, 0), *jax.device_get(reports))
    total = AuxOutputs(*sums)
    for _, aux in itertools.chain(*results):
      total.merge(AuxOutputs(maxima=aux.maxima))
    reported = total.values() if with_reports else {}
    return found + [(name, float(value)) for name, value in reported.items()]


def _pooled(readings: Any) -> np.ndarray:
  """From [n, metrics] pairs of a mean and its weight to one for each metric."""
  means, weights = np.array(readings, float).transpose(2, 0, 1)
  total = weights.sum(0)
  return np.stack(
    [(means * weights).sum(0) / np.where(total, total, 1), total], 1
  )
