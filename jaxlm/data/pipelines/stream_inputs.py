"""Building the `Inputs` of `train` from streams of examples."""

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
_MAX_SAMPLE = 2**15  # Records; a share is then right to within a point.


@dataclasses.dataclass
class _RestartingStream:
  """An iterable that calls `start` anew, so each evaluation reads it afresh."""

  start: Callable[[], Iterator[Any]]
  repeats: bool = False  # Whether it is known never to end.

  def __iter__(self) -> Iterator[Any]:
    return iter(self.start())


def require_disjoint(training: Source, held_out: Source) -> None:
  """Raises if a model would be evaluated on records that it trains on."""
  if place := splits.first_shared(training.parts, held_out.parts):
    raise ValueError(
      f'The split {training.split!r} and the eval_split {held_out.split!r} '
      f'share records, from {place}, so the model would train on what it is '
      "evaluated on. Keep them apart, as 'train[:99%]' and 'train[99%:]' are."
    )


def estimate_share(
  source: Source, test: Callable[[Record], bool]
) -> tuple[float, str]:
  """The share of records for which `test` holds, and a phrase such as '3 of 9'.

  In a large source only a random sample is tested, so that a run starts soon.
  """
  total = sum(part.size() for part in source.parts)
  n = min(total, _MAX_SAMPLE)
  chosen = set(
    np.random.default_rng(0).choice(total, n, replace=False).tolist()
  )
  count = sum(test(r) for i, r in enumerate(source.records()) if i in chosen)
  share, about = count / max(n, 1), 'about ' * (n < total)
  return share, f'{about}{round(share * total):,} of {total:,}'


def from_records(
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

  Args:
    kind: The class of the result.
    training: The records to train on.
    held_out: The records to evaluate on.
    convert: From a record to an example, or to None to skip it.
    batch: From the number of devices to the steps that batch examples.
    queue_size: How many neighbouring examples are shuffled together.
    seed: Sets the order of training.
    **settings: JSON values that must be the same when a run resumes.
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
    require_disjoint(training, held_out)
    return Serial(shuffled, batch(n_devices))()

  inputs = kind(
    train_stream,
    lambda n: _RestartingStream(Serial(in_order, batch(n))),
  )
  inputs.identity = {
    'files': training.fingerprint(),  # All that the first release stored.
    **_data_identity(shuffled, in_order),
    'fields': training.fields,
    'queue_size': queue_size,
    'seed': seed,
    **settings,
  }
  return inputs


def _data_identity(*chains: Any) -> dict[str, str]:
  """A hash of the data that some steps read, if they declare any."""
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
  """Returns the training and evaluation streams of a TFDS set, for `batcher`.

  Each is a function that gives an iterator of (inputs, targets).

  Args:
    dataset_name: 'name[/config][:version]'. Its fields must hold ids already.
    data_dir: Where TFDS keeps its data.
    shuffle_buffer_size: How many neighbouring examples are shuffled together.
    eval_holdout_size: If above 0, this share at the end of 'train' is for
      evaluation, in place of another split.
    input_name: The field of the inputs.
    target_name: The field of the targets.
  """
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
  """Makes `Inputs` from two data pipelines.

  Args:
    train_stream: An iterator of batches, or a list of steps that gives them.
    eval_stream: The same for evaluation. A list of steps starts afresh at each
      evaluation. By default it is the training stream.
  """

  def stream(given: Any, restarts: bool) -> Any:
    if not isinstance(given, list | tuple):
      return lambda _: given
    chain = Serial(given)
    return lambda _: (
      _RestartingStream(chain, chain.repeats) if restarts else chain()
    )

  evaluation = None if eval_stream is None else stream(eval_stream, True)
  inputs = Inputs(stream(train_stream, False), evaluation)
  inputs.identity = _data_identity(train_stream, eval_stream)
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
  """Makes `Inputs` that batch (inputs, targets) by length, with loss weights.

  Args:
    data_streams: Two functions that give the examples for training and for
      evaluation, or a function for the two.
    variable_shapes: Whether to make buckets if none are given.
    batch_size_per_device: The batch size for examples of `bucket_length`.
    batch_size: The same over all devices. If given, it takes precedence.
    eval_batch_size: The same for evaluation, over all devices.
    bucket_length: Buckets go from a quarter of it to 16 times it, and their
      batches shrink as they grow.
    buckets: The boundaries and batch sizes of BucketByLength.
    buckets_include_inputs_in_length: Whether an example's length is that of the
      longer of its inputs and targets, or else that of its targets.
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
    lambda n: _RestartingStream(
      lambda: chain(n, False)(evaluation()), Serial(evaluation).repeats
    ),
    lambda n: chain(n, False)(training()),
  )
  inputs.identity = _data_identity(training, evaluation)
  return inputs
