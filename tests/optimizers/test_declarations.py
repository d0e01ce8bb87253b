"""Optimizers read the logical axes of weights, and declare what they couple."""

import functools
import json

import gin
import jax
import numpy as np
import optax
import pytest
from support import fingerprints
from support.arrays import assert_close, floats
from support.paths import ROOT
from support.sweeps import sweep
from support.training import KEY, LOSS, batch_for, three_steps
from support.zoo import MODELS, decoder

from jaxlm import layers as tl
from jaxlm import optimizers, shapes
from jaxlm.core import tree

RELEASED = json.loads(
  (ROOT / 'testdata' / 'format_1' / 'released' / 'models.json').read_text()
)


def muon_slot_names(names, matrices):
  """Those of a stored run, in which `matrices` went to Muon."""
  adam, muon = (f'inner_states.{x}.inner_state.0' for x in ('adam', 'muon'))
  others = [name for name in names if name not in matrices]
  return sorted(
    [f'{adam}.count']
    + [f'{adam}.{moment}.{name}' for moment in ('mu', 'nu') for name in others]
    + [f'{muon}.trace.{name}' for name in matrices]
  )


@pytest.mark.parametrize('name', sweep(RELEASED, 'ReformerLM'))
def test_muon_keeps_the_slots_of_stored_runs(name):
  model = MODELS[name](mode='eval')
  model.output_signature(fingerprints.inputs_of(model))
  weights = {
    weight: shapes.ShapeDtype(shape)
    for weight, (shape, _) in RELEASED[name]['weights'].items()
  }
  declared = {
    f'{path}.{weight}': axes
    for path, layer in tree.walk(model)
    for weight, axes in layer.weight_axes.items()
  }
  axes = {weight: declared.get(weight, ()) for weight in weights}
  assert any(axes.values())
  expected = muon_slot_names(weights, RELEASED[name]['muon'])
  for muon in (optimizers.Muon(), optimizers.Muon().for_weights(axes)):
    assert fingerprints.slot_names(muon, weights) == expected


def first_step(optimizer, grads, axes=None):
  """What one step adds to a weight of ones that has these logical axes."""
  if axes is not None:
    optimizer = optimizer.for_weights({'w': axes})
  weights = {'w': np.ones_like(grads)}
  slots, params = optimizer.tree_init(weights)
  update = jax.jit(lambda *args: optimizer.tree_update(*args, False))
  return update(0, {'w': grads}, weights, slots, params)[0]['w'] - 1


def orthogonalised(matrix):
  """Muon's first step at a learning rate of 0.1, in NumPy."""
  x = np.float64(matrix) / np.linalg.norm(matrix)
  for _ in range(5):
    gram = x @ x.T
    x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
  return -0.1 * x * max(1, x.shape[1] / x.shape[0]) ** 0.5


@pytest.mark.parametrize(
  ('axes', 'store'),
  [
    (('embed', 'heads', 'head_dim'), lambda m: m.reshape(4, 2, 6)),
    (('heads', 'embed', None), lambda m: m.reshape(4, 2, 6).swapaxes(0, 1)),
    (('heads', None, 'embed'), lambda m: m.reshape(2, 2, 12)),
    ((), lambda m: m),
    (None, lambda m: m),
  ],
)
def test_muon_takes_all_heads_as_one_matrix_whatever_their_name(axes, store):
  matrix, muon = floats(4, 12), optimizers.Muon(0.1, dtype='float32')
  step = first_step(muon, store(matrix), axes)
  assert_close(step, store(orthogonalised(matrix)))


@pytest.mark.parametrize(
  ('axes', 'store'),
  [
    (('expert', 'mlp', 'embed'), lambda m: m),
    (('mlp', 'expert', 'embed'), lambda m: m.swapaxes(0, 1)),
    (('expert', 'heads', None, 'embed'), lambda m: m.reshape(3, 2, 3, 4)),
  ],
)
def test_muon_takes_each_expert_alone(axes, store):
  matrices = floats(3, 6, 4) * np.float32([1, 10, 100])[:, None, None]
  step = first_step(
    optimizers.Muon(0.1, dtype='float32'), store(matrices), axes
  )
  assert_close(step, store(np.stack([*map(orthogonalised, matrices)])))


@pytest.mark.parametrize(
  ('axes', 'shape'),
  [
    (('expert', 'mlp'), (3, 4)),
    (('heads', 'head_dim'), (3, 4)),
    ((None, 'embed', 'mlp'), (3, 4, 5)),
    ((), (3, 4, 5)),
  ],
)
def test_muon_leaves_vectors_and_convolutions_to_adam(axes, shape):
  muon = optimizers.Muon().for_weights({'w': axes})
  found = fingerprints.slot_names(muon, {'w': shapes.ShapeDtype(shape)})
  assert found == muon_slot_names(['w'], [])


def test_for_weights_changes_no_optimizer_that_another_model_may_use():
  muon, adam = optimizers.Muon(), optimizers.Adam()
  muon.for_weights({'w': ('expert', 'mlp')})
  found = fingerprints.slot_names(muon, {'w': shapes.ShapeDtype((3, 4))})
  assert found == muon_slot_names(['w'], ['w'])
  assert adam.for_weights({'w': ()}) is adam


def test_adamw_takes_the_biases_of_experts_for_vectors():
  adamw = optimizers.AdamW(0.5, 0.2, decay_vectors=False)
  zeros = np.zeros((3, 4), np.float32)
  assert_close(first_step(adamw, zeros, ('expert', 'mlp')), zeros)
  assert_close(first_step(adamw, zeros, ('embed', 'mlp')), zeros - 0.1)


class Sign(optimizers.Optimizer):
  def init(self, weights):
    return ()

  def update(self, step, grads, weights, slots, opt_params):
    return weights - opt_params['learning_rate'] * np.sign(grads), slots


class Clipping:
  def chain(self, step, **p):
    rule = super().chain(step, **p)
    return optax.chain(optax.clip_by_global_norm(0.1), rule)


def subclass(*bases, **members):
  return type('Own', bases, members)


def test_only_an_optimizer_that_cannot_couple_arrays_is_per_array():
  names = 'Adafactor Adagrad Adam AdamW Momentum Muon RMSProp SGD SM3'
  declared = subclass(Clipping, optimizers.Adam, is_per_array=True)
  for kind in (
    *(getattr(optimizers, name) for name in names.split()),
    gin.get_configurable('scope/Adam'),
    Sign,
    subclass(Sign),
    subclass(optimizers.Adam),
    declared,
    subclass(declared),
  ):
    assert kind().is_per_array, kind

  def anything(self, *args, **kwargs):
    raise AssertionError

  assert not optimizers.Optax(optax.sgd(0.1)).is_per_array
  for kind in (
    subclass(optimizers.Chain, chain=anything),
    subclass(optimizers.Adam, chain=anything),
    subclass(optimizers.Adam, tree_update=anything),
    subclass(Clipping, optimizers.Adam),
    subclass(subclass(Clipping, optimizers.Adam)),
    subclass(declared, move=anything),
    subclass(Sign, move=anything),
    subclass(Sign, new_slots=anything),
    subclass(Sign, is_per_array=False),
  ):
    assert not kind().is_per_array, kind.__mro__


@pytest.mark.slow
def test_a_subclass_that_couples_blocks_trains_alike_when_they_are_scanned():
  model_fn = functools.partial(decoder, zero_init=False)
  kind = subclass(Clipping, optimizers.SGD)
  assert_close(
    *(three_steps(model_fn, 'data=1', kind(1.0), scan=x) for x in (True, False))
  )


class Experts(tl.Layer):
  def init_weights_and_state(self, input_signature):
    self.weight_axes = {'kernel': ('expert', 'embed', 'vocab')}
    self.weights = floats(2, 4, 12)

  def forward(self, x):
    return (x[:, None] @ self.weights).prod(1)


@pytest.mark.parametrize('is_layerwise', sweep([False, True], False))
def test_trainers_tell_the_optimizer_the_axes(is_layerwise):
  model = tl.Serial(tl.Embedding(12, 4), Experts())
  batch, whole = batch_for(model), tl.Serial(model, LOSS())
  whole.init(shapes.signature(batch))
  make = functools.partial(optimizers.Muon, 0.1, dtype='float32')
  if is_layerwise:
    blocks, loss = optimizers.extract_reversible_blocks([whole])
    trainer = optimizers.ReversibleSerialTrainer(
      blocks, loss, make, n_devices=1
    )
  else:
    trainer = optimizers.Trainer(whole, make(), mesh='data=2,expert=2')
  trainer.one_step(batch, KEY)
  [step] = [
    np.asarray(x) - floats(2, 4, 12)
    for x in jax.tree.leaves(trainer.model_with_loss.weights)
    if x.ndim == 3
  ]
  # The iteration leaves singular values between 0.68 and 1.2.
  assert abs(np.linalg.svdvals(step / (0.1 * 3**0.5)) - 0.94).max() < 0.28
