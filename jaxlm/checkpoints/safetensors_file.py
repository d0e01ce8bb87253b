"""One model in one safetensors file."""

import json
import os
import pathlib

import numpy as np
import safetensors
import safetensors.numpy

from jaxlm.checkpoints import saved as common
from jaxlm.checkpoints.saved import Saved

_STATE = 'state:'


def write(path: str | os.PathLike[str], saved: Saved) -> None:
  state = {_STATE + name: value for name, value in dict(saved.state).items()}
  arrays = {
    name: np.asarray(value, order='C')
    for name, value in (dict(saved.weights) | state).items()
  }
  header = {
    'format': common.FORMAT,
    'signature': common.signature_to_json(saved.signature),
  }
  path = pathlib.Path(path).expanduser()
  path.parent.mkdir(parents=True, exist_ok=True)
  with common.replacing(path) as draft:
    draft.touch()
    mode = draft.stat().st_mode  # The library ignores the umask.
    safetensors.numpy.save_file(arrays, draft, {'jaxlm': json.dumps(header)})
    draft.chmod(mode)


def read(path: pathlib.Path) -> Saved:
  try:
    with safetensors.safe_open(path, 'numpy') as file:
      metadata = file.metadata() or {}
      arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
  except safetensors.SafetensorError as error:
    raise ValueError(
      f'{path} is truncated, damaged or not a checkpoint: {error}'
    ) from None
  if 'jaxlm' not in metadata:
    raise ValueError(f'{path} was not written by jaxlm.')
  header = json.loads(metadata['jaxlm'])
  common.require_known_format(header['format'], path)
  state = {
    name.removeprefix(_STATE): arrays.pop(name)
    for name in list(arrays)
    if name.startswith(_STATE)
  }
  return Saved(arrays, state, common.signature_from_json(header['signature']))
