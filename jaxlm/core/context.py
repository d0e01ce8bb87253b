"""What travels beside the data stack: validity, documents and precision."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
  """Describes the [batch, length] chunk that the layers are working on.

  Attributes:
    valid: False at padding, which may stand anywhere in a row. Outputs there
      mean nothing, and the other outputs do not depend on it.
    segments: Changes value where a packed row starts a new document.
    dtype: The dtype of matrix products; None keeps that of their operands.
    capacity: The most positions that will be decoded, and so the size that a
      growing cache needs. If it is None, a layer goes by its own `max_len`.
    kernel: For causal attention; by default the platform's.
    counted: False where a training row is padded to the length of its batch.
      Only `add_loss` and `add_metric` heed it, so kernels need no mask.
    n_filled: A promise that every position, in this chunk too, is below this.
      So attention need read no more of a larger cache.
  """

  valid: Array | np.ndarray | None = None
  segments: Array | np.ndarray | None = None
  dtype: Any = dataclasses.field(default=None, metadata={'static': True})
  capacity: int | None = dataclasses.field(
    default=None, metadata={'static': True}
  )
  kernel: str | None = dataclasses.field(
    default=None, metadata={'static': True}
  )
  counted: Array | np.ndarray | None = None
  n_filled: int | None = dataclasses.field(
    default=None, metadata={'static': True}
  )

  def for_another_sequence(self) -> 'Context':
    """Keeps the precision and the kernel, and nothing of the chunk's rows."""
    return Context(dtype=self.dtype, kernel=self.kernel)

  @property
  def is_plain(self) -> bool:
    """Whether every row is one unpadded document."""
    return self.valid is None and self.segments is None

  def mask(self, x: Array, fill: float = 0) -> Array:
    """Replaces the padding of `x`, [batch, length, ...], with `fill`."""
    return x if self.valid is None else _where(self.valid, x, fill)

  def real_tokens(self, shape: tuple[int, ...]) -> Array:
    """bool[batch, length]: the tokens that added losses and metrics count."""
    real = self.mask(jnp.ones(shape, bool))
    if self.counted is None or self.counted.shape != shape:
      return real
    return real & self.counted

  def count(self, length: int) -> Any:
    """The number of real tokens in each row, [batch, 1]."""
    return length if self.valid is None else self.valid.sum(1, keepdims=True)

  def indices(self, length: int) -> Array:
    """Numbers each row's real tokens from 0, and its padding -1."""
    return self.mask(self._preceding(length), -1)

  def positions(self, length: int) -> Array:
    """Numbers each document's real tokens from 0: [batch or 1, length]."""
    preceding = self._preceding(length)
    if self.segments is not None:
      starts = self.segments != jnp.roll(self.segments, 1, axis=1)
      preceding -= jax.lax.cummax(jnp.where(starts, preceding, 0), axis=1)
    return self.mask(preceding)

  def _preceding(self, length: int) -> Any:
    if self.valid is None:
      return np.arange(length, dtype=np.int32)[None]
    return jnp.cumsum(self.valid, axis=1) - self.valid

  def lookback(
    self, x: Array, n: int, past: Array | None = None
  ) -> tuple[list[Array], Array]:
    """Delays `x` by 0 to `n` real tokens, with zeros before a document.

    Args:
      x: [batch, length, ...].
      n: The longest delay.
      past: The `n` tokens before `x`, as an earlier call returned them.

    Returns:
      The n + 1 delayed copies of `x`, and the `past` for the next chunk.
    """
    x = jnp.asarray(x)
    batch, length, *features = x.shape
    if past is None:
      past = jnp.zeros((batch, n, *features), x.dtype)
    line = jnp.concatenate([past, x], axis=1)
    lags = range(n + 1)
    if self.valid is None:  # Slices keep a length split over devices.
      delayed = [line[:, n - i : n - i + length] for i in lags]
      past = line[:, length:]
    else:
      rows, places = jnp.arange(batch)[:, None], n + self.indices(length)
      line = line.at[rows, self.mask(places, n + length)].set(x, mode='drop')
      delayed = [line[rows, places - lag] for lag in lags]
      past = line[rows, self.count(length) + jnp.arange(n)]
    if self.segments is not None:
      positions = self.positions(length)
      delayed = [_where(positions >= i, delayed[i], 0) for i in lags]
    return delayed, past


def _where(condition: Any, x: Array, fill: float) -> Array:
  condition = jnp.expand_dims(condition, range(2, x.ndim))
  return jnp.where(condition, x, jnp.asarray(fill, x.dtype))
