"""A classifier from combinators, with a pipeline from text to batches."""

import itertools

import common
import numpy as np
import trax
from trax import layers as tl
from trax.supervised import training

REVIEWS = [
  (f'{verdict} {thing}', label)
  for thing in ('film', 'cast', 'plot twist', 'music')
  for verdict, label in (('good', 1), ('dull', 0), ('so good', 1), ('bad', 0))
]


def reviews(_):
  for text, label in itertools.cycle(REVIEWS):
    yield text, np.array(label)


pipeline = trax.data.Serial(
  reviews,
  trax.data.Tokenize(keys=[0], vocab_type='char'),
  trax.data.FilterByLength(max_length=20, length_keys=[0]),
  trax.data.BucketByLength([20], [16, 16], length_keys=[0]),
  trax.data.AddLossWeights(),
)
model = tl.Serial(
  tl.Embedding(vocab_size=256, d_feature=16),
  tl.Branch(tl.Mean(axis=1), tl.Max(axis=1)),
  tl.Concatenate(),
  tl.Dense(2),
)
batch = next(pipeline())
common.seed_weights(model, batch[0])
loop = training.Loop(
  model,
  training.TrainTask(
    labeled_data=pipeline(),
    loss_layer=tl.WeightedCategoryCrossEntropy(),
    optimizer=trax.optimizers.Adam(0.01),
    lr_schedule=trax.lr.warmup_and_rsqrt_decay(5, 0.05),
    n_steps_per_checkpoint=10,
  ),
  eval_tasks=[
    training.EvalTask(pipeline(), [tl.WeightedCategoryCrossEntropy()])
  ],
  output_dir='sentiment',
)
loop.run(30)
common.report(
  losses=common.curve(loop, 'WeightedCategoryCrossEntropy'),
  right=model(batch[0]).argmax(-1) == batch[1],
)
