"""Layers that declare their weights, in place of drawing them by hand."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.core.layer import Layer
from jaxlm.layers.initializers import Initializer, draw
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes


class Weight(NamedTuple):
  initializer: Initializer
  shape: tuple[int | None, ...]  # None stands for the width of the input.
  axes: Axes = ()
  dtype: Any = None  # In place of the layer's.


class Weighted(Layer):
  """Its weights are a tuple in the order of `weights`, or one array bare."""

  pure_init = True

  def __init__(
    self, weights: Mapping[str, Weight], dtype: Any = jnp.float32, **layer: Any
  ) -> None:
    super().__init__(**layer)
    self.weight_axes = {name: weight.axes for name, weight in weights.items()}
    self._specs, self._dtype = list(weights.values()), dtype

  def _input_width(self, input_signature: Tree) -> int:
    return input_signature.shape[-1]

  def init_weights_and_state(self, input_signature: Tree) -> None:
    weights = []
    for i, (initializer, shape, _, dtype) in enumerate(self._specs):
      sizes = [
        self._input_width(input_signature) if n is None else n for n in shape
      ]
      rng = jax.random.fold_in(self.rng, i)
      weights.append(draw(initializer, sizes, rng, dtype or self._dtype))
    self.weights = weights[0] if len(weights) == 1 else tuple(weights)

  @property
  def params(self) -> dict[str, Array]:
    """The weights by name."""
    weights = (self.weights,) if len(self._specs) == 1 else self.weights
    return dict(zip(self.weight_axes, weights, strict=True))
