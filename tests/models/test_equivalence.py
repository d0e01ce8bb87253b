"""Eval equals predict, for every model of the zoo."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.sweeps import covering, sweep
from support.training import MIXED
from support.zoo import FAMILIES, MODELS, SIZE, RunningMean, chunked, decoder

from jaxlm import layers as tl
from jaxlm import models, testing

pytestmark = pytest.mark.accelerator
MESHES = MIXED, 'model=8', 'fsdp=4', 'model=2', 'data=4'
SHARDED = covering(
  [*FAMILIES, 'Reformer'],
  MESHES,
  *(
    (name, MIXED)
    for name in ('modern', 'LSH', 'Terraformer', 'sparse Terraformer')
  ),
)


@pytest.mark.parametrize(
  'name',
  sweep(
    MODELS,
    'windowed',
    'like GPT-2',
    'own layer',
    'Trax-style state',
    'LSH',
    'RNNLM',
  ),
)
def test_on_one_device(name):
  gaps = testing.assert_eval_equals_predict(MODELS[name], length=300)
  assert len(gaps) == 3 - (name == 'Trax-style state')
  assert max(gaps.values()) < 1e-5


@pytest.mark.parametrize(('name', 'mesh'), sweep(SHARDED, ('modern', MIXED)))
def test_sharded(name, mesh):
  if jax.device_count() < 8:
    pytest.skip('It needs 8 devices.')
  gaps = testing.assert_eval_equals_predict(MODELS[name], mesh=mesh)
  assert max(gaps.values()) < 1e-5


@pytest.mark.parametrize('name', sweep(FAMILIES, 'modern'))
def test_causal(name):
  assert testing.assert_causal(MODELS[name]) < 1e-6


# These two ignore segments.
PACKED = [
  name for name in MODELS if name not in ('own layer', 'Trax-style state')
]


@pytest.mark.parametrize(
  'name', sweep(PACKED, 'windowed', 'Transformer', 'convolutions', 'RNNLM')
)
def test_packed_and_padded_rows_give_what_each_document_gives_alone(name):
  if (model := MODELS[name](mode='eval')).n_in > 1:
    pair = (1 + ids(2, 8),) * 2
    with pytest.raises(ValueError, match='packed rows'):
      tl.Accelerate(ready(model, pair))(pair, context=tl.Context(None, pair[0]))
    return
  tokens = ids(2, 20)
  model = tl.Accelerate(ready(model, tokens))
  segments = np.repeat([[1, 2], [1, 1]], 10, axis=1)
  valid = np.ones((2, 20), bool)
  valid[0, [0, 4, 18, 19]] = valid[1, ::2] = False
  packed = model(tokens, context=tl.Context(valid, segments))
  for row, segment in [(0, 1), (0, 2), (1, 1)]:
    own = valid[row] & (segments[row] == segment)
    assert_close(packed[row][own], model(tokens[row][own][None])[0])


@pytest.mark.slow
def test_source_padding_changes_nothing():
  source, target = 1 + ids(1, 5), ids(1, 6)
  model = ready(MODELS['Transformer'](mode='eval'), (source, target))
  encoder = ready(models.TransformerEncoder(**SIZE, mode='eval'), source)
  model, encoder = tl.Accelerate(model), tl.Accelerate(encoder)
  padded = np.pad(source, [(0, 0), (0, 4)])
  assert_close(model((padded, target))[0], model((source, target))[0])
  assert_close(encoder(padded), encoder(source))


@pytest.mark.parametrize(
  ('prefill', 'kind'),
  sweep(
    itertools.product(
      [[7], [8], [9], [25], [3, 4], [9, 16]], ['window', 'chunks']
    ),
    ([9, 16], 'window'),
  ),
)
def test_a_ring_that_wraps(prefill, kind):
  x = floats(2, sum(prefill) + 20, 8)
  make = functools.partial(tl.CausalAttention, 8, 2, window=8, rotary=tl.Rotary)
  if kind == 'chunks':
    make = functools.partial(chunked, 2, 4, 4, causal=True)
  whole, stepwise = ready(make(mode='eval'), x), make(mode='predict')
  stepwise.weights = whole.weights
  chunks = np.split(x, np.cumsum(prefill + [1] * 19), axis=1)
  outputs = np.concatenate([tl.Accelerate(stepwise)(c) for c in chunks], axis=1)
  assert_close(outputs, tl.Accelerate(whole)(x))
  assert max(leaf.size for leaf in jax.tree.leaves(stepwise.state)) == 2 * 8 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
  ('dtype', 'bound'), [(None, 1e-5), (jnp.bfloat16, 0.1)]
)
def test_256_steps(dtype, bound):
  tokens, context = ids(2, 256), tl.Context(dtype=dtype)
  whole = ready(decoder(max_len=256, mode='eval'), tokens)
  stepwise = tl.Accelerate(decoder(max_len=256, mode='predict'))
  stepwise.weights = whole.weights
  fed = np.pad(tokens, [(0, 0), (1, 0)])
  steps = [stepwise(fed[:, t : t + 1], context=context) for t in range(256)]
  expected = tl.Accelerate(whole)(tokens, context=context)
  assert abs(np.float32(np.concatenate(steps, 1) - expected)).max() < bound


class Forgetful(RunningMean):
  def forward(self, x):
    return jnp.cumsum(x, axis=1)


class ReadsPadding(RunningMean):
  def forward(self, x):
    sums = jnp.cumsum(x, axis=1) + (0 if self.cache is None else self.cache)
    self.cache = sums[:, -1:]
    return sums


class OneTokenAtATime(RunningMean):
  def forward(self, x):
    sums = jnp.cumsum(x, axis=1) + (0 if self.cache is None else self.cache)
    self.cache = sums[:, :1]
    return sums


class Peeks(RunningMean):
  def forward(self, x):
    return x + 1e-2 * jnp.roll(x, -1, axis=1)


def with_fault(layer, start_token):
  def attention(d_model, mode, **options):
    return [tl.CausalAttention(d_model, mode=mode, **options), layer(mode)]

  return functools.partial(
    decoder, attention=attention, start_token=start_token
  )


@pytest.mark.parametrize(
  ('layer', 'how', 'start_token'),
  sweep(
    [
      (Forgetful, 'token by token', True),
      (Forgetful, 'token by token', False),
      (OneTokenAtATime, 'in uneven chunks', True),
      (ReadsPadding, 'with ragged', True),
    ],
  ),
)
def test_a_broken_layer_is_named(layer, how, start_token):
  name = layer.__name__
  with pytest.raises(
    AssertionError, match=rf'{how}.* {name} \(at block_0.{name},'
  ):
    testing.assert_eval_equals_predict(with_fault(layer, start_token))


@pytest.mark.parametrize('start_token', [True, False])
def test_a_leak_from_the_future_is_named(start_token):
  with pytest.raises(AssertionError, match=r'Peeks \(at block_0.Peeks,'):
    testing.assert_causal(with_fault(Peeks, start_token))


@pytest.mark.slow
def test_a_late_fault_and_a_leak_in_training_alone_are_found():
  def attention(d_model, mode, **options):
    options['window'] = 32 if mode == 'predict' else None
    leak = Peeks(mode) if mode == 'train' else None
    return [tl.CausalAttention(d_model, mode=mode, **options), leak]

  model_fn = functools.partial(
    decoder, attention=attention, max_len=64, n_layers=1
  )
  with pytest.raises(AssertionError, match=r'DotProductCausal.* position 32'):
    testing.assert_eval_equals_predict(model_fn)
  with pytest.raises(AssertionError, match=r'In train mode.*Peeks'):
    testing.assert_causal(model_fn)


def test_a_bare_layer_can_be_checked():
  assert testing.assert_eval_equals_predict(RunningMean, floats(3, 9, 4))
  with pytest.raises(AssertionError, match='Forgetful'):
    testing.assert_eval_equals_predict(Forgetful, floats(3, 9, 4))


def test_a_leak_between_packed_documents_is_found():
  assert testing.assert_isolates_documents(MODELS['like GPT-2']) < 1e-6
  with pytest.raises(
    AssertionError, match='first layer to differ is RunningMean'
  ):
    testing.assert_isolates_documents(MODELS['own layer'])
