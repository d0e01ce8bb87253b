"""A small text, its documents, and folders of prepared tokens."""

import itertools
import json
import pathlib
import textwrap

from jaxlm import data

TEXT = pathlib.Path(textwrap.__file__).read_text()[:1500]  # 10 steps an epoch.

DOCUMENTS = [line for line in TEXT.splitlines() if line]


def write(path, texts):
  path.write_text('\n'.join(json.dumps({'text': text}) for text in texts))
  return path


def prepared(folder, texts, name='tokens', **options):
  source = data.Source(write(folder / f'{name}.jsonl', texts))
  data.prepare(source, folder / name, **options)
  return folder / name


def take(stream, n):
  return list(itertools.islice(stream, n))
