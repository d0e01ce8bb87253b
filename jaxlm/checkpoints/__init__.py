"""Reading and writing weights. Reading never runs code from a file.

`runs` has the folder of a training run, and formats/ a module for each kind of
file. `read` opens any checkpoint of a jaxlm or Trax model.
"""

import os

from jaxlm.checkpoints import runs
from jaxlm.checkpoints.formats import safetensors_file, trax_pickle
from jaxlm.checkpoints.saved import Saved, location
from jaxlm.checkpoints.stored import Stored

write_file = safetensors_file.write


def read(path: str | os.PathLike[str]) -> Saved:
  """Opens a run folder, a safetensors file or a Trax checkpoint."""
  path = location(path)
  if found := runs.find(path):
    run, label = found
    return run.read(label)
  if path.is_dir():
    if not (path / 'model.pkl.gz').exists():
      raise FileNotFoundError(f'The folder {path} holds no checkpoint.')
    path /= 'model.pkl.gz'
  with path.open('rb') as file:
    is_gzip = file.read(2) == b'\x1f\x8b'
  return (trax_pickle if is_gzip else safetensors_file).read(path)
