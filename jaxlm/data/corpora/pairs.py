"""Pairs of texts as batches for a translation model."""

import logging
from collections.abc import Sequence

import numpy as np

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.corpora import preparing
from jaxlm.data.inputs import TokenInputs
from jaxlm.data.pipelines import example_steps, stream_inputs
from jaxlm.data.pipelines.buckets import BucketByLength
from jaxlm.data.sources import data_source, records
from jaxlm.data.sources.records import Record

_log = logging.getLogger('jaxlm')


def _encode(
  tokenizer: tokenizers.Tokenizer, record: Record, field: str
) -> np.ndarray:
  text = records.text(record, [field])
  try:
    ids = tokenizer.encode(text).astype(np.int32)
  except ValueError as error:
    raise ValueError(f'{record.place}: {error}') from None
  if not ids.all():
    raise ValueError(
      f'{record.place}: Id 0 is padding, but this tokenizer gives it for '
      f'{text!r:.40}. Use one that keeps it apart, as `jaxlm tokenizer train '
      "--special '<pad>'` does."
    )
  return ids


@configurable
def pair_inputs(
  data: data_source.Names = (),
  fields: Sequence[str] = ('source', 'target'),
  split: str = 'train[:99%]',
  eval_split: str = 'train[99%:]',
  tokenizer: tokenizers.Source = 'byte',
  end_token: int | str | None = None,
  boundaries: Sequence[int] = (16, 32, 64, 128),
  batch_tokens: int = 4096,
  queue_size: int = 16384,
  seed: int = 0,
) -> TokenInputs:
  """Returns `Inputs` for a translation model, from records with two texts.

  A batch is (sources, targets, loss weights), each [rows, boundary] for one of
  `boundaries`, padded with id 0.

  Args:
    data: A name or names, as `Source` takes them.
    fields: The fields of the source text and of the target text.
    split: The split to train on.
    eval_split: The split to evaluate on. It must share no record with `split`.
    tokenizer: For both sides. It must not give id 0, which is padding. A
      pretrained model's may close each source, as T5's does with </s>.
    end_token: An id, or its text, that ends each target; by default the
      tokenizer's.
    boundaries: The buckets' lengths. Longer or empty pairs are left out and
      counted in the log. If that is over half of a split, it is refused.
    batch_tokens: A batch's rows times its bucket's length.
    queue_size: How many neighbouring pairs are shuffled together.
    seed: Sets the order of training.
  """
  loaded = tokenizers.load(tokenizer)
  if not (end := preparing.end_ids(loaded, end_token)) or not end[0]:
    raise ValueError('pair_inputs needs an end_token, other than id 0.')
  if isinstance(fields, str) or len(fields) != 2 or not boundaries:
    raise ValueError(
      'pair_inputs needs two fields and at least one boundary, not '
      f'{fields!r} and {boundaries!r}.'
    )
  limits.require_count('batch_tokens', batch_tokens, limits.MAX_TOKENS)
  for boundary in boundaries:
    limits.require_count('A boundary', boundary, limits.MAX_TOKENS)

  def encode(record: Record) -> tuple[np.ndarray, np.ndarray] | None:
    source, target = (_encode(loaded, record, field) for field in fields)
    pair = np.append(source, loaded.conventions.suffix), np.append(target, end)
    if (
      not len(source) or not len(target) or max(map(len, pair)) > boundaries[-1]
    ):
      return None
    return pair[0].astype(np.int32), pair[1].astype(np.int32)

  def batch(n_devices: int) -> list[example_steps.Step]:
    sizes = [
      max(batch_tokens // b // n_devices, 1) * n_devices for b in boundaries
    ]
    return [
      BucketByLength(boundaries, sizes, [0, 1], 0, True),
      example_steps.AddLossWeights(0),
    ]

  training = data_source.Source(data, split, fields)
  held_out = training.with_split(eval_split)
  inputs = stream_inputs.from_records(
    TokenInputs,
    training,
    held_out,
    encode,
    batch,
    queue_size,
    seed,
    boundaries=[*map(int, boundaries)],
    batch_tokens=batch_tokens,
  )
  # Fail before the slow count below.
  stream_inputs.require_disjoint(training, held_out)
  for each in (training, held_out):
    share, count = stream_inputs.estimate_share(
      each, lambda record: encode(record) is None
    )
    left_out = (
      f'In {each.split!r}, {count} pairs ({share:.0%}) are empty or too long '
      f'for the last bucket, of {boundaries[-1]} tokens'
    )
    if share > 0.5:
      raise ValueError(
        f'{left_out}. Add a longer one to pair_inputs.boundaries, or use a '
        'tokenizer that gives fewer tokens.'
      )
    if share:
      _log.warning('%s, and are left out.', left_out)
  inputs.tokenizer, inputs.end_token = loaded, end[0]
  return inputs
