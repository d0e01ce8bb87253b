"""The eight workloads of the table in docs/performance.md."""

import functools
import os
import tempfile

from racing import Contestant, ask, ours, race
from workers import measure

GPT2 = measure.PRETRAINED[0]
_BYTES = {'float32': 4, 'bfloat16': 2, 'int8': 1}
# Of each model, the weights that a token is multiplied by.
_SMALL, _GPT2, _DENSE, _SPARSE = 3.21e6, 123.5e6, 302e6, 21e6
# Six operations for each such weight, and for each key and value that is read.
_TRAINING, _REFORMER = 67.8e6, 21.2e6


def _decoding(contestants, n_weights, dtype='float32', n_rows=1):
  work = n_weights * _BYTES[dtype] / n_rows, 2 * n_weights, dtype
  return [c.doing(*work) for c in contestants]


def decode(args):
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py sample trax'),
    ours('autoregressive_sample', 'trax_api.py sample jaxlm', Trax=6),
    ours('autoregressive_sample_stream', 'trax_api.py stream jaxlm', Trax=6),
    ours('generate', 'native.py generate', Trax=6),
  ]
  title = '1. Decode a small TransformerLM, tokens/s'
  return race(title, _decoding(contestants, _SMALL), args.rounds)


@functools.cache
def _gguf(python, programs):
  folder = tempfile.TemporaryDirectory()
  ask(python, f'llama_cpp.py convert {GPT2} {programs} {folder.name}')
  return folder


def _llama_cpp(args, kind, n_rows):
  if not all(map(os.path.exists, (args.llama, args.torch))):
    return Contestant('llama.cpp', f'{args.llama} or {args.torch}', '')
  file = f'{_gguf(args.torch, args.llama).name}/{kind}'
  command = f'llama_cpp.py decode {args.llama} {file} {n_rows}'
  return Contestant('llama.cpp', args.torch, command)


def gpt2(args):
  own, loop = f'native.py pretrained {GPT2}', {'generate': 0.85}
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py sample trax gpt2'),
    Contestant('transformers', args.torch, f'pytorch.py pretrained {GPT2}'),
    _llama_cpp(args, 'F32', 1),
    ours('generate', own, transformers=1.7, **{'llama.cpp': 0}),
    ours('generate, sampled', f'{own} sampled', generate=0),
    ours('stream', f'{own} stream', **loop),
    ours('autoregressive_sample_stream', f'{own} trax', **loop),
  ]
  title = '2. Decode GPT-2 in float32, tokens/s'
  return race(title, _decoding(contestants, _GPT2), args.rounds)


def _narrow(args, title, n_rows, target, floats):
  contestants = []

  def enter(contestant, dtype):
    contestants.extend(_decoding([contestant], _GPT2, dtype, n_rows))

  for dtype in floats:
    command = f'pytorch.py narrow {GPT2} {dtype} {n_rows}'
    enter(Contestant(f'transformers, {dtype}', args.torch, command), dtype)
  enter(_llama_cpp(args, 'Q8_0', n_rows), 'int8')
  command = f'native.py narrow {GPT2} {n_rows}'
  for dtype in floats:
    rivals = {f'transformers, {dtype}': 0}
    enter(ours(dtype, f'{command} {dtype}', **rivals), dtype)
  for dtype in ('float32', 'bfloat16'):
    rivals = {'transformers, bfloat16': target, 'llama.cpp': 0}
    enter(ours(f'int8, {dtype}', f'{command} {dtype} int8', **rivals), 'int8')
  return race(title, contestants, args.rounds)


def narrow(args):
  return _narrow(args, '3. In lower precisions, tokens/s', 1, 2, ['bfloat16'])


def batch(args):
  title = '4. At batch 16, tokens/s'
  return _narrow(args, title, 16, 1.3, ['float32', 'bfloat16'])


def sparse(args):
  targets = {'Trax': 6, 'dense': 5}
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py sample trax sparse'),
    ours('autoregressive_sample', 'trax_api.py sample jaxlm sparse', **targets),
    ours('generate', 'native.py generate sparse', **targets),
  ]
  dense = _decoding([ours('dense', 'trax_api.py sample jaxlm dense')], _DENSE)
  title = '5. Decode a sparse Transformer, tokens/s'
  return race(title, _decoding(contestants, _SPARSE) + dense, args.rounds)


def train(args):
  trax = Contestant('Trax', args.trax, 'trax_api.py train trax float32')
  contestants = [trax.doing(0, _TRAINING, 'float32')]
  for dtype, target in (('float32', 2.2), ('bfloat16', 3)):
    peer = f'PyTorch, {dtype}'
    targets = {'Trax': target, peer: 1}
    entries = [
      Contestant(peer, args.torch, f'pytorch.py train {dtype}'),
      ours(f'jaxlm train, {dtype}', f'native.py train {dtype}', **targets),
      ours(f'Trainer, {dtype}', f'trax_api.py train jaxlm {dtype}', **targets),
    ]
    contestants += [c.doing(0, _TRAINING, dtype) for c in entries]
  return race('6. Train a TransformerLM, tokens/s', contestants, args.rounds)


def reformer(args):
  size = 'float32 16384 256'
  contestants = [
    Contestant('Trax', args.trax, f'trax_api.py reformer trax {size}'),
    Contestant('transformers', args.torch, f'pytorch.py reformer {size}'),
    ours('Trainer', f'trax_api.py reformer jaxlm {size}', Trax=1.5),
    ours('jaxlm train', f'native.py reformer {size}', Trax=1.5),
  ]
  contestants = [c.doing(0, _REFORMER, 'float32') for c in contestants]
  narrower = ours(
    'jaxlm train, bfloat16', 'native.py reformer bfloat16 16384 256', Trax=0
  )
  contestants.append(narrower.doing(0, _REFORMER, 'bfloat16'))
  return race('7. Train a ReformerLM, tokens/s', contestants, args.rounds)


def shakespeare(args):
  title = f'8. Tiny Shakespeare to a loss of {measure.TARGET_LOSS}, seconds'
  if not os.path.exists(args.text):
    print(f'\n{title}\n  skipped: there is no {args.text}; give --text')
    return None
  contestants = [
    Contestant('PyTorch', args.torch, 'pytorch.py shakespeare'),
    ours('jaxlm train', 'native.py shakespeare', PyTorch=3.5),
  ]
  return race(title, contestants, args.rounds, args.text)


ALL = decode, gpt2, narrow, batch, sparse, train, reformer, shakespeare
