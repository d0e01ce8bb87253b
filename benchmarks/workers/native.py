"""Workloads through jaxlm's own interfaces: `jaxlm.load` and the command."""

import itertools
import json
import pathlib
import subprocess
import sys
import tempfile
import time

import measure


def _train(folder, name, size, *bindings):
  """Runs `jaxlm train` on a model, and returns its logged rows."""
  sizes = [f'{name}.{key} = {value}' for key, value in size.items()]
  lines = [f'train.model = @{name}']
  config = pathlib.Path(folder, 'bench.gin')
  config.write_text('\n'.join([*lines, *sizes, *bindings]))
  return _run(f'{folder}/run', config)


def _run(run, *arguments):
  command = [sys.executable, '-m', 'jaxlm', 'train', '--output-dir', run]
  subprocess.run([*command, *arguments], check=True, capture_output=True)
  log = pathlib.Path(run, 'metrics.jsonl').read_text()
  return [json.loads(line) for line in log.splitlines()]


def generate(kind=None):
  import jaxlm

  model, n = ('TransformerLM', measure.DECODE), measure.DECODE_TOKENS
  bindings = [
    'train.steps = 1',
    'train.eval_steps = 1',
    'text_inputs.batch_size = 1',
  ]
  if kind == 'sparse':
    size = dict(
      ff_sparsity=64, attention_type='@MultiplicativeConvCausalAttention'
    )
    model, n = (
      ('ConfigurableTransformerLM', measure.SPARSE | size),
      measure.SPARSE_TOKENS,
    )
    bindings += ['MultiplicativeConvCausalAttention.sparsity = 16']
  else:  # A loaded model reads no more than it trained on, and would slide.
    bindings += [f'text_inputs.length = {measure.DECODE["max_len"]}']
  with tempfile.TemporaryDirectory() as folder:
    _train(folder, *model, *bindings)
    lm = jaxlm.load(f'{folder}/run')
  return measure.rates(lambda: lm.generate([''], n), n)


def pretrained(name, interface='generate'):
  import jaxlm
  from jaxlm.supervised import decoding

  lm, n = jaxlm.load(name), measure.PRETRAINED_TOKENS
  prompts, model = [measure.PROMPT], lm.model('predict')
  ids = lm.tokenizer.encode(measure.PROMPT)[None]
  work = {
    'generate': lambda: lm.generate(prompts, n, temperature=0, stop=()),
    'sampled': lambda: lm.generate(prompts, n, 0.8, 40, 0.9, stop=()),
    'stream': lambda: list(lm.stream(measure.PROMPT, n, 0, stop=())),
    'beams': lambda: lm.beam_search(prompts, 4, n, stop=()),
    'trax': lambda: list(
      itertools.islice(
        decoding.autoregressive_sample_stream(model, ids, temperature=0), n
      )
    ),
  }
  return measure.rates(work[interface], n, 3)


def narrow(name, n_rows, dtype, quantize=None):
  import jaxlm

  lm = jaxlm.load(name, dtype=dtype, quantize=quantize)
  prompts, n = measure.PROMPTS[:n_rows], measure.PRETRAINED_TOKENS
  return measure.rates(
    lambda: lm.generate(prompts, n, temperature=0, stop=()), n * n_rows, 3
  )


def many(name, path):
  """With no warm-up, so that compilation counts."""
  import jaxlm

  lm, prompts = jaxlm.load(name), json.loads(pathlib.Path(path).read_text())
  start, stop = time.perf_counter(), lm.tokenizer.encode('.')
  lm.generate(
    prompts, measure.MANY_TOKENS, 0, stop=stop, batch_size=measure.MANY_BATCH
  )
  return [60 * len(prompts) / (time.perf_counter() - start)]


def speculate(path, temperature, draft=None):
  import jaxlm

  lm, n = jaxlm.load(measure.PRETRAINED[0]), measure.PRETRAINED_TOKENS
  prompts = json.loads(pathlib.Path(path).read_text())
  if draft not in (None, 'lookup'):
    draft = jaxlm.load(draft, quantize='int8')
  options = dict(temperature=float(temperature), stop=(), draft=draft)
  return measure.rates(
    lambda: lm.generate(prompts, n, batch_size=1, **options),
    n * len(prompts),
    1,
  )


def exported(name, kind):
  """The sampler, with the cache of 256 that `generate` uses."""
  import jaxlm

  lm, n = jaxlm.load(name), measure.PRETRAINED_TOKENS
  lm.end_tokens, inp = [], lm.tokenizer.encode(measure.PROMPT)[None]
  inputs = dict(inp=inp, length=n, top_k=0, top_p=1.0, temperature=0.0)
  with tempfile.TemporaryDirectory() as folder:
    jaxlm.export.save(lm, folder, kind, max_len=255)
    serve = {'stablehlo': _stablehlo, 'savedmodel': _savedmodel}[kind]
    return measure.rates(serve(pathlib.Path(folder), inputs), n, 3)


def _stablehlo(folder, inputs):
  import jax
  import numpy as np
  import safetensors.flax

  sampler = jax.export.deserialize((folder / 'sampler.jax').read_bytes())
  call = jax.jit(sampler.call)
  weights = safetensors.flax.load_file(folder / 'weights.safetensors')
  lengths = np.int32([inputs['inp'].size])
  inputs |= dict(seed=0, repetition_penalty=1.0, prompt_lengths=lengths)
  return lambda: call(weights, **inputs).block_until_ready()


def _savedmodel(folder, inputs):
  import tensorflow as tf

  model = tf.saved_model.load(str(folder))
  specs = model.signatures['serving_default'].structured_input_signature[1]
  inputs = {k: tf.constant(v, specs[k].dtype) for k, v in inputs.items()}
  return lambda: model.signatures['serving_default'](**inputs)


def batches(folder, rows, length):
  from jaxlm import data

  stream = data.prepared_inputs(folder, None, rows, length).train_stream(1)
  return measure.rates(
    lambda: [next(stream) for _ in range(100)], 100 * rows * length
  )


def _training_rates(name, size, shape, period, *bindings):
  with tempfile.TemporaryDirectory() as folder:
    rows = _train(
      folder,
      name,
      size,
      f'text_inputs.batch_size = {shape[0]}',
      f'text_inputs.length = {shape[1]}',
      'train.optimizer = @Adam',
      'train.checkpoints_at = []',
      'train.eval_steps = 1',
      f'train.eval_frequency = {period}',
      f'train.steps = {5 * period}',
      *bindings,
    )
  rates = [
    r['training/tokens per second'] for r in rows if r['mode'] == 'train'
  ]
  return rates[1:]  # The first step compiles.


def train(dtype):
  size, precision = (
    measure.TRAIN | {'dropout': 0.0},
    f'train.compute_dtype = {dtype!r}',
  )
  return _training_rates(
    'TransformerLM', size, measure.TRAIN_BATCH, 4, precision
  )


def reformer(dtype, length, n_buckets):
  size = dict(max_len=length, attention_type='@LSHSelfAttention')
  lsh = measure.LSH | {'n_buckets': n_buckets}
  return _training_rates(
    'ReformerLM',
    measure.REFORMER | size,
    (1, length),
    1,
    f'train.compute_dtype = {dtype!r}',
    *(f'LSHSelfAttention.{key} = {value}' for key, value in lsh.items()),
  )


def shakespeare(path):
  with tempfile.TemporaryDirectory() as folder:
    return _run(folder, 'shakespeare_char.gin', '--text', path)[-1]['loss']


if __name__ == '__main__':
  measure.serve(
    generate,
    pretrained,
    narrow,
    many,
    speculate,
    exported,
    batches,
    train,
    reformer,
    shakespeare,
  )
