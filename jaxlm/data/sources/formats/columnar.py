"""Parquet and Arrow files."""

import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxlm.data.sources.records import Record

_BATCH = 256  # The rows that are Python objects at a time.


def parquet(path: pathlib.Path, start: int) -> Iterator[Record]:
  """The rows from number `start` on. Earlier row groups are not read."""
  from pyarrow.parquet import ParquetFile

  def batches() -> Iterator[tuple[int, Any]]:
    with ParquetFile(
      path, buffer_size=2**20, page_checksum_verification=True
    ) as file:
      first = 0
      for group in range(file.num_row_groups):
        end = first + file.metadata.row_group(group).num_rows
        for batch in file.iter_batches(_BATCH, [group]) if end > start else ():
          yield first, batch
          first += len(batch)
        first = end

  return _rows(batches, path, start, 'Parquet')


def arrow(path: pathlib.Path, start: int) -> Iterator[Record]:
  """The rows from number `start` on, of an Arrow stream or a Feather file."""
  import pyarrow

  def batches() -> Iterator[tuple[int, Any]]:
    with pyarrow.memory_map(str(path)) as file:
      # Both layouts are published under the ending .arrow.
      if file.read_at(6, 0) == b'ARROW1':
        table = pyarrow.ipc.open_file(file)
        stored: Any = map(table.get_batch, range(table.num_record_batches))
      else:
        file.seek(0)
        stored = pyarrow.ipc.open_stream(file)
      first = 0
      for batch in stored:
        if first + len(batch) > start:
          batch.validate(full=True)  # A damaged offset would crash Python.
          for i in range(0, len(batch), _BATCH):
            yield first + i, batch.slice(i, _BATCH)
        first += len(batch)

  return _rows(batches, path, start, 'Arrow')


def _rows(
  batches: Callable[[], Iterator[tuple[int, Any]]],
  path: pathlib.Path,
  start: int,
  kind: str,
) -> Iterator[Record]:
  """`batches` gives record batches, each with the index of its first row."""
  import pyarrow

  number = start
  try:
    for first, batch in batches():
      for row in batch.slice(max(start - first, 0)).to_pylist():
        number += 1
        yield Record(row, f'{path}, row {number}', has_schema=True)
  except (pyarrow.ArrowException, OSError, UnicodeError) as error:
    raise ValueError(
      f'{path} is not {kind}, or is corrupt after row {number}: {error}'
    ) from None
