"""Shards: one file, or one table, as a numbered sequence of records."""

import functools
import hashlib
import itertools
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxlm.data.sources import files
from jaxlm.data.sources.formats import (
  columnar,
  delimited,
  json_records,
  plain,
  tfrecords,
)
from jaxlm.data.sources.records import Record

Read = Callable[[int], Iterator[Record]]


class Shard(NamedTuple):
  """Records that are read in order.

  Attributes:
    read: Gives the records from some number on, counting from 0.
    size: Gives their number, which may take a pass over the file.
    origin: The file, or else the name and length of a table.
    digest: Gives a hash of the contents.
  """

  read: Read
  size: Callable[[], int]
  origin: pathlib.Path | str
  digest: Callable[[], bytes]


def _reader(read: Callable[..., Iterator[Record]]) -> Callable[..., Read]:
  return lambda path, keep_empty: functools.partial(read, path)


# Patterns of endings, and for each a function from a path to its `read`.
_FORMATS: dict[str, Callable[..., Read]] = {
  'jsonl?|jsonlines|jl|ndjson|ldjson': _reader(json_records.read),
  'csv': functools.partial(delimited.reader, separator=','),
  'tsv|tab': functools.partial(delimited.reader, separator='\t'),
  'parquet|pq': _reader(columnar.parquet),
  'arrows?|feather|ipc': _reader(columnar.arrow),
  'tfrecords?|tfrec': _reader(tfrecords.read),
  'array_record': _reader(tfrecords.read_array_record),
}
_UNSUPPORTED = re.compile(r'\.(tar|tgz|7z|rar|xlsx?|ods|docx|pdf|avro|orc)$')


def _format(path: pathlib.Path) -> Callable[..., Read] | None:
  """The reader for a file's format, or None for plain text.

  It goes by the last known ending, as in `a.jsonl-00000-of-00002.gz`.
  """
  if _UNSUPPORTED.search(name := files.unpacked_name(path)):
    raise ValueError(
      f'{path}: jaxlm does not read this format. Unpack it, or save it as '
      'text, JSON Lines, CSV or Parquet.'
    )
  if name.endswith(plain.ENDINGS):
    return None
  for ending in reversed(name.split('.')[1:]):
    for pattern, reader in _FORMATS.items():
      if re.match(rf'({pattern})\b', ending):
        return reader
  return None


def is_plain_text(path: pathlib.Path) -> bool:
  """Whether a file's name gives no format of records."""
  return _format(path) is None


def of_file(
  path: pathlib.Path, lines: bool | int = False, keep_empty: bool = False
) -> Shard:
  """Reads a file in the format that its name gives, and else as plain text.

  `lines` is as in `Source`, and concerns only plain text. `keep_empty` makes
  records of the empty rows of CSV and TSV.
  """

  def read_text(start: int) -> Iterator[Record]:
    if lines is True:
      records = plain.lines(path)
    else:
      records = plain.pieces(path, lines) if lines else plain.passages(path)
    return itertools.islice(records, start, None)

  def digest() -> bytes:
    with path.open('rb') as file:
      return hashlib.file_digest(file, 'sha256').digest()

  reader = _format(path)
  read = reader(path, keep_empty=keep_empty) if reader else read_text
  size = functools.cache(lambda: sum(1 for _ in read(0)))
  return Shard(read, size, path, functools.cache(digest))


def of_table(table: Any, name: str) -> Shard:
  """Reads a `datasets.Dataset`."""

  def read(start: int) -> Iterator[Record]:
    rows = table.select(range(start, len(table))) if start < len(table) else ()
    for index, row in enumerate(rows, start):
      yield Record(row, f'{name}, row {index + 1}', has_schema=True)

  def digest() -> bytes:
    # Of the values, since the bytes of its cache depend on library versions.
    values = hashlib.sha256()
    for batch in table.with_format('arrow').iter(256):
      values.update(ascii(batch.to_pydict()).encode())
    return values.digest()

  origin = f'{name} {len(table)}'
  return Shard(read, table.__len__, origin, functools.cache(digest))


def fingerprint(origin: pathlib.Path | str) -> bytes:
  """A file's size and its first and last 64 KiB, or a table's name and size."""
  if isinstance(origin, str):
    return origin.encode()
  size = origin.stat().st_size
  with origin.open('rb') as file:
    start = file.read(2**16)
    file.seek(max(size - 2**16, 0))
    return b'%d' % size + start + file.read()
