"""Serializers, world models, policies and the schedule that a policy steers."""

import functools
import runpy

import jax
import numpy as np
import pytest
from support.arrays import (
  assert_close,
  assert_same,
  floats,
  ids,
  lm_batches,
  ready,
)
from support.paths import ROOT
from support.zoo import TINY, tiny_lm

from jaxlm import layers as tl
from jaxlm import models, optimizers, rl
from jaxlm.core import tree
from jaxlm.rl import space_serializer
from jaxlm.training import EvalTask, History, Loop, TrainTask

spaces = pytest.importorskip('gymnasium.spaces')
BOX, CONTROLS = spaces.Box(-3, 3, (2,)), spaces.MultiDiscrete([3, 3])
decoder = functools.partial(models.TransformerDecoder, n_layers=1, **TINY)


@pytest.mark.parametrize(
  'space',
  [
    spaces.Discrete(5),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([2, 5, 3]),
    spaces.MultiDiscrete([[2, 5], [3, 4]], start=[[1, 7], [0, -1]]),
  ],
)
def test_discrete_spaces_come_back_exactly(space):
  space.seed(0)
  serializer = space_serializer.create(space, 5)
  values = np.array([space.sample() for _ in range(50)])
  symbols = jax.jit(serializer.serialize)(values)
  assert symbols.shape == (50, serializer.representation_length)
  assert (symbols.min(), symbols.max()) == (0, 4)
  np.testing.assert_array_equal(serializer.deserialize(symbols), values)


@pytest.mark.parametrize(('base', 'precision'), [(2, 5), (10, 3), (64, 1)])
@pytest.mark.parametrize('shape', [(), (2, 3)])
def test_a_box_comes_back_as_the_lower_edge_of_its_cell(base, precision, shape):
  space = spaces.Box(-1, 3, shape, seed=0)
  serializer = space_serializer.BoxSpaceSerializer(space, base, precision)
  values = np.array([space.sample() for _ in range(200)])
  lost = values - serializer.deserialize(serializer.serialize(values))
  assert -1e-6 < lost.min() < lost.max() < 4 / base**precision + 1e-6


def test_digits_and_bounds():
  space = spaces.Box(np.float32([0, -np.inf, 2]), np.float32([1, np.inf, 2]))
  serializer = space_serializer.create(space, 10)
  symbols = serializer.serialize([[0.375, -1e9, 2], [1, 51, 2]])
  assert symbols.tolist() == [[3, 7, 0, 0, 0, 0], [9, 9, 7, 5, 0, 0]]
  assert serializer.significance_map.tolist() == [0, 1] * 3
  for bad, message in (
    (spaces.Discrete(11), 'does not fit'),
    (spaces.MultiBinary(2), 'Only Box'),
    (spaces.Box(200, 300), 'max_range'),
  ):
    with pytest.raises(ValueError, match=message):
      space_serializer.create(bad, 10)


@pytest.mark.parametrize(('n_layers', 'n_actions'), [(0, 3), (1, 4)])
def test_the_inner_model_runs_alone(n_layers, n_actions):
  inner = functools.partial(models.TransformerLM, 5, n_layers=n_layers, **TINY)
  seen, done = (
    space_serializer.create(s, 5) for s in (BOX, spaces.Discrete(3))
  )
  model = rl.SerializedModel(inner, seen, done, 0.5, mode='eval')
  observations, actions = floats(2, 4, 2), ids(2, n_actions, vocab_size=3)
  mask = np.float32([[1, 1, 1, 0], [1, 0, 0, 0]])
  batch = observations, actions, observations, mask
  logits, symbols, weights = ready(model, batch)(batch)
  assert_same(weights, mask[..., None] * np.float32([1, 0.5, 1, 0.5]))

  steps = np.concatenate([symbols, np.zeros((2, 4, 1), int)], 2)
  steps[:, :n_actions, 4] = actions
  rows = steps.reshape(2, 20)
  alone, stepwise = inner(mode='eval'), model.make_predict_model()
  for each in (alone, stepwise):
    each.weights, each.state = model.seq_model_weights, model.seq_model_state
  for outputs in alone(rows), stepwise(np.pad(rows[:, :-1], [(0, 0), (1, 0)])):
    assert_close(outputs.reshape(2, 4, 5, 5)[:, :, :4], logits)


@pytest.mark.slow
def test_a_time_series_is_learned():
  inner = functools.partial(models.TransformerLM, n_layers=0, **TINY)
  series = np.tile(np.float32([0.1, 0.9]), (8, 3))
  batch = series, np.zeros((8, 6), int), series, np.ones((8, 6), 'f')
  loss, model = tl.WeightedCategoryCrossEntropy(), rl.TimeSeriesModel(inner)
  Loop(model, TrainTask([batch] * 61, loss, optimizers.Adam(0.03))).run(60)
  logits, symbols, _ = model(batch)
  assert_same(logits.argmax(-1), symbols)


@pytest.mark.slow
@pytest.mark.parametrize('two_towers', [False, True])
@pytest.mark.parametrize('vocab_size', [None, 4])
def test_policies_are_causal_and_are_saved(vocab_size, two_towers, tmp_path):
  make = functools.partial(
    rl.policy_and_value_net, BOX, CONTROLS, decoder, vocab_size, two_towers
  )
  inputs = floats(2, 4, 2), ids(2, 3, 2, vocab_size=3)
  net = tl.Accelerate(ready(make('eval'), inputs))
  log_probs, values = net(inputs)
  assert (log_probs.shape, values.shape) == ((2, 4, 2, 3), (2, 4))
  assert_close(np.exp(log_probs).sum(-1), np.ones((2, 4, 2)))
  later = inputs[0] + 2 * (np.arange(4) > 1)[:, None].astype('f'), inputs[1]
  changes = abs(net(later)[1] - values)
  assert changes[:, :2].max() < 1e-6 < changes[:, 2:].min()
  n_bodies = sum('block_0.CausalAttention.q.kernel' in n for n in tl.named(net))
  assert n_bodies == 1 + two_towers

  net.save_to_file(tmp_path / 'policy')
  loaded = tl.Accelerate(make('eval'))
  loaded.init_from_file(tmp_path / 'policy')
  assert_same(loaded(inputs), (log_probs, values))


def history_of(n, **extra):
  history = History()
  for step in range(n):
    history.append('eval', 'metrics/loss', step, 12.0 - step)
    for name, value in extra.items():
      history.append('train', f'training/{name}', step, value)
  return history


def with_policy(folder, choices, **options):
  """Makes schedules whose policy nearly always takes these choices."""
  options = dict(observation_metrics=[('eval', 'metrics/loss')]) | options
  net = rl.PolicySchedule(**options).net
  net.save_to_file(folder / 'model-000009.pkl')
  [head] = [x for path, x in tree.walk(net) if path == 'choices']
  head.weights = 0 * head.weights[0], 50 * np.eye(5, dtype='f')[choices].ravel()
  net.save_to_file(folder / 'model-000010.pkl')
  return functools.partial(rl.PolicySchedule, policy_dir=folder, **options)


def test_a_schedule_multiplies_flips_and_clips(tmp_path):
  configs = [
    ('learning_rate', 0.1, (0.01, 0.25), False),
    ('b1', 0.9, (0.5, 0.999), True),
  ]
  schedule = with_policy(tmp_path, [4, 0], control_configs=configs)
  assert schedule(History())(1) == {'learning_rate': 0.1, 'b1': 0.9}
  assert schedule(history_of(1))(5) == pytest.approx(
    {'learning_rate': 0.15, 'b1': 1 - 0.1 / 1.5}
  )
  assert schedule(history_of(3, learning_rate=0.2, b1=0.7))(5) == pytest.approx(
    {'learning_rate': 0.25, 'b1': 0.8}
  )


def test_what_a_schedules_policy_sees(tmp_path):
  seen = []

  def body(mode):
    return tl.Fn('Spy', lambda x: jax.debug.callback(seen.append, x) or x)

  metrics = [('eval', 'metrics/loss'), ('train', 'training/odd')]
  make = with_policy(
    tmp_path,
    [2],
    observation_metrics=metrics,
    include_controls_in_observation=True,
    control_configs=[('learning_rate', 0.1, (1e-4, 1.0), False)],
    policy_and_value_model=body,
  )
  make(history_of(4, learning_rate=0.1, odd=np.nan))(0)
  jax.effects_barrier()
  assert_close(seen[-1][0], np.float32([[x, 0, 7.5] for x in (10, 10, 10, 9)]))
  with pytest.raises(ValueError, match=r'has no step with .*training/odd'):
    make(history_of(2, learning_rate=0.1))(0)
  with pytest.raises(FileNotFoundError, match='model-000001'):
    rl.PolicySchedule(policy_dir=tmp_path / 'none')


@pytest.mark.slow
def test_a_serialized_schedule_with_two_towers_samples(tmp_path):
  options = dict(
    observation_metrics=[('eval', 'metrics/loss')],
    policy_and_value_model=decoder,
    policy_and_value_vocab_size=8,
    policy_and_value_two_towers=True,
  )
  rl.PolicySchedule(**options).net.save_to_file(tmp_path / 'model-000001.pkl')
  rates = [
    rl.PolicySchedule(
      history_of(1), **options, policy_dir=tmp_path, temperature=9, seed=seed
    )(0)['learning_rate']
    for seed in (0, 0, 1, 2)
  ]
  assert rates[0] == rates[1] and len(set(rates)) > 1


@pytest.mark.slow
def test_a_policy_steers_a_loop_across_a_restart(tmp_path):
  configs = [
    ('learning_rate', 0.01, (1e-9, 1.0), False),
    ('weight_decay_rate', 0.03, (1e-9, 1.0), False),
  ]
  policy = with_policy(tmp_path, [4, 1], control_configs=configs)

  def by_hand(step):
    n = (step > 1) + (step - 1) // 2  # The evaluations before it.
    return {'learning_rate': 0.01 * 1.5**n, 'weight_decay_rate': 0.03 / 1.25**n}

  def train(schedule, n_steps, folder=None):
    loss = tl.WeightedCategoryCrossEntropy()
    loop = Loop(
      tiny_lm(n_layers=0),
      TrainTask(lm_batches(), loss, optimizers.Adam(), schedule, 2),
      eval_tasks=[EvalTask(lm_batches(), [loss], ['loss']) for _ in range(2)],
      output_dir=folder,
      n_devices=1,
    )
    loop.run(n_steps)
    return loop

  schedule = policy()
  train(schedule, 4, tmp_path / 'run')
  steered, expected = train(schedule, 2, tmp_path / 'run'), train(by_hand, 6)
  assert_close(steered.model.weights, expected.model.weights)
  rates = steered.history.get('train', 'training/learning_rate')
  assert [rate for _, rate in rates] == pytest.approx(
    [0.01, 0.015, 0.0225, 0.03375]
  )
  with pytest.raises(ValueError, match='sets dropout, but the optimizer'):
    train(lambda step: {'dropout': 0.1}, 1)


@pytest.mark.slow
def test_a_loop_measures_the_training_accuracy_that_a_policy_sees(tmp_path):
  seen = [('train', 'metrics/accuracy')]
  schedule = with_policy(tmp_path, [2], observation_metrics=seen)()
  batch, other = (next(lm_batches(seed=seed)) for seed in (0, 1))
  loss, model = tl.WeightedCategoryCrossEntropy(), tiny_lm(dropout=0.0)
  loop = Loop(
    model,
    TrainTask([batch] * 3, loss, optimizers.Adam(), schedule, 2),
    eval_tasks=EvalTask([other], [tl.WeightedCategoryAccuracy()], ['accuracy']),
    n_devices=1,
  )
  loop.run(2)
  accuracy = (model(batch[0]).argmax(-1) == batch[1]).mean()
  assert accuracy > 0
  assert loop.history.get(*seen[0])[-1] == (2, pytest.approx(accuracy))


@pytest.mark.slow
def test_the_cartpole_model_beats_repeating_the_last_observation():
  found = runpy.run_path(str(ROOT / 'examples' / 'cartpole.py'))
  assert found['model_error'] < 0.5 * found['repeat_error']
  assert found['dreamt_error'] < found['frozen_error']
