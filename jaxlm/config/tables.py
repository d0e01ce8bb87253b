"""Gin configs that exist side by side, each in force for one block of code.

Gin keeps its one config in module globals, and has no public way to have a
second. Importing this module replaces each of those globals with a view of the
config that is active in the calling thread. Unless a block asks for another,
that is the process's own, so other code sees gin as it always was.
"""

import collections.abc
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import gin

T = TypeVar('T')


@dataclasses.dataclass(eq=False, repr=False)
class Tables:
  """The state of one gin config: its bindings, imports and singletons.

  The registered configurables and constants are common to all configs.
  """

  bindings: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)
  operative: dict[Any, Any] = dataclasses.field(default_factory=dict)
  imports: set[Any] = dataclasses.field(default_factory=set)
  singletons: dict[str, Any] = dataclasses.field(default_factory=dict)
  parse_contexts: list[Any] = dataclasses.field(
    default_factory=lambda: [gin.config.ParseContext()]
  )
  scope: list[str] = dataclasses.field(default_factory=list)

  def __deepcopy__(self, memo: Any) -> Self:
    return self  # A copy of a layer runs under the config of its original.


_GLOBALS = {
  'bindings': '_CONFIG',
  'operative': '_OPERATIVE_CONFIG',
  'imports': '_IMPORTS',
  'singletons': '_SINGLETONS',
  'parse_contexts': '_PARSE_CONTEXTS',
}
_PROCESS = Tables(**{k: getattr(gin.config, v) for k, v in _GLOBALS.items()})
_active = contextvars.ContextVar[Tables | None]('gin_tables', default=None)


def active() -> Tables | None:
  """The config in force in this thread, or None for the process's own."""
  return _active.get()


@contextlib.contextmanager
def using(tables: Tables | None) -> Iterator[None]:
  """Runs a block under a config. Other threads keep theirs."""
  if tables is active():
    yield
    return
  token = _active.set(tables)
  try:
    with gin.config_scope((tables or _PROCESS).scope):
      yield
  finally:
    _active.reset(token)


def isolated() -> contextlib.AbstractContextManager[None]:
  """Runs a block under a new, empty config."""
  return using(Tables())


def iterating(tables: Tables, items: Iterable[T]) -> Iterator[T]:
  """Computes each item under `tables`, but yields it under the outer config."""
  iterator = iter(items)
  while True:
    with using(tables):
      try:
        item = next(iterator)
      except StopIteration:
        return
    yield item


def branch() -> Tables:
  """Returns a copy of the active config, whose bindings change independently.

  What is read from the copy still counts in the original's operative config.
  """
  own = active() or _PROCESS
  # Each `copy` is atomic, so another thread may be binding meanwhile.
  bindings = {key: args.copy() for key, args in own.bindings.copy().items()}
  shared = own.operative, own.imports, own.singletons
  return Tables(bindings, *shared, scope=gin.current_scope())


def frozen() -> Tables:
  """Returns a snapshot of the active bindings, with singletons of its own.

  Using it leaves no trace in the process's config.
  """
  own = branch()
  operative = own.operative if active() else {}
  return Tables(own.bindings, operative, own.imports.copy(), scope=own.scope)


def under(tables: Tables, model_fn: Callable[..., T]) -> Callable[..., T]:
  """Wraps `model_fn` to build each model under its own copy of `tables`."""

  def build(mode: str) -> T:
    with using(tables), using(frozen()):
      return model_fn(mode=mode)

  return build


class _View:
  """Stands for one table of the active config."""

  def __init__(self, field: str) -> None:
    self._field = field

  def __getattr__(self, name: str) -> Any:
    return getattr(getattr(active() or _PROCESS, self._field), name)


@collections.abc.MutableMapping.register
class _DictView(_View):
  """Gin's checks of a finished config look for a Mapping."""


def _forward(name: str) -> Callable[..., Any]:
  return lambda view, *args: view.__getattr__(name)(*args)


def _install() -> None:
  # Python looks operators up in the class, and not through `__getattr__`.
  operators = 'getitem setitem delitem contains iter len eq repr reduce_ex'
  for name in operators.split():
    setattr(_View, f'__{name}__', _forward(f'__{name}__'))
  for field, name in _GLOBALS.items():
    is_dict = isinstance(getattr(_PROCESS, field), dict)
    setattr(gin.config, name, (_DictView if is_dict else _View)(field))

  # `gin.finalize` locks the process's config alone.
  is_locked = gin.config.config_is_locked
  set_locked = gin.config._set_config_is_locked
  gin.config.config_is_locked = lambda: not active() and is_locked()
  gin.config._set_config_is_locked = lambda x: active() or set_locked(x)


_install()
