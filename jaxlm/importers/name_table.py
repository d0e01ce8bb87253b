"""How a checkpoint format names and lays out a model's weights.

An importer reads a table forwards, from tensors to weights, and an export reads
the same table backwards.
"""

import dataclasses
import fnmatch
import functools
import pathlib
import re
from collections.abc import Callable, Collection, Mapping

import jax.numpy as jnp
import numpy as np

from jaxlm.checkpoints import Stored
from jaxlm.core import binding

Shape = tuple[int, ...]
Tensors = Mapping[str, Stored]

_PYTORCH = {
  'kernel': '.weight',
  'scale': '.weight',
  'embedding': '.weight',
  'table': '.weight',
  'bias': '.bias',
}


@dataclasses.dataclass(frozen=True)
class NameTable:
  """Maps the names of our weights to those of a format's tensors.

  Weights that map to one tensor are fused: they lie side by side on its output
  axis, in the model's order. An entry that a model has no use for is harmless.

  Attributes:
    names: From a layer's path to the format's module, with {} for the number of
      the block: {'block_{}.FeedForward.up': 'model.layers.{}.mlp.up_proj'}. An
      entry may also be for one weight, and then gives a whole tensor's name.
    suffixes: What follows a module's name, for each name of a weight in its
      layer. The default is PyTorch's '.weight' and '.bias'.
    untransposed: Globs for the weights whose kernels are stored as ours are,
      [inputs, outputs]. The others are [outputs, inputs], as in PyTorch.
  """

  names: Mapping[str, str]
  suffixes: Mapping[str, str] = dataclasses.field(default_factory=_PYTORCH.copy)
  untransposed: Collection[str] = ()

  def tensor(self, weight: str) -> str:
    """The name of the tensor that holds a weight, such as 'head.kernel'."""
    layer, _, last = weight.rpartition('.')
    if name := self._look_up(weight):
      return name
    if (module := self._look_up(layer)) and last in self.suffixes:
      return module + self.suffixes[last]
    raise ValueError(f'The name table has no tensor for {weight}.')

  def read(
    self, tensors: Tensors, shapes: Mapping[str, Shape], path: pathlib.Path
  ) -> dict[str, Stored]:
    """A lazy view of each weight, once every tensor is accounted for.

    Args:
      tensors: The checkpoint's, by their own names.
      shapes: The model's weights' shapes, by name.
      path: Where errors say that the tensors are.
    """
    groups = self._groups(shapes)
    binding.require_names(tensors, groups, path)
    weights = {}
    for name, group in groups.items():
      found, is_transposed = tensors[name], self._is_transposed(group[0])
      ends = np.cumsum([shapes[weight][-1] for weight in group]).tolist()
      shape = (*shapes[group[0]][:-1], ends[-1])[:: -1 if is_transposed else 1]
      if not jnp.issubdtype(found.dtype, jnp.floating):
        raise ValueError(
          f'{name} in {path} is not a plain array of floats of 16 or more '
          'bits. Quantised checkpoints are not supported.'
        )
      if found.shape != shape:
        raise ValueError(
          f'{name} has shape {found.shape} in {path}, but the model that it '
          f'describes needs {shape}.'
        )
      for weight, start, end in zip(group, [0, *ends], ends, strict=False):
        rows = functools.partial(_part, found, start, end, is_transposed)
        weights[weight] = Stored(
          shapes[weight], found.dtype, rows, is_transposed, found.by_rows
        )
    return weights

  def write(
    self, names: Collection[str], array: Callable[[str], np.ndarray]
  ) -> dict[str, np.ndarray]:
    """The inverse of `read`: the tensors that hold `array(name)` for each."""
    tensors = {}
    for name, group in self._groups(names).items():
      arrays = list(map(array, group))
      whole = np.concatenate(arrays, axis=-1) if arrays[1:] else arrays[0]
      tensors[name] = whole.T if self._is_transposed(group[0]) else whole
    return tensors

  def _look_up(self, path: str) -> str | None:
    if path not in self.names and (
      block := re.fullmatch(r'block_(\d+)(\..*)', path)
    ):
      name = self.names.get('block_{}' + block[2])
      return name and name.format(block[1])
    return self.names.get(path)

  def _groups(self, weights: Collection[str]) -> dict[str, list[str]]:
    """The weights that each tensor holds."""
    groups: dict[str, list[str]] = {}
    for weight in weights:
      groups.setdefault(self.tensor(weight), []).append(weight)
    return groups

  def _is_transposed(self, weight: str) -> bool:
    return weight.endswith('.kernel') and not any(
      fnmatch.fnmatchcase(weight, glob) for glob in self.untransposed
    )


def _part(
  fused: Stored,
  first: int,
  last: int,
  is_transposed: bool,
  start: int,
  end: int,
) -> np.ndarray:
  """Some rows of the part of a tensor that has outputs `first` to `last`."""
  if is_transposed or len(fused.shape) == 1:
    return fused.rows(first + start, first + end)
  return fused.rows(start, end)[..., first:last]
