"""A conversation's ids under a chat template, and which are the assistant's.

Both are found by rendering changed copies of the conversation, so a template
needs no markers: a special token that survives when the messages' own are
disguised is the template's, and what a placeholder replaces is a reply.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxlm.tokenizers import chat_templates
from jaxlm.tokenizers.interface import RESERVED, Span, Tokenizer

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None
_QUESTION, _REPLY = f'{RESERVED}question{RESERVED}', f'{RESERVED}a{RESERVED}'
_PLACEHOLDER = {'role': 'assistant', 'content': _REPLY}
MAX_NESTING = 64  # Of the lists and objects in messages and tools.


class ChatPrompt(str):
  """A rendered conversation that asks for a reply. `generate` takes its `ids`.

  Attributes:
    ids: int32[n_tokens]. Encoding the text again could give others.
    stops: The id or the text with which the template ends a reply, if any.
  """

  ids: np.ndarray
  stops: list[int | str]

  @classmethod
  def of(cls, conversation: 'Conversation') -> Self:
    """For a conversation that was made with `add_generation_prompt`."""
    prompt = cls(conversation.text)
    prompt.ids, prompt.stops = conversation.encode()[0], conversation.stops()
    return prompt


class Conversation:
  """Messages as a tokenizer's chat template renders them.

  Args:
    tokenizer: It has the template.
    messages: Each has a 'role', and whatever else the template reads.
    add_generation_prompt: Whether it ends by opening the assistant's turn.
    tools: JSON schemas of functions that the model may call.
    template_arguments: Further variables, such as `enable_thinking`.
  """

  def __init__(
    self,
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    add_generation_prompt: bool = False,
    tools: Tools = None,
    template_arguments: Mapping[str, Any] | None = None,
  ) -> None:
    self._tokenizer, self._messages = tokenizer, _checked(messages)
    own = {
      'messages': self._messages,
      'tools': tools,
      'add_generation_prompt': add_generation_prompt,
    }
    if taken := own.keys() & (template_arguments or {}):
      raise ValueError(f'Give {min(taken)} itself, not as a template argument.')
    self._variables = {**(template_arguments or {}), **own}
    self._special, self._spelled = _patterns(tuple(tokenizer.special_tokens))
    self._disguised = _map_texts(self._disguise, self._variables)
    self.text = self._render()

  def encode(self, spans: Sequence[Span] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Its ids, and whether each has a character in one of `spans` of `text`."""
    return self._tokenizer.encode_chat(self.text, spans, self._special_at())

  def _special_at(self) -> list[int] | None:
    """Where the template's own special tokens are, if there are others too."""
    if self._disguised == self._variables:
      return None
    disguised, find = self._render(**self._disguised), self._special.findall
    if find(disguised) == find(self.text):
      return None
    pairs = zip(disguised, self.text, strict=False)
    is_aligned = all(a in (b, RESERVED) for a, b in pairs)
    if not is_aligned or len(disguised) != len(self.text):
      raise ValueError(
        'A message spells a special token, and the chat template treats that '
        'otherwise than other text. Remove it.'
      )
    return [match.start() for match in self._special.finditer(disguised)]

  def replies(self) -> list[Span]:
    """Where in `text` each assistant's turn is: all that a model would write.

    That has its reasoning, its tool calls and the token that ends it, and not
    the header that opens it.
    """
    replies = [each for each in self._messages if each['role'] == 'assistant']
    if not replies:
      return []
    opening, closing = self._around_a_reply()
    if not closing:
      raise ValueError(
        'The chat template puts nothing after a reply, so a model could not '
        'learn to end one.'
      )
    others = self._outline(closing).split(_REPLY)
    for i in range(len(others) - 1):
      others[i] = others[i].removesuffix(opening)
      others[i + 1] = _past_shared(others[i + 1], closing)
    spans = _gaps(self.text, others)
    backwards = _gaps(self.text[::-1], [x[::-1] for x in others[::-1]])
    n = len(self.text)
    is_unique = spans == [(n - b, n - a) for a, b in backwards[::-1]]
    if len(spans) != len(replies) or not is_unique:
      raise ValueError(
        "The assistant's tokens cannot be told from the others: under this "
        'chat template, a reply is left out, repeated, does not continue the '
        'generation prompt, or changes the text of other turns.'
      )
    blank = closing.strip(), (opening + closing).strip()
    for i, (reply, (start, end)) in enumerate(zip(replies, spans, strict=True)):
      has_text = str(reply.get('content') or '').strip() or reply.get(
        'tool_calls'
      )
      if has_text and self.text[start:end].strip() in blank:
        raise ValueError(f'The chat template leaves reply {i + 1} empty.')
    return spans

  def _outline(self, closing: str) -> str:
    """The text with a placeholder for each reply's content."""

    def render(is_replaced: Callable[[Message], bool]) -> str:
      return self._render(
        messages=[
          _PLACEHOLDER if x['role'] == 'assistant' and is_replaced(x) else x
          for x in self._messages
        ]
      )

    calls = [each for each in self._messages if each.get('tool_calls')]
    try:
      return render(lambda _: True)
    except ValueError:  # Only a call may come before a tool's result.
      outline = render(lambda reply: not reply.get('tool_calls'))
    for call in calls:
      turn = self._turn(call)
      end = max((x.end() for x in self._special.finditer(turn)), default=None)
      outline = outline.replace(turn[:end], _REPLY + closing, 1)
    return outline

  def stops(self) -> list[int | str]:
    """What ends a reply: a special token's id, a text, or nothing."""
    try:
      closing = self._around_a_reply()[1]
    except ValueError:  # The model's own end tokens have to do.
      return []
    if special := self._special.search(closing):
      return [self._tokenizer.special_tokens[special[0]]]
    return [closing] if closing else []

  def _around_a_reply(self) -> tuple[str, str]:
    """What the template has a model write before and after a reply's content.

    The first is what the generation prompt lacks, such as an empty block of
    reasoning. The second ends with its first special token.
    """
    opening, _, after = self._turn(_PLACEHOLDER).partition(_REPLY)
    special = self._special.search(after)
    return opening, after[: special.end()] if special else after

  def _turn(self, reply: Message) -> str:
    """What follows the generation prompt, if a reply ends a conversation."""
    turns = [{'role': 'user', 'content': _QUESTION}, reply]
    asked = self._render(messages=turns[:1], add_generation_prompt=True)
    answered = self._render(messages=turns, add_generation_prompt=False)
    return _past_shared(
      *(x.rpartition(_QUESTION)[2] for x in (answered, asked))
    )

  def _render(self, **changes: Any) -> str:
    return chat_templates.render(self._tokenizer, self._variables | changes)

  def _disguise(self, text: str) -> str:
    if odd := re.search(f'[{RESERVED}\ud800-\udfff]', text):
      raise ValueError(f'A message has {odd[0]!a}, which is not a character.')
    return self._spelled.sub(RESERVED, text)


@functools.lru_cache(16)
def _patterns(special_tokens: tuple[str, ...]) -> tuple[re.Pattern[str], ...]:
  """One finds special tokens, and one the first character of a spelled one.

  A text that ends in part of a token counts, as the next could complete it.
  """

  def any_of(texts: Any) -> str:
    longest_first = sorted(texts, key=len, reverse=True)
    return '|'.join(map(re.escape, longest_first)) or '(?!)'

  whole = any_of(special_tokens)
  first = any_of({token[0] for token in special_tokens})
  parts = any_of({x[:n] for x in special_tokens for n in range(1, len(x))})
  spelled = rf'(?=(?:{first}))(?={whole}|(?:{parts})\s*\Z).'
  return re.compile(whole), re.compile(spelled, re.DOTALL)


def _checked(messages: Any) -> list[Message]:
  """Without their null values, which transformers drops too."""
  if not isinstance(messages, list | tuple) or not messages:
    raise ValueError(
      "A conversation is a list of messages, such as [{'role': 'user', "
      f"'content': 'Hi'}}], not {messages!r:.60}."
    )
  for i, message in enumerate(messages):
    if not isinstance(message, Mapping) or 'role' not in message:
      raise ValueError(f'Message {i + 1} has no "role": {message!r:.60}')
    if message.get('content') is None and not message.get('tool_calls'):
      raise ValueError(f'Message {i + 1} has no "content": {message!r:.60}')
  return [{k: v for k, v in x.items() if v is not None} for x in messages]


def _map_texts(f: Callable[[str], str], value: Any, depth: int = 0) -> Any:
  """Applies `f` to each string in nested lists and dictionaries, keys too."""
  if depth > MAX_NESTING:
    raise ValueError(f'A message is nested more than {MAX_NESTING} deep.')
  inner = functools.partial(_map_texts, f, depth=depth + 1)
  if isinstance(value, Mapping):
    return {inner(key): inner(each) for key, each in value.items()}
  if isinstance(value, list | tuple):
    return [inner(each) for each in value]
  return f(value) if isinstance(value, str) else value


def _past_shared(text: str, other: str) -> str:
  """A text without the beginning that the other has too."""
  return text[len(os.path.commonprefix([text, other])) :]  # noqa: RUF071


def _gaps(text: str, pieces: Sequence[str]) -> list[Span]:
  """What lies between the pieces of a text, or [] if it is not made of them.

  The first piece begins the text and the last ends it. Each of the others is
  taken as early as it can be.
  """
  if len(pieces) < 2 or not text.startswith(pieces[0]):
    return []
  gaps, start = [], len(pieces[0])
  for piece in pieces[1:-1]:
    if (end := text.find(piece, start)) < 0:
      return []
    gaps.append((start, end))
    start = end + len(piece)
  has_end = text.endswith(pieces[-1], start)
  return [*gaps, (start, len(text) - len(pieces[-1]))] if has_end else []
