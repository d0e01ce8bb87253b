"""The layer protocol."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import checkpoints, config, shapes
from jaxlm.core import binding, gradients, passes, placement, printing, tree
from jaxlm.core.context import Context, PositionCounter
from jaxlm.core.errors import (
  AuxOutputs,
  LayerError,
  RangeCheck,
  creation_site,
  failure_site,
)
from jaxlm.core.initialization import InitPass
from jaxlm.kernels import precision
from jaxlm.shapes import Tree
from jaxlm.sharding import (
  Axes,
  MeshLike,
  as_constants,
  gathered,
  has_three_axes,
  make_mesh,
)

EMPTY_WEIGHTS = EMPTY_STATE = ()
GET_WEIGHTS_FROM_CACHE = GET_STATE_FROM_CACHE = tree.Shared()
MODES = ('train', 'eval', 'predict')


class Result(NamedTuple):
  outputs: Tree
  state: Tree
  aux: AuxOutputs


class Layer:
  """A function from `n_in` arrays to `n_out`, with weights and state.

  A subclass writes `forward`, and `init_weights_and_state` if it has values.
  One array is passed bare and several as a tuple. A layer that calls others
  lists them as `sublayers`, and has no weights of its own.

  A layer that mixes positions takes a `mode`, and keeps what it needs from
  earlier chunks in `self.cache`. See docs/layers.md.
  """

  # The name and logical axes of each weight, in order.
  weight_axes: Mapping[str, Axes] = {}
  # The weights that may be an Int8, and the axes that their products sum over.
  int8_inputs: Mapping[str, tuple[int, ...]] = {}
  # Settings that no shape shows, but without which weights mean something else,
  # such as {'n_heads': 8}. They are JSON, and the same in every mode.
  weight_settings: Mapping[str, Any] = {}
  # The number of positions that the layer can tell apart.
  max_len: int | None = None
  # What errors add to that number, if it is not an argument of that name.
  max_len_origin = ''
  # Whether the layer stays out of the names of its sublayers' weights.
  transparent = False
  # Whether its values are those of its one sublayer, not a tuple of them.
  is_wrapper = False
  # Whether `init_weights_and_state` sets nothing but `self.weights`, so that
  # loading a checkpoint can skip the drawing.
  pure_init = False
  # Whether it can run under `jit`, as that kind can, and so draw on a mesh.
  traceable_init = False
  # Whether `backward` replaces automatic differentiation.
  has_backward = False
  # Whether zeros after a source change nothing, so that samplers may add some.
  masks_source_padding = False
  # Whether it treats each position alone, so that a loss may run in chunks.
  pointwise = False
  # For a model that the test suite covers, its layers' slots as it was built.
  stock_variables: Sequence[passes.Variables] = ()

  def __init__(
    self,
    n_in: int = 1,
    n_out: int = 1,
    name: str | None = None,
    sublayers_to_print: Sequence['Layer'] | None = None,
    *,
    sublayers: Sequence['Layer'] = (),
    mode: str | None = None,
  ) -> None:
    if mode not in (*MODES, None):
      raise ValueError(f'mode is one of {", ".join(MODES)}, not {mode!r}.')
    self._n_in, self._n_out = n_in, n_out
    self._name = name or type(self).__name__
    self._sublayers = sublayers
    self._rng: Array | None = None
    # `forward` may call configurables, long after the layer was built.
    self._gin = config.active()
    self.site = creation_site()
    self.mode = mode
    self.sublayers_to_print = sublayers_to_print
    self.given_name: str | None = None
    self.own_variables = passes.Variables()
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
    if self.sublayers and self._has_own_init:
      self.init(input_signature)

  @property
  def _has_own_init(self) -> bool:
    return type(self).init_weights_and_state is not Layer.init_weights_and_state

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
  def sublayers(self) -> Sequence['Layer']:
    return self._sublayers

  @property
  def is_stock(self) -> bool:
    """Whether it is an unchanged stock model, which needs no checking."""
    return self.stock_variables == [
      each.own_variables for _, each in tree.walk(self)
    ]

  @property
  def path_name(self) -> str:
    """This layer's part of a path."""
    return self.given_name or type(self).__name__

  def named(self, label: str) -> Self:
    """Sets the layer's part of its weights' names, and returns the layer."""
    self.given_name, self.transparent = label, False
    return self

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
    vars(twin).update(
      vars(self),
      own_variables=dataclasses.replace(self.own_variables),
      programs={},
    )
    return twin

  def __repr__(self) -> str:
    return printing.render(self)

  # What a layer holds.

  @property
  def weights(self) -> Tree:
    """A leaf's arrays; for others, a tuple with an entry for each sublayer."""
    return self._for_use(tree.gather(self, 'weights', set()))

  @weights.setter
  def weights(self, weights: Tree) -> None:
    tree.scatter(self, 'weights', weights, {})

  def _for_use(self, weights: Tree) -> Tree:
    if not self.weight_axes or not has_three_axes(weights):
      return weights
    (arrays, layout), axes = jax.tree.flatten(weights), tree.weight_axes(self)
    return jax.tree.unflatten(layout, map(gathered, arrays, axes))

  @property
  def state(self) -> Tree:
    """Laid out as `weights`. Once decoding has begun, it has the cache too."""
    return tree.gather(self, 'state', set())

  @state.setter
  def state(self, state: Tree) -> None:
    tree.scatter(self, 'state', state, {})

  @property
  def rng(self) -> Array:
    """The layer's key. In a pass, it derives from the layer's path."""
    if call := self._call():
      return call.rng
    return jax.random.PRNGKey(0) if self._rng is None else self._rng

  @rng.setter
  def rng(self, rng: Array) -> None:
    if call := self._call():
      call.own_key = rng
    else:
      self._rng = rng

  def new_rng(self) -> Array:
    """Returns a fresh key, and advances the layer's own."""
    return self.new_rngs(1)[0]

  def new_rngs(self, n: int) -> tuple[Array, ...]:
    if n < 1:
      raise ValueError(f'n must be positive, not {n}.')
    self.rng, *keys = jax.random.split(self.rng, n + 1)
    return tuple(keys)

  # What `forward` can use.

  @property
  def context(self) -> Context:
    """The padding, documents and precision of the current chunk.

    What `forward` assigns holds for the rest of that call, and its sublayers.
    """
    call = self._call()
    return Context() if call is None else call.context

  @context.setter
  def context(self, context: Context) -> None:
    passes.running().context = context

  @property
  def cache(self) -> Tree:
    """What this use of the layer stored on the last chunk, or None.

    Only predict mode stores anything. Arrays have the batch axis first.
    """
    call = self._call()
    return None if call is None else call.caches().get(call.use)

  @cache.setter
  def cache(self, cache: Tree) -> None:
    call = self._call()
    if call is None:
      raise AttributeError('`cache` is the decode cache, which `forward` sets.')
    if self.mode == 'predict':
      old, new = shapes.abstract((call.past.get(call.use, cache), cache))
      if old != new:
        raise ValueError(
          f'A cache must keep its shapes, but {printing.describe(old)} became '
          f'{printing.describe(new)}.'
        )
      call.store(call.use, cache)

  @property
  def aux_outputs(self) -> AuxOutputs:
    call = self._call()
    return AuxOutputs() if call is None else call.run.aux

  def positions(self, x: Array) -> Array:
    """The position of each token of `x` in its document: [batch or 1, length].

    In predict mode they go on from the last chunk. Padding gets 0.
    """
    context, call, length = self.context, self._call(), x.shape[1]
    positions = context.positions(length)
    if call is not None and self.mode == 'predict':
      if context.segments is not None:
        raise ValueError('Predict mode takes one document in each row.')
      name = f'{call.use}.clock'
      clock = call.past.get(name)
      count = jnp.zeros((len(x), 1), jnp.int32)
      if clock is not None:
        if len(clock.count) != len(x):
          raise ValueError(
            f'Decoding began with {len(clock.count)} rows, not {len(x)}. To '
            'start again, assign the state that was saved before it began.'
          )
        count = clock.count
        positions = context.mask(positions + count)
      call.store(
        name, PositionCounter(count + context.count(length), self.max_len)
      )
    if self.max_len is not None:
      limit = f'max_len={self.max_len}{self.max_len_origin}'
      complaint = f'position {{value}} does not fit in {limit}.'
      self.require_below(self.max_len, positions, complaint)
    return positions

  def require_below(self, limit: int, values: Array, complaint: str) -> None:
    """Raises `complaint` unless 0 <= values < limit, even if compiled."""
    call = self._call()
    bound = RangeCheck(
      self.name if call is None else call.path, limit, complaint
    )
    self.aux_outputs.watch(bound, values)

  # Initialising.

  def init(
    self,
    input_signature: Tree,
    rng: Array | None = None,
    use_cache: bool = False,
    mesh: MeshLike = None,
  ) -> tuple[Tree, Tree]:
    """Draws, stores and returns weights and state for such inputs.

    Args:
      input_signature: A ShapeDtype, or a tuple of them.
      rng: Becomes the layer's key. Each weight's key derives from its path.
      use_cache: Whether sublayers that already have weights keep them.
      mesh: Sizes such as 'fsdp=8', to draw the weights already split.
    """
    signature = shapes.signature(input_signature)
    call = passes.current()
    if call is not None and call.run.init is not None:
      call.run.init.draw_nested(self, signature, call, rng)
    else:
      self._rng = self._rng if rng is None else rng
      mesh = None if mesh is None else make_mesh(mesh)
      initialiser = InitPass(self, keep=use_cache, mesh=mesh)
      initialiser.draw(self, signature, self._rng)
      initialiser.commit()
      if mesh is not None:
        placement.place(self, mesh)
    return self.weights, self.state

  def output_signature(self, input_signature: Tree) -> Tree:
    """Infers the outputs' shapes, and changes no weights or state."""
    initialiser = InitPass(self, keep=True, shapes_only=True)
    return initialiser.trace(self, input_signature, self._rng)

  def weights_and_state_signature(
    self, input_signature: Tree
  ) -> tuple[Tree, Tree]:
    """The shapes that `init` would give, without storing anything."""
    with passes.scratch():
      InitPass.for_loading(self, input_signature)
      return shapes.signature((self.weights, self.state))

  def save_to_file(
    self,
    file_name: str | os.PathLike[str],
    weights_only: bool = False,
    input_signature: Tree = None,
  ) -> None:
    """Writes the named weights and state as one safetensors file."""
    binding.save(self, file_name, weights_only, input_signature)

  def init_from_file(
    self,
    file_name: str | os.PathLike[str],
    weights_only: bool = False,
    input_signature: Tree = None,
  ) -> tuple[Tree, Tree]:
    """Loads a `save_to_file` file, a run folder or a Trax checkpoint.

    Args:
      file_name: `RUN` and `RUN/model.pkl.gz` mean a run's latest checkpoint.
      weights_only: Whether the state starts fresh.
      input_signature: By default, the one that was saved.
    """
    saved = checkpoints.read(file_name)
    binding.load(self, saved, file_name, weights_only, input_signature)
    return self.weights, self.state

  # Running.

  def __call__(
    self,
    x: Tree,
    weights: Tree = None,
    state: Tree = None,
    rng: Array | None = None,
    context: Context | None = None,
  ) -> Tree:
    """Runs the layer and keeps its new state."""
    caller = passes.current()
    if caller is not None and weights is None and state is None:
      return self._run(x, caller, context, rng)
    weights = self.weights if weights is None else weights
    state = self.state if state is None else state
    outputs, self.state = self.pure_fn(x, weights, state, rng, context=context)
    return outputs

  def pure_fn(
    self,
    x: Tree,
    weights: Tree,
    state: Tree,
    rng: Array | None,
    use_cache: bool = False,
    context: Context | None = None,
  ) -> tuple[Tree, Tree]:
    """Returns the outputs and the new state, and changes nothing.

    `use_cache` is Trax's switch for shared weights, which here always resolve.
    """
    outputs, state, aux = self.apply(x, weights, state, rng, context)
    if aux.extremes and passes.current() is None:
      outputs = aux.poison(outputs)  # The caller's jit cannot raise.
    return outputs, state

  def apply(
    self,
    x: Tree,
    weights: Tree,
    state: Tree,
    rng: Array | None = None,
    context: Context | None = None,
    outputs: dict[str, Tree] | None = None,
    custom_gradient: bool = True,
  ) -> Result:
    """`pure_fn`, with the aux that a compiled caller has to enforce.

    If `outputs` is given, it receives the outputs of every layer, by path.
    """
    outer = passes.current()
    x, weights, state = as_constants((x, weights, state))
    rng = self._rng if rng is None else rng
    run = passes.Pass(parent=passes.current_pass(), outputs=outputs, inputs=x)
    root = passes.Call(run, rng, outer.context if outer else Context())
    with passes.inside(root):
      self.weights, self.state = weights, state
      y = self._run(x, root, context, rng, custom_gradient)
      run.require_no_cache_outside(tree.unique(self))
      return Result(y, self.state, run.aux)

  def _run(
    self,
    x: Tree,
    caller: passes.Call,
    context: Context | None,
    rng: Array | None,
    custom_gradient: bool = True,
  ) -> Tree:
    run = caller.run
    path, scope = caller.scope.enter(self.path_name, self.transparent)
    key = caller.key if rng is None else rng
    context = context or caller.context
    call = passes.Call(run, key, context, scope, path, self.own_variables, rng)
    if run.init is not None:
      run.init.prepare(
        self, shapes.signature(x), dataclasses.replace(call, own_key=None)
      )
    call.claim_cache(tree.unwrap(self).own_variables, type(self).__name__)
    # Copies, so that `forward` may change the state or an attribute in place.
    slot, bound = run.slot(self.own_variables), object.__new__(type(self))
    slot.state = jax.tree.map(lambda leaf: leaf, slot.state)
    vars(bound).update(vars(self))
    with (
      self.blamed('forward', path, x),
      passes.inside(call),
      precision.of_products(context.dtype),
    ):
      if (
        self.has_backward
        and custom_gradient
        and run.init is None
        and 'predict' not in tree.modes(self)
      ):
        y = gradients.forward_with_custom_gradient(self, x)
      else:
        y = bound.forward(x)
    if run.init is not None:
      self.traced_outputs = shapes.signature(y)
    if run.outputs is not None:
      run.outputs[path] = y
    return y

  def _call(self) -> passes.Call | None:
    call = passes.current()
    return (
      call
      if call is not None and call.own_variables is self.own_variables
      else None
    )

  @contextlib.contextmanager
  def blamed(self, method: str, path: str, inputs: Tree) -> Iterator[None]:
    """Turns a failure in this layer's own code into a LayerError."""
    try:
      with config.using(self._gin):
        yield
    except LayerError:
      raise
    except Exception as error:
      slot = passes.resolve(self.own_variables)
      unready = (
        method == 'forward'
        and self._has_own_init
        and not (slot.initialised or jax.tree.leaves(self.weights))
      )
      cause = (
        'it has no weights yet. Call init(signature) on the model, and list '
        'every layer that another calls among its sublayers.'
        if unready
        else f'{type(error).__name__}: {error}{failure_site(error, method)}'
      )
      raise LayerError(
        f'{printing.locate(self, path)} failed in {method} '
        f'on {printing.describe(inputs)}: {cause}'
      ) from error
