"""Hugging Face's tokenizer.json, and training byte-level BPE."""

import itertools
import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from jaxlm.checkpoints.saved import read_json
from jaxlm.tokenizers import long_texts
from jaxlm.tokenizers.base import Ids, Tokenizer, added_tokens, lines
from jaxlm.tokenizers.conventions import Conventions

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
    self.fields = {'definition': self._tokenizer.to_str()}
    self.conventions = Conventions(prefix)
    self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    """Reads GPT-2's vocab.json and merges.txt."""
    path = path.parent if path.name == 'vocab.json' else path
    if not (path / 'vocab.json').exists() or not (path / 'merges.txt').exists():
      return None
    vocab = read_json(path / 'vocab.json')
    merges: list[Any] = [
      tuple(line.split(' '))
      for line in lines(path / 'merges.txt')
      if line and not line.startswith('#version')
    ]
    config = read_json(path / 'tokenizer_config.json')
    tokenizer = _byte_level(
      models.BPE(vocab, merges), bool(config.get('add_prefix_space'))
    )
    if END_OF_TEXT in vocab:
      tokenizer.add_special_tokens([END_OF_TEXT])
    for i, token in added_tokens(path).items():
      tokenizer.add_tokens([tokenizers.AddedToken(**token)])
      if tokenizer.token_to_id(token['content']) != i:
        raise ValueError(f'the added token {i} does not follow the others.')
    if config.get('add_bos_token'):
      start = config.get('bos_token') or END_OF_TEXT
      start = start['content'] if isinstance(start, dict) else start
      set_template(tokenizer, [tokenizer.get_vocab()[start]])
    return cls(tokenizer.to_str())

  def with_start(self) -> 'HuggingFaceTokenizer':
    """One that puts before each text what its file asks for, such as <s>."""
    encoding = self._tokenizer.encode('a')
    marked = zip(encoding.ids, encoding.sequence_ids, strict=True)
    added = itertools.takewhile(lambda pair: pair[1] is None, marked)
    prefix = [i for i, _ in added] or self.conventions.prefix
    return self.with_conventions(prefix=prefix)

  @property
  def definition(self) -> str:
    return self.fields['definition']

  def encode(self, text: str) -> np.ndarray:
    if len(text) > long_texts.WINDOW:  # It takes 200 bytes a character.
      return np.concatenate(list(self.encode_pieces([text])))
    return self._encode_at_once(text)

  def encode_pieces(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    return long_texts.encode(self._encode_at_once, pieces)

  def _encode_at_once(self, text: str) -> np.ndarray:
    # Only the calls for batches release the interpreter's lock.
    [encoding] = self._tokenizer.encode_batch_fast(
      [text], add_special_tokens=False
    )
    ids, prefix = encoding.ids, list(self.conventions.prefix)
    # A text may spell out its own <s>, as a rendered chat does.
    is_open = ids[: len(prefix)] == prefix
    return np.array(ids if is_open else prefix + ids, np.int32)

  def decode(self, ids: Ids) -> str:
    ids, prefix = list(ids), list(self.conventions.prefix)
    if ids[: len(prefix)] == prefix:
      ids = ids[len(prefix) :]
    return self._tokenizer.decode(ids, skip_special_tokens=False)

  def to_json(self) -> str:
    return super().to_json() if self.conventions.given() else self.definition


def set_template(tokenizer: tokenizers.Tokenizer, prefix: list[int]) -> None:
  """Has the library put some ids before each text, and none after it."""
  tokenizer.post_processor = processors.TemplateProcessing(
    single=[*(f'start_{i}' for i in prefix), '$A'],
    special_tokens=[
      {'id': f'start_{i}', 'ids': [i], 'tokens': [tokenizer.id_to_token(i)]}
      for i in set(prefix)
    ],
  )


def _byte_level(model: Any, prefix_space: bool = False) -> tokenizers.Tokenizer:
  """GPT-2's pipeline, around a model of tokens."""
  tokenizer = tokenizers.Tokenizer(model)
  tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(prefix_space)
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
  tokenizer = _byte_level(models.BPE())
  texts = [texts] if isinstance(texts, str) else texts
  tokenizer.train_from_iterator((p for t in texts for p in _pieces(t)), trainer)
  return HuggingFaceTokenizer(tokenizer.to_str())
