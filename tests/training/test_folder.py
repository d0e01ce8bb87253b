"""What a run has stored survives odd names, copies, moves and hang-ups."""

import io
import json
import os
import shutil
import signal
import sys

import grain
import numpy as np
import pytest
from support.arrays import assert_same, floats
from support.commands import contents
from support.training import at
from tensorboardX import record_writer

from jaxlm import layers as tl
from jaxlm import optimizers
from jaxlm.checkpoints.runs import Run
from jaxlm.supervised import training
from jaxlm.training.run.experiment import Experiment

BATCH = floats(2, 3), floats(2, 1, seed=1), np.ones((2, 1), np.float32)


def make_loop(folder, batches=(BATCH,) * 20, **options):
  task = training.TrainTask(batches, tl.L2Loss(), optimizers.SGD(0.1), None, 2)
  return training.Loop(
    tl.Dense(1), task, output_dir=folder, n_devices=1, **options
  )


def never(step):
  return False


@pytest.fixture(scope='module')
def four_steps(tmp_path_factory):
  folder = tmp_path_factory.mktemp('run')
  make_loop(folder, permanent_checkpoint_at=lambda step: step == 2).run(4)
  return folder


@pytest.fixture
def run(four_steps, tmp_path):
  return shutil.copytree(four_steps, tmp_path / 'run')


def names(run):
  return sorted(os.listdir(run / 'checkpoints'))


@pytest.mark.parametrize(
  'name',
  [
    'runs\\a',
    'd [1]/run',
    pytest.param('a**b? #%20{é}/gs:/c.__lock/\udcff', marks=pytest.mark.slow),
  ],
)
def test_a_run_with_an_odd_name_resumes(tmp_path, name):
  loop = make_loop(tmp_path / name)
  loop.run(2)
  assert names(tmp_path / name) == ['2']
  assert os.listdir(tmp_path) == [name.split('/')[0]]
  assert_same(make_loop(tmp_path / name).model.weights, loop.model.weights)


def test_the_parent_of_a_link_is_that_of_its_target(run, tmp_path):
  (tmp_path / 'link').symlink_to(run / 'train')
  assert make_loop(tmp_path / 'link' / '..').step == 4


@pytest.mark.parametrize('url', ['s3://bucket/run', 'gs://bucket/d [1]'])
def test_a_url_that_orbax_cannot_use_is_refused(url):
  with pytest.raises(ValueError, match='hoose another folder'):
    Run(url)


def test_a_half_written_checkpoint_from_a_bucket_is_passed_over(run):
  for step in ('6', '8'):
    half = shutil.copytree(run / 'checkpoints/4', run / 'checkpoints' / step)
    (half / 'commit_success.txt').unlink()
    shutil.rmtree(half / 'model')
  loop = make_loop(run)
  assert loop.step == 4
  loop.run(2)
  assert names(run) == ['2', '6']
  assert_same(make_loop(run).model.weights, loop.model.weights)


def test_checkpoints_that_an_older_orbax_left_unmarked_resume(run):
  for mark in run.rglob('commit_success.txt'):
    mark.unlink()
  (run / 'checkpoints' / '6').mkdir()
  assert make_loop(run).step == 4


@pytest.mark.parametrize('pattern', ['checkpoints', 'checkpoints/[0-9]'])
def test_a_run_whose_checkpoints_were_moved_is_refused(run, tmp_path, pattern):
  for path in list(run.glob(pattern)):
    shutil.move(path, tmp_path)
  before = contents(run)
  with pytest.raises(ValueError, match='none of its checkpoints'):
    make_loop(run).run(1)
  assert contents(run) == before


def test_a_run_that_never_saved_restarts_only_as_it_was(tmp_path):
  for _ in range(2):
    same = Experiment(data={'hash': 'one'})
    make_loop(tmp_path, checkpoint_at=never, experiment=same).run(2)
  rows = (tmp_path / 'metrics.jsonl').read_text().splitlines()
  assert [json.loads(row)['step'] for row in rows] == [1, 2]
  with pytest.raises(ValueError, match='different experiment'):
    make_loop(tmp_path, experiment=Experiment(data={'hash': 'other'}))


def test_a_kept_checkpoint_that_is_put_back_is_not_pruned(run, tmp_path):
  def archive(loop):
    for name in ('2', '4'):
      shutil.move(run / 'checkpoints' / name, tmp_path)

  make_loop(run, callbacks=[at(5, archive)]).run(2)
  for name in ('2', '4'):
    shutil.move(tmp_path / name, run / 'checkpoints')
  loop = make_loop(run)
  loop.run(2)
  assert names(run) == ['2', '8']
  assert Run(run).resolve('model_2') == '2'


def test_a_deleted_checkpoint_is_not_called_damaged(run):
  shutil.rmtree(run / 'checkpoints' / '2')
  with pytest.raises(FileNotFoundError, match='2 was moved or deleted'):
    Run(run).read('model_2')


def test_an_earlier_step_does_not_overwrite_a_kept_one(run):
  loop, before = make_loop(run), contents(run / 'checkpoints')
  loop.step = 1
  with pytest.raises(ValueError, match='already saved step 4'):
    loop.run(1)
  assert contents(run / 'checkpoints') == before


def test_a_hang_up_saves_first_even_if_it_comes_twice(run):
  def hang_up(loop):
    for _ in range(2):
      signal.raise_signal(signal.SIGHUP)

  previous = signal.signal(signal.SIGHUP, lambda *_: sys.exit('hung up'))
  try:
    with pytest.raises(SystemExit, match='hung up'):
      make_loop(run, callbacks=[at(5, hang_up)]).run(9)
  finally:
    signal.signal(signal.SIGHUP, previous)
  assert names(run) == ['2', '5']


@pytest.mark.parametrize(
  ('name', 'open_pair'),
  [('stderr', os.pipe), ('stdout', os.pipe), ('stderr', os.openpty)],
)
def test_an_output_that_closes_saves_first(run, monkeypatch, name, open_pair):
  reader, writer = open_pair()
  os.close(reader)
  speak = at(5, lambda loop: print('five', flush=True))
  loop = make_loop(
    run, callbacks=[speak], checkpoint_at=never, eval_at=lambda step: step == 5
  )
  # Unbuffered, or closing it would fail too.
  with (
    io.TextIOWrapper(io.FileIO(writer, 'w'), write_through=True) as stream,
    monkeypatch.context() as patch,
    pytest.raises(OSError, match=r'Broken pipe|Input/output'),
  ):
    patch.setattr(sys, name, stream)
    loop.run(9)
  assert names(run) == ['2', '5']


def test_a_full_disk_under_the_event_files_stops_the_run(run, monkeypatch):
  def write(self, record, write=record_writer.RecordWriter.write):
    if b'L2Loss' in record:
      raise OSError('No space left on device')
    write(self, record)

  monkeypatch.setattr(record_writer.RecordWriter, 'write', write)
  with pytest.raises(OSError, match='No space left'):
    make_loop(run).run(2)
  assert make_loop(run).step == 4


class Records:
  """Has the default `repr`, with an address, and counts what is read."""

  n_read = 0

  def __len__(self):
    return 40

  def __getitem__(self, i):
    self.n_read += 1
    return floats(3, seed=i), floats(1, seed=i + 1), np.ones(1, np.float32)


def loader(source, seed=0):
  return grain.DataLoader(
    data_source=source,
    sampler=grain.samplers.IndexSampler(40, shuffle=True, seed=seed),
    operations=[grain.transforms.Batch(2)],
    read_options=grain.ReadOptions(0, 0),
  )


def test_a_grain_data_loader_saves_and_resumes(tmp_path):
  first, second = Records(), Records()
  straight = make_loop(tmp_path, loader(first))
  straight.run(5)
  resumed = make_loop(tmp_path, loader(second))
  assert (resumed.step, second.n_read) == (4, 2)  # The sample batch alone.
  resumed.run(1)
  assert_same(resumed.model.weights, straight.model.weights)
  with pytest.raises(ValueError, match='Sampler in checkpoint does not match'):
    make_loop(tmp_path, loader(Records(), seed=1))


class Counter:
  """An iterator whose state is not JSON."""

  def __init__(self):
    self.count = np.zeros(1, np.float32)

  def __iter__(self):
    return self

  def __next__(self):
    self.count = self.count + 1
    return BATCH[0], BATCH[1] + self.count, BATCH[2]

  def get_state(self):
    return self.count

  def set_state(self, state):
    self.count = state


def test_an_iterator_whose_state_is_not_json_is_read_up_to_its_place(tmp_path):
  make_loop(tmp_path, Counter()).run(2)
  make_loop(tmp_path, counter := Counter())
  assert counter.count == 3
