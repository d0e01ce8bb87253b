"""The training loop."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm import costs, hosts, sharding, verification
from jaxlm import layers as tl
from jaxlm.core import binding, passes, tree
from jaxlm.importers.source import trained_length
from jaxlm.layers.combinators import as_stack
from jaxlm.optimizers.trainers import blocks
from jaxlm.optimizers.trainers.base_trainer import Outcome
from jaxlm.optimizers.trainers.execution import Execution, Pattern
from jaxlm.shapes import Tree
from jaxlm.training import loop_parts
from jaxlm.training.callbacks import TrainingStepCallback
from jaxlm.training.evaluator import Evaluator
from jaxlm.training.history import History
from jaxlm.training.rewards import RewardError
from jaxlm.training.run import interrupts, resuming
from jaxlm.training.run.experiment import Experiment
from jaxlm.training.run.folder import Folder
from jaxlm.training.run.meter import Meter, Work
from jaxlm.training.run.reporter import Reporter, say
from jaxlm.training.tasks import EvalTask, OnPolicy, TrainTask
from jaxlm.transforms import repeating

Predicate = Callable[[int], bool]


class Loop:
  """Trains a model on some tasks, evaluates it, and saves and resumes it.

  Steps count from 1. By default it evaluates and saves at step 1 and at each
  multiple of the first task's `n_steps_per_checkpoint`. Among hosts, each makes
  the same calls with the same whole batches, and uses its own rows of them.

  Args:
    model: Layers that already have weights keep them; the rest are drawn.
    tasks: A TrainTask, or several. Each has optimizer slots of its own.
    eval_model: The model in eval mode, which gets the trained weights. By
      default it is `model` itself.
    eval_tasks: An EvalTask, or several.
    output_dir: The run folder. If it has a checkpoint, the Loop resumes.
    checkpoint_at: The steps at which to save.
    checkpoint_low_metric: Keeps the step where this metric was lowest.
    checkpoint_high_metric: Keeps the step where this metric was highest.
    permanent_checkpoint_at: The steps whose checkpoints are kept.
    eval_at: The steps at which to evaluate and log.
    which_task: Maps a step to a task's index; by default, they take turns.
    n_devices: How many devices share the batch; by default, all.
    random_seed: For the initial weights and dropout; by default, 0. If given,
      it also seeds the global generators of Python and NumPy.
    loss_chunk_size: If positive, the output layer and the loss train on this
      many tokens at a time, with the same result.
    use_memory_efficient_trainer: Whether to use ReversibleSerialTrainer.
    adasum: Refused unless false.
    callbacks: Subclasses of TrainingStepCallback.
    mesh: Sizes such as 'data=2,model=4', in place of `n_devices`.
    compute_dtype: 'float32', 'tensorfloat32', 'bfloat16' or 'auto'.
    experiment: What to record in the run folder besides gin's bindings.
    scan: Whether like blocks run as one loop. See Trainer for these three.
    remat: None, 'full', 'matmuls' or a policy of JAX's.
    attention_kernel: In place of the platform's choice.
    peak_flops: Of one device, for the MFU; by default its data sheet's.
    deterministic: Whether a GPU repeats a step bit for bit, as a resumed run
      needs to. It is slower.
    trainable: A glob over the names of `tl.named` and the paths of layers, or a
      list of them. Other weights are frozen. By default all train.
  """

  def __init__(
    self,
    model: tl.Layer,
    tasks: TrainTask | Sequence[TrainTask],
    eval_model: tl.Layer | None = None,
    eval_tasks: EvalTask | Sequence[EvalTask] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    checkpoint_at: Predicate | None = None,
    checkpoint_low_metric: str | None = None,
    checkpoint_high_metric: str | None = None,
    permanent_checkpoint_at: Predicate | None = None,
    eval_at: Predicate | None = None,
    which_task: Callable[[int], int] | None = None,
    n_devices: int | None = None,
    random_seed: int | None = None,
    loss_chunk_size: int = 0,
    use_memory_efficient_trainer: bool = False,
    adasum: bool = False,
    callbacks: Sequence[Callable[['Loop'], TrainingStepCallback]] | None = None,
    mesh: sharding.MeshLike = None,
    compute_dtype: Any = 'float32',
    experiment: Experiment | None = None,
    scan: bool = False,
    remat: repeating.Policy = None,
    attention_kernel: str | None = None,
    peak_flops: float | None = None,
    deterministic: bool = False,
    trainable: Pattern = None,
  ) -> None:
    self._execution = execution = Execution.of(locals())
    self.model, self.eval_model = model, eval_model or model
    self.tasks = list(tasks) if isinstance(tasks, Sequence) else [tasks]
    self.eval_tasks = (
      [eval_tasks]
      if isinstance(eval_tasks, EvalTask)
      else list(eval_tasks or ())
    )
    self.mesh, self.compute_dtype = execution.mesh, execution.context.dtype
    self.n_devices, self.step = self.mesh.size, 0

    first = self.tasks[0]
    periodic = _at_1_and_every(first.n_steps_per_checkpoint)
    self._checkpoint_at = checkpoint_at or periodic
    self._eval_at = eval_at or periodic
    self._permanent_at = permanent_checkpoint_at or _at_1_and_every(
      first.n_steps_per_permanent_checkpoint
    )
    self._which_task = which_task or (lambda step: step % len(self.tasks))
    self._best: dict[str, float] = {}

    self._experiment = experiment or Experiment()
    if self._experiment.trained_length is None:
      self._experiment.trained_length = tree.trained_length(model)
    self._folder = Folder(output_dir, self._experiment)
    self._run = self._folder.run
    self.output_dir = self._run and str(self._run.path)
    self._reporter = Reporter(self._run)
    self._is_open = False
    if peak_flops is not None and peak_flops <= 0:
      raise ValueError(f'peak_flops must be positive, not {peak_flops}.')
    kind = self.mesh.devices.flat[0].device_kind
    self._peak = peak_flops or costs.peak_flops(kind)
    self._meter = Meter(self._peak and self._peak * self.mesh.size)
    # The number, task, outcome and work of a step that is yet to be checked.
    self._running: tuple[int, int, Outcome, Work] | None = None

    seed = jax.random.PRNGKey(random_seed or 0)
    init_key, self._key, self._spare_key = jax.random.split(seed, 3)
    self._is_seeded = random_seed is not None
    resuming.seed_generators(random_seed)
    self._holding = loop_parts.holding_weights(use_memory_efficient_trainer)
    self._home = None if use_memory_efficient_trainer else self.mesh
    self._trainers = []
    for task in self.tasks:
      with_loss = blocks.chunk_loss([model, task.loss_layer], loss_chunk_size)
      with self._holding():
        tl.Serial(model, task.loss_layer).init(
          loop_parts.signature(task), init_key, True, self._home
        )
      self._trainers.append(
        loop_parts.make_trainer(
          with_loss, task, use_memory_efficient_trainer, execution
        )
      )
    if self.eval_model is not model:
      binding.load(self.eval_model, model, as_held=True)
    # Before a checkpoint replaces the first weights.
    self._with_reference = loop_parts.reference_of(
      model, self.tasks, self._trainers, self.eval_tasks
    )

    def evaluator(task: EvalTask) -> Evaluator:
      return Evaluator(
        self.eval_model,
        task,
        execution,
        loss_chunk_size,
        first.n_microbatches,
        self._with_reference.get(task),
      )

    self._evaluators = list(map(evaluator, self.eval_tasks))
    self._goals = loop_parts.best_labels(
      self._evaluators, checkpoint_low_metric, checkpoint_high_metric
    )
    self._latest_batch = [first.sample_batch]
    observed = loop_parts.observed_task(
      first, self.eval_tasks, self._latest_batch
    )
    self._observer = observed and evaluator(observed)
    if not hosts.agree(
      [t.fingerprint() for t in (*self.tasks, *self.eval_tasks)]
    ):
      raise ValueError(
        'The hosts have different batches. Each must give the same whole '
        'batches, and takes its own rows: seed them alike before the tasks are '
        'made, and bind no host_id.'
      )
    for task in self.tasks:
      verification.require_trainable(model, self.eval_model, task.sample_batch)
      if task.n_microbatches > 1:
        verification.require_additive(model, task.loss_layer, task.sample_batch)
    self.load_checkpoint()
    for each in (*self.tasks, *self.eval_tasks):
      if isinstance(each.labeled_data, OnPolicy):
        each.labeled_data.follow(self)
    if follow := getattr(first.lr_schedule, 'follow', None):
      follow(self.history)
    self._callbacks = [make(self) for make in callbacks or ()]

  @property
  def history(self) -> History:
    return self._reporter.history

  @property
  def is_chief(self) -> bool:
    return hosts.is_chief()

  def new_rng(self) -> jax.Array:
    """A fresh key for a callback; the steps' own keys are not affected."""
    self._spare_key, key = jax.random.split(self._spare_key)
    return key

  def run(self, n_steps: int = 1, conclude: bool = False) -> None:
    """Trains for `n_steps` more; if `conclude`, evaluates and saves the last.

    A bad batch or a non-finite loss raises, and saves nothing. SIGINT, SIGTERM,
    SIGHUP, a closed output and the end of the data save a checkpoint first.
    """
    last = self.step + n_steps
    try:
      with interrupts.deferred() as signals, self._opened(last):
        self._train_until(last, conclude, signals)
    except jax.errors.JaxRuntimeError as error:
      if not hosts.are_several() or 'RESOURCE_EXHAUSTED' in str(error):
        raise
      raise OSError(
        f'Step {self.step} failed. If another host has stopped, its log says '
        'why, and the same command on all hosts resumes from the last '
        f'checkpoint. {str(error)[:400]}'
      ) from error
    finally:
      self._share_weights()

  def _train_until(
    self, last: int, conclude: bool, signals: interrupts.Signals
  ) -> None:
    if not self._callbacks:  # Nothing can look, and they would take memory.
      binding.unbind(self.eval_model, self.model)
    self._meter.restart_clock()
    try:
      while self.step < last and not signals.poll():
        self._train_one_step()
        self._after_step(conclude and self.step == last)
    except (EOFError, RewardError) as error:
      # The other hosts see only that one of them has failed.
      if isinstance(error, EOFError) or not hosts.are_several():
        self.save_checkpoint()
      raise
    finally:
      for callback in self._callbacks:
        if isinstance(callback, TrainingStepCallback):
          callback.close()
      self._settle()
    if signals.agree() and self._run:
      self.save_checkpoint()
      self._run.wait()
      say(f'Stopped and saved at step {self.step}.')

  def _train_one_step(self) -> None:
    step = self.step = self.step + 1
    after = self._running[2] if self._running else None
    try:
      index = self._which_task(step)
      task, trainer = self.tasks[index], self._trainers[index]
      callbacks = [c for c in self._callbacks if c.call_at(step)]
      for callback in callbacks:
        callback.on_step_begin(step)
      batch, controls = task.next_batch(), task.controls(step)
      if task in self._with_reference:
        batch = self._with_reference[task](batch)
      self._experiment.note_length(_length(batch, self.model), self._run)
      if index == 0:
        self._latest_batch[0] = batch
      work = self._meter.work(trainer.model_with_loss, batch)
      outcome = trainer.start_step(batch, self._key, step, controls, after)
    except Exception:
      self.step -= 1
      raise
    # The last step is checked while this one runs, so the device never waits.
    self._settle()
    self._running = step, index, outcome, work
    if callbacks:
      self._settle()
      for callback in callbacks:
        callback.on_step_end(step)
      self._meter.restart_clock()

  def _settle(self) -> None:
    """Waits for the running step, and adds up what it measured."""
    if self._running is None:
      return
    (step, index, outcome, work), self._running = self._running, None
    try:
      outcome = outcome.checked()
    except (FloatingPointError, tl.LayerError) as error:
      self.step = step - 1
      latest = self._folder.latest
      kept = f' Checkpoint {latest} is kept.' if latest else ''
      raise type(error)(f'Step {step}: {error}{kept}') from None
    self._meter.add(index, outcome, work)
    self._reporter.advance(step, float(outcome.loss))

  def _after_step(self, is_last: bool) -> None:
    if self._run is not None:
      self._run.poll()
    labels = [f'model_{self.step}'] if self._permanent_at(self.step) else []
    evaluates = self._eval_at(self.step) or is_last
    if evaluates:
      self._log_training()
      metrics = self.run_evals()
      for label, (name, sign) in self._goals.items():
        if sign * metrics.get(name, math.nan) < self._best.get(label, math.inf):
          self._best[label] = sign * metrics[name]
          labels.append(label)
    if saves := bool(labels) or self._checkpoint_at(self.step) or is_last:
      self._save(labels)
    if evaluates or saves:
      self._meter.restart_clock()

  def _log_training(self) -> None:
    self._settle()
    for index, stats, reported in self._meter.drain():
      task = self.tasks[index]
      stats |= task.controls(self.step)
      own_loss = stats['loss'] - stats.pop('added loss')
      values = [(task.loss_name, own_loss), *reported.items()]
      if self._observer and index == 0:
        self._share_weights()
        values += self._observer(self._observer.values(), self._key, False)
      values += [(f'training/{name}', value) for name, value in stats.items()]
      self._reporter.scalars(
        self.step, 'train', _label(task, self.tasks), values
      )
      if isinstance(data := task.labeled_data, OnPolicy) and data.latest_text:
        self.log_sample(data.latest_text)

  def run_evals(self, summary_writers: None = None) -> dict[str, float]:
    """Evaluates and logs. Of metrics with one name, it returns the first."""
    metrics: dict[str, float] = {}
    is_idle = not self._is_open
    with self._opened(self.step):
      # What is read in a scratch pass needs no copy before the next step.
      is_seen = is_idle or self._callbacks
      with contextlib.nullcontext() if is_seen else passes.scratch():
        self._share_weights()
        held = [evaluator.values() for evaluator in self._evaluators]
      for task, evaluator, own in zip(
        self.eval_tasks, self._evaluators, held, strict=True
      ):
        if values := evaluator(own, self._key):
          label = _label(task, self.eval_tasks)
          self._reporter.scalars(self.step, 'eval', label, values)
          metrics = dict(reversed(values)) | metrics
    return metrics

  def log_summary(
    self,
    values: Mapping[str, Any],
    summary_writer: None = None,
    value_prefix: str = '',
    log_prefix: str = 'eval',
  ) -> None:
    """Logs a callback's numbers as metrics of the mode 'train' or 'eval'."""
    prefix = value_prefix.removeprefix('metrics/')
    named = [(prefix + name, float(value)) for name, value in values.items()]
    mode = 'train' if log_prefix == 'train' else 'eval'
    with self._opened(self.step):
      self._reporter.scalars(self.step, mode, '', named)

  def log_sample(self, text: str) -> None:
    self._reporter.sample(self.step, text)

  def log_histograms(self, arrays: Mapping[str, Any]) -> None:
    self._reporter.histograms(self.step, arrays)

  def update_weights_and_state(
    self, weights: Tree = None, state: Tree = None
  ) -> None:
    if weights is not None:
      self.model.weights = weights
    if state is not None:
      self.model.state = state
    self._share_weights()

  def _share_weights(self) -> None:
    tree.set_trained_length(self.model, self._experiment.trained_length)
    if self.eval_model is not self.model:
      binding.bind(self.eval_model, self.model)

  def save_checkpoint(self, basename: str = 'model') -> None:
    """Saves now. One with another name than 'model' is kept for good."""
    with self._opened(self.step):
      self._save([basename])

  def _save(self, labels: list[str]) -> None:
    self._settle()
    if self._run is not None:
      trees, progress = resuming.capture(
        self.model, self._trainers, self._streams(), self._experiment.adapter
      )
      progress |= {
        'step': self.step,
        'best': self._best,
        'key': self._key.tolist(),
        'generators': resuming.generators() if self._is_seeded else None,
      }
      self._folder.latest = self._run.save(trees, progress, labels)

  def load_checkpoint(
    self,
    directory: str | os.PathLike[str] | None = None,
    filename: str = 'model',
  ) -> None:
    """Resumes from a checkpoint; by default, from the run's latest if any."""
    if (found := self._folder.find(directory, filename)) is None:
      return
    run, name, resumes = found
    self._experiment.require_same_start(run)
    with self._holding():
      progress = resuming.restore(
        run,
        name,
        self.model,
        self._trainers,
        self._streams(),
        self._home,
        self._experiment.adapter,
      )
    self.step = progress['step']
    self._experiment.trained_length = trained_length(run)
    self._key = jax.device_put(np.array(progress['key'], np.uint32))
    if resumes:
      self._folder.latest, self._best = name, progress['best']
      self._reporter.rewind(self.step)
    if self._is_seeded and progress['generators']:
      resuming.set_generators(progress['generators'])
    self._share_weights()

  def _streams(self) -> dict[str, Sequence[TrainTask | EvalTask]]:
    return {'train': self.tasks, 'eval': self.eval_tasks}

  @contextlib.contextmanager
  def _opened(self, last_step: int) -> Iterator[None]:
    """Holds the run folder and the logs, unless a caller does already."""
    with contextlib.ExitStack() as stack:
      if not self._is_open:
        self._is_open = True
        stack.callback(setattr, self, '_is_open', False)
        stack.enter_context(self._folder.held())
        stack.enter_context(self._reporter.session(self.step, last_step))
      yield

  def describe(self) -> str:
    """Some lines on the model, the hardware and where the run stands."""
    lines = [
      loop_parts.summary(self.model, self._trainers[0], self._execution)
      + (f', resumed at step {self.step}.' if self._folder.latest else '.'),
      self._trainers[0].describe(),
      f'MFU is of {self._peak / 1e12:g} TFLOP/s a device: {costs.CONVENTION}.'
      if self._peak
      else '',
    ]
    return '\n'.join(filter(None, lines))


def _length(batch: Tree, model: tl.Layer) -> int:
  """The tokens in a row of the longest of the model's inputs."""
  inputs = jax.tree.leaves(as_stack(batch)[: model.n_in])
  return max((np.shape(x)[1] for x in inputs if np.ndim(x) > 1), default=0)


def _at_1_and_every(period: int | None) -> Predicate:
  return lambda step: bool(period) and (step == 1 or step % (period or 1) == 0)


def _label(task: TrainTask | EvalTask, tasks: Sequence[Any]) -> str:
  return task.export_prefix or (
    str(tasks.index(task)) if len(tasks) > 1 else ''
  )
