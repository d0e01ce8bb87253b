"""JSON Lines, and JSON arrays."""

import itertools
import json
import pathlib
from collections.abc import Iterator
from typing import Any

from jaxlm.data.sources import files
from jaxlm.data.sources.records import Record


def read(path: pathlib.Path, start: int) -> Iterator[Record]:
  """The records from number `start` on. An array is read into memory whole."""
  # Both layouts are published under the ending .json.
  beginnings = (line.lstrip()[:1] for _, line in files.lines(path, True))
  if next(filter(None, beginnings), '') == '[':
    text = ''.join(line for _, line in files.lines(path, True))
    for index, value in enumerate(_parse(text, path, 1)[start:], start):
      yield _record(value, f'{path}, record {index + 1}')
    return
  # Files that were joined have a byte-order mark each.
  lines = ((n, line.lstrip('\ufeff').rstrip()) for n, line in files.lines(path))
  filled = (pair for pair in lines if pair[1])
  for number, line in itertools.islice(filled, start, None):
    yield _record(_parse(line, path, number), f'{path}, line {number}')


def _parse(text: str, path: pathlib.Path, first_line: int) -> Any:
  try:
    return json.loads(text)
  except json.JSONDecodeError as error:
    line = first_line + error.lineno - 1
    cause = f'{error.msg}: column {error.colno}'
  except (ValueError, RecursionError) as error:
    line, cause = first_line, str(error)
  raise ValueError(
    f'{path}, line {line}, is not JSON ({cause}). Write one object on each '
    'line, or one array of objects; or name the file *.txt if it is plain text.'
  )


def _record(value: Any, place: str) -> Record:
  if isinstance(value, str):
    return Record({'text': value}, place)
  if not isinstance(value, dict):
    raise ValueError(
      f'{place}, is not a JSON object such as {{"text": "..."}}, nor a string.'
    )
  return Record(value, place)
