"""What a model can be asked to continue, and checks of what it is asked."""

import collections
import contextlib
import numbers
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.decoding import session
from jaxlm.tokenizers import ChatPrompt, Tokenizer

Prompt = str | Sequence[int] | np.ndarray
NO_LIMIT = 2**30


class PromptError(ValueError):
  """Says what is wrong with the prompt at `index` of a request."""

  index = 0
  cause = ''  # The message, without the prompt's number.


@contextlib.contextmanager
def blaming(index: int, n_prompts: int) -> Iterator[None]:
  """Turns a block's ValueError into a PromptError."""
  try:
    yield
  except ValueError as cause:
    where = f'Prompt {index + 1} of {n_prompts}: ' * (n_prompts > 1)
    error = PromptError(f'{where}{cause}')
    error.index, error.cause = index, str(cause)
    raise error from None


def has_shift(model: tl.Layer) -> bool:
  return any(layer.shifts_tokens_by is not None for layer in tree.layers(model))


def has_start_token(model: tl.Layer) -> bool:
  return all(layer.has_start_token for layer in tree.layers(model))


def require_shift(model: tl.Layer) -> None:
  if not has_shift(model):
    raise ValueError(
      'A language model begins with tl.ShiftRight, so that output t predicts '
      'token t; this one has none.'
    )


def window_size(model: tl.Layer) -> int:
  """How many tokens a model can read or write at once."""
  return (tl.max_len(model) or NO_LIMIT) + (not has_start_token(model))


def unknown_ids(
  tokenizer: Tokenizer | None, vocab_size: int, ends: Collection[int]
) -> list[int]:
  """A model may have more outputs than its tokenizer has tokens."""
  known = tokenizer.vocab_size if tokenizer else vocab_size
  return [i for i in range(known, vocab_size) if i not in ends]


def listed(prompts: Iterable[Any]) -> list[Any]:
  if isinstance(prompts, str):
    raise ValueError(
      f'Expected a list; for one string, pass [{prompts[:20]!r}].'
    )
  return list(prompts)


def repeats(items: Iterable[Hashable]) -> Iterator[int]:
  """How many times each has come before."""
  counts: collections.Counter[Hashable] = collections.Counter()
  for item in items:
    yield counts[item]
    counts[item] += 1


def limits(max_new_tokens: Any, n_prompts: int) -> list[int]:
  """One for each prompt, from one for all or a list. None is no limit."""
  each = max_new_tokens
  each = list(each) if np.ndim(each) else [each] * n_prompts
  if len(each) != n_prompts:
    raise ValueError(
      f'max_new_tokens has {len(each)} entries for {n_prompts} prompts.'
    )
  return [
    NO_LIMIT if n is None else min(as_count('max_new_tokens', n), NO_LIMIT)
    for n in each
  ]


def as_count(name: str, n: Any, least: int = 0, most: int | None = None) -> int:
  is_whole = isinstance(n, numbers.Real) and n % 1 == 0
  if not (is_whole and least <= n <= (most or n)):
    span = f'to {most:,}' if most else 'up'
    raise ValueError(f'{name} must be a count from {least} {span}, not {n!r}.')
  return int(n)


def id_set(ids: Any, what: str) -> set[int]:
  ids = [ids] if np.isscalar(ids) else ids
  return set(session.as_ids(list(ids), what).tolist())


def as_text(text: str) -> str:
  """Refuses half of a surrogate pair, which JSON and file names can hold."""
  try:
    text.encode()
  except UnicodeEncodeError as error:
    raise ValueError(
      f'Character {error.start + 1} is {text[error.start]!a}, half of a '
      'surrogate pair, which is not text. Remove it.'
    ) from None
  return text


def require_known(ids: np.ndarray, vocab_size: int) -> None:
  if ids.size and ids.max() >= vocab_size:
    raise tl.LayerError(
      f'The input: id {ids.max()} is outside the vocabulary of {vocab_size} '
      'ids.'
    )


def encode(
  prompt: Prompt, tokenizer: Tokenizer | None, is_source: bool = False
) -> np.ndarray:
  """A string or a list of ids, as a vector of ids."""
  if isinstance(prompt, ChatPrompt):
    return prompt.ids
  if isinstance(prompt, str):
    own, text = required(tokenizer), as_text(prompt)
    prompt = own.encode_source(text) if is_source else own.encode(text)
  if np.ndim(prompt) != 1:
    raise ValueError(f'Expected a string or a list of ids, got {prompt!r}.')
  return session.as_ids(prompt, 'The input')


def required(tokenizer: Tokenizer | None) -> Tokenizer:
  if tokenizer is None:
    raise ValueError('This model has no tokenizer; give it one, or use ids.')
  return tokenizer
