"""CTRL's fine-tuning records: rows that each open with a control code."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data import batching, sources
from jaxlm.data.buckets import Batch
from jaxlm.data.inputs import TokenInputs
from jaxlm.data.shards import Record


def records(
  documents: Iterable[np.ndarray], code: int, length: int, unknown: int | None
) -> Iterator[dict[str, list[int]]]:
  """Cuts a text as CTRL does: a record's last target is the next one's first.

  The short tail is left out, and so are records with two unknown tokens.
  """
  tokens = itertools.chain.from_iterable(ids.tolist() for ids in documents)
  row = list(itertools.islice(tokens, length))
  while len(row) == length:
    if row.count(unknown) < 2:
      yield {'input': [code, *row[:-1]], 'output': row}
    row = [row[-1], *itertools.islice(tokens, length - 1)]


def _row(record: Record) -> tuple[np.ndarray, ...]:
  """The code and the targets as one row, which the model shifts itself."""
  inputs, targets = (sources.field(record, k) for k in ('input', 'output'))
  if len(targets) < 1 or not np.array_equal(inputs[1:], targets[:-1]):
    raise ValueError(
      f"{record.place}: 'output' is not 'input' moved on by one."
    )
  row = np.append(inputs[0], targets).astype(np.int32)
  return row, row, (np.arange(len(row)) > 0).astype(np.float32)


@configurable
def record_inputs(
  data: Any = (),
  split: str = 'train[:95%]',
  eval_split: str = 'train[95%:]',
  tokenizer: tokenizers.Source | None = None,
  batch_size: int = 4,
  queue_size: int = 16384,
  seed: int = 0,
) -> TokenInputs:
  """Reads TFRecords with the features `input` and `output`, of any length.

  Args:
    data: A name or names, as `Source` takes them.
    split: To train on.
    eval_split: To evaluate on.
    tokenizer: The one that made them, to store with the run.
    batch_size: The rows in a batch.
    queue_size: How many neighbouring records are shuffled together.
    seed: Sets the order of training.
  """
  if tokenizer is None:
    raise ValueError('Give the tokenizer of the records, as --tokenizer.')
  splits = [sources.Source(data, each) for each in (split, eval_split)]
  inputs = batching.of_records(
    TokenInputs,
    splits,
    _row,
    lambda _: Batch(batch_size),
    queue_size,
    seed,
  )
  inputs.tokenizer = tokenizers.load(tokenizer)
  codes = {int(_row(record)[0][0]) for record in splits[0].records()}
  inputs.control_codes = sorted(codes)
  return inputs
