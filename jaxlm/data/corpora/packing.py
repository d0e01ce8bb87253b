"""Examples that are held in memory, packed whole into rows."""

import bisect
import collections
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlm.data.inputs import Packed, TokenInputs

if TYPE_CHECKING:
  import grain


class Example(NamedTuple):
  """One conversation. Both arrays are [n_tokens]."""

  ids: np.ndarray
  is_trained: np.ndarray


Group = Sequence[Example]  # Examples that must share a row, in this order.


def size(group: Sequence[Any]) -> int:
  return sum(len(each.ids) for each in group)


def pack(groups: Sequence[Group], length: int) -> list[list[Example]]:
  """Rows of at most `length` tokens, by best-fit decreasing. Nothing is cut."""
  rows: list[list[Example]] = []
  by_room = collections.defaultdict[int, list[list[Example]]](list)
  rooms: list[int] = []  # Sorted, and each that some row has.
  for group in sorted(groups, key=lambda each: -size(each)):
    if (i := bisect.bisect_left(rooms, size(group))) == len(rooms):
      rows.append(row := [])
      room = length
    else:
      row = by_room[room := rooms[i]].pop()
      if not by_room[room]:
        del rooms[i]
    row += group
    if not by_room[room := room - size(group)]:
      bisect.insort(rooms, room)
    by_room[room].append(row)
  return rows


def _batch(rows: Sequence[list[Example]], shape: tuple[int, int]) -> Packed:
  """Padding is a segment of its own, with weight 0."""
  ids, segments = np.zeros((2, *shape), np.int32)
  weights = np.zeros(shape, np.float32)
  for i, row in enumerate(rows):
    end = 0
    for number, example in enumerate(row, 1):
      place = i, slice(end, end := end + len(example.ids))
      ids[place], weights[place] = example
      segments[place] = number
  return Packed(ids, ids, weights, segments)


def inputs(
  training: Sequence[Group],
  evaluation: Sequence[Group],
  shape: tuple[int, int],
  seed: int,
  finish: Callable[[Packed], Any] = lambda batch: batch,
) -> TokenInputs:
  """Streams of `finish(batch)`, for batches of this [batch, length] shape."""
  batch_size, length = shape
  rows, held_out = pack(training, length), pack(evaluation, length)

  def batched(some: 'grain.MapDataset[Any]') -> 'grain.MapDataset[Any]':
    return some.batch(batch_size, batch_fn=lambda x: finish(_batch(x, shape)))

  def train_stream(n_devices: int) -> 'grain.DatasetIterator[Any]':
    import grain

    shuffled = grain.MapDataset.source(rows).shuffle(seed)
    batches = batched(shuffled.repeat(2**52 // len(rows)))
    return iter(batches.to_iter_dataset(grain.ReadOptions(0, 0)))

  def eval_stream(n_devices: int) -> 'grain.MapDataset[Any]':
    import grain

    # Packing has sorted them by length, and the first batches must be a sample.
    return batched(grain.MapDataset.source(held_out).shuffle(0))

  digest = hashlib.sha256()
  for row in (*rows, *held_out):
    digest.update(b''.join(x.tobytes() for example in row for x in example))
  result = TokenInputs(train_stream, eval_stream)
  result.identity = {
    'conversations': digest.hexdigest()[:16],
    'batch_size': batch_size,
    'length': length,
    'seed': seed,
  }
  return result
