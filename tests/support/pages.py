"""The documentation, and the blocks of code in it."""

import re

from support.paths import ROOT

PAGES = sorted([*ROOT.glob('*.md'), *ROOT.glob('docs/*.md')])
BLOCK = re.compile(r'^```(python|sh|gin)\n(.*?)^```', re.MULTILINE | re.DOTALL)
