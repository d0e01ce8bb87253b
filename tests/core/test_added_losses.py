"""`add_loss` and `add_metric`, under every way of running a training step."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.sweeps import sweep
from support.training import KEY, LOSS, make_loop

from jaxlm import layers as tl
from jaxlm import models, optimizers
from jaxlm.optimizers.trainers import blocks


class Gain(tl.Weighted):
  """Has a weight, `probe`, that only its added losses depend on."""

  pointwise = True

  def __init__(self):
    normal = tl.RandomNormalInitializer(1.0)
    weight = tl.Weight(normal, (None,))
    super().__init__({'gain': weight, 'probe': weight})

  def forward(self, x):
    gain, probe = self.weights
    self.add_loss('tokens', jnp.tanh(x @ probe) ** 2)
    self.add_loss('scalar', 0.1 * jnp.mean(x**2) + 0.01 * (probe**2).sum())
    self.add_metric('first', x[..., 0])
    return x * gain


def plain_lm(mode='train'):
  def block(i):
    return tl.Block(tl.Residual(tl.Dense(6), Gain()), name=f'block_{i}')

  return tl.Serial(
    tl.Embedding(11, 6), block(0), block(1), Gain(), tl.Dense(11)
  )


def reversible_lm(stack=tl.ReversibleSerial):
  def block(i):
    half = tl.ReversibleHalfResidual(tl.Dense(6), Gain())
    return stack(half, tl.ReversibleSwap(), name=f'block_{i}')

  return tl.Serial(
    tl.Embedding(11, 6),
    tl.Dup(),
    stack(block(0), block(1)),
    tl.Add(),
    Gain(),
    tl.Dense(11),
  )


TOKENS = ids(8, 7)
# A prompt has no weight but is real. Each row has another amount of padding.
REAL = np.arange(7) < np.array([7, 2, 5, 0, 7, 3, 6, 4])[:, None]
BATCH = TOKENS, TOKENS, np.float32(REAL & (np.arange(7) > 0))


@functools.cache
def by_hand(is_reversible):
  """The weights, and the loss, reports and gradient from plain array code."""
  model = ready((reversible_lm if is_reversible else plain_lm)(), TOKENS)
  weights = jax.device_get(tl.named(model))

  def loss(w):
    found = {'tokens': 0, 'scalar': 0, 'first': 0}

    def gain(x, path):
      probe = w[f'{path}.probe']
      found['tokens'] += (jnp.tanh(x @ probe) ** 2).mean(where=REAL)
      found['scalar'] += 0.1 * jnp.mean(x**2) + 0.01 * (probe**2).sum()
      found['first'] += x[..., 0].mean(where=REAL) / 3
      return x * w[f'{path}.gain']

    def dense(x, path):
      return x @ w[f'{path}.kernel'] + w[f'{path}.bias']

    a = b = w['Embedding.embedding'][TOKENS]
    for block in ('block_0', 'block_1'):
      a += gain(dense(b, f'{block}.Dense'), f'{block}.Gain')
      a, b = (b, a) if is_reversible else (a, a)
    logits = dense(gain(a + b if is_reversible else a, 'Gain'), 'Dense')
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS)
    own = jnp.average(nats, weights=BATCH[2])
    return own + found['tokens'] + found['scalar'], found

  return weights, *jax.jit(jax.value_and_grad(loss, has_aux=True))(weights)


WAYS = {
  'plainly': {},
  'scan': {'scan': True},
  'remat': {'remat': 'full'},
  'chunks': {'chunk': 24},
  'microbatches': {'n_microbatches': 4},
  'by layer': {'by_layer': True},
  'mesh': {'mesh': 'data=2,fsdp=2,model=2'},
  'all at once': {
    'scan': True,
    'remat': 'full',
    'chunk': 6,
    'n_microbatches': 2,
    'mesh': 'data=2,model=2',
  },
}


@pytest.mark.parametrize('is_reversible', [False, True])
@pytest.mark.parametrize('way', sweep(WAYS, 'plainly', 'all at once'))
def test_an_added_loss_has_the_same_gradient(way, is_reversible):
  weights, (loss, reported), grads = by_hand(is_reversible)
  options = {'mesh': 'data=1'} | WAYS[way]
  model = ready((reversible_lm if is_reversible else plain_lm)(), TOKENS)
  whole = blocks.chunk_loss([model, LOSS()], options.pop('chunk', 0))
  sgd = functools.partial(optimizers.SGD, 1.0)
  if options.pop('by_layer', False):
    trainer = optimizers.ReversibleSerialTrainer([], whole, sgd, **options)
  else:
    trainer = optimizers.Trainer(whole, sgd(), **options)
  assert ('loop of 2' in trainer.describe()) == ('scan' in options)
  found, stats = trainer.one_step(BATCH, KEY)
  assert_close(found, loss)
  assert_close({name: stats[name] for name in reported}, reported)
  new = jax.device_get(tl.named(model))
  assert_close({name: weights[name] - new[name] for name in new}, grads)


def test_the_log_has_them_by_name(tmp_path):
  loop = make_loop(tmp_path, model=plain_lm)
  loop.run(1)
  lines = (tmp_path / 'metrics.jsonl').read_text().splitlines()
  train, evaluated = map(json.loads, lines)
  assert {'tokens', 'scalar', 'first'} <= train.keys() & evaluated.keys()
  added = train['tokens'] + train['scalar']
  assert added > 0.1
  assert_close(train['training/loss'], train['loss'] + added)


class Squares(tl.Layer):
  def forward(self, x):
    self.add_loss('squares', (x**2).mean())
    return x


class Doubling(Squares):
  has_backward = True

  def backward(self, inputs, output, grad, weights, *rest):
    return 2 * grad, weights


class ThroughPureFn(tl.Layer):
  def __init__(self, transform):
    super().__init__(sublayers=[Squares()])
    self._transform = transform

  def forward(self, x):
    call = self._transform(lambda x: self.sublayers[0].pure_fn(x, (), (), None))
    return call(x)[0]


@pytest.mark.parametrize(
  'make',
  [
    Doubling,
    lambda: tl.Scan(Squares(), axis=1, n_carry=0),
    lambda: tl.Chunk(Squares(), 2),
    lambda: ThroughPureFn(lambda f: f),
  ],
)
def test_a_loss_leaves_any_wrapper(make):
  layer, x = make(), floats(4, 3, 2)

  def added(x):
    return layer.apply(x, layer.weights, layer.state).aux.added_loss()

  assert_close(jax.value_and_grad(added)(x), ((x**2).mean(), 2 * x / x.size))


def test_a_loss_is_never_dropped_or_misread():
  with pytest.raises(ValueError, match=r'squares would be lost.*apply'):
    ThroughPureFn(jax.checkpoint)(floats(2, 3))

  class Unreduced(tl.Layer):
    def forward(self, x):
      self.add_loss('wide', x)

  with pytest.raises(ValueError, match=r'wide must be a scalar or \[batch'):
    Unreduced()(floats(2, 3, 4))

  class InOwnLoop(tl.Layer):
    def forward(self, x):
      return jax.lax.map(lambda row: self.add_loss('row', row.sum()), x)

  with pytest.raises(
    ValueError, match='row is reported inside a JAX transform'
  ):
    InOwnLoop()(floats(2, 3))


@pytest.mark.slow
def test_an_encoders_loss_is_the_same_a_layer_at_a_time():
  def step(make_trainer):
    encoder = tl.Cache([tl.Embedding(11, 6), Gain()], 'train')
    model = tl.Serial(encoder, tl.Dense(11), LOSS())
    ready(model, BATCH)
    return make_trainer(model).one_step(BATCH, KEY)[0], tl.named(model)

  sgd = functools.partial(optimizers.SGD, 1.0)
  assert_close(
    step(lambda x: optimizers.ReversibleSerialTrainer([], x, sgd, n_devices=1)),
    step(lambda x: optimizers.Trainer(x, sgd(), n_devices=1)),
  )


class Reporter(tl.Layer):
  """An activation that reports each position's index, named by the length."""

  def forward(self, x):
    batch, length, _ = x.shape
    places = jnp.broadcast_to(jnp.arange(length), (batch, length))
    self.add_loss(f'loss_{length}', places)
    self.add_metric(f'metric_{length}', places)
    return x


TRANSLATORS = {
  'Transformer': models.Transformer,
  'Reformer': models.Reformer,
  'Terraformer': functools.partial(
    models.ConfigurableTerraformer, n_decoder_attention_layers=0
  ),
}


@pytest.mark.parametrize(
  'case',
  sweep(
    [f'{name} {way}' for name in TRANSLATORS for way in ('whole', 'by_layer')],
    'Transformer whole',
  ),
)
def test_padding_of_a_source_is_not_counted(case):
  name, way = case.split()
  n_source, n_target = np.array([5, 1, 3, 2]), np.array([2, 7, 4, 3])
  source = np.int32(3 * (np.arange(5) < n_source[:, None]))
  batch = source, ids(4, 7), np.float32(np.arange(7) < n_target[:, None])
  sizes = {'d_model': 8, 'd_ff': 8, 'n_heads': 2, 'max_len': 8}
  model = TRANSLATORS[name](
    11, n_encoder_layers=1, n_decoder_layers=1, ff_activation=Reporter, **sizes
  )
  whole = ready(tl.Serial(model, LOSS()), batch)
  sgd = functools.partial(optimizers.SGD, 1.0)
  if way == 'whole':
    trainer = optimizers.Trainer(whole, sgd(), n_devices=1)
  else:
    trainer = optimizers.ReversibleSerialTrainer([], whole, sgd, n_devices=1)
  _, stats = trainer.one_step(batch, KEY)

  # A Terraformer's decoder reads a row's real source and then its target.
  decoder = (
    {12: n_source + n_target} if name == 'Terraformer' else {7: n_target}
  )
  for length, counts in ({5: n_source} | decoder).items():
    mean = np.concatenate([np.arange(n) for n in counts]).mean()
    assert_close(
      [stats[f'loss_{length}'], stats[f'metric_{length}']], [mean] * 2
    )


def test_without_a_start_token_more_padding_changes_no_metric():
  model = ready(tl.Shifted([tl.Embedding(11, 6), Gain()]), TOKENS)

  def first(n_more):
    tokens, real = (np.pad(x, [(0, 0), (0, n_more)]) for x in (TOKENS, REAL))
    context = tl.Context(counted=real)
    aux = model.apply(tokens, model.weights, model.state, context=context).aux
    return aux.values()['first']

  assert_close(first(2), first(0))
