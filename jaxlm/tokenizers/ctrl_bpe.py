"""CTRL's vocabulary and BPE codes."""

import functools
import json
import pathlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import models

from jaxlm.tokenizers.interface import Ids, Tokenizer, first_file, lines

_END = '</w>'  # In the codes, after a word's last piece.
_CONTINUATION = '@@'  # In the vocabulary, after the others.
_CONTROL_CODES = """
  Alone Ask Ass Atheism Books Christianity Computing Confession Confessions
  Conspiracy Diet Event Explain Extract Feminism Finance Fitness Funny Gaming
  Horror Human India Joke Joker Learned Legal Links Movies Narcissus Netflix
  News Norman Notion Opinion Politics Pregnancy Questions Relationship
  Relationships Retail Reviews Running Saving Scary Science Support Technologies
  Teenage Thoughts Tip Translation Weight Wikipedia Writing multilingual
"""


class CtrlTokenizer(Tokenizer):
  """CTRL's word-level BPE. It drops whitespace, but a newline is a token.

  Args:
    tokens: In the order of their ids.
    merges: 'left right', from the first to merge to the last.
    control_codes: The tokens that a prompt should open with.
  """

  kind = 'ctrl'
  unknown: int

  def __init__(
    self,
    tokens: Sequence[str],
    merges: Sequence[str],
    control_codes: Sequence[str] = tuple(_CONTROL_CODES.split()),
  ) -> None:
    self._tokens, self._ids = tokens, {t: i for i, t in enumerate(tokens)}
    self.unknown, self._newline = self._ids['<unk>'], self._ids['\n']
    self._pairs: list[Any] = [tuple(merge.split(' ')) for merge in merges]
    self._parts = {a + b: (a, b) for a, b in reversed(self._pairs)}
    self._word = functools.lru_cache(2**16)(self._encode_word)
    self.control_codes = [c for c in control_codes if c in self._ids]
    self.vocab_size = len(tokens)
    self.fields = {
      'tokens': tokens,
      'merges': merges,
      'control_codes': self.control_codes,
    }

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    """Reads `vocab` and `codes`, or the forms that Hugging Face has of them."""
    path = (
      path.parent if path.name in ('vocab', 'codes', 'vocab.json') else path
    )
    vocab = first_file(path, 'vocab', 'vocab.json', 'ctrl-vocab.json')
    codes = first_file(path, 'codes', 'merges.txt', 'ctrl-merges.txt')
    if not vocab or not codes:
      return None
    merges = [
      ' '.join(line.split(' ')[:2])
      for line in lines(codes)
      if line and not line.startswith('#version')
    ]
    if vocab.suffix:
      if not any(merge.endswith(_END) for merge in merges):
        return None  # GPT-2's files have the same names.
      ids = json.loads(vocab.read_bytes())
      by_id = {i: token for token, i in ids.items()}
      tokens = [by_id.get(i, '') for i in range(len(ids))]
      tokens += [t for t in ('<unk>', '\n') if t not in ids]
    else:  # The released models count the empty line at the file's end.
      tokens = [line.partition(' ')[0] for line in lines(vocab)]
      tokens += ['', '<unk>', '\n']
    if listed := first_file(path, 'control_codes.txt'):
      names = [line.split()[-1] for line in lines(listed) if line.strip()]
      return cls(tokens, merges, names)
    return cls(tokens, merges)

  @functools.cached_property
  def _bpe(self) -> models.BPE:
    symbols = {'<unk>', *self._parts, *(s for p in self._pairs for s in p)}
    ids = {symbol: i for i, symbol in enumerate(symbols)}
    return models.BPE(
      ids, self._pairs, unk_token='<unk>', end_of_word_suffix=_END
    )

  def _encode_word(self, word: str) -> list[int]:
    if word == '\n':
      return [self._newline]
    # A character that no merge has may still be a token, so go by the offsets.
    data = word.encode()
    symbols = [
      data[slice(*t.offsets)].decode() for t in self._bpe.tokenize(word)
    ]
    symbols[-1] += _END
    return [i for symbol in symbols for i in self._look_up(symbol)]

  def _look_up(self, symbol: str) -> list[int]:
    """The ids of a symbol. One that the vocabulary lacks is unmerged first."""
    ends = symbol.endswith(_END)
    token = symbol.removesuffix(_END) if ends else symbol + _CONTINUATION
    if token in self._ids or symbol not in self._parts:
      return [self._ids.get(token, self.unknown)]
    return [i for part in self._parts[symbol] for i in self._look_up(part)]

  def encode(self, text: str) -> np.ndarray:
    words = (match[0] for match in re.finditer(r'\S+|\n', text))
    return np.fromiter((i for w in words for i in self._word(w)), np.int32)

  def decode(self, ids: Ids) -> str:
    text, gap = [], ''
    for token in (self._tokens[i] for i in ids):
      text += (
        [token] if token == '\n' else [gap, token.removesuffix(_CONTINUATION)]
      )
      gap = '' if token == '\n' or token.endswith(_CONTINUATION) else ' '
    return ''.join(text)

  def check_prompt(self, ids: Ids) -> None:
    codes = self.control_codes
    if codes and len(ids) and ids[0] not in map(self._ids.get, codes):
      warnings.warn(
        'CTRL expects a prompt to open with a control code, such as '
        f'{", ".join(codes[-3:])}; this one does not.',
        stacklevel=2,
      )
