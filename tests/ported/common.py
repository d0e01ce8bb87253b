"""What makes these programs' figures comparable between two libraries."""

import json

import numpy as np
from trax import fastmath, shapes


def seed_weights(model, batch):
  model.init(shapes.signature(batch))
  rng = np.random.RandomState(0)
  new = [
    rng.normal(0, 0.3, w.shape).astype(np.float32)
    for w in fastmath.tree_flatten(model.weights)
  ]
  model.weights, _ = fastmath.tree_unflatten(new, model.weights)


def curve(loop, name):
  return [value for _, value in loop.history.get('eval', f'metrics/{name}')]


def report(**results):
  print(json.dumps({k: np.asarray(v).tolist() for k, v in results.items()}))
