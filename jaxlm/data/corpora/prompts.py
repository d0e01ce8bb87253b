"""Prompts to complete, with the other fields of their records."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.corpora import chats
from jaxlm.data.sources.records import Record
from jaxlm.tokenizers import ChatPrompt, Tokenizer


class Question(NamedTuple):
  """A record's prompt as `generate` takes it, its ids, and all the fields."""

  prompt: str
  ids: np.ndarray
  fields: dict[str, Any]


def question(tokenizer: Tokenizer, record: Record) -> Question:
  """A record whose 'prompt' is a text, or messages that await a reply."""
  with chats.fields_of(record) as fields:
    chats.require(fields, 'prompt')
    prompt = fields['prompt'] = chats.text_or_messages(fields, 'prompt')
    if isinstance(prompt, str):
      ids = tokenizer.encode(prompt)
    else:
      prompt = ChatPrompt.of(
        chats.conversation(tokenizer, prompt, fields, True)
      )
      ids = prompt.ids
    if not len(ids):
      raise ValueError('Its prompt is empty.')
  # A reward function may name a field as the record has it, or in lower case.
  return Question(prompt, ids, record.fields | fields)


def questions(
  tokenizer: Tokenizer, records: Sequence[Mapping[str, Any] | Question]
) -> list[Question]:
  """`question` for each record that is not one yet."""
  if not records or isinstance(records, str):
    raise ValueError(
      "Expected a list of records, such as [{'prompt': '1+1='}]."
    )
  return [
    x if isinstance(x, Question) else question(tokenizer, _record(x, i))
    for i, x in enumerate(records, 1)
  ]


def _record(fields: Any, number: int) -> Record:
  if not isinstance(fields, Mapping):
    raise ValueError(f'Record {number} is not a dictionary: {fields!r:.40}')
  return Record(dict(fields), f'Record {number}')


def digest(some: Sequence[Question]) -> str:
  """A hash of the ids and the fields."""
  found = hashlib.sha256()
  for each in some:
    found.update(
      each.ids.tobytes() + ascii(sorted(each.fields.items())).encode()
    )
  return found.hexdigest()[:16]
