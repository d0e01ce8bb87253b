"""Arrays that stay in their files until they are wanted."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

_BLOCK = 2**21  # Bytes read at a time.
_ALIGNMENT = 64  # With it, XLA's CPU backend takes an array without a copy.


def rows_per_block(n_rows: int, n_bytes: int) -> int:
  """How many rows of an array of this size are read at a time."""
  return max(n_rows // (n_bytes // _BLOCK + 1), 1)


@dataclasses.dataclass(frozen=True)
class Stored:
  """A lazy array: it stays in its file until `read` or `rows` is called.

  Attributes:
    shape: Its shape.
    dtype: Its dtype in the file.
    rows: Reads rows `start` to `end` of the array as the file lays it out.
    transposed: Whether the file's rows are the array's columns.
    by_rows: Whether reading a few rows costs less than reading all.
  """

  shape: tuple[int, ...]
  dtype: np.dtype
  rows: Callable[[int, int], np.ndarray]
  transposed: bool = False
  by_rows: bool = True

  @property
  def size(self) -> int:
    return math.prod(self.shape)

  def blocks(self) -> list[tuple[int, int]]:
    """Ranges of rows that are each small enough to read at once."""
    n_rows = self.shape[-1 if self.transposed else 0]
    n_bytes = self.size * self.dtype.itemsize if self.by_rows else 0
    step = rows_per_block(n_rows, n_bytes)
    return [(i, min(i + step, n_rows)) for i in range(0, n_rows, step)]

  def read(self, dtype: Any = None) -> np.ndarray:
    """The whole array, made with no second copy of it in memory."""
    dtype = np.dtype(dtype or self.dtype)
    n_bytes = self.size * dtype.itemsize
    memory = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :][:n_bytes]
    array = memory.view(dtype).reshape(self.shape)
    target = array.T if self.transposed else array

    def fill(block: tuple[int, int]) -> None:
      target[slice(*block)] = self.rows(*block)

    # Most of the time goes on page faults and casts, which cores can share.
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      list(pool.map(fill, self.blocks()))
    return array

  def __setstate__(self, state: Any) -> None:
    raise ValueError('a pickle may not change a tensor')
