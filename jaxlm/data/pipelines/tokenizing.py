"""Trax's steps and functions from text to ids."""

import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data.pipelines.example_steps import Folder, Step, as_step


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
  """A step that turns the texts in each example to int32 vectors of ids.

  Args:
    keys: The indices or keys of the items to tokenize; by default, all.
    vocab_type: 'subword', 'sentencepiece', 'char' for UTF-8 bytes, or
      'tokenizer' for anything that `tokenizers.load` takes.
    vocab_file: The vocabulary's file. 'char' needs none.
    vocab_dir: The folder of that file.
    n_reserved_ids: Is added to every id, to keep the first ids for other uses.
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

  return as_step(lambda examples: examples.map(convert))


@configurable
def tokenize(stream: Iterable[Any], *arguments: Any, **options: Any) -> Any:
  """Tokenizes an iterator of examples. The other arguments are `Tokenize`'s."""
  return Tokenize(*arguments, **options)(stream)


@configurable
def detokenize(
  x: ArrayLike,
  vocab_type: str = 'subword',
  vocab_file: str | None = None,
  vocab_dir: Folder = None,
  n_reserved_ids: int = 0,
) -> str:
  """Returns the text of a vector of ids `x`, leaving out the reserved ids.

  The other arguments are those that `Tokenize` was given.
  """
  ids = np.asarray(x) - n_reserved_ids
  return _tokenizer(vocab_type, vocab_file, vocab_dir).decode(ids[ids >= 0])


def vocab_size(
  vocab_type: str = 'subword',
  vocab_file: str | None = None,
  vocab_dir: Folder = None,
  n_reserved_ids: int = 0,
) -> int:
  """Returns the number of ids of a `Tokenize` step, reserved ones included."""
  tokenizer = _tokenizer(vocab_type, vocab_file, vocab_dir)
  return tokenizer.vocab_size + n_reserved_ids
