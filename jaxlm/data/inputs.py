"""The streams of batches that an experiment trains and evaluates on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jax import Array

from jaxlm.shapes import ShapeDtype
from jaxlm.tokenizers import Tokenizer

# On the host, on a device, or only described, as for planning.
ArrayT = TypeVar('ArrayT', bound=np.ndarray | Array | ShapeDtype)

# From the number of devices to batches. A batch is whatever the model and its
# loss take: usually a tuple of arrays, with the batch axis first.
Stream = Callable[[int], Iterable[Any]]


class Packed(NamedTuple, Generic[ArrayT]):
  """A batch of packed rows, each of which holds several separate documents.

  A trainer passes `segments` to the model, so that no token sees another
  document and each document's positions start at 0.

  Attributes:
    inputs: Token ids, [batch, length].
    targets: Token ids, [batch, length].
    weights: Each target's weight in the loss, [batch, length]; 0 for padding.
    segments: Integers, [batch, length], that change where a document begins.
  """

  inputs: ArrayT
  targets: ArrayT
  weights: ArrayT
  segments: ArrayT


def has_extras(batch: Any) -> bool:
  """Whether a batch is (inputs, targets, weights, {name: array})."""
  is_four = isinstance(batch, tuple | list) and len(batch) == 4
  return is_four and isinstance(batch[3], Mapping)


def with_extras(batch: Any, **extras: Any) -> tuple[Any, ...]:
  """A batch with these extras, after any that it has, such as its segments."""
  if isinstance(batch, Packed):
    return *batch[:3], {'segments': batch.segments, **extras}
  return *batch[:3], {**(batch[3] if has_extras(batch) else {}), **extras}


def without_extras(batch: Any) -> Any:
  """A batch that has extras, as a `Packed` one or as its first three items."""
  if not has_extras(batch):
    return batch
  *three, extras = batch
  is_packed = 'segments' in extras
  return Packed._make([*three, extras['segments']]) if is_packed else batch[:3]


class Inputs:
  """The training and evaluation data of an experiment, as `train` takes them.

  Each stream is a function from the number of devices to an iterable of
  batches, such as (inputs, targets, loss weights).

  Args:
    train_stream: For training. It must last for all the steps.
    eval_stream: For evaluation; by default, `train_stream`.
    train_eval_stream: Training data, batched as for evaluation; by default,
      `train_stream`.

  Attributes:
    identity: JSON with hashes and settings of the data. A run stores it, and
      refuses to resume if it has changed.
  """

  identity: Mapping[str, Any] = {}

  def __init__(
    self,
    train_stream: Stream,
    eval_stream: Stream | None = None,
    train_eval_stream: Stream | None = None,
  ) -> None:
    if not callable(train_stream):
      raise ValueError(
        'Inputs takes functions of the number of devices, such as '
        '`lambda _: batches`.'
      )
    self.train_stream = train_stream
    self.eval_stream = eval_stream or train_stream
    self.train_eval_stream = train_eval_stream or train_stream


class TokenInputs(Inputs):
  """`Inputs` for a language model, which also say how their text was tokenized.

  Attributes:
    tokenizer: The one that made the ids. A run stores it.
    end_token: The id that follows each document, if any.
    control_codes: The ids that rows start with, as in CTRL, if any.
    tokens_per_byte: For reporting the loss in bits per byte, if it is known.
  """

  tokenizer: Tokenizer
  end_token: int | None = None
  control_codes: Sequence[int] = ()
  tokens_per_byte: float | None = None
