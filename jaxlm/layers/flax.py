"""Flax Linen modules as layers."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm import shapes
from jaxlm.core.layer import Layer
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree


class Flax(Layer):
  """Any Linen module: its `params` are the weights, and the rest the state.

  Axis names given with `nn.with_logical_partitioning` are kept for sharding.

  Args:
    module: Called with the layer's inputs as separate arguments.
    n_in: The number of inputs.
    n_out: The number of outputs.
    name: By default, the module's class name.
    **call_kwargs: Passed to each call, such as `deterministic=False`.
  """

  traceable_init = True

  def __init__(
    self,
    module: nn.Module,
    n_in: int = 1,
    n_out: int = 1,
    name: str | None = None,
    **call_kwargs: Any,
  ) -> None:
    super().__init__(n_in, n_out, name or type(module).__name__)
    self.module = module
    self._call_kwargs = call_kwargs

  def init_weights_and_state(self, input_signature: Tree) -> None:
    def init(rng: Array) -> Tree:
      inputs = optax.tree.zeros_like(shapes.abstract(input_signature))
      return self.module.init(
        rng, *self._arguments(inputs), **self._call_kwargs
      )

    # Compiled, so that only the weights are computed and not the outputs.
    variables = dict(jax.jit(init)(self.rng))
    boxes = jax.tree.leaves_with_path(
      variables.get('params'), is_leaf=lambda x: isinstance(x, nn.Partitioned)
    )
    self.weight_axes = {
      jax.tree_util.keystr(keys, simple=True, separator='.'): (
        box.names if isinstance(box, nn.Partitioned) else ()
      )
      for keys, box in boxes
    }
    variables = nn.meta.unbox(variables)
    self.weights = variables.pop('params', ())
    self.state = variables or ()

  def forward(self, inputs: Tree) -> Tree:
    state = self.state or {}
    outputs, state = self.module.apply(
      {'params': self.weights or {}, **state},
      *self._arguments(inputs),
      rngs={'dropout': self.rng},
      mutable=list(state),
      **self._call_kwargs,
    )
    self.state = state or ()
    return outputs

  def _arguments(self, inputs: Tree) -> tuple[Tree, ...]:
    return (inputs,) if self.n_in == 1 else tuple(inputs)


class Leaf(Weighted):
  """A stateless module with Trax's initializers and layout of weights."""

  def __init__(
    self,
    module: nn.Module,
    name: str,
    weights: Mapping[str, Weight],
    dtype: Any = jnp.float32,
  ) -> None:
    super().__init__(weights, dtype, name=name)
    self.module = module

  def forward(self, inputs: Tree) -> Tree:
    return self.run_module(inputs, dtype=self.context.dtype)

  def run_module(self, x: Tree, params: Tree = None, **settings: Any) -> Tree:
    return _apply(
      self.module, tuple(settings.items()), params or self.params, x
    )


# Compiled so that like layers are traced once, which is most of start-up.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(module: nn.Module, settings: Any, params: Tree, x: Tree) -> Tree:
  return module.clone(**dict(settings)).apply({'params': params}, x)
