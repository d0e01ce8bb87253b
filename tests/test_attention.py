"""Attention against a slow statement of it, a head at a time."""

import functools
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, floats, ready

from jaxlm import layers as tl
from jaxlm.kernels import attention as kernels

pytestmark = pytest.mark.accelerator


def slow(q, k, v, visible, scale=1.0):
  heads = []
  for h in range(q.shape[1]):
    g = h * k.shape[1] // q.shape[1]
    scores = q[:, h] @ k[:, g].mT / np.sqrt(q.shape[-1])
    weights = (
      jax.nn.softmax(scores, where=visible) * scale[:, h]
      if np.ndim(scale)
      else jax.nn.softmax(scores, where=visible)
    )
    heads.append(weights @ v[:, g])
  return jnp.stack(heads, axis=1)


def causal(length, window=None):
  return np.tri(length, dtype=bool) & ~np.tri(
    length, k=-(window or length), dtype=bool
  )


def qkv(batch, length, n_heads=4, n_kv_heads=2):
  sizes = enumerate((n_heads, n_kv_heads, n_kv_heads))
  return [floats(batch, n, length, 8, seed=i) for i, n in sizes]


def with_gradients(f, *args):
  def both(*args):
    y, pullback = jax.vjp(f, *args)
    return y, pullback(floats(*y.shape, seed=9).astype(y.dtype))

  return jax.jit(both)(*args)


@pytest.mark.parametrize(
  ('batch', 'length', 'window'),
  [(2, 9, None), (2, 9, 1), (5, 300, None), (1, 300, 70)],
)
def test_causal_kernel_and_its_gradients(batch, length, window):
  args = qkv(batch, length)
  assert_close(
    with_gradients(
      functools.partial(kernels.attend_causally, window=window), *args
    ),
    with_gradients(
      functools.partial(slow, visible=causal(length, window)), *args
    ),
  )


def test_dropout_is_the_same_in_the_gradient():
  args, mask = qkv(3, 12), causal(12)
  dropout = kernels.Dropout(0.25, jax.random.split(jax.random.key(0), 3))
  scale = dropout(np.ones((3, 4, 12, 12), np.float32))
  assert abs((scale == 0).mean() - 0.25) < 0.03
  assert abs(scale.mean() - 1) < 0.04
  assert_close(
    with_gradients(lambda *a: kernels.attend(*a, mask, dropout), *args),
    with_gradients(lambda *a: slow(*a, mask, scale), *args),
  )


def heads(x, kernel, n):
  return (x @ kernel).reshape(*x.shape[:2], n, -1).swapaxes(1, 2)


def rms(x, scale):
  return scale * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def test_grouped_normalised_rotary_windowed_layer():
  x = floats(2, 10, 12)
  layer = tl.CausalAttention(
    12,
    4,
    n_kv_heads=2,
    d_head=6,
    window=4,
    qk_norm=True,
    rotary=tl.Rotary,
    use_bias=False,
  )
  wq, q_scale, wk, k_scale, wv, wo = jax.tree.leaves(ready(layer, x).weights)

  def rotate(y):
    angles = np.arange(10)[:, None] / 10000 ** (np.arange(3) / 3)
    turned = (y[..., :3] + 1j * y[..., 3:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)

  q, k = (
    rotate(rms(heads(x, wq, 4), q_scale)),
    rotate(rms(heads(x, wk, 2), k_scale)),
  )
  mixed = slow(q, k, heads(x, wv, 2), causal(10, 4))
  assert_close(layer(x), mixed.swapaxes(1, 2).reshape(2, 10, 24) @ wo)


def test_masked_layer_with_a_window_on_both_sides():
  x, mask = floats(2, 7, 8), np.arange(7) < np.reshape([7, 5], (2, 1, 1, 1))
  layer = tl.Attention(8, 4, n_kv_heads=1, window=3, use_bias=False)
  wq, wk, wv, wo = jax.tree.leaves(ready(layer, (x, mask)).weights)
  visible = mask[:, 0] & (causal(7, 3) | causal(7, 3).T)
  mixed = slow(heads(x, wq, 4), heads(x, wk, 1), heads(x, wv, 1), visible)
  assert_close(layer((x, mask))[0], mixed.swapaxes(1, 2).reshape(2, 7, 8) @ wo)


@pytest.mark.parametrize('window', [None, 20])
def test_bfloat16_takes_cudnn_on_an_nvidia_gpu(window, caplog, monkeypatch):
  calls, attend = [], jax.nn.dot_product_attention
  real = 'NVIDIA' in jax.devices()[0].device_kind

  def record(*args, implementation, **options):
    calls.append(implementation)
    return attend(
      *args, implementation=implementation if real else 'xla', **options
    )

  # Elsewhere, this checks the choice and the arguments, with XLA standing in.
  gpu = types.SimpleNamespace(device_kind='NVIDIA H100', platform='gpu')
  monkeypatch.setattr(jax, 'devices', lambda: [gpu])
  monkeypatch.setattr(jax.nn, 'dot_product_attention', record)
  caplog.set_level(logging.INFO, 'jaxlm')
  args = [x.astype(jnp.bfloat16) for x in qkv(2, 64)]
  exact = [x.astype(np.float32) for x in args]
  kernel = functools.partial(kernels.attend_causally, window=window)
  with jax.default_matmul_precision('default'):
    actual = jax.tree.map(np.float32, with_gradients(kernel, *args))
  expected = with_gradients(lambda *a: slow(*a, causal(64, window)), *exact)
  assert_close(actual, expected, 0.04)
  kernel(*exact)
  assert calls == ['cudnn']
  assert caplog.messages == [
    'Attention kernel: cuDNN.',
    'Attention kernel: XLA (cuDNN needs bfloat16).',
  ]


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    (dict(n_heads=3), 'n_heads=3'),
    (dict(n_heads=4, n_kv_heads=3), 'n_kv_heads=3'),
    (dict(window=0), 'window'),
    (dict(n_heads=8, rotary=tl.Rotary), 'even d_head'),
    (dict(dropout=1.0), 'dropout'),
    (dict(mode='test'), 'mode'),
  ],
)
def test_impossible_settings_are_refused_when_built(options, message):
  with pytest.raises(ValueError, match=message):
    tl.CausalAttention(8, **options)
