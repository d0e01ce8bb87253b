"""Trax's data steps, each of which maps an iterator of examples to another.

An example is usually a tuple, such as (inputs, targets), of texts or arrays.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.sources import data_source, records
from jaxlm.data.sources.data_source import Source
from jaxlm.data.sources.records import Record

Step = Callable[..., Iterator[Any]]
_MAX_DROPPED = 10**6  # Or an endless stream could hang.
Folder = str | os.PathLike[str] | None


def as_step(transform: Callable[[Any], Any]) -> Step:
  """Makes a step from a function of a `grain.IterDataset`.

  The step's output can save and restore its position if its input can.
  """

  def step(examples: Iterable[Any]) -> Iterator[Any]:
    from jaxlm.data.pipelines import iterators

    return iterators.transformed(examples, transform)

  return step


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
  """A step, or a chain of steps, that declares what it reads.

  Any function from an iterator to an iterator is a step. Those from `Read` and
  `Serial` are of this class, so that a run can check its data before it starts.

  Attributes:
    apply: Maps an iterator of examples, or None for a reader, to an iterator.
    repeats: Whether it is known to give examples without end.
    sources: Those that it is known to read.
  """

  apply: Step
  repeats: bool = False
  sources: Sequence[Source] = ()

  def __call__(self, generator: Iterable[Any] | None = None) -> Iterator[Any]:
    return self.apply(generator)


def Serial(*fns: Any) -> Pipeline:
  """Chains steps into one, in which each takes the output of the one before.

  Args:
    *fns: Steps, which may be in nested lists. If the first is a reader, such as
      `Read` or `TFDS`, the chain is called with no argument.
  """

  def chain(generator: Any) -> Iterator[Any]:
    for step in jax.tree.leaves(fns):
      generator = step(generator)
    return generator

  declared = [s for s in jax.tree.leaves(fns) if isinstance(s, Pipeline)]
  return Pipeline(
    chain,
    repeats=any(step.repeats for step in declared),
    sources=[source for step in declared for source in step.sources],
  )


@configurable
def Read(
  source: Source,
  keys: Sequence[str] | None = None,
  repeat: bool = True,
  seed: int | None = None,
  host_id: int | None = None,
  n_hosts: int | None = None,
) -> Pipeline:
  """A first step, which reads a source and gives a tuple for each record.

  Args:
    source: The records.
    keys: The fields to put in each tuple. By default it has just the text.
    repeat: Whether to start again at the end, for ever.
    seed: With one, each epoch takes the files in another order.
    host_id: Which share of the records to give, for a training loop of your
      own. `Loop` needs all of them on every host.
    n_hosts: How many shares there are. Each has every nth record.
  """

  def convert(record: Record) -> Any:
    if keys is None:
      return (source.text(record),)
    return tuple(records.field(record, key) for key in keys)

  return read(source, convert, repeat, seed, host_id, n_hosts)


def read(
  source: Source,
  convert: Callable[[Record], Any],
  repeat: bool,
  seed: int | None = None,
  host_id: int | None = None,
  n_hosts: int | None = None,
) -> Pipeline:
  """`Read`, with a function from a record to an example, or to None to skip."""
  host = host_id or 0, n_hosts or 1
  limits.require_count('host_id', host[0], host[1] - 1, least=0)

  def start(generator: None) -> Iterator[Any]:
    from jaxlm.data.pipelines import iterators

    return iterators.Reader(source, convert, repeat, seed, host)

  return Pipeline(start, repeat, [source])


def tfds_source(
  name: str,
  data_dir: Folder,
  train: bool,
  eval_holdout_size: float = 0,
) -> Source:
  """The split that Trax takes for training or for evaluation."""
  name, cut = f'tfds:{name}', f'{100 * (1 - eval_holdout_size):f}%'
  if not 0 <= eval_holdout_size < 1:
    raise ValueError(f'eval_holdout_size is a share, not {eval_holdout_size}.')
  if eval_holdout_size:
    split = f'train[:{cut}]' if train else f'train[{cut}:]'
  elif train:
    split = 'train'
  else:
    splits = data_source.find_splits(name, data_dir=data_dir)
    split = (
      'test'
      if 'test' in splits and 'validation' not in splits
      else 'validation'
    )
  return Source(name, split, data_dir=data_dir)


@configurable
def TFDS(
  dataset_name: str,
  data_dir: Folder = None,
  tfds_preprocess_fn: None = None,
  keys: Sequence[str] | None = None,
  train: bool = True,
  use_alt_eval: bool = False,
  shuffle_train: bool = True,
  host_id: int | None = None,
  n_hosts: int | None = None,
  eval_holdout_size: float = 0,
) -> Pipeline:
  """A first step, which gives endless examples from TensorFlow Datasets.

  Each is a tuple of fields, in which text is bytes.

  Args:
    dataset_name: 'name[/config][:version]'.
    data_dir: Where TFDS keeps its data.
    tfds_preprocess_fn: Trax's argument. It must be None.
    keys: The fields to give; by default, 'text'.
    train: Whether to read 'train', or else 'validation' or failing that 'test'.
    use_alt_eval: Trax's argument. It must be False.
    shuffle_train: Whether each epoch of training has its own order of files.
    host_id: Which share of the records to give, as in `Read`.
    n_hosts: How many shares there are.
    eval_holdout_size: If above 0, this share at the end of 'train' is for
      evaluation, in place of another split.
  """
  if tfds_preprocess_fn is not None or use_alt_eval:
    raise ValueError(
      'TFDS takes neither tfds_preprocess_fn, as there is no tf.data here, nor '
      'use_alt_eval. Put a step after it, or use Read with a split.'
    )
  source = tfds_source(dataset_name, data_dir, train, eval_holdout_size)
  seed = 0 if train and shuffle_train else None
  return Read(source, keys, True, seed, host_id, n_hosts)


@configurable
def Shuffle(queue_size: int = 1024, seed: int = 0) -> Step:
  """A step that shuffles each group of `queue_size` consecutive examples."""
  limits.require_count('queue_size', queue_size, limits.MAX_QUEUE)

  def shuffle(examples: Any) -> Any:
    import grain

    return grain.experimental.WindowShuffleIterDataset(
      examples, window_size=queue_size, seed=seed
    )

  return as_step(shuffle)


def length_of(example: Any, keys: Sequence[int] | None, axis: int) -> int:
  """The longest size along `axis` of an example's items `keys`, or 0 and 1."""
  items = [example]
  if isinstance(example, tuple | list):
    items = [example[i] for i in keys or range(len(example))[:2]]
  if not all(map(np.ndim, items)):
    raise ValueError(
      f'Expected arrays of ids, as Tokenize gives: {example!r:.60}'
    )
  return max(np.shape(item)[axis] for item in items)


@configurable
def FilterByLength(
  max_length: int | None,
  min_length: int | None = 0,
  length_keys: Sequence[int] | None = None,
  length_axis: int = 0,
) -> Step:
  """A step that drops the examples that are too long or too short.

  Args:
    max_length: The greatest length to keep, or None for no limit.
    min_length: The least length to keep.
    length_keys: An example's length is that of the longest of these items; by
      default, items 0 and 1.
    length_axis: The axis of an item that has its length.
  """

  def keep(examples: Any) -> Any:
    n_dropped = 0

    def fits(example: Any) -> bool:
      nonlocal n_dropped
      n = length_of(example, length_keys, length_axis)
      is_kept = (
        (min_length or 0) <= n <= (n if max_length is None else max_length)
      )
      if (n_dropped := 0 if is_kept else n_dropped + 1) == _MAX_DROPPED:
        raise ValueError(
          f'FilterByLength dropped {n_dropped:,} examples running.'
        )
      return is_kept

    return examples.filter(fits)

  return as_step(keep)


@configurable
def AppendValue(val: Mapping[int, Any] | None = None) -> Step:
  """A step that appends ids, such as an end token, to items of each example.

  Args:
    val: {index of an item: the ids to append}, such as `{1: [1]}`.
  """

  def append(i: int, x: np.ndarray) -> np.ndarray:
    return np.append(x, val[i]).astype(x.dtype) if val and i in val else x

  def convert(example: Any) -> Any:
    if isinstance(example, np.ndarray):
      return append(0, example)
    return tuple(append(i, x) for i, x in enumerate(example))

  return as_step(lambda examples: examples.map(convert))


@configurable
def AddLossWeights(id_to_mask: int | None = None) -> Step:
  """A step from (inputs, targets) to (inputs, targets, loss weights).

  The weights are float32, in the shape of the targets: 0 where a target is
  `id_to_mask`, and 1 elsewhere. Weights that an example has already are
  multiplied by these.
  """

  def add(example: Any) -> Any:
    if len(example) not in (2, 3):
      if id_to_mask is not None:
        raise ValueError(f'Cannot mask an example of {len(example)} items.')
      return example
    inputs, targets, *given = example
    weights = (np.asarray(targets) != id_to_mask) * (given[0] if given else 1)
    return inputs, targets, weights.astype(np.float32)

  return as_step(lambda examples: examples.map(add))


def add_loss_weights(
  generator: Iterable[Any], id_to_mask: int | None = None
) -> Iterator[Any]:
  """Applies `AddLossWeights(id_to_mask)` to an iterator of examples."""
  return AddLossWeights(id_to_mask)(generator)
