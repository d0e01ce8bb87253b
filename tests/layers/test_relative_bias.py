"""T5's relative bias, in causal and in masked attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, floats, ready
from support.paths import T5
from support.sweeps import sweep
from support.zoo import decoder

from jaxlm import layers as tl
from jaxlm import testing

pytestmark = pytest.mark.accelerator
small = functools.partial(tl.RelativeBias, n_buckets=6, max_distance=7)


@pytest.mark.parametrize('name', ['one_way', 'two_way'])
def test_buckets_are_those_of_transformers(name):
  layer = tl.RelativeBias(1, name == 'two_way')
  layer.weights = jnp.arange(32.0)[:, None]
  found = np.pad(layer(())[0], 200 - 128, 'edge')
  assert_same(found, np.load(T5 / 'buckets.npz')[name])


def slow(q, k, v, biases, visible):
  """Attention of two heads on [batch, length, 2 * 3], with a dense bias."""
  q, k, v = (x.reshape(*x.shape[:2], 2, 3) for x in (q, k, v))
  offsets = np.arange(k.shape[1]) - np.arange(q.shape[1])[:, None]
  scores = 0.7 * jnp.einsum('bqhd,bkhd->bhqk', q, k)
  scores += biases[:, offsets.clip(-4, 4) + 4]
  y = jnp.einsum('bhqk,bkhd->bqhd', jax.nn.softmax(scores, where=visible), v)
  return y.reshape(*y.shape[:2], 6)


# The longer rows take the kernels that work in bands and in a loop of blocks.
@pytest.mark.parametrize(
  ('causal', 'length', 'window'),
  sweep(
    [(False, 9, None), (True, 9, None), (True, 300, 9), (True, 1100, None)],
    (False, 9, None),
  ),
)
def test_outputs_and_gradients(causal, length, window):
  inputs = *(floats(2, length, 6, seed=i) for i in range(3)), floats(2, 9)
  options = dict(n_heads=2, window=window, scale=0.7, takes_bias=True)
  t = np.arange(length)
  if causal:
    layer, masks = tl.DotProductCausalAttention(**options), ()
    visible = (t <= t[:, None]) & (t > t[:, None] - (window or length))
  else:
    visible = t < np.reshape([9, 6], (2, 1, 1, 1))
    layer, masks = tl.PureAttention(**options), (visible,)

  def actual(q, k, v, biases):
    outputs, _ = layer.pure_fn((q, k, v, *masks, biases), (), (), None)
    return jax.tree.leaves(outputs)[0]

  @functools.partial(jax.jit, static_argnums=0)
  def with_gradients(f, inputs):
    y, pullback = jax.vjp(f, *inputs)
    return y, pullback(floats(*y.shape, seed=9))

  expected = with_gradients(functools.partial(slow, visible=visible), inputs)
  assert_close(with_gradients(actual, inputs), expected, 1e-4)


@pytest.mark.slow
def test_a_decoder_decodes_and_packs_with_a_table_in_each_block():
  attention = functools.partial(
    tl.CausalAttention, relative_bias=small, output_gate=True
  )
  model_fn = functools.partial(
    decoder, attention=attention, positions=None, window=(9, None), n_kv_heads=1
  )
  assert max(testing.assert_eval_equals_predict(model_fn).values()) < 1e-5
  assert testing.assert_isolates_documents(model_fn) < 1e-5


@pytest.mark.parametrize(
  ('build', 'complaint'),
  [
    (lambda: tl.RelativeBias(2, True, 3), 'n_buckets=3'),
    (lambda: tl.RelativeBias(2, False, 32, 16), 'max_distance=16'),
    (lambda: tl.CausalAttention(4, relative_bias=small(1)), 'makes a layer'),
    (lambda: tl.CausalAttention(4, relative_bias=small, bias=tl.alibi), 'both'),
    (lambda: tl.Attention(4, mode='predict', relative_bias=small), 'causal'),
    (
      lambda: ready(
        tl.CausalAttention(4, relative_bias=lambda *_: small(3)),
        floats(1, 2, 4),
      ),
      r'not \[3, 15\]',
    ),
  ],
)
def test_what_cannot_work_is_refused(build, complaint):
  with pytest.raises(ValueError, match=complaint):
    build()
