"""Hugging Face's tokenizer.json."""

import re

import numpy as np
import tokenizers

from jaxlm.tokenizers.base import Ids, Tokenizer

# 100,000 characters and on to a line that ends in a word, where tokens end too.
_PIECE = re.compile(r'.{100000,}?(?<=\w)(?=\n)|.+', re.DOTALL)


class HuggingFaceTokenizer(Tokenizer):
  def __init__(self, definition: str) -> None:
    self._tokenizer = tokenizers.Tokenizer.from_str(definition)
    # A file made for a classifier would otherwise cut a corpus to one input.
    self._tokenizer.no_truncation()
    self._tokenizer.no_padding()
    self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1

  @classmethod
  def from_hub(cls, name: str) -> 'HuggingFaceTokenizer':
    try:
      return cls(tokenizers.Tokenizer.from_pretrained(name).to_str())
    except Exception as error:
      raise ValueError(
        f"The tokenizer {name!r} is not 'byte', 'char', a file or a folder, "
        f'and Hugging Face did not give it: {str(error).splitlines()[0]}'
      ) from None

  def encode(self, text: str) -> np.ndarray:
    # The library takes 200 bytes a character, so a corpus goes in pieces.
    pieces = [match[0] for match in _PIECE.finditer(text)]
    ids = [
      np.array(encoding.ids, np.int32)
      for i in range(0, len(pieces), 8)
      for encoding in self._tokenizer.encode_batch_fast(
        pieces[i : i + 8], add_special_tokens=False
      )
    ]
    return np.concatenate([np.zeros(0, np.int32), *ids])

  def decode(self, ids: Ids) -> str:
    return self._tokenizer.decode(list(ids), skip_special_tokens=False)

  def to_json(self) -> str:
    return self._tokenizer.to_str()
