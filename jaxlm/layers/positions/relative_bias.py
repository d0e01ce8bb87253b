"""T5's relative position bias (Raffel et al., 2020)."""

import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.layers import initializers as init
from jaxlm.layers.weighted import Weight, Weighted

_MAX_DISTANCE = 2**20  # The output has an entry for each distance.


@configurable
class RelativeBias(Weighted):
  """Pushes a learned bias of attention scores, [heads, 2 * max_distance + 1].

  Entry `max_distance + d` is for a key that is d positions after its query, and
  attention gives farther keys the outermost entries. Its one weight is a
  [n_buckets, heads] table. Of a direction's buckets, half hold one distance
  each, and the others widen geometrically up to `max_distance`.

  Args:
    n_heads: The number of query heads.
    bidirectional: Whether half of the buckets are for keys after the query.
    n_buckets: How many biases each head learns.
    max_distance: Keys at least this far away share the last bucket.
  """

  def __init__(
    self,
    n_heads: int,
    bidirectional: bool = False,
    n_buckets: int = 32,
    max_distance: int = 128,
  ) -> None:
    table = Weight(
      init.RandomNormalInitializer(0.02), (n_buckets, n_heads), (None, 'heads')
    )
    super().__init__({'table': table}, n_in=0)
    n = n_buckets // 2 if bidirectional else n_buckets
    if not 0 < n // 2 < max_distance <= _MAX_DISTANCE:
      raise ValueError(
        'A relative bias needs two buckets for each direction, and a '
        f'max_distance above half their number, up to {_MAX_DISTANCE:,}; got '
        f'n_buckets={n_buckets} and max_distance={max_distance}.'
      )
    before = _buckets(n, max_distance)
    after = n + before[1:] if bidirectional else 0 * before[1:]
    self._buckets = np.concatenate([before[::-1], after])
    self.weight_settings = {
      'bias_bidirectional': bidirectional,
      'bias_max_distance': max_distance,
    }

  def forward(self, inputs: tuple[()]) -> Array:
    return self.params['table'][self._buckets].T


def _buckets(n_buckets: int, max_distance: int) -> np.ndarray:
  """The bucket of each distance from 0 to `max_distance`, in one direction."""
  n_exact = n_buckets // 2
  wide = np.geomspace(n_exact, max_distance, n_buckets - n_exact, False)
  # Rounding must not move a bucket's start past a whole distance, such as 16.
  starts = np.concatenate([np.arange(n_exact), wide - 1e-9])
  return np.searchsorted(starts, np.arange(max_distance + 1), 'right') - 1
