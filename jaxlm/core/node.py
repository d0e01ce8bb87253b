"""The half of the layer protocol that describes: declarations and structure.

`core.layer.Layer` adds the half that runs. Code that only reads a tree of
layers depends on this class, so the package has no import circle.
"""

import dataclasses
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jax import Array

from jaxlm import config
from jaxlm.core.errors import creation_site
from jaxlm.core.passes import Variables
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes

MODES = ('train', 'eval', 'predict')


class Node:
  """A layer's place in a tree, and what it declares about itself.

  Nothing above the layers goes by a layer's module or name. It goes by these
  attributes, which a subclass sets in its body or in `__init__`.
  """

  # Weights.

  # The name and logical axes of each weight, in order.
  weight_axes: Mapping[str, Axes] = {}
  # The weights that may be held in 8 bits, and the axes that products sum over.
  int8_inputs: Mapping[str, tuple[int, ...]] = {}
  # The weight that `forward` multiplies its input by, with `self.project`. Such
  # layers share one product where a Parallel gives them the same input.
  input_projection: str | None = None
  # Settings that no shape shows, but without which weights mean something else,
  # such as {'n_heads': 8}. They are JSON, and the same in every mode.
  weight_settings: Mapping[str, Any] = {}
  # The sizes that it took for arguments that may be None, such as
  # {'d_head': 8}. An export writes them in its config.
  sizes: Mapping[str, int] = {}
  # Whether `init_weights_and_state` sets nothing but `self.weights`, so that
  # loading a checkpoint can skip the drawing.
  pure_init = False
  # Whether it can run under `jit`, as that kind can, and so draw on a mesh.
  traceable_init = False
  # Whether `backward` replaces automatic differentiation.
  has_backward = False
  # Whether Trax's checkpoints have an array of state for it, which it ignores.
  has_trax_state = False

  # Positions and rows.

  # The number of positions that the layer can tell apart.
  max_len: int | None = None
  # What errors add to that number, if it is not an argument of that name.
  max_len_origin = ''
  # Whether it treats each position alone, so that a loss may run in chunks.
  pointwise = False
  # Whether it reads other positions though it has no `mode`, as a Conv does.
  mixes_positions = False
  # Whether a row's outputs depend on other rows, which rules out microbatches.
  mixes_rows = False
  # Whether it only adds noise in train mode, and is the identity otherwise.
  is_noise = False

  # Decoding.

  # How far it delays a model's tokens, if that makes the model predict them.
  shifts_tokens_by: int | None = None
  # False if it does so without putting a start token in front.
  has_start_token = True
  # Whether `state` moves on with the tokens, as a Trax layer's position does.
  # Such a model decodes one unpadded row at a time. By default, it is whether
  # `forward` changed the state when `init` traced it.
  state_advances: bool | None = None
  # Whether it gives its sublayer other padding, but after the first chunk still
  # one position for each token, so that caches there can be sized and rewound.
  one_position_per_token = False
  # Whether zeros after a source change nothing, so that samplers may add some.
  masks_source_padding = False

  # Structure.

  # Whether the layer stays out of the names of its sublayers' weights.
  transparent = False
  # Whether its variables are those of its one sublayer, not a tuple of them.
  is_wrapper = False
  # Whether `scan` and `remat` take it as a unit.
  is_block = False
  # Whether `forward` does nothing with its sublayers but call each once, so
  # that `scan` and `remat` may rewrite the blocks among them.
  only_calls_sublayers = False
  # For a model that the test suite covers, its layers' variables as built.
  stock_variables: Sequence[Variables] = ()

  def __init_subclass__(cls) -> None:
    super().__init_subclass__()
    # The declaration was about the method that this class overrides.
    if 'init_weights_and_state' in vars(cls) and 'pure_init' not in vars(cls):
      cls.traceable_init, cls.pure_init = (
        vars(cls).get('traceable_init', False),
        False,
      )

  def __init__(
    self,
    n_in: int = 1,
    n_out: int = 1,
    name: str | None = None,
    sublayers_to_print: Sequence[Any] | None = None,
    *,
    sublayers: Sequence[Any] = (),
    mode: str | None = None,
  ) -> None:
    if mode not in (*MODES, None):
      raise ValueError(f'mode is one of {", ".join(MODES)}, not {mode!r}.')
    self._n_in, self._n_out = n_in, n_out
    self._name = name or type(self).__name__
    self._sublayers = sublayers
    self._replaced: Mapping[Node, Node] = {}
    # The key of calls and of `init`, if one was given.
    self.default_key: Array | None = None
    # `forward` may call configurables, long after the layer was built.
    self.gin_tables = config.active()
    self.site = creation_site()
    self.mode = mode
    self.sublayers_to_print = sublayers_to_print
    self.given_name: str | None = None
    self.own_variables = Variables()
    self.input_signature: Tree = None
    self.traced_outputs: Tree = None
    # Programs compiled from this layer, which live as long as it does.
    self.programs: dict[Any, Any] = {}

  # What a subclass writes.

  def forward(self, inputs: Tree) -> Tree:
    """Computes the outputs from `inputs`, `self.weights` and `self.state`."""
    raise NotImplementedError(f'{type(self).__name__} defines no forward.')

  def init_weights_and_state(self, input_signature: Tree) -> None:
    """Sets `self.weights` and `self.state`, drawing on `self.rng`.

    Sublayers need no help: each is initialised when it is first called. An
    override that wants their weights calls this first.
    """
    if self.sublayers and self.has_own_init:
      self.init(input_signature)

  def backward(
    self,
    inputs: Tree,
    output: Tree,
    grad: Tree,
    weights: Tree,
    state: Tree,
    new_state: Tree,
    rng: Array,
  ) -> tuple[Tree, Tree]:
    """Returns the gradients of the inputs and of the weights."""
    raise NotImplementedError(f'{type(self).__name__} defines no backward.')

  def from_trax(self, weights: Tree) -> Tree:
    """Converts the weights of a Trax checkpoint to the layer's own."""
    return weights

  # What Layer writes.

  def init(self, input_signature: Tree) -> tuple[Tree, Tree]:
    raise NotImplementedError

  def __call__(self, x: Tree) -> Tree:
    raise NotImplementedError

  # What a layer is.

  @property
  def name(self) -> str:
    return self._name

  @property
  def n_in(self) -> int:
    return self._n_in

  @property
  def n_out(self) -> int:
    return self._n_out

  @property
  def sublayers(self) -> Sequence[Any]:
    return self._sublayers

  @property
  def has_own_init(self) -> bool:
    return type(self).init_weights_and_state is not Node.init_weights_and_state

  @property
  def path_name(self) -> str:
    """This layer's part of a path."""
    return self.given_name or type(self).__name__

  def named(self, label: str) -> Self:
    """Sets the layer's part of its weights' names, and returns the layer."""
    self.given_name, self.transparent = label, False
    return self

  def with_sublayers(self, sublayers: Sequence[Any]) -> Self:
    """A copy that calls other sublayers, wherever it refers to the old ones."""
    twin = self.__copy__()
    pairs = zip(self.sublayers, sublayers, strict=False)
    swaps = {old: new for old, new in pairs if old not in sublayers}
    if len(sublayers) != len(self.sublayers):
      swaps = {}

    def swapped(value: Any) -> Any:
      if isinstance(value, Node):
        return swaps.get(value, value)
      if type(value) in (list, tuple):
        return type(value)(map(swapped, value))
      if type(value) is dict:
        return {key: swapped(each) for key, each in value.items()}
      return value

    vars(twin).update(swapped(vars(twin)), _sublayers=list(sublayers))
    # For a closure, which `swapped` cannot change. It keeps no layer alive.
    earlier = {old: swapped(new) for old, new in self._replaced.items()}
    twin._replaced = weakref.WeakKeyDictionary(earlier | swaps)
    twin.sublayers_to_print = None
    return twin

  def __setattr__(self, name: str, value: Any) -> None:
    """Only the layer's own methods may add an attribute or set its mode."""
    is_known = name in vars(self) or hasattr(type(self), name)
    if name == 'mode' or not (is_known or name.startswith('_')):
      caller = sys._getframe(1)
      owners = tuple(f'{x.__qualname__}.' for x in type(self).__mro__)
      if caller.f_locals.get('self') is not self and (
        not caller.f_code.co_qualname.startswith(owners)
      ):
        raise ValueError(
          f'{name} cannot be set on {self.name}. A layer takes its settings '
          'when it is built, and afterwards only weights, state and rng.'
        )
    super().__setattr__(name, value)

  def __copy__(self) -> Self:
    twin = object.__new__(type(self))
    variables = dataclasses.replace(self.own_variables)
    vars(twin).update(vars(self), own_variables=variables, programs={})
    return twin
