"""Position signals: learned, sinusoidal and rotary."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.layers import initializers as init
from jaxlm.layers.base import Layer
from jaxlm.layers.core import Dropout, weight_dtype
from jaxlm.shapes import Tree


def _angles(positions: Any, d_feature: int, base: float = 10000.0) -> Any:
  """[..., ceil(d_feature / 2)] angles, from the fastest to the slowest."""
  rates = base ** (-np.arange(0, d_feature, 2) / d_feature)
  return positions[..., None] * rates


@configurable
class PositionalEncoding(Layer):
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

  pure_init = True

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
    super().__init__(mode=mode)
    self.max_len: int = max_len
    self.weight_axes = {'table': (None, 'embed'), 'projection': ()}
    self._dropout = Dropout(dropout, (0, *dropout_broadcast_dims), mode)
    self._dtype, self._d_feature = weight_dtype(use_bfloat16), d_feature
    self._zero_prob = start_from_zero_prob if mode == 'train' else 1.0
    self._max_offset = max_offset_to_add

  def init_weights_and_state(self, input_signature: Tree) -> None:
    d_input = input_signature.shape[-1]
    width = self._d_feature or d_input
    angles = _angles(np.arange(self.max_len), width)
    table = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
    table = table.reshape(self.max_len, -1)[:, :width].astype(self._dtype)
    self.weights = jax.device_put(table)
    if self._d_feature:
      projection = init.GlorotUniformInitializer()((width, d_input), self.rng)
      self.weights = self.weights, projection

  def forward(self, x: Array) -> Array:
    positions = self.positions(x)
    if self._zero_prob < 1:
      coin, die = self.new_rngs(2)
      room = jnp.minimum(self._max_offset, self.max_len - positions.max())
      offset = jax.random.randint(die, (), 0, room)
      positions += offset * (jax.random.uniform(coin) >= self._zero_prob)
    table, *projection = self.weights if self._d_feature else [self.weights]
    signal = jnp.take(table, positions, axis=0)
    return x + self._dropout(signal @ projection[0] if projection else signal)


@configurable
class SinusoidalPositions(Layer):
  """Adds a fixed signal: all the sines, then all the cosines."""

  def __init__(self, max_len: int | None = None, mode: str = 'train') -> None:
    super().__init__(mode=mode)
    self.max_len = max_len

  def forward(self, x: Array) -> Array:
    angles = _angles(jnp.asarray(self.positions(x)), x.shape[-1])
    signal = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return x + signal[..., : x.shape[-1]]


@configurable
class Rotary(Layer):
  """Rotates queries and keys, [batch, length, heads * d_head], by position.

  Feature i of a head pairs with feature i + d_head / 2, as in Llama.
  """

  def __init__(
    self,
    d_head: int,
    base: float = 10000.0,
    max_len: int | None = None,
    mode: str = 'train',
  ) -> None:
    if d_head % 2:
      raise ValueError(f'Rotary positions need an even d_head, not {d_head}.')
    super().__init__(n_in=2, n_out=2, mode=mode)
    self._d_head, self._base, self.max_len = d_head, base, max_len

  def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, ...]:
    positions = jnp.asarray(self.positions(inputs[0]))
    angles = _angles(positions, self._d_head, self._base)[:, :, None]
    # Or XLA would compute them anew for every row and head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))

    def rotate(x: Array) -> Array:
      a, b = jnp.split(x.reshape(*x.shape[:2], -1, self._d_head), 2, axis=-1)
      rotated = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
      return rotated.reshape(x.shape).astype(x.dtype)

    return tuple(map(rotate, inputs))
