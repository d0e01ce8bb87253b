"""UTF-8 bytes as tokens."""

import numpy as np

from jaxlm.tokenizers.interface import Ids, Tokenizer


class ByteTokenizer(Tokenizer):
  """Uses a text's UTF-8 bytes as its ids, so it takes any text."""

  kind, vocab_size = 'byte', 256

  def __init__(self) -> None:
    self.fields = {}

  def encode(self, text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)

  def decode(self, ids: Ids) -> str:
    return bytes(map(int, ids)).decode(errors='replace')
