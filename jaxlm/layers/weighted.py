"""Layers that declare their weights, in place of drawing them by hand."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.core import passes, tree
from jaxlm.core.layer import Layer
from jaxlm.kernels import hardware, int8, matmul
from jaxlm.layers.initializers import Initializer, draw
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes

# On a CPU, a copy of the weights would cost more than the launches it saves.
JOINS_ON = ('gpu', 'tpu')


class Weight(NamedTuple):
  """The declaration of one weight of a `Weighted` layer.

  Attributes:
    initializer: A function of (shape, rng).
    shape: None in it stands for the width of the layer's input. It may also be
      a function from the input's signature to a shape.
    axes: What each axis means, such as ('embed', 'mlp'), for sharding.
    dtype: In place of the layer's.
    input_axes: The axes that a product sums over, such as (0,) in x @ kernel.
      With these, `quantize='int8'` holds the weight in 8 bits, and LoRA can
      adapt it.
  """

  initializer: Initializer
  shape: Sequence[int | None] | Callable[[Tree], Sequence[int]]
  axes: Axes = ()
  dtype: Any = None
  input_axes: tuple[int, ...] = ()


class Weighted(Layer):
  """A layer whose weights are declared, so that it writes only `forward`.

  The weights get names, are drawn already sharded, are skipped when a
  checkpoint will replace them, and can be quantized. `self.weights` is a tuple
  in the order of the declaration, or one array bare.

  Args:
    weights: A Weight for each name.
    dtype: That of the weights.
    **layer: Layer's arguments, such as `mode`.
  """

  pure_init = True

  def __init__(
    self,
    weights: Mapping[str, Weight] = {},
    dtype: Any = jnp.float32,
    **layer: Any,
  ) -> None:
    super().__init__(**layer)
    self._dtype = dtype
    self.declare(weights)

  def declare(self, weights: Mapping[str, Weight]) -> None:
    """Sets the declarations, if `__init__` did not know them at first."""
    self._specs = list(weights.values())
    self.weight_axes = {name: each.axes for name, each in weights.items()}
    self.int8_inputs = {
      name: each.input_axes for name, each in weights.items() if each.input_axes
    }

  def _input_width(self, input_signature: Tree) -> int:
    return jax.tree.leaves(input_signature)[0].shape[-1]

  def _weight_key(self, index: int) -> Array:
    return jax.random.fold_in(self.rng, index)

  def init_weights_and_state(self, input_signature: Tree) -> None:
    weights = []
    for i, spec in enumerate(self._specs):
      shape = (
        spec.shape(input_signature) if callable(spec.shape) else spec.shape
      )
      sizes = [
        self._input_width(input_signature) if n is None else n for n in shape
      ]
      key, dtype = self._weight_key(i), spec.dtype or self._dtype
      weights.append(draw(spec.initializer, sizes, key, dtype))
    self.weights = weights[0] if len(weights) == 1 else tuple(weights)

  @property
  def stored(self) -> dict[str, Any]:
    """The weights by name as they are held, so that one may be an Int8."""
    weights = jax.tree.leaves(self._gathered_weights(), int8.is_int8)
    return dict(zip(self.weight_axes, weights, strict=True))

  @property
  def params(self) -> dict[str, Array]:
    """The weights by name, as plain arrays."""
    return {name: int8.dequantize(x) for name, x in self.stored.items()}

  def project(self, x: Array, name: str = 'kernel') -> Array:
    """x @ the [inputs, outputs] weight `name`, at the compute precision.

    A weight in 8 bits is multiplied as it is, which `params` cannot offer.
    """
    y = self._shared_product(x) if name == self.input_projection else None
    if y is None:
      return matmul.project(x, self.stored[name], self.context.dtype)
    return y

  def _shared_product(self, x: Array) -> Array | None:
    """What `offer_product` left, unless `forward` has changed an operand."""
    run = passes.current_pass()
    if run is None or self.own_variables not in run.products:
      return None
    operands, y = run.products.pop(self.own_variables)
    now = _operands(self, x, self.context.dtype)
    return y if list(map(id, operands)) == list(map(id, now)) else None


def _operands(layer: Layer, x: Array, dtype: Any) -> list[Any]:
  return [x, dtype, *jax.tree.leaves(tree.gather(layer, 'weights'))]


def offer_product(layer: Layer, x: Array, y: Array) -> None:
  """Gives a layer that is about to run x @ its `input_projection`, as `y`."""
  call = passes.running()
  operands = _operands(layer, x, call.context.dtype)
  call.run.products[layer.own_variables] = operands, y


def project_jointly(pairs: Iterable[tuple[Layer, Array]]) -> None:
  """Makes one product of those that some layers are about to take of one input.

  Args:
    pairs: Each layer, and the input that it will get.
  """
  groups = collections.defaultdict(list)
  for layer, x in pairs:
    if layer.input_projection and isinstance(x, jax.core.Tracer) and x.size:
      groups[id(x)].append((layer, x))
  for group in groups.values():
    x, call = group[0][1], passes.running()
    if (
      len(group) < 2
      or passes.initialising()
      or hardware.platform(x) not in JOINS_ON
    ):
      continue
    layers: list[Any] = [layer for layer, _ in group]
    kernels = [each.stored[each.input_projection] for each in layers]
    axes = {each.weight_axes[each.input_projection] for each in layers}
    if len(axes) == 1 and not any(map(int8.is_int8, kernels)):
      dtype = call.context.dtype
      ys = matmul.project_several(x, kernels, axes.pop(), dtype)
      for layer, y in zip(layers, ys, strict=True):
        offer_product(layer, x, y)
