"""Unicode characters as tokens."""

import numpy as np

from jaxlm.tokenizers.interface import Ids, Tokenizer


class CharTokenizer(Tokenizer):
  """Numbers the distinct characters of a text in Unicode order."""

  kind = 'char'

  def __init__(self, characters: str) -> None:
    self._characters = ''.join(sorted(set(characters)))
    self.fields = {'characters': self._characters}
    self._ids = {c: i for i, c in enumerate(self._characters)}
    self.vocab_size = len(self._characters)

  def encode(self, text: str) -> np.ndarray:
    dtype = np.min_scalar_type(self.vocab_size)
    try:
      return np.fromiter(map(self._ids.__getitem__, text), dtype, len(text))
    except KeyError as error:
      raise ValueError(
        f'The character {error} is not among the {self.vocab_size} that this '
        'tokenizer was made from. Remove it, or train a new model with the '
        "'byte' tokenizer, which takes any text."
      ) from None

  def decode(self, ids: Ids) -> str:
    return ''.join(self._characters[i] for i in ids)
