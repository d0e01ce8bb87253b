"""DecoderLM's lists of factories, and the description that it builds."""

import dataclasses
import functools

import gin
import jax
import jax.numpy as jnp
import pytest
from support.arrays import assert_close, assert_same, ids, ready

from jaxlm import layers as tl
from jaxlm import models, shapes, testing
from jaxlm.core import tree

TOKENS = ids(2, 6)
small = functools.partial(models.DecoderLM, 11, 16, n_layers=2)


@gin.configurable
class ShiftMixer(tl.Layer):
  def __init__(self, d_model, mode, share=0.5):
    super().__init__(mode=mode)
    self.d_model, self.share = d_model, share

  def forward(self, x):
    (now, before), self.cache = self.context.lookback(x, 1, self.cache)
    return now + self.share * before


@gin.configurable
def Bottleneck(width, hidden):
  return tl.Serial(tl.Dense(hidden), tl.Dense(width), name='Bottleneck')


def hybrid(mode):
  local = functools.partial(tl.CausalAttention, window=3)
  return models.DecoderLM(
    *(11, 8, 12, 3, 2),
    attention=[local, functools.partial(ShiftMixer, share=0.25)],
    feed_forward=[Bottleneck, Bottleneck, tl.FeedForward],
    zero_init=False,
    dropout=0.25,
    mode=mode,
  )


def hybrid_from_gin(mode):
  gin.parse_config("""
    DecoderLM.attention = [@local/with_settings(), @quarter/ShiftMixer]
    DecoderLM.feed_forward = [@Bottleneck, @scoped/Bottleneck, @FeedForward]
    local/with_settings.layer = @CausalAttention
    local/with_settings.window = 3
    quarter/ShiftMixer.share = 0.25
  """)
  return models.DecoderLM(
    11, 8, 12, 3, 2, zero_init=False, dropout=0.25, mode=mode
  )


def hybrid_by_hand(mode):
  def attention():
    return tl.CausalAttention(
      8, 2, window=3, rotary=tl.Rotary, use_bias=False, mode=mode
    )

  def block(i, *layers):
    branches = [
      tl.Residual(tl.RMSNorm(), layer, tl.Dropout(0.25, mode=mode))
      for layer in layers
    ]
    return tl.Block(branches, name=f'block_{i}')

  gated = tl.FeedForward(8, 12, tl.Swish, True, use_bias=False, mode=mode)
  return tl.Serial(
    tl.ShiftRight(mode=mode),
    tl.Embedding(11, 8),
    tl.Dropout(0.25, mode=mode),
    block(0, attention(), Bottleneck(8, 12)),
    block(1, ShiftMixer(8, mode, 0.25), Bottleneck(8, 12)),
    block(2, attention(), gated),
    tl.RMSNorm(),
    tl.Dense(11, use_bias=False).named('head'),
  )


@functools.cache
def weights_and_outputs(model_fn):
  model = model_fn('train')
  model.init(shapes.signature(TOKENS))
  return tl.named(model), tl.Accelerate(model)(TOKENS, rng=jax.random.key(1))


@pytest.mark.parametrize('model_fn', [hybrid, hybrid_from_gin])
def test_a_hybrid_has_the_weights_and_dropout_of_one_built_by_hand(model_fn):
  own, expected = map(weights_and_outputs, (model_fn, hybrid_by_hand))
  assert list(own[0]) == list(expected[0])
  assert_same(own, expected)


def test_a_hybrid_decodes_as_it_evaluates():
  testing.assert_eval_equals_predict(hybrid)


def test_a_description_knows_the_shapes_of_its_weights():
  description, (weights, _) = (
    hybrid('eval').description,
    weights_and_outputs(hybrid),
  )
  assert description.weight_shapes() == {k: w.shape for k, w in weights.items()}


def test_a_factory_gets_only_what_it_names():
  got = []

  def note(*values):
    got.append(values)
    return tl.Relu()

  class Bare(tl.Layer):
    pass

  build = functools.partial(small, n_layers=1, mode='eval')
  build(attention=lambda width, mode: note(width, mode))
  build(attention=lambda mode, *, d_model: note(d_model, mode))
  build(attention=lambda d, n_heads: note(d, n_heads), n_heads=4)
  build(attention=functools.partial(lambda a, d: note(a, d), 'first'))
  build(feed_forward=lambda d, mode: note(d, mode))
  build(feed_forward=lambda d, *, d_ff, gated: note(d_ff, gated))
  build(feed_forward=lambda *sizes: note(*sizes), d_ff=5)
  build(feed_forward=functools.partial(lambda d, wide: note(wide), wide=3))
  assert got == [
    *[(16, 'eval'), (16, 'eval'), (16, 4), ('first', 16)],
    *[(16, 'eval'), (64, True), (16, 5), (3,)],
  ]
  [bare] = tree.find(build(attention=Bare), Bare)
  assert (bare.n_in, bare.mode) == (1, 'eval')


@pytest.mark.parametrize(
  'change',
  [
    *({'n_heads': 2}, {'n_kv_heads': 2}, {'d_head': 2}, {'window': 4}),
    *({'qk_norm': True}, {'attention_dropout': 0.1}, {'max_len': 9}),
    *({'use_bias': True}, {'ff_bias': True}, {'zero_init': False}),
    *({'gated': False}, {'ff_activation': tl.Relu}, {'d_ff': 5}),
    {'positions': functools.partial(tl.Rotary, base=5.0)},
  ],
  ids=lambda change: next(iter(change)),
)
def test_a_setting_that_no_block_takes_is_refused(change):
  def feed_forward(d_model):
    return tl.Dense(d_model)

  with pytest.raises(ValueError, match=f'{next(iter(change))}=.* no effect'):
    small(attention=ShiftMixer, feed_forward=feed_forward, **change)
  small(
    attention=[ShiftMixer, tl.CausalAttention],
    feed_forward=[tl.FeedForward, feed_forward],
    **change,
  )


@pytest.mark.parametrize(
  ('arguments', 'message'),
  [
    ({'attention': []}, 'attention is an empty list'),
    ({'feed_forward': ()}, 'feed_forward is an empty list'),
    ({'window': []}, 'window is an empty list'),
    ({'attention': [None]}, 'make a layer, not None'),
    ({'feed_forward': tl.Relu()}, 'not the layer Relu'),
    ({'positions': 'alibi'}, "not 'alibi'"),
    ({'positions': ['rotary', 'learned']}, "not 'learned'"),
    ({'feed_forward': None, 'd_ff': 5}, 'd_ff=5 has no effect'),
    (
      {'attention': [ShiftMixer, tl.CausalAttention], 'window': [4, None]},
      r'window=\[4, None\] has no effect.*\(ShiftMixer\)',
    ),
    (
      {
        'attention': models.with_settings(tl.CausalAttention, window=2),
        'window': 4,
      },
      'window=4 has no effect',
    ),
  ],
)
def test_other_mistakes_are_named(arguments, message):
  with pytest.raises(ValueError, match=message):
    small(**arguments)


def test_settings_that_need_no_mixer_are_taken():
  small(attention=ShiftMixer, positions=None, feed_forward=None)
  small(attention=ShiftMixer, positions='learned', max_len=9)


@pytest.mark.parametrize('residual', ['sequential', 'parallel'])
def test_residual_forms_with_sandwich_norms(residual):
  def scaled(d_model, factor):
    return tl.Fn('Scaled', lambda x: factor * x)

  block = models.BlockSpec(
    mixer=models.LayerSpec(scaled, factor=2),
    feed_forward=models.LayerSpec(scaled, factor=3),
    norm=models.LayerSpec(tl.Tanh),
    output_norm=models.LayerSpec(tl.Sigmoid),
    residual=residual,
  )
  x = jnp.linspace(-1, 1, 8).reshape(1, 2, 4)
  mixed = x + jax.nn.sigmoid(2 * jnp.tanh(x))
  inner = x if residual == 'parallel' else mixed
  expected = mixed + jax.nn.sigmoid(3 * jnp.tanh(inner))
  assert_close(ready(block.build(0, 4, 'eval'), x)(x), expected)
  with pytest.raises(ValueError, match='residual is one of'):
    dataclasses.replace(block, residual='post')


def test_a_size_fills_no_argument_that_has_a_default():
  given = []

  def Experts(d_model, n_experts=4, d_ff=None):
    given.append((d_model, n_experts, d_ff))
    return tl.Dense(d_model)

  def Mixer(kernel_size=3, mode='train'):
    given.append(kernel_size)
    return tl.CausalDepthwiseConv(kernel_size, mode=mode)

  models.DecoderLM(12, 16, 24, 1, attention=Mixer, feed_forward=Experts)
  assert given == [3, (16, 4, 24)]
