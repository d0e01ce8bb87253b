"""UTF-8 bytes as tokens."""

import json

import numpy as np

from jaxlm.tokenizers.base import Ids, Tokenizer


class ByteTokenizer(Tokenizer):
  vocab_size = 256

  def encode(self, text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)

  def decode(self, ids: Ids) -> str:
    return bytes(map(int, ids)).decode(errors='replace')

  def to_json(self) -> str:
    return json.dumps({'kind': 'byte'})
