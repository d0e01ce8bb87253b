"""Conversations as packed batches, for supervised fine-tuning (SFT)."""

import contextlib
import datetime
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.corpora import packing
from jaxlm.data.corpora.packing import Example
from jaxlm.data.inputs import TokenInputs
from jaxlm.data.pipelines import stream_inputs
from jaxlm.data.sources import data_source
from jaxlm.data.sources.records import Record
from jaxlm.tokenizers import Conversation, Tokenizer

_log = logging.getLogger('jaxlm')
Fields = dict[str, Any]
T = TypeVar('T', bound=Sequence[Any])
_PARTS = 'prompt', 'completion'
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content)\1\s*:""")
# For a template that prints the date, so that a run resumes on another day.
_TODAY = datetime.datetime(2026, 1, 1)


@contextlib.contextmanager
def fields_of(record: Record) -> Iterator[Fields]:
  """A record's fields that are set, in lower case. Errors get its place."""
  given = _without_nulls(record.fields) if record.has_schema else record.fields
  try:
    yield {k.lower(): v for k, v in given.items() if v is not None}
  except ValueError as error:
    raise ValueError(f'{record.place}: {error}') from None


def require(fields: Fields, *names: str, otherwise: str = '') -> None:
  if not fields.keys() >= set(names):
    wanted = ' and '.join(f'"{name}"' for name in names)
    raise ValueError(
      f'It needs {otherwise}{wanted}, and has only '
      f'{", ".join(fields) or "nulls":.200}.'
    )


def text_or_messages(fields: Fields, name: str) -> Any:
  """A field that has either. Messages may be JSON in a string."""
  if not isinstance(value := fields[name], str | list):
    raise ValueError(f'"{name}" is no text or list of messages: {value!r:.40}')
  if not (isinstance(value, str) and (start := _MESSAGES.match(value))):
    return value
  if start[1] == "'":
    raise ValueError(
      f'"{name}" has messages as Python prints them. Write them as JSON.'
    )
  return _parsed(fields, name)


def as_reply(text: str) -> list[dict[str, str]]:
  return [{'role': 'assistant', 'content': text}]


def encode(tokenizer: Tokenizer, record: Record) -> Example:
  """A record with `messages`, or with `prompt` and `completion`."""
  with fields_of(record) as fields:
    if 'messages' in fields:
      return completed(tokenizer, [], _parsed(fields, 'messages'), fields)
    require(fields, *_PARTS, otherwise='"messages", or ')
    prompt, completion = (
      text_or_messages(fields, 'prompt'),
      fields['completion'],
    )
    if isinstance(prompt, list):  # After a text, JSON is what a model writes.
      completion = text_or_messages(fields, 'completion')
      if isinstance(completion, str):
        completion = as_reply(completion)
    return completed(tokenizer, prompt, completion, fields)


def completed(
  tokenizer: Tokenizer, prompt: Any, completion: Any, fields: Fields
) -> Example:
  """A prompt and the completion to train on: two texts, or two lists."""
  if type(prompt) is str and type(completion) is str:
    example = _of_texts(tokenizer, prompt, completion)
  else:
    example = _of_messages(tokenizer, prompt, completion, fields)
  if not example.is_trained[1:].any():
    raise ValueError("It has no token of the assistant's to train on.")
  return example


def conversation(
  tokenizer: Tokenizer, messages: Any, fields: Fields, awaits_reply: bool
) -> Conversation:
  """Messages, with the tools and the template's arguments of their record."""
  tools = _parsed(fields, 'tools') or None
  arguments = _parsed(fields, 'chat_template_kwargs') or {}
  if not isinstance(arguments, dict):
    raise ValueError('"chat_template_kwargs" must be an object.')
  arguments = {'strftime_now': _TODAY.strftime} | arguments
  return Conversation(tokenizer, messages, awaits_reply, tools, arguments)


def _of_messages(
  tokenizer: Tokenizer, prompt: Any, completion: Any, fields: Fields
) -> Example:
  if not (isinstance(prompt, list) and isinstance(completion, list)):
    raise ValueError('Expected lists of messages, or two texts.')
  messages = [*prompt, *completion]
  whole = conversation(tokenizer, messages, fields, False)
  is_wanted = [
    i >= len(prompt) and each.get('weight') != 0
    for i, each in enumerate(messages)
    if each['role'] == 'assistant'
  ]
  spans = itertools.compress(whole.replies(), is_wanted)
  return Example(*whole.encode(list(spans)))


def _without_nulls(value: Any) -> Any:
  if isinstance(value, dict):
    return {k: _without_nulls(v) for k, v in value.items() if v is not None}
  return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _of_texts(tokenizer: Tokenizer, prompt: str, completion: str) -> Example:
  """No template applies. They are encoded as one text, as a model reads it."""
  if tokenizer.end_token is None:
    raise ValueError(
      'A completion needs an end token, and the tokenizer has none.'
    )
  text = prompt + completion
  ids, is_trained = tokenizer.encode_chat(
    text, [(len(prompt), len(text))], None
  )
  prefix = list(tokenizer.conventions.prefix)
  before = [] if ids[: len(prefix)].tolist() == prefix else prefix
  after = (
    [] if ids[-1:].tolist() == [tokenizer.end_token] else [tokenizer.end_token]
  )
  return Example(
    np.array([*before, *ids, *after], np.int32),
    np.array([False] * len(before) + [*is_trained] + [True] * len(after), bool),
  )


def _parsed(fields: Fields, name: str) -> Any:
  """A field, which may be JSON in a string, as a CSV file must have it."""
  if not isinstance(value := fields.get(name), str):
    return value
  try:
    return json.loads(value) if value else None
  except (ValueError, RecursionError):
    raise ValueError(f'"{name}" is not JSON: {value!r:.40}') from None


def read_splits(
  data: data_source.Names,
  splits: tuple[str, str],
  encoded: Callable[[Record], T],
  most: int,
  names: tuple[str, str, str],
) -> list[list[T]]:
  """The training and the held-out records that have at most so many tokens.

  Args:
    data: As `Source` takes it.
    splits: For training, and for evaluation.
    encoded: Gives a list of things that have `ids`.
    most: The limit on their sum.
    names: For messages: the caller's, that of its limit, and that of a record.
  """
  caller, limit, kind = names
  training = data_source.Source(data, splits[0])
  sources = training, training.with_split(splits[1])
  stream_inputs.require_disjoint(*sources)

  def read(source: data_source.Source) -> list[T]:
    if not (every := list(map(encoded, source.records()))):
      raise ValueError(
        f'The split {source.split!r} has no {kind}. With little data, give '
        f"{caller} splits such as 'train[:-2]' and 'train[-2:]'."
      )
    kept = [each for each in every if packing.size(each) <= most]
    left_out = (
      f'In {source.split!r}, {len(every) - len(kept)} of {len(every)} '
      f'{kind}s have more than {most} tokens'
    )
    if 2 * len(kept) < len(every):
      raise ValueError(f'{left_out}. Raise {caller}.{limit}.')
    if len(kept) < len(every):
      _log.warning('%s, and are left out.', left_out)
    return kept

  return list(map(read, sources))


def tokenizer_with(
  tokenizer: tokenizers.Source, template: str | os.PathLike[str] | None
) -> Tokenizer:
  """A tokenizer, with the chat template in a file if one is named."""
  loaded = tokenizers.load(tokenizer)
  if template is None:
    return loaded
  return loaded.with_chat_template(saved.local(template).read_text('utf-8-sig'))


def end_of_turn(tokenizer: Tokenizer) -> int | None:
  """The id at which a run, and any export of it, is to end a reply."""
  stops: list[int | str] = []
  with contextlib.suppress(ValueError):  # Texts need no template.
    stops = Conversation(tokenizer, [{'role': 'user', 'content': ''}]).stops()
  return next((x for x in stops if isinstance(x, int)), tokenizer.end_token)


@configurable
def chat_inputs(
  data: data_source.Names = (),
  split: str = 'train[:95%]',
  eval_split: str = 'train[95%:]',
  tokenizer: tokenizers.Source = 'byte',
  template: str | os.PathLike[str] | None = None,
  batch_size: int = 4,
  length: int = 1024,
  seed: int = 0,
) -> TokenInputs:
  """Reads conversations into memory, and returns `Inputs` to fine-tune on them.

  A batch is `Packed`, [batch_size, length], with whole conversations in each
  row. The assistant's tokens have weight 1, and the others 0.

  Args:
    data: A name or names, as `Source` takes them. docs/chat.md has the fields.
    split: The split to train on.
    eval_split: The split to evaluate on. It must share no record with `split`.
    tokenizer: With `--init-from`, it is the model's.
    template: A Jinja file, in place of the tokenizer's chat template.
    batch_size: The rows in a batch, over all devices.
    length: The tokens in a row. Longer conversations are left out and counted
      in the log. If that is over half of a split, it is refused.
    seed: Sets the order of the rows in each epoch.
  """
  limits.require_batch(batch_size, length, min_length=2)
  loaded = tokenizer_with(tokenizer, template)
  splits = read_splits(
    data,
    (split, eval_split),
    lambda record: [encode(loaded, record)],
    length,
    ('chat_inputs', 'length', 'conversation'),
  )
  inputs = packing.inputs(splits[0], splits[1], (batch_size, length), seed)
  inputs.tokenizer, inputs.end_token = loaded, end_of_turn(loaded)
  return inputs
