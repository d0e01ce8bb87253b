"""The rules of the suite itself: its layout, and which skips CI accepts."""

import collections
import os
import re
import subprocess
import sys

import pytest
from support.paths import ROOT

TESTS = ROOT / 'tests'


def test_no_file_imports_a_test_file():
  files = list(TESTS.rglob('*.py'))
  names = '|'.join(f.stem for f in files if f.stem.startswith('test_'))
  statement = re.compile(rf'^\s*(from|import) .*\b({names})\b', re.MULTILINE)
  assert [f for f in files if statement.search(f.read_text())] == []


def test_each_folder_is_a_part_of_the_package():
  folders = {f.parent.name for f in TESTS.glob('*/test_*.py')}
  assert folders
  assert folders <= {part.stem for part in (ROOT / 'jaxlm').iterdir()}


def test_folders_are_small_and_no_two_files_share_a_name():
  files = [f for f in (ROOT / 'jaxlm').rglob('*.py') if f.stem != '__init__']
  assert max(collections.Counter(f.parent for f in files).values()) <= 15
  names = [f.name for f in files if f.parent.name != 'supervised']  # Trax's.
  assert [name for name in names if names.count(name) > 1] == []


@pytest.mark.slow
def test_an_unexpected_skip_fails(tmp_path):
  (tmp_path / 'test_import.py').write_text(
    'import pytest\npytest.importorskip("an_absent_extra")\n'
  )
  (tmp_path / 'test_body.py').write_text(
    'import pytest\nfrom support import skips\n'
    'def test_expected(): pytest.skip(skips.NO_GPU)\n'
    'def test_unexpected(): pytest.skip("No torch.")\n'
  )
  options = '-q -p conftest --strict-skips --continue-on-collection-errors'
  result = subprocess.run(
    [sys.executable, '-m', 'pytest', *options.split()],
    cwd=tmp_path,
    env=os.environ | {'PYTHONPATH': str(TESTS)},
    capture_output=True,
    text=True,
  )
  assert 'Unexpected skip: No torch.' in result.stdout
  assert '1 failed, 1 skipped, 1 error' in result.stdout
