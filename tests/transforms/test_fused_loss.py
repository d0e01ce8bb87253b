"""The output layer and the loss in chunks, against the same layers whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, lm_batches, ready
from support.training import KEY, LOSS, MIXED, three_steps
from support.zoo import MODELS, decoder, tiny_lm

from jaxlm import data, optimizers, sharding
from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.optimizers.trainers import blocks
from jaxlm.optimizers.trainers.execution import Execution
from jaxlm.supervised import training
from jaxlm.training import trainer_lib
from jaxlm.training.evaluator import Evaluator
from jaxlm.transforms import fused_loss
from jaxlm.transforms.fused_loss import FusedLoss

pytestmark = pytest.mark.accelerator


def allow(monkeypatch, n_logits):
  monkeypatch.setitem(fused_loss.MAX_LOGITS, jax.default_backend(), n_logits)


class ZLoss(tl.Layer):
  pointwise = True

  def forward(self, logits):
    self.add_loss('z', jax.nn.logsumexp(logits, -1) ** 2)
    return logits


def after_the_first():
  return trainer_lib.scored(decoder(start_token=False), LOSS)


def objective(model, batch):
  """From the weights and the tokens' weights to the loss with what is added."""

  def loss(weights, mask):
    value, _, aux = model.apply((*batch, mask), weights, model.state, KEY)
    return value + aux.added_loss()

  return loss


@pytest.mark.slow
@pytest.mark.parametrize(
  ('length', 'model', 'loss'),
  [
    (16, functools.partial(decoder, tie_embeddings=True), LOSS),
    (13, functools.partial(decoder, head_bias=True), lambda: LOSS(0.1)),
    (9, functools.partial(decoder, start_token=False), after_the_first),
    (7, tiny_lm, tl.CrossEntropyLossWithLogSoftmax),
    (8, tiny_lm, lambda: tl.Serial(ZLoss(), LOSS())),
  ],
)
def test_value_and_every_derivative(length, model, loss, monkeypatch):
  batch, mask = (ids(3, length),) * 2, abs(floats(3, length))
  mask[1, 4:] = 0
  whole = ready(tl.Serial(model(mode='eval'), loss()), (*batch, mask))
  fused = blocks.fuse_loss(whole)
  assert tl.named(fused).keys() == tl.named(whole).keys()
  allow(monkeypatch, 200)

  def results(model):
    f, args = objective(model, batch), (model.weights, mask)
    gradient = jax.value_and_grad(f, (0, 1))
    value, (grads, d_mask) = jax.jit(gradient)(*args)
    _, tangent = jax.jit(functools.partial(jax.jvp, f))(args, args)
    return value, grads, d_mask, tangent

  assert 'scan' in str(
    jax.make_jaxpr(objective(fused, batch))(fused.weights, mask)
  )
  assert_close(results(fused), results(whole))


@pytest.mark.parametrize(
  ('model', 'mesh', 'options'),
  [
    (decoder, 'data=1', dict(scan=True, n_microbatches=2)),
    pytest.param(MODELS['Transformer'], 'data=1', {}, marks=pytest.mark.slow),
    pytest.param(decoder, MIXED, {}, marks=pytest.mark.slow),
    pytest.param(decoder, 'data=2,sequence=2', {}, marks=pytest.mark.slow),
  ],
)
def test_training_is_unchanged(model, mesh, options, monkeypatch):
  if jax.device_count() < 8 and mesh != 'data=1':
    mesh = 'data=1'
  expected = three_steps(model, 'data=1', **options)
  allow(monkeypatch, 100)
  assert_close(three_steps(model, mesh, **options), expected)


@pytest.mark.parametrize('n_zeros', [0, 1])
def test_weights_that_add_up_to_zero_in_a_chunk(n_zeros, monkeypatch):
  signs = np.float32([[1], [-1]]).repeat(8, 1)
  signs[1, :n_zeros] = 0
  batch = ids(2, 8), ids(2, 8), signs
  whole = ready(tl.Serial(tiny_lm(mode='eval'), LOSS()), batch)
  allow(monkeypatch, 100)
  assert_close(
    *(tl.Accelerate(x)(batch) for x in (blocks.fuse_loss(whole), whole))
  )


def test_a_serial_with_its_own_backward_keeps_it():
  class Frozen(tl.Serial):
    has_backward = True

    def backward(self, x, y, dy, weights, *_):
      return jax.tree.map(jnp.zeros_like, (x, weights))

  batch = next(lm_batches())
  frozen = Frozen(tl.Relu(), tl.Dense(11))
  model = ready(tl.Serial(tl.Embedding(11, 4), frozen, LOSS()), batch)
  before = model.weights
  optimizers.Trainer(model, optimizers.SGD(0.1), 1).one_step(batch, KEY)
  assert_close(model.weights, before, 0)


def test_evaluation_is_unchanged(monkeypatch):
  def evaluate():
    metrics = [
      LOSS(),
      tl.WeightedCategoryAccuracy(),
    ]
    task = training.EvalTask(lm_batches(), metrics)
    model = ready(tiny_lm(mode='eval'), ids(1, 8))
    evaluator = Evaluator(model, task, Execution(sharding.make_mesh('data=1')))
    step = evaluator._run.trace(evaluator.values(), task.sample_batch, KEY)
    values = [value for _, value in evaluator(evaluator.values(), KEY)]
    return values, str(step.jaxpr).count('scan[')

  expected, n_loops = evaluate()
  allow(monkeypatch, 200)
  actual, n_fused = evaluate()
  assert_close(actual, expected)
  assert n_fused > n_loops


def test_a_step_holds_a_fraction_of_the_logits(monkeypatch):
  tokens = ids(8, 256)
  batch = data.Packed(tokens, tokens, np.ones((8, 256), 'f'), tokens * 0)
  lm = decoder(vocab_size=4096, n_layers=1, max_len=256, mode='train')
  model = ready(tl.Serial(lm, LOSS()), tuple(batch[:3]))
  allow(monkeypatch, 2**19)
  step = optimizers.Trainer(model, optimizers.SGD(), 1).trace(batch)
  memory = step.lower().compile().memory_analysis()
  assert memory.temp_size_in_bytes < tokens.size * 4096 * 4 / 2


def test_a_target_out_of_range_is_still_refused(monkeypatch):
  allow(monkeypatch, 100)
  batch = ids(2, 8), ids(2, 8) + 5, np.ones((2, 8), 'f')
  model = ready(tl.Serial(tiny_lm(mode='train'), LOSS()), batch)
  with pytest.raises(tl.LayerError, match="outside the model's 11 outputs"):
    optimizers.Trainer(model, optimizers.SGD(), 1).one_step(batch, KEY)


@pytest.mark.parametrize('fused', [False, True])
def test_a_users_metric_is_fused_only_if_it_says_so(fused):
  def f(logits, targets):
    return jnp.square(logits).mean(-1)

  loss = tl.Metric('Size', f, categorical=True, fused=fused)
  batch = ids(2, 8), ids(2, 8), np.ones((2, 8), 'f')
  model = ready(tl.Serial(tiny_lm(mode='train'), loss), batch)
  assert bool(tree.find(blocks.fuse_loss(model), FusedLoss)) == fused
