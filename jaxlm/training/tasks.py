"""What a Loop trains on and evaluates on."""

import abc
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.combinators import Layers, as_layer
from jaxlm.optimizers.optimizer import as_optimizer
from jaxlm.shapes import Tree


def _with_addresses_of(current: str, stored: str) -> str:
  """A stored state of a DataLoader, with the addresses in its current one.

  Grain compares the `repr` of the source and the sampler, which by default has
  an address that differs in each process.
  """
  address = re.compile(r' at 0x[0-9a-fA-F]+')
  addresses = iter(address.findall(current))
  return address.sub(lambda old: next(addresses, old[0]), stored)


class OnPolicy(Iterable[Tree]):
  """Batches that depend on the weights of the Loop that reads them.

  Attributes:
    sample_batch: Has their shapes, before there are any weights.
    latest_text: What the Loop logs as a sample, if anything.
  """

  sample_batch: Tree
  latest_text: str | None = None

  @abc.abstractmethod
  def follow(self, loop: Any) -> None:
    """Is called with the Loop, before it reads a batch."""


class _Task:
  """A stream of batches whose position can be saved."""

  def __init__(
    self,
    labeled_data: Iterable[Tree],
    sample_batch: Tree,
    export_prefix: str | None,
  ) -> None:
    self.labeled_data, self.export_prefix = labeled_data, export_prefix
    self._batches: Any = iter(labeled_data)
    self._n_read = 0
    if sample_batch is None and isinstance(labeled_data, OnPolicy):
      sample_batch = labeled_data.sample_batch
    self.sample_batch = (
      self.next_batch() if sample_batch is None else sample_batch
    )

  def next_batch(self) -> Tree:
    batch = next(self._batches, None)
    if batch is None:
      raise EOFError(
        f'The data of a {type(self).__name__} ran out after {self._n_read} '
        'batches. Make it repeat, with itertools.cycle for example.'
      )
    self._n_read += 1
    return tuple(batch) if isinstance(batch, list) else batch

  def fingerprint(self) -> int:
    """Of the sample batch, to tell whether hosts have the same data."""
    arrays = map(np.asarray, jax.tree.leaves(self.sample_batch))
    return zlib.crc32(
      b''.join(x.tobytes() for x in arrays if x.dtype != object)
    )

  def position(self) -> dict[str, Any]:
    """JSON for `seek`: the batches read, and the iterator's state if any."""
    position: dict[str, Any] = {'batches': self._n_read, 'state': None}
    if not hasattr(self._batches, 'get_state'):
      return position
    state = self._batches.get_state()
    if isinstance(state, bytes):  # As a Grain DataLoader's is.
      return position | {'bytes': state.decode('latin-1')}
    try:
      return position | {'state': json.loads(json.dumps(state))}
    except TypeError:
      return position

  def seek(self, position: dict[str, Any]) -> None:
    """Grain's iterators jump there; others are read up to it."""
    state = position['state']
    if 'bytes' in position and 'bytes' in (now := self.position()):
      text = _with_addresses_of(now['bytes'], position['bytes'])
      state = text.encode('latin-1')
    if state is not None and hasattr(self._batches, 'set_state'):
      self._batches.set_state(state)
      self._n_read = position['batches']
    while self._n_read < position['batches']:
      self.next_batch()


@configurable
class TrainTask(_Task):
  """Data, a loss and an optimizer.

  Args:
    labeled_data: Batches, such as (inputs, targets, weights). The model
      replaces the top of one, and the loss takes the result.
    loss_layer: Gives a scalar.
    optimizer: An Optimizer, an Optax transformation, or a function for one.
    lr_schedule: From the step to the learning rate, or to a dictionary of any
      of the optimizer's `opt_params`. By default, the optimizer's own hold.
    n_steps_per_checkpoint: The period of evaluations and checkpoints.
    n_steps_per_permanent_checkpoint: The period of checkpoints that are kept.
    loss_name: For the logs; by default, the loss layer's.
    sample_batch: Gives the shapes. Without it, one batch is read for them.
    export_prefix: Names the task's TensorBoard folder.
    n_microbatches: Runs each batch in this many parts, to save memory.
  """

  def __init__(
    self,
    labeled_data: Iterable[Tree],
    loss_layer: Layers,
    optimizer: Any,
    lr_schedule: Callable[[int], Any] | None = None,
    n_steps_per_checkpoint: int = 100,
    n_steps_per_permanent_checkpoint: int | None = None,
    loss_name: str | None = None,
    sample_batch: Tree = None,
    export_prefix: str | None = None,
    n_microbatches: int = 1,
  ) -> None:
    super().__init__(labeled_data, sample_batch, export_prefix)
    self.loss_layer = as_layer(loss_layer)
    optimizer = optimizer() if callable(optimizer) else optimizer
    self.optimizer = as_optimizer(optimizer)
    self.lr_schedule, self.n_microbatches = lr_schedule, n_microbatches
    self.n_steps_per_checkpoint = n_steps_per_checkpoint
    self.n_steps_per_permanent_checkpoint = n_steps_per_permanent_checkpoint
    self.loss_name = loss_name or self.loss_layer.name

  def controls(self, step: int) -> dict[str, float]:
    """The learning rate, and whatever else the schedule sets."""
    given = {} if self.lr_schedule is None else self.lr_schedule(step)
    given = given if isinstance(given, Mapping) else {'learning_rate': given}
    own = self.optimizer.opt_params
    rate = {name: own[name] for name in own if name == 'learning_rate'}
    return {name: float(value) for name, value in {**rate, **given}.items()}

  def learning_rate(self, step: int) -> float | None:
    """None for an Optax transformation, which keeps its rate to itself."""
    return self.controls(step).get('learning_rate')


@configurable
class EvalTask(_Task):
  """Data and metrics.

  An iterator is read on from one evaluation to the next, and a metric is the
  plain mean over its batches, as in Trax. A list or a Grain data set is read
  from its start each time, and its batches count by their weights.

  Args:
    labeled_data: Batches, as for a TrainTask.
    metrics: Layers that give scalars.
    metric_names: For the logs; by default, the layers'.
    n_eval_batches: How many batches an evaluation reads; None for all.
    sample_batch: Gives the shapes. Without it, one batch is read for them.
    export_prefix: Names the task's TensorBoard folder.
  """

  def __init__(
    self,
    labeled_data: Iterable[Tree],
    metrics: Sequence[tl.Layer],
    metric_names: Sequence[str] | None = None,
    n_eval_batches: int | None = 1,
    sample_batch: Tree = None,
    export_prefix: str | None = None,
  ) -> None:
    super().__init__(labeled_data, sample_batch, export_prefix)
    self.metrics = [as_layer(metric) for metric in metrics]
    self.metric_names = list(metric_names or (m.name for m in self.metrics))
    self.n_eval_batches = n_eval_batches
    self.restarts = not isinstance(labeled_data, Iterator)
    if len(self.metric_names) != len(self.metrics):
      raise ValueError(
        f'There are {len(self.metrics)} metrics but '
        f'{len(self.metric_names)} names.'
      )
    if n_eval_batches is None and getattr(labeled_data, 'repeats', False):
      raise ValueError(
        'This stream repeats, so it cannot be read whole. Use data.Read with '
        'repeat=False, or set the number of batches.'
      )
    if n_eval_batches is None and not self.restarts:
      raise ValueError(
        'An iterator cannot be read whole at each evaluation. Give a list, or '
        'set n_eval_batches.'
      )

  def batches(self) -> Iterator[Tree]:
    """The batches of one evaluation."""
    if self.restarts:
      return itertools.islice(self.labeled_data, self.n_eval_batches)
    return (self.next_batch() for _ in range(self.n_eval_batches or 0))
