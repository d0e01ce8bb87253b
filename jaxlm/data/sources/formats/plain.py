"""Plain text: whole, by lines, or in pieces."""

import itertools
import json
import pathlib
import re
from collections.abc import Iterator

from jaxlm.data.sources import files
from jaxlm.data.sources.records import Record

ENDINGS = ('.txt', '.md')  # Plain text, whatever else the name or file holds.
_PASSAGE = 2**14  # Characters.
_ARRAY = re.compile(r'\[\s*\{\s*"')


def _are_records(head: list[str]) -> bool:
  """Whether a file's first lines open JSON Lines or an array of objects."""
  if _ARRAY.match(''.join(head)):
    return True
  try:
    return bool(head and head[0].startswith('{') and json.loads(head[0]))
  except (ValueError, RecursionError):
    return False


def _lines(
  path: pathlib.Path, cut_long: bool = False
) -> Iterator[tuple[int, str]]:
  """`files.lines`, but refuses JSON records in a file not named as such."""
  numbered = files.lines(path, cut_long)
  if not files.unpacked_name(path).endswith(ENDINGS):
    numbered, ahead = itertools.tee(numbered)  # A pipe can be read only once.
    filled = filter(None, (line.strip() for _, line in ahead))
    if _are_records(list(itertools.islice(filled, 3))):
      remedy = 'Name the file' if path.is_file() else 'Save it to a file named'
      raise ValueError(
        f'{path} begins with JSON records. {remedy} *.jsonl to read them, or '
        '*.txt to read it as plain text.'
      )
    del ahead, filled  # Or `tee` would keep every line for them.
  yield from numbered


def lines(path: pathlib.Path) -> Iterator[Record]:
  """A record for each line, an empty one too."""
  for number, line in _lines(path):
    yield Record({'text': line.removesuffix('\n')}, f'{path}, line {number}')


def pieces(path: pathlib.Path, size: int) -> Iterator[Record]:
  """Records of `size` characters; the last may be shorter."""
  rest = ''
  for passage in passages(path):
    text = rest + passage.fields['text']
    end = len(text) // size * size if passage.continues else len(text)
    for i in range(0, end, size):
      yield Record({'text': text[i : i + size]}, passage.place)
    rest = text[end:]


def _ends_passage(line: str, size: int) -> bool:
  if line[-1] != '\n':
    return len(line) == files.MAX_LINE
  # After a word, unless no line has ended in one for long.
  return line[-2:-1].isalnum() or size > 8 * _PASSAGE


def passages(path: pathlib.Path) -> Iterator[Record]:
  """A whole text as records of about 16,000 characters, to bound memory.

  All but the last have `continues` set. Most end after the last word of a line.
  """
  held: list[str] = []
  size = 0
  for number, line in _lines(path, cut_long=True):
    size += len(line)
    if size > _PASSAGE and _ends_passage(line, size):
      text, held, size = ''.join([*held, line[:-1]]), [line[-1]], 0
      yield Record({'text': text}, f'{path}, line {number}', continues=True)
    else:
      held.append(line)
  if held:
    yield Record({'text': ''.join(held)}, str(path))
