"""Ragged batches of any length, by sliding the window at the context limit."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm import layers as tl
from jaxlm.decoding import beams, sampling, session, steps
from jaxlm.decoding.sampling import Sampling
from jaxlm.layers import tree
from jaxlm.tokenizers import Detokenizer, Tokenizer

Prompt = str | Sequence[int] | np.ndarray
Piece = str | list[int]
_NO_LIMIT = 2**30
_AHEAD = 1024  # The most new tokens that a cache is made for at first.


class Token(NamedTuple):
  """A new token, with the model's own log-probabilities at its position."""

  id: int
  log_prob: float
  top: dict[int, float]  # The likeliest ids, the likeliest first.


class Completion(NamedTuple):
  """New text or ids, and the tokens that they are made of."""

  output: Any
  tokens: list[Token]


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
    self,
    drawn: steps.Drawn,
    stop_ids: Collection[int],
    stop_texts: Collection[str],
  ) -> Completion:
    """Adds new tokens, and returns the part of the result that is now sure."""
    taken, piece = [], ''
    for token in drawn.tokens:
      if not self.wanted:
        break
      self.tokens.append(token)
      self.key += sampling.NEXT_KEY
      self.wanted = 0 if token in stop_ids else self.wanted - 1
      kept = [] if token in stop_ids else [token]
      taken += kept
      if self.detokenizer is not None:
        self.text += self.detokenizer.push(kept, final=not self.wanted)
        piece += self._release(stop_texts)
    details = zip(taken, *(x or () for x in drawn[1:]), strict=False)
    tokens = [
      Token(token, log_prob, dict(zip(ids, log_probs, strict=True)))
      for token, log_prob, log_probs, ids in details
    ]
    return Completion(piece if self.as_text else taken, tokens)

  def _release(self, stops: Collection[str]) -> str:
    sure, self.text, has_stopped = until_stop(self.text, stops)
    if has_stopped:
      self.wanted = 0
    return sure if self.wanted or has_stopped else sure + self.text


def until_stop(text: str, stops: Collection[str]) -> tuple[str, str, bool]:
  """The text before a stop, what may yet begin one, and whether one came."""
  if found := [text.index(stop) for stop in stops if stop in text]:
    return text[: min(found)], '', True
  starts = (
    i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops)
  )
  end = next(starts, len(text))
  return text[:end], text[end:], False


def window_at(
  tokens: Any, start: int, size: int, leads: Collection[int]
) -> Any:
  """Some of a row's tokens. If it opens with one of `leads`, so do they."""
  window = np.array(tokens[start : start + size], np.int32)
  if len(window) > 1 and tokens[0] in leads:
    window[0] = tokens[0]
  return window


def listed(prompts: Iterable[Any]) -> list[Any]:
  if isinstance(prompts, str):
    raise ValueError(
      f'Expected a list; for one string, pass [{prompts[:20]!r}].'
    )
  return list(prompts)


class Generator:
  """Continues prompts with a model in predict mode.

  When a row's window is full, the model starts afresh from its newer half.
  A row that opens with one of `leads`, such as a control code, keeps that.
  """

  def __init__(
    self,
    model: tl.Layer,
    tokenizer: Tokenizer | None = None,
    dtype: Any = None,
    leads: Collection[int] = (),
  ) -> None:
    require_shift(model)
    self._model, self._tokenizer, self._dtype = model, tokenizer, dtype
    self._window, self._leads = window_size(model), leads

  def __call__(
    self,
    prompts: Sequence[Prompt],
    max_new_tokens: int | None,
    settings: Sampling = Sampling(),
    stop: Collection[int | str] = (),
    ban: Collection[int] = (),
    seed: int = 0,
    latency: float = 0.5,
    n_top: int | None = None,
  ) -> Iterator[tuple[int, Completion]]:
    """Yields a prompt's index and more of its continuation, as text or ids.

    The tokens are listed only if `n_top` is given.
    """
    wanted = _NO_LIMIT if max_new_tokens is None else max_new_tokens
    if min(wanted, seed, n_top or 0) < 0:
      raise ValueError('max_new_tokens, seed and logprobs cannot be negative.')
    settings = settings.checked()
    stop_texts = [s for s in stop if isinstance(s, str)]
    stop_ids = _id_set([s for s in stop if not isinstance(s, str)], 'stop')
    if '' in stop_texts:
      raise ValueError('A stop string cannot be empty.')
    rows = dict(enumerate(self._rows(prompts, wanted, seed, bool(stop_texts))))
    size = len(rows) if session.takes_padding(self._model) else 1

    while active := [i for i, row in rows.items() if row.wanted][:size]:
      # Finished rows stay in the batch, so that its shape does not change.
      batch = rows if size > 1 else {i: rows[i] for i in active}
      for row in batch.values():
        if len(row.tokens) - row.start >= self._window:
          row.start = len(row.tokens) - self._window // 2
      started, counts = self._prefill(list(batch.values()), _AHEAD)
      keys = np.stack([row.key for row in batch.values()])
      seen = [row.tokens for row in batch.values()]
      banned = self._banned(ban, stop_ids, started.vocab_size)
      for block in started.sample(
        settings, keys, counts, stop_ids, banned, seen, latency, n_top
      ):
        for j, (i, row) in enumerate(batch.items()):
          own = (x if x is None else x[j, : counts[j]].tolist() for x in block)
          new = row.take(steps.Drawn(*own), stop_ids, stop_texts)
          if any(new):
            yield i, new
        counts = np.maximum(counts - block.tokens.shape[1], 0)
        if not any(
          n and r.wanted for n, r in zip(counts, batch.values(), strict=True)
        ):
          break

  def beam_search(
    self,
    prompts: Sequence[Prompt],
    n_beams: int,
    max_new_tokens: int,
    length_penalty: float,
    stop: Collection[Any],
    ban: Collection[int],
  ) -> Iterator[list[beams.Beam]]:
    """Yields each prompt's beams, as text or ids and without end tokens."""
    if any(isinstance(each, str) for each in stop):
      raise ValueError('Beam search stops at ids, and not at strings.')
    ends = _id_set(stop, 'stop')
    rows = list(self._rows(prompts, max(max_new_tokens, 0), 0, False))
    if any(row.start for row in rows):
      raise ValueError(
        f'A prompt does not fit in max_len={tl.max_len(self._model)}, and beam '
        'search does not slide its window.'
      )
    size = max(len(rows), 1) if session.takes_padding(self._model) else 1
    for first in range(0, len(rows), size):
      batch = rows[first : first + size]
      started, room = self._prefill(batch, _NO_LIMIT)
      banned = self._banned(ban, ends, started.vocab_size)
      results = beams.search(
        started, n_beams, max_new_tokens, room, ends, banned, length_penalty
      )
      for row, found in zip(batch, results, strict=True):
        yield [
          beams.Beam(self._output(row, [i for i in ids if i not in ends]), p)
          for ids, p in found
        ]

  def _output(self, row: _Row, ids: list[int]) -> Piece:
    if not row.as_text:
      return ids
    return Detokenizer(_required(self._tokenizer), row.tokens).push(ids, True)

  def _banned(
    self, ban: Collection[int], stop: Collection[int], vocab_size: int
  ) -> list[int]:
    ban = _id_set(ban, 'ban')
    if any(i >= vocab_size for i in (*ban, *stop)):
      raise ValueError(f'stop and ban take ids below {vocab_size}.')
    return [*ban, *unknown_ids(self._tokenizer, vocab_size, stop)]

  def _rows(
    self, prompts: Sequence[Prompt], wanted: int, seed: int, stops_on_text: bool
  ) -> Iterator[_Row]:
    if not prompts:
      return
    encoded = [encode(prompt, self._tokenizer) for prompt in prompts]
    padded = session.pad(encoded, max(map(len, encoded)))
    keys = sampling.row_keys(seed % 2**32, *padded)
    for prompt, ids, key in zip(prompts, encoded, keys, strict=True):
      if not len(ids) and not has_start_token(self._model):
        raise ValueError('This model has no start token, so it needs a prompt.')
      row: list[int] = ids.tolist()
      tokens, source = ([], row) if self._model.n_in > 1 else (row, [])
      as_text, detokenizer = isinstance(prompt, str), None
      if self._tokenizer is not None and not set(row[:1]) & set(self._leads):
        self._tokenizer.check_prompt(row)
      if as_text or stops_on_text:
        detokenizer = Detokenizer(_required(self._tokenizer), tokens)
      start = max(len(tokens) - self._window + 1, 0)
      yield _Row(tokens, source, key, wanted, detokenizer, as_text, start)

  def _prefill(
    self, rows: list[_Row], ahead: int
  ) -> tuple[session.Session, np.ndarray]:
    """Feeds each row's window; also says how many tokens each can then add.

    That is at most `ahead`, or as many as the longest row has if that is more.
    """
    prompts = [
      [0, *window_at(row.tokens, row.start, self._window, self._leads)]
      for row in rows
    ]
    lengths = np.array([len(prompt) for prompt in prompts])
    wanted = np.minimum([row.wanted for row in rows], max(ahead, lengths.max()))
    counts = np.minimum(wanted, self._window + 1 - lengths)
    source = None
    if self._model.n_in > 1:
      source = session.pad_sources(self._model, [row.source for row in rows])
    end = int((lengths + counts).max())
    return session.Session(
      self._model, prompts, source, self._dtype, end
    ), counts


def unknown_ids(
  tokenizer: Tokenizer | None, vocab_size: int, ends: Collection[int]
) -> list[int]:
  """A model may have more outputs than its tokenizer has tokens."""
  known = tokenizer.vocab_size if tokenizer else vocab_size
  return [i for i in range(known, vocab_size) if i not in ends]


def _id_set(ids: Any, what: str) -> set[int]:
  ids = [ids] if np.isscalar(ids) else ids
  return set(session.as_ids(list(ids), what).tolist())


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
