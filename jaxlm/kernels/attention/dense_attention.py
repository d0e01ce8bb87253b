"""Attention under any mask, in plain XLA. Its gradient stores no scores.

`forward`, `merge` and `backward` are the steps of FlashAttention (Dao et al.,
2022) for one block of queries and keys. The other XLA kernels are built on
them, and take arrays of the same shapes:

  q: [batch, heads, queries, d_head]
  k: [batch, kv_heads, keys, d_head]
  v: [batch, kv_heads, keys, d_value]
  y: [batch, heads, queries, d_value], the output
  logsumexp: float32[batch, heads, queries, 1], of each query's scores

Each key and value head serves a group of neighbouring query heads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.kernels import derivatives, hardware, precision
from jaxlm.kernels.attention.masks import Dropout
from jaxlm.kernels.attention.score_options import Scoring

_MANY_SCORES = 2**19
# The arguments of `forward`.
Operands = tuple[Array, Array, Array, Array, Dropout | None, Scoring]
_Residuals = tuple[Operands, Array, Array]  # With the logsumexp and the output.


class Gradients(NamedTuple):
  """Those of queries, keys, values and, if any, a score bias's parameters."""

  q: Array
  k: Array
  v: Array
  bias: Array | None

  @classmethod
  def zeros(cls, q: Array, k: Array, v: Array, scoring: Scoring) -> 'Gradients':
    """In float32, for summing over blocks."""
    like = cls(q, k, v, scoring.parameters)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like)

  def add_bias(self, part: Array | None) -> Array | None:
    """The bias's gradient plus that of a block."""
    if self.bias is None or part is None:
      return None
    return self.bias + part.reshape(self.bias.shape)

  def cotangents(
    self, dtype: Any, scoring: Scoring
  ) -> tuple[Array, Array, Array, Scoring]:
    """For q, k, v and `scoring`, in the dtypes of those."""
    q, k, v = (x.astype(dtype) for x in self[:3])
    bias = jax.tree.map(
      lambda dx, x: dx.astype(x.dtype), self.bias, scoring.parameters
    )
    return q, k, v, scoring.cotangent(bias)


@jax.jit  # So that like layers are traced once.
def attend(
  q: Array,
  k: Array,
  v: Array,
  visible: Array,
  dropout: Dropout | None = None,
  scoring: Scoring = Scoring(),
) -> Array:
  """Softmax attention: [batch, heads, queries, d_value].

  Args:
    q: [batch, heads, queries, d_head].
    k: [batch, kv_heads, keys, d_head].
    v: [batch, kv_heads, keys, d_value].
    visible: Whether a query sees a key. It broadcasts to [batch, heads,
      queries, keys].
    dropout: On the attention weights.
    scoring: The scale, soft cap and bias of the scores.
  """
  visible = jnp.expand_dims(visible, range(4 - visible.ndim))
  q = scoring.scaled(q)
  return sharding.by_heads(_attend, q, k, v, visible, dropout, scoring)


def _einsum(equation: str, a: Array, b: Array) -> Array:
  """A product summed in float32, where `a` is [batch, heads, queries, size]."""
  product = functools.partial(
    jnp.einsum, equation, preferred_element_type=jnp.float32
  )
  if a.shape[2] == 1:
    return precision.with_vector(product, a, b)
  return product(a, b)


def _products(q: Array, k: Array) -> Array:
  """Of every query and key: [batch, heads, queries, keys]."""
  folded = _einsum('bhqd,bhkd->bhqk', _fold(q, k), k)
  return folded.reshape(*q.shape[:3], -1)


def _sum_over_keys(weights: Array, v: Array) -> Array:
  """[batch, heads, queries, keys] @ v: [batch, heads, queries, d_value]."""
  folded = _einsum('bhqk,bhkd->bhqd', _fold(weights, v), v)
  return folded.reshape(*weights.shape[:3], -1)


def _sum_over_queries(weights: Array, x: Array, k: Array) -> Array:
  """weights.T @ x, summed over each group too: [batch, kv_heads, keys, d]."""
  return _einsum('bhqk,bhqd->bhkd', _fold(weights, k), _fold(x, k))


def _fold(x: Array, like: Array) -> Array:
  """Joins the queries of each group, so that its keys are read only once."""
  return x.reshape(*like.shape[:2], -1, x.shape[-1]).astype(like.dtype)


def forward(
  q: Array,
  k: Array,
  v: Array,
  visible: Array,
  dropout: Dropout | None = None,
  scoring: Scoring = Scoring(),
) -> tuple[Array, Array]:
  """The output and the logsumexp, for queries that are already scaled."""
  scores = scoring.scores(_products(q, k), visible)
  top = scores.max(-1, keepdims=True)
  weights = jnp.exp(scores - top)
  total = weights.sum(-1, keepdims=True)
  y = _sum_over_keys(dropout(weights) if dropout else weights, v) / total
  return y.astype(v.dtype), top + jnp.log(total)


def merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
  """The (output, logsumexp) over all keys, from those over disjoint sets."""
  total = functools.reduce(jnp.logaddexp, [own for _, own in parts])
  shares = [y * jnp.exp(own - total) for y, own in parts]
  return functools.reduce(jnp.add, shares), total


def mean_gradient(y: Array, dy: Array) -> Array:
  """FlashAttention's D = rowsum(dy * y): [batch, heads, queries, 1].

  The softmax subtracts it from the gradient of each of a query's weights.
  """
  return (dy.astype(jnp.float32) * y).sum(-1, keepdims=True)


def backward(
  q: Array,
  k: Array,
  v: Array,
  visible: Array,
  dropout: Dropout | None,
  scoring: Scoring,
  logsumexp: Array,
  mean: Array,
  dy: Array,
) -> Gradients:
  """The gradients from one block of keys, whose scores it computes again.

  The first six arguments are those of `forward`. The `logsumexp`, the `mean`
  of `mean_gradient` and the output's gradient `dy` are those over all keys.
  """

  def score(products: Array, parameters: Array | None) -> Array:
    return scoring.with_bias(parameters=parameters).scores(products, visible)

  drop = dropout or (lambda x: x)
  scores, pullback = jax.vjp(score, _products(q, k), scoring.parameters)
  weights = jnp.exp(scores - logsumexp)
  d_products, d_bias = pullback(weights * (drop(_products(dy, v)) - mean))
  grads = (
    _sum_over_keys(d_products, k),
    _sum_over_queries(d_products, q, k),
    _sum_over_queries(drop(weights), dy, v),
  )
  dq, dk, dv = (grad.astype(q.dtype) for grad in grads)
  return Gradients(dq, dk, dv, d_bias)


def _in_halves(f: Callable[..., Any], q: Array, k: Array, *rest: Any) -> Any:
  """On a CPU, two independent halves of a batch keep more cores busy."""
  n_scores = math.prod(q.shape[:3]) * k.shape[2]
  if hardware.platform(q) != 'cpu' or n_scores < _MANY_SCORES or len(q) == 1:
    return f(q, k, *rest)

  def half(rows: slice) -> Any:
    return f(
      *jax.tree.map(lambda x: x[rows] if len(x) > 1 else x, (q, k, *rest))
    )

  halves = half(slice(len(q) // 2)), half(slice(len(q) // 2, None))
  return jax.tree.map(lambda *xs: jnp.concatenate(xs), *halves)


def _attend_forward(*operands: Any) -> tuple[Array, _Residuals]:
  y, logsumexp = _in_halves(forward, *operands)
  return y, (operands, logsumexp, y)


def _attend_backward(residuals: _Residuals, dy: Array) -> tuple[Any, ...]:
  # Without the barrier, XLA would keep the forward scores and not redo them.
  (operands, logsumexp, y), dy = jax.lax.optimization_barrier((residuals, dy))
  grads = _in_halves(backward, *operands, logsumexp, mean_gradient(y, dy), dy)
  return *grads[:3], None, None, operands[-1].cotangent(grads.bias)


_attend = derivatives.with_custom_gradient(
  lambda *operands: _attend_forward(*operands)[0],
  _attend_forward,
  _attend_backward,
)
