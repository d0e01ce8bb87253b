"""From the product of a query and a key to their attention score."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# The score of a key that a query does not see. It is finite, so that a query
# that sees no key of a block gives no NaN.
HIDDEN = -1e30
_STATIC = {'static': True}
# From (query positions [queries, 1], key positions [1, keys], the index of a
# head, the number of heads) to what broadcasts to [queries, keys].
ScoreBias = Callable[[Array, Array, Array, int], Array]


@dataclasses.dataclass(frozen=True)
class _ByHeadIndex:
  """A `Bias.function` whose one parameter is the head's index.

  Unlike closures, two of these can be equal, so like layers are traced once.
  """

  bias: ScoreBias
  n_heads: int

  def __call__(self, index: Array, queries: Array, keys: Array) -> Array:
    return self.bias(queries, keys, index.astype(jnp.int32), self.n_heads)


def _over_rows(f: Callable[..., Array]) -> Callable[..., Array]:
  """`jax.vmap`, in which an array with one row serves for every row.

  Unlike a broadcast, it lets heads that share positions share a table look-up.
  """

  def mapped(*arrays: Array) -> Array:
    n = max(map(len, arrays))
    axes = [0 if len(x) == n else None for x in arrays]
    return jax.vmap(f, axes)(*(x if len(x) == n else x[0] for x in arrays))

  return mapped


def _by_offset(biases: Array, queries: Array, keys: Array) -> Array:
  """A `Bias.function` whose parameters are those of `Bias.of_offsets`."""
  return biases.take(keys - queries + len(biases) // 2, mode='clip')


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bias:
  """An additive term of each score, which depends on its pair's positions.

  Kernels compute it a block at a time, so it takes no [length, length] array.

  Attributes:
    function: From one head's parameters, the queries' positions [queries, 1]
      and the keys' [1, keys] to what broadcasts to [queries, keys].
    parameters: float[batch, heads, ...], such as ALiBi's slopes or the table of
      T5's relative bias. Kernels give their gradient, so they can be learned.
    queries: int[batch, 1, queries], the position of each query.
    keys: int[batch, 1, keys], the position of each key.
  """

  function: Callable[[Array, Array, Array], Array] = dataclasses.field(
    metadata=_STATIC
  )
  parameters: Array
  queries: Array
  keys: Array

  @classmethod
  def of_heads(
    cls, bias: ScoreBias, n_heads: int, queries: Array, keys: Array
  ) -> 'Bias':
    """A fixed bias, for queries and keys at positions [batch, 1, length]."""
    indices = jnp.broadcast_to(
      jnp.arange(n_heads, dtype=jnp.float32), (len(queries), n_heads)
    )
    return cls(_ByHeadIndex(bias, n_heads), indices, queries, keys)

  @classmethod
  def of_offsets(cls, biases: Array, queries: Array, keys: Array) -> 'Bias':
    """A relative bias, for queries and keys at positions [batch, 1, length].

    `biases` is [heads, 2 * n + 1], for keys from n positions before the query
    to n after it. Farther keys get the outermost entries.
    """
    shape = len(queries), *biases.shape
    rows = jnp.broadcast_to(biases.astype(jnp.float32), shape)
    return cls(_by_offset, rows, queries, keys)

  def values(self) -> Array:
    """The bias of every pair: float32[batch, heads, queries, keys]."""

    def of_head(parameters: Array, queries: Array, keys: Array) -> Array:
      bias = self.function(parameters, queries[:, None], keys[None, :])
      return jnp.broadcast_to(bias, (*queries.shape, *keys.shape))

    arrays = self.parameters, self.queries, self.keys
    bias = _over_rows(_over_rows(of_head))(*arrays)
    return jnp.maximum(bias.astype(jnp.float32), HIDDEN)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
  """A score is `soft_cap * tanh(scale * q.k / soft_cap) + bias`.

  Attributes:
    scale: None for d_head ** -0.5.
    soft_cap: None for no cap.
    bias: None for no bias.
  """

  scale: float | None = dataclasses.field(default=None, metadata=_STATIC)
  soft_cap: float | None = dataclasses.field(default=None, metadata=_STATIC)
  bias: Bias | None = None

  def scaled(self, q: Array) -> Array:
    """Queries, [..., d_head], times the scale."""
    return q * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)

  def scores(self, products: Array, visible: Array) -> Array:
    """Caps, biases and masks [batch, heads, queries, keys] scaled products."""
    if self.soft_cap is not None:
      products = self.soft_cap * jnp.tanh(products / self.soft_cap)
    bias = 0 if self.bias is None else self.bias.values()
    return products + jnp.where(visible, bias, HIDDEN)

  @property
  def parameters(self) -> Array | None:
    """Those of the bias, if there is one."""
    return None if self.bias is None else self.bias.parameters

  def with_bias(self, **fields: Any) -> 'Scoring':
    """A copy whose bias, if it has one, has these fields replaced."""
    if self.bias is None:
      return self
    bias = dataclasses.replace(self.bias, **fields)
    return dataclasses.replace(self, bias=bias)

  def cotangent(self, d_parameters: Array | None) -> 'Scoring':
    """The gradient of the parameters, as a custom gradient returns it."""
    return self.with_bias(parameters=d_parameters, queries=None, keys=None)

  def part(
    self, queries: Callable[[Array], Array], keys: Callable[[Array], Array]
  ) -> 'Scoring':
    """For the tokens that two functions select from [batch, 1, length]."""
    if self.bias is None:
      return self
    return self.with_bias(
      queries=queries(self.bias.queries), keys=keys(self.bias.keys)
    )

  def cut(self, queries: slice, keys: slice) -> 'Scoring':
    """For a slice of the queries and a slice of the keys."""
    return self.part(lambda x: x[..., queries], lambda x: x[..., keys])
