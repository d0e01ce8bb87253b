"""The package as users install it. Dependencies come from this environment."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support.pages import BLOCK
from support.paths import ROOT


@pytest.mark.slow
@pytest.mark.parametrize('kind', ['wheel', 'git'])
def test_it_runs_outside_the_checkout(kind, tmp_path):
  source, site = tmp_path / 'source', tmp_path / 'site'
  ignored = shutil.ignore_patterns(
    '.*', 'runs', 'build', '*.egg-info', 'test*s', 'testdata'
  )
  shutil.copytree(ROOT, source, ignore=ignored)
  env = os.environ | {'PYTHONPATH': str(site), 'XDG_CACHE_HOME': str(tmp_path)}

  def run(*command, cwd=tmp_path):
    result = subprocess.run(
      command, cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout

  pip = [sys.executable, '-m', 'pip']
  if kind == 'wheel':
    run(*pip, 'wheel', '--no-deps', source)
    [package] = tmp_path.glob('*.whl')
  else:
    author = ['-c', 'user.name=test', '-c', 'user.email=test@example.com']
    for command in (['init'], ['add', '.'], [*author, 'commit', '-m', 'all']):
      run('git', *command, cwd=source)
    package = f'git+{source.as_uri()}'
  run(*pip, 'install', '--no-deps', '--target', site, package)
  shutil.rmtree(source)

  shipped = run(
    sys.executable, '-c', 'import jaxlm; print(jaxlm.config.SHIPPED)'
  )
  assert shipped.strip() == str(site / 'jaxlm' / 'configs')
  jaxlm, small = site / 'bin' / 'jaxlm', 'DecoderLM.n_layers=1'
  run(
    jaxlm,
    'train',
    'quickstart.gin',
    '--output-dir',
    'run',
    '--steps',
    '1',
    '-p',
    small,
  )
  assert run(jaxlm, 'sample', 'run', '--prompt', 'def').startswith('def')


STRICT = """
import sys, warnings
sys.modules['tensorflow'] = None
for kind in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
  warnings.filterwarnings('error', category=kind, module='jaxlm')
"""


@pytest.mark.slow
def test_the_readme_runs_from_a_wheel_without_tensorflow_or_warnings(tmp_path):
  source, site = tmp_path / 'source', tmp_path / 'site'
  ignored = shutil.ignore_patterns(
    '.*', 'runs', 'build', '*.egg-info', 'test*s', 'testdata'
  )
  shutil.copytree(ROOT, source, ignore=ignored)
  env = os.environ | {'PYTHONPATH': str(site), 'XDG_CACHE_HOME': str(tmp_path)}

  def python(*args):
    result = subprocess.run(
      [sys.executable, *args],
      cwd=tmp_path,
      env=env,
      capture_output=True,
      text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout

  python('-m', 'pip', 'install', '--no-deps', '--target', site, source)
  (site / 'sitecustomize.py').write_text(STRICT)
  probe = 'import sys, jaxlm; print(jaxlm.__file__, sys.modules["tensorflow"])'
  assert python('-c', probe) == f'{site}/jaxlm/__init__.py None\n'
  blocks = BLOCK.findall((ROOT / 'README.md').read_text())
  assert blocks
  for language, code in blocks:
    if language == 'python':
      python('-c', code)
    else:
      for line in code.splitlines():
        python('-m', *shlex.split(line, comments=True))
