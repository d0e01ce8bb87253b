"""Forms in which a format stores a weight, beyond transposing and fusing it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxlm.checkpoints import Stored

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
  """A pair of functions on a small weight, which is read whole and in float32.

  Attributes:
    read: From the format's tensor to our weight.
    write: The inverse.
  """

  read: Callable[[np.ndarray], np.ndarray]
  write: Callable[[np.ndarray], np.ndarray]

  def shape(self, shape: Shape) -> Shape:
    """The shape of the tensor for a weight of this shape."""
    return self.write(np.broadcast_to(np.float32(0), shape)).shape

  def view(self, tensor: Stored, shape: Shape) -> Stored:
    """The weight, of this shape, as a lazy array."""

    def rows(start: int, end: int) -> np.ndarray:
      return self.read(tensor.read('float32'))[start:end]

    return Stored(shape, np.dtype('float32'), rows, by_rows=False)


# A norm that multiplies by 1 + tensor, as in Gemma.
LESS_ONE = Layout(lambda x: x + 1, lambda x: x - 1)
# PyTorch's depthwise Conv1d: [channels, 1, taps], with the newest token last.
CONV1D = Layout(lambda x: x[:, 0, ::-1].T, lambda x: x.T[:, None, ::-1])


def stacked(experts: Sequence[Stored]) -> Stored:
  """Tensors of [outputs, inputs] as one of [experts, inputs, outputs]."""

  def rows(start: int, end: int) -> np.ndarray:
    return np.stack([x.rows(0, x.shape[0]) for x in experts[start:end]]).mT

  dtype = functools.reduce(np.promote_types, {x.dtype for x in experts})
  return Stored((len(experts), *experts[0].shape[::-1]), dtype, rows)


def unstacked(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
  """Gives each expert its own tensors, where transformers 5 has stacked them.

  `experts.gate_up_proj` of [experts, 2 * d_ff, d] becomes
  `experts.0.gate_proj.weight`, `experts.0.up_proj.weight` and so on.
  """
  found = {}
  for name, tensor in tensors.items():
    match = re.fullmatch(r'(.*\.experts)\.(gate_up|down)_proj', name)
    if not match or len(tensor.shape) != 3 or not tensor.size:
      found[name] = tensor
      continue
    kinds = match[2].split('_')
    n_experts, n_rows, width = tensor.shape
    for i, kind in enumerate(kinds):
      first, last = (n_rows * j // len(kinds) for j in (i, i + 1))
      for expert in range(n_experts):
        rows = functools.partial(_rows_of_expert, tensor, expert, first)
        found[f'{match[1]}.{expert}.{kind}_proj.weight'] = Stored(
          (last - first, width), tensor.dtype, rows
        )
  return found


def _rows_of_expert(
  stack: Stored, expert: int, first: int, start: int, end: int
) -> np.ndarray:
  return stack.rows(expert, expert + 1)[0, first + start : first + end]
