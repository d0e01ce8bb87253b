"""The elements of a Gymnasium space as short rows of symbols."""

import math
from typing import Any

import gin
import jax.numpy as jnp
import numpy as np
from jax import Array


class SpaceSerializer:
  """Turns the elements of a Gymnasium space into integer symbols, and back.

  `serialize` maps [batch, *space.shape] to [batch, representation_length], and
  `deserialize` is its inverse. `create` chooses the subclass for a space.

  Attributes:
    space: The space.
    vocab_size: The symbols are from 0 to one below this.
    representation_length: The symbols for one element.
    significance_map: [representation_length]: 0 for the most significant
      digits, 1 for the next, and so on.
  """

  significance_map: np.ndarray

  def __init__(self, space: Any, vocab_size: int) -> None:
    self.space, self.vocab_size = space, vocab_size

  @property
  def representation_length(self) -> int:
    return len(self.significance_map)

  def serialize(self, data: Any) -> Array:
    raise NotImplementedError

  def deserialize(self, representation: Any) -> Array:
    raise NotImplementedError

  def _rows(self, data: Any) -> Array:
    size, data = math.prod(self.space.shape), jnp.asarray(data)
    if not data.ndim or math.prod(data.shape[1:]) != size:
      raise ValueError(f'Expected a batch of {self.space}, not {data.shape}.')
    return data.reshape(len(data), size)


class MultiDiscreteSpaceSerializer(SpaceSerializer):
  """A symbol for each component, counted from the space's `start`."""

  def __init__(self, space: Any, vocab_size: int) -> None:
    super().__init__(space, vocab_size)
    sizes = sizes_of(space)
    if sizes.max() > vocab_size:
      raise ValueError(f'{space} does not fit in {vocab_size} symbols.')
    self._start = np.ravel(getattr(space, 'start', 0)).astype(np.int32)
    self.significance_map = np.zeros(len(sizes), np.int32)

  def serialize(self, data: Any) -> Array:
    return self._rows(data).astype(jnp.int32) - self._start

  def deserialize(self, representation: Any) -> Array:
    values = self._rows(representation) + self._start
    return values.reshape(-1, *self.space.shape)


class DiscreteSpaceSerializer(MultiDiscreteSpaceSerializer):
  """Serializes a Discrete as one symbol."""


@gin.configurable(
  module='jaxlm.rl.space_serializer', denylist=['space', 'vocab_size']
)
class BoxSpaceSerializer(SpaceSerializer):
  """Serializes each number of a Box as fixed-point digits.

  The digits give the number's position between the space's bounds.
  Deserializing gives the lower edge of the interval that has those digits.

  Args:
    space: A Box.
    vocab_size: The base of the digits.
    precision: The digits for each number.
    max_range: The space's bounds, which may be infinite, are clipped to this.
  """

  def __init__(
    self,
    space: Any,
    vocab_size: int,
    precision: int = 2,
    max_range: tuple[float, float] = (-100.0, 100.0),
  ) -> None:
    if precision < 1 or vocab_size < 2:
      raise ValueError('A Box needs a digit or more, of two symbols or more.')
    super().__init__(space, vocab_size)
    low, high = (
      np.ravel(x).astype(np.float32) for x in (space.low, space.high)
    )
    self._low = np.maximum(low, max_range[0])
    self._width = np.minimum(high, max_range[1]) - self._low
    if (self._width < 0).any():
      raise ValueError(f'{space} lies outside max_range={max_range}.')
    self._precision = precision
    self.significance_map = np.tile(np.arange(precision, dtype='i'), len(low))

  def serialize(self, data: Any) -> Array:
    widths, digits = np.where(self._width, self._width, 1), []
    rest = jnp.clip((self._rows(data) - self._low) / widths, 0, 1)
    for _ in range(self._precision):
      rest *= self.vocab_size
      digits.append(jnp.minimum(jnp.floor(rest), self.vocab_size - 1))
      rest -= digits[-1]
    return jnp.stack(digits, -1).reshape(len(rest), -1).astype(jnp.int32)

  def deserialize(self, representation: Any) -> Array:
    worth = float(self.vocab_size) ** -(1 + self.significance_map)
    parts = jnp.asarray(representation) * worth
    shares = parts.reshape(len(parts), -1, self._precision).sum(-1)
    return (self._low + shares * self._width).reshape(-1, *self.space.shape)


_KINDS: dict[str, type[SpaceSerializer]] = {
  'Box': BoxSpaceSerializer,
  'Discrete': DiscreteSpaceSerializer,
  'MultiDiscrete': MultiDiscreteSpaceSerializer,
}


def _kind(space: Any) -> str | None:
  # By name, so that the spaces of Gym do as well as those of Gymnasium.
  names = (kind.__name__ for kind in type(space).__mro__)
  return next(filter(_KINDS.__contains__, names), None)


def sizes_of(space: Any) -> np.ndarray:
  """How many values each component of a discrete space has."""
  if (kind := _kind(space)) not in ('Discrete', 'MultiDiscrete'):
    raise ValueError(f'Expected a Discrete or a MultiDiscrete, not {space}.')
  return np.ravel(space.n if kind == 'Discrete' else space.nvec)


def create(space: Any, vocab_size: int) -> SpaceSerializer:
  """Returns a `SpaceSerializer` from a Gymnasium space to `vocab_size` ids.

  The space must be a Discrete, a MultiDiscrete or a Box.
  """
  if (kind := _kind(space)) is None:
    raise ValueError(f'Only {", ".join(_KINDS)} serialize, and not {space}.')
  return _KINDS[kind](space, vocab_size)
