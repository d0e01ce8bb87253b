"""Copying and addition: small tasks that need attention and positions to work.

Batches are (inputs, targets, loss weights), padded with 0 to a multiple of
`pad_to_multiple`. Batch i depends on `seed` and i alone.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.inputs import Inputs

Batch = tuple[np.ndarray, ...]
Rows = Sequence[Sequence[int]] | np.ndarray
Sampler = Callable[[np.random.Generator], tuple[Rows, Rows, Rows]]


class _BatchIterator(Iterator[Batch]):
  """Endless random batches. Its state is the number of the next one."""

  def __init__(self, draw: Sampler, multiple: int, seed: list[int]) -> None:
    self._draw, self._multiple, self._seed = draw, multiple, seed
    self._index = 0

  def __next__(self) -> Batch:
    rng = np.random.default_rng([*self._seed, self._index])
    self._index += 1
    inputs, targets, weights = map(self._padded, self._draw(rng))
    return inputs, targets, weights.astype(np.float32)

  def _padded(self, rows: Rows) -> np.ndarray:
    length = -(-max(map(len, rows)) // self._multiple) * self._multiple
    array = np.zeros((len(rows), length), np.int32)
    for padded, row in zip(array, rows, strict=True):
      padded[: len(row)] = row
    return array

  def get_state(self) -> int:
    return self._index

  def set_state(self, index: int) -> None:
    self._index = index


def _inputs(
  draw: Callable[..., tuple[Rows, Rows, Rows]],
  train: range,
  evaluate: range,
  batch_size: int,
  pad_to_multiple: int,
  seed: int,
) -> Inputs:
  """`draw` makes a batch from a range of lengths and a random generator."""
  if not train or not evaluate or pad_to_multiple < 1:
    raise ValueError(
      'train_length, eval_min_length, eval_max_length and pad_to_multiple must '
      'each leave some length to draw.'
    )
  longest = max(train[-1], evaluate[-1], pad_to_multiple)
  limits.require_batch(batch_size, longest)
  train_draw, eval_draw = (
    functools.partial(draw, n) for n in (train, evaluate)
  )
  return Inputs(
    lambda _: _BatchIterator(train_draw, pad_to_multiple, [seed, 0]),
    lambda _: _BatchIterator(eval_draw, pad_to_multiple, [seed, 1]),
  )


def _require_ids(vocab_size: int, at_least: int) -> None:
  if vocab_size < at_least:
    raise ValueError(f'vocab_size must be at least {at_least}: {vocab_size}.')


@configurable
def sequence_copy_inputs(
  vocab_size: int,
  batch_size: int,
  train_length: int,
  eval_min_length: int,
  eval_max_length: int,
  reverse: bool = False,
  pad_to_multiple: int = 32,
  seed: int = 0,
  train_min_length: int = 1,
) -> Inputs:
  """Returns `Inputs` on which a language model learns to copy a sequence.

  A row is `0 w 0 w`, where w is random ids from 1 to vocab_size - 2, of one
  length in a batch. A batch is (rows, the same rows, loss weights), and only
  the second w has any weight.

  Args:
    vocab_size: The number of ids.
    batch_size: The rows in a batch.
    train_length: In training, w is shorter than this.
    eval_min_length: The least length of w in evaluation.
    eval_max_length: In evaluation, w is shorter than this.
    reverse: Whether the second w is reversed.
    pad_to_multiple: Rows are padded with 0 to a multiple of this.
    seed: Batch i depends on this and on i alone.
    train_min_length: The least length of w in training.
  """
  _require_ids(vocab_size, 3)

  def draw(lengths: range, rng: np.random.Generator) -> tuple[Rows, Rows, Rows]:
    n = rng.choice(lengths)
    word = rng.integers(1, vocab_size - 1, (batch_size, n))
    rows, weights = np.zeros((2, batch_size, 2 * n + 2), np.int32)
    rows[:, 1 : n + 1] = word
    rows[:, n + 2 :] = word[:, ::-1] if reverse else word
    weights[:, n + 2 :] = 1
    return rows, rows, weights

  train = range(train_min_length, train_length)
  evaluate = range(eval_min_length, eval_max_length)
  return _inputs(draw, train, evaluate, batch_size, pad_to_multiple, seed)


@configurable
def simple_sequence_copy_inputs(
  vocab_size: int,
  batch_size: int,
  train_length: int,
  eval_min_length: int,
  eval_max_length: int,
  pad_to_multiple: int = 32,
  seed: int = 0,
) -> Inputs:
  """Returns `Inputs` on which an encoder-decoder learns to copy its source.

  A batch is (sources, the same as targets, loss weights). The ids are random,
  from 1 to vocab_size - 2, and the rows of a batch have one length.

  Args:
    vocab_size: The number of ids.
    batch_size: The rows in a batch.
    train_length: The greatest length in training.
    eval_min_length: The least length in evaluation.
    eval_max_length: The greatest length in evaluation.
    pad_to_multiple: Rows are padded with 0 to a multiple of this.
    seed: Batch i depends on this and on i alone.
  """
  _require_ids(vocab_size, 3)

  def draw(lengths: range, rng: np.random.Generator) -> tuple[Rows, Rows, Rows]:
    word = rng.integers(1, vocab_size - 1, (batch_size, rng.choice(lengths)))
    return word, word, np.ones_like(word)

  train = range(1, train_length + 1)
  evaluate = range(max(eval_min_length, 1), eval_max_length + 1)
  return _inputs(draw, train, evaluate, batch_size, pad_to_multiple, seed)


@configurable
def addition_inputs(
  vocab_size: int,
  batch_size: int,
  train_length: int,
  eval_min_length: int,
  eval_max_length: int,
  pad_to_multiple: int = 32,
  encdec: bool = False,
  seed: int = 0,
) -> Inputs:
  """Returns `Inputs` on which a model learns to add two numbers.

  Numbers are in base b = vocab_size - 3, least significant digit first. Digit d
  has id d + 1, the plus sign b + 1, and a separator S has b + 2. A row is
  `S x + y S sum`. A batch is (rows, the same rows, loss weights), and only the
  sum has any weight.

  Args:
    vocab_size: The number of ids.
    batch_size: The rows in a batch.
    train_length: The greatest length of `x + y` in training.
    eval_min_length: Its least length in evaluation.
    eval_max_length: Its greatest length in evaluation.
    encdec: Whether a batch has `x + y` as its source and the sum as its target.
    pad_to_multiple: Rows are padded with 0 to a multiple of this.
    seed: Batch i depends on this and on i alone.
  """
  _require_ids(vocab_size, 5)
  base = vocab_size - 3

  def number(n_digits: int, rng: np.random.Generator) -> list[int]:
    top = int(rng.integers(n_digits > 1, base))  # No zero in front.
    return [*rng.integers(base, size=n_digits - 1).tolist(), top]

  def example(length: int, rng: np.random.Generator) -> tuple[list[int], ...]:
    n = int(rng.integers(1, length - 1))
    x, y = number(n, rng), number(length - 1 - n, rng)
    rest = sum(d * base**i for z in (x, y) for i, d in enumerate(z))
    total: list[int] = []
    while rest or not total:
      rest, digit = divmod(rest, base)
      total.append(digit + 1)
    problem = [d + 1 for d in (*x, base, *y)]
    if encdec:
      return problem, total, [1] * len(total)
    row = [base + 2, *problem, base + 2, *total]
    return row, row, [0] * (length + 2) + [1] * len(total)

  def draw(lengths: range, rng: np.random.Generator) -> tuple[Rows, Rows, Rows]:
    examples = [
      example(n, rng) for n in rng.choice(lengths, batch_size).tolist()
    ]
    inputs, targets, weights = zip(*examples, strict=True)
    return inputs, targets, weights

  train = range(3, train_length + 1)
  evaluate = range(max(eval_min_length, 3), eval_max_length + 1)
  return _inputs(draw, train, evaluate, batch_size, pad_to_multiple, seed)
