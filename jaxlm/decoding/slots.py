"""Keeping a batch full: a row that finishes hands its slot to the next."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.decoding import speculation, steps
from jaxlm.decoding.batches import Batch
from jaxlm.decoding.rows import Completion, Row
from jaxlm.decoding.session import Session

Pieces = Iterator[tuple[Row, Completion]]


class Prefilled(NamedTuple):
  """Prompts that the model has read, and then any draft model too."""

  sessions: Sequence[Session]
  waiting: collections.deque[tuple[int, Row]]  # Each with its prompt's place.


class Slots:
  """Decodes rows until they have no room left, `size` at a time.

  Args:
    size: Of the batch.
    start: Makes the batch, given the first session.
    stop_ids: Those that finish a row.
    stop_texts: Likewise.
    n_guesses: If not 0, it speculates: with the draft, or else by look-up.
  """

  def __init__(
    self,
    size: int,
    start: Callable[[Session], Batch],
    stop_ids: Collection[int],
    stop_texts: Collection[str],
    n_guesses: int,
  ) -> None:
    self._size, self._start, self._n_guesses = size, start, n_guesses
    self._stops = stop_ids, stop_texts
    self._rows: dict[int, Row] = {}
    self._sessions: list[Session] = []
    self._n_read = [0] * size  # Of each row's tokens, by the draft.

  def decode(self, groups: Iterable[Prefilled]) -> Pieces:
    for group in groups:
      while group.waiting:
        if len(self._rows) < self._size:
          yield from self._admit(group)
        else:
          yield from self._advance(n_busy=self._size)
      del group  # Before the next takes as much memory.
    while self._rows:
      yield from self._advance(n_busy=1)

  def _admit(self, group: Prefilled) -> Pieces:
    places, counts = np.full((2, self._size), [[-1], [0]], np.int32)
    keys, new = np.zeros((self._size, 2), np.uint32), {}
    for slot in range(self._size):
      if group.waiting and slot not in self._rows:
        places[slot], row = group.waiting.popleft()
        new[slot], keys[slot], counts[slot] = row, row.key, row.room
        self._n_read[slot] = len(row.tokens)
    if self._rows:
      for own, other in zip(self._sessions, group.sessions, strict=True):
        own.replace(other, places)
    else:
      self._sessions.clear()
      group.sessions[0].require_memory(self._size, f'batch_size={self._size}')
      self._sessions += [
        each.select(places, keeps=bool(group.waiting))
        for each in group.sessions
      ]
      self._batch = self._start(self._sessions[0])
    self._rows |= new
    seen = [new[i].tokens if i in new else () for i in range(self._size)]
    drawn = self._batch.begin(keys, counts, seen, places >= 0)
    return self._hand_out(drawn, (places >= 0).astype(int))

  def _advance(self, n_busy: int) -> Pieces:
    batch, n = self._batch, self._n_guesses
    if len(self._sessions) > 1:
      news = np.full((self._size, n + 1), -1, np.int32)
      for slot, row in self._rows.items():
        unread = row.tokens[self._n_read[slot] :]
        news[slot, : len(unread)], self._n_read[slot] = unread, len(row.tokens)
      return self._hand_out(
        *batch.verify(batch.guess(self._sessions[1], news, n))
      )
    if not n:
      return self._hand_out(batch.run(n_busy))
    guesses = np.full((self._size, n), -1, np.int32)
    for slot, row in self._rows.items():
      guesses[slot] = speculation.look_up(row.tokens, n)
    # Every row pays for a check, so most should stand to gain.
    if 2 * (guesses[:, 0] >= 0).sum() > len(self._rows):
      return self._hand_out(*batch.verify(guesses))
    return self._hand_out(batch.run(limit=1))

  def _hand_out(
    self, drawn: steps.Drawn, counts: np.ndarray | None = None
  ) -> Pieces:
    for slot, row in list(self._rows.items()):
      n = row.room if counts is None else counts[slot]
      if n:
        own = (x if x is None else x[slot, :n].tolist() for x in drawn)
        yield row, row.take(steps.Drawn(*own), *self._stops)
      if not row.room:
        del self._rows[slot]
