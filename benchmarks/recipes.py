"""Trains the small recipes from the command line, and prints what they learn.

python benchmarks/recipes.py translation /usr/share/trans/de-en
python benchmarks/recipes.py ctrl tinyshakespeare.txt
python benchmarks/recipes.py llaminate tinyshakespeare.txt
"""

import collections
import contextlib
import math
import pathlib
import subprocess
import sys
import sysconfig
import tempfile
import time

import jaxlm

ROOT = pathlib.Path(__file__).absolute().parents[1]


def run(line):
  command = [sys.executable, '-m', 'jaxlm', *line.split()]
  return subprocess.check_output(command, text=True)


def train(line, folder):
  start = time.perf_counter()
  run(f'train {line} --output-dir {folder}')
  rows = pathlib.Path(folder, 'metrics.jsonl').read_text().splitlines()
  print(f'{line}: {time.perf_counter() - start:.0f} s, {rows[-1]}', flush=True)


def translation(dictionary):
  script = [sys.executable, ROOT / 'examples/dictionary_pairs.py', dictionary]
  pathlib.Path('pairs.jsonl').write_bytes(subprocess.check_output(script))
  run(
    'tokenizer train pairs.jsonl --field source --field target -o bpe.json '
    '--vocab-size 2000 --special <pad> --special </s>'
  )
  for name, more in (
    ('Transformer', ''),
    ('Reformer', 'translation_reformer.gin'),
  ):
    train(
      f'translation_small.gin {more} --data pairs.jsonl --tokenizer bpe.json',
      name,
    )
    print(
      run(f'bleu {name} --data pairs.jsonl --split train[97%:]'), flush=True
    )


def ctrl(shakespeare):
  verse = shakespeare.read_text()
  files = sorted(pathlib.Path(sysconfig.get_path('stdlib')).glob('[a-z]*.py'))
  python = '\n'.join(file.read_text() for file in files)[: len(verse)]
  texts = {'<verse>': verse, '<python>': python}
  for code, text in texts.items():
    pathlib.Path(f'{code}.txt').write_text(text)
  run(
    'tokenizer train <verse>.txt <python>.txt -o bpe.json --vocab-size 1024 '
    '--special <verse> --special <python>'
  )
  for code in texts:
    options = f'--tokenizer bpe.json --control-code {code}'
    run(f'data prepare {code}.txt -o {code} {options}')
  train('ctrl_small.gin --data <verse> --data <python>', 'run')

  # Samples are judged apart from the model, by each text's character counts.
  counts = {code: collections.Counter(text) for code, text in texts.items()}

  def judged(sample):
    return max(
      counts, key=lambda k: sum(math.log1p(counts[k][c]) for c in sample)
    )

  lm = jaxlm.load('run')
  for code, text in texts.items():
    held_out = range(len(text) - 80_000, len(text), 400)
    best = [lm.attribute(text[i : i + 200])[0].code for i in held_out]
    # The last quarter comes after the window has slid.
    ends = [
      sample[-len(sample) // 4 :] for sample in lm.generate([code] * 100, 256)
    ]
    print(
      f'{code}: {best.count(code)} of {len(best)} passages attributed, and '
      f'{[*map(judged, ends)].count(code)} of {len(ends)} samples follow it'
    )


def llaminate(shakespeare):
  lines = [line for line in shakespeare.read_text().splitlines() if line]
  pathlib.Path('lines.txt').write_text('\n'.join(lines))
  train(
    'llaminate_small.gin --data lines.txt -p byte_group_inputs.lines=True',
    'run',
  )
  print(jaxlm.load('run').generate(['KING RI', 'What is'], temperature=0))


if __name__ == '__main__':
  recipe = {f.__name__: f for f in (translation, ctrl, llaminate)}[sys.argv[1]]
  file = pathlib.Path(sys.argv[2]).absolute()
  with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    recipe(file)
