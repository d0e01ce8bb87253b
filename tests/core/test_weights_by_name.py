"""Frozen weights, and new weights in a loaded model."""

import functools

import jax
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, ids, ready
from support.sweeps import sweep
from support.training import KEY, LOSS, batch_for, make_loop, trainer_for
from support.zoo import MODELS, decoder, reformer_lm, tiny_lm

import jaxlm
from jaxlm import layers as tl
from jaxlm import optimizers

PATTERNS = ['block_2', 'block_3.*', '*.up.kernel']
WAYS = {
  'plainly': (decoder, {}),
  'scan': (decoder, {'scan': True, 'mesh': 'data=2,fsdp=2'}),
  'reversible': (reformer_lm, {'scan': True}),
  'by layer': (reformer_lm, {}),
}


def is_trained(name):
  return name.startswith(('block_2', 'block_3')) or name.endswith('up.kernel')


@pytest.mark.parametrize('way', sweep(WAYS, 'plainly'))
def test_frozen_weights_stay_and_the_others_move_as_they_would(way):
  model_fn, options = WAYS[way]
  # Its decay would move a weight that had a gradient of zero.
  optimizer = functools.partial(optimizers.Momentum, 0.1, weight_decay_rate=0.1)

  def step(trainable):
    model = model_fn(n_layers=4, mode='train')
    batch, whole = batch_for(model, 8), tl.Serial(model, LOSS())
    before = jax.device_get(tl.named(ready(whole, batch)))
    own = {'mesh': 'data=1', 'trainable': trainable, **options}
    if way == 'by layer':
      trainer = optimizers.ReversibleSerialTrainer([], whole, optimizer, **own)
    else:
      trainer = optimizers.Trainer(whole, optimizer(), **own)
    trainer.one_step(batch, KEY)
    return before, jax.device_get(tl.named(whole)), trainer

  (before, after, trainer), (_, unfrozen, _) = step(PATTERNS), step(None)
  for name, x in after.items():
    if is_trained(name):
      assert_close(x, unfrozen[name])
    else:
      assert_same(x, before[name])
  n_slots = sum(x.size for x in jax.tree.leaves(trainer.slots) if x.ndim)
  assert n_slots == sum(x.size for name, x in after.items() if is_trained(name))


def test_frozen_weights_take_no_copy_and_no_gradient():
  model_fn = functools.partial(decoder, d_model=64, d_ff=1024, zero_init=False)

  def compiled(trainable):
    trainer, batch = trainer_for(
      model_fn, 'data=1', length=1, trainable=trainable
    )
    return trainer, batch, trainer.trace(batch).lower().compile()

  trainer, batch, frozen = compiled('head')
  n_bytes = 4 * tl.n_weights(trainer.model_with_loss)
  memory = frozen.memory_analysis()
  assert memory.temp_size_in_bytes + memory.output_size_in_bytes < n_bytes / 4
  assert compiled(None)[2].memory_analysis().output_size_in_bytes > n_bytes

  def address():
    named = tl.named(trainer.model_with_loss)
    return named['Embedding.embedding'].unsafe_buffer_pointer()

  before = address()
  trainer.one_step(batch, KEY)
  assert address() == before


def test_weights_that_a_caller_kept_survive_being_unfrozen():
  frozen, batch = trainer_for(
    MODELS['TransformerLM'], 'data=1', trainable='head.bias'
  )
  model = frozen.model_with_loss
  thawed = optimizers.Trainer(model, optimizers.SGD(0.1), n_devices=1)
  thawed.one_step(batch, KEY)
  kept = tl.named(model)
  frozen.one_step(batch, KEY)
  thawed.one_step(batch, KEY)
  assert not any(x.is_deleted() for x in kept.values())


@pytest.mark.slow
def test_a_loop_with_frozen_weights_resumes(tmp_path):
  whole = make_loop(trainable='head')
  before = jax.device_get(tl.named(whole.model))
  whole.run(6)
  make_loop(tmp_path, trainable='head').run(4)
  resumed = make_loop(tmp_path, trainable='head')
  resumed.run(2)
  after = tl.named(resumed.model)
  assert_same(after, tl.named(whole.model))
  changed = {name for name, x in before.items() if (x != after[name]).any()}
  assert changed == {'head.kernel', 'head.bias'}
  assert 'frozen' in resumed.describe()
  with pytest.raises(ValueError, match='different experiment'):
    make_loop(tmp_path)


def test_a_pattern_that_matches_nothing_is_refused():
  with pytest.raises(ValueError, match=r"No weight matches 'haed'.*Embedding"):
    trainer_for(tiny_lm, 'data=1', trainable=['block_0', 'haed'])


LOADS = {
  'float32': {},
  'int8': {'quantize': 'int8'},
  'mesh': {'mesh': 'data=2,model=2', 'dtype': 'bfloat16'},
}


@pytest.mark.parametrize('how', sweep(LOADS, 'float32'))
def test_set_weights_gives_another_models_results_and_compiles_nothing(
  how, compilations
):
  def results(lm):
    tokens = lm.generate([[1, 2], [3]], 4)
    return tokens, lm.score([[1, 2, 3]]), np.asarray(lm.logits([[1, 2]]))

  old, new = (ready(tiny_lm(mode='train'), ids(1, 2), seed) for seed in (0, 1))
  lm, other = (
    jaxlm.LanguageModel(tiny_lm, x, **LOADS[how]) for x in (old, new)
  )
  first, second = results(lm), results(other)
  assert abs(first[2] - second[2]).max() > 0.1
  own = tl.named(lm.model())
  tl.place(new, 'fsdp=4')  # As a trainer would leave them.
  compilations.clear()
  for weights, expected in [
    (new, second),
    (jax.device_get(tl.named(old)), first),
    (tl.named(new), second),
    (own, first),
  ]:
    lm.set_weights(weights)
    assert_same(results(lm), expected)
  rounds = ['jit(convert_element_type)'] * ('dtype' in LOADS[how])
  assert [name for name in compilations if name not in rounds] == []


def test_set_weights_refuses_what_does_not_fit_and_changes_nothing():
  model = ready(tiny_lm(mode='eval'), ids(1, 2))
  lm, named = jaxlm.LanguageModel(tiny_lm, model), tl.named(model)
  with pytest.raises(ValueError, match='missing from the new weights'):
    lm.set_weights({'head.bias': np.zeros(11)})
  with pytest.raises(ValueError, match=r'head.bias has shape \(3,\)'):
    lm.set_weights(named | {'head.bias': np.zeros(3)})
  with pytest.raises(ValueError, match='n_heads was 4'):
    lm.set_weights(ready(tiny_lm(mode='eval', n_heads=4), ids(1, 2)))
  assert_same(tl.named(lm.model()), named)
