"""Trax's ways from streams of examples to the inputs of `train`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxlm.config import configurable
from jaxlm.data.inputs import Inputs
from jaxlm.data.pipelines import example_steps
from jaxlm.data.pipelines.buckets import BucketByLength
from jaxlm.data.pipelines.example_steps import (
  AddLossWeights,
  Folder,
  Read,
  Serial,
  Shuffle,
  Step,
)
from jaxlm.data.sources import data_source, splits
from jaxlm.data.sources.data_source import Source
from jaxlm.data.sources.records import Record

T = TypeVar('T', bound=Inputs)
_SURVEYED = 2**15  # Records; a share is then right to within a point.


@dataclasses.dataclass
class _Restarting:
  """Each evaluation reads such a stream from its start."""

  start: Callable[[], Iterator[Any]]
  repeats: bool = False  # Whether it is known never to end.

  def __iter__(self) -> Iterator[Any]:
    return iter(self.start())


def require_apart(training: Source, held_out: Source) -> None:
  """Raises if a model would be evaluated on records that it trains on."""
  if place := splits.first_shared(training.parts, held_out.parts):
    raise ValueError(
      f'The split {training.split!r} and the eval_split {held_out.split!r} '
      f'share records, from {place}, so the model would train on what it is '
      "evaluated on. Keep them apart, as 'train[:99%]' and 'train[99%:]' are."
    )


def survey(source: Source, test: Callable[[Record], bool]) -> tuple[float, str]:
  """The share of records for which `test` holds, and a phrase such as '3 of 9'.

  In a large source only a random sample is tested, so that a run starts soon.
  """
  total = sum(part.size() for part in source.parts)
  n = min(total, _SURVEYED)
  chosen = set(
    np.random.default_rng(0).choice(total, n, replace=False).tolist()
  )
  count = sum(test(r) for i, r in enumerate(source.records()) if i in chosen)
  share, about = count / max(n, 1), 'about ' * (n < total)
  return share, f'{about}{round(share * total):,} of {total:,}'


def of_records(
  kind: type[T],
  training: Source,
  held_out: Source,
  convert: Callable[[Record], Any],
  batch: Callable[[int], Any],
  queue_size: int,
  seed: int,
  **settings: Any,
) -> T:
  """Inputs that repeat and shuffle one source, and read the other in order.

  `batch` gives the steps that batch examples for a number of devices.
  `settings` are JSON values that a resumed run must have too.
  """
  for source in (training, held_out):
    if next(source.records(), None) is None:
      raise ValueError(
        f'The split {source.split!r} has no records. Use more data, or another '
        'split.'
      )
  shuffled = (
    example_steps.read(training, convert, True, seed),
    Shuffle(queue_size, seed),
  )
  in_order = example_steps.read(held_out, convert, False)

  def train_stream(n_devices: int) -> Iterator[Any]:
    require_apart(training, held_out)
    return Serial(shuffled, batch(n_devices))()

  inputs = kind(
    train_stream,
    lambda n: _Restarting(Serial(in_order, batch(n))),
  )
  inputs.identity = {
    'files': training.fingerprint(),  # All that the first release stored.
    **_contents(shuffled, in_order),
    'fields': training.fields,
    'queue_size': queue_size,
    'seed': seed,
    **settings,
  }
  return inputs


def _contents(*chains: Any) -> dict[str, str]:
  """What identifies the data that some steps read, if that is known."""
  read = Serial(chains).sources
  return {'contents': data_source.digest(read)} if read else {}


@configurable
def data_streams(
  dataset_name: str,
  data_dir: Folder = None,
  shuffle_buffer_size: int = 1024,
  eval_holdout_size: float = 0,
  input_name: str = 'inputs',
  target_name: str = 'targets',
) -> tuple[Callable[[], Any], Callable[[], Any]]:
  """For `batcher`: two fields of ids, from a TensorFlow data set."""
  training, held_out = (
    example_steps.tfds_source(dataset_name, data_dir, trains, eval_holdout_size)
    for trains in (True, False)
  )
  keys = input_name, target_name
  return (
    Serial(
      Read(training, keys, True, 0),
      Shuffle(shuffle_buffer_size),
    ),
    Read(held_out, keys, False),
  )


@configurable
def make_inputs(train_stream: Any, eval_stream: Any = None) -> Inputs:
  """Takes iterators of batches, or lists of steps that give them."""

  def stream(given: Any, restarts: bool) -> Any:
    if not isinstance(given, list | tuple):
      return lambda _: given
    chain = Serial(given)
    return lambda _: _Restarting(chain, chain.repeats) if restarts else chain()

  evaluation = None if eval_stream is None else stream(eval_stream, True)
  inputs = Inputs(stream(train_stream, False), evaluation)
  inputs.identity = _contents(train_stream, eval_stream)
  return inputs


@configurable
def batcher(
  data_streams: Any,
  variable_shapes: bool = True,
  batch_size_per_device: int = 32,
  batch_size: int | None = None,
  eval_batch_size: int = 32,
  bucket_length: int = 32,
  buckets: tuple[Sequence[int], Sequence[int]] | None = None,
  buckets_include_inputs_in_length: bool = False,
  batch_shuffle_size: int | None = None,
  max_eval_length: int | None = None,
  id_to_mask: int | None = None,
  strict_pad_on_len: bool = False,
) -> Inputs:
  """Batches (inputs, targets) by length, and adds loss weights.

  Args:
    data_streams: Two functions that give the examples for training and for
      evaluation, or a function for the two.
    variable_shapes: Whether to make buckets if none are given.
    batch_size_per_device: For examples of `bucket_length`.
    batch_size: In place of that, over all devices.
    eval_batch_size: The same for evaluation.
    bucket_length: Buckets go from a quarter of it to 16 times it, and their
      batches shrink as they grow.
    buckets: The boundaries and batch sizes of BucketByLength.
    buckets_include_inputs_in_length: Or only the targets count.
    batch_shuffle_size: If given, training's batches are shuffled too.
    max_eval_length: The last boundary in evaluation.
    id_to_mask: Targets with this id get no weight.
    strict_pad_on_len: Whether all items are padded to the boundary.
  """
  training, evaluation = (
    data_streams() if callable(data_streams) else data_streams
  )

  def chain(n_devices: int, trains: bool) -> Step:
    size = batch_size or batch_size_per_device * n_devices
    size = size if trains else eval_batch_size
    boundaries = [bucket_length * 2**i // 4 for i in range(7 * variable_shapes)]
    if variable_shapes and not trains:
      last = max_eval_length or 32 * bucket_length
      boundaries = [*(b for b in boundaries if b < last), last]
    sizes = [size * bucket_length // max(b, 1) for b in boundaries]
    sizes = [*sizes, 1] if variable_shapes else [size]
    sizes = [max(n // n_devices, 1) * n_devices for n in sizes]
    keys = [0, 1] if buckets_include_inputs_in_length else [1]
    limits, counts = buckets or (boundaries, sizes)
    return Serial(
      BucketByLength(limits, counts, keys, 0, strict_pad_on_len),
      Shuffle(batch_shuffle_size) if trains and batch_shuffle_size else [],
      AddLossWeights(id_to_mask),
    )

  inputs = Inputs(
    lambda n: chain(n, True)(training()),
    lambda n: _Restarting(
      lambda: chain(n, False)(evaluation()), Serial(evaluation).repeats
    ),
    lambda n: chain(n, False)(training()),
  )
  inputs.identity = _contents(training, evaluation)
  return inputs
