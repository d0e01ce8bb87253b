"""TensorFlow's checkpoints."""

import functools
import pathlib
import re

import numpy as np

from jaxlm import extras
from jaxlm.checkpoints.stored import Stored


def find(path: pathlib.Path) -> pathlib.Path | None:
  """The prefix of the checkpoint that a folder, prefix or .index file means."""
  if not path.is_dir():
    prefix = path.with_name(path.name.removesuffix('.index'))
    return prefix if pathlib.Path(f'{prefix}.index').is_file() else None
  prefixes = [index.with_suffix('') for index in path.glob('*.index')]
  if len(prefixes) > 1 and (path / 'checkpoint').is_file():
    # It may name a folder of the machine that wrote it.
    state = (path / 'checkpoint').read_text('utf-8-sig')
    latest = re.findall(r'(?m)^model_checkpoint_path: "(?:.*/)?(.*)"', state)
    prefixes = [p for p in prefixes if p.name in latest] or prefixes
  if len(prefixes) > 1:
    raise ValueError(
      f'{path} has several checkpoints; name one, such as {max(prefixes)}.'
    )
  return prefixes[0] if prefixes else None


def tensors(prefix: pathlib.Path) -> dict[str, Stored]:
  """Returns a checkpoint's variables by name, as lazy arrays."""
  tf = extras.require('tensorflow')

  def damaged(error: Exception) -> ValueError:
    return ValueError(f'{prefix} is truncated or damaged: {error}')

  try:
    reader = tf.train.load_checkpoint(str(prefix))
    dtypes = reader.get_variable_to_dtype_map()
  except (tf.errors.OpError, RuntimeError, IndexError) as error:
    raise damaged(error) from None

  def rows(name: str, start: int, end: int) -> np.ndarray:
    try:
      return reader.get_tensor(name)[start:end]
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
      raise damaged(error) from None

  found = {
    name: Stored(
      tuple(shape),
      np.dtype(dtypes[name].as_numpy_dtype),
      functools.partial(rows, name),
      by_rows=False,
    )
    for name, shape in reader.get_variable_to_shape_map().items()
  }
  held = sum(f.stat().st_size for f in prefix.parent.glob('*.data-*'))
  if sum(t.size * t.dtype.itemsize for t in found.values()) > held:
    raise damaged(ValueError('its index claims more data than it holds.'))
  return found
