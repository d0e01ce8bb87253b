"""An output is whole and where it was asked for, or it is absent."""

import os
import pathlib
import resource
import signal
import subprocess
import sys

import pytest
from support.arrays import floats, ready
from support.commands import contents, refuse
from support.paths import ROOT

from jaxlm import layers as tl
from jaxlm.checkpoints import runs, saved

KEPT = ROOT / 'testdata' / 'format_1'
URL = 'gs://bucket/x'


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
  'command',
  [
    ('export', KEPT / 'run', URL, '--format', 'stablehlo'),
    ('convert', KEPT / 'run', URL),
    ('data', 'prepare', KEPT / 'text.txt', '-o', 's3://bucket/x'),
  ],
  ids=lambda command: command[0],
)
def test_a_command_refuses_a_bucket(command):
  assert 'not on a mounted file system' in refuse(*command)
  assert os.listdir() == []


def test_a_url_is_not_taken_for_a_local_path():
  layer = ready(tl.Dense(2), floats(1, 2))
  for path in (URL, pathlib.Path(URL)):
    with pytest.raises(ValueError, match='not on a mounted file system'):
      layer.save_to_file(path)
  with pytest.raises(ValueError, match='Give the URL as a string'):
    runs.Run(pathlib.Path(URL))
  assert os.listdir() == []


def test_the_working_folder_is_not_replaced():
  with (
    pytest.raises(FileExistsError, match='new folder inside it'),
    saved.new_folder('.'),
  ):
    pass


def test_a_full_disk_keeps_the_old_weights_file():
  ready(tl.Dense(2), floats(1, 2)).save_to_file('weights')
  before, larger = contents(pathlib.Path()), ready(tl.Dense(99), floats(1, 99))
  limits = resource.getrlimit(resource.RLIMIT_FSIZE)
  with pytest.raises(OSError, match=r'Could not write weights.*too large'):
    try:
      resource.setrlimit(resource.RLIMIT_FSIZE, (10000, limits[1]))
      larger.save_to_file('weights')
    finally:
      resource.setrlimit(resource.RLIMIT_FSIZE, limits)
  assert contents(pathlib.Path()) == before


WRITER = """
import os, signal, sys
from jaxlm.checkpoints import saved

number = int(sys.argv[1])
signal.signal(number, signal.SIG_DFL)
with saved.new_folder('out') as folder, saved.replacing('file') as file:
  (folder / 'part').write_text('half')
  file.write_text('half')
  if not (worker := os.fork()):
    signal.raise_signal(number)
  os.waitpid(worker, 0)
  print(len(os.listdir()), flush=True)
  signal.raise_signal(number)
"""


@pytest.mark.parametrize(
  'number',
  [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)],
)
def test_a_signal_leaves_no_partial_output(number):
  command = [sys.executable, '-c', WRITER, str(int(number))]
  result = subprocess.run(command, capture_output=True, text=True)
  assert (result.returncode, result.stdout) == (-number, '2\n'), result.stderr
  assert os.listdir() == []
