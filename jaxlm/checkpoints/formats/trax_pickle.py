"""Trax's gzipped pickles, read without Trax and without running their code.

Every name that a pickle may use maps to a stand-in that holds plain data.
NumPy's own constructors stay out of reach, as they can make arrays of objects.
"""

import collections
import gzip
import pathlib
import pickle
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.checkpoints.saved import Saved
from jaxlm.shapes import ShapeDtype

_SCALARS = r'bool_?|u?int(8|16|32|64)|b?float16|float(32|64)'


class _Record:
  """Remembers how the pickle would have built an object."""

  args: tuple[Any, ...] = ()
  state: Any = None

  def __init__(self, *args: Any) -> None:
    self.args = args

  def __setstate__(self, state: Any) -> None:
    self.state = state


class _Dtype(_Record):
  def value(self) -> np.dtype:
    dtype = jnp.dtype(self.args[0])
    if not re.fullmatch(_SCALARS, dtype.name):
      raise ValueError(f'it has an array of {dtype}')
    return dtype.newbyteorder('>') if self.state[1] == '>' else dtype


class _Array(_Record):
  def value(self) -> np.ndarray:
    _, shape, dtype, fortran, data = self.state
    array = np.frombuffer(data, dtype.value())
    return array.reshape(shape, order='F' if fortran else 'C')


class _Signature(_Record):
  def value(self) -> ShapeDtype:
    fields = self.state[1] if isinstance(self.state, tuple) else self.state
    dtype = fields['dtype']
    dtype = dtype.value() if isinstance(dtype, _Dtype) else dtype
    return ShapeDtype(fields['shape'], dtype)


def _array(data: Any, dtype: Any, shape: Any = (), order: str = 'C') -> _Array:
  array = _Array()
  array.state = (1, shape, dtype, order == 'F', data)
  return array


def _jax_array(function: Any, args: Any, state: Any, aval: Any) -> _Array:
  array = _Array()
  array.state = state
  return array


_STAND_INS = {
  'builtins.list': list,
  'collections.defaultdict': collections.defaultdict,
  'jax._src.array._reconstruct_array': _jax_array,
  'jax._src.device_array.reconstruct_device_array': _jax_array,
  'numpy.core.multiarray._reconstruct': _Array,
  'numpy.core.multiarray.scalar': lambda dtype, data: _array(data, dtype),
  'numpy.core.numeric._frombuffer': lambda *args: _array(*args),
  'numpy.dtype': _Dtype,
  'numpy.ndarray': _Record,
  'trax.shapes.ShapeDtype': _Signature,
  'trax.supervised.history.History': _Record,
}


class _Unpickler(pickle.Unpickler):
  def find_class(self, module: str, name: str) -> Any:
    module = module.replace('numpy._core', 'numpy.core')
    numeric = module in ('numpy', 'ml_dtypes', 'jax.numpy')
    if numeric and re.fullmatch(_SCALARS, name):
      return name.rstrip('_')
    if f'{module}.{name}' not in _STAND_INS:
      raise ValueError(f'it names {module}.{name}, which is not allowed')
    return _STAND_INS[f'{module}.{name}']


def _plain(value: Any) -> Any:
  return jax.tree.map(
    lambda x: x.value() if isinstance(x, _Array | _Signature) else x, value
  )


def _read_records(path: pathlib.Path) -> list[np.ndarray]:
  """Reads consecutive .npy records, in which Loop has bfloat16 as uint16."""
  arrays = []
  with gzip.open(path) as file:
    while file.peek(1):
      array = np.lib.format.read_array(file, allow_pickle=False)
      arrays.append(array.view(jnp.bfloat16) if array.dtype == 'u2' else array)
  return arrays


def read(path: pathlib.Path) -> Saved:
  """Reads a Trax `model.pkl.gz`, with any weights file that goes with it."""
  source = path
  try:
    with gzip.open(path) as file:
      contents = _Unpickler(file).load()
      file.read(1)  # Gzip checks its checksum on reaching the end.
    weights = contents['flat_weights']
    state = [np.asarray(x) for x in _plain(contents.get('flat_state', []))]
    signature = _plain(contents.get('input_signature'))
    if isinstance(weights, int):
      stem = path.name.removesuffix('.pkl.gz')
      source = path.with_name(f'{stem}.weights.npy.gz')
      weights = _read_records(source)
    return Saved([np.asarray(x) for x in _plain(weights)], state, signature)
  except FileNotFoundError:
    raise
  except Exception as error:  # A damaged pickle can fail in any way.
    raise ValueError(
      f'{source} is truncated, damaged or not a Trax checkpoint: '
      f'{str(error) or type(error).__name__}'
    ) from None
