"""The position-wise part of a Transformer block."""

from collections.abc import Callable, Sequence

from jaxlm.config import configurable
from jaxlm.layers import initializers as init
from jaxlm.layers.activations import Relu
from jaxlm.layers.base import Layer
from jaxlm.layers.combinators import Branch, Multiply, Serial
from jaxlm.layers.core import Dense, Dropout


@configurable
def FeedForward(
  d_model: int,
  d_ff: int,
  activation: Callable[[], Layer] = Relu,
  gated: bool = False,
  dropout: float = 0.0,
  dropout_shared_axes: Sequence[int] | None = None,
  use_bias: bool = True,
  output_initializer: init.Initializer | None = None,
  mode: str = 'train',
) -> Layer:
  """down(activation(up(x))), or if gated down(activation(gate(x)) * up(x))."""

  def widen(name: str) -> Layer:
    return Dense(d_ff, use_bias=use_bias, axes=('embed', 'mlp')).named(name)

  down = Dense(
    d_model,
    output_initializer or init.GlorotUniformInitializer(),
    use_bias=use_bias,
    axes=('mlp', 'embed'),
  )
  return Serial(
    [Branch([widen('gate'), activation()], widen('up')), Multiply()]
    if gated
    else [widen('up'), activation()],
    Dropout(dropout, dropout_shared_axes, mode),
    down.named('down'),
    name='FeedForward',
  )
