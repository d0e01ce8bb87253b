"""A Transformer learns to reverse its source, and is loaded to decode."""

import functools
import itertools

import common
import numpy as np
import trax
from trax import layers as tl
from trax.data import inputs
from trax.models import transformer
from trax.supervised import decoding, training

sources = np.random.RandomState(2).randint(2, 8, size=(8, 4))
targets = np.pad(sources[:, ::-1], [(0, 0), (0, 1)], constant_values=1)
pairs = itertools.repeat((sources, np.pad(targets, [(0, 0), (0, 1)])))
Model = functools.partial(
  transformer.Transformer,
  input_vocab_size=8,
  d_model=16,
  d_ff=32,
  n_encoder_layers=1,
  n_decoder_layers=1,
  n_heads=2,
  max_len=16,
  dropout=0.0,
)
model, loss = Model(mode='train'), tl.WeightedCategoryCrossEntropy()
common.seed_weights(model, next(pairs))
batches = inputs.add_loss_weights(pairs, id_to_mask=0)
loop = training.Loop(
  model,
  training.TrainTask(
    batches, loss, trax.optimizers.Adam(0.02), n_steps_per_checkpoint=50
  ),
  eval_tasks=training.EvalTask(batches, [loss], ['loss']),
  eval_at=lambda step: step <= 5,
  output_dir='translation',
)
loop.run(150)

decoder = Model(mode='predict')
decoder.init_from_file(
  'translation/model.pkl.gz',
  weights_only=True,
  input_signature=(trax.shapes.ShapeDtype((1, 1), np.int32),) * 2,
)
sample = decoding.autoregressive_sample(decoder, sources[:1], temperature=0.0)
common.report(
  losses=common.curve(loop, 'loss'), sample=sample, wanted=targets[0]
)
