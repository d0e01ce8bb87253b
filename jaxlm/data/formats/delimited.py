"""CSV and TSV files, whose first row names the columns."""

import csv
import functools
import itertools
import pathlib
from collections.abc import Callable, Iterator

from jaxlm.data import files
from jaxlm.data.records import Record


def reader(
  path: pathlib.Path, separator: str
) -> Callable[[int], Iterator[Record]]:
  """A function that gives the rows from some number on. Cells are strings."""
  # The default is 131,072 characters, and a cell may hold a book.
  csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE))
  dialect = functools.cache(lambda: _dialect(path, separator))
  return lambda start: itertools.islice(_records(path, dialect()), start, None)


def _dialect(path: pathlib.Path, separator: str) -> type[csv.Dialect]:
  header = next((line for _, line in files.lines(path) if line.strip()), '')

  class Dialect(csv.excel):
    # Spreadsheets write semicolons where the decimal mark is a comma.
    delimiter = max(separator + ',;\t|', key=header.count)
    skipinitialspace = f'{delimiter} ' in header
    strict = True

  if Dialect.delimiter == '\t' and not _quotes_cells(path, Dialect):
    Dialect.quoting = csv.QUOTE_NONE
  return Dialect


def _quotes_cells(path: pathlib.Path, dialect: type[csv.Dialect]) -> bool:
  """Whether every quotation mark in a file is written as CSV requires.

  Spreadsheets and pandas write TSV so. Text corpora do not: there a quotation
  mark is part of the text, even at the start of a cell.
  """
  pending: list[str] = []

  def lines() -> Iterator[str]:
    for _, line in files.lines(path):
      pending.append(line)
      yield line

  try:
    for row in csv.reader(lines(), dialect):
      written = ''.join(pending)
      pending.clear()
      if any(c.replace('"', '""') not in written for c in row if '"' in c):
        return False
  except csv.Error:
    return False
  return True


def _rows(
  path: pathlib.Path, dialect: type[csv.Dialect]
) -> Iterator[tuple[str, list[str]]]:
  """The place at which each row begins, and its cells."""
  rows, number = csv.reader((line for _, line in files.lines(path)), dialect), 1
  try:
    for row in rows:
      yield f'{path}, line {number}', row
      number = rows.line_num + 1
  except csv.Error as error:
    raise ValueError(
      f'{path}, line {number}, is not valid CSV: {error}. Put a cell that has '
      'quotation marks between two more, and double those within it.'
    ) from None


def _records(
  path: pathlib.Path, dialect: type[csv.Dialect]
) -> Iterator[Record]:
  names: list[str] = []
  for place, row in _rows(path, dialect):
    cells = [cell.strip() for cell in row]
    # In a table of one column, "" is an empty text and not an empty row.
    if not row or (not any(cells) and len(names) != 1):
      continue
    if not names:
      names = cells
      if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(
          f'{place}, names two columns {twice[0]!r:.40}. The first row must '
          'give each column a name of its own.'
        )
    elif len(row) < len(names) or any(cells[len(names) :]):
      raise ValueError(
        f'{place}, has {len(row)} cells, and the header has {len(names)}: '
        f'{names!r:.100}. The first row must name the columns, and a cell '
        f'that holds {dialect.delimiter!r} or a line break must be quoted.'
      )
    elif cells != names or len(names) == 1:  # Joined files repeat the header.
      yield Record(dict(zip(names, row, strict=False)), place)
