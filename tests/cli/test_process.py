"""What the command does to its process: the restart, and JAX's cache."""

import os
import subprocess
import sys

import pytest
from support.commands import invoke

from jaxlm import hosts

# Python imports it at each start, and so again after an exec.
WITNESS = (
  'import os; print("start", "GLIBC_TUNABLES" in os.environ, flush=True)'
)
COMMAND = 'from jaxlm.cli import run; run()'


def python(folder, *words, **env):
  unset = 'GLIBC_TUNABLES', 'JAX_COMPILATION_CACHE_DIR'
  env |= {k: v for k, v in os.environ.items() if k not in (*unset, *env)}
  return subprocess.run(
    [sys.executable, *words],
    cwd=folder,
    env=env,
    input='continue\nquit\n',
    capture_output=True,
    text=True,
  )


@pytest.mark.skipif(sys.platform != 'linux', reason='Only glibc needs it.')
@pytest.mark.parametrize(
  ('line', 'restarts'),
  [
    ('-u -m jaxlm', True),
    ('bin/jaxlm', True),
    ('script.py', False),
    ('-m pdb -m jaxlm', False),
  ],
)
def test_only_the_command_itself_restarts_for_huge_pages(
  tmp_path, line, restarts
):
  (tmp_path / 'bin').mkdir()
  (tmp_path / 'bin' / 'jaxlm').write_text(COMMAND)
  (tmp_path / 'script.py').write_text(COMMAND.replace('()', '([])'))
  (tmp_path / 'sitecustomize.py').write_text(WITNESS)
  path = os.pathsep.join([str(tmp_path), os.environ.get('PYTHONPATH', '')])
  result = python(tmp_path, *line.split(), PYTHONPATH=path)
  starts = [x for x in result.stdout.splitlines() if x.startswith('start')]
  assert starts == ['start False', 'start True'][: 1 + restarts]
  assert result.stderr.count('Train, import, sample') == 1


COMPILING = """
from jaxlm import cli

@cli.main.command()
def double():
  import jax

  print(jax.jit(lambda x: 2 * x)(21))

cli.run(['double'])
"""


@pytest.mark.slow
def test_a_truncated_cache_entry_is_replaced(tmp_path):
  def run():
    result = python(tmp_path, '-c', COMPILING, XDG_CACHE_HOME=str(tmp_path))
    assert result.stdout == '42\n'
    assert 'Warning' not in result.stderr

  run()
  [entry] = tmp_path.glob('jaxlm/*lambda*')
  os.truncate(entry, 100)
  run()
  assert entry.stat().st_size > 100
  written = entry.stat().st_mtime_ns
  run()
  assert entry.stat().st_mtime_ns == written


@pytest.mark.parametrize('chosen', [None, '/shared/cache'])
def test_several_hosts_get_no_cache_unless_it_is_chosen(monkeypatch, chosen):
  def join(**options):
    sys.exit(f'cache: {os.environ.get("JAX_COMPILATION_CACHE_DIR")}')

  monkeypatch.setattr(hosts, 'join', join)
  monkeypatch.delenv('JAX_COMPILATION_CACHE_DIR', raising=False)
  if chosen:
    monkeypatch.setenv('JAX_COMPILATION_CACHE_DIR', chosen)
  cluster = '--coordinator', '127.0.0.1:1', '--n-hosts', 2, '--host-id', 0
  result = invoke('train', 'quickstart.gin', '--output-dir', 'run', *cluster)
  assert result.output == f'cache: {chosen}\n'
