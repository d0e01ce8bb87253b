"""The tokenizer interface, and decoding a few ids at a time."""

import abc
from collections.abc import Sequence

import numpy as np

Ids = Sequence[int] | np.ndarray


class Tokenizer(abc.ABC):
  """Maps text to ids in [0, vocab_size), and adds no special ones."""

  vocab_size: int

  @abc.abstractmethod
  def encode(self, text: str) -> np.ndarray:
    """Gives a vector of integers, of any dtype that holds them."""

  @abc.abstractmethod
  def decode(self, ids: Ids) -> str:
    """Gives U+FFFD for bytes that are not a whole character."""

  @abc.abstractmethod
  def to_json(self) -> str:
    """The contents of a file that `tokenizers.load` reads back."""


class Detokenizer:
  """Turns the ids after `prompt` into text, never splitting a character."""

  def __init__(self, tokenizer: Tokenizer, prompt: Ids = ()) -> None:
    self._tokenizer = tokenizer
    # A token's text can depend on the one before it, so some are kept.
    self._context = [int(i) for i in prompt]
    self._pending: list[int] = []
    self._n_given = len(tokenizer.decode(self._context))

  def push(self, ids: Ids, final: bool = False) -> str:
    """Returns the new text, less an unfinished character unless `final`."""
    self._pending += [int(i) for i in ids]
    text = self._tokenizer.decode(self._context + self._pending)
    whole = text if final else text.rstrip('\ufffd')
    piece = whole[self._n_given :]
    self._n_given += len(piece)
    if piece and whole == text:
      self._context, self._pending = self._pending, []
      self._n_given = len(self._tokenizer.decode(self._context))
    return piece
