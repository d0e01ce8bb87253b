"""Writes this folder's run, weights and tokens, and records what they give.

They stand for files that users already have. So if a change makes
tests/checkpoints/test_formats.py fail, mend the reader: do not run this again.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import numpy as np

import jaxlm
from jaxlm.checkpoints import saved

PROMPT, LATER = 'The ', 24


def command(*args):
  subprocess.run([sys.executable, '-m', 'jaxlm', *map(str, args)], check=True)


if saved.FORMAT != 1:
  sys.exit('This jaxlm writes another format. Give that its own folder.')
os.chdir(pathlib.Path(__file__).parent)
for folder in ('run', 'prepared'):
  shutil.rmtree(folder, ignore_errors=True)

command('train', 'tiny.gin', '--output-dir', 'run')
# TensorBoard's files are named after the host.
for folder in ('run/train', 'run/eval'):
  shutil.rmtree(folder)
# Orbax's marks name their folder in full, and nothing reads their text.
for mark in pathlib.Path('run').rglob('commit_success.txt'):
  mark.write_text(mark.read_text().replace(f'{os.getcwd()}/', ''))
pathlib.Path('run/.lock').unlink(missing_ok=True)
command(
  *('data', 'prepare', 'text.txt', '--lines'),
  *('--tokenizer', 'run', '--output', 'prepared'),
)
with tempfile.TemporaryDirectory() as unbroken:
  command('train', 'tiny.gin', '--output-dir', unbroken, '--steps', LATER)
  lines = pathlib.Path(unbroken, 'metrics.jsonl').read_text().splitlines()

lm = jaxlm.load('run')
lm.model().save_to_file('weights.safetensors')
ids = lm.tokenizer.encode(PROMPT)
recorded = {
  'prompt': PROMPT,
  'ids': ids.tolist(),
  'continuation': lm.generate([PROMPT], 24, temperature=0)[0],
  'later_step': LATER,
  'later_losses': {
    row['mode']: row['loss']
    for row in map(json.loads, lines)
    if row['step'] == LATER
  },
  'last_logits': np.asarray(lm.logits([ids]))[0, -1].tolist(),
}
pathlib.Path('recorded.json').write_text(json.dumps(recorded, indent=2) + '\n')
