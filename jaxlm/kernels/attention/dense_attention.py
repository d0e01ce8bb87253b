"""Attention under any mask, in plain XLA. Its gradient stores no scores."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.kernels import derivatives, hardware, precision
from jaxlm.kernels.attention.masks import Dropout

HIDDEN = -1e30  # Added to the score of a key that a query does not see.
_MANY_SCORES = 2**19


def _einsum(equation: str, a: Array, b: Array) -> Array:
  """`a` is [batch, heads, queries, size]."""
  product = functools.partial(
    jnp.einsum, equation, preferred_element_type=jnp.float32
  )
  if a.shape[2] == 1:
    return precision.with_vector(product, a, b)
  return product(a, b)


@jax.jit  # So that like layers are traced once.
def attend(
  q: Array, k: Array, v: Array, visible: Array, dropout: Dropout | None = None
) -> Array:
  """Attends where `visible`, which broadcasts to [batch, heads, q, k].

  Queries are [batch, heads, length, d_head]. Keys and values may have fewer
  heads, each of which serves a group of neighbouring query heads.
  """
  visible = jnp.expand_dims(visible, range(4 - visible.ndim))
  q *= q.shape[-1] ** -0.5
  return sharding.by_heads(_attend, q, k, v, visible, dropout)


def _scores(q: Array, k: Array) -> Array:
  """[batch, heads, q, k]. A group's queries are folded, to read k only once."""
  folded = _einsum('bhqd,bhkd->bhqk', _fold(q, k), k)
  return folded.reshape(*q.shape[:3], -1)


def _mix(weights: Array, v: Array) -> Array:
  folded = _einsum('bhqk,bhkd->bhqd', _fold(weights, v), v)
  return folded.reshape(*weights.shape[:3], -1)


def _gather(weights: Array, x: Array, k: Array) -> Array:
  """The transpose of `_mix`: from the queries' side to the keys'."""
  return _einsum('bhqk,bhqd->bhkd', _fold(weights, k), _fold(x, k))


def _fold(x: Array, like: Array) -> Array:
  return x.reshape(*like.shape[:2], -1, x.shape[-1]).astype(like.dtype)


def forward(
  q: Array, k: Array, v: Array, visible: Array, dropout: Any
) -> tuple[Array, Array]:
  """The outputs and log-normalisers of queries that are already scaled."""
  scores = _scores(q, k) + jnp.where(visible, 0, HIDDEN)
  top = scores.max(-1, keepdims=True)
  weights = jnp.exp(scores - top)
  total = weights.sum(-1, keepdims=True)
  y = _mix(dropout(weights) if dropout else weights, v) / total
  return y.astype(v.dtype), top + jnp.log(total)


def merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
  """What `forward` gives for all keys, from what it gave for parts of them."""
  total = functools.reduce(jnp.logaddexp, [log for _, log in parts])
  shares = [y * jnp.exp(log - total) for y, log in parts]
  return functools.reduce(jnp.add, shares), total


def mean_gradient(y: Array, dy: Array) -> Array:
  """What the softmax subtracts from the gradient of each of its weights."""
  return (dy.astype(jnp.float32) * y).sum(-1, keepdims=True)


def backward(
  q: Array,
  k: Array,
  v: Array,
  visible: Array,
  dropout: Any,
  log_normaliser: Array,
  mean: Array,
  dy: Array,
) -> tuple[Array, ...]:
  """The gradients of q, k and v, for keys that may be a part of a softmax."""
  drop = dropout or (lambda x: x)
  scores = _scores(q, k) + jnp.where(visible, 0, HIDDEN)
  weights = jnp.exp(scores - log_normaliser)
  d_scores = weights * (drop(_scores(dy, v)) - mean)
  grads = (
    _mix(d_scores, k),
    _gather(d_scores, q, k),
    _gather(drop(weights), dy, v),
  )
  return tuple(grad.astype(q.dtype) for grad in grads)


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


def _attend_forward(*args: Any) -> tuple[Array, Any]:
  y, log_normaliser = _in_halves(forward, *args)
  return y, (*args, log_normaliser, y)


def _attend_backward(saved: Any, dy: Array) -> Any:
  # Without the barrier, XLA would keep the forward scores and not redo them.
  (*args, y), dy = jax.lax.optimization_barrier((saved, dy))
  return *_in_halves(backward, *args, mean_gradient(y, dy), dy), None, None


_attend = derivatives.with_custom_gradient(
  lambda *args: _attend_forward(*args)[0], _attend_forward, _attend_backward
)
