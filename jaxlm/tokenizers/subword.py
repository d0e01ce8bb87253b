"""Trax's .subword vocabularies.

Text is cut into runs of letters and digits, and runs of anything else. A space
alone between two of the first sort is left out. Each run is escaped, closed by
an underscore, and covered from the left with the longest subwords.
"""

import functools
import pathlib
import re
import sys
from collections.abc import Sequence

import numpy as np

from jaxlm.tokenizers.conventions import Conventions
from jaxlm.tokenizers.interface import Ids, Tokenizer, lines

_RUN = re.compile(r'(?:(?<=[^\W_]) )?([^\W_]+)|([\W_]+)')
_ESCAPE = re.compile(r'\\(u|\\|[0-9]{1,9};|[0-9]*\Z)')


class SubwordTokenizer(Tokenizer):
  """Trax's subword tokenizer. `subwords` are in the order of their ids."""

  kind, conventions = 'subword', Conventions(end_token=1)

  def __init__(self, subwords: Sequence[str]) -> None:
    self._subwords = subwords
    self._ids = {subword: i for i, subword in enumerate(subwords) if subword}
    if missing := set('\\_u;0123456789') - set(self._ids):
      raise ValueError(f'it lacks {min(missing)!r}, which escapes need.')
    self._longest = max(map(len, subwords))
    self._alphabet = {s for s in subwords if len(s) == 1} - {'\n'}
    self._run = functools.lru_cache(2**16)(self._encode_run)
    self.vocab_size, self.fields = len(subwords), {'subwords': subwords}

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    return cls.from_file(path) if path.suffix.lower() == '.subword' else None

  @classmethod
  def from_file(cls, path: pathlib.Path) -> Tokenizer:
    quoted = re.compile(r'\A([\'"])(.*)\1\Z', re.DOTALL)
    return cls([quoted.sub(r'\2', line.rstrip()) for line in lines(path)])

  def _encode_run(self, run: str) -> list[int]:
    run = run.replace('\\', '\\\\').replace('_', '\\u')
    text = ''.join(c if c in self._alphabet else f'\\{ord(c)};' for c in run)
    text, start, ids = f'{text}_', 0, []
    while start < len(text):
      ends = range(min(start + self._longest, len(text)), start, -1)
      end = next(end for end in ends if text[start:end] in self._ids)
      ids.append(self._ids[text[start:end]])
      start = end
    return ids

  def encode(self, text: str) -> np.ndarray:
    runs = (match[1] or match[2] for match in _RUN.finditer(text))
    return np.fromiter((i for r in runs for i in self._run(r)), np.int32)

  def decode(self, ids: Ids) -> str:
    escaped = ''.join(self._subwords[i] for i in ids).split('_')
    text, after_word = [], False
    for run in (_ESCAPE.sub(_unescape, each) for each in escaped if each):
      is_word = run[0].isalnum()
      text += [' ' * (after_word and is_word), run]
      after_word = is_word
    return ''.join(text)


def _unescape(match: re.Match[str]) -> str:
  if not match[1].endswith(';'):
    return {'u': '_', '\\': '\\'}.get(match[1], '\ufffd')  # Or unfinished.
  code = int(match[1][:-1])
  is_character = code <= sys.maxunicode and not 0xD800 <= code < 0xE000
  return chr(code) if is_character else '\ufffd'
