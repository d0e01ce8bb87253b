"""The scale, soft cap and bias of causal attention's scores, in the layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.sweeps import sweep

from jaxlm import layers as tl
from jaxlm import testing
from jaxlm.core.context import Context
from jaxlm.kernels.attention.score_options import Bias, Scoring
from jaxlm.layers.attention.dot_product import alibi
from jaxlm.layers.attention.kv_cache import KVCache

pytestmark = pytest.mark.accelerator


def lopsided(query, key, head, n_heads):
  """It depends on more than the distance, and is NaN for a later key."""
  return jnp.sin(query + 2 * key + head) - jnp.log(1.0 + query - key)


OPTIONS = dict(scale=0.7, soft_cap=1.5, bias=lopsided)


def slow(q, k, v, window):
  """One document: [length, 4 * 3] queries and [length, 2 * 3] keys, values."""
  t, heads = np.arange(len(q)), []
  distance = t[:, None] - t
  visible = (distance >= 0) & (distance < (window or len(q)))
  for h in range(4):
    own, shared = slice(3 * h, 3 * h + 3), slice(h // 2 * 3, h // 2 * 3 + 3)
    scores = 1.5 * jnp.tanh(0.7 * q[:, own] @ k[:, shared].T / 1.5)
    scores += np.sin(t[:, None] + 2 * t + h) - np.log(1 + abs(distance))
    heads.append(jax.nn.softmax(scores, where=visible) @ v[:, shared])
  return jnp.concatenate(heads, axis=1)


@pytest.mark.parametrize('window', sweep([None, 3], 3))
def test_padded_and_packed_rows_and_their_gradients(window):
  qkv = tuple(floats(2, 9, n, seed=i) for i, n in enumerate((12, 6, 6)))
  valid = np.arange(9) != np.array([[2], [0]])
  segments = np.int32(np.arange(9) >= np.array([[5], [9]]))
  documents = [
    (row, np.flatnonzero(valid[row] & (segments[row] == segment)))
    for row, segment in [(0, 0), (0, 1), (1, 0)]
  ]
  layer = tl.DotProductCausalAttention(n_heads=4, window=window, **OPTIONS)
  ready(layer, qkv)

  def actual(qkv):
    context = Context(valid, segments)
    y = layer.apply(qkv, layer.weights, layer.state, None, context).outputs
    return jnp.concatenate([y[each] for each in documents])

  def expected(qkv):
    ys = [slow(*(x[each] for x in qkv), window) for each in documents]
    return jnp.concatenate(ys)

  @functools.partial(jax.jit, static_argnums=0)
  def with_gradients(f, qkv):
    y, pullback = jax.vjp(f, qkv)
    return y, pullback(floats(*y.shape, seed=9))

  assert_close(with_gradients(actual, qkv), with_gradients(expected, qkv))


@pytest.mark.parametrize('window', sweep([None, 3], 3))
def test_eval_equals_predict(window):
  def model(mode):
    attention = tl.CausalAttention(
      8, 4, mode=mode, n_kv_heads=2, window=window, **OPTIONS
    )
    return tl.Serial(tl.ShiftRight(mode=mode), tl.Embedding(11, 8), attention)

  tokens = ids(2, 12)
  weights = ready(model('eval'), tokens)
  testing.assert_eval_equals_predict(model, tokens, weights=weights)


def test_a_large_cache_is_scored_a_block_at_a_time():
  q, k, v = (floats(2, 4, n, 128, seed=i) for i, n in enumerate((1, 256, 256)))
  t, last = np.arange(256), np.array([[150], [3]])
  cache = KVCache.empty(k, v, 256).write(k, v, np.where(t <= last, t, -1))
  bias = Bias.of_heads(alibi, 4, last[:, None], last[:, None])
  scoring = Scoring(0.1, 1.5, bias)
  distance = (last - t)[:, None, None]
  slopes = 0.25 ** np.arange(1, 5)[:, None, None]
  scores = 1.5 * np.tanh(0.1 * q @ k.mT / 1.5) - slopes * distance
  expected = jax.nn.softmax(scores, where=distance >= 0) @ v
  assert_close(cache.read(q, 0 * last, last, scoring), expected)


def test_alibi_has_the_slopes_of_its_paper_for_any_number_of_heads():
  slopes = -alibi(1, 0, np.arange(12), 12)
  assert_close(slopes, 0.5 ** np.r_[1:9, 0.5:4])


def test_only_settings_that_are_given_are_stored_with_the_weights():
  assert tl.DotProductCausalAttention().weight_settings == {'n_heads': 1}
  assert tl.DotProductCausalAttention(**OPTIONS).weight_settings == {
    'n_heads': 1,
    'attention_scale': 0.7,
    'attention_soft_cap': 1.5,
    'attention_bias': True,
  }


@pytest.mark.parametrize(
  ('name', 'value'), [('scale', 0), ('soft_cap', np.inf), ('bias', True)]
)
def test_impossible_scoring_is_refused_when_built(name, value):
  with pytest.raises(ValueError, match=f'^{name} '):
    tl.CausalAttention(8, **{name: value})
