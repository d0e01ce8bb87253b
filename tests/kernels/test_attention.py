"""Attention against a slow statement of it, a head at a time."""

import dataclasses
import functools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cudnn
from support.arrays import assert_close, floats, lm_batches, ready
from support.skips import need_gpu
from support.sweeps import sweep
from support.training import LOSS

from jaxlm import costs, data, models, optimizers, sharding
from jaxlm import layers as tl
from jaxlm.kernels.attention import dense_attention, dispatch, splash_attention
from jaxlm.kernels.attention.masks import CausalMask, Dropout
from jaxlm.kernels.attention.score_options import Bias, Scoring
from jaxlm.layers.attention.kv_cache import KVCache

pytestmark = pytest.mark.accelerator


def slow(q, k, v, visible, kept=None, scale=None, soft_cap=None, bias=None):
  """`kept` multiplies the weights, and `bias` is added to the scores."""
  heads = []
  for h in range(q.shape[1]):
    g = h * k.shape[1] // q.shape[1]
    scores = q[:, h] @ k[:, g].mT * (scale or 1 / np.sqrt(q.shape[-1]))
    if soft_cap:
      scores = soft_cap * jnp.tanh(scores / soft_cap)
    if bias is not None:
      scores += bias[:, h]
    weights = jax.nn.softmax(scores, where=visible)
    heads.append((weights if kept is None else weights * kept[:, h]) @ v[:, g])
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


def case(q, k, window=None, packed=False, rate=0.0, **scoring):
  """A mask for the kernels, and the same for `slow`."""
  batch, _, length, _ = q.shape
  visible, kept = causal(length, window), None
  options = dict(scoring=Scoring(**scoring))
  if rate:
    options['dropout'] = Dropout.draw(rate, jax.random.key(0), q, k)
    kept = options['dropout'](np.ones((*q.shape[:3], length), np.float32))
  if packed:
    t = np.broadcast_to(np.arange(length), (batch, 1, length))
    is_start = np.random.default_rng(1).random(t.shape) < 3 / length
    starts = np.maximum.accumulate(t * is_start, axis=2)
    first = np.maximum(starts, t + 1 - (window or length))
    options |= dict(bounds=(first, t, t), documents=starts)
    visible = visible & (starts.mT == starts)
  reference = functools.partial(slow, visible=visible, kept=kept, **scoring)
  return CausalMask(window, **options), reference


def check(kernel, args, tolerance=1e-5, **options):
  mask, reference = case(*args[:2], **options)
  actual = with_gradients(lambda *qkv: kernel(*qkv, mask), *args)
  expected = with_gradients(reference, *(np.float32(x) for x in args))
  assert_close(jax.tree.map(np.float32, actual), expected, tolerance)


@pytest.mark.parametrize(
  ('batch', 'length', 'options'),
  [
    (2, 9, {}),
    (2, 9, dict(window=1)),
    (5, 300, dict(packed=True)),
    (1, 300, dict(window=70, rate=0.2)),
    (1, 1100, {}),
    (2, 1100, dict(window=400, packed=True, rate=0.2)),
  ],
)
def test_causal_kernel_and_its_gradients(batch, length, options):
  check(dispatch.attend_causally, qkv(batch, length), **options)


def relative(table, queries, keys):
  """A learned bias for each distance up to a limit, as in T5."""
  return table[jnp.clip(queries - keys, 0, len(table) - 1)]


def with_learned_bias(batch, length, **options):
  """Arguments (q, k, v, table), the kernel on them, and `slow` on them."""
  args = *qkv(batch, length, 2, 1), floats(2, 7, seed=3)
  mask, reference = case(*args[:2], scale=0.5, soft_cap=2.0, **options)
  t = np.broadcast_to(np.arange(length), (batch, 1, length))

  def kernel(q, k, v, table):
    bias = Bias(relative, jnp.broadcast_to(table, (batch, 2, 7)), t, t)
    scoring = dataclasses.replace(mask.scoring, bias=bias)
    biased = dataclasses.replace(mask, scoring=scoring)
    return dispatch.attend_causally(q, k, v, biased)

  def expected(q, k, v, table):
    is_at = np.clip(t[0].T - t[0], 0, 6)[..., None] == np.arange(7)
    return reference(
      q, k, v, bias=jnp.einsum('hd,qkd->hqk', table, is_at)[None]
    )

  return args, kernel, expected


# A shape for each way in which the blockwise kernel runs.
WAYS = {
  'dense': (2, 9, dict(packed=True, rate=0.2)),
  'halves': (17, 130, {}),
  'banded': (2, 260, dict(window=20, packed=True)),
  'loop': (1, 1030, dict(window=300, packed=True)),
}


@pytest.mark.parametrize('way', sweep(WAYS, 'dense'))
def test_scale_soft_cap_and_learned_bias(way):
  batch, length, options = WAYS[way]
  args, kernel, expected = with_learned_bias(batch, length, **options)
  assert_close(with_gradients(kernel, *args), with_gradients(expected, *args))


def second_derivatives(f, args, modes):
  """The product of a Hessian and a vector, found in each of `modes`."""
  vector = tuple(floats(*x.shape, seed=5 + i) for i, x in enumerate(args))
  vector = jax.device_put(vector)

  def loss(args):
    return jnp.sin(f(*args)).sum()

  def along(f):
    return lambda args: jax.jvp(f, (args,), (vector,))[1]

  def slope(args):
    return sum(map(jnp.vdot, jax.grad(loss)(args), vector))

  ways = {
    'jvp of grad': along(jax.grad(loss)),
    'grad of jvp': jax.grad(along(loss)),
    'grad of grad': jax.grad(slope),
  }
  return [jax.jit(ways[mode])(args) for mode in modes]


MODES = 'jvp of grad', 'grad of jvp', 'grad of grad'


@pytest.mark.parametrize('way', sweep(['dense', 'banded', 'loop'], 'dense'))
def test_second_derivatives(way):
  batch, length, options = WAYS[way]
  args, kernel, reference = with_learned_bias(batch, length, **options)
  [expected] = second_derivatives(reference, args, MODES[:1])
  for actual in second_derivatives(kernel, args, MODES):
    assert_close(actual, expected, 1e-4)


@pytest.mark.slow
def test_second_derivatives_and_a_bias_on_a_mesh():
  if jax.device_count() < 8:
    pytest.skip('It needs 8 devices.')
  args, kernel, reference = with_learned_bias(2, 9)
  [expected] = second_derivatives(reference, args, MODES[:1])
  mesh = sharding.make_mesh('data=2,model=2')
  args = jax.device_put(args, sharding.replicated(mesh))
  assert 'shard_map' in str(jax.jit(kernel).trace(*args).jaxpr)
  for actual in second_derivatives(kernel, args, MODES):
    assert_close(actual, expected, 1e-4)


def test_blockwise_memory_is_linear_in_length():
  def scratch(length):
    def loss(*args):
      return dispatch.attend_causally(*args, kernel='blockwise').sum()

    step = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*qkv(1, length))
    return step.compile().memory_analysis().temp_size_in_bytes

  assert scratch(32768) < 4.2 * scratch(8192)


@pytest.mark.parametrize(
  ('length', 'options'),
  [(256, {}), (300, dict(window=70, packed=True, scale=0.5, soft_cap=2.0))],
)
def test_splash(length, options):
  elsewhere = jax.default_backend() != 'tpu'
  kernel = functools.partial(splash_attention.attend, interpret=elsewhere)
  check(kernel, qkv(2, length), **options)


@pytest.mark.parametrize(
  ('mesh', 'n_kv_heads'), [('data=2,model=4', 2), ('fsdp=2,model=2', 1)]
)
def test_a_kernel_on_a_mesh_needs_only_its_own_rows(mesh, n_kv_heads):
  if jax.device_count() < 8:
    pytest.skip('It needs 8 devices.')
  args = qkv(2, 40, 4, n_kv_heads)
  mesh = sharding.make_mesh(mesh)
  args = [
    jax.device_put(x, sharding.head_sharding(mesh, x.shape)) for x in args
  ]
  check(dispatch.attend_causally, args, packed=True, rate=0.2)
  program = jax.jit(dispatch.attend_causally).lower(*args).compile().as_text()
  assert not re.search('all-|collective-', program)


def test_dropout_is_the_same_in_the_gradient():
  args, mask = qkv(3, 24), causal(24)
  dropout = Dropout.draw(0.25, jax.random.key(0), *args[:2])
  scale = dropout(np.ones((3, 4, 24, 24), np.float32))
  assert abs((scale == 0).mean() - 0.25) < 0.03
  assert abs(scale.mean() - 1) < 0.04
  assert_close(
    with_gradients(lambda *a: dense_attention.attend(*a, mask, dropout), *args),
    with_gradients(lambda *a: slow(*a, mask, scale), *args),
  )


@pytest.mark.parametrize('n_filled', [(70, 3), (256, 130), (300, 257)])
def test_a_step_reads_only_the_filled_blocks_of_a_cache(n_filled):
  """The last case has gone round the ring."""
  lengths = np.array(n_filled)[:, None]
  q, k, v = (floats(2, n, 300, 128, seed=i) for i, n in enumerate((8, 4, 4)))
  t = np.arange(300)
  cache = KVCache.empty(k, v, 256).write(k, v, np.where(t < lengths, t, -1))
  if max(n_filled) < 128 and jax.default_backend() == 'cpu':
    cache = cache.replace(values=cache.values.at[:, :, 128:].set(np.nan))
  visible = (t < lengths) & (t >= lengths - 256)
  assert_close(
    cache.read(q[:, :, :1], np.maximum(lengths - 256, 0), lengths - 1),
    slow(q[:, :, :1], k, v, visible[:, None]),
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


def test_an_output_gate_and_partial_rotary_positions():
  x, rotary = floats(2, 10, 12), functools.partial(tl.Rotary, fraction=0.4)
  layer = tl.CausalAttention(
    12, 2, d_head=10, rotary=rotary, use_bias=False, output_gate=True
  )
  wq, wk, wv, gate, wo = jax.tree.leaves(ready(layer, x).weights)

  def rotate(y):
    angles = np.arange(10)[:, None] * [1, 0.01]
    turned = (y[..., :2] + 1j * y[..., 2:4]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, y[..., 4:]], -1)

  q, k = rotate(heads(x, wq, 2)), rotate(heads(x, wk, 2))
  mixed = slow(q, k, heads(x, wv, 2), causal(10)).swapaxes(1, 2)
  assert_close(
    layer(x), mixed.reshape(2, 10, 20) * jax.nn.sigmoid(x @ gate) @ wo
  )


def test_masked_layer_with_a_window_on_both_sides():
  x, mask = floats(2, 7, 8), np.arange(7) < np.reshape([7, 5], (2, 1, 1, 1))
  layer = tl.Attention(8, 4, n_kv_heads=1, window=3, use_bias=False)
  wq, wk, wv, wo = jax.tree.leaves(ready(layer, (x, mask)).weights)
  visible = mask[:, 0] & (causal(7, 3) | causal(7, 3).T)
  mixed = slow(heads(x, wq, 4), heads(x, wk, 1), heads(x, wv, 1), visible)
  assert_close(layer((x, mask))[0], mixed.swapaxes(1, 2).reshape(2, 7, 8) @ wo)


@pytest.fixture
def cudnn_calls(monkeypatch, caplog):
  """Without a GPU, cuDNN's front end checks a call and XLA computes it."""
  calls, attend, is_real = [], jax.nn.dot_product_attention, cudnn.has_gpu()

  def record(*qkv, implementation, **options):
    calls.append(implementation)
    run = functools.partial(attend, implementation=implementation, **options)
    if is_real:
      return run(*qkv)
    jax.eval_shape(jax.grad(lambda qkv: run(*qkv).sum()), qkv)
    return run(*qkv, implementation='xla')

  cudnn.pretend_h100(monkeypatch)
  monkeypatch.setattr(jax.nn, 'dot_product_attention', record)
  caplog.set_level(logging.INFO, 'jaxlm')
  return calls


def narrow(arrays):
  return [x.astype(jnp.bfloat16) for x in arrays]


@pytest.mark.parametrize(('length', 'window'), [(63, None), (64, 20), (3, 2)])
def test_bfloat16_takes_cudnn_on_an_nvidia_gpu(
  length, window, cudnn_calls, caplog
):
  check(dispatch.attend_causally, narrow(qkv(2, length)), 0.04, window=window)
  dispatch.attend_causally(*qkv(2, 64))
  assert cudnn_calls == ['cudnn']
  assert caplog.messages == [
    'Attention kernel: cudnn (on a GPU).',
    'Attention kernel: blockwise (cuDNN needs bfloat16).',
  ]


@pytest.mark.parametrize(
  'options',
  [dict(packed=True), dict(rate=0.2), dict(packed=True, rate=0.2, scale=0.2)],
)
def test_cudnn_under_a_mask(options, cudnn_calls):
  kernel = functools.partial(dispatch.attend_causally, kernel='cudnn')
  check(kernel, narrow(qkv(2, 63)), 0.04, **options)
  assert cudnn_calls


@pytest.fixture
def packed_calls(cudnn_calls, monkeypatch):
  """Without a GPU, the front end checks a call, which is then done by hand."""
  calls, attend = [], cudnn.front_end.dot_product_attention

  def by_hand(q, k, v, *args, q_offsets=None, **options):
    run = functools.partial(attend, q_offsets=q_offsets, **options)
    if q_offsets is None:
      return run(q, k, v, *args)
    jax.debug.callback(lambda: calls.append(True))
    if cudnn.has_gpu():
      return run(q, k, v)
    jax.eval_shape(jax.grad(lambda qkv: run(*qkv).sum()), (q, k, v))
    t, start = jnp.arange(q.shape[1]), q_offsets[:, :-1, None]
    within = (start <= t) & (t < start + options['q_seqlen'][..., None])
    visible = (within[..., None] & within[:, :, None]).any(1)
    visible &= causal(len(t), options['sliding_window_length'])
    qkv = (jnp.float32(x).swapaxes(1, 2) for x in (q, k, v))
    y = slow(*qkv, visible, scale=options['scale'])
    return y.swapaxes(1, 2).astype(q.dtype)

  monkeypatch.setattr(cudnn.front_end, 'dot_product_attention', by_hand)
  return calls


@pytest.mark.parametrize(
  ('length', 'options', 'fits'),
  [(512, {}, True), (512, dict(window=70, scale=0.2), True), (64, {}, False)],
)
def test_cudnn_on_packed_rows_without_a_mask(
  length, options, fits, packed_calls
):
  kernel = functools.partial(dispatch.attend_causally, kernel='cudnn_varlen')
  check(kernel, narrow(qkv(2, length, 2, 1)), 0.04, packed=True, **options)
  jax.effects_barrier()
  assert bool(packed_calls) == fits


@pytest.mark.parametrize('kernel', ['cudnn', 'cudnn_varlen'])
def test_cudnn_in_an_encoder_and_in_cross_attention(kernel, cudnn_calls):
  q, (_, k, v) = narrow(qkv(3, 9))[0], narrow(qkv(3, 21))
  visible = floats(3, 1, 1, 21) > 0
  options = dict(kernel=kernel, scoring=Scoring(0.5 * q.shape[-1] ** -0.5))
  actual = with_gradients(
    lambda *qkv: dispatch.attend_where(*qkv, visible, **options), q, k, v
  )
  expected = with_gradients(
    lambda q, *kv: slow(0.5 * q, *kv, visible[:, 0]),
    *(np.float32(x) for x in (q, k, v)),
  )
  assert_close(jax.tree.map(np.float32, actual), expected, 0.04)
  assert cudnn_calls


@pytest.mark.parametrize(
  ('shape', 'kernel'), [((2, 64), 'cudnn'), ((2, 2**16), 'blockwise')]
)
def test_shapes_alone_decide_whether_cudnn_gets_a_mask(
  shape, kernel, cudnn_calls, caplog
):
  def attend(q, numbers):
    return dispatch.attend_causally(q, q, q, CausalMask(bounds=(numbers,) * 3))

  batch, length = shape
  jax.eval_shape(
    attend,
    jax.ShapeDtypeStruct((batch, 2, length, 8), jnp.bfloat16),
    jax.ShapeDtypeStruct((batch, 1, length), jnp.int32),
  )
  assert caplog.messages[0].startswith(f'Attention kernel: {kernel}')
  assert bool(cudnn_calls) == (kernel == 'cudnn')


def test_a_native_kernel_gives_way_to_one_that_can_score(cudnn_calls, caplog):
  q, k, v = narrow(qkv(1, 8))
  t = np.arange(8)[None, None]
  biased = CausalMask(
    scoring=Scoring(bias=Bias(relative, floats(1, 4, 7), t, t))
  )
  for mask in CausalMask(scoring=Scoring(soft_cap=2.0)), biased:
    jax.eval_shape(dispatch.attend_causally, q, k, v, mask)
  assert caplog.messages == [
    'Attention kernel: blockwise (cuDNN takes no soft cap).',
    'Attention kernel: blockwise (cuDNN takes no score bias).',
  ]
  assert splash_attention.obstacles(q, v, biased)['splash takes no score bias']


@pytest.mark.parametrize(
  ('device', 'kernel', 'options', 'message'),
  [
    ('h100', 'splash', {}, 'needs a TPU'),
    ('tpu-v6e', 'cudnn', {}, 'needs an NVIDIA GPU'),
    ('h100', 'cudnn', {}, 'needs bfloat16'),
    ('tpu-v5p', 'splash', dict(rate=0.1), 'no dropout'),
  ],
)
def test_forcing_a_kernel_that_cannot_run(device, kernel, options, message):
  mesh = sharding.abstract_mesh('data=2', costs.DEVICES[device].abstract)
  q, k, _ = qkv(2, 128, 2, 2)
  x = jax.ShapeDtypeStruct(q.shape, q.dtype, sharding=sharding.replicated(mesh))
  mask, _ = case(q, k, **options)
  with pytest.raises(ValueError, match=f'cannot run: .*{message}'):
    jax.jit(lambda x: dispatch.attend_causally(x, x, x, mask, kernel)).trace(x)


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


@pytest.mark.slow
@pytest.mark.accelerator
@pytest.mark.parametrize('dropout', [0.0, 0.1])
@pytest.mark.parametrize('packed', [False, True])
def test_a_gpu_step_has_the_kernel_that_the_log_names(packed, dropout, caplog):
  need_gpu()
  batch = next(lm_batches(4, 128))
  if packed:
    batch = data.Packed(*batch, np.tile(np.arange(128) // 50, (4, 1)))
  lm = models.DecoderLM(11, 64, 64, 1, 2, attention_dropout=dropout)
  model = ready(tl.Serial(lm, LOSS()), tuple(batch[:3]))

  def compiled(dtype='bfloat16', **options):
    trainer = optimizers.Trainer(
      model, optimizers.SGD(), 1, compute_dtype=dtype, **options
    )
    with jax.default_matmul_precision('default'):
      return trainer.trace(batch).lower().compile().as_text()

  caplog.set_level('INFO', 'jaxlm')
  for kernel in (None, 'cudnn', 'blockwise'):
    caplog.clear()
    program = compiled(attention_kernel=kernel)
    [named] = set(re.findall(r'Attention kernel: (\w+)', caplog.text))
    assert named == (kernel or named)
    assert ('__cudnn$fmha' in program) == (named == 'cudnn')
  with pytest.raises((ValueError, tl.LayerError), match='needs bfloat16'):
    compiled('float32', attention_kernel='cudnn')
