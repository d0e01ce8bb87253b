"""A model's large matrices in 8 bits, for evaluation and decoding."""

import functools

import jax

from jaxlm.core import modes, tree
from jaxlm.core.initialization import InitPass
from jaxlm.core.layer import Layer
from jaxlm.kernels import int8
from jaxlm.shapes import Tree


def checked(quantize: str | None) -> str | None:
  if quantize not in (None, 'int8'):
    raise ValueError(f"quantize is None or 'int8', not {quantize!r}.")
  return quantize


def adopt(model: Layer, source: Layer, signature: Tree = None) -> None:
  """`modes.adopt` from a quantised source."""
  if 'train' in tree.modes(model) and 'train' not in tree.modes(source):
    raise ValueError('Weights in 8 bits do not train; load without quantize.')
  InitPass.for_loading(model, signature or source.input_signature)
  quantize(model)
  modes.share(model, source)


def quantize(model: Layer) -> None:
  """Replaces the weights, or shapes, that layers list in `int8_inputs`."""
  for _, layer in tree.unique(model).values():
    # A subclass of the user's own may read its weights in other ways.
    if not (layer.int8_inputs and tree.is_built_in(layer)):
      continue
    weights, layout = jax.tree.flatten(layer.weights)
    for i, name in enumerate(layer.weight_axes):
      if (inputs := layer.int8_inputs.get(name)) is not None:
        convert = functools.partial(int8.quantize, inputs=inputs)
        if isinstance(weights[i], jax.ShapeDtypeStruct):
          convert = functools.partial(jax.eval_shape, convert)
        weights[i] = convert(weights[i])
    layer.weights = jax.tree.unflatten(layout, weights)
