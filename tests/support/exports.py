"""Runs exports in processes that do not import jaxlm."""

import functools
import json
import pickle
import subprocess
import sys

import pytest
from support.arrays import ids, ready
from support.paths import TORCH
from support.zoo import TINY

import jaxlm
from jaxlm import models

SERVERS = {
  'stablehlo': """
import jax, safetensors.numpy
sampler = jax.export.deserialize(open(f'{folder}/sampler.jax', 'rb').read())
assert sampler.platforms == ('cpu', 'cuda', 'tpu')
weights = safetensors.numpy.load_file(f'{folder}/weights.safetensors')
call = jax.jit(sampler.call)
def serve(request):
  inp = request['inp']
  lengths = np.full(len(inp), inp.shape[1], np.int32)
  rest = dict(repetition_penalty=1.0, prompt_lengths=lengths)
  seed = {'seed': np.uint32(request.get('seed', 0)).astype(np.int32)}
  tokens = call(weights, **rest | request | seed)
  if tokens.min() < 0:
    return int(tokens[0, 0])
  return tokens[:, : request['length']].tolist()
""",
  'savedmodel': """
sys.modules['jax'] = None
import tensorflow as tf
model = tf.saved_model.load(folder)
def serve(request):
  name = 'serving_full' if 'seed' in request else 'serving_default'
  f = model.signatures[name]
  specs, inp = f.structured_input_signature[1], request['inp']
  dtypes = [specs[k].dtype for k in ('inp', 'length', 'top_k', 'top_p')]
  assert dtypes == ['int64', 'int64', 'int32', 'float32']
  try:
    out = f(**{k: tf.constant(v, specs[k].dtype) for k, v in request.items()})
  except tf.errors.InvalidArgumentError as error:
    return error.message
  prompt, new = np.split(out['output_0'].numpy(), [inp.shape[1]], axis=1)
  assert prompt.tolist() == inp.tolist() and new.dtype == 'int64'
  return new.tolist()
""",
}


def serve(kind, folder, requests):
  script = (
    "import json, pickle, sys, numpy as np\nsys.modules['jaxlm'] = None\n"
    f'folder, requests = pickle.load(sys.stdin.buffer)\n{SERVERS[kind]}\n'
    'print(json.dumps(list(map(serve, requests))))'
  )
  result = subprocess.run(
    [sys.executable, '-c', script],
    input=pickle.dumps((str(folder), requests)),
    capture_output=True,
  )
  assert result.returncode == 0, result.stderr.decode()
  return json.loads(result.stdout)


def expected(lm, inp, length, prompt_lengths=None, **settings):
  lengths = [None] * len(inp) if prompt_lengths is None else prompt_lengths
  prompts = [row[:n] for row, n in zip(inp, lengths, strict=True)]
  rows = lm.generate(prompts, length, **settings)
  return [(row + lm.end_tokens * length)[:length] for row in rows]


def own_model(tokenizer, **options):
  model_fn = functools.partial(
    models.DecoderLM, 260, n_layers=1, **TINY | options
  )
  return jaxlm.LanguageModel(
    model_fn, ready(model_fn(mode='eval'), ids(1, 2)), tokenizer
  )


def with_transformers(script, *arguments):
  """The JSON that a script prints, in the environment that has transformers."""
  if not TORCH.exists():
    pytest.skip('It needs transformers in .peers/torch: see CONTRIBUTING.md.')
  return json.loads(subprocess.check_output([TORCH, '-c', script, *arguments]))


def logits_in_transformers(folders, tokens):
  script = """
import json, sys, torch, transformers
def logits(folder):
  model, report = transformers.AutoModelForCausalLM.from_pretrained(
    folder, output_loading_info=True, experts_implementation='eager'
  )
  assert not any(report.values()), report
  return model(torch.tensor(json.loads(sys.argv[1]))).logits.tolist()
print(json.dumps(list(map(logits, sys.argv[2:]))))
"""
  return with_transformers(script, json.dumps(tokens.tolist()), *folders)


def in_transformers(folder, text):
  """The ids, logits and decoded text that transformers gets from a folder."""
  script = """
import json, sys, transformers
folder, text = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
load = transformers.AutoModelForCausalLM.from_pretrained
model, report = load(folder, output_loading_info=True)
assert not any(report.values()), report
ids = tokenizer(text, return_tensors='pt').input_ids
logits = model(ids).logits[0].tolist()
print(json.dumps([ids[0].tolist(), logits, tokenizer.decode(ids[0])]))
"""
  return with_transformers(script, folder, text)


def t5_in_transformers(folder, text):
  """A source's ids, its greedy target and that target's logits."""
  script = """
import json, sys, transformers
folder, text = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
load = transformers.AutoModelForSeq2SeqLM.from_pretrained
model, report = load(folder, output_loading_info=True)
assert not any(report.values()), report
ids = tokenizer(text, return_tensors='pt', padding=True).input_ids
# Its cache fails if the decoder has more blocks than the encoder.
target = model.generate(ids, max_new_tokens=6, use_cache=False)[:, 1:]
logits = model(ids, labels=target).logits
print(json.dumps([x[0].tolist() for x in (ids, target, logits)]))
"""
  return with_transformers(script, folder, text)
