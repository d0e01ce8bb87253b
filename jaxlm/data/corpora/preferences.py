"""Pairs of a chosen and a rejected reply as packed batches, for DPO."""

import os
from typing import Any

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.corpora import chats, packing
from jaxlm.data.corpora.packing import Example
from jaxlm.data.inputs import Packed, TokenInputs, with_extras
from jaxlm.data.sources import data_source
from jaxlm.data.sources.records import Record
from jaxlm.tokenizers import Tokenizer

_REPLIES = 'chosen', 'rejected'


def encode(tokenizer: Tokenizer, record: Record) -> list[Example]:
  """A record's `chosen` and `rejected`, each after the prompt."""
  with chats.fields_of(record) as fields:
    chats.require(fields, *_REPLIES)
    replies = [chats.text_or_messages(fields, name) for name in _REPLIES]
    if type(replies[0]) is not type(replies[1]):
      raise ValueError('Expected two lists of messages, or two texts.')
    prompt = 'prompt' in fields and chats.text_or_messages(fields, 'prompt')
    if isinstance(replies[0], list):
      prompt, replies = _as_messages(prompt, replies)
    elif isinstance(prompt, list):
      replies = list(map(chats.as_reply, replies))
    elif prompt is False:
      n = len(os.path.commonprefix(replies))  # noqa: RUF071
      # A space belongs to the token after it.
      prompt = replies[0][:n].rstrip(' ')
      replies = [x[len(prompt) :] for x in replies]
    return [chats.completed(tokenizer, prompt, x, fields) for x in replies]


def _as_messages(prompt: Any, replies: list[Any]) -> tuple[Any, list[Any]]:
  """The prompt and what follows it, if the replies may repeat the prompt."""
  n = 0
  while all(n < len(x) - 1 for x in replies) and replies[0][n] == replies[1][n]:
    n += 1
  shared, rest = replies[0][:n], [x[n:] for x in replies]
  if isinstance(prompt, list):
    return shared if shared[: len(prompt)] == prompt else prompt + shared, rest
  has_question = any(
    isinstance(x, dict) and x.get('role') == 'user' for x in shared
  )
  if prompt and not has_question:
    return [{'role': 'user', 'content': prompt}, *shared], rest
  return shared, rest


def _with_n_pairs(batch: Packed) -> tuple[Any, ...]:
  return with_extras(batch, n_pairs=batch.segments.max(1) // 2)


@configurable
def preference_inputs(
  data: data_source.Names = (),
  split: str = 'train[:95%]',
  eval_split: str = 'train[95%:]',
  tokenizer: tokenizers.Source = 'byte',
  template: str | os.PathLike[str] | None = None,
  batch_size: int = 4,
  length: int = 1024,
  seed: int = 0,
) -> TokenInputs:
  """Reads pairs of replies into memory, and returns `Inputs` for `DPO`.

  A batch is (ids, ids, weights, extras), with whole pairs packed in each row.
  The extra 'segments' numbers a row's replies from 1, each chosen one before
  its rejected one, and 'n_pairs' counts each row's pairs. The arguments are
  those of `chat_inputs`, but `length` has to hold both replies, each with the
  prompt. docs/post-training.md has the fields.
  """
  limits.require_batch(batch_size, length, min_length=4)
  loaded = chats.tokenizer_with(tokenizer, template)
  splits = chats.read_splits(
    data,
    (split, eval_split),
    lambda record: encode(loaded, record),
    length,
    ('preference_inputs', 'length', 'pair'),
  )
  inputs = packing.inputs(
    splits[0], splits[1], (batch_size, length), seed, _with_n_pairs
  )
  inputs.tokenizer, inputs.end_token = loaded, chats.end_of_turn(loaded)
  return inputs
