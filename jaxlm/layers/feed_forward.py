"""The position-wise part of a Transformer block."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers import initializers as init
from jaxlm.layers.activations import Relu
from jaxlm.layers.basic import Dense, Dropout
from jaxlm.layers.combinators import Branch, Multiply, Serial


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
  use_bfloat16: bool = False,
) -> Layer:
  """down(activation(up(x))), or if gated down(activation(gate(x)) * up(x))."""
  options: Any = {'use_bias': use_bias, 'use_bfloat16': use_bfloat16}

  def widen(name: str) -> Layer:
    return Dense(d_ff, **options, axes=('embed', 'mlp')).named(name)

  down = Dense(
    d_model,
    output_initializer or init.GlorotUniformInitializer(),
    **options,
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
