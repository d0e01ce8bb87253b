"""Where a layer's variables are: in the layer, or in the pass that runs it.

A pass has its own copy of all the variables that it touches, which makes
`pure_fn` pure. They are found by identity, which makes weight sharing work.
"""

import collections
import contextlib
import contextvars
import dataclasses
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxlm.core.auxiliary import AuxOutputs, Choices
from jaxlm.core.context import Context
from jaxlm.core.errors import LayerError
from jaxlm.shapes import Tree


@dataclasses.dataclass(eq=False)
class Variables:
  """The weights, state and decode caches of one layer, without its sublayers'.

  Attributes:
    weights: A pytree of arrays.
    state: Likewise.
    cache: An entry for each use of the layer. It is replaced, never changed.
    initialised: Whether `init` has reached the layer.
    exposed: Whether a caller may hold these arrays, so they cannot be donated.
    not_copied: The weights that a caller may hold all the same, because the
      last training step left them frozen.
    trained_length: The tokens in the longest row of training, if it is known.
    state_changed: Whether `forward` changed `state` when `init` traced it, or
      None if it has not been traced.
  """

  weights: Tree = ()
  state: Tree = ()
  cache: dict[str, Tree] = dataclasses.field(default_factory=dict)
  initialised: bool = False
  exposed: bool = True
  not_copied: frozenset[str] = frozenset()
  trained_length: int | None = None
  state_changed: bool | None = None


class Scope:
  """Hands out unique dotted paths under one prefix."""

  def __init__(self, prefix: str = '', loop: Any = None) -> None:
    self.prefix, self._loop = prefix, loop
    self._taken: set[str] = set()

  @classmethod
  def in_scan(cls, paths: Sequence[str], index: Array) -> 'Scope':
    """For the block at `paths[0]`, while it stands in for `paths[index]`."""
    return cls(''.join(paths[0].rpartition('.')[:2]), (paths, index))

  def copy(self) -> 'Scope':
    twin = Scope(self.prefix, self._loop)
    twin._taken = set(self._taken)
    return twin

  def hash(self, path: str) -> Any:
    """The integer that is folded into the key of the layer at `path`."""
    if self._loop is None:
      return zlib.crc32(path.encode()) >> 1
    paths, index = self._loop
    inner = path.removeprefix(paths[0])
    return jax.numpy.array([Scope().hash(p + inner) for p in paths])[index]

  def enter(self, key: str, transparent: bool) -> tuple[str, 'Scope']:
    """Returns a layer's path, and the scope of its sublayers."""
    name, n = key, 0
    while name in self._taken:
      n += 1
      name = f'{key}_{n}'
    self._taken.add(name)
    path = self.prefix + name
    return path, self if transparent else Scope(f'{path}.', self._loop)


@dataclasses.dataclass
class Pass:
  """One run through a tree of layers.

  Attributes:
    parent: The pass that this one runs inside, and reads variables from.
    init: The InitPass, if this pass only finds shapes.
    variables: This pass's copy of each layer's.
    uses: How often each layer has run, which tells its caches apart.
    aux: What the layers have reported so far.
    captures: Whether every layer's outputs go to `aux.captured`.
    keeps_chunks: A loop hides its layers' outputs, so to capture them a chunked
      layer runs whole. If this is set it runs in chunks too, for its result.
    known_choices: Those that `tl.choose` has to repeat.
    sequences: The positions that have been counted, for other layers to share.
    products: The operands and their product, for each layer whose
      `input_projection` has been computed for it.
    inputs: Those of the outermost layer.
    has_shifted: Whether a ShiftRight or a Shifted has run.
  """

  parent: 'Pass | None' = None
  init: Any = None
  variables: dict[Variables, Variables] = dataclasses.field(
    default_factory=dict
  )
  uses: collections.Counter[Any] = dataclasses.field(
    default_factory=collections.Counter
  )
  aux: AuxOutputs = dataclasses.field(default_factory=AuxOutputs)
  captures: bool = False
  keeps_chunks: bool = False
  known_choices: Choices = dataclasses.field(default_factory=dict)
  sequences: list[Any] = dataclasses.field(default_factory=list)
  products: dict[Variables, tuple[list[Any], Array]] = dataclasses.field(
    default_factory=dict
  )
  inputs: Tree = ()
  has_shifted: bool = False

  def and_outer(self) -> Iterator['Pass']:
    """This pass, and then those that it runs inside."""
    yield self
    yield from self.parent.and_outer() if self.parent else ()

  def resolve(self, own: Variables) -> Variables:
    """This pass's copy of a layer's variables."""
    if own not in self.variables:
      self.variables[own] = dataclasses.replace(self._outer(own))
    return self.variables[own]

  def _outer(self, own: Variables) -> Variables:
    return own if self.parent is None else self.parent.resolve(own)

  def commit(self, layers: Container[Variables] | None = None) -> None:
    """Copies what this pass has, for all layers or some, to where it runs."""
    for own, new in self.variables.items():
      if layers is None or own in layers:
        vars(self._outer(own)).update(vars(new))

  def require_no_cache_outside(self, kept: Container[Variables]) -> None:
    """Raises if a layer has written a cache that no state will carry."""
    for own, new in self.variables.items():
      is_written = new.cache and new.cache is not self._outer(own).cache
      if is_written and own not in kept:
        raise LayerError(
          f'The cache of {", ".join(new.cache)} would be lost: list that '
          "layer among its caller's sublayers."
        )


class Tokens(NamedTuple):
  """The chunk that a model is fed, which a layer's own may differ from."""

  valid: Any
  length: int

  @classmethod
  def of(cls, inputs: Tree, context: Context) -> 'Tokens':
    """A model with a source takes its tokens last."""
    like = jax.tree.leaves((inputs, context.valid))[-1:]
    lengths = [n for x in like for n in getattr(x, 'shape', ())[1:2]]
    return cls(context.valid, lengths[0] if lengths else 1)


@dataclasses.dataclass
class Call:
  """One use of one layer in a pass.

  Attributes:
    run: The pass.
    key: The key of the whole pass.
    context: Describes the layer's chunk.
    scope: Gives its sublayers their paths.
    path: Its own.
    own_variables: Identifies the layer.
    own_key: Overrides the key that derives from the path.
    tokens: None until a layer has been given the model's tokens.
    follows_tokens: False if its chunk has other positions than those tokens.
    inputs: What `forward` was given.
    trace: The JAX trace that it runs under.
    replaced: Layers to call in place of sublayers that the layer once had.
    owner: Holds the cache; a wrapper's is its sublayer's. Only the call of a
      `forward` has one.
    use: Tells this use's cache from the owner's others.
    past: The owner's caches as they were when the call began.
  """

  run: Pass
  key: Array | None
  context: Context = dataclasses.field(default_factory=Context)
  scope: Scope = dataclasses.field(default_factory=Scope)
  path: str = ''
  own_variables: Variables | None = None
  own_key: Array | None = None
  tokens: Tokens | None = None
  follows_tokens: bool = True
  inputs: Tree = ()
  trace: Any = None
  replaced: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
  owner: Variables | None = None
  use: str = ''
  past: dict[str, Tree] = dataclasses.field(default_factory=dict)

  def claim_cache(self, owner: Variables, kind: str) -> None:
    """Files this call's cache as the next use of `owner` by such a layer."""
    self.owner, self.use = owner, f'{kind}_{self.run.uses[owner, kind]}'
    self.run.uses[owner, kind] += 1
    self.past = self.caches()

  def caches(self) -> dict[str, Tree]:
    return {} if self.owner is None else self.run.resolve(self.owner).cache

  def store(self, name: str, value: Tree) -> None:
    if self.owner is not None:
      self.run.resolve(self.owner).cache = {**self.caches(), name: value}

  @property
  def rng(self) -> Array:
    if self.own_key is not None:
      return self.own_key
    return self.with_path(
      jax.random.PRNGKey(0) if self.key is None else self.key
    )

  def with_path(self, key: Array) -> Array:
    return jax.random.fold_in(key, self.scope.hash(self.path))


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
def scratch() -> Iterator[Pass]:
  """Forgets what a block assigns to layers, unless it commits the pass."""
  run = Pass(current_pass())
  with inside(Call(run, None)):
    yield run


def current_pass() -> Pass | None:
  call = current()
  return None if call is None else call.run


def in_forward() -> bool:
  """Whether the code that runs is some layer's `forward`."""
  call = current()
  return call is not None and call.owner is not None


def resolve(own: Variables) -> Variables:
  """The variables that reads and writes of a layer go to just now."""
  run = current_pass()
  return own if run is None else run.resolve(own)


def initialising() -> bool:
  """Whether the running pass only finds shapes, and so needs no transforms."""
  run = current_pass()
  return run is not None and run.init is not None
