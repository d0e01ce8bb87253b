"""Trains in real processes, which join on loopback as the hosts of a pod."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil

CONFIG = """
include 'documents.gin'
import witness
context = 16
prepared_inputs.batch_size = 8
prepared_inputs.held_out = 0.2
DecoderLM:
  d_model = 16
  d_ff = 16
  n_layers = 2
  dropout = 0.1
  zero_init = False
train.optimizer = @Momentum
train.compute_dtype = 'float32'
train.scan = True
train.eval_frequency = 2
train.eval_steps = None
train.additional_eval_streams = [@named_stream()]
named_stream.name = 'odd'
named_stream.stream = @witness.examples()
train.metrics = {'loss': @WeightedCategoryCrossEntropy(), 'id': @witness.Id()}
"""
WITNESS = """
import os

import gin
import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm.data.corpora import prepared

read = prepared.Corpus.tokens


def row(self, start, length):
  with open(f'{os.environ["LOG"]}.rows', 'a') as file:
    print(start, file=file)
  return read(self, start, length)


prepared.Corpus.tokens = row


@gin.configurable
def examples():
  seed = jax.process_index() if 'DISAGREE' in os.environ else 0
  ids = (np.arange(37)[:, None] + seed) ** 2 % 251 * np.ones(16, np.int32)
  batches = np.split(ids.astype(np.int32), range(8, 37, 8))
  return [(x, x, np.ones(x.shape, np.float32)) for x in batches]


@gin.configurable
def Id():
  return tl.Metric('Id', lambda logits, ids: 1.0 * ids, categorical=True)
"""


class Host(subprocess.Popen):
  def __init__(self, folder, name, args, n_devices, env):
    self.path = folder / name
    self.path.with_suffix('.log.rows').write_text('')
    env = os.environ | {
      # Its own cache, since a kill or a full disk may cut an entry short.
      'JAX_COMPILATION_CACHE_DIR': str(folder / 'cache'),
      'JAX_PLATFORMS': 'cpu',
      'JAX_NUM_CPU_DEVICES': str(n_devices),
      'LOG': str(self.path),
      **env,
    }
    with self.path.open('w') as log:
      super().__init__(
        [sys.executable, *map(str, args)],
        cwd=folder,
        env=env,
        stdout=log,
        stderr=log,
        start_new_session=True,
      )

  @property
  def log(self):
    return self.path.read_text()

  def wait_for(self, text):
    while text not in self.log:
      assert self.poll() is None, self.log
      time.sleep(0.01)


def free_port():
  with socket.create_server(('127.0.0.1', 0)) as server:
    return server.getsockname()[1]


@contextlib.contextmanager
def training(folder, run, *args, n_hosts=1, n_devices=1, env=None):
  """Gives the processes, and afterwards checks that they have left nothing."""
  address, segments = f'127.0.0.1:{free_port()}', set(os.listdir('/dev/shm'))
  hosts = []
  try:
    for i in range(n_hosts):
      line = ['-m', 'jaxlm', 'train', 'pod.gin', '--data', 'tokens', *args]
      line += ['--output-dir', run.format(i)]
      if n_hosts > 1:
        line += ['--coordinator', address, '--n-hosts', n_hosts, '--host-id', i]
      name = f'{os.path.basename(run.format(i))}.{n_hosts}.{i}.log'
      hosts.append(Host(folder, name, line, n_devices, env or {}))
    yield hosts
    for host in hosts:
      host.wait(180)
  finally:
    for host in hosts:
      host.kill()
      host.wait()
  for host in hosts:
    log = host.log.replace(str(folder), '')
    warns = re.search('leak|resource_tracker|ResourceWarning', log)
    assert not warns or host.returncode not in (0, -signal.SIGTERM), log
  sessions = {host.pid for host in hosts}
  for process in psutil.process_iter():
    with contextlib.suppress(OSError):
      assert os.getsid(process.pid) not in sessions
  assert set(os.listdir('/dev/shm')) <= segments


def train(*args, **options):
  with training(*args, **options) as hosts:
    pass
  assert not any(host.returncode for host in hosts), '\n'.join(
    h.log for h in hosts
  )
  return hosts
