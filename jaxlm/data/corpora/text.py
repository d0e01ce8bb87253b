"""A text that fits in memory, as batches for a language model."""

import hashlib
import os
import pathlib
import sysconfig
from collections.abc import Sequence

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.config import configurable
from jaxlm.data.corpora.token_windows import (
  TokenSequence,
  WindowInputs,
  require_sizes,
)
from jaxlm.data.sources import records, shards
from jaxlm.data.sources.data_source import Source
from jaxlm.data.sources.formats import plain


def read_documents(
  path: str | os.PathLike[str], fields: str | Sequence[str] = 'text'
) -> list[str]:
  """Reads a file or a data set into memory, and returns each document's text.

  A plain text is one document. Empty documents are left out.

  Args:
    path: A file, a glob or a data set's folder, as `Source` takes them.
    fields: The fields that make the text of a record.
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
    if not record.continues:
      documents.append(''.join(passages))
      passages.clear()
  if not any(text and not text.isspace() for text in documents):
    raise ValueError(f'The text of {path} is empty.')
  return [text for text in documents if text]


def read_text(
  path: str | os.PathLike[str], fields: str | Sequence[str] = 'text'
) -> str:
  """Reads a file or a data set into one string.

  A plain text comes as it is, and records come with a newline after each. The
  arguments are those of `read_documents`.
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


class _InMemory(TokenSequence):
  """Token ids in an array: those for training, then those held out."""

  def __init__(self, training: np.ndarray, held_out: np.ndarray) -> None:
    self._ids = np.concatenate([training, held_out])
    self.size, self.n_training = len(self._ids), len(training)

  def tokens(self, start: int, length: int) -> np.ndarray:
    return self._ids[start : start + length]


def _encode_documents(
  documents: Sequence[str], tokenizer: tokenizers.Tokenizer, held_out: float
) -> tuple[np.ndarray, np.ndarray, float]:
  """Returns the training ids, the held-out ids, and the latter's ids a byte."""
  end = np.array([tokenizer.end_token], np.int32)
  rows = [np.concatenate([tokenizer.encode(each), end]) for each in documents]
  ids, ends = np.concatenate(rows), np.cumsum([*map(len, rows)])
  cut = int(len(ids) * (1 - held_out))
  first = int(ends.searchsorted(cut, 'right'))  # The document that is cut.
  n_tokens = sum(map(len, rows[first:]))
  n_bytes = sum(len(each.encode()) for each in documents[first:])
  return ids[:cut], ids[cut:], n_tokens / max(n_bytes, 1)


class TextInputs(WindowInputs):
  """The `Inputs` that `text_inputs` returns: windows of a text in memory.

  A batch is (ids, the same ids, loss weights), each [batch_size, length].

  Args:
    text: One text, or a list of documents. The tokenizer's end token follows
      each document, or a newline if it has none.
    tokenizer: What encodes it.
    batch_size: The rows in a batch, over all devices.
    length: The tokens in a row.
    held_out: The share of the text, at its end, that is kept for evaluation.
    seed: Sets the order of training.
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
      training = tokenizer.encode(text[:cut])
      evaluation = tokenizer.encode(text[cut:])
      n_bytes = max(len(text[cut:].encode()), 1)
      self.tokens_per_byte = len(evaluation) / n_bytes
    else:
      self.end_token = tokenizer.end_token
      training, evaluation, self.tokens_per_byte = _encode_documents(
        documents, tokenizer, held_out
      )
    if len(training) < length or len(evaluation) < 2:
      raise ValueError(
        f'The text is too short: it gives {len(training)} tokens to '
        f'train on and {len(evaluation)} to hold out, and needs {length} '
        'and 2. Use more text, or lower text_inputs.length.'
      )
    self.tokenizer = tokenizer
    self.identity = {
      'text': hashlib.sha256(text.encode()).hexdigest()[:16],
      'batch_size': batch_size,
      'length': length,
      'held_out': held_out,
      'seed': seed,
    }
    sequence, pad_id = _InMemory(training, evaluation), int(evaluation[-1])
    super().__init__([sequence], batch_size, length, seed, pad_id=pad_id)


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
  """Reads a text into memory, and returns `Inputs` for a language model.

  A batch is (ids, the same ids, loss weights), each [batch_size, length]. Each
  epoch cuts the text into rows at another offset, and shuffles them.

  Args:
    path: A plain text, or records such as JSON Lines, which may be compressed.
      By default it is the Python standard library's source.
    tokenizer: 'char', 'bpe', or anything that `tokenizers.load` takes.
    batch_size: The rows in a batch, over all devices.
    length: The tokens in a row.
    held_out: The share of characters, at the end, that is kept for evaluation.
    seed: Sets the order of training.
    bpe_size: The vocabulary size of 'bpe', learned from the training part.
    fields: The fields that make the text of a record.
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
