"""Text as groups of UTF-32 bytes, for a model with no tokenizer."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.inputs import Inputs
from jaxlm.data.pipelines import stream_inputs
from jaxlm.data.pipelines.buckets import Batch
from jaxlm.data.sources import data_source
from jaxlm.data.sources.records import Record

_log = logging.getLogger('jaxlm')


def to_bytes(text: str) -> np.ndarray:
  """Returns a text as big-endian UTF-32: uint8, [4 * len(text)]."""
  return np.frombuffer(text.encode('utf-32-be'), np.uint8)


def to_text(groups: ArrayLike) -> str:
  """Decodes UTF-32 bytes of any shape. An invalid code point becomes U+FFFD."""
  return np.asarray(groups, np.uint8).tobytes().decode('utf-32-be', 'replace')


def _require_group_size(group_size: int) -> None:
  if group_size < 4 or group_size % 4:
    raise ValueError(f'group_size is a multiple of 4, not {group_size}.')


def encode(
  text: str,
  length: int,
  group_size: int,
  binary: bool = True,
  padding_weight: float = 1e-4,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Turns a text into one row of `length` positions, cut or padded with zeros.

  Args:
    text: The text.
    length: The positions in the row.
    group_size: The bytes in a position: a multiple of 4, one character's size.
    binary: Whether the targets are bits, or else bytes divided by 256.
    padding_weight: The loss weight of a position whose input is all zeros.

  Returns:
    inputs: int32, [length, group_size]: the bytes, shifted right one position.
    targets: float32, [length, 8 * group_size], or [length, group_size] if not
      `binary`.
    weights: float32, [length].
  """
  _require_group_size(group_size)
  groups = np.zeros((length + 1, group_size), np.uint8)
  data = to_bytes(text[: length * group_size // 4])
  groups[1:].flat[: len(data)] = data
  inputs, targets = groups[:-1], groups[1:]
  return (
    inputs.astype(np.int32),
    (np.unpackbits(targets, 1) if binary else targets / 256).astype(np.float32),
    np.where(inputs.any(1), 1, padding_weight).astype(np.float32),
  )


@configurable
def byte_group_inputs(
  data: data_source.Names = (),
  fields: str | Sequence[str] = 'text',
  split: str = 'train[:90%]',
  eval_split: str = 'train[90%:]',
  lines: bool = False,
  batch_size: int = 32,
  length: int = 2048,
  group_size: int = 8,
  binary: bool = True,
  padding_weight: float = 1e-4,
  separator: str = '\x1d',
  queue_size: int = 1024,
  seed: int = 0,
) -> Inputs:
  """Inputs for `Llaminate`: a row of UTF-32 bytes for each record.

  A batch is (inputs, targets, loss weights), with the shapes that
  `byte_groups.encode` gives after a batch axis. Longer records are cut, and
  counted in the log.

  Args:
    data: A name or names, as `Source` takes them.
    fields: The fields that make the text of a record.
    split: The split to train on.
    eval_split: The split to evaluate on. It must share no record with `split`.
    lines: Whether each line of a text file is a record. Otherwise the file is
      cut into as many full rows as it takes.
    batch_size: The rows in a batch.
    length: The positions in a row.
    group_size: The bytes in a position, a multiple of 4.
    binary: Whether the targets are bits, or else bytes divided by 256.
    padding_weight: The loss weight of a position whose input is all zeros.
    separator: What stands between fields.
    queue_size: How many neighbouring records are shuffled together.
    seed: Sets the order of training.
  """
  _require_group_size(group_size)
  limits.require_count('length', length, limits.MAX_TOKENS)
  limits.require_batch(batch_size, length * group_size)
  n_characters = length * group_size // 4
  training = data_source.Source(
    data, split, fields, separator, lines or n_characters
  )

  def row(record: Record) -> tuple[np.ndarray, ...]:
    text = training.text(record)
    return encode(text, length, group_size, binary, padding_weight)

  inputs = stream_inputs.from_records(
    Inputs,
    training,
    training.with_split(eval_split),
    row,
    lambda _: Batch(batch_size),
    queue_size,
    seed,
    lines=lines,
    shape=[batch_size, length, group_size],
  )
  share, count = stream_inputs.estimate_share(
    training, lambda record: len(training.text(record)) > n_characters
  )
  if share:
    _log.warning(
      f'In {split!r}, {count} records ({share:.0%}) are cut to the '
      f'{n_characters:,} characters of a row.'
    )
  return inputs
