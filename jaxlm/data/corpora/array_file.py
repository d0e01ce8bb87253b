"""Vectors on disk with a CRC-32C for each block, verified as it is read."""

import functools
import pathlib
from typing import Any

import google_crc32c
import numpy as np

BLOCK = 4096  # Bytes: a page, which the system would read whole anyway.


def _checksum_path(path: pathlib.Path) -> pathlib.Path:
  return path.with_suffix('.crc')


def write(path: pathlib.Path) -> None:
  """Writes the checksums of `x.bin` to `x.crc`, as little-endian uint32."""
  with path.open('rb') as file, _checksum_path(path).open('wb') as out:
    while chunk := file.read(256 * BLOCK):
      starts = range(0, len(chunk), BLOCK)
      sums = [google_crc32c.value(chunk[i : i + BLOCK]) for i in starts]
      out.write(np.array(sums, '<u4').tobytes())


def _require_size(path: pathlib.Path, n_bytes: int) -> None:
  if not path.exists() or path.stat().st_size != n_bytes:
    raise ValueError(
      f'{path} is truncated or missing. Copy the folder or prepare it again.'
    )


class ArrayFile:
  """A vector of `size` numbers on disk, verified as parts of it are read."""

  def __init__(
    self, path: pathlib.Path, dtype: str, size: int, has_checksums: bool
  ) -> None:
    self._path, self._dtype = path, np.dtype(dtype)
    n_bytes = size * self._dtype.itemsize
    _require_size(path, n_bytes)
    self._sums: Any = None
    if has_checksums:
      _require_size(_checksum_path(path), -(-n_bytes // BLOCK) * 4)
      self._sums = np.asarray(np.memmap(_checksum_path(path), '<u4', 'r'))

  @functools.cached_property
  def _mapped(self) -> np.ndarray:
    return np.asarray(np.memmap(self._path, self._dtype, 'r'))

  def read(self, start: int, length: int) -> np.ndarray:
    """Returns elements `start` to `start + length`, verified."""
    width = self._dtype.itemsize
    first, skip = divmod(start * width, BLOCK)
    n_blocks = -(-(skip + length * width) // BLOCK)
    # Not from a memory map, whose pages would count as the process's own.
    with open(self._path, 'rb') as file:
      file.seek(first * BLOCK)
      data = file.read(n_blocks * BLOCK)
    for i in range(n_blocks):
      self._verify(first + i, data[i * BLOCK : (i + 1) * BLOCK])
    return np.frombuffer(data, self._dtype, length, skip)

  def between(self, low: int, high: int) -> np.ndarray:
    """Returns the elements in [low, high). The vector must be sorted."""
    return self._mapped[self._search(low, high)]

  def first_at_least(self, low: int) -> int:
    """Returns the first element from `low` up. The vector must be sorted."""
    return int(self._mapped[self._search(low, low).start])

  def _search(self, low: int, high: int) -> slice:
    first, end = self._mapped.searchsorted((low, high)).tolist()
    # A binary search is right if the elements around its result are undamaged.
    left, right = max(min(first, end) - 1, 0), max(first, end)
    n = BLOCK // self._dtype.itemsize
    for i in range(left // n, min(right, len(self._mapped) - 1) // n + 1):
      self._verify(i, self._mapped[i * n : (i + 1) * n].tobytes())
    return slice(first, end)

  def _verify(self, index: int, block: bytes) -> None:
    if self._sums is None:
      return
    if google_crc32c.value(block) != self._sums.item(index):
      raise ValueError(
        f'{self._path} is damaged: the block at byte {index * BLOCK:,} fails '
        'its checksum. Copy the folder or prepare it again.'
      )
