"""CSV and TSV files, whose first row names the columns."""

import csv
import functools
import itertools
import pathlib
import re
from collections.abc import Callable, Iterator

from jaxlm.data.sources import files
from jaxlm.data.sources.records import Record

_BOM = '\ufeff'
_QUOTED = re.compile(r'(?<![^,;\t| ])("[^"]*")+')  # From the start of a cell.


def reader(
  path: pathlib.Path, separator: str, keep_empty: bool = False
) -> Callable[[int], Iterator[Record]]:
  """A function that gives the rows from some number on. Cells are strings.

  With `keep_empty`, a row of empty cells is a record, and so is a blank line in
  a table of one column.
  """
  # The default is 131,072 characters, and a cell may hold a book.
  csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE))
  dialect = functools.cache(lambda: _dialect(path, separator))
  return lambda start: itertools.islice(
    _records(path, dialect(), keep_empty), start, None
  )


def _lines(path: pathlib.Path) -> Iterator[str]:
  """A file's lines, without the byte-order marks of concatenated files."""
  return (line.removeprefix(_BOM) for _, line in files.lines(path))


def _dialect(path: pathlib.Path, separator: str) -> type[csv.Dialect]:
  header = _QUOTED.sub('name', next(filter(str.strip, _lines(path)), ''))
  # Spreadsheets write semicolons where the decimal mark is a comma.
  others = '' if separator == '\t' and '\t' in header else ',;\t|'

  class Dialect(csv.excel):
    delimiter = max(separator + others, key=header.count)
    skipinitialspace = f'{delimiter} ' in header
    strict = True

  if Dialect.delimiter == '\t' and not _quotes_cells(path, Dialect):
    Dialect.quoting = csv.QUOTE_NONE
  return Dialect


def _quotes_cells(path: pathlib.Path, dialect: type[csv.Dialect]) -> bool:
  """Whether every quotation mark in a file is written as CSV requires.

  Spreadsheets and pandas write TSV so. Text corpora do not: there a quotation
  mark is part of the text, even at the start of a cell. Two such marks may
  happen to pair up. They then join lines, or cells, of a file in which each
  line is a whole row.
  """
  pending: list[str] = []
  n_tabs, are_whole, joins_rows = None, True, False

  def lines() -> Iterator[str]:
    for line in _lines(path):
      pending.append(line)
      yield line

  try:
    for row in csv.reader(lines(), dialect):
      written = ''.join(pending)
      if row:
        n_tabs = len(row) - 1 if n_tabs is None else n_tabs
        filled = [line for line in pending if line != '\n']
        are_whole &= all(line.count('\t') >= n_tabs > 0 for line in filled)
        joins_rows |= len(filled) > 1 or len(row) <= n_tabs
      pending.clear()
      if any(c.replace('"', '""') not in written for c in row if '"' in c):
        return False
  except csv.Error:
    return False
  return not (are_whole and joins_rows)


def _rows(
  path: pathlib.Path, dialect: type[csv.Dialect]
) -> Iterator[tuple[str, list[str], bool]]:
  """Where each row begins, its cells, and whether it opens a joined file."""
  marked = set()

  def lines() -> Iterator[str]:
    for number, line in files.lines(path):
      if line.startswith(_BOM):
        marked.add(number)
      yield line.removeprefix(_BOM)

  rows, number = csv.reader(lines(), dialect), 1
  try:
    for row in rows:
      yield f'{path}, line {number}', row, number in marked
      number = rows.line_num + 1
  except csv.Error as error:
    raise ValueError(
      f'{path}, line {number}, is not valid CSV: {error}. Put a cell that has '
      'quotation marks between two more, and double those within it.'
    ) from None


def _records(
  path: pathlib.Path, dialect: type[csv.Dialect], keep_empty: bool
) -> Iterator[Record]:
  names: list[str] = []
  for place, row, opens_file in _rows(path, dialect):
    if keep_empty and len(names) == 1:
      row = row or ['']
    cells = [cell.strip() for cell in row]
    # In a table of one column, "" is an empty text and not an empty row.
    is_kept = len(row) == len(names) and (keep_empty or len(names) == 1)
    if not row or not (any(cells) or is_kept):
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
    # Joined files repeat the header. In one column, a text may equal it.
    elif cells != names or (len(names) == 1 and not opens_file):
      yield Record(dict(zip(names, row, strict=False)), place)
