"""Recurrent layers. Padding holds their state, and a new document resets it."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import Dense
from jaxlm.layers.combinators import (
  Branch,
  Fn,
  Select,
  Serial,
  Split,
)
from jaxlm.layers.recurrent.time_scan import Scan, document_starts
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree

_SMALL = init.RandomNormalInitializer(1e-6)


class _Cell(Weighted):
  """(x, state) -> (output, state). Its kernels take x and the last output."""

  def __init__(self, n_units: int, weights: dict[str, Weight]) -> None:
    super().__init__(weights, n_in=2, n_out=2)
    self._n_units = n_units

  def _input_width(self, input_signature: Tree) -> int:
    return input_signature[0].shape[-1] + self._n_units

  def _require_state(self, state: Array, times: int) -> None:
    if state.shape[-1] != times * self._n_units:
      raise ValueError(
        f'Its state is {times} x n_units wide; in an RNNLM, set '
        f'rnn_cell_d_state_multiplier={times}.'
      )

  def _affine(self, x: Array, h: Array, prefix: str = '') -> Array:
    both = jnp.concatenate([x, h], axis=-1)
    return self.project(both, f'{prefix}kernel') + self.stored[f'{prefix}bias']


def _plus(initializer: init.Initializer, value: float) -> init.Initializer:
  return lambda shape, rng: initializer(shape, rng) + value


@configurable
class LSTMCell(_Cell):
  """Its state is [batch, 2 * n_units]: the cell, and then the output."""

  def __init__(
    self,
    n_units: int,
    forget_bias: float = 1.0,
    kernel_initializer: init.Initializer = init.GlorotUniformInitializer(),
    bias_initializer: init.Initializer = _SMALL,
  ) -> None:
    width, axes = 4 * n_units, ('embed', 'mlp')
    weights = {
      'kernel': Weight(
        kernel_initializer, (None, width), axes, input_axes=(0,)
      ),
      'bias': Weight(_plus(bias_initializer, forget_bias), (width,), axes[1:]),
    }
    super().__init__(n_units, weights)

  def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    x, state = inputs
    self._require_state(state, 2)
    cell, h = jnp.split(state, 2, axis=-1)
    gates = self._affine(x, h)
    write, value, keep, read = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(value)
    h = jax.nn.sigmoid(read) * jnp.tanh(cell)
    return h, jnp.concatenate([cell, h], axis=-1)


@configurable
class GRUCell(_Cell):
  """Its state is its output, [batch, n_units]."""

  def __init__(
    self,
    n_units: int,
    forget_bias: float = 0.0,
    kernel_initializer: init.Initializer = init.RandomUniformInitializer(0.01),
    bias_initializer: init.Initializer = _SMALL,
  ) -> None:
    width, axes = 2 * n_units, ('embed', 'mlp')
    gate_bias = _plus(bias_initializer, forget_bias)
    weights = {
      'gate_kernel': Weight(
        kernel_initializer, (None, width), axes, input_axes=(0,)
      ),
      'gate_bias': Weight(gate_bias, (width,), axes[1:]),
      'kernel': Weight(
        kernel_initializer, (None, n_units), axes, input_axes=(0,)
      ),
      'bias': Weight(bias_initializer, (n_units,), axes[1:]),
    }
    super().__init__(n_units, weights)

  def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    x, h = inputs
    self._require_state(h, 1)
    gates = jax.nn.sigmoid(self._affine(x, h, 'gate_'))
    keep, reset = jnp.split(gates, 2, axis=-1)
    value = jnp.tanh(self._affine(x, reset * h))
    h = keep * h + (1 - keep) * value
    return h, h


def Recurrent(
  cell: Layer, d_state: int | None, mode: str, return_state: bool = False
) -> Layer:
  """Scans a cell over time from zeros, or without `d_state` from an input."""
  zeros = Fn('Zeros', lambda x: jnp.zeros((len(x), d_state), jnp.float32))
  return Serial(
    Branch([], zeros) if d_state else None,
    Scan(cell, axis=1, mode=mode),
    None if return_state else Select([0], n_in=2),
  )


@configurable
def LSTM(
  n_units: int,
  mode: str = 'train',
  return_state: bool = False,
  initial_state: bool = False,
) -> Layer:
  """x -> outputs. The state can be a second input, and a second output."""
  d_state = None if initial_state else 2 * n_units
  return Recurrent(LSTMCell(n_units), d_state, mode, return_state)


@configurable
def GRU(n_units: int, mode: str = 'train') -> Layer:
  """A GRUCell run over [batch, length, d] -> [batch, length, n_units]."""
  return Recurrent(GRUCell(n_units), n_units, mode)


class Blend(Layer):
  """(forget, value) -> c, where c[t] = f c[t - 1] + (1 - f) value[t]."""

  def __init__(self, mode: str) -> None:
    super().__init__(n_in=2, mode=mode)

  def forward(self, inputs: tuple[Array, Array]) -> Array:
    forget, value = (x.astype(jnp.float32) for x in inputs)
    keep = self.context.mask(jax.nn.sigmoid(forget), 1)
    added = self.context.mask((1 - keep) * value)
    if (restarts := document_starts(self.context)) is not None:
      keep = jnp.where(restarts[..., None], 0, keep)
    # A step is an affine map, and those compose in any grouping.
    keep, c = jax.lax.associative_scan(
      lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (keep, added), axis=1
    )
    c = c if self.cache is None else c + keep * self.cache
    self.cache = c[:, -1:]
    return c


@configurable
def SRU(
  n_units: int, activation: Layer | None = None, mode: str = 'train'
) -> Layer:
  """The simple recurrent unit (Lei et al., 2018), on inputs of `n_units`."""

  def highway(c: Array, reset: Array, x: Array) -> Array:
    reset = jax.nn.sigmoid(reset)
    return reset * c + (1 - reset) * x * 3**0.5

  return Serial(
    Branch([Dense(3 * n_units), Split(3)], []),  # reset, forget, value, x
    Select([1, 2, 0]),
    Blend(mode),
    activation,
    Fn('Highway', highway),
    name='SRU',
  )
