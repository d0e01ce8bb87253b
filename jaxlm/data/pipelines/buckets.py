"""Trax's steps from examples to padded batches."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.pipelines.example_steps import Step, as_step, length_of
from jaxlm.shapes import power_of_two


def _stack(
  arrays: Sequence[np.ndarray], boundary: int | None, strict: bool
) -> np.ndarray:
  """Stacks arrays on a new first axis, padding with zeros to the largest.

  With a `boundary`, the first axis is padded further, so that few shapes occur.
  """
  shape = np.max([x.shape for x in arrays], axis=0).astype(int).tolist()
  if shape and boundary is not None:
    power = power_of_two(shape[0])
    if strict:
      shape[0] = max(-(-shape[0] // boundary), 1) * boundary
    else:
      shape[0] = power if 2 * shape[0] < boundary else max(shape[0], boundary)
  batch: Any = np.zeros(
    (len(arrays), *shape), np.result_type(*{x.dtype for x in arrays})
  )
  for i, x in enumerate(arrays):
    batch[(i, *(slice(n) for n in x.shape))] = x
  return batch


@configurable
def BucketByLength(
  boundaries: Sequence[int],
  batch_sizes: Sequence[int],
  length_keys: Sequence[int] | None = None,
  length_axis: int = 0,
  strict_pad_on_len: bool = False,
) -> Step:
  """A step that batches examples of similar length, and pads them with zeros.

  Each item of an example, [length, ...], becomes [batch, padded length, ...].
  When the data end, the remaining batches are smaller.

  Args:
    boundaries: Rising lengths. An example goes to the first that holds it.
    batch_sizes: One for each boundary, and one more for longer examples.
    length_keys: An example's length is that of the longest of these items; by
      default, items 0 and 1.
    length_axis: The axis of an item that has its length.
    strict_pad_on_len: Whether every item is padded to a multiple of its
      bucket's boundary. Otherwise one under half of it is padded to a power of
      two.
  """
  lengths, extra = [*boundaries, None], len(batch_sizes) - len(boundaries)
  if (
    list(boundaries) != sorted(boundaries) or extra < 0 or not len(batch_sizes)
  ):
    raise ValueError(
      'Expected rising boundaries, and a batch size for each; got '
      f'{boundaries} and {batch_sizes}.'
    )
  for size, length in zip(batch_sizes, lengths, strict=False):
    # Only strict padding is sure to reach the boundary.
    limits.require_batch(size, (strict_pad_on_len and length) or 1)

  def choose(example: Any) -> int:
    if not isinstance(example, tuple | list):
      raise ValueError(f'Batches are made of tuples, not of {example!r:.60}')
    n = length_of(example, length_keys, length_axis) if boundaries else 0
    if (i := bisect.bisect_left(boundaries, n)) == len(batch_sizes):
      raise ValueError(f'No bucket has a batch size for an example of {n}.')
    return i

  def join(bucket: tuple[int, list[Any]]) -> tuple[np.ndarray, ...]:
    items = zip(*bucket[1], strict=True)
    return tuple(
      _stack(x, lengths[bucket[0]], strict_pad_on_len) for x in items
    )

  def batch(examples: Any) -> Any:
    from jaxlm.data.pipelines import iterators

    return iterators.Buckets(examples, choose, batch_sizes).map(join)

  return as_step(batch)


@configurable
def Batch(batch_size: int) -> Step:
  """A step that stacks `batch_size` examples, padded with zeros to the longest.

  The last batch may be smaller.
  """
  return BucketByLength([], [batch_size], None, 0, False)
