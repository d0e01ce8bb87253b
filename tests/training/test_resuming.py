"""A run goes on from a checkpoint as if it had never stopped."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys

import gin
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support.arrays import assert_same, assert_within, ids
from support.commands import contents, logged, refuse, stored, succeed
from support.corpora import DOCUMENTS, prepared
from support.zoo import TINY

from jaxlm import config, data, models, optimizers
from jaxlm.supervised import trainer_lib

CONFIG = """
include 'quickstart.gin'
context = 16
text_inputs.path = 'text'
text_inputs.batch_size = 4
DecoderLM:
  d_model = 16
  d_ff = 16
  n_layers = 1
  dropout = 0.1
train.optimizer = @Adam
train.compute_dtype = 'float32'
train.mesh = 'data=1'
train.eval_frequency = 2
train.eval_steps = None
train.sample_prompt = None
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
  """The working directory, with a config and a text of 7 steps an epoch."""
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'tiny.gin').write_text(CONFIG)
  (tmp_path / 'text').write_text(''.join(map(chr, 97 + ids(520))))
  return tmp_path


def train(run, steps):
  return ['train', 'tiny.gin', '--output-dir', run, '--steps', str(steps)]


def watch_steps(monkeypatch):
  """Gives a list that gets each training step's trainer, batch and controls."""
  steps, start = [], optimizers.Trainer.start_step

  def record(self, batch, rng, step, controls, *args, **kwargs):
    steps.append((self, batch, dict(controls)))
    return start(self, batch, rng, step, controls, *args, **kwargs)

  monkeypatch.setattr(optimizers.Trainer, 'start_step', record)
  return steps


@pytest.mark.slow
def test_a_restart_repeats_the_batches_and_learning_rates(folder, monkeypatch):
  steps = watch_steps(monkeypatch)
  for run, last in (('straight', 20), ('broken', 10), ('broken', 20)):
    succeed(*train(run, last))
  fed = [(batch, controls['learning_rate']) for _, batch, controls in steps]
  assert len(fed) == 40
  assert len({float(rate) for _, rate in fed[10:20]}) > 5
  assert_same(fed[20:], fed[:20])
  assert_same(stored('broken'), stored('straight'))


@pytest.mark.slow
@pytest.mark.parametrize('last', [4, 9])
def test_a_failed_save_fails_the_command(last, folder, monkeypatch):
  async def full_disk(*args, **kwargs):
    raise OSError('No space left on device')

  succeed(*train('run', 2))
  before = contents(folder / 'run' / 'checkpoints' / '2')
  assert before
  monkeypatch.setattr(ocp.JsonCheckpointHandler, '_save_fn', full_disk)
  message = refuse(*train('run', last))
  assert re.search('Could not save step 4.*No space left', message)
  assert contents(folder / 'run' / 'checkpoints' / '2') == before


# Counts the changes that a save makes to files, and dies before the n-th.
DYING = """
import os, signal, sys
from jaxlm import cli

n, count = int(sys.argv.pop(1)), 0

def hook(event, args):
  global count
  writes = event == 'open' and args[2] & (os.O_WRONLY | os.O_RDWR)
  if writes or event in ('os.mkdir', 'os.rename', 'os.remove', 'os.rmdir'):
    in_rmtree = event in ('os.remove', 'os.rmdir') and args[1] != -1
    if in_rmtree or '/checkpoints/' in str(args[0]):
      count += 1
      os.write(1, b'+')
      if count == n:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(hook)
cli.main()
"""


@pytest.mark.slow
def test_kills_at_ten_points_of_a_save(folder):
  env = os.environ | {'XDG_CACHE_HOME': str(folder), 'JAX_PLATFORMS': 'cpu'}

  def launch(run, n):
    shutil.copytree('start', run)
    command = [sys.executable, '-c', DYING, str(n), *train(run, 4)]
    return subprocess.run(command, env=env, capture_output=True, timeout=180)

  succeed(*train('start', 2))
  whole = launch('whole', 0)
  assert whole.returncode == 0, whole.stderr
  succeed(*train('whole', 6))
  n_changes, resumed = whole.stdout.count(b'+'), set()
  assert n_changes >= 10
  for n in np.linspace(1, n_changes, 10).astype(int):
    run = f'killed{n}'
    assert launch(run, n).returncode == -signal.SIGKILL
    last = max(filter(str.isdigit, os.listdir(f'{run}/checkpoints')))
    assert f'resumed at step {last}' in succeed(*train(run, 6)).stderr
    assert_same(stored(run), stored('whole'))
    assert os.listdir(f'{run}/checkpoints') == ['6']
    resumed.add(last)
  assert resumed == {'2', '4'}


@pytest.mark.slow
def test_a_resume_does_not_read_its_way_through_the_data(tmp_path, monkeypatch):
  prepared(tmp_path, DOCUMENTS * 100)
  starts, read = [], data.corpora.prepared.Corpus.tokens

  def row(self, start, length):
    starts.extend([start] * (start < self.n_training))
    return read(self, start, length)

  def run(steps):
    starts.clear()
    inputs = data.prepared_inputs(tmp_path / 'tokens', None, 2, 8, 0.1)
    model = functools.partial(models.DecoderLM, 256, n_layers=1, **TINY)
    trainer_lib.train(
      tmp_path / 'run', model, inputs=inputs, steps=steps, mesh='data=1'
    )
    return list(starts)

  monkeypatch.setattr(data.corpora.prepared.Corpus, 'tokens', row)
  earlier, later = run(40), run(44)
  assert len(set(earlier)) >= 80
  assert len(set(later) - set(earlier[:80])) >= 8
  # The first batch gives the shapes, and a few more are read ahead of it.
  assert not set(later) & set(earlier[16:80])


@pytest.mark.slow
def test_a_bound_checkpoint_gives_the_loss_at_step_zero(folder):
  succeed(*train('source', 10))
  gin.clear_config()
  config.parse(['tiny.gin'], ["train.init_checkpoint='source'"])
  loop, rows = trainer_lib.train('new', steps=0), logged(folder / 'source')
  assert loop.step == 0
  assert rows[-1]['loss'] < rows[0]['loss'] - 0.1
  assert_within(loop.run_evals()['loss'], rows[-1]['loss'])
