"""One prompt for the engine: its settings, and its tokens and text so far."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxlm.decoding import steps
from jaxlm.decoding.sampling import NEXT_KEY, Sampling
from jaxlm.tokenizers import Detokenizer


class Token(NamedTuple):
  """A new token, with the model's own log-probabilities at its position."""

  id: int
  log_prob: float
  top: dict[int, float]  # The likeliest ids, the likeliest first.


class Completion(NamedTuple):
  """New text or ids, and the tokens that they are made of."""

  output: Any
  tokens: list[Token]


@dataclasses.dataclass(eq=False)
class Request:
  """A prompt to continue. The engine updates it as it goes.

  Attributes:
    tokens: The prompt without a start token, and then the new tokens.
    wanted: How many more tokens it may get; 0 once it has ended.
    key: uint32[2]. Token i is sampled with this key plus (0, i).
    sampling: Its settings.
    stop_ids: Those that end it, and are left out of its result.
    stop_texts: Likewise. They need a detokenizer.
    ban: Ids that it never gets.
    source: The first input of a two-input model.
    detokenizer: Turns the new tokens into text.
    as_text: Whether its result is that text, in place of ids.
    index: For the client, such as its place among the prompts.
    start_id: The token that is fed first.
    ends_with_batch: Whether it goes on after a stop id until every row has had
      one, as in Trax.
    lists_stop: Whether a stop id is among the `tokens` of its Completion.
    has_stopped: Whether a stop has ended it, and not its length.
    start: Where in `tokens` the model's window begins.
    budget: How many tokens it may add before it has to be prefilled again.
    held_text: The end of its text, which may yet turn out to begin a stop.
  """

  tokens: list[int]
  wanted: int
  key: np.ndarray
  sampling: Sampling = dataclasses.field(default_factory=Sampling)
  stop_ids: frozenset[int] = frozenset()
  stop_texts: Collection[str] = ()
  ban: frozenset[int] = frozenset()
  source: list[int] = dataclasses.field(default_factory=list)
  detokenizer: Detokenizer | None = None
  as_text: bool = False
  index: int = 0
  start_id: int = 0
  ends_with_batch: bool = False
  lists_stop: bool = False
  has_stopped: bool = False
  start: int = 0
  budget: int = 0
  held_text: str = ''

  def prompt(self, size: int, control_ids: Collection[int]) -> tuple[int, ...]:
    """What a prefill reads: the start token, and a window of at most `size`."""
    window = window_at(self.tokens, self.start, size, control_ids)
    return self.start_id, *window.tolist()

  def take(self, sampled: steps.Sampled) -> Completion:
    """Adds new tokens, and returns the part of the result that is now sure."""
    taken, piece, n_before = [], '', len(self.tokens)
    for token in sampled.tokens:
      if not self.budget:
        break
      self.tokens.append(token)
      self.key = self.key + NEXT_KEY
      stops = token in self.stop_ids and not self.ends_with_batch
      self.wanted, self.has_stopped = 0 if stops else self.wanted - 1, stops
      kept = [] if stops else [token]
      taken += kept
      if self.detokenizer is not None:
        self.held_text += self.detokenizer.push(kept, final=not self.wanted)
        piece += self._release()
      self.budget = min(self.budget - 1, self.wanted)
    listed = self.tokens[n_before:] if self.lists_stop else taken
    details = zip(listed, *(x or () for x in sampled[1:]), strict=False)
    tokens = [
      Token(token, log_prob, dict(zip(ids, log_probs, strict=True)))
      for token, log_prob, log_probs, ids in details
    ]
    return Completion(piece if self.as_text else taken, tokens)

  def _release(self) -> str:
    sure, held, has_stopped = until_stop(self.held_text, self.stop_texts)
    self.held_text = held
    if has_stopped:
      self.wanted, self.has_stopped = 0, True
    return sure if self.wanted or has_stopped else sure + held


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
  tokens: Any, start: int, size: int, control_ids: Collection[int]
) -> np.ndarray:
  """Some of a row's tokens. If it opens with a control id, so do they."""
  window = np.array(tokens[start : start + size], np.int32)
  if len(window) > 1 and tokens[0] in control_ids:
    window[0] = tokens[0]
  return window
