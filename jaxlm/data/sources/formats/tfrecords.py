"""TFRecord and ArrayRecord files of tf.train.Example, without TensorFlow."""

import functools
import gzip
import itertools
import pathlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import google_crc32c
import numpy as np

from jaxlm.data.sources import files
from jaxlm.data.sources.records import Record

MAX_RECORD = 2**30


def _checksum(data: bytes) -> bytes:
  crc = google_crc32c.value(data)
  return struct.pack('<I', ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@functools.cache
def _example() -> Any:
  from tensorflow_datasets.proto import tf_example_pb2

  return tf_example_pb2.Example


def decode(record: bytes) -> dict[str, Any]:
  """Parses a tf.train.Example into its features by name.

  Numbers become vectors. Strings become a list of bytes, or bytes if just one.
  """
  fields = {}
  for name, feature in _example().FromString(record).features.feature.items():
    kind = feature.WhichOneof('kind') or 'bytes_list'
    values = list(getattr(feature, kind).value)
    if kind == 'bytes_list':
      fields[name] = values[0] if len(values) == 1 else values
    else:
      fields[name] = np.array(values, 'i8' if kind == 'int64_list' else 'f4')
  return fields


def write(file: IO[bytes], fields: Mapping[str, Iterable[int]]) -> None:
  """Adds an example of integer features."""
  example = _example()()
  for name, values in fields.items():
    example.features.feature[name].int64_list.value.extend(values)
  record = example.SerializeToString(deterministic=True)
  length = struct.pack('<Q', len(record))
  file.write(length + _checksum(length) + record + _checksum(record))


def frames(path: pathlib.Path, start: int = 0) -> Iterator[bytes]:
  """The records from number `start` on, with their checksums verified."""
  with path.open('rb') as file:
    head = file.read(12)
  # A record's length may happen to begin as gzip does.
  is_gzip = head[:2] == b'\x1f\x8b' and head[8:] != _checksum(head[:8])
  with gzip.open(path) if is_gzip else files.opened(path) as file:
    for number in itertools.count():
      try:
        if not (head := file.read(12)):
          return
        if head[8:] != _checksum(head[:8]):
          raise ValueError('its length fails the checksum')
        if (size := int.from_bytes(head[:8], 'little')) > MAX_RECORD:
          raise ValueError(f'it claims {size} bytes, and the limit is 1 GiB')
        record = file.read(size)
        if file.read(4) != _checksum(record):
          raise ValueError('it fails its checksum')
      except (ValueError, *files.CORRUPTION_ERRORS) as error:
        raise ValueError(
          f'{path}, record {number + 1}, is truncated or corrupt: {error}.'
        ) from None
      if number >= start:
        yield record


def _decoded(record: bytes, path: pathlib.Path, index: int) -> Record:
  place = f'{path}, record {index + 1}'
  try:
    return Record(decode(record), place)
  except ImportError:
    raise
  except Exception:  # Protobuf's DecodeError.
    raise ValueError(f'{place}, is not a tf.train.Example.') from None


def read(path: pathlib.Path, start: int) -> Iterator[Record]:
  """The examples of a TFRecord file, from number `start` on."""
  for index, record in enumerate(frames(path, start), start):
    yield _decoded(record, path, index)


def read_array_record(path: pathlib.Path, start: int) -> Iterator[Record]:
  """The examples of an ArrayRecord file, from number `start` on."""
  import grain

  index = start
  try:
    source = grain.sources.ArrayRecordDataSource(path)
    for index in range(start, len(source)):
      yield _decoded(source[index], path, index)
  except (RuntimeError, IndexError) as error:
    raise ValueError(
      f'{path}, record {index + 1}, is truncated or corrupt: {error}'
    ) from None
