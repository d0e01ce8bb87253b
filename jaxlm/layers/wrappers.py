"""Layers that change how another runs, and add no weights."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array

from jaxlm import sharding
from jaxlm.core import passes, tree
from jaxlm.core.context import Context
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Layers, as_layer
from jaxlm.shapes import Tree


class Wrapper(Layer):
  """Has the inputs, outputs, weights and state of its sublayer."""

  transparent = is_wrapper = True
  # Whether it only changes the context, so that on the plain rows of training
  # `counted_within` says all that it does.
  sets_context = False

  def __init__(self, layer: Layers, mode: str | None = None) -> None:
    self.sublayer = inner = as_layer(layer)
    super().__init__(inner.n_in, inner.n_out, sublayers=[inner], mode=mode)

  def counted_within(self, inputs: Tree, counted: Tree) -> Tree:
    """The sublayer's `Context.counted`, given this layer's inputs and own."""
    return counted


class Cache(Wrapper):
  """Runs a layer on a sequence of its own, such as an encoder on the source.

  In predict mode it runs once, and later calls return the stored result.

  Args:
    layer: It runs under a context of its own.
    mode: 'train', 'eval' or 'predict'.
    counted: From the inputs to a [batch, length] mask of the sequence's real
      tokens, over which added losses and metrics are averaged. By default all
      tokens count.
  """

  sets_context = True

  def __init__(
    self,
    layer: Layers,
    mode: str = 'predict',
    counted: Callable[[Tree], Array] | None = None,
  ) -> None:
    super().__init__(layer, mode)
    self._counted = counted

  def counted_within(self, inputs: Tree, counted: Tree) -> Tree:
    return None if self._counted is None else self._counted(inputs)

  def forward(self, inputs: Tree) -> Tree:
    outputs = self.cache
    if outputs is None:
      # The target's padding says nothing about this sequence.
      context = dataclasses.replace(
        self.context.for_another_sequence(),
        counted=self.counted_within(inputs, None),
      )
      outputs = self.cache = self.sublayer(inputs, context=context)
    else:  # Later layers must get the same paths, and so keys, as on that call.
      list(tree.walk(self.sublayer, passes.running().scope))
    return outputs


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
    if passes.current() is not None:
      return super().pure_fn(x, weights, state, rng, context=context)
    layer = self.sublayer
    if 'apply' not in layer.programs:
      layer.programs['apply'] = jax.jit(layer.apply)
    mesh = sharding.mesh_of(weights) or self._mesh
    x, context = sharding.shard_batch((x, context), mesh)
    rng = next(
      (k for k in (rng, self.default_key) if k is not None), layer.default_key
    )
    result = layer.programs['apply'](x, weights, state, rng, context)
    result.aux.enforce()
    return result.outputs, result.state
