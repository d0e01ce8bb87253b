"""Trax's inner modules, as other ways to the names of a package."""

import sys
import types
from typing import Any


def add(package: str, paths: str) -> None:
  """Makes each of `paths`, which may be a module of our own, have them all."""

  def look_up(name: str) -> Any:
    if name.startswith('_'):
      raise AttributeError(name)
    return getattr(sys.modules[package], name)

  def refuse(name: str) -> Any:
    raise AttributeError(
      f"{package} has no {name!r}. For Trax's names, see docs/from-trax.md."
    )

  vars(sys.modules[package])['__getattr__'] = refuse
  for path in paths.split():
    whole = f'{package}.{path}'
    module = sys.modules.setdefault(whole, types.ModuleType(whole))
    vars(module)['__getattr__'] = look_up
    parent, _, name = whole.rpartition('.')
    setattr(sys.modules[parent], name, module)
