"""Runs the `python` and `sh` blocks of each page; `gin` blocks are files."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]
BLOCK = re.compile(r'^```(python|sh|gin)\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
  'page',
  [p for p in PAGES if BLOCK.search(p.read_text())],
  ids=lambda p: p.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  env, names = os.environ | {'XDG_CACHE_HOME': str(tmp_path)}, {}
  for language, code in BLOCK.findall(page.read_text()):
    if language == 'gin':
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


def test_links_lead_somewhere():
  links = [
    page.parent / target
    for page in PAGES
    for target in re.findall(r'\]\((?!http)([^)#]+)', page.read_text())
  ]
  assert links
  assert [link for link in links if not link.exists()] == []
