"""Which pairs of tokens attention keeps. Arrays are [batch, heads, ...].

Where all rows or heads are alike, an array may have just one.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_STATIC = {'static': True}
Bounds = tuple[Array, Array, Array]  # The arguments of `band`.


@jax.jit
def band(first: Array, last: Array, keys: Array) -> Array:
  """Shows each query the keys numbered `first` to `last`: [..., q, k]."""
  keys = keys[..., None, :]
  return (first[..., None] <= keys) & (keys <= last[..., None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
  """Drops a pair by the product of a random odd number for each of its tokens.

  So the same pairs go in every kernel, however it cuts or sorts the tokens.
  """

  rate: float = dataclasses.field(metadata=_STATIC)
  queries: Array
  keys: Array

  @classmethod
  def draw(cls, rate: float, rng: Array, q: Array, k: Array) -> 'Dropout':
    shapes = q.shape[:3], (*q.shape[:2], k.shape[2])
    pairs = zip(jax.random.split(rng), shapes, strict=True)
    return cls(rate, *(jax.random.bits(*pair) | 1 for pair in pairs))

  def part(
    self, queries: Callable[[Array], Array], keys: Callable[[Array], Array]
  ) -> 'Dropout':
    return Dropout(self.rate, queries(self.queries), keys(self.keys))

  def cut(self, queries: slice, keys: slice) -> 'Dropout':
    return self.part(lambda x: x[..., queries], lambda x: x[..., keys])

  def keeps(self) -> Array:
    product = self.queries[..., None] * self.keys[..., None, :]
    return product >> 8 >= jnp.uint32(self.rate * 2**24)

  def __call__(self, weights: Array) -> Array:
    return jnp.where(self.keeps(), weights / (1 - self.rate), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalMask:
  """A position sees itself and the `window - 1` before it, by default all.

  Attributes:
    window: See above.
    dropout: On the weights.
    bounds: Narrow that, for padding, documents or chunks.
    documents: If given, the bounds only keep apart tokens that differ in this.
    stride: A promise that each window starts at a multiple of it.
    is_prompt: Whether decoding follows, so that the program runs only once.
  """

  window: int | None = dataclasses.field(default=None, metadata=_STATIC)
  dropout: Dropout | None = None
  bounds: Bounds | None = None
  documents: Array | None = None
  stride: int = dataclasses.field(default=1, metadata=_STATIC)
  is_prompt: bool = dataclasses.field(default=False, metadata=_STATIC)

  def as_bounds(self, length: int) -> Bounds:
    numbers = jnp.arange(length)[None, None]
    first = jnp.maximum(numbers + 1 - (self.window or length), 0)
    return self.bounds or (first, numbers, numbers)


def pad(x: Array, multiple: int, value: int = 0) -> Array:
  """Fills [batch, heads, length, ...] up to a multiple in length."""
  widths = [(0, 0)] * x.ndim
  widths[2] = 0, -x.shape[2] % multiple
  return jnp.pad(x, widths, constant_values=value)
