"""Safetensors files: anybody's, and those that hold one of our models."""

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

from jaxlm.checkpoints import saved as common
from jaxlm.checkpoints.saved import Saved
from jaxlm.checkpoints.stored import Stored

_STATE = 'state:'
_FLOATS = {'F64': 'f8', 'F32': 'f4', 'F16': 'f2', 'BF16': 'bfloat16'}


def write_arrays(
  path: pathlib.Path, arrays: Mapping[str, Any], metadata: dict[str, str]
) -> None:
  arrays = {name: np.asarray(x, order='C') for name, x in arrays.items()}
  with common.replacing(path) as draft:
    draft.touch()
    mode = draft.stat().st_mode  # The library ignores the umask.
    safetensors.numpy.save_file(arrays, draft, metadata)
    draft.chmod(mode)


def write(path: str | os.PathLike[str], saved: Saved) -> None:
  state = {_STATE + name: value for name, value in dict(saved.state).items()}
  header = {
    'format': common.FORMAT,
    'signature': common.signature_to_json(saved.signature),
    'settings': saved.settings,
  }
  write_arrays(
    common.local(path),
    dict(saved.weights) | state,
    {'jaxlm': json.dumps(header)},
  )


def _open(path: pathlib.Path) -> Any:
  try:
    # Mapped pages would stay in memory beside the arrays copied from them.
    return safetensors.safe_open(path, 'numpy', backend='pread')
  except safetensors.SafetensorError as error:
    raise ValueError(
      f'{path} is truncated, damaged or not a checkpoint: {error}'
    ) from None


def tensors(path: pathlib.Path) -> dict[str, Stored]:
  """Those that are not plain floats are given the dtype `void`."""
  # The library vouches for the header, but cannot read a part of a tensor.
  with _open(path) as checked, path.open('rb') as file:
    header = json.loads(file.read(int.from_bytes(file.read(8), 'little')))
    data, names = file.tell(), checked.offset_keys()

  def stored(dtype: str, shape: list[int], data_offsets: list[int]) -> Stored:
    kind, width = jnp.dtype(_FLOATS.get(dtype, 'V')), math.prod(shape[1:])

    def rows(start: int, end: int) -> np.ndarray:
      first = data + data_offsets[0] + start * width * kind.itemsize
      flat = np.fromfile(path, kind, (end - start) * width, offset=first)
      return flat.reshape(end - start, *shape[1:])

    return Stored(tuple(shape), kind, rows)

  keys = 'dtype', 'shape', 'data_offsets'
  return {name: stored(*map(header[name].get, keys)) for name in names}


def read(path: pathlib.Path, lazily: bool = False) -> Saved:
  """If `lazily`, the matrices of floats are `Stored`."""
  with _open(path) as file:
    metadata = file.metadata() or {}
    if 'jaxlm' not in metadata:
      raise ValueError(f'{path} was not written by jaxlm.')
    arrays = {
      name: x
      if lazily and x.shape[1:] and x.dtype.itemsize
      else file.get_tensor(name)
      for name, x in tensors(path).items()
    }
  header = json.loads(metadata['jaxlm'])
  common.require_known_format(header['format'], path)
  state = {
    name.removeprefix(_STATE): arrays.pop(name)
    for name in list(arrays)
    if name.startswith(_STATE)
  }
  signature = common.signature_from_json(header['signature'])
  return Saved(arrays, state, signature, settings=header.get('settings'))
