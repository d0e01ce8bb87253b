"""What every attention layer shares: heads, dropout, positions and a cache."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.core import passes
from jaxlm.core.layer import Layer
from jaxlm.kernels.attention import dispatch
from jaxlm.kernels.attention.masks import Dropout
from jaxlm.kernels.attention.score_options import Scoring
from jaxlm.layers import initializers as init
from jaxlm.layers.attention.patterns import AttentionInputs, Pattern
from jaxlm.layers.basic import Dense, divide, dropout_rate

BARE_MAX_LEN = 2048  # Of a layer that no model has told otherwise.
_tally = contextvars.ContextVar[list[int] | None]('tally', default=None)


@contextlib.contextmanager
def tallying() -> Iterator[list[int]]:
  """Counts sparse layers' multiplications in a block, in place of doing them.

  Attention and experts append their counts to the list, and return zeros.
  """
  counts: list[int] = []
  token = _tally.set(counts)
  try:
    yield counts
  finally:
    _tally.reset(token)


def tally(n_multiplications: int) -> bool:
  """Whether `tallying` is in force, and so has taken this count."""
  if (counts := _tally.get()) is not None:
    counts.append(n_multiplications)
  return counts is not None


class Heads(Layer):
  """The base of layers that attend over [batch, heads, length, d_head].

  `capacity` is how many positions it decodes, or None if it keeps none.
  """

  def __init__(
    self,
    n_in: int,
    n_out: int,
    n_heads: int,
    dropout: float,
    mode: str,
    capacity: int | None = None,
  ) -> None:
    if n_heads < 1:
      raise ValueError(f'n_heads must be positive, not {n_heads}.')
    super().__init__(n_in=n_in, n_out=n_out, mode=mode)
    self._n_heads, self._rate = n_heads, dropout_rate(dropout, mode)
    self.weight_settings = {'n_heads': n_heads}
    self._model_len = BARE_MAX_LEN
    self._capacity = self.max_len = capacity if mode == 'predict' else None

  def fit_to_model(self, max_len: int, n_before: int = 0) -> None:
    """Takes its model's `max_len`, to decode after `n_before` of a source."""
    self._model_len = max_len
    self._capacity = self.max_len = self._capacity and max_len + n_before

  def split(self, q: Array, k: Array, v: Array) -> list[Array]:
    """[batch, length, heads * d_head] -> [batch, heads, length, d_head].

    Keys and values may have fewer heads. All three take the compute dtype.
    """
    n_kv_heads = k.shape[-1] // head_size(q.shape[-1], self._n_heads)
    dtype = self.context.dtype or jnp.result_type(q, k, v)
    return [
      x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2).astype(dtype)
      for x, n in ((q, self._n_heads), (k, n_kv_heads), (v, n_kv_heads))
    ]

  def attend(
    self,
    pattern: Pattern,
    q: Array,
    k: Array,
    v: Array,
    scoring: Scoring = Scoring(),
  ) -> Array:
    """Self-attention under a pattern, which also updates this layer's cache.

    It gives [batch, heads, length, d_value]. Only `Causal` heeds `scoring`.
    """
    if _tally.get() is not None:
      n_pairs = int(pattern.n_seen(q.shape[2]).sum())
      tally(math.prod(q.shape[:2]) * n_pairs * (q.shape[3] + v.shape[3]))
      return jnp.zeros((*q.shape[:3], v.shape[3]), v.dtype)
    capacity, promised = self._capacity, self.context.capacity
    inputs = AttentionInputs(
      self.context,
      self.positions(q.swapaxes(1, 2)),
      self._dropout(q, k),
      self._model_len,
      capacity and min(capacity, promised or capacity),
      self.cache,
      self._hash_key,
      capacity,
      scoring,
    )
    y, self.cache = pattern(q, k, v, inputs)
    return y

  def attend_where(
    self,
    visible: Array,
    q: Array,
    k: Array,
    v: Array,
    scoring: Scoring = Scoring(),
  ) -> Array:
    """Attends under a mask that broadcasts to [batch, heads, queries, keys]."""
    if self.context.segments is not None:
      raise ValueError('Masked and cross attention do not take packed rows.')
    dropout, kernel = self._dropout(q, k), self.context.kernel
    y = dispatch.attend_where(q, k, v, visible, dropout, kernel, scoring)
    # A query that sees nothing must not read the padding instead.
    return y * visible.any(-1, keepdims=True)

  def _dropout(self, q: Array, k: Array) -> Dropout | None:
    return Dropout.draw(self._rate, self.rng, q, k) if self._rate else None

  def _hash_key(self, seed: int) -> Array:
    """The PRNG key for LSH: new at each training step, else fixed by path."""
    if self.mode == 'train':
      return self.new_rng()
    with jax.ensure_compile_time_eval():
      return passes.running().with_path(jax.random.PRNGKey(seed))


def merge(x: Array) -> Array:
  """[batch, heads, length, d_head] -> [batch, length, heads * d_head]."""
  return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def output_projection(
  width: int, initializer: init.Initializer | None, use_bias: bool = False
) -> Layer:
  """The Dense layer `output`, from all the heads to [..., width]."""
  initializer = initializer or init.GlorotUniformInitializer()
  dense = Dense(width, initializer, use_bias=use_bias, axes=('heads', 'embed'))
  return dense.named('output')


def head_size(d_feature: int, n_heads: int) -> int:
  """The width of one head. It raises if the heads do not divide evenly."""
  return divide(d_feature, n_heads, 'n_heads')
