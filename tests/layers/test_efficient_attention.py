"""Chunked and hashed attention against slow, dense statements of the rules."""

import functools

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import (
  assert_close,
  assert_same,
  assert_within,
  floats,
  ids,
  ready,
)
from support.zoo import TINY

from jaxlm import data, models, optimizers, shapes
from jaxlm import layers as tl
from jaxlm.core import passes
from jaxlm.core.lifting import Arguments, Lifted
from jaxlm.kernels.attention import banded_attention, bands
from jaxlm.kernels.attention.masks import Dropout
from jaxlm.layers.attention import patterns
from jaxlm.supervised import lr_schedules, trainer_lib

pytestmark = pytest.mark.accelerator
SIZES = dict(n_heads=2, d_qk=6, d_v=4)


def dense(weights, x, visible, shares=True):
  """One softmax under a [batch, heads, query, key] mask."""
  *kernels, output = weights
  q, *k, v = (jnp.einsum('bld,hde->bhle', x, kernel) for kernel in kernels)
  k = q / jnp.sqrt((q * q).mean(-1, keepdims=True) + 1e-6) if shares else k[0]
  alone = ~visible.any(-1, keepdims=True) & np.eye(x.shape[1], dtype=bool)
  scores = q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5
  y = jax.nn.softmax(jnp.where(visible | alone, scores, -jnp.inf)) @ v
  return jnp.einsum('bhle,hed->bld', y, output)


def causal_rule(buckets, size, n_local):
  """From [batch, length, heads, rounds] buckets."""
  batch, length, n_heads, n_rounds = buckets.shape
  visible = np.zeros((batch, n_heads, length, length), bool)
  for b, h, t in np.ndindex(batch, n_heads, length):
    visible[b, h, t, max(t - n_local, 0) : t] = True
    for r in range(n_rounds):
      mates = [
        s for s in range(t) if buckets[b, s, h, r] == buckets[b, t, h, r]
      ]
      visible[b, h, t, mates[-size:]] = True
  return visible


def chunk_rule(buckets, mask, size, before, after):
  batch, length, n_heads, n_rounds = buckets.shape
  visible = np.zeros((batch, n_heads, length, length), bool)
  for b, h, r in np.ndindex(batch, n_heads, n_rounds):
    line = sorted(mask[b].nonzero()[0], key=lambda t: buckets[b, t, h, r])
    chunks = [line[i : i + size] for i in range(0, len(line), size)]
    for i, chunk in enumerate(chunks):
      for j in range(i - before, i + after + 1):
        visible[b, h][np.ix_(chunk, chunks[j % len(chunks)])] = True
  return visible


def buckets_of(layer, x):
  run = Lifted(layer, passes.Scope())
  args = Arguments(layer.weights, layer.state, None, tl.Context())
  choices = jax.jit(lambda *args: run(*args))(x, args).aux.choices
  return sum(
    np.asarray(c.winner) * 100**i for i, c in enumerate(choices.values())
  )


def assert_same_with_gradients(layer, reference, x, *mask):
  real = mask[0][..., None] if mask else 1

  def both(f):
    y, pull = jax.vjp(lambda w, x: f(w, x) * real, layer.weights, x)
    return y, pull(floats(*y.shape, seed=5))

  def ours(weights, x):
    return layer.pure_fn((x, *mask) if mask else x, weights, (), None)[0]

  (y, grads), (want, wanted) = (
    jax.jit(both, static_argnums=0)(f) for f in (ours, reference)
  )
  assert_close(y, want)
  assert_close(grads, wanted, 1e-4)


def spread(kind, length):
  x = floats(2, length, 8)
  if kind == 'one bucket':  # Every query is a positive multiple of one vector.
    return (0.5 + abs(x[..., :1])) * floats(8, seed=1)
  return x + 3 * floats(8, seed=1) if kind == 'skewed' else x


@pytest.mark.parametrize(
  ('kind', 'size', 'before', 'n_hashes', 'n_buckets'),
  [
    pytest.param('even', 3, 1, 3, 4, marks=pytest.mark.slow),
    ('one bucket', 5, 0, 2, 4),
    pytest.param('skewed', 4, 1, 2, (4, 2), marks=pytest.mark.slow),
    pytest.param('skewed', 40, 0, 2, 2, marks=pytest.mark.slow),
  ],
)
def test_causal_lsh_follows_its_rule(kind, size, before, n_hashes, n_buckets):
  make = functools.partial(
    tl.LSHSelfAttention,
    **SIZES,
    causal=True,
    chunk_len=size,
    n_chunks_before=before,
    n_hashes=n_hashes,
    n_buckets=n_buckets,
  )
  x = spread(kind, 11 * size + 2)
  layer = ready(make(mode='eval'), x)
  buckets = buckets_of(layer, x)
  largest = (buckets[:, :, None] == buckets[:, None]).mean(2).max(1).mean()
  assert {'even': largest < 0.5, 'skewed': 0.5 < largest < 1}.get(
    kind, largest == 1
  )
  visible = causal_rule(buckets, size, size * (1 + before))
  assert_same_with_gradients(layer, lambda w, x: dense(w, x, visible), x)

  decoder = tl.Accelerate(make(mode='predict'))
  decoder.weights = layer.weights
  prefix = 6 * size + 1
  parts = np.split(x, [prefix, *range(prefix + 9, x.shape[1])], axis=1)
  decoded = np.concatenate([decoder(part) for part in parts], axis=1)
  assert_close(decoded, dense(layer.weights, x, visible))


@pytest.mark.parametrize(
  ('kind', 'before', 'after'),
  [(tl.LSHSelfAttention, 1, 1), (tl.SelfAttention, 2, 0)],
)
def test_chunks_wrap_at_each_rows_own_length(kind, before, after):
  x, hashes = floats(5, 23, 8), kind is tl.LSHSelfAttention
  mask = np.arange(23) < np.array([[23], [14], [5], [1], [20]])
  mask[4, 3:6] = False
  options = dict(n_hashes=2, n_buckets=4) if hashes else {}
  layer = kind(
    **SIZES,
    masked=True,
    chunk_len=4,
    n_chunks_before=before,
    n_chunks_after=after,
    mode='eval',
    **options,
  )
  ready(layer, (x, mask))
  buckets = buckets_of(layer, (x, mask)) if hashes else np.zeros((5, 23, 2, 1))
  visible = chunk_rule(buckets, mask, 4, before, after)
  visible &= ~np.eye(23, dtype=bool) if hashes else True
  assert_same_with_gradients(
    layer, lambda w, x: dense(w, x, visible, hashes), x, mask
  )


@pytest.mark.slow
@pytest.mark.parametrize(
  ('size', 'before', 'shares'), [(32, 1, False), (5, 2, True)]
)
def test_causal_chunks_of_a_long_row(size, before, shares, monkeypatch):
  sizes = banded_attention.BandSizes(block=32, scores=30_000)
  monkeypatch.setitem(banded_attention.SIZES, jax.default_backend(), sizes)
  x, t = floats(2, 301, 8), np.arange(301)
  layer = tl.SelfAttention(
    **SIZES,
    share_qk=shares,
    causal=True,
    chunk_len=size,
    n_chunks_before=before,
  )
  visible = (t // size >= t[:, None] // size - before) & (
    t <= t[:, None] - shares
  )
  reference = functools.partial(
    dense, visible=visible[None, None], shares=shares
  )
  assert_same_with_gradients(ready(layer, x), reference, x)


def test_cross_attention():
  x, source = floats(2, 3, 8), floats(2, 7, 5, seed=1)
  mask = np.arange(7) < np.array([[7], [2]])
  layer = ready(tl.EncDecAttention(**SIZES), (x, source, mask))
  q, k, v, output = map(np.asarray, layer.weights)
  y = tl.Accelerate(layer)((x, source, mask))
  for row, n in enumerate(mask.sum(1)):
    real = source[row, :n]
    weights = jax.nn.softmax(x[row] @ q @ (real @ k).swapaxes(1, 2) / 6**0.5)
    assert_close(y[row], (weights @ (real @ v) @ output).sum(0))


@pytest.mark.parametrize('causal', [True, False])
def test_mixed_is_ordinary_attention_and_then_lsh(causal):
  q, v = floats(2, 20, 6), floats(2, 20, 6, seed=1)
  mask = np.arange(20) < np.array([[20], [9]])
  options = dict(
    n_heads=1, causal=causal, masked=True, chunk_len=2, mode='eval'
  )
  mixed, pure = (
    tl.Accelerate(layer)((q, v, mask))
    for layer in (
      tl.MixedLSHSelfAttention(std_length=9, **options),
      tl.PureLSHSelfAttention(**options),
    )
  )
  first = (x[:, :9, None] for x in (q, q, v))
  ordinary = jax.nn.dot_product_attention(*first, is_causal=causal)[:, :, 0]
  assert_close(mixed[1, :9], ordinary[1])
  assert_close(mixed[0, :9], ordinary[0] if causal else pure[0, :9])
  assert_close(mixed[0, 9:], pure[0, 9:])


@pytest.mark.slow
def test_hashes_are_fixed_outside_training_and_rounds_can_be_added():
  x = floats(1, 40, 8)

  def buckets(mode='eval', **options):
    layer = tl.LSHSelfAttention(
      **SIZES, chunk_len=4, n_buckets=8, mode=mode, **options
    )
    return buckets_of(ready(layer, x), x)

  few, many = buckets(n_hashes=2), buckets(n_hashes=5)
  assert_same(many[..., :2], few)
  assert len({many[..., r].tobytes() for r in range(5)}) == 5
  assert len(np.unique(many)) == 8
  assert (buckets(n_hashes=2, hash_seed=1) != few).mean() > 0.5
  trained = tl.Accelerate(ready(tl.LSHSelfAttention(**SIZES, chunk_len=4), x))
  a, b = (trained(x, rng=jax.random.PRNGKey(i)) for i in range(2))
  assert abs(a - b).max() > 0.01


@pytest.mark.parametrize(
  ('max_len', 'factors'),
  [(10, [2]), (4096, [128]), (16384, [32, 16]), (5000, [16, 8])],
)
def test_the_default_buckets_are_traxs(max_len, factors):
  assert patterns.Hashing(1, None, 64, 0).factors(max_len) == factors


@pytest.mark.slow
def test_banded_dropout_has_its_rate_and_its_gradient():
  q, ones = floats(4, 2, 200, 4), np.ones((1, 1, 200), bool)
  union = [bands.predecessors(ones, ones, ones, 40, 32)]
  dropout = Dropout.draw(0.3, jax.random.key(0), q, q)

  @jax.jit
  def weights(q, dropout):
    v = jnp.broadcast_to(jnp.eye(200), (4, 2, 200, 200))
    return banded_attention.attend_in_bands(q, q, v, union, dropout)

  whole, thinned = weights(q, None), weights(q, dropout)
  kept = np.asarray(thinned > 0)
  assert abs(kept[whole > 0].mean() - 0.7) < 0.01
  assert (
    abs(
      np.corrcoef(
        *(
          kept[..., 100:, 99 + i :].diagonal(0, 2, 3)[..., :90].ravel()
          for i in (-1, 0)
        )
      )[0, 1]
    )
    < 0.1
  )
  mix = floats(*whole.shape)

  def gradient(f):
    return jax.jit(jax.grad(lambda q: (f(q) * mix)[:, :, 1:].sum()))(q)

  assert_close(
    gradient(lambda q: weights(q, dropout)),
    gradient(lambda q: weights(q, None) * kept / 0.7),
    1e-4,
  )


def test_a_decode_step_works_on_one_position_and_a_fixed_number_of_keys():
  def flops(max_len):
    lsh = functools.partial(tl.LSHSelfAttention, chunk_len=4, n_buckets=8)
    model = models.ReformerLM(
      11,
      **TINY | {'max_len': max_len},
      n_layers=1,
      attention_type=lsh,
      pos_type='no',
      mode='predict',
    )
    ready(model, ids(1, 1))
    args = ids(1, 1), model.weights
    _, state = jax.eval_shape(model.pure_fn, *args, model.state, None)
    text = jax.jit(model.pure_fn).lower(*args, state, None).as_text()
    return [
      line.split(' : ')[-1]
      for line in text.splitlines()
      if 'dot_general' in line
    ]

  assert flops(64) == flops(4096) != []


def test_only_a_run_past_max_len_is_refused():
  small = functools.partial(
    tl.SelfAttention, predict_mem_len=4, predict_drop_len=2
  )
  model = models.ReformerLM(
    11,
    **TINY,
    n_layers=1,
    attention_type=small,
    pos_type='sin-cos',
    mode='predict',
  )
  model = tl.Accelerate(ready(model, ids(1, 1)))
  model(ids(1, 32))
  with pytest.raises(ValueError, match='max_len=32'):
    model(ids(1, 1))


@pytest.mark.slow
@pytest.mark.parametrize('seed', range(8))
def test_random_settings_and_lengths(seed):
  rng = np.random.default_rng(seed)
  size, n_hashes, length = (int(rng.integers(1, n)) for n in (7, 4, 60))
  before, after = rng.integers(3, size=2).tolist()
  causal, x = (
    bool(seed % 2),
    floats(2, length if seed > 3 else 1 + seed // 2, 8, seed=seed),
  )
  mask = rng.random(x.shape[:2]) < (1 if causal else 0.8)
  layer = tl.LSHSelfAttention(
    **SIZES,
    causal=causal,
    masked=True,
    chunk_len=size,
    n_chunks_before=before,
    n_chunks_after=after,
    n_hashes=n_hashes,
    n_buckets=4,
    mode='eval',
  )
  # A short row is not hashed, and any buckets will do for it.
  buckets = buckets_of(ready(layer, (x, mask)), (x, mask))
  buckets = buckets + np.zeros((*mask.shape, 2, n_hashes), int)
  visible = (
    causal_rule(buckets, size, size * (1 + before))
    if causal
    else chunk_rule(buckets, mask, size, before, after)
    & ~np.eye(x.shape[1], dtype=bool)
  )
  assert_same_with_gradients(layer, lambda w, x: dense(w, x, visible), x, mask)


def test_a_terraformer_step_has_one_position_in_every_layer():
  source = 1 + ids(2, 9, vocab_size=10)
  model = models.ConfigurableTerraformer(
    11, n_encoder_layers=1, n_decoder_layers=1, mode='predict', **TINY
  )
  inputs, taps = (source, ids(2, 1)), {}
  model.init(shapes.signature(inputs))
  _, state = jax.eval_shape(
    model.pure_fn, inputs, model.weights, model.state, None
  )
  jax.eval_shape(
    lambda s: model.apply(inputs, model.weights, s, outputs=taps), state
  )
  inner = [
    y.shape[1]
    for path, y in taps.items()
    if 'Attention' in path or path.endswith('.up')
  ]
  assert inner == [1, 1, 1]


@pytest.mark.slow
def test_hashing_learns_to_copy_from_beyond_the_local_window():
  inputs = data.sequence_copy_inputs(18, 16, 48, 47, 48, train_min_length=47)

  def model(mode, **options):
    hashed = functools.partial(tl.LSHSelfAttention, chunk_len=8, n_hashes=4)
    size = dict(
      d_model=128, d_ff=64, n_layers=1, n_heads=4, max_len=96, dropout=0.0
    )
    table = dict(pos_type='axial', pos_axial_shape=[96], pos_d_axial_embs=[128])
    return models.ReformerLM(
      18, **size, **table, **{'attention_type': hashed} | options, mode=mode
    )

  gin.bind_parameter(
    'AxialPositionalEncoding.kernel_initializer',
    tl.RandomNormalInitializer(0.1),
  )
  loop = trainer_lib.train(
    None,
    model,
    inputs=inputs,
    optimizer=optimizers.Muon(beta=0.9, adam_ratio=1.0),
    lr_schedule_fn=lambda: lr_schedules.cosine(0.02, 250, 10),
    steps=250,
    mesh='data=1',
  )
  assert loop.history.get('eval', 'metrics/accuracy')[-1][1] > 0.99
  window = functools.partial(
    tl.SelfAttention, share_qk=True, chunk_len=1, n_chunks_before=16
  )
  local = tl.Accelerate(
    [model('eval', attention_type=window), tl.WeightedCategoryAccuracy()]
  )
  local.weights = loop.model.weights, ()
  assert local(next(inputs.eval_stream(1))) < 0.1


RINGS = {
  'window': functools.partial(tl.CausalAttention, 8, 2, window=8),
  'chunks': functools.partial(
    tl.SelfAttention, 2, 4, 4, causal=True, chunk_len=8, n_chunks_before=1
  ),
  'LSH': functools.partial(
    tl.LSHSelfAttention, 2, 4, 4, causal=True, chunk_len=8, n_buckets=4
  ),
}


@pytest.mark.slow
@pytest.mark.parametrize('kind', RINGS)
def test_prefills_around_a_chunk_of_eight(kind):
  x = floats(2, 45, 8)
  whole = ready(RINGS[kind](mode='eval'), x)
  expected = tl.Accelerate(whole)(x)
  step = tl.Accelerate(RINGS[kind](mode='predict'))
  step.weights = whole.weights
  fresh = step.state
  for pieces in ([7], [8], [9], [25], [1, 6], [7, 1], [1, 8], [9, 7, 9]):
    step.state, n = fresh, sum(pieces) + 20
    parts = np.split(x[:, :n], np.cumsum(pieces + [1] * 19), axis=1)
    assert_within(np.concatenate([*map(step, parts)], 1), expected[:, :n])


@pytest.mark.slow
def test_one_chunk_and_one_bucket_is_full_shared_qk_attention():
  x = spread('one bucket', 12)
  make = functools.partial(
    tl.LSHSelfAttention, 2, 6, 4, causal=True, chunk_len=12, n_chunks_before=0
  )
  layer, step = ready(make(mode='eval'), x), make(mode='predict')
  step.weights = layer.weights
  assert not np.ptp(buckets_of(layer, x) + np.zeros((2, 12, 2, 1)), 1).any()
  earlier = np.tri(12, k=-1, dtype=bool)[None, None]
  expected = jax.jit(lambda w: dense(w, x, earlier))(layer.weights)
  for each in (layer, step):
    assert_within(tl.Accelerate(each)(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize(('block', 'scores'), [(16, 2**28), (3, 500)])
def test_lsh_follows_its_rule_at_any_band_sizes(block, scores, monkeypatch):
  sizes = banded_attention.BandSizes(block, scores)
  monkeypatch.setitem(banded_attention.SIZES, jax.default_backend(), sizes)
  x = floats(1, 61, 8)
  layer = tl.LSHSelfAttention(
    **SIZES, causal=True, chunk_len=10, n_buckets=4, mode='eval'
  )
  visible = causal_rule(buckets_of(ready(layer, x), x), 10, 20)
  assert_same_with_gradients(layer, lambda w, x: dense(w, x, visible), x)
