"""Iterators of examples that can save and restore their position.

A step is any function of an iterator, so steps pass iterators and not Grain's
data sets. After a plain generator no position can be saved, and a resumed Loop
reads its way back to where it was.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from jaxlm.data.sources import data_source
from jaxlm.data.sources.records import Record


class _GrainIterator(grain.DatasetIterator):
  """Any iterator as a Grain iterator, with its state if it has one."""

  def __init__(self, examples: Any) -> None:
    super().__init__()
    self._examples = examples

  def __next__(self) -> Any:
    return next(self._examples)

  def get_state(self) -> Any:
    return getattr(self._examples, 'get_state', dict)()

  def set_state(self, state: Any) -> None:
    self._examples.set_state(state)


class _GrainDataset(grain.IterDataset):
  """Any iterator as a Grain data set, which can be read once."""

  def __init__(self, examples: Iterator[Any]) -> None:
    super().__init__()
    self._examples = examples

  def __iter__(self) -> grain.DatasetIterator:
    return _GrainIterator(self._examples)


def transformed(
  examples: Iterable[Any], transform: Callable[[Any], Any]
) -> Any:
  """Applies a function of a `grain.IterDataset` to any iterator.

  The result has `get_state` and `set_state` only if `examples` has.
  """
  examples = iter(examples)
  result = iter(transform(_GrainDataset(examples)))
  return result if hasattr(examples, 'get_state') else (x for x in result)


class Reader:
  """Goes through the parts of a source, and gives one host's share.

  With a `seed`, each epoch takes the parts in another order. A record that
  `convert` makes None of is left out.
  """

  def __init__(
    self,
    source: data_source.Source,
    convert: Callable[[Record], Any],
    repeats: bool,
    seed: int | None,
    host: tuple[int, int],
  ) -> None:
    self._parts, self._convert, self._repeats = source.parts, convert, repeats
    self._digest = functools.cache(lambda: data_source.digest([source]))
    self._seed, (self._host_id, self._n_hosts) = seed, host
    self.set_state({'part': 0, 'record': 0, 'read': 0, 'kept': 0})

  def __iter__(self) -> 'Reader':
    return self

  def __next__(self) -> Any:
    return next(self._examples)

  def get_state(self) -> dict[str, Any]:
    return self._state | {'contents': self._digest()}

  def set_state(self, state: dict[str, Any]) -> None:
    if 'contents' in state and state['contents'] != self._digest():
      raise ValueError(
        'The data have changed since this run was saved. Restore them to '
        'resume, or choose another output folder.'
      )
    self._state = dict(state)
    self._examples = self._read(self._state)

  def _read(self, state: dict[str, int]) -> Iterator[Any]:
    while self._parts:
      epoch, i = divmod(state['part'], len(self._parts))
      if epoch and not state['kept'] and state['read'] >= self._n_hosts:
        raise ValueError(
          f'All {state["read"]:,} records are empty or too long to be used.'
        )
      if epoch and not (self._repeats and state['read']):
        return
      if self._seed is not None:
        rng = np.random.default_rng([self._seed, epoch])
        i = rng.permutation(len(self._parts))[i]
      for record in self._parts[i].read(state['record']):
        state['record'] += 1
        state['read'] += 1
        is_own = (state['read'] - 1) % self._n_hosts == self._host_id
        if is_own and (example := self._convert(record)) is not None:
          state['kept'] += 1
          yield example
      state.update(part=state['part'] + 1, record=0)


class Buckets(grain.IterDataset):
  """Groups examples into buckets, and yields (bucket, examples) when one fills.

  `choose` gives an example's bucket, and `sizes` how many each bucket holds.
  """

  def __init__(
    self, parent: Any, choose: Callable[[Any], int], sizes: Sequence[int]
  ) -> None:
    super().__init__(parent)
    self._choose, self._sizes = choose, sizes

  def __iter__(self) -> grain.DatasetIterator:
    return _BucketIterator(iter(self._parent), self._choose, self._sizes)


class _BucketIterator(grain.DatasetIterator):
  """The iterator of `Buckets`. Its state includes the waiting examples."""

  def __init__(
    self, parent: Any, choose: Callable[[Any], int], sizes: Sequence[int]
  ) -> None:
    super().__init__(parent)
    self._choose, self._sizes = choose, sizes
    self._waiting: list[list[Any]] = [[] for _ in sizes]

  def __next__(self) -> tuple[int, list[Any]]:
    for example in self._parent:
      i = self._choose(example)
      self._waiting[i].append(tuple(map(np.asarray, example)))
      if len(self._waiting[i]) == self._sizes[i]:
        break
    else:  # The end of the data, after which the part-filled buckets go out.
      if not any(self._waiting):
        raise StopIteration
      i = next(i for i, held in enumerate(self._waiting) if held)
    full, self._waiting[i] = self._waiting[i], []
    return i, full

  def get_state(self) -> dict[str, Any]:
    held = [
      [[[x.tolist(), x.dtype.name] for x in example] for example in bucket]
      for bucket in self._waiting
    ]
    return {'parent': self._parent.get_state(), 'held': held}

  def set_state(self, state: dict[str, Any]) -> None:
    self._parent.set_state(state['parent'])
    self._waiting = [
      [tuple(np.array(*x) for x in example) for example in bucket]
      for bucket in state['held']
    ]
