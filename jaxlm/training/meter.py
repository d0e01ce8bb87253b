"""Averages and speeds of the training steps between two logs."""

import collections
import time
from collections.abc import Iterator
from typing import Any

from jaxlm.optimizers.steps import Outcome


class Meter:
  """Adds up the outcomes of steps, for each task."""

  def __init__(self) -> None:
    self._sums: dict[int, dict[str, float]] = {}
    self.restart_clock()

  def restart_clock(self) -> None:
    """Leaves the time since the last step out of the speeds."""
    self._clock = time.perf_counter()

  def add(self, task: int, outcome: Outcome) -> None:
    """Takes a step that has just finished."""
    sums = self._sums.setdefault(task, collections.defaultdict(float))
    readings: dict[str, Any] = {
      **outcome.stats,
      'loss': outcome.loss,
      'tokens': sum(outcome.notes.totals[:1]),
      'seconds': time.perf_counter() - self._clock,
      'steps': 1,
    }
    for name, value in readings.items():
      sums[name] += float(value)
    self.restart_clock()

  def drain(self) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields each task's index and statistics, and forgets them."""
    for task in sorted(self._sums):
      sums = self._sums.pop(task)
      steps, seconds, tokens = map(sums.pop, ('steps', 'seconds', 'tokens'))
      stats = {name: total / steps for name, total in sums.items()}
      stats['steps per second'] = steps / seconds
      if tokens:
        stats['tokens per second'] = tokens / seconds
      yield task, stats
