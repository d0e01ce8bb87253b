"""Which pairs of tokens attention keeps. Arrays are [batch, heads, ...].

Where all rows or heads are alike, an array may have just one.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels.attention.score_options import Scoring

_STATIC = {'static': True}
Bounds = tuple[Array, Array, Array]  # The arguments of `band`.


@jax.jit
def band(first: Array, last: Array, keys: Array) -> Array:
  """A mask that shows each query an interval of keys: [..., queries, keys].

  Args:
    first: [..., queries], the least number that each query sees.
    last: [..., queries], the greatest.
    keys: [..., keys], the number of each key.
  """
  keys = keys[..., None, :]
  return (first[..., None] <= keys) & (keys <= last[..., None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
  """Attention dropout, whose mask takes no [queries, keys] array to store.

  Each token has a random odd number, and the product of two decides their pair.
  So every kernel drops the same pairs, however it cuts or sorts the tokens.

  Attributes:
    rate: The share of pairs to drop.
    queries: uint32[batch, heads, queries].
    keys: uint32[batch, heads, keys].
  """

  rate: float = dataclasses.field(metadata=_STATIC)
  queries: Array
  keys: Array

  @classmethod
  def draw(cls, rate: float, rng: Array, q: Array, k: Array) -> 'Dropout':
    """For queries and keys of [batch, heads, length, d_head]."""
    shapes = q.shape[:3], (*q.shape[:2], k.shape[2])
    pairs = zip(jax.random.split(rng), shapes, strict=True)
    return cls(rate, *(jax.random.bits(*pair) | 1 for pair in pairs))

  def part(
    self, queries: Callable[[Array], Array], keys: Callable[[Array], Array]
  ) -> 'Dropout':
    """For the tokens that two functions select from [batch, heads, length]."""
    return Dropout(self.rate, queries(self.queries), keys(self.keys))

  def cut(self, queries: slice, keys: slice) -> 'Dropout':
    """For a slice of the queries and a slice of the keys."""
    return self.part(lambda x: x[..., queries], lambda x: x[..., keys])

  def keeps(self) -> Array:
    """Whether each pair is kept: bool[batch, heads, queries, keys]."""
    product = self.queries[..., None] * self.keys[..., None, :]
    return product >> 8 >= jnp.uint32(self.rate * 2**24)

  def __call__(self, weights: Array) -> Array:
    """Drops and rescales weights of [batch, heads, queries, keys]."""
    return jnp.where(self.keeps(), weights / (1 - self.rate), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalMask:
  """Which pairs a causal kernel attends to, and how it weighs them.

  Attributes:
    window: How many positions each one sees, itself included; None for all.
    dropout: On the attention weights.
    bounds: The arguments of `band`, each [batch, 1, length], if padding,
      documents or chunks hide more than the window does.
    documents: [batch, 1, length] segment ids, if all that the bounds add is to
      keep apart tokens whose ids differ.
    stride: A promise that each window starts at a multiple of it.
    is_prompt: Whether decoding follows, so that the program runs only once.
    scoring: The scale, soft cap and bias of the scores.
  """

  window: int | None = dataclasses.field(default=None, metadata=_STATIC)
  dropout: Dropout | None = None
  bounds: Bounds | None = None
  documents: Array | None = None
  stride: int = dataclasses.field(default=1, metadata=_STATIC)
  is_prompt: bool = dataclasses.field(default=False, metadata=_STATIC)
  scoring: Scoring = dataclasses.field(default_factory=Scoring)

  def as_bounds(self, length: int) -> Bounds:
    """The whole mask as the arguments of `band`."""
    numbers = jnp.arange(length)[None, None]
    first = jnp.maximum(numbers + 1 - (self.window or length), 0)
    return self.bounds or (first, numbers, numbers)


def pad(x: Array, multiple: int, value: int = 0) -> Array:
  """Pads the length of [batch, heads, length, ...] up to a multiple."""
  widths = [(0, 0)] * x.ndim
  widths[2] = 0, -x.shape[2] % multiple
  return jnp.pad(x, widths, constant_values=value)
