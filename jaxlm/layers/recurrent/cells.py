"""Recurrent layers. Padding holds their state, and a new document resets it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core import passes
from jaxlm.core.context import Context
from jaxlm.core.layer import Layer
from jaxlm.core.lifting import Lifted
from jaxlm.kernels.matmul import project
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import Dense
from jaxlm.layers.combinators import (
  Branch,
  Combinator,
  Fn,
  Layers,
  Select,
  Serial,
  Split,
  as_layer,
  as_stack,
  bare,
)
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree

_SMALL = init.RandomNormalInitializer(1e-6)


def _restarts(context: Context) -> Array | None:
  """[batch, length], true at the first token of each packed document."""
  if context.segments is None:
    return None
  return context.mask(context.positions(context.segments.shape[1]) == 0)


def _pick(rows: Any, chosen: Tree, other: Tree) -> Tree:
  def pick(a: Array, b: Array) -> Array:
    return jnp.where(jnp.expand_dims(rows, range(1, a.ndim)), a, b)

  return other if rows is None else jax.tree.map(pick, chosen, other)


@configurable
class Scan(Combinator):
  """Runs a layer along `axis`. Its last `n_carry` outputs are its next inputs.

  Axis 1 is taken for time. In predict mode the carry goes on from the last
  call. With `remat`, the backward pass recomputes the inside of each step.
  """

  def __init__(
    self,
    layer: Layers,
    axis: int = 0,
    n_carry: int = 1,
    remat: bool = False,
    mode: str = 'train',
  ) -> None:
    layer = as_layer(layer)
    super().__init__(
      layer.n_in, layer.n_out, None, sublayers=[layer], mode=mode
    )
    self._axis, self._n_carry, self._remat = axis, n_carry, remat

  def forward(self, inputs: Tree) -> Tree:
    [layer], axis, stack = self.sublayers, self._axis, as_stack(inputs)
    n_xs, n_ys = self.n_in - self._n_carry, self.n_out - self._n_carry
    xs = tuple(jnp.moveaxis(x, axis, 0) for x in stack[:n_xs])
    first, inner = stack[n_xs:], self.context.for_another_sequence()
    context = self.context if axis == 1 else inner
    if passes.initialising():
      y = as_stack(layer(bare([*(x[0] for x in xs), *first]), context=inner))
      ys = [jnp.broadcast_to(a, (len(xs[0]), *a.shape)) for a in y[:n_ys]]
      return bare([*(jnp.moveaxis(a, 0, axis) for a in ys), *y[n_ys:]])
    run, weights = Lifted(layer, passes.running().scope), layer.weights

    def step(past: Tree, now: Tree) -> Tree:
      (carry, state), (x, key, is_padding, restarts) = past, now
      carry = _pick(restarts, first, carry)
      (y, state, aux), _ = run(bare(x + carry), weights, state, key, inner)
      y = as_stack(y)
      return (_pick(is_padding, carry, y[n_ys:]), state), (y[:n_ys], aux)

    is_padding = None if context.valid is None else ~context.valid
    flags = jax.tree.map(jnp.transpose, (is_padding, _restarts(context)))
    (last, layer.state), (ys, aux) = jax.lax.scan(
      jax.checkpoint(step) if self._remat else step,
      (self.cache or first, layer.state),
      (xs, jax.random.split(self.rng, len(xs[0])), *flags),
    )
    self.aux_outputs.absorb(aux)
    self.cache = last
    return bare([*(jnp.moveaxis(y, 0, axis) for y in ys), *last])


class _Cell(Weighted):
  """(x, state) -> (output, state). Its kernels take x and the last output."""

  def __init__(self, n_units: int, weights: dict[str, Weight]) -> None:
    super().__init__(weights, n_in=2, n_out=2)
    self._n_units = n_units
    self.int8_inputs = {name: (0,) for name in weights if 'kernel' in name}

  def _input_width(self, input_signature: Tree) -> int:
    return input_signature[0].shape[-1] + self._n_units

  def _require_state(self, state: Array, times: int) -> None:
    if state.shape[-1] != times * self._n_units:
      raise ValueError(
        f'Its state is {times} x n_units wide; in an RNNLM, set '
        f'rnn_cell_d_state_multiplier={times}.'
      )

  def _affine(self, x: Array, h: Array, kernel: Array, bias: Array) -> Array:
    both = jnp.concatenate([x, h], axis=-1)
    return project(both, kernel, self.context.dtype) + bias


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
      'kernel': Weight(kernel_initializer, (None, width), axes),
      'bias': Weight(_plus(bias_initializer, forget_bias), (width,), axes[1:]),
    }
    super().__init__(n_units, weights)

  def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    x, state = inputs
    self._require_state(state, 2)
    cell, h = jnp.split(state, 2, axis=-1)
    gates = self._affine(x, h, *self.weights)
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
      'gate_kernel': Weight(kernel_initializer, (None, width), axes),
      'gate_bias': Weight(gate_bias, (width,), axes[1:]),
      'kernel': Weight(kernel_initializer, (None, n_units), axes),
      'bias': Weight(bias_initializer, (n_units,), axes[1:]),
    }
    super().__init__(n_units, weights)

  def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    x, h = inputs
    self._require_state(h, 1)
    gates = jax.nn.sigmoid(self._affine(x, h, *self.weights[:2]))
    keep, reset = jnp.split(gates, 2, axis=-1)
    value = jnp.tanh(self._affine(x, reset * h, *self.weights[2:]))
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
  return Recurrent(GRUCell(n_units), n_units, mode)


class _Blend(Layer):
  """(forget, value) -> c, where c[t] = f c[t - 1] + (1 - f) value[t]."""

  def __init__(self, mode: str) -> None:
    super().__init__(n_in=2, mode=mode)

  def forward(self, inputs: tuple[Array, Array]) -> Array:
    forget, value = (x.astype(jnp.float32) for x in inputs)
    keep = self.context.mask(jax.nn.sigmoid(forget), 1)
    added = self.context.mask((1 - keep) * value)
    if (restarts := _restarts(self.context)) is not None:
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
    _Blend(mode),
    activation,
    Fn('Highway', highway),
    name='SRU',
  )
