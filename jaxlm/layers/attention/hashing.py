"""Locality-sensitive hashing (LSH), as in Reformer (Kitaev et al., 2020)."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.layers.choices import choose


@dataclasses.dataclass(frozen=True)
class Hashing:
  """Angular LSH: a vector's bucket is the nearest of some random directions.

  Attributes:
    n_hashes: The number of rounds, each of which hashes independently.
    n_buckets: In a round: an even number, a list of even factors, or None for
      about two for each chunk of the model's `max_len`.
    chunk_len: How many keys of its bucket a query reads in a round.
    seed: Fixes the directions outside training.
  """

  n_hashes: int
  n_buckets: int | Sequence[int] | None
  chunk_len: int
  seed: int

  def __post_init__(self) -> None:
    if self.n_hashes < 1:
      raise ValueError(f'n_hashes must be positive, not {self.n_hashes}.')
    factors = self.factors(1)
    if not factors or any(n < 2 or n % 2 for n in factors):
      raise ValueError(
        'n_buckets is a positive even number, a list of them or None; got '
        f'{self.n_buckets}.'
      )

  def factors(self, max_len: int) -> Sequence[int]:
    """The sizes of independent hashes that make up a bucket."""
    if self.n_buckets is not None:
      given = self.n_buckets
      return given if isinstance(given, Sequence) else [given]
    n = 2 * max(1, max_len // self.chunk_len)
    first = 2 ** math.ceil(math.log2(n) / 2)
    return [n] if n <= 128 else [first, n // (2 * first) * 2]

  def __call__(
    self, x: Array, hash_key: Callable[[int], Array], max_len: int
  ) -> Array:
    """The bucket of each vector in each round: [batch, heads, rounds, length].

    Args:
      x: [batch, heads, length, d_head].
      hash_key: From the seed to the PRNG key of the directions.
      max_len: The model's.
    """
    key, buckets = hash_key(self.seed), jnp.zeros((), int)
    for i, n in enumerate(self.factors(max_len)):
      shape = x.shape[1], x.shape[3], n // 2
      # A round's directions do not depend on how many rounds there are.
      directions = _directions(key, i, self.n_hashes, shape)
      scores = jnp.einsum(
        'bhld,rhdn->bhlrn',
        x.astype(jnp.float32),
        directions,
        precision='highest',
      )
      buckets = buckets * n + choose(scores, mirrored=True, time_axis=2)
    return buckets.swapaxes(2, 3)


def _directions(
  key: Array, factor: int, n_rounds: int, shape: tuple[int, ...]
) -> Array:
  """Random directions for one factor of a bucket: [n_rounds, *shape]."""

  def draw(i: Array) -> Array:
    own = jax.random.fold_in(jax.random.fold_in(key, i), factor)
    return jax.random.normal(own, shape, jnp.float32)

  # Outside training the key is known, and a decode step should not draw anew.
  with jax.ensure_compile_time_eval():
    return jax.vmap(draw)(jnp.arange(n_rounds))
