"""One prompt's progress: its tokens, its window, and its text so far."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxlm.decoding import sampling, steps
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
class Row:
  index: int  # Among the prompts.
  tokens: list[int]
  source: list[int]
  key: np.ndarray
  wanted: int
  detokenizer: Detokenizer | None
  as_text: bool
  start: int = 0  # Where in `tokens` the window begins.
  room: int = 0  # How many tokens it adds before it is prefilled again.
  text: str = ''  # What may yet turn out to begin a stop.

  def take(
    self,
    drawn: steps.Drawn,
    stop_ids: Collection[int],
    stop_texts: Collection[str],
  ) -> Completion:
    """Adds new tokens, and returns the part of the result that is now sure."""
    taken, piece = [], ''
    for token in drawn.tokens:
      if not self.room:
        break
      self.tokens.append(token)
      self.key += sampling.NEXT_KEY
      self.wanted = 0 if token in stop_ids else self.wanted - 1
      kept = [] if token in stop_ids else [token]
      taken += kept
      if self.detokenizer is not None:
        self.text += self.detokenizer.push(kept, final=not self.wanted)
        piece += self._release(stop_texts)
      self.room = min(self.room - 1, self.wanted)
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
