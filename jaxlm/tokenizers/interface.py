"""The tokenizer interface, and decoding a few ids at a time."""

import abc
import base64
import copy
import dataclasses
import json
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxlm.checkpoints.saved import read_json
from jaxlm.tokenizers import long_texts
from jaxlm.tokenizers.conventions import Conventions

Ids = Sequence[int] | np.ndarray


class Tokenizer(abc.ABC):
  """Maps text to ids in [0, vocab_size)."""

  vocab_size: int
  conventions = Conventions()
  unknown: int | None = None
  control_codes: Sequence[str] = ()  # Tokens that should open a prompt.
  kind = ''  # Its name in a stored file,
  fields: dict[str, Any]  # and the arguments that build it again.

  @classmethod
  def from_files(cls, path: pathlib.Path) -> 'Tokenizer | None':
    """Reads a file or a folder, if it is in this kind's own format."""
    return None

  @abc.abstractmethod
  def encode(self, text: str) -> np.ndarray:
    """Gives a vector of integers, of any dtype that holds them."""

  @abc.abstractmethod
  def decode(self, ids: Ids) -> str:
    """Gives U+FFFD for bytes that are not a whole character."""

  def encode_pieces(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """The ids of one long text, in bounded memory and on every core.

    The text comes in pieces that may be cut anywhere. The vectors that are
    yielded, one or more, join to `encode(''.join(pieces))`.
    """
    return long_texts.encode(self.encode, pieces)

  @property
  def start_token(self) -> int | None:
    """The id from which a model continues an empty text, if there is one."""
    return self.conventions.start_token

  @property
  def end_token(self) -> int | None:
    """The id that follows each document, if there is one."""
    return self.conventions.end_token

  def with_conventions(self, **changes: Any) -> Self:
    """A copy in which some fields of `conventions` have other values."""
    tokenizer = copy.copy(self)
    tokenizer.conventions = dataclasses.replace(self.conventions, **changes)
    return tokenizer

  def configured(self, folder: pathlib.Path) -> 'Tokenizer':
    """As transformers would load it from a folder with its config files."""
    return self

  def opening(self, folder: pathlib.Path) -> Sequence[int]:
    """The ids that transformers puts first for the model in a folder."""
    return self.conventions.prefix

  def same_as(self, other: 'Tokenizer') -> bool:
    """Whether ids from one suit a model that was trained with the other.

    They must have the same vocabulary and rules, and open a text alike, and
    their settings, such as `add_prefix_space`, must give the same ids. One may
    know more than the other, such as an end token or a chat template.
    """
    own, theirs = ((t.vocab_size, t.conventions.prefix) for t in (self, other))
    if own != theirs or not self.shares_origin(other):
      return False
    # Settings are compared by their effect, since many spell out a default.
    texts = {*self._telling_texts(), *other._telling_texts()}
    return all(self._ids_of(text) == other._ids_of(text) for text in texts)

  def shares_origin(self, other: 'Tokenizer') -> bool:
    """Whether both were read from one vocabulary, under whatever settings."""
    return not self._origins().isdisjoint(other._origins())

  def _telling_texts(self) -> list[str]:
    """Texts whose ids show each setting that this kind of tokenizer has."""
    return []

  def _ids_of(self, text: str) -> list[int] | None:
    try:
      return self.encode(text).tolist()
    except ValueError:
      return None

  def _origins(self) -> set[str]:
    """The vocabulary and rules as text, in each form that they came in."""
    return {json.dumps([self.kind, self.fields])}

  def to_json(self) -> str:
    """The contents of a file that `tokenizers.load` reads back."""
    conventions = self.conventions.given()
    stored = {'conventions': conventions} if conventions else {}
    return json.dumps({'kind': self.kind, **self.fields, **stored})

  def check_prompt(self, ids: Ids) -> None:  # noqa: B027
    """Warns of a prompt that the vocabulary's models do not expect."""


def telling_texts(special_tokens: Iterable[str]) -> list[str]:
  """Words and special tokens, with and without spaces before and after."""
  words = "the The  it's 2024,\tx_1\r\n\n ﬁ é e\u0301 日本 😀 "
  around = ''.join(f'a{t}a {t} a {t.upper()}' for t in special_tokens)
  return [words, f' {words}', around]


def lines(path: pathlib.Path) -> list[str]:
  """Only LF and CRLF end a line: other line breaks can be tokens."""
  text = path.read_bytes().decode('utf-8-sig')
  return text.replace('\r\n', '\n').rstrip('\n').split('\n')


def added_tokens(folder: pathlib.Path) -> dict[int, dict[str, Any]]:
  """What transformers adds to a folder's vocabulary, by id."""
  older = read_json(folder / 'added_tokens.json')
  config = read_json(folder / 'tokenizer_config.json')
  added = {i: {'content': text} for text, i in older.items()}
  newer = config.get('added_tokens_decoder', {})
  return dict(sorted((added | {int(i): t for i, t in newer.items()}).items()))


def read_model(path: pathlib.Path) -> str:
  """A SentencePiece model, in base64."""
  return base64.b64encode(path.read_bytes()).decode()


def first_file(folder: pathlib.Path, *names: str) -> pathlib.Path | None:
  return next((folder / n for n in names if (folder / n).is_file()), None)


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
