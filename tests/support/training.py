"""Trainers and loops for tiny models."""

import jax
import numpy as np
from support.arrays import ids, lm_batches
from support.zoo import tiny_lm

from jaxlm import layers as tl
from jaxlm import optimizers, shapes
from jaxlm.supervised import callbacks, lr_schedules, training

MIXED = 'data=2,fsdp=2,model=2'

KEY = jax.random.PRNGKey(0)
LOSS = tl.WeightedCategoryCrossEntropy


def batch_for(model, length=16):
  tokens = 1 + ids(8, length)
  source = (1 + ids(8, length, seed=1)) * (np.arange(length) < length - 3)
  weights = np.float32(ids(8, length, seed=2) > 2)
  return source if model.n_in > 1 else tokens, tokens, weights


def trainer_for(model_fn, mesh, optimizer=None, length=16, **options):
  model = model_fn(mode='train')
  batch, model = batch_for(model, length), tl.Serial(model, LOSS())
  model.init(shapes.signature(batch), mesh=mesh)
  optimizer = optimizer or optimizers.SGD(0.1)
  return optimizers.Trainer(model, optimizer, mesh=mesh, **options), batch


def three_steps(*args, **options):
  trainer, batch = trainer_for(*args, **options)
  losses = [trainer.one_step(batch, KEY, step)[0] for step in range(3)]
  return np.array(losses), jax.device_get(tl.named(trainer.model_with_loss))


def make_loop(
  folder=None, batches=None, model=tiny_lm, optimizer=optimizers.Adam, **options
):
  task = training.TrainTask(
    batches or lm_batches(),
    LOSS(),
    optimizer(),
    lr_schedules.warmup(3, 0.02),
    4,
    loss_name='loss',
  )
  evals = training.EvalTask(lm_batches(seed=1), [LOSS()], ['loss'])
  return training.Loop(
    model(mode='train'),
    task,
    model(mode='eval'),
    evals,
    folder,
    **{'n_devices': 1, **options},
  )


def at(step, action):
  class Callback(callbacks.TrainingStepCallback):
    def call_at(self, now):
      return now == step

    def on_step_end(self, now):
      action(self._loop)

  return Callback
