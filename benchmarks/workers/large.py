"""Workloads of jaxlm alone that need much memory, or an accelerator."""

import functools
import itertools
import time

import jax
import measure
import numpy as np
import trax_api

import jaxlm
from jaxlm import config, models, optimizers, shapes
from jaxlm import layers as tl
from jaxlm.supervised import decoding

llama = functools.partial(
  models.DecoderLM, **measure.LLAMA, tie_embeddings=True, zero_init=False
)


def lsh_step(position, n_tokens=200):
  model = trax_api.reformer_lm(jaxlm, 65536, mode='predict')
  model.init(shapes.ShapeDtype((1, 1), np.int32))
  prompt = np.random.default_rng(0).integers(256, size=(1, position))
  tokens = decoding.autoregressive_sample_stream(model, prompt)
  return measure.rates(
    lambda: list(itertools.islice(tokens, n_tokens)), n_tokens
  )


def huge_step(width=16384, n_layers=18):
  """Gives the seconds of a step, after one that compiles."""
  halves = [
    [tl.ReversibleHalfResidual(tl.Dense(width)), tl.ReversibleSwap()]
    for _ in range(n_layers)
  ]
  head = [tl.Concatenate(), tl.Dense(9), tl.WeightedCategoryCrossEntropy()]
  pieces = optimizers.extract_reversible_blocks(
    [tl.Embedding(9, width), tl.Dup(), halves, head]
  )
  tokens, key = np.arange(8).reshape(2, 4), jax.random.PRNGKey(0)
  batch = tokens, tokens, np.ones(tokens.shape, np.float32)
  optimizers.init_reversible_blocks(*pieces, shapes.signature(batch), key)
  trainer = optimizers.ReversibleSerialTrainer(*pieces, optimizers.Adafactor)
  trainer.one_step(batch, key, 0, 1e-3)
  start = time.perf_counter()
  trainer.one_step(batch, key, 1, 1e-3)
  return [time.perf_counter() - start]


def compile_step(n_layers, scan):
  """Gives the seconds to trace, lower and compile a step of Adam."""
  model = tl.Serial(
    models.DecoderLM(256, 256, n_layers=n_layers, n_heads=4, dropout=0.1),
    tl.WeightedCategoryCrossEntropy(),
  )
  tokens = np.zeros((8, 128), np.int32)
  batch = tokens, tokens, np.ones(tokens.shape, np.float32)
  model.init(batch)
  start = time.perf_counter()
  trainer = optimizers.Trainer(model, optimizers.Adam(), scan=bool(scan))
  trainer.trace(batch).lower().compile()
  return [time.perf_counter() - start]


def gpt2(rows='plain', kernel=None):
  """The model of gpt2_124m.gin; 'packed' rows have documents of 400 or so."""
  sizes = [
    f'DecoderLM.{k} = {measure.GPT2[k]}' for k in ('d_model', 'n_layers')
  ]
  config.parse(['gpt2_124m.gin'], sizes)
  model = config.with_vocab_size(models.DecoderLM, 50257)(mode='train')
  starts = np.random.default_rng(0).random(measure.GPT2_BATCH) < 1 / 400
  segments = starts.cumsum(1, np.int32) if rows == 'packed' else None
  options = dict(compute_dtype='bfloat16', attention_kernel=kernel)
  return trax_api.training_rates(
    jaxlm, model, measure.GPT2_BATCH, 5, 5, segments, **options
  )


def llama_train():
  model = llama(max_len=measure.LLAMA_BATCH[1])
  return trax_api.training_rates(
    jaxlm, model, measure.LLAMA_BATCH, 2, 3, compute_dtype='bfloat16'
  )


def llama_decode():
  build, n = functools.partial(llama, max_len=256), measure.LLAMA_TOKENS
  model = build(mode='eval')
  model.init(shapes.ShapeDtype((1, 1), np.int32))
  model.weights = jax.tree.map(lambda w: w.astype('bfloat16'), model.weights)
  lm = jaxlm.LanguageModel(build, model, dtype='bfloat16')
  return measure.rates(lambda: lm.generate([[1]], n, temperature=0), n, 3)


def _modern(kind):
  """Shaped as Qwen3-MoE for 'experts', and as Qwen3.5 for 'hybrid'."""
  if kind == 'experts':
    d_ff, *counts = measure.EXPERTS.items()
    mixture = functools.partial(tl.MixtureOfExperts, **dict(counts))
    own = dict([d_ff], feed_forward=mixture)
  else:
    gated = functools.partial(tl.CausalAttention, output_gate=True)
    own = dict(
      d_ff=measure.HYBRID_D_FF,
      attention=[tl.GatedDeltaNet] * 3 + [gated],
      positions=functools.partial(tl.Rotary, fraction=0.25),
    )
  return functools.partial(
    models.DecoderLM, **measure.MODERN, **own, qk_norm=True, zero_init=False
  )


def modern_train(kind, dtype):
  model, shape = _modern(kind)(), measure.MODERN_BATCHES[kind]
  return trax_api.training_rates(jaxlm, model, shape, 1, 3, compute_dtype=dtype)


def modern_decode(kind, dtype):
  build, n = _modern(kind), measure.MODERN_TOKENS
  model = build(mode='eval')
  model.init(shapes.ShapeDtype((1, 1), np.int32))
  lm = jaxlm.LanguageModel(build, model, dtype=dtype)
  return measure.rates(lambda: lm.generate([[1]], n, temperature=0), n, 3)


if __name__ == '__main__':
  measure.serve(
    lsh_step,
    huge_step,
    compile_step,
    gpt2,
    llama_train,
    llama_decode,
    modern_train,
    modern_decode,
  )
