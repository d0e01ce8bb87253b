"""Signatures: the shapes and dtypes of arrays, without their values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

Tree = Any  # Arrays or signatures, bare or nested in tuples, lists and dicts.


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class ShapeDtype:
  """The shape and dtype of an array, without its values.

  `layer.init` takes one for each input, as in `ShapeDtype((1, 128), 'int32')`.
  """

  shape: tuple[int, ...]
  dtype: np.dtype

  def __init__(self, shape: Sequence[int], dtype: Any = np.float32) -> None:
    if not isinstance(shape, tuple | list):
      raise TypeError(f'A shape is a tuple or a list, not {shape!r}.')
    object.__setattr__(self, 'shape', tuple(shape))
    object.__setattr__(self, 'dtype', jax.numpy.dtype(dtype))

  def __repr__(self) -> str:
    return f'{self.dtype}{list(self.shape)}'

  def as_tuple(self) -> tuple[tuple[int, ...], np.dtype]:
    """Returns (shape, dtype)."""
    return self.shape, self.dtype

  def replace(self, **changes: Any) -> 'ShapeDtype':
    """Returns a copy with another `shape` or `dtype`."""
    return dataclasses.replace(self, **changes)


def signature(tree: Tree) -> Tree:
  """Returns the `ShapeDtype` of an array, or of each array in a pytree.

  This is the form in which `layer.init` takes a description of its inputs.
  """

  def describe(x: Any) -> ShapeDtype:
    x = x if hasattr(x, 'dtype') else np.asarray(x)
    return ShapeDtype(x.shape, x.dtype)

  return jax.tree.map(describe, tree)


def abstract(tree: Tree) -> Tree:
  """Turns a pytree of arrays or signatures into `jax.ShapeDtypeStruct`s."""
  narrow = jax.dtypes.canonicalize_dtype
  return jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, narrow(x.dtype)), signature(tree)
  )


def splice_signatures(*signatures: Tree) -> Tree:
  """Concatenates signatures, and tuples or lists of them, into one flat tuple.

  For example, `(a, b), c` gives `(a, b, c)`. A single item is returned bare.
  """
  items = [
    item
    for stack in signatures
    for item in (stack if isinstance(stack, tuple | list) else [stack])
  ]
  return items[0] if len(items) == 1 else tuple(items)


def one_token(n_inputs: int = 1) -> Tree:
  """The signature of a model's inputs if each is a single id, int32[1, 1]."""
  return splice_signatures([ShapeDtype((1, 1), 'int32')] * n_inputs)


def power_of_two(n: int) -> int:
  """Rounds up to a power of two, which keeps the shapes to compile few."""
  return 1 << (n - 1).bit_length()


def assert_shape_equals(array: Any, shape: Sequence[int]) -> None:
  """Raises an AssertionError unless `array` has this shape."""
  if tuple(array.shape) != tuple(shape):
    raise AssertionError(f'Expected shape {tuple(shape)}, got {array.shape}.')


def assert_same_shape(first: Any, second: Any) -> None:
  """Raises an AssertionError unless two arrays have one shape."""
  assert_shape_equals(first, second.shape)
