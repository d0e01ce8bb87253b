"""One trunk, two heads, and a task for each."""

import itertools

import common
import numpy as np
from trax import layers as tl
from trax.optimizers import adam, momentum
from trax.supervised import training

x = np.random.RandomState(1).normal(size=(16, 3)).astype(np.float32)
sums = x, x.sum(1, keepdims=True), np.ones((16, 1), np.float32)
tops = x, x.argmax(1), np.ones(16, np.float32)


def on_head(index, loss):
  return tl.Serial(tl.Select([index], n_in=2), loss)


model = tl.Serial(tl.Dense(8), tl.Relu(), tl.Branch(tl.Dense(1), tl.Dense(3)))
common.seed_weights(model, x)
jobs = [
  ('sum', sums, 0, tl.L2Loss, adam.Adam(0.02)),
  ('top', tops, 1, tl.WeightedCategoryCrossEntropy, momentum.Momentum(0.05)),
]
loop = training.Loop(
  model,
  [
    training.TrainTask(itertools.repeat(batch), on_head(i, loss()), optimizer)
    for _, batch, i, loss, optimizer in jobs
  ],
  eval_tasks=[
    training.EvalTask(itertools.repeat(batch), [on_head(i, loss())], [name])
    for name, batch, i, loss, _ in jobs
  ],
  which_task=lambda step: step % 2,
  eval_at=lambda step: step % 10 == 0,
)
loop.run(40)
common.report(sum=common.curve(loop, 'sum'), top=common.curve(loop, 'top'))
