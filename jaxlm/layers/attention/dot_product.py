"""Attention on queries, keys and values that are already projected.

Each is [batch, length, heads * d_head].
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels.attention.score_options import Bias, ScoreBias, Scoring
from jaxlm.layers.attention import patterns
from jaxlm.layers.attention.heads import (
  Heads,
  merge,
)


def _checked(window: int | None) -> int | None:
  if window is not None and window < 1:
    raise ValueError(f'window must be positive or None, not {window}.')
  return window


def _positive(name: str, value: float | None) -> float | None:
  if value is not None and not 0 < value < math.inf:
    raise ValueError(f'{name} must be a positive number or None, not {value}.')
  return None if value is None else float(value)


@configurable
def alibi(query: Array, key: Array, head: Array, n_heads: int) -> Array:
  """ALiBi (Press et al., 2022), as the `bias` of causal attention.

  A score falls in proportion to the distance from the key to the query. If
  `n_heads` is a power of two, head h has the slope 2 ** (-8 (h + 1) / n_heads).
  Heads past the last power of two take slopes between those, as in the paper's
  code.

  Args:
    query: int[queries, 1], the queries' positions.
    key: int[1, keys], the keys' positions.
    head: The index of the head, a scalar.
    n_heads: The number of query heads.

  Returns:
    float[queries, keys].
  """
  n = 2 ** (n_heads.bit_length() - 1)
  steps = np.concatenate([np.arange(n) + 1, np.arange(n_heads - n) + 0.5])
  return jnp.asarray(2 ** (-8 * steps / n), jnp.float32)[head] * (key - query)


class _Scored(Heads):
  """Attention whose scores may have a scale, a soft cap and a bias."""

  def _set_scoring(
    self,
    scale: float | None,
    soft_cap: float | None = None,
    bias: ScoreBias | None = None,
    takes_bias: bool = False,
  ) -> None:
    self._scoring = Scoring(
      _positive('scale', scale), _positive('soft_cap', soft_cap)
    )
    if bias is not None and (isinstance(bias, Layer) or not callable(bias)):
      raise ValueError(
        'bias is a function of (query, key, head, n_heads), such as alibi, or '
        f'None; got {bias!r}. For biases in the projections, set use_bias, and '
        'for a learned one, relative_bias.'
      )
    if bias is not None and takes_bias:
      raise ValueError('Attention takes a bias or a relative_bias, not both.')
    self._bias = bias
    settings = {
      'attention_scale': self._scoring.scale,
      'attention_soft_cap': self._scoring.soft_cap,
      'attention_bias': bias is not None or takes_bias,
    }
    self.weight_settings = {
      **self.weight_settings,
      **{name: value for name, value in settings.items() if value},
    }

  def _scoring_at(
    self, batch: int, queries: Array, keys: Array, biases: Sequence[Array]
  ) -> Scoring:
    """For positions [batch or 1, length], and any input of relative biases."""
    queries, keys = (
      jnp.broadcast_to(x[:, None], (batch, 1, x.shape[1]))
      for x in (queries, keys)
    )
    if self._bias is not None:
      bias = Bias.of_heads(self._bias, self._n_heads, queries, keys)
    elif not biases:
      return self._scoring
    elif biases[0].shape[:-1] != (self._n_heads,) or not biases[0].shape[1] % 2:
      raise ValueError(
        f'A relative bias for {self._n_heads} heads is [{self._n_heads}, '
        f'2 * max_distance + 1], not {list(biases[0].shape)}.'
      )
    else:
      bias = Bias.of_offsets(biases[0], queries, keys)
    return dataclasses.replace(self._scoring, bias=bias)


@configurable
class DotProductCausalAttention(_Scored):
  """(q, k, v) -> what each position reads from itself and those before it.

  Each is [batch, length, heads * d_head], and keys and values may have fewer
  heads. With a `window`, a position sees that many, itself included, and the KV
  cache is a ring of that size. With `takes_bias`, a fourth input is what
  `RelativeBias` gives. The other arguments are those of `CausalAttention`.
  """

  def __init__(
    self,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: str = 'train',
    n_heads: int = 1,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    bias: ScoreBias | None = None,
    takes_bias: bool = False,
  ) -> None:
    n_in = 3 + takes_bias
    super().__init__(n_in, 1, n_heads, dropout, mode, max_inference_length)
    self._pattern = patterns.Causal(_checked(window))
    self._set_scoring(scale, soft_cap, bias, takes_bias)

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    q, k, v = self.split(*inputs[:3])
    scoring = self._scoring
    if self._bias is not None or inputs[3:]:
      positions = self.positions(inputs[0])
      scoring = self._scoring_at(len(q), positions, positions, inputs[3:])
    return merge(self.attend(self._pattern, q, k, v, scoring))


class PureAttention(_Scored):
  """(q, k, v, mask) -> (what each query reads where the mask is true, mask).

  The mask broadcasts to [batch, heads, queries, keys]. With a `window`, a
  position sees those less than that far from it, on both sides. `scale` is
  that of `CausalAttention`. With `takes_bias`, a fifth input is what
  `RelativeBias` gives.
  """

  def __init__(
    self,
    n_heads: int = 1,
    dropout: float = 0.0,
    mode: str = 'train',
    window: int | None = None,
    scale: float | None = None,
    takes_bias: bool = False,
  ) -> None:
    super().__init__(4 + takes_bias, 2, n_heads, dropout, mode)
    self._window = _checked(window)
    self._set_scoring(scale, takes_bias=takes_bias)

  def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    q, k, v = self.split(*inputs[:3])
    mask = inputs[3]
    visible = jnp.asarray(mask, bool)
    queries, keys = (jnp.arange(x.shape[2])[None] for x in (q, k))
    if self._window is not None:
      visible &= abs(queries.T - keys) < self._window
    scoring = self._scoring_at(len(q), queries, keys, inputs[4:])
    return merge(self.attend_where(visible, q, k, v, scoring)), mask
