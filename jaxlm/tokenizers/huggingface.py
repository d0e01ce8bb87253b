"""Hugging Face's tokenizer.json, and training byte-level BPE."""

import json
import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from jaxlm.tokenizers.base import Ids, Tokenizer, lines

END_OF_TEXT = '<|endoftext|>'
# 100,000 characters and on to a line that ends in a word, where tokens end too.
_PIECE = re.compile(r'.{100000,}?(?<=\w)(?=\n)|.+', re.DOTALL)


def _pieces(text: str) -> Iterator[str]:
  """The library takes 200 bytes a character, so a corpus goes in pieces."""
  return (match[0] for match in _PIECE.finditer(text))


class HuggingFaceTokenizer(Tokenizer):
  """Takes the text of a tokenizer.json, and ids to put before every text."""

  kind = 'huggingface'

  def __init__(self, definition: str, prefix: Sequence[int] = ()) -> None:
    self._tokenizer = tokenizers.Tokenizer.from_str(definition)
    # A file made for a classifier would otherwise cut a corpus to one input.
    self._tokenizer.no_truncation()
    self._tokenizer.no_padding()
    self.prefix = list(prefix)
    self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    """Reads GPT-2's vocab.json and merges.txt."""
    path = path.parent if path.name == 'vocab.json' else path
    if not (path / 'vocab.json').exists() or not (path / 'merges.txt').exists():
      return None
    vocab = json.loads((path / 'vocab.json').read_bytes())
    merges: list[Any] = [
      tuple(line.split(' '))
      for line in lines(path / 'merges.txt')
      if line and not line.startswith('#version')
    ]
    tokenizer = byte_level(models.BPE(vocab, merges))
    tokenizer.add_special_tokens([END_OF_TEXT] * (END_OF_TEXT in vocab))
    return cls(tokenizer.to_str())

  def follow_template(self) -> None:
    """Puts before each text what the file asks for, such as Llama's <s>."""
    encoding = self._tokenizer.encode('a')
    self.prefix = encoding.ids[: [*encoding.sequence_ids, 0].index(0)]

  @property
  def definition(self) -> str:
    return self._tokenizer.to_str()

  def encode(self, text: str) -> np.ndarray:
    pieces = list(_pieces(text))
    ids = [
      np.array(encoding.ids, np.int32)
      for i in range(0, len(pieces), 8)
      for encoding in self._tokenizer.encode_batch_fast(
        pieces[i : i + 8], add_special_tokens=False
      )
    ]
    return np.concatenate([np.array(self.prefix, np.int32), *ids])

  def decode(self, ids: Ids) -> str:
    ids = list(ids)
    if ids[: len(self.prefix)] == self.prefix:
      ids = ids[len(self.prefix) :]
    return self._tokenizer.decode(ids, skip_special_tokens=False)

  def to_json(self) -> str:
    self.fields = {'definition': self.definition, 'prefix': self.prefix}
    return super().to_json() if self.prefix else self.definition


def byte_level(model: Any) -> tokenizers.Tokenizer:
  """GPT-2's pipeline, around a model of tokens."""
  tokenizer = tokenizers.Tokenizer(model)
  tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
  tokenizer.decoder = decoders.ByteLevel()
  return tokenizer


def train_bpe(
  texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = ()
) -> HuggingFaceTokenizer:
  """Learns byte-level BPE, until `vocab_size` or until no pair repeats."""
  if '' in special_tokens:
    raise ValueError('A special token cannot be empty.')
  if not 256 + len(special_tokens) <= vocab_size <= 2**22:
    raise ValueError(
      f'The vocabulary size is from {256 + len(special_tokens)}, for the bytes '
      f'and special tokens, to {2**22}; got {vocab_size}.'
    )
  trainer = trainers.BpeTrainer(
    vocab_size=vocab_size,
    min_frequency=2,
    special_tokens=list(special_tokens),
    initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
  )
  tokenizer = byte_level(models.BPE())
  texts = [texts] if isinstance(texts, str) else texts
  tokenizer.train_from_iterator((p for t in texts for p in _pieces(t)), trainer)
  return HuggingFaceTokenizer(tokenizer.to_str())
