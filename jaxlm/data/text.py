"""A plain text as batches for a language model."""

import functools
import hashlib
import os
import pathlib
import sysconfig
from typing import TYPE_CHECKING

import numpy as np

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data.inputs import TokenInputs

if TYPE_CHECKING:
  import grain

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


def read_text(path: str | os.PathLike[str]) -> str:
  """Reads UTF-8, dropping a byte-order mark and making every line end in LF."""
  try:
    text = pathlib.Path(path).expanduser().read_text('utf-8-sig')
  except FileNotFoundError:
    raise FileNotFoundError(f'There is no text file {path}.') from None
  except UnicodeError as error:
    raise ValueError(f'{path} is not UTF-8; save it as such. {error}') from None
  if not text.strip():
    raise ValueError(f'The text file {path} is empty.')
  if '\0' in text:
    raise ValueError(f'{path} has NUL bytes, as UTF-16 does; save it as UTF-8.')
  return text


def _standard_library() -> str:
  """The source of Python's top-level modules: about 4 MB on any machine."""
  files = sorted(pathlib.Path(sysconfig.get_path('stdlib')).glob('[a-z]*.py'))
  return '\n'.join(file.read_text('utf-8', 'replace') for file in files)


def require_sizes(held_out: float, batch_size: int, length: int) -> None:
  if not 0 < held_out < 1 or batch_size < 1 or length < 2:
    raise ValueError(
      'Expected 0 < held_out < 1, batch_size >= 1 and length >= 2; got '
      f'{held_out}, {batch_size} and {length}.'
    )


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


class TextInputs(TokenInputs):
  """Batches of (ids, the same ids, loss weights) from windows of one text."""

  def __init__(
    self,
    text: str,
    tokenizer: tokenizers.Tokenizer,
    batch_size: int,
    length: int,
    held_out: float,
    seed: int,
  ) -> None:
    require_sizes(held_out, batch_size, length)
    cut = int(len(text) * (1 - held_out))
    self._training = tokenizer.encode(text[:cut])
    self._held_out = tokenizer.encode(text[cut:])
    if len(self._training) < length or len(self._held_out) < 2:
      raise ValueError(
        f'The text is too short: it gives {len(self._training)} tokens to '
        f'train on and {len(self._held_out)} to hold out, and needs {length} '
        'and 2. Use more text, or lower text_inputs.length.'
      )
    self._batch_size, self._length, self._seed = batch_size, length, seed
    self.tokenizer = tokenizer
    self.tokens_per_byte = len(self._held_out) / len(text[cut:].encode())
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
) -> TextInputs:
  """Reads a text file into memory, to train on.

  Args:
    path: A UTF-8 file; by default, the Python standard library's source.
    tokenizer: 'char', 'bpe', or anything that `tokenizers.load` takes.
    batch_size: The rows in a batch, over all devices.
    length: The tokens in a row.
    held_out: The share of characters, at the end, that is kept for evaluation.
    seed: Sets the order of training.
    bpe_size: The size of 'bpe', which is learned from the training part.
  """
  text = _standard_library() if path is None else read_text(path)
  if tokenizer == 'char':
    tokenizer = tokenizers.CharTokenizer(text)
  if tokenizer == 'bpe':
    cut = int(len(text) * (1 - held_out))
    tokenizer = tokenizers.train_bpe([text[:cut]], bpe_size)
  tokenizer = tokenizers.load(tokenizer)
  return TextInputs(text, tokenizer, batch_size, length, held_out, seed)
