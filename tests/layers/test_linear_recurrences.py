"""Gated DeltaNet and Mamba-2, against their equations a token at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ready

from jaxlm import layers as tl

pytestmark = pytest.mark.accelerator
RULES = pytest.mark.parametrize('delta_rule', [True, False])


def by_token(q, k, v, log_decay, rate, delta_rule, xp=np):
  """The recurrence in NumPy's float64, or in JAX for its gradient."""
  q, k = (x.repeat(v.shape[2] // x.shape[2], 2) for x in (q, k))
  state, ys = xp.zeros((len(v), v.shape[2], k.shape[3], v.shape[3])), []
  for t in range(v.shape[1]):
    state = state * xp.exp(log_decay[:, t, :, None, None])
    old = xp.einsum('bhk,bhkv->bhv', k[:, t], state)
    new = rate[:, t, :, None] * (v[:, t] - delta_rule * old)
    state = state + k[:, t, :, :, None] * new[:, :, None]
    ys.append(xp.einsum('bhk,bhkv->bhv', q[:, t], state))
  return xp.stack(ys, 1)


def unit(x):
  return x / np.linalg.norm(x, axis=-1, keepdims=True)


def inputs(batch, length):
  """Heads whose decays are near 1, moderate, near 0, and any of those."""
  q, k = (unit(floats(batch, length, 2, 5, seed=i)) for i in range(2))
  rng = np.random.default_rng(3)
  draws = rng.random((2, batch, length, 4), np.float32)
  log_decay = -draws[0] * np.float32([1e-4, 0.3, 60, 0])
  log_decay[..., 3] = -rng.choice(
    [1e-5, 0.1, 80], (batch, length), p=[0.9, 0.05, 0.05]
  )
  rate = draws[1] * np.float32([0.05, 1, 1, 0.3])
  return q, k, floats(batch, length, 4, 3, seed=2), log_decay, rate


@RULES
@pytest.mark.slow
def test_chunks_and_steps_agree_over_2000_tokens(delta_rule):
  x = inputs(1, 2000)
  expected = by_token(*map(np.float64, x), delta_rule)
  assert_close(
    tl.Accelerate(tl.LinearRecurrence(delta_rule, 'eval'))(x), expected
  )
  layer = tl.Accelerate(tl.LinearRecurrence(delta_rule, 'predict'))
  ends = [0, 1, 50, *range(51, 2001)]
  steps = [
    layer(tuple(each[:, start:end] for each in x))
    for start, end in itertools.pairwise(ends)
  ]
  assert_close(np.concatenate(steps, 1), expected)


@RULES
@pytest.mark.parametrize('batch', [2, 13], ids=['one span', 'two spans'])
@pytest.mark.slow
def test_gradients(delta_rule, batch):
  x, layer = inputs(batch, 37), tl.LinearRecurrence(delta_rule)
  dy = floats(batch, 37, 4, 3, seed=7)
  actual = jax.jit(
    jax.grad(lambda x: (layer.pure_fn(x, (), (), None)[0] * dy).sum())
  )
  expected = jax.grad(lambda x: (by_token(*x, delta_rule, jnp) * dy).sum())
  assert_close(actual(x), expected(jax.tree.map(jnp.asarray, x)))


def test_the_delta_rule_is_stable_when_every_key_is_the_same():
  q, k, v, log_decay, rate = inputs(1, 64)
  x = q, k[:, :1].repeat(64, 1), v, 0 * log_decay, 0 * rate + 1
  assert_close(
    tl.LinearRecurrence(True)(x), by_token(*map(np.float64, x), True)
  )


def mixer(name, mode='eval'):
  if name == 'GatedDeltaNet':
    return tl.GatedDeltaNet(12, 4, 5, 3, 2, 3, mode=mode)
  return tl.Mamba2(12, 5, 4, 2, 2, 3, use_bias=True, mode=mode)


MIXERS = pytest.mark.parametrize('name', ['GatedDeltaNet', 'Mamba2'])


def silu(x):
  return x / (1 + np.exp(-x))


def rms(x, epsilon):
  return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


@MIXERS
def test_a_layer_follows_its_paper(name):
  x = floats(2, 45, 12)
  layer = ready(mixer(name), x)
  w = {k.partition('.')[2]: np.float64(a) for k, a in tl.named(layer).items()}

  def dense(key, x=x):
    return x @ w[f'{key}.kernel'] + w.get(f'{key}.bias', 0)

  def convolved(key, n_heads):
    padded = np.pad(dense(key), [(0, 0), (2, 0), (0, 0)])
    taps = enumerate(w[f'{key}_conv.kernel'])
    y = sum(tap * padded[:, 2 - lag : 47 - lag] for lag, tap in taps)
    return silu(y + w.get(f'{key}_conv.bias', 0)).reshape(2, 45, n_heads, -1)

  step = np.logaddexp(0, dense('step') + w['Decay.step_bias'])
  log_decay, gate = -np.exp(w['Decay.log_rate']) * step, silu(dense('gate'))
  if name == 'GatedDeltaNet':
    q, k = (rms(convolved(key, 2), 1e-6 / 5) / 5**0.5 for key in 'qk')
    rate = 1 / (1 + np.exp(-dense('rate')))
    y = by_token(q / 5**0.5, k, convolved('v', 4), log_decay, rate, True)
    y = (rms(y, 1e-6) * w['RMSNorm.scale']).reshape(gate.shape) * gate
  else:
    b, c, v = convolved('b', 2), convolved('c', 2), convolved('x', 6)
    y = by_token(c, b, v, log_decay, step, False) + w['skip.scale'][:, None] * v
    y = rms((y.reshape(gate.shape) * gate).reshape(2, 45, 2, -1), 1e-5)
    y = y.reshape(gate.shape) * w['norm.scale']
  assert_close(tl.Accelerate(layer)(x), dense('output', y))


@pytest.mark.slow
@MIXERS
def test_each_packed_document_has_its_own_outputs_and_gradients(name):
  """Documents end inside a chunk and at its edge, and one has one token."""
  lengths, x = [5, 27, 1, 31, 40], floats(1, 104, 12)
  layer, segments = ready(mixer(name), x), np.repeat(range(5), lengths)[None]

  @jax.jit
  def run(x, dy, context):
    def f(x, weights):
      return layer.pure_fn(x, weights, layer.state, None, context=context)[0]

    y, pullback = jax.vjp(f, x, layer.weights)
    return y, *pullback(dy)

  dy = floats(1, 104, 12, seed=5) / 10
  pieces = (np.split(a, np.cumsum(lengths)[:-1], 1) for a in (x, dy))
  ys, dxs, dws = zip(
    *(run(*p, None) for p in zip(*pieces, strict=True)), strict=True
  )
  expected = (
    np.hstack(ys),
    np.hstack(dxs),
    jax.tree.map(lambda *w: sum(w), *dws),
  )
  assert_close(run(x, dy, tl.Context(segments=segments)), expected, 1e-4)


@MIXERS
def test_padding_changes_no_output_and_no_cache(name):
  x, valid = floats(1, 50, 12), np.ones((1, 50), bool)
  valid[0, [0, 1, 20, 31, 32, 48, 49]] = False
  padded, plain = (
    tl.Accelerate(ready(mixer(name, 'predict'), x)) for _ in range(2)
  )
  y = padded(np.where(valid[..., None], x, 1e6), context=tl.Context(valid))
  assert_close(y[valid], plain(x[valid][None])[0])
  assert_close(padded.state, plain.state)


@MIXERS
def test_bfloat16_stays_finite_and_near(name):
  x = floats(1, 2000, 12)
  layer = tl.Accelerate(ready(mixer(name), x))
  exact, narrow = (
    layer(x, context=tl.Context(dtype=d)) for d in (None, jnp.bfloat16)
  )
  assert np.isfinite(np.float32(narrow)).all()
  assert abs(np.float32(narrow) - exact).mean() < 0.05 * abs(exact).mean()
