"""Microbatches on a data-parallel mesh, where each device sums its own."""

import functools
import re

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support.arrays import assert_close, ids
from support.sweeps import sweep
from support.training import KEY, three_steps, trainer_for
from support.zoo import MODELS, decoder

from jaxlm import data, sharding
from jaxlm import layers as tl
from jaxlm.transforms import fused_loss


def around(make_layer):
  def model_fn(mode):
    return tl.Serial(tl.Embedding(12, 4), make_layer(), tl.Dense(12))

  return model_fn


def reduces_once(model_fn, **options):
  trainer, batch = trainer_for(model_fn, 'data=2', n_microbatches=2, **options)
  return ' psum[' in str(trainer.trace(batch).jaxpr)


def assert_trains_as_one_device(model_fn, **options):
  split, whole = (
    three_steps(model_fn, mesh, n_microbatches=2, **options)
    for mesh in ('data=2', 'data=1')
  )
  assert_close(split, whole)


def test_a_layer_may_constrain_its_own_sharding():
  place = NamedSharding(sharding.make_mesh('data=2'), PartitionSpec('data'))

  def constrained():
    return tl.Fn('Own', lambda x: jax.lax.with_sharding_constraint(x, place))

  assert_close(
    three_steps(around(constrained), 'data=2', n_microbatches=2),
    three_steps(around(list), 'data=1', n_microbatches=2),
  )


WAYS = {
  'frozen weights': (around(list), {'trainable': 'Dense.*'}),
  'chunks of rows': (around(lambda: tl.Chunk(tl.Dense(4), 4, False)), {}),
  'scan and remat': (
    functools.partial(decoder, tie_embeddings=True),
    {'scan': True, 'remat': 'matmuls'},
  ),
  'reversible': (functools.partial(MODELS['ReformerLM'], dropout=0.0), {}),
  'a source': (functools.partial(MODELS['Transformer'], dropout=0.0), {}),
}


@pytest.mark.parametrize('way', sweep(WAYS, 'frozen weights'))
def test_one_reduction_gives_one_devices_result(way, monkeypatch):
  monkeypatch.setitem(fused_loss.MAX_LOGITS, 'cpu', 256)  # To have chunks.
  model_fn, options = WAYS[way]
  assert reduces_once(model_fn, **options)
  assert_trains_as_one_device(model_fn, **options)


@pytest.mark.slow
def test_packed_rows_keep_their_documents():
  tokens, weights = 1 + ids(8, 8), np.float32(ids(8, 8, seed=1) > 2)
  segments = np.int32(np.arange(8) > np.arange(8)[:, None])

  def step(mesh):
    trainer, _ = trainer_for(decoder, mesh, n_microbatches=2)
    loss, _ = trainer.one_step(
      data.Packed(tokens, tokens, weights, segments), KEY
    )
    return loss, jax.device_get(tl.named(trainer.model_with_loss))

  assert_close(step('data=4'), step('data=1'))


class Centred(tl.Layer):
  """Subtracts the mean of the last microbatch."""

  def init_weights_and_state(self, input_signature):
    self.state = jnp.zeros(())

  def forward(self, x):
    y, self.state = x - self.state, x.mean()
    return y


class Peak(tl.Layer):
  """Reports a scalar that is no mean of each device's."""

  def __init__(self, method):
    super().__init__()
    self._method = method

  def forward(self, x):
    getattr(self, self._method)('peak', x.sum(1).max())
    return x


OF_ALL_ROWS = {
  'dropout': lambda: tl.Dropout(0.5),
  'state': Centred,
  'added loss': lambda: Peak('add_loss'),
  'added metric': lambda: Peak('add_metric'),
}


@pytest.mark.parametrize('name', sweep(OF_ALL_ROWS, 'dropout', 'state'))
def test_what_depends_on_all_rows_still_sees_them(name):
  def step(mesh):
    trainer, batch = trainer_for(
      around(OF_ALL_ROWS[name]), mesh, n_microbatches=2
    )
    model = trainer.model_with_loss
    return trainer.one_step(batch, KEY), model.weights, model.state

  assert_close(step('data=2'), step('data=1'))


def test_weights_that_data_splits_are_not_summed_whole():
  gin.bind_parameter('weight_sharding.rules', {'embed': 'data'})
  assert not reduces_once(around(list))


@pytest.mark.parametrize(
  'chunked',
  [lambda x: tl.Chunk(x, 2), lambda x: tl.ChunkPositions(x, 32)],
  ids=['rows', 'positions'],
)
def test_a_chunks_size_is_shared_by_the_devices(chunked):
  model_fn = around(lambda: chunked([tl.Dense(7), tl.Dense(4)]))
  trainer, batch = trainer_for(model_fn, 'data=2', n_microbatches=2)
  found = re.findall(r'f32\[(\d+),(\d+),7\]', str(trainer.trace(batch).jaxpr))
  assert max(int(rows) * int(length) for rows, length in found) == 32 // 2
