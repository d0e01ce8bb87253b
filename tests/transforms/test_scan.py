"""Scan, remat and a loss in chunks change no update and no checkpoint."""

import copy
import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from support.arrays import (
  assert_close,
  assert_same,
  floats,
  ids,
  lm_batches,
  ready,
)
from support.sweeps import covering, sweep
from support.training import KEY, LOSS, MIXED, three_steps, trainer_for
from support.zoo import MODELS, decoder, lsh

from jaxlm import layers as tl
from jaxlm import optimizers
from jaxlm.core import tree
from jaxlm.optimizers.trainers import blocks
from jaxlm.supervised import training
from jaxlm.training.trainer_lib import scored
from jaxlm.transforms import repeating
from jaxlm.transforms.scan_layer import Scanned

DEEP = dict(n_encoder_layers=2, n_decoder_layers=3)
noisy = functools.partial(
  decoder, n_layers=3, dropout=0.2, attention_dropout=0.2, zero_init=False
)


def own_blocks(mode):
  def block(i):
    norm = tl.BatchNorm((0, 1), momentum=0.5, mode=mode)
    scale = 2.0 if i == 3 else 1.0
    layers = norm, tl.Dense(8), tl.Fn('Scale', lambda x: scale * x)
    return tl.Serial(tl.Residual(layers), name=f'part_{i}')

  return tl.Serial(tl.Embedding(12, 8), [*map(block, range(4))], tl.Dense(12))


# The model, and what the log says of it.
CASES = {
  'decoder': (noisy, '3 blocks run in a loop of 3'),
  'own blocks': (own_blocks, '3 blocks run in a loop of 3'),
  'Reformer': (
    functools.partial(
      MODELS['LSH'], n_layers=2, attention_type=lsh(), ff_chunk_size=64
    ),
    '2 blocks run in a loop of 2',
  ),
  'cycle': (
    functools.partial(noisy, n_layers=5, window=(3, None), start_token=False),
    '4 blocks run in a loop of 2',
  ),
  'translator': (
    functools.partial(MODELS['Transformer'], **DEEP),
    'of 2 turns, and 3 blocks',
  ),
  'reversible translator': (
    functools.partial(MODELS['Reformer'], **DEEP),
    'of 2 turns, and 3 blocks',
  ),
  'Terraformer': (
    functools.partial(MODELS['sparse Terraformer'], **DEEP),
    'of 2 turns, and 3 blocks',
  ),
  'sparse': (
    functools.partial(MODELS['ConfigurableTransformerLM'], n_layers=4),
    '4 blocks run in a loop of 2',
  ),
  'T5': (functools.partial(MODELS['T5'], **DEEP), 'of 2 turns, and 3 blocks'),
  'hybrid': (
    functools.partial(
      decoder,
      n_layers=4,
      attention=[
        functools.partial(tl.GatedDeltaNet, epsilon=0.01),
        functools.partial(tl.Mamba2, d_state=4, d_head=8, epsilon=0.01),
      ],
      max_len=2048,
      zero_init=False,
    ),
    '4 blocks run in a loop of 2',
  ),
  'like DeepSeek': (
    functools.partial(MODELS['like DeepSeek'], n_layers=2),
    '2 blocks run in a loop of 2',
  ),
  'RNN': (MODELS['RNNLM'], 'No blocks'),
}
PAIRS = covering(
  CASES, ['data=1'], *((name, MIXED) for name in ('cycle', 'Reformer'))
)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def plain(name):
  return three_steps(CASES[name][0], 'data=1')


@pytest.mark.parametrize(('name', 'mesh'), sweep(PAIRS, ('decoder', 'data=1')))
def test_scan_with_dropout(name, mesh):
  model_fn, news = CASES[name]
  assert news in trainer_for(model_fn, mesh, scan=True)[0].describe()
  assert_close(three_steps(model_fn, mesh, scan=True), plain(name))


@pytest.mark.parametrize(
  ('name', 'remat', 'scan'),
  [
    ('decoder', 'full', True),
    slow('own blocks', 'matmuls', False),
    slow('sparse', 'full', False),
    slow('T5', 'full', True),
    slow('translator', jax.checkpoint_policies.dots_saveable, True),
  ],
)
def test_remat(name, remat, scan):
  assert_close(
    three_steps(CASES[name][0], 'data=1', remat=remat, scan=scan), plain(name)
  )


def test_a_part_whose_weights_cancel_still_counts():
  signs = np.float32([[1], [2], [-1], [-2]]).repeat(2, 0).repeat(16, 1)
  signs[0, 0] = 3
  batch = ids(8, 16), ids(8, 16, seed=1), signs

  def step(join=tl.Serial, **options):
    layers = [tl.Serial(tl.Embedding(12, 8), tl.Dense(12)), LOSS()]
    ready(tl.Serial(layers), batch)
    trainer = optimizers.Trainer(
      join(layers), optimizers.SGD(0.1), 1, **options
    )
    return trainer.one_step(batch, KEY)[0], layers[0].weights

  assert_close(step(n_microbatches=2), step())
  assert_close(step(lambda layers: blocks.chunk_loss(layers, 16)), step())


def frozen_block():
  def labels(weights):
    return {name: name.startswith('block_1') for name in weights}

  rules = {True: optax.set_to_zero(), False: optax.adam(0.01, eps=1e-3)}
  return optax.chain(
    optax.clip_by_global_norm(0.1), optax.partition(rules, labels)
  )


@pytest.mark.slow
@pytest.mark.parametrize(
  'make',
  [
    lambda: optimizers.Adafactor(clip_grad_norm=0.1),
    lambda: optimizers.Muon(dtype='float32'),
    frozen_block,
    lambda: optimizers.SM3(second_moment_averaging=0.9),
    lambda: optimizers.AdamW(0.01, 0.5, decay_vectors=False, eps=1e-3),
    lambda: optimizers.Muon(adam_weights='head|block_1', dtype='float32'),
  ],
)
def test_an_optimizer_sees_one_block_at_a_time(make):
  results = []
  for scan in (False, True):
    model_fn = functools.partial(decoder, n_layers=2, zero_init=False)
    trainer, batch = trainer_for(model_fn, 'data=1', make(), scan=scan)
    for step in range(2):
      trainer.one_step(batch, KEY, step)
    results.append((trainer.model_with_loss.weights, trainer.slots))
  assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])
  assert_close(*results)


@pytest.mark.slow
def test_the_blocks_still_hold_the_weights():
  trainer, batch = trainer_for(own_blocks, 'data=1', scan=True)
  model = trainer.model_with_loss
  trainer.one_step(batch, KEY)
  kept = model.weights, model.state
  copies, twin = jax.device_get(kept), copy.deepcopy(model)
  first = trainer.one_step(batch, KEY)[0]
  assert_same(kept, copies)
  assert_same((twin.weights, twin.state), copies)
  model.weights, model.state = kept
  assert trainer.one_step(batch, KEY)[0] == first
  dense = model.sublayers[0].sublayers[2]
  dense.weights = jax.tree.map(np.zeros_like, dense.weights)
  expected, _ = model.pure_fn(batch, model.weights, model.state, None)
  assert_close(trainer.one_step(batch, KEY)[0], expected)


@pytest.mark.slow
def test_a_run_resumes_with_or_without_scan(tmp_path):
  def run(folder, n_steps, **options):
    optimizer = optimizers.Adam(0.01, eps=1e-3)
    loop = training.Loop(
      noisy(mode='train'),
      training.TrainTask(lm_batches(), LOSS(), optimizer),
      noisy(mode='eval'),
      training.EvalTask([next(lm_batches())], [LOSS()]),
      folder,
      n_devices=1,
      **options,
    )
    loop.run(n_steps, conclude=True)
    return loop.eval_model.weights, [*loop.run_evals().values()]

  run(tmp_path, 1)
  run(tmp_path, 2, scan=True, loss_chunk_size=16)
  assert_close(run(tmp_path, 1), run(None, 4))


def test_blocks_that_narrow_the_stream():
  def model_fn(mode):
    layers = [tl.Serial(tl.Dense(8), name=f'layer_{i}') for i in range(3)]
    return tl.Serial(tl.Embedding(12, 8), layers, tl.Dense(12))

  options = [dict(compute_dtype='bfloat16', scan=s) for s in (False, True)]
  assert_close(*(three_steps(model_fn, 'data=1', **o) for o in options), 2e-3)


def test_a_loss_in_chunks_keeps_the_names():
  model = tl.Serial(
    tl.Embedding(11, 4), tl.Dense(11), tl.LogSoftmax(), name='LM'
  )
  chunked = blocks.chunk_loss([model, tl.CrossEntropyLoss()], 16)
  chunked.init(next(lm_batches()))
  assert [*tl.named(chunked)] == [*tl.named(model)]


def test_a_program_is_as_long_for_any_depth():
  def n_lines(n_layers):
    model_fn = functools.partial(decoder, n_layers=n_layers)
    trainer, batch = trainer_for(
      model_fn, 'data=1', optimizers.Adam(), scan=True
    )
    return trainer.trace(batch).lower().as_text().count('\n')

  assert n_lines(12) < 1.01 * n_lines(4)


@pytest.mark.slow
def test_remat_lowers_compiled_memory():
  def scratch(remat):
    model_fn = functools.partial(decoder, n_layers=8, max_len=128)
    trainer, batch = trainer_for(
      model_fn, 'data=1', length=128, scan=True, remat=remat
    )
    compiled = trainer.trace(batch).lower().compile()
    return compiled.memory_analysis().temp_size_in_bytes

  sizes = [*map(scratch, ('full', 'matmuls', None))]
  assert all(a < 0.9 * b for a, b in itertools.pairwise(sizes))


@pytest.mark.parametrize('name', sweep(['like GPT-2', 'like CTRL']))
def test_a_loss_in_chunks_never_has_all_the_logits(name):
  def build(**options):
    model = MODELS[name](vocab_size=77, n_layers=1)
    batches, loss = [next(lm_batches(8, 18))], scored(model, LOSS)
    task = training.TrainTask(itertools.cycle(batches), loss, optimizers.SGD())
    evals = training.EvalTask(batches, [loss])
    loop = training.Loop(model, task, None, evals, n_devices=1, **options)
    loop.run(1)
    evaluator, batch = loop._evaluators[0], batches[0]
    programs = (
      loop._trainers[0].trace(batch),
      evaluator._run.trace(evaluator.values(), batch, KEY),
    )
    has_all = ['[8,18,77]' in str(program.jaxpr) for program in programs]
    return has_all, (loop.model.weights, [*loop.run_evals().values()])

  (plainly, expected), (in_chunks, actual) = build(), build(loss_chunk_size=32)
  assert (plainly, in_chunks) == ([True, True], [False, False])
  assert_close(actual, expected)


def serial_block(i, width=4):
  residual = tl.Residual(tl.Dense(width), name='mlp')
  return tl.Serial(residual, tl.Relu(), tl.Dense(width), name=f'block_{i}')


class Holder(tl.Layer):
  def __init__(self, declares):
    super().__init__(sublayers=[tl.Serial(serial_block(0), serial_block(1))])
    self.only_calls_sublayers = declares

  def forward(self, x):
    return self.sublayers[0](x)


def stage(name):
  return tl.Serial(serial_block(0), serial_block(1), name=name)


@pytest.mark.parametrize(
  ('make', 'n_loops', 'n_blocks'),
  [
    (lambda: [stage('lower'), stage('upper')], 2, 4),
    (
      lambda: tl.Serial(
        [tl.Residual(serial_block(i)) for i in range(3)], name='trunk'
      ),
      0,
      3,
    ),
    (lambda: [tl.Serial(tl.Dense(n), name=f'block_{n}') for n in (5, 6)], 0, 2),
    (lambda: Holder(declares=True), 1, 2),
    (lambda: Holder(declares=False), 0, 0),
  ],
)
def test_which_serials_are_blocks(make, n_loops, n_blocks):
  model = ready(tl.Serial(make()), floats(2, 4))
  assert len(tree.find(repeating.rewrite(model, scan=True), Scanned)) == n_loops
  rewritten = repeating.rewrite(model, remat='full')
  assert len(tree.find(rewritten, repeating._Remat)) == n_blocks
