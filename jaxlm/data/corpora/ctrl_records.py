"""CTRL's fine-tuning records: rows that each open with a control code."""

import itertools
import logging
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data.inputs import TokenInputs
from jaxlm.data.pipelines import stream_inputs
from jaxlm.data.pipelines.buckets import Batch
from jaxlm.data.sources import data_source
from jaxlm.data.sources.records import Record, field

_log = logging.getLogger('jaxlm')


def records(
  documents: Iterable[np.ndarray], code: int, length: int, unknown: int | None
) -> Iterator[dict[str, list[int]]]:
  """Cuts documents into CTRL's records of `length` inputs and outputs.

  The inputs are `code` and then all outputs but the last. A record's last
  output is the next one's first. The short tail is left out, and so are records
  with two `unknown` tokens.
  """
  tokens = itertools.chain.from_iterable(ids.tolist() for ids in documents)
  row = list(itertools.islice(tokens, length))
  n_rows = n_kept = 0
  while len(row) == length:
    n_rows += 1
    if row.count(unknown) < 2:
      n_kept += 1
      yield {'input': [code, *row[:-1]], 'output': row}
    row = [row[-1], *itertools.islice(tokens, length - 1)]
  if n_kept < n_rows:
    _log.warning(
      f'{n_rows - n_kept:,} of {n_rows:,} records have two unknown tokens or '
      'more, and are left out.'
    )


def _row(record: Record) -> tuple[np.ndarray, ...]:
  """The code and the targets as one row, which the model shifts itself."""
  inputs, targets = (np.asarray(field(record, k)) for k in ('input', 'output'))
  if any(x.ndim != 1 or x.dtype.kind != 'i' for x in (inputs, targets)):
    raise ValueError(f"{record.place}: 'input' and 'output' must list ids.")
  if (
    len(inputs) != len(targets)
    or not targets.size
    or not np.array_equal(inputs[1:], targets[:-1])
  ):
    raise ValueError(
      f"{record.place}: 'output' is not 'input' moved on by one."
    )
  row = np.append(inputs[0], targets).astype(np.int32)
  return row, row, (np.arange(len(row)) > 0).astype(np.float32)


@configurable
def record_inputs(
  data: data_source.Names = (),
  split: str = 'train[:95%]',
  eval_split: str = 'train[95%:]',
  tokenizer: tokenizers.Source | None = None,
  batch_size: int = 4,
  queue_size: int = 16384,
  seed: int = 0,
) -> TokenInputs:
  """Returns `Inputs` from CTRL's TFRecords, with features `input` and `output`.

  A batch is (ids, the same ids, loss weights), each [batch_size, 1 + length]
  for records of any one length. A row starts with its control code, of weight
  0.

  Args:
    data: A name or names, as `Source` takes them.
    split: The split to train on.
    eval_split: The split to evaluate on. It must share no record with `split`.
    tokenizer: The one that made them, to store with the run.
    batch_size: The rows in a batch.
    queue_size: How many neighbouring records are shuffled together.
    seed: Sets the order of training.
  """
  if tokenizer is None:
    raise ValueError('Give the tokenizer of the records, as --tokenizer.')
  batch, training = Batch(batch_size), data_source.Source(data, split)
  inputs = stream_inputs.from_records(
    TokenInputs,
    training,
    training.with_split(eval_split),
    _row,
    lambda _: batch,
    queue_size,
    seed,
    batch_size=batch_size,
  )
  inputs.tokenizer = tokenizers.load(tokenizer)
  codes = {int(_row(record)[0][0]) for record in training.records()}
  inputs.control_codes = sorted(codes)
  return inputs
