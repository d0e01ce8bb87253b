"""`train`: a whole experiment, as a gin file describes it."""

import contextlib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import jax
from jax import Array

from jaxlm import (
  config,
  data,
  fastmath,
  importers,
  optimizers,
  sharding,
  tokenizers,
  verification,
)
from jaxlm import layers as tl
from jaxlm.checkpoints import runs
from jaxlm.config import configurable
from jaxlm.core import tree
from jaxlm.data.inputs import has_extras
from jaxlm.decoding.checks import has_start_token
from jaxlm.optimizers.optimizer import as_optimizer
from jaxlm.optimizers.trainers.execution import Execution, Pattern
from jaxlm.shapes import Tree
from jaxlm.training import fine_tuning, lr_schedules, objectives, unused
from jaxlm.training.callbacks import Histograms, Profile, Samples
from jaxlm.training.loop import Loop
from jaxlm.training.loop_parts import holding_weights, needs_reference
from jaxlm.training.rollouts import RolloutInputs
from jaxlm.training.run import resuming
from jaxlm.training.run.experiment import Experiment
from jaxlm.training.run.reporter import say
from jaxlm.training.tasks import EvalTask, TrainTask
from jaxlm.transforms import lora, repeating


class NamedStream(NamedTuple):
  name: str
  stream: Iterable[Tree]


@configurable
def named_stream(name: str, stream: Iterable[Tree]) -> NamedStream:
  """An item of `train.additional_eval_streams`."""
  return NamedStream(name, stream)


@configurable
def train(
  output_dir: str | os.PathLike[str] | None,
  model: Callable[..., tl.Layer] | None = None,
  loss_fn: Any = tl.WeightedCategoryCrossEntropy,
  inputs: data.Inputs | Callable[..., data.Inputs] | None = None,
  optimizer: Any = optimizers.Adafactor,
  lr_schedule_fn: Callable[[], lr_schedules.Schedule]
  | None = lr_schedules.multifactor,
  trainer_class: None = None,
  steps: int = 1000,
  checkpoints_at: Collection[int] | None = None,
  permanent_checkpoints_at: Collection[int] | None = None,
  eval_steps: int | None = 10,
  eval_frequency: int = 100,
  permanent_checkpoint_frequency: int | None = None,
  random_seed: int | None = None,
  save_graphs: bool = True,
  metrics: Mapping[str, tl.Layer] | None = None,
  checkpoint_highest: str | None = None,
  checkpoint_lowest: str | None = None,
  use_loop: bool = True,
  loss_chunk_size: int = 0,
  use_memory_efficient_trainer: bool = False,
  adasum: bool = False,
  init_checkpoint: str | os.PathLike[str] | None = None,
  callbacks: Sequence[Any] | None = None,
  n_weights_shards: int = 1,
  additional_train_tasks: Sequence[TrainTask] | None = None,
  additional_eval_tasks: Sequence[EvalTask] | None = None,
  additional_eval_streams: Sequence[NamedStream] | None = None,
  mesh: sharding.MeshLike = None,
  compute_dtype: str = 'float32',
  n_microbatches: int = 1,
  sample_prompt: str | None = None,
  init_n_heads: int | None = None,
  init_tokenizer: tokenizers.Source | None = None,
  histogram_frequency: int = 0,
  profile_steps: tuple[int, int] | None = None,
  scan: bool = False,
  remat: repeating.Policy = None,
  attention_kernel: str | None = None,
  peak_flops: float | None = None,
  deterministic: bool = False,
  command_line: Sequence[str] = (),
  trainable: Pattern = None,
  adapter: lora.LoRA | None = None,
) -> Loop:
  """Trains up to step `steps`, resuming if it can, and returns the Loop.

  Arguments that are not listed here go to Loop or to its tasks.

  Args:
    output_dir: The run folder.
    model: A function of `mode`. Gin can give it `@tokenizer_vocab_size()`.
      By default it is the model of `init_checkpoint`.
    loss_fn: A loss layer, or a function that makes one.
    inputs: An Inputs, or a function that makes one. By default `batcher`, if
      gin gives that its `data_streams`, and else `text_inputs`.
    optimizer: An optimizer or Optax transformation, or a function for one.
    lr_schedule_fn: Makes the schedule. With None, or with an Optax
      transformation, the optimizer's own rate holds.
    steps: The step at which to stop, counting those of earlier runs.
    eval_steps: The batches in an evaluation; None for all.
    eval_frequency: The period of evaluations and checkpoints.
    save_graphs: Has no effect, as in Trax's own Loop.
    metrics: Layers by name.
    init_checkpoint: Anything that `jaxlm.load` or `init_from_file` reads, to
      take the first weights from. Its tokenizer comes with them.
    sample_prompt: If given, each evaluation logs a continuation of it.
    init_n_heads: For an `init_checkpoint` that does not store it.
    init_tokenizer: In place of that of `init_checkpoint`.
    histogram_frequency: The period of weight histograms in TensorBoard.
    profile_steps: The first and last step of a profile in TensorBoard.
    command_line: The bindings given with `-p`. Each must have an effect.
    adapter: A `LoRA` to train on the frozen weights of `init_checkpoint`, with
      any that `trainable` names. The run then stores only what it trains.
  """
  fastmath.backend()  # A config may ask for another.
  resumes = output_dir is not None and runs.Run(output_dir).latest()
  # A run that resumes has all that came with its first weights.
  origin = output_dir if resumes else init_checkpoint
  source, overlay = None, ''
  if init_checkpoint and origin:
    n_heads = None if resumes else init_n_heads
    has_base = resumes and runs.Run(origin).has_adapter()
    base = init_checkpoint if has_base else None
    source = importers.find(origin, n_heads, init_tokenizer, base)
    if overlay := fine_tuning.model_config(source, model, command_line):
      model = config.overlaid_model(overlay)
  elif init_n_heads or init_tokenizer:
    raise ValueError(
      'init_n_heads and init_tokenizer have no effect without init_checkpoint.'
    )
  if adapter is not None:
    if not (source and isinstance(adapter, lora.LoRA)):
      raise ValueError(
        'train.adapter takes @LoRA(), and needs a model to adapt: --init-from.'
      )
    trainable = [lora.FACTORS, *tree.globs(trainable or ())]
  if not callable(model) or isinstance(model, tl.Layer):
    raise ValueError(
      'train.model must be a function of `mode`, as in `train.model = '
      '@DecoderLM`, unless --init-from gives the model.'
    )
  if not use_loop or trainer_class is not None:
    raise ValueError("Trax's trainer from before Loop is not implemented.")
  if n_weights_shards != 1:
    raise ValueError(
      f"To shard the weights, set mesh='fsdp={n_weights_shards}'."
    )
  if permanent_checkpoint_frequency and permanent_checkpoints_at:
    raise ValueError(
      'Set one of permanent_checkpoint_frequency and permanent_checkpoints_at.'
    )
  execution = Execution.of(locals())
  mesh = execution.mesh
  n_shards = sharding.n_batch_shards(mesh)
  resuming.seed_generators(random_seed)  # A task reads a batch when it is made.
  inputs = inputs or default_inputs()
  if resumes and origin and not source:
    inputs = fine_tuning.resumed_inputs(inputs, runs.Run(origin))
  else:
    inputs = fine_tuning.build_inputs(inputs, source, origin, bool(overlay))
  text = inputs if isinstance(inputs, data.TokenInputs) else None
  has_text = config.is_bound('jaxlm.data.text_inputs.path')
  if has_text and not isinstance(inputs, data.TextInputs):
    raise ValueError('A text was given, but train.inputs is not @text_inputs.')
  config.require_macros()

  vocab_size = source.vocab_size if source else None
  vocab_size = text.tokenizer.vocab_size if text else vocab_size
  build = config.with_vocab_size(model, vocab_size)
  adapt = adapter or (lambda model: model)

  def adapted(mode: str) -> tl.Layer:
    return adapt(build(mode=mode))

  loss = loss_fn if isinstance(loss_fn, tl.Layer) else loss_fn()
  has_reference = needs_reference(loss)
  # Dropout would set the model apart from its reference or its sampler.
  is_compared = has_reference or isinstance(inputs, RolloutInputs)
  base_model = build(mode='eval' if is_compared else 'train')
  train_model = adapt(base_model)
  eval_model = train_model if is_compared else adapted('eval')
  rewards: Sequence[Any] = ()
  if isinstance(inputs, RolloutInputs):
    inputs.connect(adapted, (source and source.end_tokens) or ())
    rewards = inputs.rollouts.rewards
  held = fine_tuning.holdings(base_model, adapter, execution) if adapter else {}

  first_weights = None
  if source and init_checkpoint:
    with holding_weights(use_memory_efficient_trainer)():
      first_weights = fine_tuning.load_first_weights(
        base_model,
        (lambda: importers.find(init_checkpoint, init_n_heads, init_tokenizer))
        if resumes
        else lambda: source,
        str(init_checkpoint),
        resumed=runs.Run(origin) if resumes and origin else None,
        kept=fine_tuning.whereabouts(init_checkpoint, init_n_heads, output_dir)
        if adapter or has_reference
        else None,
        held=held,
        mesh=None if use_memory_efficient_trainer else mesh,
      )

  if callable(optimizer):
    optimizer = optimizer()
  optimizer = as_optimizer(optimizer)
  if (
    isinstance(optimizer, optimizers.Optax)
    and lr_schedule_fn is lr_schedules.multifactor
  ):
    lr_schedule_fn = None
  task = TrainTask(
    inputs.train_stream(n_shards),
    scored(train_model, loss),
    optimizer,
    lr_schedule_fn() if lr_schedule_fn else None,
    eval_frequency,
    permanent_checkpoint_frequency,
    loss_name='loss',
    n_microbatches=n_microbatches,
  )

  overridden = unused.set_by_schedule(task)
  if text and has_extras(task.sample_batch) and not _takes_extras(loss):
    raise ValueError(
      'These inputs are for an objective, such as @DPO or @GRPO. Bind one to '
      'train.loss_fn.'
    )
  metrics = metrics or _default_metrics(inputs, loss)
  layers = [scored(train_model, metric) for metric in metrics.values()]
  streams = [
    NamedStream('', inputs.eval_stream(n_shards)),
    *(additional_eval_streams or ()),
  ]
  eval_tasks = [
    EvalTask(stream, layers, list(metrics), eval_steps, export_prefix=name)
    for name, stream in streams
  ]
  # A callback may read a binding at any step, and a run keeps those it had.
  excused = command_line if callbacks else unused.stored(resumes and output_dir)
  callbacks = list(callbacks or ())
  if histogram_frequency:
    callbacks.append(lambda loop: Histograms(loop, histogram_frequency))
  if profile_steps:
    callbacks.append(lambda loop: Profile(loop, *profile_steps))
  if sample_prompt is not None:
    if text is None:
      raise ValueError('sample_prompt needs inputs with a tokenizer.')
    callbacks.append(
      lambda loop: Samples(
        loop,
        adapted,
        text.tokenizer,
        sample_prompt,
        eval_frequency or steps,
        leads=text.control_codes,
      )
    )

  loop = Loop(
    train_model,
    [task, *(additional_train_tasks or ())],
    eval_model,
    [*eval_tasks, *(additional_eval_tasks or ())],
    output_dir,
    checkpoint_at=_among(checkpoints_at),
    checkpoint_low_metric=checkpoint_lowest,
    checkpoint_high_metric=checkpoint_highest,
    permanent_checkpoint_at=_among(permanent_checkpoints_at),
    random_seed=random_seed,
    loss_chunk_size=loss_chunk_size,
    use_memory_efficient_trainer=use_memory_efficient_trainer,
    callbacks=callbacks,
    peak_flops=peak_flops,
    **vars(execution),
    experiment=Experiment(
      tokenizer=owner.tokenizer if (owner := text or source) else None,
      data=dict(getattr(inputs, 'identity', {})),
      model_from_gin=_gin_rebuilds(model, build, overlay),
      overlay=overlay,
      vocab_size=vocab_size,
      source=source,
      end_token=text.end_token if text else None,
      control_codes=text.control_codes if text else (),
      first_weights=first_weights,
      adapter={'scale': adapter.scale, 'held': held} if adapter else None,
      trained_length=source.trained_length if source else None,
      overridden=overridden,
      training_imports=_only_for([loss_fn, *rewards], model, train_model),
    ),
  )
  task.controls(loop.step + 1)  # A schedule may read bindings as it runs.
  later = [getattr(f, '__name__', '?') for f in rewards]
  unused.require_effect(task, overridden, command_line, excused, later)
  say(loop.describe())
  if steps > loop.step:
    verification.require_language_model(
      adapted, eval_model, task.sample_batch, is_text=text is not None
    )
    with contextlib.ExitStack() as stack:
      if isinstance(inputs, data.PreparedInputs):
        rows = sharding.own_rows(mesh, inputs.n_rows)
        stack.enter_context(inputs.reading_only(rows))
      loop.run(steps - loop.step, conclude=True)
  else:
    say(f'The run has already reached step {steps}.')
  return loop


def default_inputs() -> Callable[..., data.Inputs]:
  is_batched = config.is_bound('jaxlm.data.batcher.data_streams')
  return data.batcher if is_batched else data.text_inputs


def _takes_extras(loss: tl.Layer) -> bool:
  return any(x.has_extras for x in tree.find(loss, tl.Objective))


def _default_metrics(
  inputs: data.Inputs, objective: tl.Layer
) -> dict[str, tl.Layer]:
  if isinstance(inputs, RolloutInputs):
    return {'reward': objectives.MeanReward()}
  if _takes_extras(objective):
    return {'loss': objective}
  loss = tl.WeightedCategoryCrossEntropy
  metrics = {'loss': loss(None, 0.0), 'accuracy': tl.WeightedCategoryAccuracy()}
  if isinstance(inputs, data.TokenInputs):
    ratio = inputs.tokens_per_byte
    return metrics | ({'bits_per_byte': tl.BitsPerByte(ratio)} if ratio else {})
  return metrics | {
    'sequence_accuracy': tl.MaskedSequenceAccuracy(),
    'neg_log_perplexity': tl.Serial(loss(None, 0.0), tl.Negate()),
  }


class _SkipFirst(tl.Layer):
  def forward(self, weights: Array) -> Array:
    return weights * (self.context.positions(weights.shape[1]) > 0)


def scored(model: tl.Layer, metric: Any) -> tl.Layer:
  """A metric, or a function for one, on the tokens that a model predicts."""
  metric = metric if isinstance(metric, tl.Layer) else metric()
  if has_start_token(model):
    return metric
  layer = tl.Serial(tl.Parallel(None, None, _SkipFirst()), metric)
  if metric.pointwise or metric.is_stock:
    tree.mark_stock(layer)
  return layer


def _only_for(
  functions: Sequence[Any], model_fn: Any, model: tl.Layer
) -> list[str]:
  """The config's imports that define these, and no part of the model."""

  def modules(values: Iterable[Any]) -> set[str]:
    return {getattr(x, '__module__', '') for x in values}

  written = gin.config_str()
  own = modules(functions) & set(config.imported(written))
  if not (own := {name for name in own if not name.startswith('jaxlm.')}):
    return []
  settings = config.bindings(written).items()
  values = [v for k, v in settings if not k.endswith(('.loss_fn', '.reward'))]
  references = jax.tree.leaves(
    values, lambda x: isinstance(x, config.Reference)
  )
  referred = [
    gin.get_configurable(x.name)
    for x in references
    if isinstance(x, config.Reference) and x.sigil == '@'
  ]
  return sorted(own - modules([model_fn, *referred, *tree.layers(model)]))


def _among(steps: Collection[int] | None) -> Callable[[int], bool] | None:
  return None if steps is None else set(steps).__contains__


def _gin_rebuilds(
  model: Callable[..., Any], build: Callable[..., tl.Layer], overlay: str
) -> bool:
  """Whether the stored config gives this model; Python arguments may not."""

  def outline() -> list[tuple[str, str]]:
    return [(path, layer.name) for path, layer in tree.walk(build(mode='eval'))]

  text, expected = config.snapshot(overlay), outline()
  # A binding to a Python object is missing from the text, and so from here.
  with config.isolated():
    gin.parse_config(text)
    try:
      bound = inspect.unwrap(config.bound_model(text))
      return bound is inspect.unwrap(model) and outline() == expected
    except (TypeError, ValueError):
      return False
