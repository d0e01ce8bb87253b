"""The layer protocol: initialising and running a layer."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxlm import checkpoints, shapes, sharding
from jaxlm.core import (
  binding,
  counting,
  passes,
  placement,
  printing,
  tree,
)
from jaxlm.core import cache as caches
from jaxlm.core.auxiliary import AuxOutputs, Mean, RangeCheck, Result
from jaxlm.core.context import Context
from jaxlm.core.initialization import InitPass
from jaxlm.core.node import Node
from jaxlm.kernels import int8, precision
from jaxlm.shapes import Tree

EMPTY_WEIGHTS = EMPTY_STATE = ()
GET_WEIGHTS_FROM_CACHE = GET_STATE_FROM_CACHE = tree.Shared()


class Layer(Node):
  """A function from `n_in` arrays to `n_out`, with weights and state.

  A subclass writes `forward`, and `init_weights_and_state` if it has values.
  One array is passed bare and several as a tuple. A layer that calls others
  lists them as `sublayers`, and has no weights of its own.

  A layer that mixes positions takes a `mode`, and keeps what it needs from
  earlier chunks in `self.cache`. See docs/layers.md.
  """

  def __repr__(self) -> str:
    return printing.render(self)

  @property
  def sublayers(self) -> Sequence['Layer']:
    return self._sublayers

  @property
  def is_stock(self) -> bool:
    """Whether it is an unchanged stock model, which needs no checking."""
    return self.stock_variables == [x.own_variables for x in tree.layers(self)]

  # What a layer holds.

  @property
  def weights(self) -> Tree:
    """A leaf's arrays; for others, a tuple with an entry for each sublayer.

    In a `forward`, a leaf's are plain arrays even if it holds them in 8 bits.
    """
    weights = self._gathered_weights()
    if self.int8_inputs and passes.in_forward():
      return jax.tree.map(int8.dequantize, weights, is_leaf=int8.is_int8)
    return weights

  @weights.setter
  def weights(self, weights: Tree) -> None:
    tree.scatter(self, 'weights', weights)

  def _gathered_weights(self) -> Tree:
    weights = tree.gather(self, 'weights')
    if not self.weight_axes or not sharding.has_three_axes(weights):
      return weights
    # The operands of products travel at the precision of whoever reads them.
    dtype = call.context.dtype if (call := passes.current()) else None
    operands = tuple(f'.{name}' for name in self.int8_inputs)
    arrays, layout = jax.tree.flatten(weights)
    gathered = (
      sharding.gathered(x, axes, dtype if name.endswith(operands) else None)
      for x, (name, _, axes) in zip(
        arrays, tree.entries(self, 'weights'), strict=True
      )
    )
    return jax.tree.unflatten(layout, gathered)

  @property
  def state(self) -> Tree:
    """Laid out as `weights`.

    Once decoding has begun it carries the caches too, except that the layer's
    own `forward` finds its cache in `self.cache` alone.
    """
    state = tree.gather(self, 'state')
    return state.state if self._own_cache() else state

  @state.setter
  def state(self, state: Tree) -> None:
    cache = self._own_cache()
    tree.scatter(
      self, 'state', caches.WithCache(state, cache) if cache else state
    )

  def _own_cache(self) -> dict[str, Tree]:
    """In the `forward` of a layer that is no wrapper, all its uses' caches."""
    call = self._call()
    return {} if call is None or self.is_wrapper else call.caches()

  @property
  def rng(self) -> Array:
    """The layer's key. In a pass, it derives from the layer's path."""
    if call := self._call():
      return call.rng
    key = self.default_key
    return jax.random.PRNGKey(0) if key is None else key

  @rng.setter
  def rng(self, rng: Array) -> None:
    if call := self._call():
      call.own_key = rng
    else:
      self.default_key = rng

  def new_rng(self) -> Array:
    """Returns a fresh key, and advances the layer's own."""
    return self.new_rngs(1)[0]

  def new_rngs(self, n: int) -> tuple[Array, ...]:
    """Returns `n` fresh keys, and advances the layer's own."""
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

    Only predict mode stores anything. It is any pytree of arrays that have the
    batch axis first, or of `LayerCache`s.
    """
    call = self._call()
    return None if call is None else call.caches().get(call.use)

  @cache.setter
  def cache(self, cache: Tree) -> None:
    call = self._call()
    if call is None:
      raise AttributeError('`cache` is the decode cache, which `forward` sets.')
    if self.mode != 'predict':
      return
    old, new = shapes.abstract((call.past.get(call.use, cache), cache))
    if old != new:
      raise ValueError(
        f'A cache must keep its shapes, but {printing.describe(old)} became '
        f'{printing.describe(new)}.'
      )
    if call.use in call.past:
      call.store(call.use, cache)
      return
    call.store(call.use, caches.shard(cache))
    if not call.follows_tokens and caches.has_declared(cache):
      call.store(f'{call.use}.no_rewind', caches.NoRewind())

  def positions(self, x: Array) -> Array:
    """The position of each token of `x` in its document: [batch or 1, length].

    In predict mode they go on from the last chunk. Padding gets 0.
    """
    call = self._call()
    if call is not None and call.owner is not None and self.mode == 'predict':
      positions = counting.advance(call, x.shape[:2], self.max_len)
    else:
      positions = self.context.positions(x.shape[1])
    if self.max_len is not None:
      limit = f'max_len={self.max_len}{self.max_len_origin}'
      complaint = f'position {{value}} does not fit in {limit}.'
      self.require_below(self.max_len, positions, complaint)
    return positions

  @property
  def aux_channel(self) -> AuxOutputs:
    """What the layers of the running pass have reported so far."""
    call = self._call()
    return AuxOutputs() if call is None else call.run.aux

  def add_loss(self, name: str, value: Array | float) -> None:
    """Adds a term to the training loss, which is also logged under `name`.

    Terms of one name, as from each block of a model, are summed.

    Args:
      name: For the log.
      value: A scalar, or [batch, length] to be averaged over the real tokens.
        A scalar that chunks or microbatches each compute is averaged over them.
    """
    mean = _mean(name, value)
    self.aux_channel.merge(AuxOutputs(losses={name: [mean]}))

  def add_metric(self, name: str, value: Array | float) -> None:
    """Logs a value, shaped as for `add_loss`. Repeats are averaged."""
    mean = _mean(name, jax.lax.stop_gradient(value))
    self.aux_channel.merge(AuxOutputs(metrics={name: [mean]}))

  def require_below(self, limit: int, values: Array, complaint: str) -> None:
    """Raises `complaint` unless 0 <= values < limit, even if compiled."""
    call = self._call()
    path = self.name if call is None else call.path
    self.aux_channel.check_range(RangeCheck(path, limit, complaint), values)

  # Initialising.

  def init(
    self,
    input_signature: Tree,
    rng: Array | None = None,
    use_cache: bool = False,
    mesh: sharding.MeshLike = None,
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
      self.default_key = self.default_key if rng is None else rng
      mesh = None if mesh is None else sharding.make_mesh(mesh)
      InitPass(self, keep=use_cache, mesh=mesh).initialise(signature)
      if mesh is not None:
        placement.place(self, mesh)
    return self.weights, self.state

  def output_signature(self, input_signature: Tree) -> Tree:
    """Infers the outputs' shapes, and changes no weights or state."""
    run = InitPass(self, keep=True, shapes_only=True)
    return run.trace(self, input_signature, self.default_key)

  def weights_and_state_signature(
    self, input_signature: Tree
  ) -> tuple[Tree, Tree]:
    """The shapes that `init` would give, without storing anything."""
    with passes.scratch():
      InitPass(self, shapes_only=True).initialise(input_signature)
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
      layer = caller.replaced.get(self, self) if caller.replaced else self
      return layer._run(x, caller, context, rng)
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
    if passes.in_forward() and (aux.losses or aux.metrics):
      caller = passes.running()
      if caller.trace != core.get_opaque_trace_state():
        raise ValueError(
          f'{tree.some([*aux.losses, *aux.metrics])} would be lost inside this '
          'JAX transform. Call `apply` there, return its `aux`, and give that '
          'to self.aux_channel.merge.'
        )
      caller.run.aux.merge(AuxOutputs(aux.losses, aux.metrics))
    if aux.ranges and passes.current() is None:
      outputs = aux.nan_unless_in_range(outputs)  # A caller's jit cannot raise.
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
    """`pure_fn`, with the layers' auxiliary outputs as a third result, `aux`.

    A training step adds `aux.added_loss()` to its loss, and a compiled caller
    passes `aux` out and calls its `enforce`. If `outputs` is given, it receives
    the outputs of every layer, by path.
    """
    outer = passes.current()
    x, weights, state = sharding.as_constants((x, weights, state))
    rng = self.default_key if rng is None else rng
    run = passes.Pass(passes.current_pass(), captures=outputs is not None)
    run.inputs, root = x, passes.Call(run, rng)
    if outer is not None:
      root.context = outer.context
    if passes.in_forward():  # It threads the state, and may feed anything.
      root.tokens = passes.Tokens(None, 0)
    with passes.inside(root):
      self.weights, self.state = weights, state
      y = self._run(x, root, context, rng, custom_gradient)
      run.require_no_cache_outside(tree.unique(self))
      if outputs is not None:
        outputs.update(run.aux.captured)
      run.aux.choices.clear()
      run.aux.captured.clear()
      return Result(y, self.state, run.aux)

  def _run(
    self,
    x: Tree,
    caller: passes.Call,
    context: Context | None,
    rng: Array | None,
    custom_gradient: bool = True,
  ) -> Tree:
    run, call = caller.run, self._new_call(x, caller, context, rng)
    if run.init is not None:
      run.init.prepare(
        self, shapes.signature(x), dataclasses.replace(call, own_key=None)
      )
    call.claim_cache(tree.unwrap(self).own_variables, type(self).__name__)
    # Copies, so that `forward` may change the state or an attribute in place.
    variables = run.resolve(self.own_variables)
    variables.state = jax.tree.map(lambda leaf: leaf, variables.state)
    bound = object.__new__(type(self))
    vars(bound).update(vars(self))
    with (
      self.blamed('forward', call.path, x),
      passes.inside(call),
      precision.of_products(call.context.dtype),
    ):
      if (
        self.has_backward
        and custom_gradient
        and run.init is None
        and 'predict' not in tree.modes(self)
      ):
        y = self._forward_with_custom_gradient(x)
      else:
        y = bound.forward(x)
    if run.init is not None:
      self.traced_outputs = shapes.signature(y)
    if run.captures:
      run.aux.captured[call.path] = y
    return y

  def _new_call(
    self,
    x: Tree,
    caller: passes.Call,
    context: Context | None,
    rng: Array | None,
  ) -> passes.Call:
    path, scope = caller.scope.enter(self.path_name, self.transparent)
    key = caller.key if rng is None else rng
    context = context or caller.context
    call = passes.Call(
      caller.run, key, context, scope, path, self.own_variables, rng
    )
    call.inputs, call.replaced = x, self._replaced
    call.trace = core.get_opaque_trace_state()
    if not self.one_position_per_token:
      call.tokens = tokens = caller.tokens or passes.Tokens.of(x, context)
      if self.mode == 'predict':
        own = passes.Tokens.of(jax.tree.leaves(x)[:1], Context())
        is_alike = own.length == tokens.length and context.valid is tokens.valid
        call.follows_tokens = is_alike
        if context.capacity and not is_alike:  # The capacity counts tokens.
          call.context = dataclasses.replace(
            context, capacity=None, n_filled=None
          )
    return call

  def _forward_with_custom_gradient(self, x: Tree) -> Tree:
    """Runs the layer under `jax.custom_vjp`, with `backward` as its rule."""

    def primal(*args: Tree) -> Result:
      x, weights, state, rng, context = args
      return self.apply(x, weights, state, rng, context, custom_gradient=False)

    def forward(*args: Tree) -> tuple[Result, Tree]:
      result = primal(*args)
      return result, (args, result)

    def backward(saved: Tree, grads: Result) -> Tree:
      (x, weights, state, rng, context), (y, new_state, _) = saved
      call = passes.Call(passes.Pass(), rng, context, own_key=rng)
      call.own_variables = self.own_variables
      with (
        self.blamed('backward', self.path_name, x),
        passes.inside(call),
        precision.of_products(context.dtype),
      ):
        self.weights, self.state = weights, state
        dx, dw = self.backward(
          x, y, grads.outputs, weights, state, new_state, rng
        )
      return dx, dw if jax.tree.leaves(weights) else weights, None, None, None

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward)
    args = x, self.weights, self.state, self.rng, self.context
    y, self.state, aux = function(*args)
    if aux.losses:  # `backward` is the gradient of the outputs alone.
      aux.losses = primal(*args).aux.losses
    self.aux_channel.merge(aux)
    return y

  def _call(self) -> passes.Call | None:
    call = passes.current()
    return call if call and call.own_variables is self.own_variables else None

  def blamed(
    self, method: str, path: str, inputs: Tree
  ) -> contextlib.AbstractContextManager[None]:
    """Turns a failure in this layer's own code into a LayerError."""
    return printing.blamed(self, method, path, inputs)


def _mean(name: str, value: Any) -> Mean:
  """What the running layer reports, with the weight that it has in a batch."""
  if not isinstance(name, str) or not name:
    raise ValueError(f'A loss or a metric needs a name, not {name!r}.')
  value, call = jnp.asarray(value, jnp.float32), passes.running()
  if call.trace != core.get_opaque_trace_state():
    raise ValueError(
      f"{name} is reported inside a JAX transform of the layer's own. Return "
      'the value from there, and report it afterwards.'
    )
  if value.ndim == 0:
    # Chunks may differ in size, so each weighs as much as its inputs.
    first = jax.tree.leaves(call.inputs)[:1]
    weight = jnp.float32(max((jnp.size(x) for x in first), default=1))
    return Mean(value * weight, weight)
  if value.ndim != 2:
    raise ValueError(
      f'{name} must be a scalar or [batch, length], not {list(value.shape)}.'
    )
  real = call.context.real_tokens(value.shape)
  return Mean(value.sum(where=real), real.sum(dtype=jnp.float32))
