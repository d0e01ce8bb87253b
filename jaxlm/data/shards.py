"""One file, or one table, as numbered records."""

import functools
import gzip
import itertools
import json
import pathlib
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxlm.data import tfrecords

MAX_LINE = 2**26  # Characters.
_PASSAGE = 2**14
_TABLES_AND_ARCHIVES = ('.csv', '.tsv', '.arrow', '.zip', '.zst', '.bz2', '.xz')
_BAD_BYTE = re.compile('[\udc80-\udcff]')


class Record(NamedTuple):
  fields: dict[str, Any]
  place: str  # For errors.
  goes_on: bool = False  # Whether the next record is more of the same text.


class Shard(NamedTuple):
  """`read(start)` gives the records from that one on."""

  read: Callable[[int], Iterator[Record]]
  size: Callable[[], int]
  origin: pathlib.Path | str = ''  # Its file, or else a fingerprint.


def _counted(read: Callable[[int], Iterator[Record]]) -> Shard:
  return Shard(read, functools.cache(lambda: sum(1 for _ in read(0))))


def fingerprint(shard: Shard) -> bytes:
  """Tells files apart by their size and ends, so that they may be moved."""
  if isinstance(shard.origin, str):
    return shard.origin.encode()
  size = shard.origin.stat().st_size
  with shard.origin.open('rb') as file:
    start = file.read(2**16)
    file.seek(max(size - 2**16, 0))
    return b'%d' % size + start + file.read()


def of_file(path: pathlib.Path, lines: bool | int = False) -> Shard:
  """Goes by the file's name; one that says nothing else is text."""
  return _by_name(path, lines)._replace(origin=path)


def _by_name(path: pathlib.Path, lines: bool | int) -> Shard:
  name = path.name.lower().removesuffix('.gz')
  if re.search(r'\.(tfrecords?|tfrec)\b', name):
    return _counted(functools.partial(_examples, path))
  if re.search(r'\.array_record\b', name):
    return _array_record(path)
  if re.search(r'\.parquet\b', name):
    return _parquet(path)
  if re.search(r'\.(jsonl?|ndjson)\b', name):
    return _counted(functools.partial(_json_lines, path))
  if name.endswith(_TABLES_AND_ARCHIVES) and lines is not True:
    raise ValueError(
      f'{path}: jaxlm does not read this format. Convert it to JSON Lines or '
      'Parquet.'
    )
  read: Any = _text_lines if lines else _passages
  if not isinstance(lines, bool):
    read = functools.partial(_pieces, lines)
  return _counted(lambda start: itertools.islice(read(path), start, None))


def _lines(path: pathlib.Path) -> Iterator[tuple[int, str]]:
  """Numbers them from 1. Each keeps its end, which becomes LF."""
  opener: Any = gzip.open if path.suffix.lower() == '.gz' else open
  # Bad bytes are let through, so that the error can name their line.
  with opener(path, 'rt', encoding='utf-8-sig', errors='surrogateescape') as f:
    for number in itertools.count(1):
      try:
        if not (line := f.readline(MAX_LINE)):
          return
      except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(
          f'{path} is truncated or corrupt near line {number}: {error}'
        ) from None
      if len(line) == MAX_LINE:
        raise ValueError(
          f'{path}, line {number}, has {MAX_LINE} characters or more.'
        )
      if '\0' in line or (not line.isascii() and _BAD_BYTE.search(line)):
        raise ValueError(
          f'{path}, line {number}, is not UTF-8; save it as such.'
        )
      yield number, line


def _text_lines(path: pathlib.Path) -> Iterator[Record]:
  for number, line in _lines(path):
    yield Record({'text': line.removesuffix('\n')}, f'{path}, line {number}')


def _pieces(size: int, path: pathlib.Path) -> Iterator[Record]:
  rest = ''
  for passage in _passages(path):
    text = rest + passage.fields['text']
    end = len(text) // size * size if passage.goes_on else len(text)
    for i in range(0, end, size):
      yield Record({'text': text[i : i + size]}, passage.place)
    rest = text[end:]


def _passages(path: pathlib.Path) -> Iterator[Record]:
  """A whole text, in pieces that end where tokens do: before a line's end."""
  held: list[str] = []
  size = 0
  for number, line in _lines(path):
    size += len(line)
    # After a word, unless no line has ended in one for long.
    if line[-1] == '\n' and size > _PASSAGE * (
      1 if line[-2:-1].isalnum() else 8
    ):
      text, held, size = ''.join([*held, line[:-1]]), ['\n'], 0
      yield Record({'text': text}, f'{path}, line {number}', goes_on=True)
    else:
      held.append(line)
  if held:
    yield Record({'text': ''.join(held)}, str(path))


def _json_lines(path: pathlib.Path, start: int) -> Iterator[Record]:
  filled = (pair for pair in _lines(path) if not pair[1].isspace())
  for number, line in itertools.islice(filled, start, None):
    place = f'{path}, line {number}'
    try:
      fields = json.loads(line.lstrip('\ufeff'))  # Of files that were joined.
    except (ValueError, RecursionError) as error:
      raise ValueError(
        f'{place}, is not JSON: {error}. JSON Lines has an object a line.'
      ) from None
    if not isinstance(fields, dict):
      raise ValueError(f'{place}, is not a JSON object.')
    yield Record(fields, place)


def _decoded(record: bytes, path: pathlib.Path, index: int) -> Record:
  place = f'{path}, record {index + 1}'
  try:
    return Record(tfrecords.decode(record), place)
  except ImportError:
    raise
  except Exception:  # Protobuf's DecodeError.
    raise ValueError(f'{place}, is not a tf.train.Example.') from None


def _examples(path: pathlib.Path, start: int) -> Iterator[Record]:
  for index, record in enumerate(tfrecords.frames(path, start), start):
    yield _decoded(record, path, index)


def _array_record(path: pathlib.Path) -> Shard:
  import grain

  source = functools.cache(lambda: grain.sources.ArrayRecordDataSource(path))

  def read(start: int) -> Iterator[Record]:
    for index in range(start, len(source())):
      yield _decoded(source()[index], path, index)

  return Shard(read, lambda: len(source()))


def _parquet(path: pathlib.Path) -> Shard:
  import pyarrow
  from pyarrow import parquet

  def read(start: int) -> Iterator[Record]:
    first = 0
    try:
      with parquet.ParquetFile(path, buffer_size=2**20) as file:
        for group in range(file.num_row_groups):
          end = first + file.metadata.row_group(group).num_rows
          batches = file.iter_batches(256, [group]) if end > start else ()
          rows = (row for batch in batches for row in batch.to_pylist())
          for index, row in enumerate(rows, first):
            if index >= start:
              yield Record(row, f'{path}, row {index + 1}')
          first = end
    except (pyarrow.ArrowException, OSError) as error:
      raise ValueError(
        f'{path} is not Parquet, or is corrupt after row {first}: {error}'
      ) from None

  return _counted(read)


def of_table(table: Any, name: str) -> Shard:
  """A `datasets.Dataset`."""

  def read(start: int) -> Iterator[Record]:
    rows = table.select(range(start, len(table))) if start < len(table) else ()
    for index, row in enumerate(rows, start):
      yield Record(row, f'{name}, row {index + 1}')

  return Shard(read, table.__len__, f'{name} {len(table)}')
