"""Records from files and data sets, chosen by a split expression."""

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence

from jaxlm.checkpoints import saved
from jaxlm.config import configurable
from jaxlm.data.sources import catalogues, files, records, shards, splits
from jaxlm.data.sources.records import Record

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]


@configurable
class Source:
  """The records of some files or of a data set, in a fixed order.

  Iterating over it gives each record's text. Files are read as records are
  needed, and can be read any number of times.

  Args:
    name: A file, a glob, a folder that TFDS prepared or `save_to_disk` wrote,
      'tfds:NAME' or 'hf:PATH[:SUBSET]'. A list of them is joined end to end.
    split: As in TFDS, such as 'train[10%:20%]+test[:100]', of each name. Files
      have only 'train'.
    fields: The fields that make the text. 'a/b' is field b within a.
    separator: Stands between fields, and between the strings of a list.
    lines: Whether each line of a text file is a record, and not the whole.
      A number cuts the text into records of so many characters.
    data_dir: Where TFDS or Hugging Face keeps its data.
  """

  def __init__(
    self,
    name: Names,
    split: str = 'train',
    fields: str | Sequence[str] = 'text',
    separator: str = '\n',
    lines: bool | int = False,
    data_dir: Name | None = None,
  ) -> None:
    if not name:
      raise ValueError('Name the data to read, as with --data.')
    if lines < 0:
      raise ValueError(f'lines is True, False or a length, not {lines}.')
    self.fields = [fields] if isinstance(fields, str) else list(fields)
    self.separator = separator
    names = [name] if isinstance(name, str | os.PathLike) else name
    self._found = [
      (str(each), find_splits(os.fspath(each), lines, data_dir))
      for each in names
    ]
    self._select(split)

  def _select(self, split: str) -> None:
    self.split = split
    self.parts = [
      part
      for name, found in self._found
      for part in splits.select(found, split, name)
    ]

  def with_split(self, split: str) -> 'Source':
    """Another split of the same data. No file is counted a second time."""
    other = copy.copy(self)
    other._select(split)
    return other

  def fingerprint(self) -> str:
    """Returns a quick hash of each file's size, and first and last 64 KiB."""
    return _hash(shards.fingerprint(part.shard.origin) for part in self.parts)

  def records(self) -> Iterator[Record]:
    """Yields the records of the split, from the first."""
    return (record for part in self.parts for record in part.read())

  def __iter__(self) -> Iterator[str]:
    return map(self.text, self.records())

  def text(self, record: Record) -> str:
    """Returns a record's `fields`, joined by `separator`."""
    return records.text(record, self.fields, self.separator)


def _hash(pieces: Iterable[bytes]) -> str:
  digest = hashlib.sha256()
  for piece in pieces:
    digest.update(piece)
  return digest.hexdigest()[:16]


def digest(sources: Iterable[Source]) -> str:
  """A hash of the files' contents and of the splits, but not of the paths."""
  return _hash(
    part.shard.digest() + f'{part.start}:{part.end}'.encode()
    for source in sources
    for part in source.parts
  )


def find_splits(
  name: str, lines: bool | int = False, data_dir: Name | None = None
) -> catalogues.Splits:
  """Returns {split name: shards} for one of the names that `Source` takes."""
  kind, _, rest = name.partition(':')
  if kind in ('tfds', 'hf') and not rest.startswith('//'):
    find = catalogues.tfds if kind == 'tfds' else catalogues.huggingface
    return find(rest, data_dir)
  path = saved.local(name)
  if found := catalogues.of_folder(path):
    return found
  if (path / 'prepared.json').exists() and (path / 'tokens.bin').exists():
    raise ValueError(
      f'{name} holds prepared tokens, not text. Give the text, or train on '
      'them with `jaxlm train documents.gin --data`.'
    )
  if path.is_fifo():
    raise ValueError(
      f'{name} is a pipe, and this data may be read more than once. Save it to '
      "a file with its format's ending, and give that."
    )
  if not (paths := files.matching(path)):
    hint = f" For the files in it, give '{name}/*'." if path.is_dir() else ''
    raise FileNotFoundError(f'There is no file {name}.{hint}')
  return {'train': [shards.of_file(each, lines) for each in paths]}
