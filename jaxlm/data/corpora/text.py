"""A text that fits in memory, as batches for a language model."""

import functools
import hashlib
import os
import pathlib
import sysconfig
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.inputs import TokenInputs
from jaxlm.data.sources import records, shards
from jaxlm.data.sources.data_source import Source
from jaxlm.data.sources.formats import plain

if TYPE_CHECKING:
  import grain

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


def read_documents(
  path: str | os.PathLike[str], fields: str | Sequence[str] = 'text'
) -> list[str]:
  """The text of each record that has any. A plain text is one document.

  Args:
    path: A file, a glob or a data set's folder, as `Source` takes them.
    fields: Those that make the text of a record.
  """
  # A Source takes no pipe, since it may read its files more than once.
  if _is_plain_text(path):
    found = plain.passages(saved.local(path))
  else:
    found = Source(path).records()
  names = [fields] if isinstance(fields, str) else fields
  documents, passages = [], []
  for record in found:
    passages.append(records.text(record, names))
    if not record.goes_on:
      documents.append(''.join(passages))
      passages.clear()
  if not any(text and not text.isspace() for text in documents):
    raise ValueError(f'The text of {path} is empty.')
  return [text for text in documents if text]


def read_text(
  path: str | os.PathLike[str], fields: str | Sequence[str] = 'text'
) -> str:
  """A plain text as it is, or the text of records with a line end after each.

  The arguments are those of `read_documents`.
  """
  documents = read_documents(path, fields)
  return documents[0] if _is_plain_text(path) else _joined(documents)


def _is_plain_text(name: str | os.PathLike[str]) -> bool:
  """Whether it names one file, or a pipe, that does not hold records."""
  path = saved.local(name)
  return path.exists() and not path.is_dir() and shards.is_plain_text(path)


def _joined(text: str | Sequence[str]) -> str:
  if isinstance(text, str):
    return text
  return ''.join(each.removesuffix('\n') + '\n' for each in text)


def _standard_library() -> str:
  """The source of Python's top-level modules: about 4 MB on any machine."""
  paths = sorted(pathlib.Path(sysconfig.get_path('stdlib')).glob('[a-z]*.py'))
  return '\n'.join(path.read_text('utf-8', 'replace') for path in paths)


def require_sizes(held_out: float, batch_size: int, length: int) -> None:
  if not 0 < held_out < 1:
    raise ValueError(f'held_out is a share between 0 and 1, not {held_out}.')
  limits.require_batch(batch_size, length, min_length=2)


def shuffled_starts(
  n_tokens: int, length: int, seed: int
) -> 'grain.MapDataset':
  """Rows in endless epochs, each cut at another offset and in another order."""
  import grain

  n_windows = max(n_tokens // length - 1, 1)

  @functools.lru_cache(1)
  def offset(epoch: int) -> int:
    rng = np.random.default_rng([seed, epoch])
    return int(rng.integers(n_tokens - n_windows * length + 1))

  return (
    grain.MapDataset.range(n_windows)
    .shuffle(seed)
    .repeat(2**52 // n_windows)  # Grain's own infinity overflows at batch 1.
    .map_with_index(lambda i, n: n * length + offset(i // n_windows))
  )


def _encode_documents(
  documents: Sequence[str], tokenizer: tokenizers.Tokenizer, held_out: float
) -> tuple[np.ndarray, np.ndarray, float]:
  """The ids to train on, those held out, and the tokens in a byte of these."""
  end = np.array([tokenizer.end_token], np.int32)
  rows = [np.concatenate([tokenizer.encode(each), end]) for each in documents]
  ids, ends = np.concatenate(rows), np.cumsum([*map(len, rows)])
  cut = int(len(ids) * (1 - held_out))
  first = int(ends.searchsorted(cut, 'right'))  # The document that is cut.
  n_tokens = sum(map(len, rows[first:]))
  n_bytes = sum(len(each.encode()) for each in documents[first:])
  return ids[:cut], ids[cut:], n_tokens / max(n_bytes, 1)


class TextInputs(TokenInputs):
  """Batches of (ids, the same ids, loss weights) from windows of one text.

  The text may be a list of documents. The tokenizer's end token then follows
  each, or a line end if it has none.
  """

  def __init__(
    self,
    text: str | Sequence[str],
    tokenizer: tokenizers.Tokenizer,
    batch_size: int,
    length: int,
    held_out: float,
    seed: int,
  ) -> None:
    require_sizes(held_out, batch_size, length)
    documents, text = text, _joined(text)
    if isinstance(documents, str) or tokenizer.end_token is None:
      cut = int(len(text) * (1 - held_out))
      self._training = tokenizer.encode(text[:cut])
      self._held_out = tokenizer.encode(text[cut:])
      n_bytes = max(len(text[cut:].encode()), 1)
      self.tokens_per_byte = len(self._held_out) / n_bytes
    else:
      self.end_token = tokenizer.end_token
      self._training, self._held_out, self.tokens_per_byte = _encode_documents(
        documents, tokenizer, held_out
      )
    if len(self._training) < length or len(self._held_out) < 2:
      raise ValueError(
        f'The text is too short: it gives {len(self._training)} tokens to '
        f'train on and {len(self._held_out)} to hold out, and needs {length} '
        'and 2. Use more text, or lower text_inputs.length.'
      )
    self._batch_size, self._length, self._seed = batch_size, length, seed
    self.tokenizer = tokenizer
    self.identity = {
      'text': hashlib.sha256(text.encode()).hexdigest()[:16],
      'batch_size': batch_size,
      'length': length,
      'held_out': held_out,
      'seed': seed,
    }
    super().__init__(lambda _: self._shuffled(), lambda _: self._in_order())

  def _batch(self, tokens: np.ndarray, starts: np.ndarray) -> Batch:
    index = starts[:, None] + np.arange(self._length)
    ids = tokens.take(index, mode='clip').astype(np.int32)
    return ids, ids, (index < len(tokens)).astype(np.float32)

  def _shuffled(self) -> 'grain.DatasetIterator':
    import grain

    batches = (
      shuffled_starts(len(self._training), self._length, self._seed)
      .batch(self._batch_size, batch_fn=np.array)
      .map(functools.partial(self._batch, self._training))
    )
    # Slicing an array is quicker than handing the work to a thread.
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(batches.to_iter_dataset(inline))

  def _in_order(self) -> 'grain.MapDataset':
    """Each held-out token once. What pads the last batch has no weight."""
    import grain

    starts = np.arange(self._batch_size) * self._length
    stride = self._batch_size * self._length
    return grain.MapDataset.range(0, len(self._held_out), stride).map(
      lambda first: self._batch(self._held_out, first + starts)
    )


@configurable
def text_inputs(
  path: str | os.PathLike[str] | None = None,
  tokenizer: tokenizers.Source = 'byte',
  batch_size: int = 32,
  length: int = 128,
  held_out: float = 0.1,
  seed: int = 0,
  bpe_size: int = 1024,
  fields: str | Sequence[str] = 'text',
) -> TextInputs:
  """Reads a text into memory, to train on.

  Args:
    path: A plain text, or records such as JSON Lines, which may be compressed.
      By default it is the Python standard library's source.
    tokenizer: 'char', 'bpe', or anything that `tokenizers.load` takes.
    batch_size: The rows in a batch, over all devices.
    length: The tokens in a row.
    held_out: The share of characters, at the end, that is kept for evaluation.
    seed: Sets the order of training.
    bpe_size: The size of 'bpe', which is learned from the training part.
    fields: Those that make the text of a record.
  """
  require_sizes(held_out, batch_size, length)
  text: str | list[str]
  if path is None:
    text = _standard_library()
  else:
    text = (read_text if _is_plain_text(path) else read_documents)(path, fields)
  if tokenizer == 'char':
    tokenizer = tokenizers.CharTokenizer(_joined(text))
  if tokenizer == 'bpe':
    whole = _joined(text)
    cut = int(len(whole) * (1 - held_out))
    tokenizer = tokenizers.train_bpe([whole[:cut]], bpe_size)
  tokenizer = tokenizers.load(tokenizer)
  try:
    return TextInputs(text, tokenizer, batch_size, length, held_out, seed)
  except ValueError as error:
    raise ValueError(f'{path or "The default text"}: {error}') from None
