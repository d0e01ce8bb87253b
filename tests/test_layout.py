"""The tests mirror the package, and share code only through support/."""

import re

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
