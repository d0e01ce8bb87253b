"""Records from commit 3a56b16 what its run folders and users' code depend on.

    git worktree add ../released 3a56b16
    PYTHONPATH=../released:tests python testdata/format_1/released/record.py

If a change makes tests/checkpoints/test_released.py fail, mend the change: do
not record from later code.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import gin
import numpy as np
from support import fingerprints
from support.zoo import MODELS

import jaxlm
from jaxlm import layers as tl
from jaxlm import optimizers, shapes

HERE = pathlib.Path(__file__).resolve().parent
RELEASE = pathlib.Path(jaxlm.__file__).resolve().parents[1]
TEXT, LATER = 'The ferry turns', 9
OPTIMIZERS = 'Adafactor Adagrad Adam AdamW Momentum Muon RMSProp SGD SM3'


def as_json(value, depth, indent=''):
  """With a line for each entry of the outer `depth` dictionaries."""
  if not depth or not isinstance(value, dict) or not value:
    return json.dumps(value)
  inner = indent + ' '
  lines = (
    f'{inner}{json.dumps(key)}: {as_json(entry, depth - 1, inner)}'
    for key, entry in value.items()
  )
  return '{\n' + ',\n'.join(lines) + f'\n{indent}}}'


def write(file, value):
  (HERE / file).write_text(as_json(value, 3) + '\n')


def documented():
  for line in (RELEASE / 'docs' / 'api.md').read_text().splitlines():
    marks, _, name = line.partition(' ')
    if marks == '##':
      module = name
    elif marks in ('###', '####'):
      yield f'{module}:{name}'


def record_names():
  def signatures(names, find):
    return {name: fingerprints.parameters(find(name)) for name in names}

  weights = {'w': shapes.ShapeDtype((2, 3)), 'b': shapes.ShapeDtype((3,))}
  slots = {
    name: fingerprints.slot_names(getattr(optimizers, name)(), weights)
    for name in OPTIMIZERS.split()
  }
  names = {
    'gin': signatures(fingerprints.gin_names(), gin.get_configurable),
    'public': signatures(documented(), fingerprints.public),
    'slots': slots,
  }
  write('names.json', names)


def record_model(name):
  model = fingerprints.initialised(name)
  named = tl.named(model)
  slots = fingerprints.slot_names(optimizers.Muon(), named)
  found = {
    'weights': fingerprints.weights(model),
    'muon': [
      x for x in named if f'inner_states.muon.inner_state.0.trace.{x}' in slots
    ],
    'eval': fingerprints.outputs(model),
  }
  if name in fingerprints.WITH_DROPOUT:
    training = fingerprints.initialised(name, 'train', dropout=0.2)
    found['train'] = fingerprints.outputs(training)
  return found


def train(folder, *options):
  command = 'train', HERE / 'lsh.gin', '--output-dir', folder, *options
  subprocess.run(
    [sys.executable, '-m', 'jaxlm', *map(str, command)],
    cwd=HERE.parent,
    env=os.environ | {'PYTHONPATH': str(RELEASE)},
    check=True,
  )


def record_run():
  run = HERE / 'run'
  shutil.rmtree(run, ignore_errors=True)
  train(run.relative_to(HERE.parent))
  # TensorBoard's files are named after the host.
  for folder in ('train', 'eval'):
    shutil.rmtree(run / folder)
  for earlier in sorted((run / 'checkpoints').iterdir())[:-1]:
    shutil.rmtree(earlier)
  # Orbax's marks name their folder in full, and nothing reads their text.
  for mark in run.rglob('commit_success.txt'):
    mark.write_text(mark.read_text().replace(f'{HERE}/', ''))
  (run / '.lock').unlink(missing_ok=True)
  with tempfile.TemporaryDirectory() as unbroken:
    train(unbroken, '--steps', LATER)
    lines = pathlib.Path(unbroken, 'metrics.jsonl').read_text().splitlines()
  rows = list(map(json.loads, lines))
  lm = jaxlm.load(run)
  ids = lm.tokenizer.encode(TEXT)
  recorded = {
    'ids': ids.tolist(),
    'logits': np.asarray(lm.logits([ids]), float)[0].round(7).tolist(),
    'losses': {
      mode: [row['loss'] for row in rows if row['mode'] == mode]
      for mode in ('train', 'eval')
    },
  }
  write('results.json', recorded)


commit = ['git', '-C', RELEASE, 'rev-parse', 'HEAD']
if not subprocess.check_output(commit, text=True).startswith('3a56b16'):
  sys.exit('Put a checkout of 3a56b16 first on PYTHONPATH.')
record_names()
write('models.json', {name: record_model(name) for name in MODELS})
record_run()
