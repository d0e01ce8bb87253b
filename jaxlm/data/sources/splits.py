"""TFDS's split expressions, as ranges of shards."""

import collections
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlm.data.sources.records import Record
from jaxlm.data.sources.shards import Shard


class Part(NamedTuple):
  """Records `start` to `end` of a shard. An `end` of None means the last."""

  shard: Shard
  start: int = 0
  end: int | None = None

  def read(self, skip: int = 0) -> Iterator[Record]:
    """Yields its records, after the first `skip`."""
    start = self.start + skip
    count = None if self.end is None else self.end - start
    return itertools.islice(self.shard.read(start), count)

  def size(self) -> int:
    """Returns the number of records, which may take a pass over the file."""
    return (self.shard.size() if self.end is None else self.end) - self.start


def select(
  splits: Mapping[str, list[Shard]], expression: str, name: str
) -> list[Part]:
  """The parts that an expression such as 'train[:10%]+test' stands for.

  `splits` holds the shards of the data called `name`. Only a split that is
  sliced has its records counted.
  """
  parts: list[Part] = []
  for term in expression.replace(' ', '').split('+'):
    split, bracket, bounds = term.partition('[')
    if split in splits and bracket:
      parts += _slice(splits[split], bracket + bounds, f'{term!r} of {name}')
    elif term in splits:
      parts += map(Part, splits[term])
    elif term == 'all':
      parts += map(Part, itertools.chain(*splits.values()))
    else:
      raise ValueError(
        f'{name} has no split {split!r}, only {", ".join(splits)}.'
      )
  return parts


def _slice(shards: list[Shard], bounds: str, what: str) -> Iterator[Part]:
  import tensorflow_datasets as tfds

  counts = [shard.size() for shard in shards]
  # Under a name of our own, as Hugging Face's may hold dots and TFDS's not.
  info = tfds.core.SplitInfo('split', counts, num_bytes=0)
  try:
    instruction = tfds.core.ReadInstruction.from_spec(info.name + bounds)
    [chosen] = instruction.to_absolute({info.name: info})
  except (ValueError, TypeError):
    raise ValueError(
      f'{what} is not a split of its {sum(counts):,} records. Give bounds '
      'within them, such as [:100], [10%:20%] or [:1shard].'
    ) from None
  start, end, _ = slice(chosen.from_, chosen.to).indices(sum(counts))
  for shard, count in zip(shards, counts, strict=True):
    if max(start, 0) < min(end, count):
      yield Part(shard, max(start, 0), end if end < count else None)
    start, end = start - count, end - count


def first_shared(first: Sequence[Part], second: Sequence[Part]) -> str | None:
  """The place of a record that is in both lists of parts, if there is one."""
  by_file = collections.defaultdict(list)
  for part in first:
    by_file[os.path.realpath(part.shard.origin)].append(part)
  for part in second:
    for other in by_file[os.path.realpath(part.shard.origin)]:
      start = max(part.start, other.start)
      end = min(part.end or math.inf, other.end or math.inf)
      if start < end and (record := next(part.shard.read(start), None)):
        return record.place
  return None
