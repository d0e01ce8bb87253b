import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import subjaxprs
from support.arrays import (
  assert_close,
  assert_same,
  floats,
  ids,
  lm_batches,
  ready,
)
from support.zoo import tiny_lm

from jaxlm import layers as tl
from jaxlm import optimizers
from jaxlm.supervised import lr_schedules

KEY = jax.random.PRNGKey(0)
BATCH = next(lm_batches())


def trainer(optimizer=None, **options):
  model = tl.Serial(tiny_lm(dropout=0.0), tl.WeightedCategoryCrossEntropy())
  options.setdefault('mesh', 'data=1')
  return optimizers.Trainer(
    ready(model, BATCH), optimizer or optimizers.SGD(0.5), **options
  )


def train(trainer, batch=BATCH, n_steps=3):
  losses = [trainer.one_step(batch, KEY, step)[0] for step in range(n_steps)]
  return np.array(losses), trainer.model_with_loss.weights


@pytest.mark.accelerator
def test_a_step_is_gradient_descent_and_shows_in_the_sublayers():
  t = trainer()
  model, old = t.model_with_loss, t.model_with_loss.weights
  loss, grads = jax.jit(
    jax.value_and_grad(lambda w: model.pure_fn(BATCH, w, (), None)[0])
  )(old)
  assert_close(t.one_step(BATCH, KEY, learning_rate=0.1)[0], loss)
  assert_close(
    model.sublayers[0].weights,
    jax.tree.map(lambda w, g: w - 0.1 * g, old, grads),
  )


@pytest.mark.slow
@pytest.mark.parametrize('mesh', [None, 'fsdp=8', 'data=2,fsdp=2,model=2'])
def test_any_mesh_gives_what_one_device_gives(mesh):
  sharded = trainer(optimizers.Momentum(0.1), mesh=mesh)
  assert_close(train(sharded), train(trainer(optimizers.Momentum(0.1))))
  name = 'block_0.FeedForward.up.kernel'
  share = {None: (16, 24), 'fsdp=8': (2, 24)}.get(mesh, (8, 12))
  for array in (
    tl.named(sharded.model_with_loss)[name],
    sharded.slots[0].trace[name],
  ):
    assert [shard.data.shape for shard in array.addressable_shards] == [
      share
    ] * 8


def test_a_batch_that_does_not_divide_is_refused():
  with pytest.raises(ValueError, match=r'6 rows .* 8 devices'):
    trainer(mesh=None).one_step(next(lm_batches(6)), KEY)


@pytest.mark.parametrize('mesh', ['data=1', 'data=2'])
def test_microbatches_are_weighted_by_their_tokens(mesh):
  weights = np.float32(np.arange(8) < np.c_[[8, 0, 1, 1, 7, 0, 2, 1]])
  batch = (*BATCH[:2], weights)
  parts = train(trainer(n_microbatches=4, mesh=mesh), batch, 1)
  assert_close(parts, train(trainer(), batch, 1), 1e-6)


@pytest.mark.slow
def test_microbatches_lower_compiled_memory():
  def scratch(t, batch=next(lm_batches(256, 32))):
    step = t.trace(batch).lower()
    return step.compile().memory_analysis().temp_size_in_bytes

  assert scratch(trainer(n_microbatches=8)) < scratch(trainer()) / 4


def test_microbatches_refuse_a_loss_of_unknown_weight():
  model = ready(tl.Serial(tl.Dense(1), tl.Sum()), floats(8, 2))
  with pytest.raises(ValueError, match=r'one tl\.Metric'):
    optimizers.Trainer(model, optimizers.SGD(), 1, n_microbatches=2).one_step(
      floats(8, 2), KEY
    )


@pytest.mark.accelerator
def test_buffers_are_reused_unless_the_caller_has_seen_them(compilations):
  t = trainer(optimizers.Adam())
  t.one_step(BATCH, KEY)
  kept = t.model_with_loss.sublayers[0].weights, t.slots
  copies = jax.tree.map(np.array, kept)
  t.one_step(BATCH, KEY)
  unseen = t.model_with_loss.sublayers[0].sublayers[1].own_variables.weights
  compilations.clear()
  t.one_step(BATCH, KEY, 7, learning_rate=0.3)
  assert_same(kept, copies)
  assert unseen.is_deleted()
  assert not compilations


@pytest.mark.parametrize(
  ('item', 'value', 'error', 'message'),
  [
    (0, 11, tl.LayerError, 'id 11 is outside the vocabulary'),
    (1, 40, tl.LayerError, 'target id 40'),
    (2, np.nan, FloatingPointError, 'not finite'),
  ],
)
def test_a_bad_batch_raises_and_changes_nothing(item, value, error, message):
  t, batch = trainer(optimizers.Adam()), [x.copy() for x in BATCH]
  before = t.model_with_loss.weights, t.slots
  batch[item][3, 2] = value
  with pytest.raises(error, match=message):
    t.one_step(batch, KEY)
  assert_same((t.model_with_loss.weights, t.slots), before)


def test_binary_loss_on_probabilities():
  inputs = (
    np.float32([[0.2], [0.9], [0.0]]),
    np.array([0, 1, 1]),
    np.float32([1, 3, 0]),
  )
  assert_close(tl.BinaryCrossEntropyLoss()(inputs), -np.log(0.8 * 0.9**3) / 4)


def test_a_target_without_weight_may_be_anything():
  inputs = floats(1, 2, 5), np.array([[3, -100]]), np.float32([[1, 0]])
  expected = -jax.nn.log_softmax(inputs[0])[0, 0, 3]
  assert_close(tl.WeightedCategoryCrossEntropy()(inputs), expected)


@pytest.mark.accelerator
def test_bfloat16_has_no_float32_products_and_keeps_float32_weights():
  t = trainer(compute_dtype='bfloat16')
  (losses, weights), (exact, _) = train(t), train(trainer())
  assert 0 < abs(losses - exact).max() < 0.05
  assert {w.dtype for w in jax.tree.leaves(weights)} == {np.dtype('float32')}
  step = t.trace(BATCH)

  def products(jaxpr):
    yield from (e for e in jaxpr.eqns if e.primitive.name == 'dot_general')
    for inner in subjaxprs(jaxpr):
      yield from products(inner)

  dtypes = [x.aval.dtype for p in products(step.jaxpr.jaxpr) for x in p.invars]
  assert len(dtypes) > 40
  assert set(dtypes) == {jnp.dtype('bfloat16')}


class Sign(optimizers.Optimizer):
  def init(self, weights):
    return jnp.zeros(())

  def update(self, step, grads, weights, slots, opt_params):
    return weights - opt_params['learning_rate'] * jnp.sign(grads), slots + 1


@pytest.mark.slow
@pytest.mark.parametrize(
  'optimizer',
  [
    optimizers.Muon(),
    optimizers.Adafactor(),
    optimizers.SM3(0.1),
    optax.lion(0.01),
    Sign(0.01),
  ],
  ids=lambda optimizer: type(optimizer).__name__,
)
def test_it_learns(optimizer):
  losses, _ = train(trainer(optimizer), n_steps=40)
  assert losses[-1] < losses[0] / 3


def test_an_optax_transformation_refuses_a_second_learning_rate():
  with pytest.raises(ValueError, match='own learning rate'):
    trainer(optax.sgd(0.1)).one_step(BATCH, KEY, learning_rate=0.2)


def moves(optimizer, weights, *grads):
  slots, params = optimizer.tree_init(weights)
  new = weights
  for step, grad in enumerate(grads):
    new, slots, _ = optimizer.tree_update(step, grad, new, slots, params)
  return jax.tree.map(np.subtract, new, weights)


def test_adagrad_and_adamw_follow_their_formulas():
  w, g, h = (floats(5, seed=i) for i in range(3))
  expected = -0.5 * (
    g / np.sqrt(0.1 + g * g) + h / np.sqrt(0.1 + g * g + h * h)
  )
  assert_close(moves(optimizers.Adagrad(0.5), w, g, h), expected)
  assert_close(
    moves(optimizers.AdamW(0.5, 0.2), w, g), -0.5 * (np.sign(g) + 0.2 * w)
  )
  undecayed = optimizers.AdamW(0.5, 0.2, decay_vectors=False)
  assert_close(moves(undecayed, w, g), -0.5 * np.sign(g))


@pytest.mark.slow
def test_muon_agrees_with_optax_and_leaves_the_head_to_adam():
  sizes = {'a': (24, 8), 'b': (8, 24), 'c': (8, 24), 'head.kernel': (8, 5)}
  weights, *grads = (
    {
      name: floats(*size, seed=7 * i + j)
      for j, (name, size) in enumerate(sizes.items())
    }
    for i in range(2)
  )
  ours = moves(
    optimizers.Muon(0.1, adam_ratio=0.5, dtype='float32'), weights, *grads
  )
  theirs = moves(optimizers.Optax(optax.contrib.muon(0.1)), weights, *grads)
  rounded = moves(optimizers.Muon(0.1, dtype='bfloat16'), weights, *grads)
  for name, size in {'a': 0.1, 'b': 0.1 * 3**0.5, 'c': 0.1 * 3**0.5}.items():
    assert_close(ours[name], theirs[name])
    # The iteration's fixed band is from 0.68 to 1.2.
    assert abs(np.linalg.svdvals(rounded[name] / size) - 0.94).max() < 0.28
  assert_close(ours['head.kernel'], -0.05 * np.sign(grads[0]['head.kernel']))


def test_cosine_schedule():
  ours = lr_schedules.cosine(0.1, 50, 10, 0.01)
  theirs = optax.warmup_cosine_decay_schedule(0, 0.1, 10, 50, 0.01)
  assert_close(
    np.array([ours(t) for t in range(70)]), theirs(np.arange(70)), 1e-7
  )


def test_batch_norm_statistics_are_carried_and_skip_padding():
  x = floats(8, 4, 3)
  norm = tl.BatchNorm((0, 1), momentum=0.0)
  model = ready(
    tl.Serial(norm, tl.CategoryCrossEntropy()), (x, ids(8, 4, vocab_size=3))
  )
  optimizers.Trainer(model, optimizers.SGD()).one_step(
    (x, ids(8, 4, vocab_size=3)), KEY
  )
  assert_close(norm.state[0].ravel(), x.mean((0, 1)))
  norm(x, context=tl.Context(valid=np.arange(4) < np.full((8, 1), 2)))
  assert_close(norm.state[0].ravel(), x[:, :2].mean((0, 1)))
