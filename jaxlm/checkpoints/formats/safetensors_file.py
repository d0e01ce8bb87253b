"""Safetensors files: anybody's, and those that hold one of our models.

A file that jaxlm writes has the checksums of its tensors in its metadata.
"""

import json
import math
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxlm.checkpoints import checksums
from jaxlm.checkpoints import saved as common
from jaxlm.checkpoints.saved import Saved
from jaxlm.checkpoints.stored import Stored

_STATE = 'state:'
_FLOATS = {'F64': 'f8', 'F32': 'f4', 'F16': 'f2', 'BF16': 'bfloat16'}


def write_arrays(
  path: pathlib.Path, arrays: Mapping[str, Any], metadata: dict[str, str]
) -> None:
  """Writes named arrays and their checksums to a file, atomically."""
  arrays = {name: np.asarray(x, order='C') for name, x in arrays.items()}
  sums = {name: checksums.Blocks.of(x) for name, x in arrays.items()}
  metadata = metadata | {checksums.KEY: json.dumps(sums)}
  with common.replacing(path) as temporary:
    temporary.touch()
    mode = temporary.stat().st_mode  # The library ignores the umask.
    try:
      safetensors.numpy.save_file(arrays, temporary, metadata)
    except safetensors.SafetensorError as error:
      raise OSError(f'Could not write {path}. {error}') from None
    temporary.chmod(mode)


def write(path: str | os.PathLike[str], saved: Saved) -> None:
  """Writes a model's weights, state, signature and settings to one file."""
  state = {_STATE + name: value for name, value in dict(saved.state).items()}
  header = {
    'format': common.FORMAT,
    'signature': common.signature_to_json(saved.signature),
    'settings': saved.settings,
    'trained_length': saved.trained_length,
  }
  write_arrays(
    common.local(path),
    dict(saved.weights) | state,
    {'jaxlm': json.dumps(checksums.added_to(header))},
  )


def _open(path: pathlib.Path) -> Any:
  try:
    # Mapped pages would stay in memory beside the arrays copied from them.
    return safetensors.safe_open(common.local(path), 'numpy', backend='pread')
  except safetensors.SafetensorError as error:
    raise ValueError(
      f'{path} is truncated, damaged or not a checkpoint: {error}'
    ) from None


def _damaged(path: pathlib.Path, cause: Any) -> ValueError:
  return ValueError(
    f'{path} is damaged: {cause}. Restore it from a copy, or write it again.'
  )


def _mismatch(path: pathlib.Path, name: str) -> ValueError:
  return _damaged(path, f'{name} does not match its checksum')


def _checksums(path: pathlib.Path, file: Any) -> dict[str, checksums.Blocks]:
  """The checksums of each tensor of an open file, or {} if it has none."""
  if (text := (file.metadata() or {}).get(checksums.KEY)) is None:
    return {}
  try:
    sums = {k: checksums.Blocks(*v) for k, v in json.loads(text).items()}
  except (ValueError, TypeError, AttributeError):
    raise _damaged(path, 'its checksums cannot be read') from None
  if odd := sums.keys() ^ set(file.keys()):
    raise _mismatch(path, min(odd))
  return sums


def tensors(path: pathlib.Path) -> dict[str, Stored]:
  """Returns the tensors of any safetensors file by name, as lazy arrays.

  Those that are not plain floats are given the dtype `void`.
  """
  # The library vouches for the header, but cannot read a part of a tensor.
  with _open(path) as checked, path.open('rb') as file:
    header = json.loads(file.read(int.from_bytes(file.read(8), 'little')))
    data, names = file.tell(), checked.offset_keys()
    sums = _checksums(path, checked)

  def stored(name: str) -> Stored:
    shape, offset = header[name]['shape'], header[name]['data_offsets'][0]
    kind = jnp.dtype(_FLOATS.get(header[name]['dtype'], 'V'))
    width = math.prod(shape[1:])

    def rows(start: int, end: int) -> np.ndarray:
      n_rows = min(end, *shape[:1] or [1]) - start
      first = data + offset + start * width * kind.itemsize
      flat = np.fromfile(path, kind, n_rows * width, offset=first)
      if flat.size < n_rows * width:
        raise _damaged(path, f'it ends within {name}')
      return flat.reshape(n_rows, *shape[1:])

    def verified_rows(start: int, end: int) -> np.ndarray:
      if (found := sums[name].read(rows, start, end)) is None:
        raise _mismatch(path, name)
      return found

    return Stored(tuple(shape), kind, verified_rows if sums else rows)

  return {name: stored(name) for name in names}


def read(path: pathlib.Path, lazily: bool = False) -> Saved:
  """Reads what `write` wrote. If `lazily`, float matrices stay in the file."""
  with _open(path) as file:
    header, sums = _header(path, file), _checksums(path, file)

    def array(name: str, x: Stored) -> Any:
      if lazily and x.shape[1:] and x.dtype.itemsize:
        return x
      whole = file.get_tensor(name)
      if sums and checksums.Blocks.of(whole, sums[name].n_rows) != sums[name]:
        raise _mismatch(path, name)
      return whole

    arrays = {name: array(name, x) for name, x in tensors(path).items()}
  state = {
    name.removeprefix(_STATE): arrays.pop(name)
    for name in list(arrays)
    if name.startswith(_STATE)
  }
  signature = common.signature_from_json(header['signature'])
  settings, length = header.get('settings'), header.get('trained_length')
  return Saved(arrays, state, signature, None, settings, length)


def _header(path: pathlib.Path, file: Any) -> dict[str, Any]:
  if (text := (file.metadata() or {}).get('jaxlm')) is None:
    raise ValueError(f'{path} was not written by jaxlm.')
  try:
    header = json.loads(text)
    # Another format may have another kind of checksum.
    if (version := header['format']) == common.FORMAT:
      header = checksums.verified(header)
  except (ValueError, KeyError, TypeError) as error:
    raise _damaged(path, error) from None
  common.require_known_format(version, path)
  return header
