"""The multilayer perceptron."""

from collections.abc import Callable, Sequence

from jaxlm import layers as tl
from jaxlm.config import configurable


@configurable
def MLP(
  layer_widths: Sequence[int] = (128, 64),
  activation_fn: Callable[[], tl.Layer] = tl.Relu,
  out_activation: bool = False,
  flatten: bool = True,
  mode: str = 'train',
) -> tl.Layer:
  """Dense layers with activations between them. It is alike in every mode."""
  layers = [f for n in layer_widths for f in (tl.Dense(n), activation_fn())]
  return tl.Serial(
    tl.Flatten() if flatten else None, layers if out_activation else layers[:-1]
  )
