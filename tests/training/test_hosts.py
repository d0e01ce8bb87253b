"""Real processes on loopback: several hosts, signals, kills and full disks."""

import functools
import json
import os
import random
import re
import resource
import signal
import time
import urllib.request

import numpy as np
import pytest
from support.arrays import assert_close, assert_same
from support.commands import contents, refuse, stored
from support.corpora import DOCUMENTS, prepared
from support.hosts import CONFIG, WITNESS, Host, free_port, train, training

import jaxlm
from jaxlm import layers as tl
from jaxlm import models
from jaxlm.checkpoints.runs import Run


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
  folder = tmp_path_factory.mktemp('hosts')
  prepared(folder, DOCUMENTS * 20)
  (folder / 'pod.gin').write_text(CONFIG)
  (folder / 'witness.py').write_text(WITNESS)
  return folder


def metrics(run, name, mode, task=None):
  rows = map(json.loads, (run / 'metrics.jsonl').read_text().splitlines())
  return {
    row['step']: row[name]
    for row in rows
    if (row['mode'], row.get('task')) == (mode, task) and name in row
  }


@pytest.mark.slow
def test_two_hosts_then_one_then_four(folder):
  extras = '-p', "train.sample_prompt='a'", '-p', 'train.histogram_frequency=8'
  train(folder, 'straight', '--steps', 24, *extras)
  chief, other = train(
    *(folder, 'moved', '--steps', 16, '--mesh', 'fsdp=2,model=2', *extras),
    n_hosts=2,
    n_devices=2,
  )
  assert 'on 4 x cpu (fsdp=2, model=2) of 2 hosts' in chief.log
  assert 'loss' not in other.log
  assert 'Involuntary' not in chief.log
  rows = [
    set(host.path.with_suffix('.log.rows').read_text().split()[-32:])
    for host in (chief, other)
  ]
  assert not rows[0] & rows[1]
  train(folder, 'moved', '--steps', 20, '-p', 'train.scan=False', n_devices=2)
  # Here a pair of hosts needs the same rows.
  train(folder, 'moved', '--steps', 24, '--mesh', 'data=2,model=2', n_hosts=4)

  moved, straight = folder / 'moved', folder / 'straight'
  assert_close(stored(moved), stored(straight))
  for mode, task in (('train', None), ('eval', '0'), ('eval', 'odd')):
    losses = metrics(moved, 'loss', mode, task)
    assert len(losses) == 13
    assert_close(losses, metrics(straight, 'loss', mode, task))
  means = set(metrics(moved, 'id', 'eval', 'odd').values())
  assert [*means] == pytest.approx(
    [np.mean(np.arange(37) ** 2 % 251)] * len(means)
  )
  samples = metrics(moved, 'sample', 'eval')
  assert len(samples) == 8
  assert samples.items() <= metrics(straight, 'sample', 'eval').items()


@pytest.mark.slow
@pytest.mark.parametrize('victim', [0, 1])
def test_sigterm_to_one_host_saves_and_stops_all(folder, victim):
  run, rarely = f'term{victim}', 'train.eval_frequency=100000'
  with training(
    folder, run, '--steps', 10**5, '-p', rarely, n_hosts=2
  ) as hosts:
    hosts[0].wait_for('eval odd')
    time.sleep(1)
    hosts[victim].terminate()
  assert [host.returncode for host in hosts] == [-signal.SIGTERM] * 2
  [step] = re.findall(r'Stopped and saved at step (\d+)', hosts[0].log)
  assert Run(folder / run).latest().split('_')[0] == step


@pytest.mark.slow
@pytest.mark.parametrize('victim', [0, 1])
def test_when_one_host_dies_the_other_says_so(folder, victim):
  args = folder, f'dead{victim}', '--host-timeout', 10
  with training(*args, '--steps', 10**5, n_hosts=2) as hosts:
    hosts[0].wait_for('step      8')
    hosts[victim].kill()
  survivor = hosts[1 - victim]
  assert survivor.returncode
  assert re.search('another host has stopped|another task died', survivor.log)
  assert 'resumed at step' in train(*args, '--steps', 4)[0].log


@pytest.mark.slow
@pytest.mark.parametrize(
  ('run', 'env', 'message'),
  [
    ('own{}', {}, 'do not share'),
    ('apart', {'DISAGREE': ''}, 'different batches'),
  ],
)
def test_hosts_that_disagree_are_refused(folder, run, env, message):
  with training(folder, run, '--steps', 2, n_hosts=2, env=env) as hosts:
    pass
  assert all(host.returncode for host in hosts)
  assert message in hosts[0].log


SCRIPT = """
import sys

import numpy as np

import jaxlm

jaxlm.hosts.join(sys.argv[1], 2, int(sys.argv[2]), timeout=10)
lm = jaxlm.load('whole', mesh='model=2', imports=['witness'])
print(lm.generate(['a', 'bc'], 9), lm.beam_search(['a'], 2, 3)[0][0].output)
print(np.round(lm.score(['abc'])[0], 3))
lm.model().save_to_file('gathered')
if sys.argv[2] == '1':
  raise RuntimeError('only here')
lm.generate(['a'])
"""


@pytest.mark.slow
def test_a_program_decodes_on_two_hosts_and_an_exception_ends_both(folder):
  train(folder, 'whole', '--steps', 2)
  line = '-c', SCRIPT, f'127.0.0.1:{free_port()}'
  hosts = [Host(folder, f'own.{i}.log', (*line, i), 1, {}) for i in (0, 1)]
  try:
    assert all(host.wait(120) for host in hosts)
  finally:
    for host in hosts:
      host.kill()
  assert 'only here' in hosts[1].log
  lm = jaxlm.LanguageModel(
    functools.partial(
      models.DecoderLM, 256, 16, 16, 2, 2, max_len=16, qk_norm=True
    ),
    folder / 'gathered',
    'byte',
  )
  assert_same(tl.named(lm.model()), stored(folder / 'whole')[0]['weights'])
  beam = lm.beam_search(['a'], 2, 3)[0][0].output
  assert f'{lm.generate(["a", "bc"], 9)} {beam}' in hosts[1].log
  assert str(np.round(lm.score(['abc'])[0], 3)) in hosts[1].log


@pytest.mark.slow
def test_twenty_kills_change_nothing(folder):
  rng, args = random.Random(0), ('--steps', 400, '-p', 'train.eval_steps=1')
  train(folder, 'unbroken', *args)
  n_in_saves, checkpoints = 0, folder / 'killed' / 'checkpoints'
  for i in range(20):
    with training(folder, 'killed', *args) as [host]:
      if i % 5:
        host.wait_for(' eval ')
      time.sleep(rng.uniform(0, 0.6 if i % 5 else 3))
      host.kill()
    assert host.returncode == -signal.SIGKILL, host.log
    n_in_saves += any(checkpoints.glob('*tmp*'))
  assert n_in_saves >= 3
  [host] = train(folder, 'killed', *args)
  assert 'resumed at step' in host.log
  assert_same(stored(folder / 'killed'), stored(folder / 'unbroken'))
  assert os.listdir(checkpoints) == ['400']
  for mode, task in (('train', None), ('eval', '0')):
    assert metrics(folder / 'killed', 'loss', mode, task) == metrics(
      folder / 'unbroken', 'loss', mode, task
    )


@pytest.mark.slow
@pytest.mark.parametrize('n_hosts', [1, 2])
def test_a_save_that_the_disk_refuses(folder, n_hosts):
  args = folder, f'full{n_hosts}', '--host-timeout', 10, '--steps'
  train(*args, 2, n_hosts=n_hosts)
  last = folder / args[1] / 'checkpoints' / '2'
  before = contents(last)
  with training(*args, 9, n_hosts=n_hosts) as hosts:
    # The text files fit in this, and the arrays do not.
    resource.prlimit(hosts[-1].pid, resource.RLIMIT_FSIZE, (7000, 7000))
  assert all(host.returncode for host in hosts)
  logs = ''.join(host.log for host in hosts)
  assert re.search('Could not save step 4.*File too large', logs), logs
  assert 'Traceback' not in logs
  assert contents(last) == before
  assert 'resumed at step 2' in train(*args, 4)[0].log


# Cloud Storage says which generation it sends, and the emulator does not.
# Without that, a save fails if TensorStore happens to read its manifest again.
EMULATOR = """
import runpy
from gcp_storage_emulator.handlers import objects

def download(request, response, storage, send=objects.download):
  names = request.params['bucket_name'], request.params['object_id']
  try:
    generation = storage.get_file_obj(*names)['generation']
    response['x-goog-generation'] = str(generation)
  except objects.NotFound:
    pass
  send(request, response, storage)

objects.download = download
runpy.run_module('gcp_storage_emulator', run_name='__main__')
"""


@pytest.mark.slow
def test_a_run_in_a_bucket(folder):
  port = free_port()
  url, run = f'http://127.0.0.1:{port}', 'gs://bucket/run'
  # Every client is sent to the emulator, and none finds any credentials.
  env = {
    'STORAGE_EMULATOR_HOST': url,
    'TENSORSTORE_GCS_HTTP_URL': url,
    'TENSORSTORE_GCS_BACKEND': 'gcs',
    'GCE_METADATA_ROOT': '127.0.0.1:9',
    'GCE_METADATA_HOST': '127.0.0.1:9',
    'GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT': 'false',
    'FSSPEC_GCS_TOKEN': 'anon',
    'EPATH_USE_TF': 'false',
    'GOOGLE_CLOUD_PROJECT': 'none',
    'HOME': str(folder),
    'CLOUDSDK_CONFIG': str(folder),
    'GOOGLE_APPLICATION_CREDENTIALS': '',
  }
  objects = f'{url}/storage/v1/b/bucket/o'
  options = 'start -H 127.0.0.1 --in-memory --default-bucket bucket'
  line = ['-c', EMULATOR, *options.split(), '--port', port]
  with Host(
    folder, 'emulator.log', line, 1, {'PYTHONUNBUFFERED': '1'}
  ) as store:
    try:
      store.wait_for('started')
      train(folder, run, '--steps', 2, env=env)
      for step in (4, 6):  # What kills in the middle of saves would leave.
        name = f'run/checkpoints/{step}/progress/metadata'
        upload = f'{url}/upload/storage/v1/b/bucket/o?uploadType=media'
        urllib.request.urlopen(f'{upload}&name={name}', b'{"st').close()
      [host] = train(folder, run, '--steps', 4, env=env)
      assert 'resumed at step 2' in host.log
      with urllib.request.urlopen(f'{objects}?prefix=run/') as answer:
        names = [item['name'] for item in json.load(answer)['items']]
      assert set(re.findall(r'checkpoints/(\d+)/\w', ' '.join(names))) == {'4'}
      assert any(name.startswith('run/train/events') for name in names)
      with urllib.request.urlopen(f'{objects}/run%2Frun.json?alt=media') as got:
        assert got.headers['x-goog-generation']
      train(folder, 'local', '--steps', 4)
      texts = []
      for source in (run, 'local'):
        line = ['-m', 'jaxlm', 'sample', source, '--import', 'witness']
        with Host(folder, 'sample.log', line, 1, env) as host:
          assert host.wait() == 0, host.log
        texts.append(host.log)
      assert texts[0].endswith(texts[1])
    finally:
      store.kill()


@pytest.mark.parametrize(
  'options',
  [
    '--n-hosts 2',
    '--coordinator 127.0.0.1 --n-hosts 2 --host-id 0',
    '--coordinator 127.0.0.1:1 --n-hosts 2 --host-id 2',
  ],
)
def test_incomplete_flags_are_refused(options, tmp_path):
  command = 'train', 'quickstart.gin', '--output-dir', tmp_path
  assert 'ADDRESS:PORT' in refuse(*command, *options.split())
