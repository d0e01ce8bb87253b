"""Workloads written against Trax's API, run unchanged on Trax and on jaxlm."""

import functools
import importlib
import itertools

import gin
import jax
import measure
import numpy as np


def _decoder(package, kind):
  lib = importlib.import_module(package)
  tl, size = lib.layers, measure.SPARSE if kind else measure.DECODE
  if kind == 'gpt2':  # Its shape, with random weights.
    size = measure.GPT2 | {'max_len': 256}
  # Trax's best setting; jaxlm takes this from max_len.
  for name in ('CausalAttention', 'MultiplicativeConvCausalAttention'):
    gin.bind_parameter(f'{name}.max_inference_length', size['max_len'])
  if kind == 'sparse':
    attention = functools.partial(
      tl.MultiplicativeConvCausalAttention, sparsity=16
    )
    size = size | dict(ff_sparsity=64, attention_type=attention)
  make = (
    lib.models.ConfigurableTransformerLM if kind else lib.models.TransformerLM
  )
  model = make(**size, mode='predict')
  model.init(lib.shapes.ShapeDtype((1, 1), np.int32))
  return lib, model


def _decode_rates(package, kind, decode):
  lib, model = _decoder(package, kind)
  n = measure.SPARSE_TOKENS if kind else measure.DECODE_TOKENS
  # Trax compiles anew on each call unless it is handed a compiled model.
  model = lib.layers.Accelerate(model)
  decoding = importlib.import_module(f'{package}.supervised.decoding')
  fresh = model.state

  def work():
    model.state = fresh
    decode(decoding, model, n, accelerate=False)

  return measure.rates(work, n, 3 if kind else 5)


def sample(package, kind=None):
  def decode(decoding, model, n, **options):
    decoding.autoregressive_sample(model, eos_id=-1, max_length=n, **options)

  return _decode_rates(package, kind, decode)


def stream(package):
  def decode(decoding, model, n, **options):
    tokens = decoding.autoregressive_sample_stream(model, **options)
    list(itertools.islice(tokens, n))

  return _decode_rates(package, None, decode)


def training_rates(
  lib, model, shape, n_steps, repeats=5, segments=None, **options
):
  model = lib.layers.Serial(model, lib.layers.WeightedCategoryCrossEntropy())
  tokens = np.random.default_rng(0).integers(256, size=shape, dtype=np.int32)
  batch = tokens, tokens, np.ones(shape, np.float32)
  model.init(lib.shapes.signature(batch))
  if segments is not None:
    batch = lib.data.Packed(*batch, segments)
  optimizer = lib.optimizers.Adam()
  if lib.__name__ == 'trax':
    optimizer.tree_init(model.weights)
    options = {}
  trainer = lib.optimizers.Trainer(model, optimizer, **options)
  key = jax.random.PRNGKey(0)

  def work():
    for step in range(n_steps):
      loss, _ = trainer.one_step(batch, key, step)
    float(loss)

  return measure.rates(work, n_steps * tokens.size, repeats)


def train(package, dtype):
  lib = importlib.import_module(package)
  model = lib.models.TransformerLM(**measure.TRAIN, dropout=0.0)
  shape, n_steps = measure.TRAIN_BATCH, measure.TRAIN_STEPS
  return training_rates(lib, model, shape, n_steps, compute_dtype=dtype)


def reformer_lm(lib, length, n_buckets=None, **options):
  """With `n_buckets` it has a table of positions, and else axial ones."""
  lsh = functools.partial(
    lib.layers.LSHSelfAttention, **measure.LSH, n_buckets=n_buckets
  )
  if n_buckets is None:
    options |= dict(
      pos_type='axial',
      pos_axial_shape=(length // 256, 256),
      pos_d_axial_embs=(64, 192),
    )
  return lib.models.ReformerLM(
    **measure.REFORMER, max_len=length, attention_type=lsh, **options
  )


def reformer(package, dtype, length, n_buckets=None):
  lib = importlib.import_module(package)
  model = reformer_lm(lib, length, n_buckets)
  return training_rates(lib, model, (1, length), 1, 2, compute_dtype=dtype)


def output_layer(package, kind, n_tokens):
  lib = importlib.import_module(package)
  layer = lib.layers.SparseDenseWithOptions(
    32000, 2048, None if kind == 'dense' else kind, 16, d_lowrank=128
  )
  x = np.random.default_rng(0).normal(size=(n_tokens, 2048)).astype(np.float32)
  weights, state = layer.init(lib.shapes.signature(x))
  run = jax.jit(lambda x, weights: layer.pure_fn(x, weights, state, None)[0])
  x, n_calls = jax.device_put(x), 20 if n_tokens == 1 else 1

  def work():
    for _ in range(n_calls):
      run(x, weights).block_until_ready()

  return measure.rates(work, n_calls * n_tokens)


if __name__ == '__main__':
  measure.serve(sample, stream, train, reformer, output_layer)
