"""Layers that change how another runs, and add no weights."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.layers import frame, tree
from jaxlm.layers.base import Layer
from jaxlm.layers.combinators import Layers, as_layer
from jaxlm.layers.context import Context
from jaxlm.shapes import Tree


class Wrapper(Layer):
  """Has the inputs, outputs, weights and state of its sublayer."""

  transparent = is_wrapper = True

  def __init__(self, layer: Layers, mode: str | None = None) -> None:
    self.sublayer = inner = as_layer(layer)
    super().__init__(inner.n_in, inner.n_out, sublayers=[inner], mode=mode)


class Cache(Wrapper):
  """Runs a layer on a sequence of its own, such as an encoder on the source.

  In predict mode it runs once, and later calls return the stored result.
  """

  def __init__(self, layer: Layers, mode: str = 'predict') -> None:
    super().__init__(layer, mode)

  def forward(self, inputs: Tree) -> Tree:
    outputs = self.cache
    if outputs is None:
      # The target's padding says nothing about this sequence.
      context = Context(dtype=self.context.dtype)
      outputs = self.cache = self.sublayer(inputs, context=context)
    return outputs


class Chunk(Wrapper):
  """Saves memory by running a layer on `chunk_size` rows at a time.

  A batch that `chunk_size` does not divide runs whole, or is refused if
  `pass_unchunkable` is false.
  """

  def __init__(
    self, layer: Layers, chunk_size: int, pass_unchunkable: bool = True
  ) -> None:
    super().__init__(layer)
    self._size, self._pass_unchunkable = chunk_size, pass_unchunkable

  def forward(self, inputs: Tree) -> Tree:
    layer, size = self.sublayer, self._size
    rows = len(jax.tree.leaves(inputs)[0])
    if size > 0 and rows % size and not self._pass_unchunkable:
      raise ValueError(f'chunk_size={size} does not divide {rows} rows.')
    # A cache belongs to all rows, and decoding keeps no activations anyway.
    whole = frame.initialising() or 'predict' in tree.modes(layer)
    if whole or not 0 < size < rows or rows % size:
      return layer(inputs)

    weights = layer.weights

    @jax.checkpoint
    def step(state: Tree, chunk: Tree) -> Tree:
      x, context, rng = chunk
      outputs, state, notes = layer.apply(x, weights, state, rng, context)
      return state, (outputs, notes)

    chunks = jax.tree.map(
      lambda x: x.reshape(-1, size, *x.shape[1:]), (inputs, self.context)
    )
    rngs = jax.random.split(self.rng, rows // size)
    layer.state, (outputs, notes) = jax.lax.scan(
      step, layer.state, (*chunks, rngs)
    )
    self.notes.absorb(notes)
    return jax.tree.map(jnp.concatenate, outputs)


class Accelerate(Wrapper):
  """Compiles a layer, and splits a batch over the devices if they divide it."""

  def __init__(self, layer: Layers, n_devices: int | None = None) -> None:
    super().__init__(layer)
    self._n_devices = n_devices

  @functools.cached_property
  def _mesh(self) -> jax.sharding.Mesh:
    return sharding.make_mesh(n_devices=self._n_devices)

  def replicate_weights(self, weights: Tree) -> None:
    self.weights = weights

  def replicate_state(self, state: Tree) -> None:
    self.state = state

  def forward(self, inputs: Tree) -> Tree:
    return self.sublayer(inputs)

  def pure_fn(
    self,
    x: Tree,
    weights: Tree,
    state: Tree,
    rng: Array | None,
    use_cache: bool = False,
    context: Context | None = None,
  ) -> tuple[Tree, Tree]:
    if frame.current() is not None:
      return super().pure_fn(x, weights, state, rng, context=context)
    layer = self.sublayer
    if 'apply' not in layer.programs:
      layer.programs['apply'] = jax.jit(layer.apply)
    mesh = sharding.mesh_of(weights) or self._mesh
    x, context = sharding.shard_batch((x, context), mesh)
    rng = next((k for k in (rng, self._rng) if k is not None), layer._rng)
    result = layer.programs['apply'](x, weights, state, rng, context)
    result.notes.enforce()
    return result.outputs, result.state
