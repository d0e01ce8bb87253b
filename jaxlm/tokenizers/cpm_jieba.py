"""CPM's tokenizer: jieba's words, and then SentencePiece."""

import functools
import json
import logging
import pathlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm import extras
from jaxlm.tokenizers import sentencepiece
from jaxlm.tokenizers.conventions import Conventions
from jaxlm.tokenizers.interface import Ids, Tokenizer, first_file, read_model

# A space stands between words, so the text's own whitespace has these marks.
_MARKED = str.maketrans({' ': '\u2582', '\n': '\u2583'})
_UNMARKED = str.maketrans({'\u2582': ' ', '\u2583': '\n', ' ': None})


@functools.cache
def _segmenter() -> Any:
  with warnings.catch_warnings(action='ignore'):  # Its source is old.
    jieba = extras.require('jieba', 'cpm')
  jieba.setLogLevel(logging.WARNING)
  # Not the global one, to which a program may have added words. Building the
  # dictionary here keeps jieba from trusting a cache in the shared /tmp.
  segmenter = jieba.Tokenizer()
  dictionary = segmenter.gen_pfdict(segmenter.get_dict_file())
  (segmenter.FREQ, segmenter.total), segmenter.initialized = dictionary, True
  return segmenter


class CpmTokenizer(Tokenizer):
  """CPM's tokenizer, which segments Chinese into words and then into pieces.

  Args:
    model: A SentencePiece model, in base64.
    pieces: Those of vocab.json, in the order of their ids. The ids are not the
      model's own, since only vocab.json has the mark for a newline.
  """

  kind = 'cpm'

  def __init__(self, model: str, pieces: Sequence[str]) -> None:
    self._processor = sentencepiece.processor(model, 'cpm')
    self._pieces, self._ids = pieces, {p: i for i, p in enumerate(pieces)}
    self.fields = {'model': model, 'pieces': pieces}
    self.vocab_size = len(pieces)
    self.conventions = Conventions(end_token=self._ids.get('<eod>'))

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    name = 'chinese_vocab.model'
    path = path.parent if path.name in (name, 'vocab.json') else path
    if (model := first_file(path, name, f'bpe_3w_new/{name}')) is None:
      return None
    ids = json.loads(model.with_name('vocab.json').read_bytes())
    if sorted(ids.values()) != list(range(len(ids))):
      raise ValueError('the ids of vocab.json do not count up from 0.')
    return cls(read_model(model), sorted(ids, key=ids.get))

  def encode(self, text: str) -> np.ndarray:
    words = ' '.join(w.translate(_MARKED) for w in _segmenter().cut(text))
    pieces = self._processor.encode(words, out_type=str)
    return np.array([self._ids.get(piece, 0) for piece in pieces], np.int32)

  def decode(self, ids: Ids) -> str:
    pieces = [self._pieces[i] for i in ids]
    return self._processor.decode_pieces(pieces).translate(_UNMARKED)
