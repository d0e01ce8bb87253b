"""Whether two layers compute the same function of their weights."""

import functools
import types
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from jaxlm.core import passes, tree
from jaxlm.core.layer import Layer

# What a layer keeps that has no part in its outputs.
_INCIDENTAL = {
  *('own_variables', 'site', 'programs', 'sublayers_to_print', 'default_key'),
  '_replaced',
}
_NAMES = {'_name', 'given_name'}


def are_alike(first: Layer, second: Layer) -> bool:
  """Compares all but their two names, down to closures.

  That includes the shapes that `init` noted. In doubt, it says no.
  """
  own = {*tree.unique(first), *tree.unique(second)}
  return _Comparison(own, unnamed=(first, second)).holds(first, second)


class _Comparison:
  def __init__(
    self, own: Container[passes.Variables], unnamed: Container[Layer]
  ) -> None:
    self._own, self._unnamed = own, unnamed
    self._begun: dict[tuple[int, int], Any] = {}

  def holds(self, a: Any, b: Any) -> bool:
    if a is b or (id(a), id(b)) in self._begun:
      return True
    if type(a) is not type(b):
      return False
    if isinstance(a, np.ndarray):
      return a.dtype == b.dtype and np.array_equal(a, b)
    self._begun[id(a), id(b)] = a, b  # Kept, so that their ids stay theirs.
    if (ours := self._parts(a)) is None:
      return (a == b) is True
    theirs = self._parts(b) or []
    return len(ours) == len(theirs) and all(map(self.holds, ours, theirs))

  def _parts(self, x: Any) -> list[Any] | None:
    if isinstance(x, Layer):
      skipped = _INCIDENTAL | (_NAMES if x in self._unnamed else set())
      settings = {k: v for k, v in vars(x).items() if k not in skipped}
      # A layer that is not listed as a sublayer has values of its own.
      is_foreign = x.own_variables not in self._own and tree.signatures(x)
      return [settings, x.own_variables if is_foreign else None]
    if isinstance(x, types.FunctionType):
      cells = [cell.cell_contents for cell in x.__closure__ or ()]
      return [id(x.__code__), x.__defaults__, x.__kwdefaults__, cells]
    if isinstance(x, functools.partial):
      return [x.func, x.args, x.keywords]
    if isinstance(x, Mapping):
      return [*x, *x.values()]
    return list(x) if isinstance(x, tuple | list) else None
