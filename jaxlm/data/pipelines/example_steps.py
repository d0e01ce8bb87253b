"""Trax's data steps: each maps an iterator of examples to another."""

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


def as_step(change: Callable[[Any], Any]) -> Step:
  """A step from a function of a Grain data set."""

  def step(examples: Iterable[Any]) -> Iterator[Any]:
    from jaxlm.data.pipelines import iterators

    return iterators.through(examples, change)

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
  """Gives a tuple of the fields `keys` of each record; by default, its text.

  With a `seed`, each epoch takes the files in another order. `host_id` and
  `n_hosts` take every nth record, for a loop of your own; Loop wants them all.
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
  """Endless tuples of the fields `keys`, with text as bytes."""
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
  """Shuffles each run of `queue_size` examples."""
  limits.require_count('queue_size', queue_size, limits.MAX_QUEUE)

  def shuffle(examples: Any) -> Any:
    import grain

    return grain.experimental.WindowShuffleIterDataset(
      examples, window_size=queue_size, seed=seed
    )

  return as_step(shuffle)


def length_of(example: Any, keys: Sequence[int] | None, axis: int) -> int:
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
  """Goes by the longest of the items at `length_keys`; by default, 0 and 1."""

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
  """Adds ids, such as an end token, to the items that `val` has keys for."""

  def append(i: int, x: np.ndarray) -> np.ndarray:
    return np.append(x, val[i]).astype(x.dtype) if val and i in val else x

  def convert(example: Any) -> Any:
    if isinstance(example, np.ndarray):
      return append(0, example)
    return tuple(append(i, x) for i, x in enumerate(example))

  return as_step(lambda examples: examples.map(convert))


@configurable
def AddLossWeights(id_to_mask: int | None = None) -> Step:
  """Gives (inputs, targets) a weight for each target: 0 at `id_to_mask`."""

  def add(example: Any) -> Any:
    if len(example) not in (2, 3):
      if id_to_mask is not None:
        raise ValueError(f'Cannot mask an example of {len(example)} items.')
      return example
    inputs, targets, *given = example
    weights = (np.asarray(targets) != id_to_mask) * (given[0] if given else 1)
    return inputs, targets, weights.astype(np.float32)

  return as_step(lambda examples: examples.map(add))


def add_loss_weights(generator: Any, id_to_mask: int | None = None) -> Any:
  """`AddLossWeights(id_to_mask)(generator)`."""
  return AddLossWeights(id_to_mask)(generator)
