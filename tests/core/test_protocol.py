import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, floats, ids, ready
from support.zoo import tiny_lm, tiny_translator

from jaxlm import layers as tl
from jaxlm import shapes
from jaxlm.shapes import ShapeDtype

X = floats(4, 3)
SIGNATURE = shapes.signature(X)


class Scale(tl.Layer):
  """As a Trax user might write it, with NumPy and an attribute in init."""

  def init_weights_and_state(self, input_signature):
    self._offset = jnp.arange(input_signature.shape[-1])
    self.weights = np.asarray(
      jax.random.normal(self.rng, input_signature.shape[-1:])
    )
    self.state = {'calls': jnp.zeros((), jnp.int32)}

  def forward(self, x):
    self.state['calls'] += 1
    self.scratch = x
    return x * self.weights + self._offset


def test_pure_fn_changes_nothing_and_a_call_keeps_the_state():
  layer = Scale()
  model = tl.Serial(layer)
  weights, state = model.init(SIGNATURE)
  y, new_state = jax.jit(model.pure_fn)(
    X, jax.tree.map(np.ones_like, weights), state, None
  )
  assert_close(y, X + np.arange(3))
  assert (new_state[0]['calls'], layer.state['calls']) == (1, 0)
  assert layer.weights is weights[0]
  model(X)
  assert layer.state['calls'] == 1
  assert not hasattr(layer, 'scratch')


def test_grad_and_vmap():
  layer = ready(tl.Dense(2), X)
  kernel, bias = layer.weights

  def total(weights, x):
    return layer.pure_fn(x, weights, (), None)[0].sum()

  grads = jax.vmap(jax.grad(total), (None, 0))((kernel, bias), X)
  assert_close(grads, (np.repeat(X[..., None], 2, -1), np.ones((4, 2))))


def test_one_seed_gives_the_same_named_weights_in_every_mode():
  def weights(mode, seed):
    model = tiny_translator(mode=mode)
    model.init(
      shapes.signature((ids(2, 3), ids(2, 4))), jax.random.PRNGKey(seed)
    )
    return jax.tree.structure(model.weights), tl.named(model)

  layout, named = weights('train', 1)
  for mode in ('eval', 'predict'):
    assert weights(mode, 1)[0] == layout
    assert_same(weights(mode, 1)[1], named)
  q, k = (f'decoder.block_0.CausalAttention.{name}.kernel' for name in 'qk')
  assert not np.allclose(named[q], named[k])
  assert not np.allclose(named[q], weights('train', 2)[1][q])


def test_a_shared_layer_has_one_set_of_weights_and_gradients_add():
  dense = tl.Dense(3, use_bias=False)
  model = tl.Serial(dense, tl.Serial(dense))
  weights, _ = model.init(SIGNATURE)
  [kernel] = jax.tree.leaves(weights)
  grads = jax.grad(lambda w: model.pure_fn(X, w, (), None)[0].sum())(weights)
  assert_close(grads, jax.grad(lambda k: (X @ k @ k).sum())(kernel))
  with pytest.raises(ValueError, match='shared'):
    model.weights = (kernel, (kernel + 1,))


def test_composition_adopts_weights_and_init_draws_them_anew():
  dense = tl.Dense(3)
  dense.weights = given = (np.eye(3, dtype='f'), np.ones(3, 'f'))
  assert_close(tl.Serial(dense, tl.Negate())(X), -X - 1)
  model = tl.Serial(dense, tl.Dense(2))
  model.init(SIGNATURE, use_cache=True)
  assert_same(dense.weights, given)
  assert model(X).shape == (4, 2)
  model.init(SIGNATURE)
  assert not np.allclose(dense.weights[0], given[0])


def test_a_deep_copy_is_independent():
  model = ready(tl.Serial(tl.Dense(3)), X)
  twin, before = copy.deepcopy(model), model(X)
  twin.weights = jax.tree.map(jnp.zeros_like, twin.weights)
  assert_same((model(X), twin(X)), (before, 0 * X))


def test_signatures():
  dense = tl.Dense(5)
  model = tl.Serial(tl.Relu(), dense, tl.Dup())
  assert dense.input_signature is None
  assert model.output_signature(SIGNATURE) == (ShapeDtype((4, 5)),) * 2
  assert dense.weights == ()
  model.init(SIGNATURE)
  assert model.input_signature == dense.input_signature == SIGNATURE
  assert model.sublayers[2].input_signature == ShapeDtype((4, 5))


def test_new_keys_are_deterministic_and_advance():
  first, second = tl.Layer(), tl.Layer(n_in=2)
  first.init(SIGNATURE)
  kept, given = jax.random.split(jax.random.PRNGKey(0))
  assert_same(
    (first.new_rng(), second.new_rng(), first.rng), (given, given, kept)
  )
  assert_same(np.stack(first.new_rngs(2)), jax.random.split(kept, 3)[1:])


def test_dropout_differs_by_use_and_by_key_and_only_in_training():
  dropout, x = tl.Dropout(0.25, shared_axes=[0]), np.ones((2, 4000), 'f')
  model = tl.Branch(dropout, dropout)
  a, b = model(x)
  assert_same(a[0], a[1])
  assert abs((a == 0).mean() - 0.25) < 0.03
  assert abs(a.mean() - 1) < 0.04
  assert (a != b).any()
  assert_same(model(x)[0], a)
  assert (model(x, rng=jax.random.PRNGKey(1))[0] != a).any()
  assert_same(tl.Dropout(0.25, mode='eval')(x), x)


class NoisyWithSignGradient(Scale):
  has_backward = property(lambda self: True)

  def forward(self, x):
    return super().forward(x) + jax.random.normal(self.rng, x.shape)

  def backward(self, inputs, output, grad, weights, state, new_state, rng):
    noise = jax.random.normal(rng, inputs.shape)
    rest = output - noise - inputs * weights - self._offset
    return jnp.sign(grad) + rest, jnp.full(3, 7.0 * new_state['calls'])


def test_custom_backward_gets_the_forward_key_and_state():
  model = tl.Serial(
    NoisyWithSignGradient(), tl.Fn('Times', lambda x: -5 * x), tl.Sum()
  )
  weights, state = model.init(SIGNATURE)
  gradient = jax.grad(model.pure_fn, (0, 1), has_aux=True)
  grads, state = jax.jit(gradient)(X, weights, state, jax.random.PRNGKey(3))
  assert_close(grads, (-np.ones((4, 3)), np.full(3, 7)))
  assert state[0]['calls'] == 1


class CallsItsSublayer(tl.Layer):
  def __init__(self, layer):
    super().__init__(sublayers=[layer])

  def forward(self, x):
    return self.sublayers[0](x)


class ThreadsValuesAsInTrax(tl.Layer):
  def __init__(self, layer):
    super().__init__()
    self._sublayers = [layer]

  def init_weights_and_state(self, input_signature):
    weights, state = self._sublayers[0].init(input_signature, use_cache=True)
    self.weights, self.state = (weights,), (state,)

  def forward(self, x):
    y, state = self._sublayers[0].pure_fn(
      x, self.weights[0], self.state[0], self.rng, True
    )
    self.state = (state,)
    return y


@pytest.mark.parametrize('composite', [CallsItsSublayer, ThreadsValuesAsInTrax])
def test_own_composites_train_and_decode(composite, tmp_path):
  x = floats(2, 4, 6)
  attention = tl.CausalAttention(6, mode='eval')
  whole = ready(tl.Serial(composite(attention)), x)
  assert_same(whole(x), attention(x))
  whole.save_to_file(tmp_path / 'model')
  stepwise = tl.Serial(composite(tl.CausalAttention(6, mode='predict')))
  stepwise.init_from_file(tmp_path / 'model')
  assert_close(np.hstack([stepwise(x[:, :3]), stepwise(x[:, 3:])]), whole(x))
  grads = jax.grad(lambda w: whole.pure_fn(x, w, (), None)[0].sum())(
    whole.weights
  )
  assert np.any(jax.tree.leaves(grads)[0])


class HidesItsLayers(tl.Layer):
  def init_weights_and_state(self, input_signature):
    self.weights = [
      tl.Dense(3, use_bias=False).init(input_signature)[0] for _ in 'ab'
    ]

  def forward(self, x):
    return tl.Dense(3, use_bias=False)(x, weights=self.weights[0])


class StartsAtZero(tl.Serial):
  def init_weights_and_state(self, input_signature):
    super().init_weights_and_state(input_signature)
    self.weights = jax.tree.map(lambda w: 0 * w, self.weights)


def test_nested_inits(tmp_path):
  model = tl.Serial(
    HidesItsLayers(), HidesItsLayers(), StartsAtZero(tl.Dense(2))
  )
  weights, _ = model.init(SIGNATURE)
  assert len({float(w.sum()) for w in jax.tree.leaves(weights[:2])}) == 4
  assert_same(model(X), np.zeros((4, 2)))
  assert model.weights_and_state_signature(SIGNATURE)[0] == shapes.signature(
    weights
  )


def test_each_layer_keeps_its_own_cache():
  inner = tiny_lm(mode='predict')
  model = tl.Accelerate(ready(tl.Serial(inner, tl.LogSoftmax()), ids(1, 1)))
  fresh, first = inner.state, model(ids(1, 2))
  assert len(inner.state) == len(fresh)
  inner.state = fresh
  assert_same(model(ids(1, 2)), first)


def test_a_cache_that_would_grow_or_be_lost_is_refused():
  class Grows(tl.Layer):
    def forward(self, x):
      self.cache = x if self.cache is None else jnp.hstack([self.cache, x])
      return x

  layer = Grows(mode='predict')
  layer(X)
  with pytest.raises(tl.LayerError, match='keep its shapes'):
    layer(X)
  with pytest.raises(tl.LayerError, match='sublayers'):
    tl.Fn('Hides', lambda x: Grows(mode='predict')(x))(X)


def test_assigning_a_saved_state_rewinds_a_decoder():
  model = tl.Accelerate(ready(tiny_lm(mode='predict'), ids(1, 1)))
  fresh, first = model.state, model(ids(3, 4))
  saved, second = model.state, model(ids(3, 4))
  assert not np.allclose(first, second)
  model.state = saved
  assert_same(model(ids(3, 4)), second)
  with pytest.raises(tl.LayerError, match='began with 3 rows'):
    model(ids(2, 1))
  model.state = fresh
  assert_same(model(ids(3, 4)), first)


def test_errors_name_the_layer_its_origin_and_its_inputs():
  model = ready(tl.Serial(tl.Serial(tl.Relu(), tl.Dense(2), name='mlp')), X)
  pattern = (
    r'Dense_2 \(at mlp.Dense, created in .*protocol.py:\d+\).*float32\[4, 7\]'
  )
  with pytest.raises(tl.LayerError, match=pattern):
    model(floats(4, 7))
  with pytest.raises(tl.LayerError, match=r'no weights yet. Call init'):
    tl.Serial(tl.Dense(2))(X)
  with pytest.raises(tl.LayerError, match='Expected 2 inputs, got 1'):
    tl.Add()(X)


@pytest.mark.parametrize(
  'wrap', [tl.Serial, tl.Accelerate, lambda m: tl.Accelerate(tl.Chunk(m, 1))]
)
@pytest.mark.parametrize('bad', [11, -1])
def test_an_id_out_of_range_is_refused(wrap, bad):
  model = ready(wrap(tl.Embedding(11, 4)), ids(2, 2))
  with pytest.raises(tl.LayerError, match=f'id {bad} is outside .* 11'):
    model(np.array([[1, 2], [bad, 3]]))
  y, _ = jax.jit(model.sublayers[0].pure_fn)(
    np.array([[bad]]),
    *model.sublayers[0].init(shapes.signature(ids(1, 1))),
    None,
  )
  assert np.isnan(y).all()


def test_a_position_past_max_len_is_refused_and_leaves_the_state():
  with pytest.raises(tl.LayerError, match='max_len=32'):
    ready(tiny_lm(mode='eval'), ids(1, 1))(ids(1, 33))
  model = tl.Accelerate(ready(tiny_lm(mode='predict'), ids(1, 1)))
  model(ids(1, 32))
  full = model.state
  with pytest.raises(tl.LayerError, match=r'position 32 .* max_len=32'):
    model(ids(1, 1))
  assert_same(model.state, full)
  rotary = tl.Rotary(2, max_len=3, mode='predict')
  pair, step = (floats(1, 2, 2),) * 2, jax.jit(rotary.pure_fn)
  _, state = step(pair, (), (), None)
  assert np.isnan(step(pair, (), state, None)[0]).all()


def test_printed_tree():
  dense = tl.Dense(3)
  model = tl.Serial(tl.Residual(dense, tl.Relu()), dense, tl.Dup())
  assert repr(model).split() == [
    'Serial_out2[',
    'Residual[',
    'Dense_3',
    'Relu',
    ']',
    'Dense_3',
    'Dup_out2',
    ']',
  ]
  model.init(SIGNATURE)
  lines = [' '.join(line.split()) for line in repr(model).splitlines()]
  assert (
    lines[0]
    == 'Serial_out2[ float32[4, 3] -> float32[4, 3], float32[4, 3] (12 weights)'
  )
  assert lines[5] == 'Dense_3 -> float32[4, 3] (12 shared weights)'


def test_flax_modules_bring_weights_state_and_axes():
  class Module(nn.Module):
    @nn.compact
    def __call__(self, x, y, train):
      init = nn.with_logical_partitioning(
        nn.initializers.normal(), ('embed', 'mlp')
      )
      x = nn.Dense(8, kernel_init=init)(x + y)
      return nn.BatchNorm(use_running_average=not train)(x)

  layer = tl.Flax(Module(), n_in=2, train=True)
  weights, state = layer.init((SIGNATURE, SIGNATURE))
  expected = Module().apply(
    {'params': weights, **state}, X, X, True, mutable=['batch_stats']
  )
  assert_close((layer((X, X)), layer.state), expected)
  tl.place(layer, {'model': jax.device_count()})
  kernel = tl.named(layer)['Flax.Dense_0.kernel']
  assert kernel.addressable_shards[0].data.shape == (3, 8 // jax.device_count())


def test_initializers_have_the_stated_variance():
  for initializer, variance in [
    (tl.GlorotUniformInitializer(), 2 / 500),
    (tl.GlorotNormalInitializer(scale=3.0), 6 / 500),
    (tl.KaimingUniformInitializer(), 2 / 400),
    (tl.OrthogonalInitializer(), 1 / 400),
    (tl.LeCunNormalInitializer(), 1 / 400),
    (tl.ScaledInitializer(-1, -2, 1.0, 'fan_out', 'truncated_normal'), 1 / 100),
  ]:
    drawn = initializer((400, 100), jax.random.PRNGKey(0))
    assert np.var(drawn) == pytest.approx(variance, rel=0.03)


def test_position_signals():
  zeros = np.zeros((1, 5, 6), 'f')
  angles = np.arange(5)[:, None] / 10000 ** (np.arange(3) / 3)
  learned = tl.PositionalEncoding(9, mode='eval')
  learned.init(shapes.signature(zeros))
  assert_close(learned(zeros)[0, :, ::2], np.sin(angles))
  assert_close(learned(zeros)[0, :, 1::2], np.cos(angles))
  assert_close(
    tl.SinusoidalPositions()(zeros)[0],
    np.hstack([np.sin(angles), np.cos(angles)]),
  )

  shifting = tl.PositionalEncoding(
    9, start_from_zero_prob=0.5, max_offset_to_add=99
  )
  shifting.weights = np.arange(9.0)[:, None]
  keys = jax.random.split(jax.random.PRNGKey(0), 200)
  starts = jax.vmap(lambda key: shifting(zeros, rng=key)[0, 0, 0])(keys)
  assert set(starts.tolist()) == {0, 1, 2, 3, 4}
