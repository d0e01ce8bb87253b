"""Agreement with recordings of Trax 1.4.1."""

import functools
import inspect
import itertools
import json

import jax
import numpy as np
import pytest
from support import trax_programs
from support.arrays import assert_close
from support.paths import GOLDEN, SHARED
from support.skips import need_shared

import jaxlm
from jaxlm import layers as tl
from jaxlm import optimizers
from jaxlm.supervised import decoding, lr_schedules, training


def read(folder):
  return json.loads((folder / 'case.json').read_text()), np.load(
    folder / 'io.npz'
  )


def arguments(kwargs):
  def value(x):
    if isinstance(x, dict):
      return functools.partial(
        getattr(tl, x['layer']), **arguments(x['kwargs'])
      )
    return tuple(x) if isinstance(x, list) else x

  return {name: value(x) for name, x in kwargs.items()}


def build(case, mode):
  make = getattr(getattr(jaxlm, case['module']), case['constructor'])
  takes_mode = 'mode' in inspect.signature(make).parameters
  return make(
    **arguments(case['kwargs']), **{'mode': mode} if takes_mode else {}
  )


def outputs(model, io):
  inputs = tuple(io[f'input_{i}'] for i in range(model.n_in))
  return jax.tree.leaves(tl.Accelerate([model])(inputs))[0]


@pytest.mark.accelerator
@pytest.mark.filterwarnings('ignore:Trax trained these weights')
@pytest.mark.parametrize(
  'name',
  sorted(
    {path.parent.name for path in GOLDEN.glob('*/model.pkl.gz')} - {'reformer'}
  ),
)
def test_models(name):
  case, io = read(GOLDEN / name)
  model = build(case, 'eval')
  model.init_from_file(GOLDEN / name / 'model.pkl.gz')
  # Trax's encoder averages over padding, and ours does not.
  rows = io['input_0'].all(1) if name == 'transformer_encoder' else ...
  assert_close(outputs(model, io)[rows], io['output_0'][rows], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('name', 'warning'),
  [
    ('reformer_lm_lsh_one_chunk', 'after 8 positions'),
    ('terraformer_pure_lsh_one_chunk', 'after 14 positions'),
  ],
)
def test_weights_that_trax_used_otherwise_load_with_a_warning(name, warning):
  case, _ = read(GOLDEN / name)
  model = build(case, 'eval')
  with pytest.warns(UserWarning, match=warning):
    model.init_from_file(GOLDEN / name / 'model.pkl.gz')
  shapes = [list(weight.shape) for weight in tl.named(model).values()]
  assert shapes == case['flat_weight_shapes']


@pytest.mark.slow
@pytest.mark.parametrize('name', ['transformerlm', 'transformer'])
@pytest.mark.parametrize('mode', ['predict', 'eval'])
def test_trained_checkpoints_decode(name, mode):
  folder = need_shared(SHARED / 'golden' / 'trax' / f'trained_{name}_copy')
  case, io = read(folder)
  model = build(case, mode)
  model.init_from_file(folder / 'model.pkl.gz', weights_only=True)
  tokens = decoding.autoregressive_sample(
    model, io['decode_inputs'], 4, **case['decode'], eval_mode=mode == 'eval'
  )
  np.testing.assert_array_equal(tokens, io['decode_outputs'])


@pytest.mark.parametrize('name', ['Adafactor', 'Adam', 'SM3'])
def test_optimizer_updates(name):
  case, io = read(GOLDEN / 'optimizers')
  optimizer = getattr(optimizers, name)()
  weights = tuple(io[f'weights_{i}'] for i in range(3))
  slots, params = optimizer.tree_init(weights)
  for step in case['steps']:
    grads = tuple(io[f'grads_{i}'][step] for i in range(3))
    expected = tuple(io[f'{name}_weights_{i}'][step] for i in range(3))
    new, slots, _ = optimizer.tree_update(step, grads, weights, slots, params)
    for got, want, old in zip(new, expected, weights, strict=True):
      assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want - old)
    weights = expected


def test_schedules():
  case, io = read(GOLDEN / 'lr_schedules')
  for name, spec in case['schedules'].items():
    schedule = getattr(lr_schedules, spec['function'])(**spec['kwargs'])
    rates = [schedule(int(step)) for step in io['steps']]
    np.testing.assert_allclose(rates, io[name], rtol=1e-4, err_msg=name)


def test_three_loop_steps():
  case, io = read(GOLDEN / 'loop_output')
  model = build(case, 'train')
  model.init_from_file(GOLDEN / 'loop_output' / 'initial.pkl.gz')
  batches = itertools.repeat((io['input_0'], io['input_0'], io['loss_weights']))
  loss = tl.WeightedCategoryCrossEntropy()
  loop = training.Loop(
    model,
    training.TrainTask(batches, loss, optimizers.Adam(0.01)),
    eval_tasks=training.EvalTask(batches, [loss], ['loss']),
    eval_at=lambda step: True,
    n_devices=1,
  )
  loop.run(3)
  losses = [value for _, value in loop.history.get('eval', 'metrics/loss')]
  assert_close(np.array(losses), io['loss_after_step'], 1e-4)
  assert_close(model(io['input_0']), io['output_0'], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
  'program', [trax_programs.run_layers, trax_programs.run_optimizers]
)
def test_programs(program):
  recorded = np.load(trax_programs.RECORD)
  for name, value in program(jaxlm).items():
    np.testing.assert_allclose(value, recorded[name], 1e-4, 1e-5, err_msg=name)
