"""Convolutions, on inputs whose last axis is the channels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import weight_dtype
from jaxlm.layers.flax import Leaf
from jaxlm.layers.weighted import Weight, Weighted

_SMALL = init.RandomNormalInitializer(1e-6)


@configurable
class Conv(Leaf):
  """A convolution over as many axes as `kernel_size` has."""

  mixes_positions = True

  def __init__(
    self,
    filters: int,
    kernel_size: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Any = 'VALID',
    dimension_numbers: Sequence[str] = ('NHWC', 'HWIO', 'NHWC'),
    kernel_initializer: init.Initializer | None = None,
    bias_initializer: init.Initializer = _SMALL,
    use_bias: bool = True,
  ) -> None:
    space = dimension_numbers[0][1:-1]
    if tuple(dimension_numbers) != (f'N{space}C', f'{space}IO', f'N{space}C'):
      raise ValueError(
        f"dimension_numbers must put channels last, as ('NHWC', 'HWIO', "
        f"'NHWC') does; got {dimension_numbers}."
      )
    axes = (None,) * len(kernel_size) + ('embed', 'mlp')
    initializer = kernel_initializer or init.GlorotNormalInitializer()
    weights = {
      'kernel': Weight(initializer, (*kernel_size, None, filters), axes)
    }
    if use_bias:
      weights['bias'] = Weight(bias_initializer, (filters,), ('mlp',))
    module = nn.Conv(
      filters, tuple(kernel_size), strides, padding, use_bias=use_bias
    )
    super().__init__(module, type(self).__name__, weights)
    steps = strides or [1] * len(kernel_size)
    self.weight_settings = {'strides': steps, 'padding': padding}


@configurable
def Conv1d(
  filters: int,
  kernel_size: int,
  stride: int = 1,
  padding: Any = 'VALID',
  kernel_initializer: init.Initializer | None = None,
  bias_initializer: init.Initializer = _SMALL,
  use_bias: bool = True,
) -> Layer:
  """A Conv over [batch, length, channels]. It is not causal: see CausalConv."""
  return Conv(
    filters,
    (kernel_size,),
    (stride,),
    padding,
    kernel_initializer=kernel_initializer,
    bias_initializer=bias_initializer,
    use_bias=use_bias,
  )


@configurable
class CausalConv(Conv):
  """A convolution over time that ends at the present; it decodes."""

  def __init__(
    self,
    filters: int,
    kernel_width: int = 3,
    kernel_initializer: init.Initializer | None = None,
    bias_initializer: init.Initializer = _SMALL,
    use_bias: bool = True,
    mode: str = 'train',
  ) -> None:
    super().__init__(
      filters,
      (kernel_width,),
      None,
      'VALID',
      kernel_initializer=kernel_initializer,
      bias_initializer=bias_initializer,
      use_bias=use_bias,
    )
    self.mode, self._width = mode, kernel_width

  def forward(self, x: Array) -> Array:
    delayed, self.cache = self.context.lookback(x, self._width - 1, self.cache)
    return super().forward(jnp.stack(delayed[::-1], axis=2))[:, :, 0]


@configurable
class CausalDepthwiseConv(Weighted):
  """Mixes each channel with its own past; row i of the kernel is delay i.

  Attributes:
    activation: An elementwise function of the outputs, if any. The gradient
      recomputes it along with the convolution, and so stores only the input.
  """

  def __init__(
    self,
    kernel_size: int = 3,
    kernel_initializer: init.Initializer = init.GlorotUniformInitializer(),
    use_bfloat16: bool = False,
    mode: str = 'train',
    use_bias: bool = False,
  ) -> None:
    weights = {
      'kernel': Weight(kernel_initializer, (kernel_size, None), (None, None))
    }
    if use_bias:
      weights['bias'] = Weight(init.ConstantInitializer(), (None,))
    super().__init__(weights, weight_dtype(use_bfloat16), mode=mode)
    self._size = kernel_size
    self.activation: Callable[[Array], Array] | None = None

  def _weight_key(self, index: int) -> Array:
    return self.rng

  def forward(self, x: Array) -> Array:
    context = self.context

    @jax.checkpoint  # Or the gradient would store every delayed copy of x.
    def run(x: Array, params: Any, past: Any) -> tuple[Array, Array]:
      delayed, past = context.lookback(x, self._size - 1, past)
      taps = params['kernel']
      terms = (x * tap for x, tap in zip(delayed, taps, strict=True))
      y = functools.reduce(jnp.add, terms) + params.get('bias', 0)
      return self.activation(y) if self.activation else y, past

    y, self.cache = run(x, self.params, self.cache)
    return y
