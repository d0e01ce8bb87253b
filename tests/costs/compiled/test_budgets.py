"""The memory of shipped experiments on H100s, and the kernels of a block."""

import functools

import pytest
from support import compiled as gpu
from support.commands import succeed

from jaxlm import config, costs, models, optimizers, planning, shapes, training
from jaxlm import layers as tl

pytestmark = gpu.MARKS


@functools.cache
def gpt2():
  """The estimate and the compiler's bytes, for a step of 32 x 1,024 tokens."""
  bindings = ['prepared_inputs.batch_size = 32', 'train.n_microbatches = 1']
  config.parse(['gpt2_124m.gin'], bindings)
  plan = planning.plan('h100', vocab_size=50257, compile=True)
  return plan.total, costs.compiled_bytes(plan.compiled)


@pytest.mark.xdist_group('gpt2')
def test_the_estimate_for_gpt2_is_near_the_compilers():
  estimate, compiled = gpt2()
  assert estimate == pytest.approx(compiled, rel=0.15)


@pytest.mark.xdist_group('gpt2')
def test_gpt2_trains_in_17_gb():
  _, compiled = gpt2()
  assert compiled < 17e9


def test_the_command_prints_the_compilers_figures():
  text = succeed('plan', 'decoder_1b.gin', '--device', 'h100', '--compile')
  rows = [line.split() for line in text.stdout.splitlines()]
  gib = {row[0]: float(row[1]) for row in rows if row[2:3] == ['GiB']}
  assert gib['training'] == pytest.approx(gib['memory'], rel=0.15)
  # Each of 1.24 billion weights goes each way at least once, in 2 bytes.
  assert min(gib['all-gather'], gib['reduce-scatter']) > 2.3
  assert ['Fits', 'yes,'] in [row[:2] for row in rows]


def test_a_block_of_a_llama_decodes_in_14_kernels():
  assert 0 < gpu.per_block(gpu.n_kernels_a_token, gpu.llama) <= 14


def test_a_block_of_a_llama_trains_in_100_kernels():
  n = gpu.per_block(gpu.n_kernels_a_step, gpu.llama, (1, 2), length=128)
  assert 0 < n <= 100


def test_a_grpo_step_with_lora_holds_few_of_its_logits():
  model_fn = functools.partial(
    models.DecoderLM, 2**17, 256, n_layers=2, max_len=256
  )
  rollouts = training.Rollouts(
    model_fn, 'byte', [{'prompt': 'x' * 192}], n_prompts=32
  )
  whole = tl.Serial(training.LoRA()(model_fn(mode='eval')), training.GRPO())
  batch = shapes.signature(rollouts.sample_batch)
  planning.init_shapes(whole, batch)
  trainer = optimizers.Trainer(
    whole,
    optimizers.Adam(),
    mesh=gpu.h100s('fsdp=2'),
    compute_dtype='bfloat16',
    scan=True,
    remat='full',
    trainable='*.lora_*',
  )
  compiled = gpu.compile_quickly(trainer.trace(batch))
  all_logits = 256 * 256 * 2**17 * 4 // 2  # Bytes on each device.
  assert costs.compiled_bytes(compiled) < all_logits / 3
