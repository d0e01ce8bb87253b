"""Each family's steps, compiled for H100s and lowered for a TPU pod."""

import os

import jax
import pytest
from support import compiled as gpu
from support import cudnn
from support.paths import HF_FAMILIES
from support.zoo import FAMILIES

from jaxlm import costs, importers, sharding

pytestmark = gpu.MARKS
N_ROWS = 64
HF_TYPES = importers.hf.FAMILIES.keys() & set(os.listdir(HF_FAMILIES))


def weights_of(compiled):
  return jax.tree.leaves(compiled.args_info[0][0])


def larger_than(limit, instructions):
  """What collectives move, of arrays that have more than `limit` elements."""
  return [x for x in gpu.moved(instructions) if gpu.size(x[1]) > limit]


@pytest.mark.parametrize('name', FAMILIES)
def test_training_on_8_cards_gathers_no_activation(name):
  mesh = gpu.h100s('fsdp=8')
  trainer, batch = gpu.trainer_of_shapes(gpu.widened(name), mesh, N_ROWS)
  step, inputs = trainer.trace(batch), trainer.arguments(batch)
  compiled = gpu.compile_quickly(step)
  memory, donated = compiled.memory_analysis(), jax.tree.leaves(inputs[0])
  assert memory.alias_size_in_bytes == costs.bytes_per_device(donated)
  # Products this small are split, and their partial sums are not planned for.
  planned = costs.scratch_bytes(step.jaxpr, inputs, len(donated))
  assert memory.temp_size_in_bytes < 2 * planned
  # Q, K and V travel as one, and a loss gathers the 3 indices of each target.
  limit = 3 * max(*gpu.matrix_sizes(compiled), N_ROWS * gpu.LENGTH)
  assert 'all-gather' in costs.collective_bytes(compiled)
  assert larger_than(limit, costs.instructions(compiled)) == []


@pytest.mark.parametrize('name', FAMILIES)
def test_decoding_on_8_cards_moves_no_weight_or_cache(name):
  mesh = gpu.h100s('data=2,model=4')
  compiled = gpu.compile_quickly(gpu.trace_decoding(gpu.widened(name), mesh, 2))
  widest = max(n for w in weights_of(compiled) for n in w.shape)
  loop = gpu.in_decode_loop(compiled)
  assert gpu.moved(loop)
  assert larger_than(widest, loop) == []


@pytest.mark.parametrize('name', FAMILIES)
def test_decoding_on_one_card_converts_no_weight(name):
  traced = gpu.trace_decoding(gpu.widened(name), gpu.h100s())
  compiled = gpu.compile_quickly(traced)
  memory = compiled.memory_analysis()
  # Joined weights are a copy, and the sampler needs a little of its own.
  assert memory.temp_size_in_bytes < memory.argument_size_in_bytes + 2**14
  assert gpu.in_decode_loop(compiled)
  assert gpu.weight_conversions(compiled) == []


@pytest.mark.parametrize('name', FAMILIES)
def test_both_steps_lower_for_a_tpu_pod(name):
  chip = costs.DEVICES['tpu-v5p'].abstract
  mesh = sharding.abstract_mesh('data=4,fsdp=16,model=4', chip)
  for step in (
    gpu.trace_training(gpu.widened(name), mesh, n_rows=N_ROWS),
    gpu.trace_decoding(gpu.widened(name), mesh, N_ROWS),
  ):
    with jax.default_matmul_precision(None):
      text = step.lower(lowering_platforms=('tpu',)).as_text()
    assert 'mhlo.num_partitions = 256' in text


@pytest.mark.parametrize('name', sorted(HF_TYPES))
def test_an_imported_model_decodes_on_one_card(name):
  model_fn = importers.find(HF_FAMILIES / name / 'checkpoint').model_fn()
  compiled = gpu.compile_quickly(gpu.trace_decoding(model_fn, gpu.h100s()))
  assert gpu.in_decode_loop(compiled)
  assert gpu.weight_conversions(compiled) == []


@pytest.mark.parametrize('mesh', ['data=1', 'fsdp=4,model=2'])
def test_cudnn_attention_lowers_with_its_gradient(mesh, monkeypatch):
  mesh = gpu.h100s(mesh)
  cudnn.pretend_h100(monkeypatch)
  text = gpu.trace_training(gpu.widened('modern'), mesh).lower().as_text()
  assert '__cudnn$fmhaSoftmax' in text.replace('SoftmaxBackward', '')
  assert '__cudnn$fmhaSoftmaxBackward' in text
