"""What `torch.save` wrote, in either container, read without PyTorch."""

import functools
import math
import mmap
import pathlib
import struct
import zipfile
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlm.checkpoints.formats import pickles
from jaxlm.checkpoints.stored import Stored

_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
  'Double': 'float64',
  'Float': 'float32',
  'Half': 'float16',
  'BFloat16': 'bfloat16',
  'Long': 'int64',
  'Int': 'int32',
  'Short': 'int16',
  'Char': 'int8',
  'Byte': 'uint8',
  'Bool': 'bool',
}


class _Storage(NamedTuple):
  key: str
  dtype: np.dtype
  size: int  # In elements.


class _Reader:
  """Makes a `Stored` of each tensor, and then finds where its data lie."""

  def __init__(self, path: pathlib.Path, data: mmap.mmap) -> None:
    self._path, self._data = path, data
    self._storages: dict[str, _Storage] = {}
    self._starts: dict[str, int] = {}

  def read_zip(self) -> Any:
    with zipfile.ZipFile(self._path) as archive:
      entries = {e.filename.partition('/')[2]: e for e in archive.infolist()}
    if 'byteorder' in entries:
      self._seek(entries['byteorder'], 3)
      _require(self._data.read(3) != b'big', 'it is big-endian')
    self._seek(entries['data.pkl'], 0)
    contents = self._unpickle()
    for key, storage in self._storages.items():
      self._seek(entries[f'data/{key}'], storage.size * storage.dtype.itemsize)
      self._claim(storage)
    return contents

  def read_legacy(self) -> Any:
    _require(self._unpickle() == _MAGIC, 'it does not begin as one does')
    _, system, contents, keys = (self._unpickle() for _ in range(4))
    _require(system['little_endian'], 'it is big-endian')
    _require(set(keys) == set(self._storages), 'it lacks some of its data')
    for key in keys:
      [size] = struct.unpack('<q', self._data.read(8))
      _require(size == self._storages[key].size, f'storage {key} has two sizes')
      self._claim(self._storages[key])
    return contents

  def _seek(self, entry: zipfile.ZipInfo, n_bytes: int) -> None:
    """Goes to an entry's data, which lie after a header of varying length."""
    name = entry.filename
    _require(not entry.compress_type, f'{name} is compressed')
    _require(n_bytes <= entry.file_size, f'{name} is shorter than it claims')
    lengths = struct.unpack_from('<HH', self._data, entry.header_offset + 26)
    self._data.seek(entry.header_offset + 30 + sum(lengths))

  def _claim(self, storage: _Storage) -> None:
    start = self._starts[storage.key] = self._data.tell()
    end = start + storage.size * storage.dtype.itemsize
    _require(end <= len(self._data), 'it claims more data than it holds')
    self._data.seek(end)

  def _unpickle(self) -> Any:
    allowed = {f'torch.{name}Storage': dtype for name, dtype in _DTYPES.items()}
    builders = {
      'torch._utils._rebuild_tensor': self._tensor,
      'torch._utils._rebuild_tensor_v2': self._tensor,
      'torch._utils._rebuild_tensor_v3': lambda *args: _unreadable(()),
      'torch._utils._rebuild_parameter': lambda tensor, *_: tensor,
    }
    return pickles.load(self._data, allowed | builders, self._storage)

  def _storage(self, identity: Any) -> _Storage:
    _, dtype, key, _, size, *view = identity
    # Only tensors of the rarer types have untyped storage; they are not read.
    dtype = jnp.dtype(dtype if dtype in _DTYPES.values() else 'uint8')
    _require(_are_counts(size) and not any(view), 'it has a malformed storage')
    storage = _Storage(key, dtype, size)
    _require(
      self._storages.setdefault(key, storage) == storage,
      f'storage {key} has two sizes',
    )
    return storage

  def _tensor(
    self, storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any
  ) -> Stored:
    shape, strides = tuple(shape), tuple(strides)
    _require(
      isinstance(storage, _Storage)
      and len(shape) <= 32
      and _are_counts(offset, *shape, *strides),
      'it has a malformed tensor',
    )
    span = _span(shape, strides)
    _require(
      offset + span <= storage.size or not span,
      'a tensor claims more data than its storage holds',
    )
    # An expanded view could turn a few bytes into any amount of memory.
    if math.prod(shape) > span:
      return _unreadable(shape)
    rows = functools.partial(self._rows, storage, offset, shape, strides)
    by_rows = list(strides) == sorted(strides, reverse=True)
    return Stored(shape, storage.dtype, rows, by_rows=by_rows)

  def _rows(
    self, storage: _Storage, offset: int, shape: Any, strides: Any, *rows: int
  ) -> np.ndarray:
    (start, end), dtype = rows, storage.dtype
    shape, offset = (end - start, *shape[1:]), offset + start * strides[0]
    first = self._starts[storage.key] + offset * dtype.itemsize
    flat = np.fromfile(self._path, dtype, _span(shape, strides), offset=first)
    steps = [n * dtype.itemsize for n in strides]
    return np.ndarray(shape, dtype, flat.view(np.uint8), 0, steps)


def _unreadable(shape: tuple[int, ...]) -> Stored:
  """Keeps a tensor's place, with the dtype `void`, for an error to name it."""
  return Stored(shape, np.dtype('V'), lambda start, end: np.empty(0))


def _span(shape: Any, strides: Any) -> int:
  """How many elements lie from a tensor's first to its last."""
  last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
  return last + 1 if all(shape) else 0


def _are_counts(*values: Any) -> bool:
  return all(type(n) is int and 0 <= n < 2**56 for n in values)


def _require(holds: Any, message: str) -> None:
  if not holds:
    raise ValueError(message)


def read(path: pathlib.Path) -> Any:
  """The saved object. Tensors are `Stored`, and other classes `Inert`."""
  with path.open('rb') as file:
    try:
      with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        reader = _Reader(path, data)
        return reader.read_zip() if data[:2] == b'PK' else reader.read_legacy()
    except Exception as error:  # A damaged pickle can fail in any way.
      cause = f'it lacks {error}' if isinstance(error, KeyError) else error
      raise ValueError(
        f'{path} is truncated, damaged or not a PyTorch file: {cause}'
      ) from None


def tensors(contents: Any, path: pathlib.Path) -> dict[str, Stored]:
  """The tensors in dictionaries, however nested, by their dotted names."""
  found, seen = {}, set()
  pending = [('', contents)]
  while pending:
    name, value = pending.pop()
    _require(len(name) < 1000, f'{path} nests its tensors too deeply.')
    if isinstance(value, Stored):
      found[name[1:]] = value
    elif isinstance(value, dict) and id(value) not in seen:
      seen.add(id(value))
      items = reversed(dict.items(value))
      pending += [(f'{name}.{k}', v) for k, v in items if isinstance(k, str)]
  return found
