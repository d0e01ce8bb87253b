"""Records from files and data sets, chosen by a split expression."""

import glob
import hashlib
import itertools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlm.config import configurable
from jaxlm.data import catalogues, shards
from jaxlm.data.shards import Record, Shard

Name = str | os.PathLike[str]
_BOUND = r'(-?\d+(?:\.\d+)?%|-?\d+)?'
_TERM = re.compile(rf'([\w.-]+)(?:\[{_BOUND}:{_BOUND}\])?')


class Part(NamedTuple):
  """A range of a shard's records."""

  shard: Shard
  start: int = 0
  end: int | None = None

  def read(self, skip: int = 0) -> Iterator[Record]:
    start = self.start + skip
    count = None if self.end is None else self.end - start
    return itertools.islice(self.shard.read(start), count)


@configurable
class Source:
  """Records in a fixed order; iterating gives each one's text.

  Args:
    name: A file, a glob, a folder that TFDS prepared, 'tfds:NAME' or
      'hf:PATH[:SUBSET]'. A list of them is joined end to end.
    split: Such as 'train[10%:20%]+test[:100]', of each name. Files have only
      'train'.
    fields: Those that make the text. 'a/b' is field b within a.
    separator: Stands between fields, and between the strings of a list.
    lines: Whether each line of a text file is a record, and not the whole.
      A number cuts the text into records of so many characters.
    data_dir: Where TFDS or Hugging Face keeps its data.
  """

  def __init__(
    self,
    name: Name | Sequence[Name],
    split: str = 'train',
    fields: str | Sequence[str] = 'text',
    separator: str = '\n',
    lines: bool | int = False,
    data_dir: Name | None = None,
  ) -> None:
    if not name:
      raise ValueError('Name the data to read, as with --data.')
    self.fields = [fields] if isinstance(fields, str) else list(fields)
    self.separator, self.split = separator, split
    self.parts: list[Part] = []
    for each in [name] if isinstance(name, str | os.PathLike) else name:
      splits = find_splits(os.fspath(each), lines, data_dir)
      self.parts += _select(splits, split, each)

  def fingerprint(self) -> str:
    digest = hashlib.sha256()
    for part in self.parts:
      digest.update(shards.fingerprint(part.shard))
    return digest.hexdigest()[:16]

  def records(self) -> Iterator[Record]:
    return (record for part in self.parts for record in part.read())

  def __iter__(self) -> Iterator[str]:
    return map(self.text, self.records())

  def text(self, record: Record) -> str:
    return text(record, self.fields, self.separator)


def text(record: Record, fields: Sequence[str], separator: str = '\n') -> str:
  texts = []
  for name in fields:
    value = field(record, name)
    for item in value if isinstance(value, list) else [value]:
      try:
        texts.append(item.decode() if isinstance(item, bytes) else item)
        str.encode(texts[-1])  # JSON can hold half of a surrogate pair.
      except (TypeError, UnicodeError):
        raise ValueError(
          f'{record.place}: the field {name!r} is not text: {item!r:.40}'
        ) from None
  return separator.join(texts)


def field(record: Record, name: str) -> Any:
  value: Any = record.fields
  for key in [name] if name in value else name.split('/'):
    if not isinstance(value, dict) or key not in value:
      raise ValueError(
        f'{record.place}, has no field {name!r}, only '
        f'{", ".join(sorted(record.fields))}.'
      )
    value = value[key]
  return value


def find_splits(
  name: str, lines: bool | int = False, data_dir: Name | None = None
) -> catalogues.Splits:
  kind, _, rest = name.partition(':')
  if kind in ('tfds', 'hf'):
    find = catalogues.tfds if kind == 'tfds' else catalogues.huggingface
    return find(rest, data_dir)
  path = pathlib.Path(name).expanduser()
  if (path / catalogues.INFO).exists():
    return catalogues.prepared(path)
  found = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
  if not (files := sorted(f for f in found if os.path.isfile(f))):
    hint = f" For the files in it, give '{name}/*'." if path.is_dir() else ''
    raise FileNotFoundError(f'There is no file {name}.{hint}')
  return {'train': [shards.of_file(pathlib.Path(f), lines) for f in files]}


def _select(splits: catalogues.Splits, split: str, name: Name) -> list[Part]:
  parts: list[Part] = []
  for term in split.replace(' ', '').split('+'):
    if not (match := _TERM.fullmatch(term)):
      raise ValueError(f"{split!r} is not a split such as 'train[:10%]+test'.")
    if match[1] not in splits:
      raise ValueError(
        f'{name} has no split {match[1]!r}, only {", ".join(splits)}.'
      )
    chosen = splits[match[1]]
    if not (match[2] or match[3]):  # Then nothing needs counting.
      parts += map(Part, chosen)
      continue
    counts = [shard.size() for shard in chosen]
    bounds = slice(*(_index(b, sum(counts)) for b in (match[2], match[3])))
    start, end, _ = bounds.indices(sum(counts))
    for shard, count in zip(chosen, counts, strict=True):
      if max(start, 0) < min(end, count):
        parts.append(Part(shard, max(start, 0), end if end < count else None))
      start, end = start - count, end - count
  return parts


def _index(bound: str | None, total: int) -> int | None:
  """As in TFDS, a percentage goes to the nearest record."""
  if bound is None:
    return None
  if not bound.endswith('%'):
    return int(bound)
  if abs(share := float(bound[:-1])) > 100:
    raise ValueError(f'A split cannot reach to {bound}.')
  return round((share + 100 * (share < 0)) * total / 100)
