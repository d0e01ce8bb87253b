"""What an experiment would cost on some devices, from shapes alone."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gin
import jax
import jax.numpy as jnp
import numpy as np

from jaxlm import config, costs, data, optimizers, shapes, sharding
from jaxlm import layers as tl
from jaxlm.core import binding, passes, placement
from jaxlm.costs.devices import GIB
from jaxlm.data.corpora.token_windows import require_sizes
from jaxlm.decoding import batches, checks, sampling, steps
from jaxlm.kernels import hardware
from jaxlm.optimizers.trainers import blocks
from jaxlm.optimizers.trainers.execution import unpack
from jaxlm.shapes import Tree
from jaxlm.training import trainer_lib
from jaxlm.training.loop_parts import needs_reference


@dataclasses.dataclass(frozen=True)
class Plan:
  """Sizes are bytes on one device.

  Attributes:
    mesh: Of abstract devices, or of ones that only compile.
    device: What they are.
    n_weights: In all.
    n_tokens: In a batch.
    flops: Of a step, by `costs.CONVENTION`.
    weights: With any state.
    optimizer: Its slots.
    activations: An estimate, which includes gradients and the batch.
    saving: The copy that a checkpoint makes of stacked arrays, between steps.
    cache: To decode a row for each share of the batch, at full length.
    training: The traced step, to lower or compile.
    decoding: The traced decode loop; None if the model has no such thing.
    compiled: The compiled training step, if that was asked for.
  """

  mesh: Any
  device: costs.Device
  n_weights: int
  n_tokens: int
  flops: int
  weights: int
  optimizer: int
  activations: int
  saving: int
  cache: int
  training: Any
  decoding: Any
  compiled: jax.stages.Compiled | None = None

  @property
  def total(self) -> int:
    """The estimated memory of training."""
    return self.weights + self.optimizer + max(self.activations, self.saving)

  @property
  def fits(self) -> bool:
    """Whether training fits, by the compiler if it ran, or by the estimate."""
    needed = self.total
    if self.compiled is not None:
      saving = self.weights + self.optimizer + self.saving
      needed = max(costs.compiled_bytes(self.compiled), saving)
    return needed <= self.device.usable_fraction * self.device.memory

  def __str__(self) -> str:
    seconds = self.flops / self.mesh.size / self.device.flops
    share = self.device.usable_fraction
    room = f'{share:.0%} of {self.device.memory // GIB} GiB'
    lines = {
      'Devices': sharding.describe(self.mesh),
      'Weights': f'{self.n_weights:,}',
      'Tokens a step': f'{self.n_tokens:,}',
      'FLOPs a token': f'{self.flops // self.n_tokens:,}',
      'A step at 40% MFU': f'{seconds / 0.4:.3g} s',
      'Memory per device': '',
      '  weights': _size(self.weights),
      '  optimizer': _size(self.optimizer),
      '  activations': f'{_size(self.activations)}  estimated, with gradients',
      '  saving': self.saving and f'{_size(self.saving)}  between steps',
      '  training': _size(self.total),
      '  cache': self.cache and f'{_size(self.cache)}  to decode one full row',
      **({} if self.compiled is None else _compiled_lines(self.compiled)),
      'Fits': f'{"yes, in" if self.fits else "no, over"} {room}',
    }
    rows = (f'{k:20} {v}'.rstrip() for k, v in lines.items() if v != 0)
    return '\n'.join([*rows, f'FLOPs are {costs.CONVENTION}.'])


def _size(n_bytes: int) -> str:
  if n_bytes >= GIB:
    return f'{n_bytes / GIB:9,.2f} GiB'
  return f'{n_bytes / 2**20:9,.1f} MiB'


def _compiled_lines(compiled: jax.stages.Compiled) -> dict[str, str]:
  """The rows of a printed plan that come from the compiler."""
  moved = costs.collective_bytes(compiled)
  return {
    'By the compiler': 'with blockwise attention in place of cuDNN',
    '  memory': f'{_size(costs.compiled_bytes(compiled))}  to train',
    **{f'  {kind}': f'{_size(n)}  a step' for kind, n in moved.items()},
  }


def plan(
  device: str,
  mesh: sharding.MeshLike = None,
  n_devices: int | None = None,
  vocab_size: int | None = None,
  compile: bool = False,
) -> Plan:
  """Plans what `train` would do under gin's bindings.

  Args:
    device: A key of `costs.DEVICES`.
    mesh: In place of `train.mesh`.
    n_devices: For a mesh that has a size of -1, or for none.
    vocab_size: For `@tokenizer_vocab_size()`, if there are no data to ask.
    compile: Whether to compile the training step too. That takes a GPU as
      `device`, and `jaxlm[cuda]`, but no card.
  """
  if device not in costs.DEVICES:
    raise ValueError(
      f'device is one of {", ".join(costs.DEVICES)}: {device!r}.'
    )
  own = _arguments(trainer_lib.train)
  if own['model'] is None:
    raise ValueError('A plan needs a config that binds train.model.')
  if own['use_memory_efficient_trainer'] or own['n_weights_shards'] != 1:
    raise ValueError(
      'A plan takes a mesh, and neither use_memory_efficient_trainer nor '
      'n_weights_shards.'
    )
  target = costs.DEVICES[device]
  mesh = sharding.abstract_mesh(mesh or own['mesh'], target.abstract, n_devices)
  if compile:
    mesh = costs.compile_only_mesh(device, mesh)
  inputs = own['inputs'] or trainer_lib.default_inputs()
  batch, found = _batch(inputs, sharding.n_batch_shards(mesh))
  build = config.with_vocab_size(own['model'], vocab_size or found)
  model = build(mode='train')
  loss = trainer_lib.scored(model, own['loss_fn'])
  if own['adapter'] or needs_reference(loss):
    raise ValueError('A plan does not cover an adapter or a reference model.')
  whole = blocks.chunk_loss([model, loss], own['loss_chunk_size'])
  stack, _ = unpack(batch, tl.Context())
  init_shapes(whole, stack)
  placement.log_replicated(whole, mesh)

  optimizer, dtype = own['optimizer'], own['compute_dtype']
  dtype = 'bfloat16' if dtype == 'auto' else dtype
  kernel = own['attention_kernel']
  platform = target.abstract.platform
  asks_for_cudnn = (kernel, platform, dtype) == ('cudnn', 'gpu', 'bfloat16')
  if asks_for_cudnn or (compile and kernel is None):
    kernel = 'blockwise'  # It needs no driver, and about as much memory.
  trainer = optimizers.Trainer(
    whole,
    optimizer() if callable(optimizer) else optimizer,
    mesh=mesh,
    compute_dtype=dtype,
    attention_kernel=kernel,
    **{
      name: own[name]
      for name in ('n_microbatches', 'scan', 'remat', 'trainable')
    },
  )
  step, inputs = trainer.trace(batch), trainer.arguments(batch)
  (*values, slots), rows, frozen, *_ = inputs
  scratch = costs.scratch_bytes(
    step.jaxpr, inputs, len(jax.tree.leaves(inputs[0]))
  )

  decoder, decoding, cache = build(mode='predict'), None, 0
  if checks.has_shift(decoder):
    n_rows = sharding.n_batch_shards(mesh)
    decoding, cache = trace_decoding(decoder, mesh, n_rows, dtype)
  return Plan(
    mesh,
    target,
    tl.n_weights(model),
    int(np.prod(stack[min(1, len(stack) - 1)].shape[:2])),
    costs.training_flops(whole, stack),
    costs.bytes_per_device((values, frozen)),
    costs.bytes_per_device(slots),
    scratch + costs.bytes_per_device(rows),
    costs.bytes_per_device((inputs[0], frozen)) if own['scan'] else 0,
    cache,
    step,
    decoding,
    costs.compile_trace(step) if compile else None,
  )


def _arguments(function: Callable[..., Any]) -> dict[str, Any]:
  parameters = inspect.signature(function).parameters
  defaults = {name: each.default for name, each in parameters.items()}
  return defaults | gin.get_bindings(function)


def _batch(inputs: Any, n_shards: int) -> tuple[Tree, int | None]:
  """A batch's shapes, and the size of any tokenizer."""
  if callable(inputs) and inspect.unwrap(inputs) is inspect.unwrap(
    data.prepared_inputs
  ):
    own = _arguments(data.prepared_inputs)
    if not own['data']:
      require_sizes(own['held_out'], own['batch_size'], own['length'])
      ids, weights = (
        shapes.ShapeDtype((own['batch_size'], own['length']), dtype)
        for dtype in ('int32', 'float32')
      )
      packed = data.Packed(ids, ids, weights, ids)
      return packed if own['isolate'] else packed[:3], None
  inputs = inputs() if callable(inputs) else inputs
  batch = shapes.signature(next(iter(inputs.train_stream(n_shards))))
  has_text = isinstance(inputs, data.TokenInputs)
  return (
    tuple(batch) if isinstance(batch, list) else batch,
    inputs.tokenizer.vocab_size if has_text else None,
  )


def init_shapes(model: tl.Layer, inputs: Tree) -> None:
  """Gives a model shapes in place of weights and state."""

  def draw() -> Tree:
    with passes.scratch():
      return model.init(inputs)

  model.weights, model.state = jax.eval_shape(draw)


def trace_decoding(
  model: tl.Layer, mesh: Any, n_rows: int, dtype: Any = 'float32'
) -> tuple[Any, int]:
  """The loop that a predict-mode model samples in, and its cache's bytes.

  In bfloat16 its matrices are held in that, as those of a loaded model are.
  """
  shape: Any = jax.ShapeDtypeStruct
  ids, longest = shape((n_rows, 1), 'int32'), tl.max_len(model) or 1
  source = shape((n_rows, longest), 'int32') if model.n_in > 1 else None
  init_shapes(model, ids if source is None else (source, ids))
  context = tl.Context(dtype=hardware.compute_dtype(dtype))
  if context.dtype == jnp.bfloat16:
    model.weights = jax.tree.map(
      lambda w: shape(w.shape, context.dtype if w.ndim > 1 else w.dtype),
      model.weights,
    )
  platform = mesh.abstract_mesh.abstract_device.platform
  places = list(placement.shardings(model, mesh).values())
  weights = binding.at_places(
    model.weights, jax.tree.unflatten(jax.tree.structure(model.weights), places)
  )
  logits, state, _ = jax.eval_shape(
    functools.partial(steps.prefill, model),
    weights,
    model.state,
    ids,
    source,
    context,
  )

  def laid_out(tree: Tree) -> Tree:
    def place(x: Any) -> Any:
      split = sharding.head_sharding if x.ndim > 3 else sharding.batch_sharding
      return split(mesh, x.shape)

    tree = shapes.abstract(tree)
    return binding.at_places(tree, jax.tree.map(place, tree))

  def loop(
    weights: Tree, start: steps.Carry, source: Any, rules: steps.SamplingConfig
  ) -> Tree:
    feed = steps.feeder(model, weights, source, context)
    stride = batches.STRIDES[platform]
    return steps.sample(feed, start, rules, jnp.int32(16), 16, stride=stride)

  vocab = shape(logits.shape[1:], bool)
  progress = steps.SamplingState(
    shape((n_rows, 2), 'uint32'),
    shape(logits.shape, bool),
    shape((n_rows,), 'int32'),
  )
  start = laid_out((state, steps.Sampled(ids), progress))
  rules = shapes.abstract(
    steps.SamplingConfig(sampling.Sampling(), vocab, vocab)
  )
  program = hardware.jit(loop, mesh=mesh, donate_argnums=1)
  traced = program.trace(weights, start, laid_out(source), rules)
  return traced, costs.bytes_per_device(start[0])
