"""Runs the `python` and `sh` blocks of each page; a named block is a file."""

import json
import os
import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from support.pages import BLOCK, PAGES
from support.paths import ROOT

from jaxlm.importers import hf

# test_install.py runs the README's blocks, from a wheel.
EXAMPLES = [
  p for p in PAGES if p.stem != 'README' and BLOCK.search(p.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize('page', EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(hf, 'FAMILIES', dict(hf.FAMILIES))  # A page adds one.
  env, names = os.environ | {'XDG_CACHE_HOME': str(tmp_path)}, {}
  for language, code in BLOCK.findall(page.read_text()):
    if re.match(r'# \w+\.(gin|py)\n', code):
      pathlib.Path(code.split()[1]).write_text(code)
    elif language == 'python':
      exec(code, names)
    else:
      for line in code.splitlines():
        command = [sys.executable, '-m', *shlex.split(line, comments=True)]
        result = subprocess.run(
          command, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_notebook_runs(monkeypatch):
  monkeypatch.setenv('MPLBACKEND', 'agg')
  notebook, names = json.loads((ROOT / 'examples/tour.ipynb').read_text()), {}
  for cell in notebook['cells']:
    if cell['cell_type'] == 'code':
      exec(''.join(cell['source']), names)
  assert names['losses'][-1] < 0.6 * names['losses'][0]
  assert len(names['pyplot'].gca().lines) == 2
  assert names['gap'] < 1e-4


def test_the_reference_is_current():
  reference = runpy.run_path(str(ROOT / 'docs/make_api.py'))['reference']
  assert reference() == (ROOT / 'docs/api.md').read_text(), 'make reference'


def test_every_public_name_has_a_docstring():
  assert runpy.run_path(str(ROOT / 'docs/make_api.py'))['undocumented']() == []


def test_links_lead_somewhere():
  def anchors(page):
    titles = re.findall(r'^#+ (.*)', page.read_text(), re.MULTILINE)
    return {re.sub(r'[^\w -]', '', t.lower()).replace(' ', '-') for t in titles}

  links = [
    (page.parent / file if file else page, anchor)
    for page in PAGES
    for file, anchor in re.findall(
      r'\]\((?!http)([\w./-]*)#?([\w-]*)\)', page.read_text()
    )
  ]
  assert links
  assert [file for file, _ in links if not file.exists()] == []
  assert [(file, x) for file, x in links if x and x not in anchors(file)] == []
