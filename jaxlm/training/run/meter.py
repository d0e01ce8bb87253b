"""Averages and speeds of the training steps between two logs."""

import collections
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlm import costs, shapes
from jaxlm import layers as tl
from jaxlm.data import inputs
from jaxlm.optimizers.trainers.base_trainer import Outcome
from jaxlm.optimizers.trainers.execution import unpack
from jaxlm.shapes import Tree


class Work(NamedTuple):
  """What a step does."""

  flops: int  # 0 if they are not wanted.
  tokens: int | None  # None if the loss's denominator counts them.


class Meter:
  """Adds up the outcomes of steps, for each task.

  With `peak_flops`, those of all devices together, it also gives the MFU.
  """

  def __init__(self, peak_flops: float | None) -> None:
    self._peak = peak_flops
    self._flops: dict[Any, int] = {}
    self._sums: dict[int, dict[str, float]] = {}
    self._reported: dict[int, dict[str, float]] = {}
    self._maxima: dict[int, dict[str, float]] = {}
    self.restart_clock()

  def restart_clock(self) -> None:
    """Leaves the time since the last step out of the speeds."""
    self._clock = time.perf_counter()

  def work(self, model: tl.Layer, batch: Tree) -> Work:
    """Of a step on this batch."""
    # An objective's loss may be a mean over pairs or rows.
    n_tokens = int((batch[2] != 0).sum()) if inputs.has_extras(batch) else None
    return Work(self._count_flops(model, batch), n_tokens)

  def _count_flops(self, model: tl.Layer, batch: Tree) -> int:
    if not self._peak:
      return 0
    key = model, *jax.tree.leaves(shapes.abstract(batch))
    if key not in self._flops:
      stack, _ = unpack(shapes.abstract(batch), tl.Context())
      self._flops[key] = costs.training_flops(model, stack)
    return self._flops[key]

  def add(self, task: int, outcome: Outcome, work: Work) -> None:
    """Takes a step that has just finished."""
    sums = self._sums.setdefault(task, collections.defaultdict(float))
    readings: dict[str, Any] = {
      **outcome.stats,
      'loss': outcome.loss,
      'added loss': outcome.added_loss,
      'tokens': work.tokens or sum(outcome.aux.denominators[:1]),
      'seconds': time.perf_counter() - self._clock,
      'steps': 1,
      'flops': work.flops,
    }
    for name, value in readings.items():
      sums[name] += float(value)
    reported = self._reported.setdefault(task, collections.defaultdict(float))
    for name, value in outcome.reported.items():
      reported[name] += float(value)
    maxima = self._maxima.setdefault(task, {})
    for name, value in outcome.aux.maxima.items():
      maxima[name] = max(float(value), maxima.get(name, -np.inf))
    self.restart_clock()

  def drain(self) -> Iterator[tuple[int, dict[str, float], dict[str, float]]]:
    """Yields and forgets each task's index, statistics and layers' reports."""
    for task in sorted(self._sums):
      sums = self._sums.pop(task)
      steps, seconds, tokens = map(sums.pop, ('steps', 'seconds', 'tokens'))
      flops = sums.pop('flops')
      stats = {name: total / steps for name, total in sums.items()}
      stats['steps per second'] = steps / seconds
      if tokens:
        stats['tokens per second'] = tokens / seconds
      if self._peak:
        stats['MFU'] = flops / seconds / self._peak
      reported = self._reported.pop(task).items()
      means = {name: total / steps for name, total in reported}
      yield task, stats, means | self._maxima.pop(task)
