"""The axes `sequence` and `expert`, which a mesh has only if asked."""

import functools

import gin
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh
from support.arrays import assert_close, floats, ids
from support.sweeps import sweep
from support.training import three_steps, trainer_for

import jaxlm
from jaxlm import costs, optimizers, sharding
from jaxlm import layers as tl


class Experts(tl.Layer):
  """A soft mixture of four experts, as a user would write it."""

  def __init__(self):
    super().__init__()
    self.weight_axes = {
      'router': ('embed', None),
      'up': ('expert', 'embed', 'mlp'),
      'down': ('expert', 'mlp', 'embed'),
    }

  def init_weights_and_state(self, input_signature):
    sizes = (16, 4), (4, 16, 6), (4, 6, 16)
    self.weights = tuple(0.3 * floats(*x, seed=i) for i, x in enumerate(sizes))

  def forward(self, x):
    router, up, down = self.weights
    hidden = jnp.tanh(jnp.einsum('bld,edf->blef', x, up))
    gates = jax.nn.softmax(x @ router)
    return jnp.einsum('ble,blef,efd->bld', gates, hidden, down)


def mixture(mode):
  return tl.Serial(
    tl.ShiftRight(mode=mode), tl.Embedding(12, 16), Experts(), tl.Dense(12)
  )


@functools.cache
def on_one_device(model_fn):
  return three_steps(model_fn, 'data=1')


@pytest.mark.parametrize(
  'mesh',
  sweep(
    ['data=2,expert=4', 'fsdp=2,expert=2,model=2', 'sequence=2,expert=4'],
    'data=2,expert=4',
  ),
)
def test_experts_train_as_on_one_device(mesh):
  assert_close(three_steps(mixture, mesh), on_one_device(mixture))


@pytest.mark.parametrize(
  ('mesh', 'rules', 'shard'),
  [
    ('data=2,expert=4', None, (1, 16, 6)),
    ('fsdp=2,expert=2,model=2', None, (2, 8, 3)),
    ('data=4,model=2', None, (4, 16, 3)),
    ('expert=2,model=2', {'expert': ('expert', 'model')}, (1, 16, 6)),
    ('fsdp=2,sequence=4', {'embed': ('fsdp', 'sequence')}, (4, 2, 6)),
  ],
)
def test_weights_and_slots_are_split(mesh, rules, shard):
  if rules:
    gin.bind_parameter('weight_sharding.rules', rules)
  trainer, _ = trainer_for(mixture, mesh, optimizers.Adam())
  adam = trainer.slot_shapes()[0]
  for named in (tl.named(trainer.model_with_loss), adam.mu, adam.nu):
    up = named['Experts.up']
    assert up.sharding.shard_shape(up.shape) == shard


@pytest.mark.slow
def test_a_loaded_model_scores_and_decodes_as_on_one_device():
  model, tokens = mixture('eval'), ids(2, 7)
  model.init(tokens)
  alone, split = (
    jaxlm.LanguageModel(mixture, model, mesh=mesh)
    for mesh in (None, 'sequence=2,expert=4')
  )
  assert_close(split.logits(tokens), alone.logits(tokens))
  ours, expected = (
    lm.generate(tokens.tolist(), 4, temperature=0) for lm in (split, alone)
  )
  assert_close(ours, expected, 0)


@pytest.mark.parametrize(
  ('shape', 'shard'),
  [
    ((4, 8, 6), (2, 4, 3)),
    ((4, 8, 2, 6), (2, 4, 2, 3)),
    ((4, 1, 6), (2, 1, 3)),
    ((4, 6), (2, 3)),
  ],
)
def test_activations_are_split_along_their_length(shape, shard):
  mesh = sharding.make_mesh('data=2,sequence=2,model=2')
  x = sharding.shard_batch(floats(*shape), mesh)
  y = jax.jit(lambda x: sharding.constrain(x, 'mlp'))(x)
  assert y.addressable_shards[0].data.shape == shard


def test_a_mesh_has_the_new_axes_only_above_size_one():
  usual = sharding.make_mesh('data=4,model=2')
  assert usual.axis_names == ('data', 'fsdp', 'model')
  assert sharding.make_mesh('data=4,model=2,sequence=1,expert=-1') == usual

  sizes = 'expert=2,sequence=-1,data=2'
  mesh = sharding.make_mesh(sizes)
  assert sharding.describe(mesh) == '8 x cpu (data=2, sequence=2, expert=2)'
  assert sharding.n_batch_shards(mesh) == 2
  assert sharding.make_mesh(mesh) == mesh
  planned = sharding.abstract_mesh(sizes, costs.DEVICES['h100'].abstract, 8)
  assert planned.shape == mesh.shape
  own = Mesh(jax.devices(), ('expert',))
  assert sharding.make_mesh(own) == sharding.make_mesh('expert=8')


def test_rules_cannot_move_the_axes_of_tokens():
  mesh = sharding.make_mesh('model=2')
  for axis in ('batch', 'sequence'):
    with pytest.raises(ValueError, match=f"'{axis}': 'model'"):
      sharding.weight_sharding(mesh, [2], (None,), {axis: 'model'})


def test_an_expert_axis_that_no_rule_names_is_refused():
  """A run that was stored before there was such an axis has these rules."""
  rules = {'embed': 'fsdp', 'heads': 'model', 'mlp': 'model', 'vocab': 'model'}
  gin.bind_parameter('weight_sharding.rules', rules)
  with pytest.raises(ValueError, match="'expert', but no rule splits"):
    trainer_for(mixture, 'data=2,expert=4')
