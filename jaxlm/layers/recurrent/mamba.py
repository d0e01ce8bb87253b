"""Mamba-2 (Dao and Gu, 2024)."""

import jax
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers import initializers as init
from jaxlm.layers.attention.heads import output_projection
from jaxlm.layers.basic import divide
from jaxlm.layers.combinators import Branch
from jaxlm.layers.normalization import RMSNorm
from jaxlm.layers.recurrent.linear_recurrence import (
  Decay,
  LinearRecurrence,
  convolved,
  projection,
  split_heads,
)
from jaxlm.layers.weighted import Weight, Weighted


class Gain(Weighted):
  """Multiplies [batch, length, n, ...] by a weight for each of the n."""

  def __init__(self) -> None:
    ones = init.ConstantInitializer(1.0)
    super().__init__(
      {'scale': Weight(ones, lambda x: x.shape[2:3], ('heads',))}
    )

  def forward(self, x: Array) -> Array:
    return x * self.weights.reshape(-1, *[1] * (x.ndim - 3))


@configurable
class Mamba2(Layer):
  """A selective state space model on [batch, length, d_model].

  Each head keeps a [d_state, d_head] matrix, which a token decays and adds to
  by a time step of its own. So the cache does not grow. The paper's B, C and X
  are the keys, queries and values of a `LinearRecurrence`.

  Args:
    d_model: The output's width.
    d_state: The width of B and C.
    d_head: The width of a head, by default 64.
    expand: All the heads together are this many times as wide as the output.
    n_groups: How many groups of heads there are. Each has its own B and C, and
      is normalised alone.
    kernel_size: Of the convolution over X, B and C.
    use_bias: Whether the projections have biases.
    conv_bias: Whether the convolution has one.
    epsilon: Of the norm.
    output_initializer: For the output projection's kernel.
    mode: 'train', 'eval' or 'predict'.
  """

  only_calls_sublayers = True

  def __init__(
    self,
    d_model: int,
    d_state: int = 128,
    d_head: int | None = None,
    expand: int = 2,
    n_groups: int = 1,
    kernel_size: int = 4,
    use_bias: bool = False,
    conv_bias: bool = True,
    epsilon: float = 1e-5,
    output_initializer: init.Initializer | None = None,
    mode: str = 'train',
  ) -> None:
    width, states = expand * d_model, n_groups * d_state
    d_head = d_head or 64
    self._n_heads, self._n_groups = divide(width, d_head, 'd_head'), n_groups
    divide(self._n_heads, n_groups, 'n_groups')
    inputs = Branch(
      projection('gate', width, use_bias),
      *(
        convolved(
          projection(name, size, use_bias), kernel_size, conv_bias, mode
        )
        for name, size in (('x', width), ('b', states), ('c', states))
      ),
      [projection('step', self._n_heads, use_bias), Decay()],
    )
    parts = [
      LinearRecurrence(False, mode),
      Gain().named('skip'),
      RMSNorm(epsilon, affine=False),
      Gain().named('norm'),
      output_projection(d_model, output_initializer, use_bias),
    ]
    super().__init__(sublayers=[inputs, *parts], mode=mode)
    self.weight_settings = {'n_groups': n_groups}
    self.sizes = {'d_head': d_head}

  def forward(self, x: Array) -> Array:
    inputs, recurrence, skip, normalise, scale, output = self.sublayers
    gate, x, b, c, log_decay, step = inputs(x)
    x = split_heads(x, self._n_heads)
    b, c = (split_heads(each, self._n_groups) for each in (b, c))
    y = recurrence((c, b, x, log_decay, step)) + skip(x)
    y = split_heads(y.reshape(gate.shape) * jax.nn.silu(gate), self._n_groups)
    return output(scale(normalise(y).reshape(gate.shape)))
