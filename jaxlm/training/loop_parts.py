"""The parts that a Loop derives from its arguments when it is built."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm import optimizers, shapes, sharding
from jaxlm.core import placement, tree
from jaxlm.data import inputs
from jaxlm.kernels import precision
from jaxlm.optimizers.trainers.base_trainer import BaseTrainer
from jaxlm.optimizers.trainers.execution import Execution
from jaxlm.shapes import Tree
from jaxlm.training.evaluator import Evaluator
from jaxlm.training.tasks import EvalTask, OnPolicy, TrainTask


def holding_weights(on_host: bool) -> Callable[[], Any]:
  """Gives the context in which to draw or to load weights."""
  return placement.drawing_on_cpu if on_host else contextlib.nullcontext


def make_trainer(
  with_loss: tl.Layer, task: TrainTask, in_layers: bool, execution: Execution
) -> BaseTrainer:
  """A task's trainer, which runs the whole model or a layer at a time."""
  n, optimizer, options = (
    task.n_microbatches,
    task.optimizer,
    dict(vars(execution)),
  )
  if not in_layers:
    return optimizers.Trainer(with_loss, optimizer, n_microbatches=n, **options)
  if n != 1 or options.pop('scan') or options.pop('remat'):
    raise ValueError(
      'use_memory_efficient_trainer takes no n_microbatches, scan or remat. '
      'If a gin file sets those, add -p train.scan=False -p train.remat=None.'
    )
  return optimizers.ReversibleSerialTrainer(
    [], with_loss, lambda: optimizer, **options
  )


def observed_task(
  task: TrainTask, eval_tasks: Sequence[EvalTask], batches: list[Tree]
) -> EvalTask | None:
  """On `batches`, the metrics that a schedule wants to see in training.

  A step measures only its loss, so they are those of the evaluations.
  """
  wanted = getattr(task.lr_schedule, 'observation_metrics', ())
  metrics = {
    name: metric
    for each in reversed(eval_tasks)
    for name, metric in zip(each.metric_names, each.metrics, strict=True)
    if ('train', f'metrics/{name}') in wanted and name != task.loss_name
  }
  return EvalTask(batches, [*metrics.values()], [*metrics]) if metrics else None


def reference_of(
  model: tl.Layer,
  tasks: Sequence[TrainTask],
  trainers: Sequence[BaseTrainer],
  eval_tasks: Sequence[EvalTask],
) -> dict[Any, Callable[[Tree], Tree]]:
  """Keeps the present weights as the reference, if any objective needs one.

  Returns, for each task that needs it, a function that adds it to a batch.
  """

  def needs(task: TrainTask | EvalTask) -> bool:
    layers = [task.loss_layer] if isinstance(task, TrainTask) else task.metrics
    batch = task.sample_batch
    is_given = inputs.has_extras(batch) and 'reference' in batch[3]
    return needs_reference(tl.Serial(layers)) and not is_given

  every: list[TrainTask | EvalTask] = [*tasks, *eval_tasks]
  is_live = any(isinstance(x.labeled_data, OnPolicy) for x in tasks)
  if (is_live or any(map(needs, every))) and tree.modes(model) == {'train'}:
    raise ValueError(
      'This objective compares two runs of the model, which dropout would set '
      "apart. Build the model with mode='eval'."
    )
  pairs = zip(tasks, trainers, strict=True)
  trainer = next((each for task, each in pairs if needs(task)), None)
  if trainer is None and any(map(needs, eval_tasks)):
    raise ValueError('A metric needs a reference, which no TrainTask keeps.')
  # An Objective leaves the log-probabilities under its loss.
  log_probs: Any = trainer and trainer.snapshot(1)

  def complete(batch: Tree) -> Tree:
    blank = inputs.with_extras(batch, reference=np.zeros_like(batch[1], 'f'))
    return inputs.with_extras(batch, reference=log_probs(blank))

  return dict.fromkeys(filter(needs, every), complete)


def signature(task: TrainTask) -> Tree:
  """Of a task's batches, with the extras that a reference would give them."""
  batch = task.sample_batch
  gets_extras = needs_reference(task.loss_layer)
  return shapes.signature(inputs.with_extras(batch) if gets_extras else batch)


def needs_reference(loss: tl.Layer) -> bool:
  return any(x.needs_reference for x in tree.find(loss, tl.Objective))


def best_labels(
  evaluators: Sequence[Evaluator], low: str | None, high: str | None
) -> dict[str, tuple[str, int]]:
  """Each best checkpoint's label, metric, and sign to minimise."""
  names = [name for x in evaluators for name in x.task.metric_names]
  if not {low, high} <= {None, *names}:
    names += [name for x in evaluators for name in x.reported_names()]
  goals = {f'lowest_{low}': (low, 1), f'highest_{high}': (high, -1)}
  for name, _ in goals.values():
    if name is not None and name not in names:
      raise ValueError(f'No metric is called {name!r}; there are {names}.')
  return {label: (name, sign) for label, (name, sign) in goals.items() if name}


def summary(model: tl.Layer, trainer: BaseTrainer, execution: Execution) -> str:
  """A clause on the weights, the precision and the hardware."""
  sizes, n_hosts = tree.signatures(model), jax.process_count()
  n_frozen = sum(sizes[x].size for x in sizes.keys() - set(trainer.trainable))
  return (
    f'{tl.n_weights(model):,} weights'
    + (f' ({n_frozen:,} frozen)' if n_frozen else '')
    + f', products in {precision.name(execution.context.dtype)} on '
    + sharding.describe(execution.mesh)
    + (f' of {n_hosts} hosts' if n_hosts > 1 else '')
  )
