"""Trax's data steps: each maps an iterator of examples to another."""

import bisect
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data import sources
from jaxlm.data.shards import Record

Step = Callable[..., Iterator[Any]]
_MAX_DROPPED = 10**6  # Or an endless stream could hang.
Folder = str | os.PathLike[str] | None


def _step(change: Callable[[Any], Any]) -> Step:
  """A step from a function of a Grain data set."""

  def step(examples: Iterable[Any]) -> Iterator[Any]:
    from jaxlm.data import streams  # Grain is slow to import.

    return streams.through(examples, change)

  return step


def repeats(step: Any) -> bool:
  """Whether a step is known to give examples without end."""
  return getattr(step, 'repeats', False)


def Serial(*fns: Any) -> Step:
  """Chains steps, which may be in nested lists. The first may be a source."""

  def chain(generator: Any = None) -> Iterator[Any]:
    for step in jax.tree.leaves(fns):
      generator = step(generator)
    return generator

  vars(chain)['repeats'] = any(map(repeats, jax.tree.leaves(fns)))
  return chain


@configurable
def Read(
  source: sources.Source,
  keys: Sequence[str] | None = None,
  repeat: bool = True,
  seed: int | None = None,
  host_id: int | None = None,
  n_hosts: int | None = None,
) -> Step:
  """Gives a tuple of the fields `keys` of each record; by default, its text.

  With a `seed`, each epoch takes the files in another order. Hosts take
  records in turn.
  """

  def convert(record: Record) -> Any:
    if keys is None:
      return (source.text(record),)
    return tuple(sources.field(record, key) for key in keys)

  return read(source, convert, repeat, seed, host_id, n_hosts)


def read(
  source: sources.Source,
  convert: Callable[[Record], Any],
  repeat: bool,
  seed: int | None = None,
  host_id: int | None = None,
  n_hosts: int | None = None,
) -> Step:
  def start(generator: None = None) -> Iterator[Any]:
    from jaxlm.data import streams

    own = jax.process_index() if host_id is None else host_id
    host = own, n_hosts or jax.process_count()
    return streams.Reader(source.parts, convert, repeat, seed, host)

  vars(start)['repeats'] = repeat
  return start


def tfds_source(
  name: str,
  data_dir: Folder,
  train: bool,
  eval_holdout_size: float = 0,
) -> sources.Source:
  """The split that Trax takes for training or for evaluation."""
  name, cut = f'tfds:{name}', f'{100 * (1 - eval_holdout_size):f}%'
  if not 0 <= eval_holdout_size < 1:
    raise ValueError(f'eval_holdout_size is a share, not {eval_holdout_size}.')
  if eval_holdout_size:
    split = f'train[:{cut}]' if train else f'train[{cut}:]'
  elif train:
    split = 'train'
  else:
    splits = sources.find_splits(name, data_dir=data_dir)
    split = (
      'test'
      if 'test' in splits and 'validation' not in splits
      else 'validation'
    )
  return sources.Source(name, split, data_dir=data_dir)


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
) -> Step:
  """Endless tuples of the fields `keys`, with text as bytes."""
  if tfds_preprocess_fn is not None or use_alt_eval:
    raise ValueError(
      'TFDS takes neither tfds_preprocess_fn, as there is no tf.data here, nor '
      'use_alt_eval. Put a step after it, or use Read with a split.'
    )
  source = tfds_source(dataset_name, data_dir, train, eval_holdout_size)
  seed = 0 if train and shuffle_train else None
  return Read(source, keys, True, seed, host_id, n_hosts)


def _tokenizer(
  vocab_type: str, vocab_file: str | None, vocab_dir: Folder
) -> tokenizers.Tokenizer:
  if vocab_type == 'char':
    return tokenizers.ByteTokenizer()
  readers: dict[str, Callable[[Any], tokenizers.Tokenizer]] = {
    'subword': tokenizers.SubwordTokenizer.from_file,
    'sentencepiece': tokenizers.SentencePieceTokenizer.from_file,
    'tokenizer': tokenizers.load,
  }
  if vocab_type not in readers or vocab_file is None:
    raise ValueError(
      f"Expected vocab_type 'char', or one of {[*readers]} with a vocab_file."
    )
  path = pathlib.Path(vocab_dir or '', vocab_file).expanduser()
  is_name = vocab_type == 'tokenizer' and not vocab_dir
  return readers[vocab_type](vocab_file if is_name else path)


@configurable
def Tokenize(
  keys: Sequence[Any] | None = None,
  vocab_type: str = 'subword',
  vocab_file: str | None = None,
  vocab_dir: Folder = None,
  n_reserved_ids: int = 0,
) -> Step:
  """Turns the texts at `keys`, by default all, to ids.

  `vocab_type` is 'subword', 'sentencepiece', 'char' for bytes, or 'tokenizer'
  for anything that `tokenizers.load` takes.
  """
  tokenizer = _tokenizer(vocab_type, vocab_file, vocab_dir)

  def encode(key: Any, text: Any) -> Any:
    if keys is not None and key not in keys:
      return text
    ids = tokenizer.encode(text.decode() if isinstance(text, bytes) else text)
    return ids.astype(np.int32) + n_reserved_ids

  def convert(example: Any) -> Any:
    if isinstance(example, dict):
      return {key: encode(key, text) for key, text in example.items()}
    if isinstance(example, tuple | list):
      return tuple(encode(i, text) for i, text in enumerate(example))
    return encode(keys and keys[0], example)

  return _step(lambda examples: examples.map(convert))


@configurable
def tokenize(stream: Iterable[Any], keys: Any = None, **vocabulary: Any) -> Any:
  """`Tokenize(keys, ...)(stream)`."""
  return Tokenize(keys, **vocabulary)(stream)


@configurable
def detokenize(
  x: Any,
  vocab_type: str = 'subword',
  vocab_file: str | None = None,
  vocab_dir: Folder = None,
  n_reserved_ids: int = 0,
) -> str:
  ids = np.asarray(x) - n_reserved_ids
  return _tokenizer(vocab_type, vocab_file, vocab_dir).decode(ids[ids >= 0])


def vocab_size(
  vocab_type: str = 'subword',
  vocab_file: str | None = None,
  vocab_dir: Folder = None,
  n_reserved_ids: int = 0,
) -> int:
  tokenizer = _tokenizer(vocab_type, vocab_file, vocab_dir)
  return tokenizer.vocab_size + n_reserved_ids


@configurable
def Shuffle(queue_size: int = 1024, seed: int = 0) -> Step:
  """Shuffles each run of `queue_size` examples."""
  if queue_size < 1:
    raise ValueError(f'queue_size must be positive, not {queue_size}.')

  def shuffle(examples: Any) -> Any:
    import grain

    return grain.experimental.WindowShuffleIterDataset(
      examples, window_size=queue_size, seed=seed
    )

  return _step(shuffle)


def _length(example: Any, keys: Sequence[int] | None, axis: int) -> int:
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
      n = _length(example, length_keys, length_axis)
      is_kept = (
        (min_length or 0) <= n <= (n if max_length is None else max_length)
      )
      if (n_dropped := 0 if is_kept else n_dropped + 1) == _MAX_DROPPED:
        raise ValueError(
          f'FilterByLength dropped {n_dropped:,} examples running.'
        )
      return is_kept

    return examples.filter(fits)

  return _step(keep)


@configurable
def AppendValue(val: Mapping[int, Any] | None = None) -> Step:
  """Adds ids, such as an end token, to the items that `val` has keys for."""

  def append(i: int, x: np.ndarray) -> np.ndarray:
    return np.append(x, val[i]).astype(x.dtype) if val and i in val else x

  def convert(example: Any) -> Any:
    if isinstance(example, np.ndarray):
      return append(0, example)
    return tuple(append(i, x) for i, x in enumerate(example))

  return _step(lambda examples: examples.map(convert))


def _stack(
  arrays: Sequence[np.ndarray], boundary: int | None, strict: bool
) -> Any:
  """Pads with zeros: to the longest, or so that few shapes occur."""
  shape = np.max([x.shape for x in arrays], axis=0).astype(int).tolist()
  if shape and boundary is not None:
    power = 1 << (shape[0] - 1).bit_length()
    if strict:
      shape[0] = max(-(-shape[0] // boundary), 1) * boundary
    else:
      shape[0] = power if 2 * shape[0] < boundary else max(shape[0], boundary)
  batch: Any = np.zeros(
    (len(arrays), *shape), np.result_type(*{x.dtype for x in arrays})
  )
  for i, x in enumerate(arrays):
    batch[(i, *(slice(n) for n in x.shape))] = x
  return batch


@configurable
def BucketByLength(
  boundaries: Sequence[int],
  batch_sizes: Sequence[int],
  length_keys: Sequence[int] | None = None,
  length_axis: int = 0,
  strict_pad_on_len: bool = False,
) -> Step:
  """Batches examples by the first boundary that holds them.

  One more batch size is for those that none holds. When the data end, the
  batches that are left are smaller.
  """
  limits, extra = [*boundaries, None], len(batch_sizes) - len(boundaries)
  if (
    list(boundaries) != sorted(boundaries) or extra < 0 or min(batch_sizes) < 1
  ):
    raise ValueError(
      'Expected rising boundaries, and a positive batch size for each; got '
      f'{boundaries} and {batch_sizes}.'
    )

  def choose(example: Any) -> int:
    if not isinstance(example, tuple | list):
      raise ValueError(f'Batches are made of tuples, not of {example!r:.60}')
    n = _length(example, length_keys, length_axis) if boundaries else 0
    if (i := bisect.bisect_left(boundaries, n)) == len(batch_sizes):
      raise ValueError(f'No bucket has a batch size for an example of {n}.')
    return i

  def join(bucket: tuple[int, list[Any]]) -> tuple[np.ndarray, ...]:
    items = zip(*bucket[1], strict=True)
    return tuple(_stack(x, limits[bucket[0]], strict_pad_on_len) for x in items)

  def batch(examples: Any) -> Any:
    from jaxlm.data import streams

    return streams.Buckets(examples, choose, batch_sizes).map(join)

  return _step(batch)


@configurable
def Batch(batch_size: int) -> Step:
  """Pads each batch to its longest example. The last one may be smaller."""
  return BucketByLength([], [batch_size], None, 0, False)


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

  return _step(lambda examples: examples.map(add))
