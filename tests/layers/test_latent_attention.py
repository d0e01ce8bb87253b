"""Latent attention, against keys and values that are written out."""

import jax
import numpy as np
import pytest
from support.arrays import assert_close, floats, ready

from jaxlm import layers as tl

pytestmark = pytest.mark.accelerator


def layer_for(mode):
  sizes = dict(d_head=5, d_value=7, d_rotary=4, d_latent=6, d_query_latent=9)
  layer = tl.LatentAttention(8, 3, **sizes, max_inference_length=32, mode=mode)
  return tl.Accelerate(ready(layer, floats(2, 1, 8)))


def by_hand(w, x):
  def dense(name, x):
    return x @ w[f'{name}.kernel']

  def compressed(name):
    y = dense(name, x)
    return (
      y
      / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-6)
      * w[f'{name}_norm.scale']
    )

  def heads(y, n=3):
    return y.reshape(*y.shape[:2], n, -1).swapaxes(1, 2)

  def rotated(y):
    turns = np.exp(1j * np.arange(y.shape[2])[:, None] * [1, 0.01])
    return (y[..., :2] + 1j * y[..., 2:]) * turns

  source = compressed('q_latent')
  k, v = np.split(heads(dense('kv', compressed('latent'))), [5], -1)
  q_turned = rotated(heads(dense('q_rotary', source)))
  k_turned = rotated(heads(dense('k_rotary', x), 1))
  scores = (
    heads(dense('q', source)) @ k.mT + (q_turned @ k_turned.conj().mT).real
  )
  weights = np.exp(scores / 3) * np.tri(x.shape[1])
  y = weights / weights.sum(-1, keepdims=True) @ v
  return dense('output', y.swapaxes(1, 2).reshape(*x.shape[:2], -1))


def test_whole_rows_and_chunks_follow_the_paper():
  x, whole, stepwise = floats(2, 11, 8), layer_for('eval'), layer_for('predict')
  named = tl.named(whole).items()
  expected = by_hand({k.partition('.')[2]: np.float64(w) for k, w in named}, x)
  assert_close(whole(x), expected)
  chunks = [stepwise(chunk) for chunk in np.split(x, [4, 5, 10], 1)]
  assert_close(np.hstack(chunks), expected)


def test_the_cache_holds_one_latent_and_one_rotated_key_for_a_token():
  layer = layer_for('predict')
  layer(floats(2, 3, 8))
  arrays = [x for x in jax.tree.leaves(layer.state) if x.dtype == np.float32]
  assert sum(x.size for x in arrays) == 2 * 32 * (6 + 4)
