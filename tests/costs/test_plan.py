"""Plans against hand counts and the compiler, and pods that are not here."""

import functools
import itertools
import logging

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from support.arrays import lm_batches
from support.commands import refuse, succeed
from support.training import LOSS, MIXED
from support.zoo import tiny_lm

from jaxlm import config, costs, models, optimizers, planning, sharding
from jaxlm import layers as tl
from jaxlm.supervised import training


@pytest.mark.parametrize(
  ('attention', 'n_kernels', 'n_seen'),
  [
    (tl.SelfAttention, 4, lambda t: t + 1),
    (
      functools.partial(tl.SelfAttention, chunk_len=8, n_chunks_before=1),
      4,
      lambda t: t + 1 - max(t // 8 - 1, 0) * 8,
    ),
    (
      functools.partial(tl.LSHSelfAttention, chunk_len=4, n_hashes=3),
      3,
      lambda t: min(max(t, 1), 2 * 4 + 3 * 4),
    ),
  ],
  ids=['dense', 'local', 'LSH'],
)
def test_flops_by_hand(attention, n_kernels, n_seen):
  vocab, d, d_ff, d_head, n_layers, n_heads, length = 11, 12, 20, 5, 2, 3, 48
  model = tl.Serial(
    models.ReformerLM(
      *(vocab, d, d_ff, d_head, d_head, n_layers, n_heads),
      attention_type=attention,
      ff_chunk_size=16,
    ),
    LOSS(),
  )
  batch = next(lm_batches(2, length))
  model.init(batch)
  weights = n_layers * (n_kernels * d * n_heads * d_head + 2 * d * d_ff)
  pairs = n_layers * n_heads * sum(map(n_seen, range(length)))
  per_row = 6 * (weights + 2 * d * vocab) * length + 12 * pairs * d_head
  assert costs.training_flops(model, batch) == 2 * per_row


@pytest.mark.slow
def test_the_log_has_an_mfu_only_for_a_known_peak(capfd):
  def run(**options):
    batches = itertools.repeat(next(lm_batches()))
    task = training.TrainTask(batches, LOSS(), optimizers.SGD())
    loop = training.Loop(tiny_lm(), task, n_devices=2, **options)
    loop.run(1)
    return loop, functools.partial(loop.history.get, 'train')

  loop, history = run()
  assert 'MFU' not in loop.describe() + capfd.readouterr().err
  loop, history = run(peak_flops=5e11)
  assert f'0.5 TFLOP/s a device: {costs.CONVENTION}' in loop.describe()
  assert '% MFU' in capfd.readouterr().err
  [(_, use)], [(_, rate)] = (
    history(f'training/{name}') for name in ('MFU', 'tokens per second')
  )
  per_token = 6 * (4 * 16 * 16 + 2 * 16 * 24 + 16 * 11) + 12 * 4.5 * 16
  assert use == pytest.approx(rate * per_token / 1e12)


def test_weights_and_slots_are_what_the_compiled_step_donates(monkeypatch):
  cpu = jax.make_mesh((1,), ('x',)).abstract_mesh.abstract_device
  monkeypatch.setitem(costs.DEVICES, 'cpu', costs.Device(cpu, 2**30, 1e11))
  config.parse(['quickstart.gin'], ['train.scan = True'])
  # For devices that are here, and so can be compiled for.
  monkeypatch.setattr(
    sharding, 'abstract_mesh', lambda *_: sharding.make_mesh(MIXED)
  )
  planned = planning.plan('cpu')
  real = planned.training.lower().compile().memory_analysis()
  assert planned.weights + planned.optimizer == pytest.approx(
    real.alias_size_in_bytes, rel=0.001
  )


def softmax_gradient(w, x):
  return jax.grad(lambda w: jax.nn.logsumexp(x @ w, 1).sum())(w)


def sum_of_products(w, x):
  def add(total, _):
    return total + x @ w, None

  return jax.lax.scan(add, 0 * (x[:, :1] + w[0]), length=5)[0][:8]


def stack_of_products(w, x):
  return jax.lax.map(lambda i: (x + i) @ w, np.arange(5.0)).sum((0, 1)) + w


@pytest.mark.parametrize(
  ('f', 'n_products'),
  [(softmax_gradient, 1), (sum_of_products, 2), (stack_of_products, 6)],
)
def test_the_estimate_counts_the_arrays_that_are_not_fused(f, n_products):
  mesh = sharding.make_mesh('data=4')
  inputs = (
    jax.ShapeDtypeStruct((8, 1024), 'f', sharding=sharding.replicated(mesh)),
    jax.ShapeDtypeStruct(
      (4096, 8), 'f', sharding=sharding.batch_sharding(mesh, (4096, 8))
    ),
  )

  def step(w, x):
    return f(w, sharding.constrain(x))

  n_bytes = costs.scratch_bytes(jax.jit(step).trace(*inputs).jaxpr, inputs, 1)
  assert 1 <= n_bytes / (n_products * 4 * 1024 * 1024) < 1.15


def test_a_gpus_usable_memory_is_what_jax_is_told_to_take(monkeypatch):
  gpu, tpu = costs.DEVICES['h100'], costs.DEVICES['tpu-v5p']
  for name in 'XLA_CLIENT_MEM_FRACTION', 'XLA_PYTHON_CLIENT_MEM_FRACTION':
    monkeypatch.delenv(name, raising=False)
  is_old = jax.__version_info__ < (0, 11)
  assert gpu.usable_fraction == (0.75 if is_old else 0.9)
  monkeypatch.setenv('XLA_CLIENT_MEM_FRACTION', '0.5')
  assert (gpu.usable_fraction, tpu.usable_fraction) == (0.5, 0.9)


def test_compiling_says_what_it_lacks(monkeypatch):
  def without_plugin(*args, **options):
    raise NotImplementedError('topology not implemented for cuda')

  monkeypatch.setattr(topologies, 'get_topology_desc', without_plugin)
  command = 'plan', 'quickstart.gin', '--compile', '--device'
  assert "pip install 'jaxlm[cuda]'" in refuse(*command, 'a100')
  assert 'works for a100, h100, h200' in refuse(*command, 'tpu-v6e')


@pytest.mark.slow
def test_the_command():
  command = 'plan', 'decoder_7b.gin', '--device', 'tpu-v6e'
  before = sum(x.nbytes for x in jax.live_arrays())
  lines = succeed(*command, '--mesh', 'fsdp=-1', '--n-devices', 2).stdout
  assert sum(x.nbytes for x in jax.live_arrays()) < before + 2**20
  facts = {line[:20].strip(): line[20:].strip() for line in lines.splitlines()}
  n = 32 * (4096 * (2 * 4096 + 2 * 1024 + 3 * 14336 + 2)) + 4096 * (2**16 + 1)
  assert facts['Weights'] == f'{n:,}'
  assert facts['weights'] == f'{4 * n / 2 / 2**30:.2f} GiB'
  assert facts['cache'].startswith(f'{32 * 2 * 1024 * 4096 * 2 / 2**20} MiB')
  assert facts['Fits'].startswith('no')
  assert 'one of tpu-v4' in refuse(*command[:3], 'tpu')
  assert '--vocab-size' in refuse('plan', 'documents.gin', *command[2:])
  assert 'does not divide among 7' in refuse(*command, '--mesh', 'data=7')


@pytest.mark.slow
@pytest.mark.parametrize(
  ('file', 'mesh', 'has_splash', 'device'),
  [
    ('decoder_7b.gin', None, True, 'tpu-v6e'),
    ('decoder_7b.gin', 'data=4,fsdp=16,model=4', True, 'tpu-v5p'),
    ('decoder_1b.gin', 'data=4,fsdp=8,model=8', True, 'tpu-v6e'),
    ('reformer_pod.gin', None, False, 'tpu-v5p'),
  ],
)
def test_pod_configs_lower_for_tpus(file, mesh, has_splash, device, caplog):
  config.parse([file])
  caplog.set_level(logging.INFO, 'jaxlm')
  with jax.default_matmul_precision(None):
    plan = planning.plan(device, mesh)
    texts = [
      step.lower(lowering_platforms=('tpu',)).as_text()
      for step in (plan.training, plan.decoding)
    ]
  assert plan.fits or mesh
  assert all('mhlo.num_partitions = 256' in text for text in texts)
  assert ('tpu_custom_call' in texts[0]) == has_splash
  assert (
    'Attention kernel: splash (on a TPU).' in caplog.messages
  ) == has_splash
  assert not [m for m in caplog.messages if 'does not divide' in m]


@pytest.mark.slow
@pytest.mark.parametrize(
  ('attention', 'n_kernels', 'n_pairs'),
  [
    # Chunks of 4 see themselves and the one before: 1..8, then 5..8 twice.
    (
      functools.partial(tl.SelfAttention, chunk_len=4, n_chunks_before=1),
      4,
      36 + 2 * 26,
    ),
    # The first sees itself, and the others at most 4 neighbours and 2 mates.
    (functools.partial(tl.LSHSelfAttention, chunk_len=2), 3, 1 + 21 + 9 * 6),
  ],
  ids=['local', 'LSH'],
)
def test_the_logged_mfu_of_sparse_attention(attention, n_kernels, n_pairs):
  model = models.ReformerLM(11, 12, 20, 5, 5, 1, 3, attention_type=attention)
  task = training.TrainTask(lm_batches(2, 16), LOSS(), optimizers.SGD())
  loop = training.Loop(model, task, n_devices=1, peak_flops=1e12)
  loop.run(1)
  [(_, use)], [(_, rate)] = (
    loop.history.get('train', f'training/{name}')
    for name in ('MFU', 'tokens per second')
  )
  weights = n_kernels * 12 * 15 + 2 * 12 * 20 + 24 * 11
  per_token = 6 * weights + 12 * 15 * n_pairs / 16
  assert use * 1e12 / rate == pytest.approx(per_token)
