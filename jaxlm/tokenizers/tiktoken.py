"""tiktoken's encodings."""

import base64
import importlib
import pathlib
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm import extras
from jaxlm.tokenizers.conventions import Conventions
from jaxlm.tokenizers.interface import Ids, Tokenizer, lines
from jaxlm.tokenizers.transformers_files import END_OF_TEXT


class TiktokenTokenizer(Tokenizer):
  """A tiktoken encoding, such as OpenAI's cl100k_base, as a tokenizer.

  Args:
    ranks: Each token, in base64 as in a .tiktoken file, and its id.
    pattern: The regular expression that cuts text into words.
    special_tokens: Their texts and ids.
  """

  kind = 'tiktoken'

  def __init__(
    self,
    ranks: Mapping[str, int],
    pattern: str,
    special_tokens: Mapping[str, int],
  ) -> None:
    tokens = {base64.b64decode(token): i for token, i in ranks.items()}
    if any(bytes([byte]) not in tokens for byte in range(256)):
      raise ValueError('a tiktoken vocabulary needs all 256 bytes.')
    self._encoding = extras.require('tiktoken').Encoding(
      'jaxlm',
      pat_str=pattern,
      mergeable_ranks=tokens,
      special_tokens=dict(special_tokens),
    )
    tokens |= {text.encode(): i for text, i in special_tokens.items()}
    self._bytes = {i: token for token, i in tokens.items()}
    self.vocab_size = self._encoding.n_vocab
    self.special_tokens = dict(special_tokens)
    self.conventions = Conventions(end_token=special_tokens.get(END_OF_TEXT))
    self.fields = {
      'ranks': dict(ranks),
      'pattern': pattern,
      'special_tokens': dict(special_tokens),
    }

  @classmethod
  def from_encoding(cls, encoding: Any) -> 'TiktokenTokenizer':
    """Wraps a `tiktoken.Encoding`."""
    tokens = encoding._mergeable_ranks.items()
    ranks = {base64.b64encode(token).decode(): i for token, i in tokens}
    return cls(ranks, encoding._pat_str, encoding._special_tokens)

  @classmethod
  def named(cls, name: str) -> 'TiktokenTokenizer':
    """Has tiktoken download an encoding, such as 'cl100k_base'."""
    return cls.from_encoding(extras.require('tiktoken').get_encoding(name))

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    """A file has only the ranks, so its name must say which encoding it is."""
    if path.suffix.lower() != '.tiktoken':
      return None
    extras.require('tiktoken')
    public = importlib.import_module('tiktoken_ext.openai_public')
    name = {'gpt2': 'r50k_base'}.get(path.stem.lower(), path.stem.lower())
    if (describe := public.ENCODING_CONSTRUCTORS.get(name)) is None:
      raise ValueError(
        'the file does not hold its pattern. Name it after its encoding, as in '
        'cl100k_base.tiktoken, or use TiktokenTokenizer.from_encoding.'
      )
    # tiktoken's own description of the encoding, less the download.
    offline: Any = vars(public) | {'load_tiktoken_bpe': lambda *_, **__: {}}
    for other, function in public.ENCODING_CONSTRUCTORS.items():
      offline[other] = types.FunctionType(function.__code__, offline)
    parts = offline[describe.__name__]()
    ranks = {t: int(i) for t, i in map(str.split, filter(None, lines(path)))}
    return cls(ranks, parts['pat_str'], parts['special_tokens'])

  def encode(self, text: str) -> np.ndarray:
    return self._encoding.encode_to_numpy(text, allowed_special='all')

  def decode(self, ids: Ids) -> str:
    # Some encodings leave ids unused, and 0xFF is in no character.
    data = b''.join(self._bytes.get(int(i), b'\xff') for i in ids)
    return data.decode(errors='replace')
