"""SentencePiece models."""

import base64
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm import extras
from jaxlm.tokenizers.base import Ids, Tokenizer, added_tokens
from jaxlm.tokenizers.conventions import Conventions


def read_model(path: pathlib.Path) -> str:
  return base64.b64encode(path.read_bytes()).decode()


def processor(model: str, extra: str) -> Any:
  library = extras.require('sentencepiece', extra)
  return library.SentencePieceProcessor(model_proto=base64.b64decode(model))


class SentencePieceTokenizer(Tokenizer):
  """Takes a .model file in base64, and ids to put before every text."""

  kind = 'sentencepiece'

  def __init__(self, model: str, prefix: Sequence[int] = ()) -> None:
    self._processor = processor(model, 'sentencepiece')
    self.fields = {'model': model}
    self.vocab_size = self._processor.vocab_size()
    end = self._processor.eos_id()
    self.conventions = Conventions(prefix, end_token=end if end >= 0 else None)

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    file = path / 'tokenizer.model' if path.is_dir() else path
    if file.suffix.lower() != '.model' or not file.exists():
      return None
    tokenizer = cls.from_file(file)
    added = added_tokens(path) if path.is_dir() else {}
    if added and max(added) >= tokenizer.vocab_size:
      raise ValueError(
        f'it adds {added[max(added)]["content"]!r} to tokenizer.model, which '
        'takes a tokenizer.json. Save the tokenizer again with transformers.'
      )
    return tokenizer

  @classmethod
  def from_file(cls, path: pathlib.Path) -> Tokenizer:
    return cls(read_model(path))

  def with_start(self) -> 'SentencePieceTokenizer':
    """One that puts <s> before each text, as Llama's models expect."""
    start = self._processor.bos_id()
    return self.with_conventions(prefix=[start] if start >= 0 else [])

  def encode(self, text: str) -> np.ndarray:
    ids = [*self.conventions.prefix, *self._processor.encode(text)]
    return np.array(ids, np.int32)

  def decode(self, ids: Ids) -> str:
    return self._processor.decode([int(i) for i in ids])
