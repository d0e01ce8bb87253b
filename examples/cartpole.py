"""Fits a world model to CartPole, and rolls it forward. It needs jaxlm[rl]."""

import functools

import gymnasium
import numpy as np

from jaxlm import layers as tl
from jaxlm import models, optimizers, rl
from jaxlm.supervised import lr_schedules, training

N_ACTIONS, VOCAB_SIZE, N_STEPS = 4, 32, 1500
# The environment's own bounds are far wider than what random pushes reach.
REACH = np.float32([0.5, 2.0, 0.25, 3.0])

env, rng = gymnasium.make('CartPole-v1'), np.random.default_rng(0)
seen = rl.space_serializer.create(
  gymnasium.spaces.Box(-REACH, REACH), VOCAB_SIZE
)
done = rl.space_serializer.create(env.action_space, VOCAB_SIZE)


def trajectories(n):
  """Pieces of random episodes: [n, N_ACTIONS + 1, 4] and [n, N_ACTIONS]."""
  pieces = []
  while len(pieces) < n:
    observations, actions = [env.reset(seed=int(rng.integers(2**31)))[0]], []
    has_ended = False
    while not has_ended:
      actions.append(rng.integers(2))
      observation, _, fell, timed_out, _ = env.step(actions[-1])
      observations.append(observation)
      has_ended = fell or timed_out
    pieces += [
      (observations[i : i + N_ACTIONS + 1], actions[i : i + N_ACTIONS])
      for i in range(0, len(actions) - N_ACTIONS + 1, N_ACTIONS)
    ]
  return map(np.array, zip(*pieces[:n], strict=True))


def batches():
  while True:
    observations, actions = trajectories(32)
    yield observations, actions, observations, np.ones(observations.shape[:2])


language_model = functools.partial(
  models.DecoderLM, VOCAB_SIZE, 64, 128, n_layers=2, n_heads=4, max_len=64
)
model = rl.SerializedModel(language_model, seen, done, significance_decay=0.7)
task = training.TrainTask(
  batches(),
  tl.WeightedCategoryCrossEntropy(),
  optimizers.Muon(),
  lr_schedules.cosine(0.02, N_STEPS, 20),
  n_steps_per_checkpoint=500,
)
training.Loop(model, task, n_devices=1).run(N_STEPS)

decoder = tl.Accelerate(model.make_predict_model(), n_devices=1)
decoder.weights = model.seq_model_weights


def roll(observations, actions, corrects):
  """Predicts each later observation. If `corrects`, it then sees the truth."""
  decoder.state, predictions = model.seq_model_state, []
  start = np.zeros((len(actions), 1), np.int32)
  decoder(np.hstack([start, seen.serialize(observations[:, 0])]))
  for t in range(N_ACTIONS):
    before = decoder.state
    action = symbol = done.serialize(actions[:, t])
    symbols = []
    for _ in range(seen.representation_length):
      symbol = decoder(symbol).argmax(-1)
      symbols.append(symbol)
    predictions.append(seen.deserialize(np.hstack(symbols)))
    if corrects:
      symbols = [seen.serialize(observations[:, t + 1])]
    decoder.state = before
    decoder(np.hstack([action, *symbols]))
  return np.stack(predictions, 1)


observations, actions = trajectories(256)


def error(predictions):
  return float((abs(predictions - observations[:, 1:]) / REACH).mean())


model_error = error(roll(observations, actions, corrects=True))
repeat_error = error(observations[:, :-1])
dreamt_error = error(roll(observations, actions, corrects=False))
frozen_error = error(observations[:, :1])
print(f'One step: {model_error:.4f}; repeating the last: {repeat_error:.4f}')
print(
  f'On its own: {dreamt_error:.4f}; repeating the first: {frozen_error:.4f}'
)
