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
) -> Any:
  """Pads with zeros: to the longest, or so that few shapes occur."""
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
  """Batches examples by the first boundary that holds them.

  One more batch size is for those that none holds. When the data end, the
  batches that are left are smaller.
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
  """Pads each batch to its longest example. The last one may be smaller."""
  return BucketByLength([], [batch_size], None, 0, False)
