"""A step in parts is the step of the whole batch and model, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.arrays import assert_close, assert_same, ids, ready
from support.training import KEY, LOSS

from jaxlm import layers as tl
from jaxlm import optimizers
from jaxlm.layers.losses.means import is_mean
from jaxlm.optimizers.trainers import blocks
from jaxlm.supervised import training

WEIGHTS = np.float32(np.arange(6) < np.array([[6], [1], [5], [2]]))
BATCH = ids(4, 6), ids(4, 6, seed=1), WEIGHTS


def model_with(loss, *middle):
  layers = tl.Embedding(11, 4), *middle, tl.Dense(4), tl.Dense(11), loss
  return ready(tl.Serial(layers), BATCH)


def z_loss():
  z = tl.Fn('Z', lambda x: jnp.mean(jax.nn.logsumexp(x, -1) ** 2))
  return tl.Serial(tl.Branch(LOSS(), z), tl.Add())


def root():
  return tl.Serial(LOSS(), tl.Fn('Root', lambda x: jnp.sqrt(x)))


def in_bits():
  return tl.Serial(LOSS(), tl.Fn('Bits', lambda x: x / jnp.log(2) + 1))


@pytest.mark.parametrize('loss', [z_loss, root])
def test_a_loss_that_is_no_mean_is_refused_in_parts(loss):
  model = model_with(loss())
  with pytest.raises(ValueError, match=r'n_microbatches.*one tl.Metric'):
    optimizers.Trainer(model, optimizers.SGD(), 1, n_microbatches=2)
  with pytest.raises(ValueError, match=r'loss_chunk_size.*one tl.Metric'):
    blocks.chunk_loss(model.sublayers, 4)
  with pytest.raises(ValueError, match=r'one tl.Metric'):
    tl.Chunk(model, 2)(BATCH)


def test_statistics_of_the_batch_are_refused_in_parts():
  model = model_with(LOSS(), tl.BatchNorm((0, 1)))
  with pytest.raises(ValueError, match=r'n_microbatches, BatchNorm'):
    optimizers.Trainer(model, optimizers.SGD(), 1, n_microbatches=2)


def test_which_losses_are_means():
  def then(f):
    return tl.Serial(LOSS(), tl.Fn('f', f))

  assert is_mean(tl.Accuracy())
  assert is_mean(tl.Serial(tl.Branch(LOSS(), []), tl.Select([0], n_in=2)))
  assert not is_mean(tl.Serial(tl.Branch([], LOSS()), tl.Select([0], n_in=2)))
  assert not is_mean(then(lambda x: x * x))
  assert not is_mean(then(lambda x: 1 / x))
  assert not is_mean(then(lambda x: jnp.maximum(x, 1)))


def test_a_scaled_mean_trains_in_microbatches():
  results = []
  for n in (1, 2):
    model = model_with(in_bits())
    trainer = optimizers.Trainer(model, optimizers.SGD(1), 1, n_microbatches=n)
    results.append((trainer.one_step(BATCH, KEY)[0], model.weights))
  assert_close(*results)


def test_evaluation_gives_the_whole_batch_any_metric():
  model = ready(tl.Serial(tl.Embedding(11, 4), tl.Dense(11)), BATCH[0])
  metrics = [z_loss(), root(), in_bits()]
  loop = training.Loop(
    model,
    training.TrainTask([BATCH], LOSS(), optimizers.SGD(), n_microbatches=2),
    eval_tasks=training.EvalTask([BATCH], metrics, ['z', 'root', 'bits']),
    n_devices=1,
    loss_chunk_size=4,
  )
  stack = model(BATCH[0]), *BATCH[1:]
  expected = [jax.jit(metric)(stack) for metric in metrics]
  assert_close(list(loop.run_evals().values())[::-1], expected)


def test_a_mean_over_whole_rows_is_not_taken_in_chunks():
  with pytest.raises(ValueError, match=r'loss_chunk_size.*ByteGroupLoss'):
    blocks.chunk_loss([tl.Dense(8), tl.ByteGroupLoss()], 4)


def layered(model, optimizer):
  return optimizers.ReversibleSerialTrainer([], model, lambda: optimizer, 1)


@pytest.mark.slow
def test_a_layer_at_a_time_clips_by_the_global_norm():
  results, optimizer = [], optimizers.Momentum(1.0, clip_grad_norm=0.05)
  for make in (layered, lambda *args: optimizers.Trainer(*args, 1)):
    model = model_with(LOSS())
    _, stats = make(model, optimizer).one_step(BATCH, KEY)
    results.append((stats, model.weights))
  assert stats['gradients_l2'] > 0.1
  assert_close(*results)


def with_nan_gradient():
  return model_with(LOSS(), tl.Fn('Kink', lambda x: x + jnp.sqrt(0 * x)))


def test_a_layer_at_a_time_with_clipping_changes_nothing_for_a_nan_gradient():
  model = with_nan_gradient()
  trainer = layered(model, optimizers.Momentum(1.0, clip_grad_norm=1.0))
  before = jax.device_get((model.weights, trainer.slots))
  with pytest.raises(FloatingPointError, match='skipped'):
    trainer.one_step(BATCH, KEY)
  assert_same((model.weights, trainer.slots), before)


def test_a_step_that_stopped_half_way_is_neither_saved_nor_continued(tmp_path):
  task = training.TrainTask([BATCH] * 4, LOSS(), optimizers.Momentum(1.0))
  model = tl.Serial(with_nan_gradient().sublayers[:-1])
  options = dict(n_devices=1, use_memory_efficient_trainer=True)
  loop = training.Loop(model, task, output_dir=tmp_path, **options)
  loop.save_checkpoint()
  before = jax.device_get(model.weights)
  for action in (loop.run, loop.save_checkpoint, loop.run):
    with pytest.raises(FloatingPointError, match='Resume from the last'):
      action()
  loop.load_checkpoint()
  assert_same(model.weights, before)
  loop.save_checkpoint()


@pytest.mark.parametrize('clip', [None, 1.0])
def test_a_layer_at_a_time_never_holds_the_whole_gradient(clip, monkeypatch):
  n_layers, counts = 12, []
  model = model_with(LOSS(), [tl.Dense(7) for _ in range(n_layers + 1)])
  trainer = layered(model, optimizers.SGD(clip_grad_norm=clip))
  store = trainer._store

  def n_kernels():
    live = (x for x in jax.live_arrays() if x.shape == (7, 7))
    return len({x.unsafe_buffer_pointer() for x in live})

  def count(*args):
    counts.append(n_kernels())
    store(*args)

  monkeypatch.setattr(trainer, '_store', count)
  at_rest = n_kernels()
  trainer.one_step(BATCH, KEY)
  assert max(counts) < at_rest + n_layers // 2


def test_a_layer_at_a_time_refuses_an_optimizer_that_couples_layers():
  model = model_with(LOSS())
  layered(model, optax.chain(optax.clip_by_block_rms(1.0), optax.adam(0.1)))
  clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
  with pytest.raises(ValueError, match='use clip_grad_norm'):
    layered(model, clipped)
