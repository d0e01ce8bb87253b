"""Pickles from anywhere, read without running their code."""

import collections
import mmap
import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

MAX_TUPLE = 10_000  # Items, counting those of the tuples within.


class Inert:
  """Stands for an object of a class that is not allowed, and keeps its data."""

  state: Any = None

  def __init__(self, *args: Any, **kwargs: Any) -> None:
    pass

  def __call__(self, *args: Any) -> 'Inert':
    return Inert()

  def __setstate__(self, state: Any) -> None:
    self.state = state

  # Pickle fills subclasses of dict, list and set with these.
  __setitem__ = append = extend = add = __init__


def load(
  data: mmap.mmap,
  allowed: Mapping[str, Any],
  persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
  """Reads the next pickle. A name outside `allowed` gives an `Inert` class."""

  class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
      if (module, name) == ('collections', 'OrderedDict'):
        return collections.OrderedDict
      # Made anew each time, since a pickle can set their attributes.
      value = allowed.get(f'{module}.{name}')
      if callable(value):
        return lambda *args: value(*args)
      return value or type('Inert', (Inert,), {})

  start = data.tell()
  _check_sizes(data)
  data.seek(start)
  unpickler: Any = Unpickler(data, encoding='latin-1')
  if persistent_load:
    unpickler.persistent_load = persistent_load
  return unpickler.load()


def _check_sizes(data: Any) -> None:
  """Refuses what would cost far more to unpickle than its length suggests.

  That is a length past the end of the file, a memo index that sizes a huge
  table, and tuples that nest or repeat so much that hashing them never ends.
  """
  stack: list[int] = []  # The size of each object, as a hash would walk it.
  marks: list[int] = []
  memo: dict[int, int] = {}
  arg: Any
  for op, arg, _ in pickletools.genops(data):
    if op.name == 'MARK':
      marks.append(len(stack))
    elif op.name.endswith(('PUT', 'MEMOIZE')):
      index = len(memo) if arg is None else arg
      if index > data.tell():
        raise ValueError(f'its pickle stores an object as number {index}')
      memo[index] = stack[-1]
    elif op.name.endswith('GET'):
      stack.append(memo[arg])
    elif op.name == 'FRAME' and arg > len(data) - data.tell():
      raise ValueError('its pickle runs past the end of the file')
    else:
      before = op.stack_before
      if pickletools.markobject in before:
        first = marks.pop() - before.index(pickletools.markobject)
      else:
        first = len(stack) - len(before)
      taken, size = stack[first:], 1
      if 'TUPLE' in op.name or op.name == 'FROZENSET':
        size += sum(taken)
      elif op.name in ('DUP', 'BUILD', 'APPENDS', 'SETITEMS', 'ADDITEMS'):
        size = taken[0]
      if size > MAX_TUPLE:
        raise ValueError(f'its pickle has a tuple of over {MAX_TUPLE} items')
      stack[first:] = [size] * len(op.stack_after)
