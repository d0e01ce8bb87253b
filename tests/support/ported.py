"""Copies the programs in tests/ported for either library.

testdata/trax/ported.json holds what they print on Trax 1.4.1. To remake it, and
to see that Trax's trainer takes TRAINER, run this file with a Python that has
Trax.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).absolute().parents[2]
RECORD = ROOT / 'testdata' / 'trax' / 'ported.json'
RECORDED = json.loads(RECORD.read_text())
TRAINER = [
  '--config_file=copy.gin',
  '--config=train.steps=2',
  *('--config', 'ReformerLM.dropout = 0.0'),
  '--output_dir=run',
]


def copy_programs(folder, library):
  for file in (ROOT / 'tests' / 'ported').glob('*.*'):
    text = file.read_text().replace('trax', library)
    if library == 'jaxlm':
      text = text.replace('import gym', 'import gymnasium as gym')
    (folder / file.name).write_text(text)


def python(folder, *args):
  return subprocess.check_output([sys.executable, *args], cwd=folder, text=True)


def record(folder):
  copy_programs(folder, 'trax')
  python(folder, '-m', 'trax.trainer', *TRAINER)
  assert (folder / 'run' / 'model.pkl.gz').exists()
  results = {
    name: json.loads(python(folder, f'{name}.py').splitlines()[-1])
    for name in RECORDED
  }
  RECORD.write_text(json.dumps(results, separators=(',', ':')))


if __name__ == '__main__':
  with tempfile.TemporaryDirectory() as folder:
    record(pathlib.Path(folder))
