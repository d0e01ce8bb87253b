"""Signatures: the shapes and dtypes of arrays, without their values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

Tree = Any  # Arrays or signatures, bare or nested in tuples, lists and dicts.


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class ShapeDtype:
  """Stands for any array of this shape and dtype."""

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
    return self.shape, self.dtype

  def replace(self, **changes: Any) -> 'ShapeDtype':
    return dataclasses.replace(self, **changes)


def signature(tree: Tree) -> Tree:
  """Replaces each array in `tree` with its ShapeDtype."""

  def describe(x: Any) -> ShapeDtype:
    x = x if hasattr(x, 'dtype') else np.asarray(x)
    return ShapeDtype(x.shape, x.dtype)

  return jax.tree.map(describe, tree)


def abstract(tree: Tree) -> Tree:
  """Turns arrays or signatures into what `jax.eval_shape` takes."""
  narrow = jax.dtypes.canonicalize_dtype
  return jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, narrow(x.dtype)), signature(tree)
  )


def splice_signatures(*signatures: Tree) -> Tree:
  """Joins stacks of signatures into one; a single item stays bare."""
  items = [
    item
    for stack in signatures
    for item in (stack if isinstance(stack, tuple | list) else [stack])
  ]
  return items[0] if len(items) == 1 else tuple(items)


def power_of_two(n: int) -> int:
  """The least that is at least `n`. Rounding so keeps the shapes few."""
  return 1 << (n - 1).bit_length()


def assert_shape_equals(array: Any, shape: Sequence[int]) -> None:
  if tuple(array.shape) != tuple(shape):
    raise AssertionError(f'Expected shape {tuple(shape)}, got {array.shape}.')


def assert_same_shape(first: Any, second: Any) -> None:
  assert_shape_equals(first, second.shape)
