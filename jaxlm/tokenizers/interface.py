"""The `Tokenizer` interface, streaming detokenization, and shared helpers."""

import abc
import base64
import copy
import dataclasses
import json
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxlm.checkpoints.saved import read_json
from jaxlm.tokenizers import long_texts, transformers_files
from jaxlm.tokenizers.conventions import Conventions

Ids = Sequence[int] | np.ndarray
Span = tuple[int, int]  # The start and the end of some characters in a text.
RESERVED = '\U0010ffff'  # Unicode keeps this code point for programs' own use.


class Tokenizer(abc.ABC):
  """Maps text to token ids and back. `tokenizers.load` gives one.

  Attributes:
    vocab_size: The ids are from 0 to one below this.
    start_token: The id from which a model continues an empty text, or None.
    end_token: The id that follows each document, or None.
    conventions: How a model uses the vocabulary: those two ids, the `prefix` of
      ids that start every text, and transformers' settings and chat template.
    special_tokens: The texts that stand for a control id, and those ids.
    unknown: The id for text that the vocabulary lacks, or None.
    control_codes: The tokens that a prompt should start with, as in CTRL.
    kind: The name of its class in a stored file.
    fields: The JSON arguments that build it again.
  """

  vocab_size: int
  conventions = Conventions()
  special_tokens: Mapping[str, int] = {}
  unknown: int | None = None
  control_codes: Sequence[str] = ()
  kind = ''
  fields: dict[str, Any]

  @classmethod
  def from_files(cls, path: pathlib.Path) -> 'Tokenizer | None':
    """Reads a file or a folder, if it is in this kind's own format."""
    return None

  @abc.abstractmethod
  def encode(self, text: str) -> np.ndarray:
    """Returns the ids of a text: [n_tokens], of any integer dtype."""

  @abc.abstractmethod
  def decode(self, ids: Ids) -> str:
    """Returns the text of some ids. An incomplete character becomes U+FFFD."""

  def encode_source(self, text: str) -> np.ndarray:
    """`encode`, and then the ids that close a source, such as T5's </s>."""
    return np.r_[self.encode(text), np.array(self.conventions.suffix, np.int32)]

  def encode_pieces(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """The ids of one long text, in bounded memory and on every core.

    The text comes in pieces that may be cut anywhere. The vectors that are
    yielded, one or more, join to `encode(''.join(pieces))`.
    """
    return long_texts.encode(self.encode, pieces)

  def encode_chat(
    self, text: str, spans: Sequence[Span], special_at: Sequence[int] | None
  ) -> tuple[np.ndarray, np.ndarray]:
    """A rendered conversation's ids, and whether each overlaps one of `spans`.

    Args:
      text: It has any start token spelled out, so none is added.
      spans: In order, and apart.
      special_at: If given, special tokens count only where they start at one of
        these characters, and are otherwise text.
    """
    if special_at is not None:
      raise ValueError(
        f'A message spells a special token, which a {self.kind} tokenizer '
        'cannot keep as text. Remove it.'
      )
    encode = self.with_conventions(prefix=()).encode
    ids = encode(text).astype(np.int32)
    overlaps = np.zeros(len(ids), bool)
    for start, end in spans:
      before = encode(text[:start])[: len(ids)]
      # The last tokens before the span may have merged with its first.
      first = np.append(before != ids[: len(before)], True).argmax()
      overlaps[first : len(encode(text[:end]))] = True
    return ids, overlaps

  @property
  def start_token(self) -> int | None:
    """The id from which a model continues an empty text, if there is one."""
    return self.conventions.start_token

  @property
  def end_token(self) -> int | None:
    """The id that follows each document, if there is one."""
    return self.conventions.end_token

  def with_conventions(self, **changes: Any) -> Self:
    """Returns a copy with other `conventions`, such as `end_token=2`."""
    tokenizer = copy.copy(self)
    tokenizer.conventions = dataclasses.replace(self.conventions, **changes)
    return tokenizer

  def with_chat_template(self, template: str) -> Self:
    """Returns a copy with this Jinja text as its chat template."""
    config = {**self.conventions.config, 'chat_template': template}
    return self.with_conventions(config=config)

  def configured(self, folder: pathlib.Path) -> 'Tokenizer':
    """Returns a copy with a folder's settings, as transformers applies them."""
    return self

  def opening(self, folder: pathlib.Path) -> Sequence[int]:
    """Returns the ids that start each text for a transformers model folder."""
    return self.conventions.prefix

  def closing(self, folder: pathlib.Path) -> Sequence[int]:
    """Returns the ids that end each source for a transformers model folder."""
    name = transformers_files.class_name(transformers_files.read_config(folder))
    if name == transformers_files.T5 and self.end_token is not None:
      return [self.end_token]
    return self.conventions.suffix

  def same_as(self, other: 'Tokenizer') -> bool:
    """Whether ids from one suit a model that was trained with the other.

    They must have the same vocabulary and rules, and open and close a text
    alike, and their settings, such as `add_prefix_space`, must give the same
    ids. One may know more than the other, such as an end token or a chat
    template.
    """
    own, theirs = (
      (t.vocab_size, t.conventions.prefix, t.conventions.suffix)
      for t in (self, other)
    )
    if own != theirs or not self.shares_origin(other):
      return False
    # Settings are compared by their effect, since many spell out a default.
    texts = {*self._probe_texts(), *other._probe_texts()}
    return all(self._ids_of(text) == other._ids_of(text) for text in texts)

  def shares_origin(self, other: 'Tokenizer') -> bool:
    """Whether two tokenizers have one vocabulary, whatever their settings."""
    return not self._origins().isdisjoint(other._origins())

  def _probe_texts(self) -> list[str]:
    """Texts whose ids differ if any of this tokenizer's settings differs."""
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
    """Returns the text of a file that `tokenizers.load` reads back."""
    conventions = self.conventions.given()
    stored = {'conventions': conventions} if conventions else {}
    return json.dumps({'kind': self.kind, **self.fields, **stored})

  def check_prompt(self, ids: Ids) -> None:  # noqa: B027
    """Warns of an unusual prompt, such as one for CTRL with no control code."""


def probe_texts(special_tokens: Iterable[str]) -> list[str]:
  """Texts of words and special tokens, with and without spaces around them."""
  words = "the The  it's 2024,\tx_1\r\n\n ﬁ é e\u0301 日本 😀 "
  around = ''.join(f'a{t}a {t} a {t.upper()}' for t in special_tokens)
  return [words, f' {words}', around]


def lines(path: pathlib.Path) -> list[str]:
  """Reads a file's lines. Only LF and CRLF end one, as others can be tokens."""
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
  """Reads a SentencePiece model file, and returns it in base64."""
  return base64.b64encode(path.read_bytes()).decode()


def first_file(folder: pathlib.Path, *names: str) -> pathlib.Path | None:
  """Returns the first of these files that the folder has, if any."""
  return next((folder / n for n in names if (folder / n).is_file()), None)


class Detokenizer:
  """Decodes generated ids as they arrive, and never splits a character.

  Args:
    tokenizer: What decodes them.
    prompt: The ids before the first, on which their text may depend.
  """

  def __init__(self, tokenizer: Tokenizer, prompt: Ids = ()) -> None:
    self._tokenizer = tokenizer
    # A token's text can depend on the one before it, so some are kept.
    self._context = [int(i) for i in prompt]
    self._pending: list[int] = []
    self._n_emitted = len(tokenizer.decode(self._context))

  def push(self, ids: Ids, final: bool = False) -> str:
    """Adds some ids, and returns the text that they complete.

    An unfinished character is held back, unless these ids are the `final` ones.
    """
    self._pending += [int(i) for i in ids]
    text = self._tokenizer.decode(self._context + self._pending)
    whole = text if final else text.rstrip('\ufffd')
    piece = whole[self._n_emitted :]
    self._n_emitted += len(piece)
    if piece and whole == text:
      self._context, self._pending = self._pending, []
      self._n_emitted = len(self._tokenizer.decode(self._context))
    return piece
