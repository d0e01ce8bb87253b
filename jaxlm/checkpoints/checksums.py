"""Checksums of JSON objects, and of arrays in blocks of rows.

They are XXH3's 64 bits. CRC-32C takes twice as long, which shows beside a copy
to or from the page cache.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from jaxlm.checkpoints.stored import rows_per_block

KEY = 'xxh3'


def of_bytes(contents: bytes) -> str:
  """Returns the checksum of some bytes, in hexadecimal."""
  return xxh3_64_hexdigest(contents)


def _of_json(fields: Mapping[str, Any]) -> str:
  return of_bytes(json.dumps(fields, sort_keys=True).encode())


def added_to(fields: Mapping[str, Any]) -> dict[str, Any]:
  """A copy of a JSON object, with its checksum as one more field."""
  copy = json.loads(json.dumps(fields))  # As a reader will see it.
  return copy | {KEY: _of_json(copy)}


def verified(fields: Mapping[str, Any]) -> dict[str, Any]:
  """Checks a JSON object's checksum, if it has one, and returns the rest."""
  rest = {name: value for name, value in fields.items() if name != KEY}
  if KEY in fields and fields[KEY] != _of_json(rest):
    raise ValueError('its JSON does not match its checksum')
  return rest


class Blocks(NamedTuple):
  """An array's checksums: one for every `n_rows` along its first axis."""

  n_rows: int
  values: Sequence[str]

  @classmethod
  def of(cls, array: np.ndarray, n_rows: int | None = None) -> 'Blocks':
    """Computes the checksums of a C-contiguous array. A scalar is one row."""
    array = np.atleast_1d(array)
    n_rows = n_rows or rows_per_block(len(array), array.nbytes)
    blocks = (array[i : i + n_rows] for i in range(0, len(array), n_rows))
    return cls(
      n_rows, [xxh3_64_hexdigest(b.ravel().view(np.uint8)) for b in blocks]
    )

  def read(
    self, rows: Callable[[int, int], np.ndarray], start: int, end: int
  ) -> np.ndarray | None:
    """`rows(start, end)`, or None if a block that holds them is damaged."""
    first, last = start // self.n_rows, -(-end // self.n_rows)
    offset = first * self.n_rows
    whole = rows(offset, last * self.n_rows)
    if Blocks.of(whole, self.n_rows).values != self.values[first:last]:
      return None
    return whole[start - offset : end - offset]
