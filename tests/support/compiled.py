"""Steps compiled for H100s that are not here, and questions about them."""

import functools
import importlib.util
import math

import jax
import pytest
from support.training import LOSS
from support.zoo import MODELS

from jaxlm import costs, models, optimizers, planning, shapes
from jaxlm import layers as tl
from jaxlm.decoding import batches

# Without the plugin these tests are skipped, which `--strict-skips` refuses.
MARKS = [
  pytest.mark.gpu_compile,
  pytest.mark.skipif(
    not importlib.util.find_spec('jax_cuda13_plugin'),
    reason='It needs jaxlm[cuda].',
  ),
]
# With a factor of 5, so that no cache has the size of a weight.
LENGTH = 160
_WIDTHS = dict(
  vocab_size=1024,
  input_vocab_size=1536,
  d_model=256,
  d_ff=768,
  n_heads=8,
  d_attention_key=32,
  d_attention_value=32,
  max_len=LENGTH,
  pos_axial_shape=(10, 16),
  pos_d_axial_embs=(64, 192),
)
# These leave the program as it is, and only make its machine code sooner.
_QUICK = dict(
  xla_backend_optimization_level=0, xla_gpu_disable_gpuasm_optimizations=True
)

llama = functools.partial(
  models.DecoderLM, 4096, 1024, 2816, n_heads=16, n_kv_heads=4, max_len=LENGTH
)


def widened(name):
  """A model of the zoo, at realistic widths where it takes them by keyword."""
  if name == 'RNNLM':
    return functools.partial(models.RNNLM, 1024, 256)
  given = getattr(MODELS[name], 'keywords', {})
  wider = {key: _WIDTHS[key] for key in given.keys() & _WIDTHS.keys()}
  if 'n_encoder_layers' in given:
    wider['dropout'] = 0.0  # It is slow to compile; the Reformers keep it.
  return functools.partial(MODELS[name], **wider)


def h100s(mesh=None):
  """A mesh that compiles, such as 'fsdp=8'; by default, of one card."""
  return costs.compile_only_mesh('h100', mesh)


def compile_quickly(traced):
  return costs.compile_trace(traced, **_QUICK)


def trainer_of_shapes(model_fn, mesh, n_rows=64, length=LENGTH, **options):
  """A Trainer with Adam in bfloat16 and no arrays, and a batch to trace."""
  model = tl.Serial(model_fn(mode='train'), LOSS())
  ids = shapes.ShapeDtype((n_rows, length), 'int32')
  batch = ids, ids, shapes.ShapeDtype(ids.shape, 'float32')
  planning.init_shapes(model, batch)
  options = dict(mesh=mesh, compute_dtype='bfloat16') | options
  return optimizers.Trainer(model, optimizers.Adam(), **options), batch


def trace_training(model_fn, mesh, **options):
  trainer, batch = trainer_of_shapes(model_fn, mesh, **options)
  return trainer.trace(batch)


def trace_decoding(model_fn, mesh, n_rows=1):
  """The loop that samples in bfloat16."""
  model = model_fn(mode='predict')
  return planning.trace_decoding(model, mesh, n_rows, 'bfloat16')[0]


def in_decode_loop(compiled):
  """The instructions that run for each token."""
  return [x for x in costs.instructions(compiled) if x.trips[:1] == (None,)]


def n_kernels_a_token(model_fn, mesh=None, n_rows=1):
  compiled = compile_quickly(trace_decoding(model_fn, h100s(mesh), n_rows))
  a_turn = sum(x.n_runs for x in in_decode_loop(compiled) if x.is_kernel)
  return a_turn / batches.STRIDES['gpu']


def n_kernels_a_step(model_fn, mesh=None, **options):
  compiled = compile_quickly(trace_training(model_fn, h100s(mesh), **options))
  return costs.kernel_counts(compiled).total()


def per_block(count, model_fn, depths=(2, 4), **options):
  """What a block adds to a count, such as `n_kernels_a_token`."""
  few, many = (
    count(functools.partial(model_fn, n_layers=n), **options) for n in depths
  )
  return (many - few) / (depths[1] - depths[0])


def size(array):
  return math.prod(array.shape)


def matrix_sizes(compiled):
  """The sizes of the matrices in a step's first argument, the weights."""
  arrays = jax.tree.leaves(compiled.args_info[0][0])
  return {size(x) for x in arrays if sum(n > 1 for n in x.shape) > 1}


def weight_conversions(compiled):
  """The weights that one card's decode loop converts whole at every token.

  A kernel does so if it reads the weight in float32, and so twice the bytes
  that it uses, or if it stores a copy. Widening in registers is free.
  """
  # A smaller matrix may have the size of an activation.
  sizes = {n for n in matrix_sizes(compiled) if n >= 4096}
  caches = {x.shape for x in jax.tree.leaves(compiled.args_info[0][1])}
  found, wasted = [], []
  for each in in_decode_loop(compiled):
    if not each.is_fused:  # A fusion's instructions follow it.
      weights = (
        x for x in each.operands if size(x) in sizes and x.shape not in caches
      )
      is_copy = len({*map(size, each.operands + each.results)}) == 1
      wasted = [x for x in weights if x.dtype == 'f32' or is_copy]
    if each.opcode == 'convert':
      found += [x for x in wasted if size(x) <= size(each.results[0])]
      wasted = [x for x in wasted if size(x) > size(each.results[0])]
  return found


def moved(instructions):
  """(kind, array) for each whole array that a collective moves."""
  return [
    (each.opcode, array)
    for each in instructions
    if each.opcode in costs.COLLECTIVES
    for array in (*each.operands, *each.results)
  ]
