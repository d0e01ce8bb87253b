"""Workloads written against Trax's API, run unchanged on Trax and on jaxlm."""

import importlib
import itertools

import gin
import jax
import measure
import numpy as np


def _decoder(package):
  lib = importlib.import_module(package)
  if package == 'trax':  # Its best setting; jaxlm takes this from max_len.
    gin.bind_parameter(
      'CausalAttention.max_inference_length', measure.DECODE['max_len']
    )
  model = lib.models.TransformerLM(**measure.DECODE, mode='predict')
  model.init(lib.shapes.ShapeDtype((1, 1), np.int32))
  return lib, model


def _decode_rates(package, decode):
  lib, model = _decoder(package)
  # Trax compiles anew on each call unless it is handed a compiled model.
  model = lib.layers.Accelerate(model)
  decoding = importlib.import_module(f'{package}.supervised.decoding')
  fresh = model.state

  def work():
    model.state = fresh
    decode(decoding, model, accelerate=False)

  return measure.rates(work, measure.DECODE_TOKENS)


def sample(package):
  return _decode_rates(
    package,
    lambda decoding, model, **options: decoding.autoregressive_sample(
      model, eos_id=-1, max_length=measure.DECODE_TOKENS, **options
    ),
  )


def stream(package):
  def decode(decoding, model, **options):
    tokens = decoding.autoregressive_sample_stream(model, **options)
    list(itertools.islice(tokens, measure.DECODE_TOKENS))

  return _decode_rates(package, decode)


def train(package, dtype):
  lib = importlib.import_module(package)
  model = lib.layers.Serial(
    lib.models.TransformerLM(**measure.TRAIN, dropout=0.0),
    lib.layers.WeightedCategoryCrossEntropy(),
  )
  tokens = np.random.default_rng(0).integers(256, size=measure.TRAIN_BATCH)
  batch = (tokens.astype(np.int32),) * 2 + (np.ones(tokens.shape, np.float32),)
  model.init(lib.shapes.signature(batch))
  optimizer = lib.optimizers.Adam()
  optimizer.tree_init(model.weights)
  options = {} if package == 'trax' else {'compute_dtype': dtype}
  trainer = lib.optimizers.Trainer(model, optimizer, **options)
  key = jax.random.PRNGKey(0)

  def work():
    for step in range(measure.TRAIN_STEPS):
      loss, _ = trainer.one_step(batch, key, step)
    float(loss)

  return measure.rates(work, measure.TRAIN_TOKENS)


if __name__ == '__main__':
  measure.serve(sample, stream, train)
