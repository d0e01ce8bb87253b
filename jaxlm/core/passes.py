"""Where a layer's values live: in the layer at rest, in a pass while it runs.

A pass holds its own copy of every slot that it touches. That is what makes
`pure_fn` pure, and, as slots are found by identity, what makes sharing work.
"""

import collections
import contextlib
import contextvars
import dataclasses
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import jax
from jax import Array

from jaxlm.core.context import Context
from jaxlm.core.errors import AuxOutputs, LayerError
from jaxlm.shapes import Tree


@dataclasses.dataclass(eq=False)
class Variables:
  """The values of one layer."""

  weights: Tree = ()
  state: Tree = ()
  # The decode cache of each use of the layer. It is replaced, never changed.
  cache: dict[str, Tree] = dataclasses.field(default_factory=dict)
  initialised: bool = False
  # Whether a caller may hold these arrays, so that they must not be donated.
  exposed: bool = True
  # The tokens in the longest row that the weights have trained on, if known.
  trained_length: int | None = None


class Scope:
  """Hands out unique dotted paths under one prefix."""

  def __init__(self, prefix: str = '', loop: Any = None) -> None:
    self._prefix, self._loop = prefix, loop
    self._taken: set[str] = set()

  @classmethod
  def of(cls, paths: Sequence[str], turn: Array) -> 'Scope':
    """For the block at `paths[0]`, while it stands in for `paths[turn]`."""
    return cls(''.join(paths[0].rpartition('.')[:2]), (paths, turn))

  def copy(self) -> 'Scope':
    twin = Scope(self._prefix, self._loop)
    twin._taken = set(self._taken)
    return twin

  def number(self, path: str) -> Any:
    """What a layer's key derives from."""
    if self._loop is None:
      return zlib.crc32(path.encode()) >> 1
    paths, turn = self._loop
    inner = path.removeprefix(paths[0])
    return jax.numpy.array([Scope().number(p + inner) for p in paths])[turn]

  def enter(self, key: str, transparent: bool) -> tuple[str, 'Scope']:
    """Returns a layer's path, and the scope of its sublayers."""
    name, n = key, 0
    while name in self._taken:
      n += 1
      name = f'{key}_{n}'
    self._taken.add(name)
    path = self._prefix + name
    return path, self if transparent else Scope(f'{path}.', self._loop)


@dataclasses.dataclass
class Pass:
  """One run through a tree of layers."""

  parent: 'Pass | None' = None
  init: Any = None  # The InitPass, if this pass is there to find shapes.
  slots: dict[Variables, Variables] = dataclasses.field(default_factory=dict)
  uses: collections.Counter[Any] = dataclasses.field(
    default_factory=collections.Counter
  )
  aux: AuxOutputs = dataclasses.field(default_factory=AuxOutputs)
  outputs: dict[str, Tree] | None = None  # Every layer's, if asked for.
  # A loop hides its layers' outputs, so with `outputs` a chunked layer runs
  # whole. If this is set it then runs in chunks too, and gives that result.
  keeps_chunks: bool = False
  # If given, `choose` repeats the choices that it has, and adds the others.
  choices: dict[tuple[str, int], Tree] | None = None
  inputs: Tree = ()  # Those of its outermost layer.
  has_shifted: bool = False  # Whether a ShiftRight or a Shifted has run.

  def and_outer(self) -> Iterator['Pass']:
    """This pass, and then those that it runs inside."""
    yield self
    yield from self.parent.and_outer() if self.parent else ()

  def slot(self, own: Variables) -> Variables:
    if own not in self.slots:
      outer = own if self.parent is None else self.parent.slot(own)
      self.slots[own] = dataclasses.replace(outer)
    return self.slots[own]

  def require_no_cache_outside(self, kept: Container[Variables]) -> None:
    """Raises if a layer has written a cache that no state will carry."""
    for own, slot in self.slots.items():
      before = own if self.parent is None else self.parent.slot(own)
      if own not in kept and slot.cache and slot.cache is not before.cache:
        raise LayerError(
          f'The cache of {", ".join(slot.cache)} would be lost: list that '
          "layer among its caller's sublayers."
        )


@dataclasses.dataclass
class Call:
  """One use of one layer in a pass."""

  run: Pass
  key: Array | None  # The key of the whole pass.
  context: Context = dataclasses.field(default_factory=Context)
  scope: Scope = dataclasses.field(default_factory=Scope)
  path: str = ''
  own_variables: Variables | None = None
  own_key: Array | None = None  # Overrides the one derived from the path.
  owner: Variables | None = (
    None  # Holds the cache; a wrapper's is its sublayer's.
  )
  use: str = ''  # Tells this use's cache from the owner's others.
  # The owner's caches as they were when the call began.
  past: dict[str, Tree] = dataclasses.field(default_factory=dict)

  def claim_cache(self, owner: Variables, kind: str) -> None:
    """Files this call's cache as the next use of `owner` by such a layer."""
    self.owner, self.use = owner, f'{kind}_{self.run.uses[owner, kind]}'
    self.run.uses[owner, kind] += 1
    self.past = self.caches()

  def caches(self) -> dict[str, Tree]:
    return {} if self.owner is None else self.run.slot(self.owner).cache

  def store(self, name: str, value: Tree) -> None:
    if self.owner is not None:  # Only `forward` has a cache.
      self.run.slot(self.owner).cache = {**self.caches(), name: value}

  @property
  def rng(self) -> Array:
    if self.own_key is not None:
      return self.own_key
    return self.with_path(
      jax.random.PRNGKey(0) if self.key is None else self.key
    )

  def with_path(self, key: Array) -> Array:
    return jax.random.fold_in(key, self.scope.number(self.path))


_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar(
  'call', default=None
)
current = _current.get


@contextlib.contextmanager
def inside(call: Call) -> Iterator[None]:
  token = _current.set(call)
  try:
    yield
  finally:
    _current.reset(token)


def running() -> Call:
  """The call of the layer whose `forward` this is."""
  if (call := current()) is None:
    raise ValueError('Call the layer itself, and not its forward.')
  return call


@contextlib.contextmanager
def scratch() -> Iterator[None]:
  """Forgets what a block assigns to layers."""
  with inside(Call(Pass(current_pass()), None)):
    yield


def current_pass() -> Pass | None:
  call = current()
  return None if call is None else call.run


def resolve(own: Variables) -> Variables:
  """The slot that reads and writes go to just now."""
  run = current_pass()
  return own if run is None else run.slot(own)


def initialising() -> bool:
  """Whether the running pass only finds shapes, and so needs no transforms."""
  run = current_pass()
  return run is not None and run.init is not None
