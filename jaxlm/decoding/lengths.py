"""How many tokens a model reads, and the refusal of a text that has more."""

import dataclasses
from typing import Self

from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.decoding import checks


@dataclasses.dataclass(frozen=True)
class Lengths:
  """The context length of a model.

  Attributes:
    max_len: The positions that it reads, its start token included, or None for
      any number.
    window: The tokens of a row that it scores or writes before it must slide.
      A prompt has fewer, since a new token must follow.
    source: The tokens in a two-input model's source.
    hint: For errors: how to read more, if its layers can.
  """

  max_len: int | None
  window: int
  source: int
  hint: str = ''

  @classmethod
  def of(
    cls,
    model: tl.Layer,
    max_len: int | None = None,
    trained_length: int | None = None,
  ) -> Self:
    """What the layers of a model in predict mode can read, or less.

    Args:
      model: Its layers declare their limits.
      max_len: Asks for a length, in place of `trained_length`.
      trained_length: The tokens in the longest row of training. It limits a
        model that has positions, but not a recurrent one, which has none.
    """
    own, hint = tl.max_len(model), ''
    # Without a start token, the last token of a row is predicted but not read.
    unread = int(not checks.has_start_token(model))
    encoders = map(tl.max_len, tree.find(model, tl.Cache))
    source = min(filter(None, encoders), default=own) or checks.NO_LIMIT
    if max_len is not None:
      max_len = checks.as_count('max_len', max_len, 2)
      if own and max_len > own:
        raise ValueError(
          f"max_len={max_len} is more than the model's layers are built for, "
          f"which is {own}. Bind the model's own max_len instead, as in "
          f'-p DecoderLM.max_len={max_len}; a learned table cannot grow.'
        )
      source = min(source, max_len)
    elif own and trained_length and trained_length - unread < own:
      max_len = max(trained_length - unread, 1)
      source = min(source, trained_length)
      hint = (
        f' It was trained on rows of {trained_length} tokens; max_len= '
        f'(--max-len) asks for up to {own}.'
      )
    max_len = max_len or own
    return cls(max_len, (max_len or checks.NO_LIMIT) + unread, source, hint)

  def require_prompt(self, n_tokens: int, remedy: str) -> None:
    if n_tokens >= self.window:
      start = ' after its start token' * (self.window == self.max_len)
      raise ValueError(
        f'A prompt of {n_tokens} tokens does not fit in '
        f'max_len={self.max_len}: the model reads {self.window - 1}{start}. '
        f'{remedy}{self.hint}'
      )

  def require_source(self, n_tokens: int, remedy: str) -> None:
    if n_tokens > self.source:
      raise ValueError(
        f'A source of {n_tokens} tokens exceeds max_len={self.source}. '
        f'{remedy}{self.hint}'
      )
