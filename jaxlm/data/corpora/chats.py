"""Conversations as packed batches, for supervised fine-tuning (SFT)."""

import bisect
import collections
import contextlib
import datetime
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.inputs import Packed, TokenInputs
from jaxlm.data.pipelines import stream_inputs
from jaxlm.data.sources import data_source
from jaxlm.data.sources.records import Record
from jaxlm.tokenizers import Conversation, Tokenizer

if TYPE_CHECKING:
  import grain

_log = logging.getLogger('jaxlm')
_PARTS = 'prompt', 'completion'
_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')  # As JSON.
# For a template that prints the date, so that a run resumes on another day.
_TODAY = datetime.datetime(2026, 1, 1)


class Example(NamedTuple):
  """One conversation. Both arrays are [n_tokens]."""

  ids: np.ndarray
  is_trained: np.ndarray


def encode(tokenizer: Tokenizer, record: Record) -> Example:
  """A record with `messages`, or with `prompt` and `completion`."""
  given = _without_nulls(record.fields) if record.has_schema else record.fields
  fields = {k.lower(): v for k, v in given.items() if v is not None}
  try:
    if 'messages' in fields:
      example = _of_messages(tokenizer, [], _parsed(fields, 'messages'), fields)
    elif not fields.keys() >= set(_PARTS):
      raise ValueError(
        'It needs "messages", or "prompt" and "completion", and has only '
        f'{", ".join(fields) or "nulls":.200}.'
      )
    else:
      parts = [fields[name] for name in _PARTS]
      if all(type(x) is str and _MESSAGES.match(x) for x in parts):
        parts = [_parsed(fields, name) for name in _PARTS]
      if all(type(x) is str for x in parts):
        example = _of_texts(tokenizer, parts[0], parts[1])
      else:
        example = _of_messages(tokenizer, parts[0], parts[1], fields)
    if not example.is_trained[1:].any():
      raise ValueError("It has no token of the assistant's to train on.")
  except ValueError as error:
    raise ValueError(f'{record.place}: {error}') from None
  return example


def _of_messages(
  tokenizer: Tokenizer, prompt: Any, completion: Any, fields: dict[str, Any]
) -> Example:
  if not (isinstance(prompt, list) and isinstance(completion, list)):
    raise ValueError('Expected lists of messages, or two texts.')
  messages, tools = [*prompt, *completion], _parsed(fields, 'tools') or None
  arguments = _parsed(fields, 'chat_template_kwargs') or {}
  if not isinstance(arguments, dict):
    raise ValueError('"chat_template_kwargs" must be an object.')
  arguments = {'strftime_now': _TODAY.strftime} | arguments
  conversation = Conversation(tokenizer, messages, False, tools, arguments)
  is_wanted = [
    i >= len(prompt) and each.get('weight') != 0
    for i, each in enumerate(messages)
    if each['role'] == 'assistant'
  ]
  spans = itertools.compress(conversation.replies(), is_wanted)
  return Example(*conversation.encode(list(spans)))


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


def _parsed(fields: dict[str, Any], name: str) -> Any:
  """A field, which may be JSON in a string, as a CSV file must have it."""
  if not isinstance(value := fields.get(name), str):
    return value
  try:
    return json.loads(value) if value else None
  except (ValueError, RecursionError):
    raise ValueError(f'"{name}" is not JSON: {value!r:.40}') from None


def pack(examples: Sequence[Example], length: int) -> list[list[Example]]:
  """Rows of at most `length` tokens, by best-fit decreasing. Nothing is cut."""
  rows: list[list[Example]] = []
  by_room = collections.defaultdict[int, list[list[Example]]](list)
  rooms: list[int] = []  # Sorted, and each that some row has.
  for example in sorted(examples, key=lambda each: -len(each.ids)):
    if (i := bisect.bisect_left(rooms, len(example.ids))) == len(rooms):
      rows.append(row := [])
      room = length
    else:
      row = by_room[room := rooms[i]].pop()
      if not by_room[room]:
        del rooms[i]
    row.append(example)
    if not by_room[room := room - len(example.ids)]:
      bisect.insort(rooms, room)
    by_room[room].append(row)
  return rows


def _batch(rows: Sequence[list[Example]], shape: tuple[int, int]) -> Packed:
  """Padding is a segment of its own, with weight 0."""
  ids, segments = np.zeros((2, *shape), np.int32)
  weights = np.zeros(shape, np.float32)
  for i, row in enumerate(rows):
    end = 0
    for number, example in enumerate(row, 1):
      place = i, slice(end, end := end + len(example.ids))
      ids[place], weights[place] = example
      segments[place] = number
  return Packed(ids, ids, weights, segments)


def _read(
  source: data_source.Source, tokenizer: Tokenizer, length: int
) -> list[Example]:
  """The examples of a split that fit in a row."""
  every = [encode(tokenizer, record) for record in source.records()]
  kept = [each for each in every if len(each.ids) <= length]
  if not every:
    raise ValueError(
      f'The split {source.split!r} has no conversation. With little data, give '
      "chat_inputs splits such as 'train[:-2]' and 'train[-2:]'."
    )
  left_out = (
    f'In {source.split!r}, {len(every) - len(kept)} of {len(every)} '
    f'conversations have more than {length} tokens'
  )
  if 2 * len(kept) < len(every):
    raise ValueError(f'{left_out}. Raise chat_inputs.length.')
  if len(kept) < len(every):
    _log.warning('%s, and are left out.', left_out)
  return kept


def _end_of_turn(tokenizer: Tokenizer) -> int | None:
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
  loaded = tokenizers.load(tokenizer)
  if template is not None:
    loaded = loaded.with_chat_template(
      saved.local(template).read_text('utf-8-sig')
    )
  training = data_source.Source(data, split)
  sources = training, training.with_split(eval_split)
  stream_inputs.require_disjoint(*sources)
  rows, held_out = (pack(_read(x, loaded, length), length) for x in sources)
  shape = batch_size, length

  def train_stream(n_devices: int) -> 'grain.DatasetIterator[Packed]':
    import grain

    endless = (
      grain.MapDataset.source(rows).shuffle(seed).repeat(2**52 // len(rows))
    )
    batches = endless.batch(batch_size, batch_fn=lambda x: _batch(x, shape))
    return iter(batches.to_iter_dataset(grain.ReadOptions(0, 0)))

  def eval_stream(n_devices: int) -> 'grain.MapDataset[Packed]':
    import grain

    # Packing has sorted them by length, and the first batches must be a sample.
    mixed = grain.MapDataset.source(held_out).shuffle(0)
    return mixed.batch(batch_size, batch_fn=lambda x: _batch(x, shape))

  digest = hashlib.sha256()
  for row in (*rows, *held_out):
    digest.update(b''.join(x.tobytes() for example in row for x in example))
  inputs = TokenInputs(train_stream, eval_stream)
  inputs.tokenizer, inputs.end_token = loaded, _end_of_turn(loaded)
  inputs.identity = {
    'conversations': digest.hexdigest()[:16],
    'batch_size': batch_size,
    'length': length,
    'seed': seed,
  }
  return inputs
