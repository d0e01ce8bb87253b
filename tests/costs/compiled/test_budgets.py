"""The memory of shipped experiments on H100s, and the kernels of a block."""

import functools

import pytest
from support import compiled as gpu
from support.commands import succeed

from jaxlm import config, costs, planning

pytestmark = gpu.MARKS
goal = functools.partial(pytest.mark.xfail, strict=True, raises=AssertionError)


@functools.cache
def gpt2(scan):
  """The estimate and the compiler's bytes, for a step of 32 x 1,024 tokens."""
  bindings = 'prepared_inputs.batch_size = 32', 'train.n_microbatches = 1'
  config.parse(['gpt2_124m.gin'], [*bindings, f'train.scan = {scan}'])
  plan = planning.plan('h100', vocab_size=50257, compile=True)
  print('G', scan, plan.total, costs.compiled_bytes(plan.compiled))
  return plan.total, costs.compiled_bytes(plan.compiled)


@pytest.mark.xdist_group('gpt2')
def test_the_estimate_for_gpt2_is_near_the_compilers():
  estimate, compiled = gpt2(scan=False)
  assert estimate == pytest.approx(compiled, rel=0.15)


@pytest.mark.xdist_group('gpt2')
@goal(reason='It holds all its logits.')
def test_gpt2_trains_in_17_gb():
  _, compiled = gpt2(scan=False)
  assert compiled < 17e9


def test_the_estimate_for_scanned_gpt2_is_near_the_compilers():
  estimate, compiled = gpt2(scan=True)
  assert estimate == pytest.approx(compiled, rel=0.15)


def test_the_command_prints_the_compilers_figures():
  text = succeed('plan', 'decoder_1b.gin', '--device', 'h100', '--compile')
  print(text.stdout)
  rows = [line.split() for line in text.stdout.splitlines()]
  gib = {row[0]: float(row[1]) for row in rows if row[2:3] == ['GiB']}
  assert gib['training'] == pytest.approx(gib['memory'], rel=0.15)
  # Each of 1.24 billion weights goes each way at least once, in 2 bytes.
  assert min(gib['all-gather'], gib['reduce-scatter']) > 2.3
  assert ['Fits', 'yes,'] in [row[:2] for row in rows]


@functools.cache
def kernels_to_decode_a_block():
  return gpu.per_block(gpu.n_kernels_a_token, gpu.llama)


@pytest.mark.xdist_group('llama')
@pytest.mark.parametrize(
  'limit', [30, pytest.param(14, marks=goal(reason='It takes about 26.'))]
)
def test_the_kernels_that_decode_a_block_of_a_llama(limit):
  print('KD', kernels_to_decode_a_block())
  assert 0 < kernels_to_decode_a_block() <= limit


def test_the_kernels_that_train_a_block_of_a_llama():
  n = gpu.per_block(gpu.n_kernels_a_step, gpu.llama, (1, 2), length=128)
  print('KT', n)
  assert 0 < n <= 150
