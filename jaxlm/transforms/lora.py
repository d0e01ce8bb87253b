"""Low-rank adaptation (LoRA; Hu et al., 2021) of any model's matrices."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core import passes, replacing, tree
from jaxlm.core.layer import Layer
from jaxlm.kernels import int8, matmul
from jaxlm.layers import initializers as init
from jaxlm.layers import weighted
from jaxlm.layers.basic import Unembedding
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes

# What follows a matrix's name in those of its factors, and a glob for them.
A, B, FACTORS = '.lora_a', '.lora_b', '*.lora_*'
SCALE = 'lora_scale'  # Among the `weight_settings`.


class _Factors(Weighted):
  """A matrix [..., m, n] -> its factors, [..., m, rank] and [..., rank, n].

  Each expert has its own. Heads share the factor on the side of the stream, as
  they would if the matrix had two axes.
  """

  pointwise = True

  def __init__(
    self, axes: Axes, input_axes: tuple[int, ...], rank: int, scale: float
  ) -> None:
    *leading, rows, columns = axes if len(axes) > 1 else (None, None)
    in_a, in_b = 0 in input_axes or 'expert' in leading, 0 not in input_axes

    def draw_a(shape: Sequence[int], rng: Array) -> Array:
      n_inputs = math.prod(shape[:-1]) if 0 in input_axes else shape[-2]
      return init.RandomUniformInitializer(n_inputs**-0.5)(shape, rng)

    a = Weight(
      draw_a,
      lambda w: (*w.shape[:-2] * in_a, w.shape[-2], rank),
      (*leading * in_a, rows, None),
    )
    b = Weight(
      init.ConstantInitializer(0.0),
      lambda w: (*w.shape[:-2] * in_b, rank, w.shape[-1]),
      (*leading * in_b, None, columns),
    )
    super().__init__({A[1:]: a, B[1:]: b}, n_out=2)
    self.weight_settings = {SCALE: scale}

  def forward(self, matrix: Array) -> tuple[Array, Array]:
    return self.weights


class _Adapted(Layer):
  """Runs a layer with w + scale * a @ b in place of some of its matrices w."""

  transparent = True

  def __init__(
    self, layer: Layer, factors: Mapping[str, Layer], scale: float
  ) -> None:
    parts = [layer, *factors.values()]
    super().__init__(layer.n_in, layer.n_out, sublayers=parts)
    self.matrices, self.scale = list(factors), scale
    self.pointwise = layer.pointwise

  def forward(self, x: Tree) -> Tree:
    layer, *parts = self.sublayers
    y = layer(x) if passes.initialising() else None  # That gives it weights.
    held = tree.gather(layer, 'weights')
    arrays, layout = jax.tree.flatten(held, int8.is_int8)
    weights = dict(zip(layer.weight_axes, arrays, strict=False))
    factors = dict(zip(self.matrices, parts, strict=True))
    if y is not None:
      for name, each in factors.items():
        each(jnp.zeros(weights[name].shape))
      return y

    product = None
    for name, each in factors.items():
      a, b = each.weights
      if name == layer.input_projection:
        product = self._product(x, weights[name], a, self.scale * b)
      weights[name] = int8.dequantize(weights[name]) + self.scale * a @ b
    layer.weights = jax.tree.unflatten(layout, weights.values())
    if product is not None:  # The compiler then drops the merged matrix.
      weighted.offer_product(layer, x, product)
    y, layer.weights = layer(x), held
    return y

  def _product(self, x: Tree, kernel: Any, a: Array, b: Array) -> Array | None:
    """Unlike a product with the merged matrix, it needs no dense gradient."""
    if not isinstance(x, jax.Array) or x.shape[-1:] != kernel.shape[:-1]:
      return None
    dtype = self.context.dtype
    low_rank = matmul.project(matmul.project(x, a, dtype), b, dtype)
    return matmul.project(x, kernel, dtype) + low_rank


@configurable
@dataclasses.dataclass(frozen=True)
class LoRA:
  """A function from a model, in any mode, to one with low-rank adapters.

  A matrix w becomes w + alpha / rank * a @ b. The factors are new weights, such
  as 'block_0.FeedForward.up.kernel.lora_a', so train with
  `trainable='*.lora_*'`. Since b starts at zero, so does the change. The result
  shares all other weights with the model, which is left as it is.

  Attributes:
    rank: The inner size of a @ b.
    alpha: Sets the scale of the change.
    pattern: Globs over the names of `tl.named` and the paths of layers. They
      choose among the matrices that layers declare with `input_axes`. By
      default it takes all but embeddings and output layers.
    base_dtype: How `train` holds the frozen matrices: 'float32', 'bfloat16' or
      'int8'. By default it is the precision of its products.
  """

  rank: int = 8
  alpha: float = 32.0
  pattern: str | Sequence[str] | None = None
  base_dtype: str | None = None

  def __post_init__(self) -> None:
    is_count = isinstance(self.rank, int) and self.rank > 0
    if not (is_count and 0 < self.alpha < math.inf):
      raise ValueError(
        "LoRA's rank is a whole number and its alpha a number, both above 0, "
        f'not {self.rank!r} and {self.alpha!r}.'
      )
    if self.base_dtype not in (None, 'float32', 'bfloat16', 'int8'):
      raise ValueError(
        "base_dtype is 'float32', 'bfloat16' or 'int8', not "
        f'{self.base_dtype!r}.'
      )

  @property
  def scale(self) -> float:
    """What a @ b is multiplied by."""
    return self.alpha / self.rank

  def __call__(self, model: Layer) -> Layer:
    """The adapted model. It is initialised if `model` is."""
    if tree.find(model, _Adapted):
      raise ValueError('This model has an adapter already. Merge it first.')
    chosen, adapted = self._choose(model), dict[passes.Variables, Layer]()
    for own, (path, layer) in tree.unique(model).items():
      # With the number that tells it from its neighbours of that name.
      label = layer.path_name + path.rpartition(layer.path_name)[2]
      factors: dict[str, Layer] = {
        name: _Factors(
          layer.weight_axes[name], inputs, self.rank, self.scale
        ).named(f'{label}.{name}')
        for name, inputs in layer.int8_inputs.items()
        if f'{path}.{name}' in chosen
      }
      if factors:
        adapted[own] = _Adapted(layer, factors, self.scale)
    result = replacing.rewrite(model, lambda _, x: adapted.get(x.own_variables))
    if model.is_stock:
      tree.mark_stock(result)
    if model.input_signature is not None:
      result.init(model.input_signature, use_cache=True)
    return result

  def _choose(self, model: Layer) -> set[str]:
    """The names of the matrices to adapt."""
    tied = {x.sublayers[0].own_variables for x in tree.find(model, Unembedding)}
    axes = {
      f'{path}.{name}': layer.weight_axes[name]
      for own, (path, layer) in tree.unique(model).items()
      for name in layer.int8_inputs
      if own not in tied
    }
    if self.pattern is None:
      found = {name for name in axes if 'vocab' not in axes[name]}
      if not found:
        raise ValueError(
          'This model has no matrix to adapt. A layer declares one with '
          'tl.Weight(..., input_axes=).'
        )
      return found
    globs = tree.globs(self.pattern)
    for glob in globs or ['']:
      if not any(tree.matches(name, glob) for name in axes):
        raise ValueError(
          f'No matrix to adapt matches {glob!r}. Their names are like '
          f'{tree.some(list(axes))}. A tied embedding cannot be adapted.'
        )
    return {name for name in axes if tree.matches(name, globs)}


def merged(model: Layer) -> dict[str, Array]:
  """An adapted model's weights, for the model that has no adapters.

  They are named as `tl.named` would, so `lm.set_weights` takes them.
  """
  weights = {k: int8.dequantize(w) for k, w in tree.stored(model).items()}
  for path, layer in tree.unique(model).values():
    if isinstance(layer, _Factors):
      a, b = weights.pop(path + A), weights.pop(path + B)
      change = jnp.matmul(a, b, precision='highest')
      weights[path] += layer.weight_settings[SCALE] * change
  return weights
