"""Times each feature twice on a small GPT-2, with one size made tenfold."""

import functools
import itertools
import pathlib
import subprocess
import sys
import sysconfig
import tempfile
import time

import measure

USUAL = dict(prompt=200, batch=3, depth=3, vocabulary=3000, corpus=60_000)
TOKENS = 40
CONFIG = """
include 'quickstart.gin'
context = 2560
text_inputs.length = {prompt}
text_inputs.batch_size = {batch}
DecoderLM:
  vocab_size = {vocabulary}
  n_layers = {depth}
  positions = 'learned'
  norm = @LayerNorm
  ff_activation = @FastGelu
  gated = False
  qk_norm = False
  use_bias = True
  tie_embeddings = True
  start_token = False
train.eval_steps = 1
train.sample_prompt = None
"""


def _twice(work):
  seconds = []
  for i in range(2):
    start = time.perf_counter()
    work(i)
    seconds.append(time.perf_counter() - start)
  return seconds


def _commands(folder):
  train = 'train {0}/gin --text {0}/text --tokenizer {0}/bpe0 --output-dir {0}'
  for name, line in {
    'tokenizer': 'tokenizer train {0}/text -o {0}/bpe{1} --vocab-size 999',
    'train 5 steps': train + '/run{1} --steps 5',
    'resume': train + '/run{1} --steps 6',
    'sample': 'sample {0}/run0 --prompt def --max-new-tokens 40',
    'eval': 'eval {0}/run0 --text {0}/text',
    'export hf': 'export {0}/run0 {0}/hf{1} --format hf',
    'convert': 'convert {0}/hf0 {0}/converted{1}',
  }.items():

    def run(i, line=line):
      words = line.format(folder, i).split()
      command = [sys.executable, '-m', 'jaxlm', *words]
      subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    yield f'jaxlm {name}', _twice(run)


def _calls(folder, text, size):
  yield 'import', _twice(lambda _: __import__('jaxlm.inference.loading'))
  import jaxlm
  from jaxlm.supervised import decoding

  yield 'load', _twice(lambda _: jaxlm.load(f'{folder}/run0'))
  lm = jaxlm.load(f'{folder}/run0')
  yield 'tokenise', _twice(lambda _: lm.tokenizer.encode(text))
  ids = lm.tokenizer.encode(text)[: size['batch'] * size['prompt']]
  ids = ids.reshape(size['batch'], -1)
  model, fresh = lm.model('predict'), lm.model('eval')
  stream = functools.partial(decoding.autoregressive_sample_stream, model, ids)
  for name, work in {
    'init': lambda i: fresh.init(jaxlm.shapes.signature(ids)),
    'save_to_file': lambda i: fresh.save_to_file(f'{folder}/file{i}'),
    'init_from_file': lambda i: fresh.init_from_file(f'{folder}/file{i}'),
    'score': lambda i: lm.score(ids),
    'generate': lambda i: lm.generate(ids, TOKENS, top_p=0.9, stop=()),
    'stream': lambda i: list(lm.stream(ids[0], TOKENS, stop=())),
    'beam_search': lambda i: lm.beam_search(ids, 4, TOKENS, stop=()),
    'autoregressive_sample_stream': lambda i: list(
      itertools.islice(stream(len(ids)), TOKENS)
    ),
    'export stablehlo': lambda i: jaxlm.export.save(
      lm, f'{folder}/served{i}', 'stablehlo'
    ),
  }.items():
    yield name, _twice(work)


def features(grown):
  size = {name: n * (10 if name == grown else 1) for name, n in USUAL.items()}
  files = sorted(pathlib.Path(sysconfig.get_path('stdlib')).glob('[a-z]*.py'))
  text = ''.join(file.read_text('utf-8') for file in files)[: size['corpus']]
  with tempfile.TemporaryDirectory() as folder:
    pathlib.Path(folder, 'text').write_text(text, 'utf-8')
    pathlib.Path(folder, 'gin').write_text(CONFIG.format(**size))
    return dict([*_commands(folder), *_calls(folder, text, size)])


if __name__ == '__main__':
  measure.serve(features)
