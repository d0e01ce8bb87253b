"""Position signals: learned, axial, fixed-base and sinusoidal."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels import hardware
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import Dropout, drop, dropout_rate, weight_dtype
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import ShapeDtype


def rates(d_feature: int, base: float = 10000.0) -> np.ndarray:
  """ceil(d_feature / 2) angles a position, from the fastest to the slowest."""
  return base ** (-np.arange(0, d_feature, 2) / d_feature)


def _interleaved_sinusoids(shape: Sequence[int], rng: Array) -> Any:
  max_len, width = shape
  what = f'A table for max_len={max_len}'
  hardware.require_host_memory(20 * max_len * width, what)  # In float64.
  angles = np.arange(max_len)[:, None] * rates(width)
  table = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
  return table.reshape(max_len, -1)[:, :width].astype(np.float32)


@configurable
class PositionalEncoding(Weighted):
  """Adds a learned table, which starts as interleaved sines and cosines.

  Args:
    max_len: The table's length.
    dropout: The rate at which training drops parts of the signal.
    dropout_broadcast_dims: The axes along which it drops alike.
    use_bfloat16: Whether the table is stored in bfloat16.
    start_from_zero_prob: How often training numbers a batch from 0.
    max_offset_to_add: Otherwise it starts at a random number below this.
    d_feature: If given, the table is this wide and is projected to the input.
    mode: 'train', 'eval' or 'predict'.
  """

  def __init__(
    self,
    max_len: int = 2048,
    dropout: float = 0.0,
    dropout_broadcast_dims: Sequence[int] = (-2,),
    use_bfloat16: bool = False,
    start_from_zero_prob: float = 1.0,
    max_offset_to_add: int = 0,
    d_feature: int | None = None,
    mode: str = 'train',
  ) -> None:
    table = (
      _interleaved_sinusoids,
      (max_len, d_feature or None),
      (None, 'embed'),
    )
    weights = {'table': Weight(*table, weight_dtype(use_bfloat16))}
    if d_feature:
      glorot = init.GlorotUniformInitializer()
      weights['projection'] = Weight(glorot, (d_feature, None))
    super().__init__(weights, mode=mode)
    self.max_len: int = max_len
    self._dropout = Dropout(dropout, (0, *dropout_broadcast_dims), mode)
    self._zero_prob = start_from_zero_prob if mode == 'train' else 1.0
    self._max_offset = max_offset_to_add

  def _weight_key(self, index: int) -> Array:
    return self.rng

  def forward(self, x: Array) -> Array:
    positions = self.positions(x)
    if self._zero_prob < 1:
      coin, die = self.new_rngs(2)
      room = jnp.minimum(self._max_offset, self.max_len - positions.max())
      offset = jax.random.randint(die, (), 0, room)
      positions += offset * (jax.random.uniform(coin) >= self._zero_prob)
    table, *projection = self.params.values()
    signal = jnp.take(table, positions, axis=0)
    return x + self._dropout(signal @ projection[0] if projection else signal)


@configurable
class SinusoidalPositions(Layer):
  """Adds a fixed signal: all the sines, then all the cosines."""

  def __init__(self, max_len: int | None = None, mode: str = 'train') -> None:
    super().__init__(mode=mode)
    self.max_len, self.weight_settings = max_len, {'positions': 'sinusoidal'}

  def forward(self, x: Array) -> Array:
    return x + _sines_then_cosines(self.positions(x), x.shape[-1])


def _sines_then_cosines(positions: Array, d_feature: int) -> Array:
  angles = jnp.asarray(positions)[..., None] * rates(d_feature)
  signal = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
  return signal[..., :d_feature]


def _random_starts(
  layer: Layer, n_rows: int, limit: int, zero_one_in: int
) -> Array | int:
  """[n_rows, 1] offsets for training, so that it meets later positions too."""
  if layer.mode != 'train':
    return 0
  starts, dice = (
    jax.random.randint(layer.new_rng(), (n_rows, 1), 0, n)
    for n in (limit, zero_one_in)
  )
  return starts * (dice > 0)


@configurable
class SinCosPositionalEncoding(Layer):
  """SinusoidalPositions that training starts anywhere below `add_offset`."""

  def __init__(
    self,
    add_offset: int = 2048,
    dropout: float = 0.0,
    dropout_broadcast_dims: Sequence[int] = (-2,),
    start_from_zero_one_in: int = 2,
    mode: str = 'train',
  ) -> None:
    super().__init__(mode=mode)
    self.weight_settings = {'positions': 'sinusoidal'}
    self._starts = add_offset, start_from_zero_one_in
    self._dropout = Dropout(dropout, (0, *dropout_broadcast_dims), mode)

  def forward(self, x: Array) -> Array:
    positions = self.positions(x) + _random_starts(self, 1, *self._starts)
    return x + self._dropout(_sines_then_cosines(positions, x.shape[-1]))


@configurable
class AxialPositionalEncoding(Weighted):
  """Lays positions out on a grid, and joins a learned vector for each axis.

  It takes any length up to the product of `shape`. `d_embs` add up to the
  input's width. Dropout is on [batch, *shape, width].
  """

  def __init__(
    self,
    shape: Sequence[int] = (64, 64, 3),
    d_embs: Sequence[int] = (384, 384, 256),
    kernel_initializer: init.Initializer = init.RandomNormalInitializer(1.0),
    dropout: float = 0.0,
    dropout_broadcast_dims: Sequence[int] = (),
    mode: str = 'train',
  ) -> None:
    if len(shape) != len(d_embs) or min((*shape, *d_embs), default=0) < 1:
      raise ValueError(
        'The axial shape and d_embs need a positive entry for each axis; got '
        f'{shape} and {d_embs}.'
      )
    grids = 1 + np.diag(np.subtract(shape, 1))
    weights = {
      f'axis_{i}': Weight(kernel_initializer, (1, *grid, width))
      for i, (grid, width) in enumerate(
        zip(grids.tolist(), d_embs, strict=True)
      )
    }
    super().__init__(weights, mode=mode)
    self.max_len = math.prod(shape)
    self.max_len_origin = f', the product of pos_axial_shape={tuple(shape)}'
    self._shape, self._d_embs = tuple(shape), tuple(d_embs)
    self._rate = dropout_rate(dropout, mode)
    self._shared = {axis % (len(shape) + 2) for axis in dropout_broadcast_dims}

  def forward(self, x: Array) -> Array:
    if sum(self._d_embs) != x.shape[-1]:
      raise ValueError(f'd_embs={self._d_embs} must add up to {x.shape[-1]}.')
    places = jnp.unravel_index(self.positions(x), self._shape)
    tables = (w.reshape(-1, w.shape[-1]) for w in self.params.values())
    signal = jnp.concatenate(
      [table[place] for table, place in zip(tables, places, strict=True)], -1
    )
    if self._rate:
      full = len(x), *self._shape, x.shape[-1]
      shape = [1 if i in self._shared else n for i, n in enumerate(full)]
      kept = drop(jnp.ones(shape), self._rate, (), self.rng)
      where = zip((jnp.arange(len(x))[:, None], *places), shape, strict=False)
      signal *= kept[tuple(i % n for i, n in where)]
    return x + signal


@configurable
class FixedBasePositionalEncoding(Layer):
  """Writes a position in several bases, with a learned vector for each digit.

  A document's first position also gets a vector of its own. Training starts
  rows at random numbers, and drops the digits of one in `base_dropout_one_in`.
  """

  pure_init = True

  def __init__(
    self,
    bases: Sequence[int] = (11, 13, 14, 15),
    n_digits: int = 8,
    start_from_zero_one_in: int = 2,
    base_dropout_one_in: int = 100,
    mode: str = 'train',
    initializer: init.Initializer = init.RandomUniformInitializer(1e-4),
  ) -> None:
    super().__init__(mode=mode)
    self._bases, self._n_digits = tuple(bases), n_digits
    self._zero_one_in = start_from_zero_one_in
    self._drop_one_in, self._initializer = base_dropout_one_in, initializer
    names = [f'base_{b}_digit_{i}' for b in bases for i in range(n_digits)]
    self.weight_axes = dict.fromkeys([*names, 'start'], ())

  def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
    width, n = input_signature.shape[-1], self._n_digits
    if width % n:
      raise ValueError(f'n_digits={n} does not divide the width {width}.')

    def draw(*shape: int) -> Array:
      return self._initializer(shape, self.new_rng())

    digits = [[draw(1, width // n) for _ in range(n)] for _ in self._bases]
    self.weights = digits, draw(1, 1, width)

  def forward(self, x: Array) -> Array:
    (vectors, start), positions = self.weights, self.positions(x)
    largest = np.iinfo(np.int32).max
    room = min(min(self._bases) ** self._n_digits, largest) - x.shape[1]
    numbers = positions + _random_starts(self, len(x), room, self._zero_one_in)
    units = [
      [min(base**i, largest) for i in range(self._n_digits)]
      for base in self._bases
    ]
    digits = (
      numbers[..., None, None]
      // np.array(units, np.int32)
      % np.array(self._bases, np.int32)[:, None]
    )
    signal = (
      digits[..., None].astype(jnp.float32) * jnp.array(vectors)[:, :, 0]
    ).sum(2)
    signal = signal.reshape(*signal.shape[:2], -1)
    if self.mode == 'train':
      dice = jax.random.randint(self.rng, (len(x), 1, 1), 0, self._drop_one_in)
      signal *= dice > 0
    return x + signal + (positions == 0)[..., None] * start
