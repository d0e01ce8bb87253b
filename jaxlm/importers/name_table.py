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
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from jaxlm.checkpoints import Stored
from jaxlm.core import binding
from jaxlm.importers.layouts import Layout, Shape, stacked

T = TypeVar('T')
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
  axis, in the table's order. An entry that a model has no use for is harmless.

  Attributes:
    names: From a layer's path to the format's module, with {} for the number of
      the block: {'block_{}.FeedForward.up': 'model.layers.{}.mlp.up_proj'}. An
      entry may also be for one weight, and then gives a whole tensor's name. A
      * in that stands for an expert's number: each has a tensor of its own.
    suffixes: What follows a module's name, for each name of a weight in its
      layer. The default is PyTorch's '.weight' and '.bias'.
    untransposed: Globs for the weights whose kernels are stored as ours are,
      [inputs, outputs]. The others are [outputs, inputs], as in PyTorch.
    by_head: {glob: number of heads}, for fused weights that take turns, head by
      head, instead of lying side by side.
    layouts: {glob: Layout}, for small weights that are stored in another form.
      The first glob that matches counts, and None makes an exception.
    renamed: {pattern: replacement}, which `re.sub` applies in turn to the names
      in a checkpoint. It is for other releases' names.
    unused: Patterns for whole names, once renamed, of tensors to leave out.
  """

  names: Mapping[str, str]
  suffixes: Mapping[str, str] = dataclasses.field(default_factory=_PYTORCH.copy)
  untransposed: Collection[str] = ()
  by_head: Mapping[str, int] = dataclasses.field(default_factory=dict)
  layouts: Mapping[str, Layout | None] = dataclasses.field(default_factory=dict)
  renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
  unused: Collection[str] = ()

  def tensor(self, weight: str) -> str:
    """The name of the tensor that holds a weight, such as 'head.kernel'."""
    return self._look_up(weight)[1]

  def rename(self, name: str) -> str | None:
    """This table's name for a checkpoint's tensor, or None if it is unused."""
    for pattern, replacement in self.renamed.items():
      name = re.sub(pattern, replacement, name)
    return None if any(re.fullmatch(x, name) for x in self.unused) else name

  def columns(
    self, shapes: Mapping[str, Shape]
  ) -> dict[str, dict[str, np.ndarray]]:
    """For each tensor, the weights that it holds and the outputs of each."""
    found = {}
    for name, group in self._groups(shapes).items():
      parts = self._columns(group[0], [shapes[x][-1] for x in group])
      found[name] = dict(zip(group, parts, strict=True))
    return found

  def standard(self, tensors: Tensors, path: pathlib.Path) -> dict[str, Stored]:
    """A checkpoint's tensors by this table's names, less unused and empty."""
    found: dict[str, Stored] = {}
    for given, tensor in tensors.items():
      name = self.rename(given)
      if name in found:
        raise ValueError(f'{path} has {name} under two names.')
      if tensor.size and name is not None:
        found[name] = tensor
    return found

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
    counts = {x: shapes[group[0]][0] for x, group in groups.items() if '*' in x}
    if (most := max(counts.values(), default=0)) > len(tensors):
      raise ValueError(f'{path} has too few tensors for {most} experts.')
    stacks = {x: _numbered(x, counts.get(x, 1)) for x in groups}
    needed = dict.fromkeys(name for stack in stacks.values() for name in stack)
    binding.require_names(tensors, needed, path)

    weights = {}
    for name, group in groups.items():
      first, widths = group[0], [shapes[weight][-1] for weight in group]
      shape = (*shapes[first][:-1], sum(widths))
      if name in counts:
        parts = [_checked(tensors, x, shape[:0:-1], path) for x in stacks[name]]
        found, is_transposed = stacked(parts), False
      elif layout := _matching(self.layouts, first):
        stored = _checked(tensors, name, layout.shape(shape), path)
        found, is_transposed = layout.view(stored, shape), False
      else:
        is_transposed = self._is_transposed(first)
        found = _checked(
          tensors, name, shape[:: -1 if is_transposed else 1], path
        )
      for weight, own in zip(group, self._columns(first, widths), strict=True):
        rows = functools.partial(_part, found, own, is_transposed)
        weights[weight] = Stored(
          shapes[weight], found.dtype, rows, is_transposed, found.by_rows
        )
    return weights

  def write(
    self, names: Collection[str], array: Callable[[str], np.ndarray]
  ) -> dict[str, np.ndarray]:
    """The inverse of `read`: the tensors that hold `array(name)` for each."""
    tensors: dict[str, np.ndarray] = {}
    for name, group in self._groups(names).items():
      first, arrays = group[0], list(map(array, group))
      whole = arrays[0]
      if arrays[1:]:
        columns = self._columns(first, [x.shape[-1] for x in arrays])
        order = np.concatenate(columns).argsort()
        whole = np.concatenate(arrays, axis=-1)[..., order]
      if '*' in name:
        tensors |= zip(_numbered(name, len(whole)), whole.mT, strict=True)
      elif layout := _matching(self.layouts, first):
        tensors[name] = layout.write(whole)
      else:
        tensors[name] = whole.T if self._is_transposed(first) else whole
    return tensors

  def _look_up(self, weight: str) -> tuple[int, str]:
    """The place of a weight's entry in the table, and its tensor's name."""
    layer, _, last = weight.rpartition('.')
    for path, suffix in ((weight, ''), (layer, self.suffixes.get(last))):
      block = re.search(r'\bblock_(\d+)\.', path)
      if block and path not in self.names:
        path = path.replace(block[0], 'block_{}.', 1)
      if path in self.names and suffix is not None:
        name = self.names[path].format(block and block[1])
        return [*self.names].index(path), name + suffix
    raise ValueError(f'The name table has no tensor for {weight}.')

  def _groups(self, weights: Collection[str]) -> dict[str, list[str]]:
    """The weights that each tensor holds."""
    groups: dict[str, list[str]] = {}
    for weight in weights:
      groups.setdefault(self.tensor(weight), []).append(weight)
    return {name: sorted(x, key=self._look_up) for name, x in groups.items()}

  def _columns(self, weight: str, widths: list[int]) -> list[np.ndarray]:
    """Which outputs of a tensor belong to each of the weights that it fuses."""
    n_heads = _matching(self.by_head, weight) or 1
    by_head = np.arange(sum(widths)).reshape(n_heads, -1)
    parts = np.split(by_head, np.cumsum(widths[:-1], dtype=int) // n_heads, 1)
    return [part.ravel() for part in parts]

  def _is_transposed(self, weight: str) -> bool:
    is_kernel = weight.endswith('.kernel')
    return is_kernel and not _matching(
      dict.fromkeys(self.untransposed, True), weight
    )


def _matching(by_glob: Mapping[str, T], weight: str) -> T | None:
  found = (
    x for glob, x in by_glob.items() if fnmatch.fnmatchcase(weight, glob)
  )
  return next(found, None)


def _numbered(name: str, count: int) -> list[str]:
  return [name.replace('*', str(i)) for i in range(count)]


def _checked(
  tensors: Tensors, name: str, shape: Shape, path: pathlib.Path
) -> Stored:
  found = tensors[name]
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
  return found


def _part(
  fused: Stored, outputs: np.ndarray, is_transposed: bool, start: int, end: int
) -> np.ndarray:
  """Some rows of the part of a tensor that has these outputs, in order."""
  if is_transposed or len(fused.shape) == 1:
    rows = outputs[start:end]
    first, last = int(rows[0]), int(rows[-1])
    return fused.rows(first, last + 1)[_index(rows - first)]
  return fused.rows(start, end)[..., _index(outputs)]


def _index(rising: np.ndarray) -> slice | np.ndarray:
  """As a slice if it has no gaps, so that nothing is copied."""
  first, last = rising[0], rising[-1]
  return slice(first, last + 1) if last - first < len(rising) else rising
