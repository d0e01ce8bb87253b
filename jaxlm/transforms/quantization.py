"""A model's large matrices in 8 bits, for evaluation and decoding."""

import jax

from jaxlm.core import tree
from jaxlm.core.layer import Layer
from jaxlm.kernels import int8


def checked(quantize: str | None) -> str | None:
  """The `quantize` argument of a loaded model, if it is a known one."""
  if quantize not in (None, 'int8'):
    raise ValueError(f"quantize is None or 'int8', not {quantize!r}.")
  return quantize


def require_untrained(mode: str) -> None:
  if mode == 'train':
    raise ValueError('Weights in 8 bits do not train; load without quantize.')


def quantize(model: Layer) -> None:
  """Replaces the weights that a model's layers list in `int8_inputs`."""
  for _, layer in tree.unique(model).values():
    if not layer.int8_inputs:
      continue
    weights, layout = jax.tree.flatten(layer.weights, int8.is_int8)
    for i, name in enumerate(list(layer.weight_axes)[: len(weights)]):
      inputs = layer.int8_inputs.get(name)
      if inputs and not int8.is_int8(weights[i]) and weights[i].ndim > 1:
        weights[i] = int8.quantize(weights[i], inputs)
    layer.weights = jax.tree.unflatten(layout, weights)
