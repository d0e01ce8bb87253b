"""Ragged batches of any length, by sliding the window at the context limit."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlm import layers as tl
from jaxlm.decoding import session
from jaxlm.decoding.sampling import Sampling
from jaxlm.layers import tree
from jaxlm.tokenizers import Detokenizer, Tokenizer

Prompt = str | Sequence[int] | np.ndarray
Piece = str | list[int]
_NO_LIMIT = 2**30


def has_start_token(model: tl.Layer) -> bool:
  return not tree.find(model, tl.Shifted)


def require_shift(model: tl.Layer) -> None:
  if has_start_token(model) and not tree.find(model, tl.ShiftRight):
    raise ValueError(
      'A language model begins with tl.ShiftRight, so that output t predicts '
      'token t; this one has none.'
    )


def window_size(model: tl.Layer) -> int:
  """How many tokens a model can read or write at once."""
  return (tl.max_len(model) or _NO_LIMIT) + (not has_start_token(model))


@dataclasses.dataclass
class _Row:
  """One prompt's progress, and the text that it has not handed out yet."""

  tokens: list[int]
  source: list[int]
  key: np.ndarray
  wanted: int
  detokenizer: Detokenizer | None
  as_text: bool
  start: int = 0  # Where in `tokens` the window begins.
  text: str = ''

  def take(
    self, ids: list[int], stop_ids: Collection[int], stop_texts: Collection[str]
  ) -> Piece:
    """Adds new tokens, and returns the part of the result that is now sure."""
    taken, piece = [], ''
    for token in ids:
      if not self.wanted:
        break
      self.tokens.append(token)
      self.key += np.uint32([0, 1])
      self.wanted = 0 if token in stop_ids else self.wanted - 1
      kept = [] if token in stop_ids else [token]
      taken += kept
      if self.detokenizer is not None:
        self.text += self.detokenizer.push(kept, final=not self.wanted)
        piece += self._release(stop_texts)
    return piece if self.as_text else taken

  def _release(self, stops: Collection[str]) -> str:
    text, end = self.text, len(self.text)
    if found := [text.index(stop) for stop in stops if stop in text]:
      end, self.wanted = min(found), 0
    elif self.wanted:  # Hold back what may turn out to begin a stop string.
      held = (
        i for i in range(end) if any(s.startswith(text[i:]) for s in stops)
      )
      end = next(held, end)
    self.text = text[end:]
    return text[:end]


class Generator:
  """Continues prompts with a model in predict mode.

  When a row's window is full, the model starts afresh from its newer half.
  """

  def __init__(
    self, model: tl.Layer, tokenizer: Tokenizer | None = None, dtype: Any = None
  ) -> None:
    require_shift(model)
    self._model, self._tokenizer, self._dtype = model, tokenizer, dtype
    self._window = window_size(model)

  def __call__(
    self,
    prompts: Sequence[Prompt],
    max_new_tokens: int | None,
    settings: Sampling = Sampling(),
    stop: Collection[int | str] = (),
    ban: Collection[int] = (),
    seed: int = 0,
    latency: float = 0.5,
  ) -> Iterator[tuple[int, Piece]]:
    """Yields (a prompt's index, more of its continuation), as text or ids."""
    wanted = _NO_LIMIT if max_new_tokens is None else max_new_tokens
    if wanted < 0 or seed < 0:
      raise ValueError('max_new_tokens and seed cannot be negative.')
    settings = settings.checked()
    stop_texts = [s for s in stop if isinstance(s, str)]
    stop_ids = set(
      session.as_ids(
        [s for s in stop if not isinstance(s, str)], 'stop'
      ).tolist()
    )
    ban = session.as_ids(list(ban), 'ban').tolist()
    if '' in stop_texts:
      raise ValueError('A stop string cannot be empty.')
    rows = dict(enumerate(self._rows(prompts, wanted, seed, bool(stop_texts))))
    size = len(rows) if session.takes_padding(self._model) else 1

    while active := [i for i, row in rows.items() if row.wanted][:size]:
      # Finished rows stay in the batch, so that its shape does not change.
      batch = rows if size > 1 else {i: rows[i] for i in active}
      started, counts = self._prefill(list(batch.values()))
      keys = np.stack([row.key for row in batch.values()])
      seen = [row.tokens for row in batch.values()]
      if any(i >= started.vocab_size for i in (*ban, *stop_ids)):
        raise ValueError(f'stop and ban take ids below {started.vocab_size}.')
      unknown = self._unknown_ids(started.vocab_size)
      for block in started.sample(
        settings, keys, counts, stop_ids, [*ban, *unknown], seen, latency
      ):
        for (i, row), ids, n in zip(batch.items(), block, counts, strict=True):
          if piece := row.take(ids[:n].tolist(), stop_ids, stop_texts):
            yield i, piece
        counts = np.maximum(counts - block.shape[1], 0)
        if not any(
          n and r.wanted for n, r in zip(counts, batch.values(), strict=True)
        ):
          break

  def _unknown_ids(self, vocab_size: int) -> range:
    """A model may have more outputs than its tokenizer has tokens."""
    known = self._tokenizer.vocab_size if self._tokenizer else vocab_size
    return range(known, vocab_size)

  def _rows(
    self, prompts: Sequence[Prompt], wanted: int, seed: int, stops_on_text: bool
  ) -> Iterator[_Row]:
    repeats: collections.Counter[tuple[int, ...]] = collections.Counter()
    for prompt in prompts:
      ids: list[int] = encode(prompt, self._tokenizer).tolist()
      tokens, source = ([], ids) if self._model.n_in > 1 else (ids, [])
      if not ids and not has_start_token(self._model):
        raise ValueError('This model has no start token, so it needs a prompt.')
      # A row's noise depends on its prompt, and not on its place in the batch.
      entropy = np.random.SeedSequence(
        [seed, repeats[tuple(ids)], len(ids), *ids]
      )
      repeats[tuple(ids)] += 1
      as_text, detokenizer = isinstance(prompt, str), None
      if as_text or stops_on_text:
        detokenizer = Detokenizer(_required(self._tokenizer), tokens)
      start = max(len(tokens) - self._window + 1, 0)
      key = entropy.generate_state(2)
      yield _Row(tokens, source, key, wanted, detokenizer, as_text, start)

  def _prefill(self, rows: list[_Row]) -> tuple[session.Session, np.ndarray]:
    """Feeds each row's window; also says how many tokens each can then add."""
    for row in rows:
      if len(row.tokens) - row.start >= self._window:
        row.start = len(row.tokens) - self._window // 2
    prompts = [[0, *row.tokens[row.start :]] for row in rows]
    counts = [
      min(row.wanted, self._window + 1 - len(prompt))
      for row, prompt in zip(rows, prompts, strict=True)
    ]
    source = None
    if self._model.n_in > 1:
      source = session.pad_sources(self._model, [row.source for row in rows])
    started = session.Session(self._model, prompts, source, self._dtype)
    return started, np.array(counts)


def encode(prompt: Prompt, tokenizer: Tokenizer | None) -> np.ndarray:
  """A string or a list of ids, as a vector of ids."""
  if isinstance(prompt, str):
    prompt = _required(tokenizer).encode(prompt)
  if np.ndim(prompt) != 1:
    raise ValueError(f'Expected a string or a list of ids, got {prompt!r}.')
  return session.as_ids(prompt, 'The input')


def _required(tokenizer: Tokenizer | None) -> Tokenizer:
  if tokenizer is None:
    raise ValueError('This model has no tokenizer; give it one, or use ids.')
  return tokenizer
