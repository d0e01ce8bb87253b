"""Serializers, a SerializedModel, and a raw and a serialized policy."""

import functools

import common
import gym
import numpy as np
from trax import models
from trax.rl import serialization_utils, space_serializer

rng = np.random.RandomState(3)
box = gym.spaces.Box(np.float32([-2, 0, -np.inf]), np.float32([2, 1, 50]))
controls = gym.spaces.MultiDiscrete([3, 3])
observations = rng.uniform(-2.5, 2.5, (2, 4, 3)).astype(np.float32)
actions = rng.randint(3, size=(2, 3, 2)).astype(np.int32)
mask = (rng.uniform(size=observations.shape) > 0.6).astype(np.float32)
size = dict(d_model=8, d_ff=8, n_heads=2, max_len=64, n_layers=1)

seen, done = (space_serializer.create(x, 5) for x in (box, controls))
model = serialization_utils.SerializedModel(
  functools.partial(models.TransformerLM, 5, **size), seen, done, 0.7, 'eval'
)
batch = observations, actions, observations, mask
common.seed_weights(model, batch)
results = dict(zip(('logits', 'symbols', 'weights'), model(batch)))  # noqa: B905
results['restored'] = seen.deserialize(seen.serialize(observations[0]))

for name, body, vocab_size in (
  ('raw', models.TransformerDecoder(**size, mode='eval'), None),
  ('frames', models.FrameStackMLP(3, (6,), 4), None),
  ('serialized', models.TransformerDecoder(5, **size, mode='eval'), 5),
):
  policy = serialization_utils.wrap_policy(body, box, controls, vocab_size)
  common.seed_weights(policy, batch[:2])
  results[name], results[f'{name}_values'] = policy(batch[:2])
common.report(**results)
