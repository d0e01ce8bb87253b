"""`tl.replace` keeps paths and weights."""

import jax
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, floats, ids, ready
from support.zoo import decoder

from jaxlm import layers as tl

TOKENS = ids(2, 5)


def run(model, x=TOKENS):
  return tl.Accelerate(model, n_devices=1)(x)


def test_a_patch_equals_a_change_of_weights():
  model = ready(decoder(mode='eval'), TOKENS)
  before = tl.named(model)
  halve = tl.Fn('Halve', lambda x: x / 2)
  new = tl.replace(model, 'block_1.FeedForward', lambda x: tl.Serial(x, halve))
  assert all(x is before[name] for name, x in tl.named(new).items())
  assert list(tl.named(new)) == list(before)
  patched, plain = run(new), run(model)
  assert abs(patched - plain).max() > 0.01

  def halved(dense):
    twin = ready(tl.Dense(16, use_bias=False), floats(1, 24))
    twin.weights = dense.weights / 2
    return twin

  pattern = 'block_1.FeedForward.down.kernel'
  assert_close(run(tl.replace(model, pattern, halved)), patched)
  assert_same(tl.named(model), before)


def test_a_new_layer_takes_the_old_ones_name_and_the_weights_that_fit():
  model = ready(decoder(mode='eval'), TOKENS)
  before = tl.named(model)
  new = tl.named(tl.replace(model, 'block_*.RMSNorm', lambda _: tl.LayerNorm()))
  assert new.keys() - before.keys() == {f'block_{i}.RMSNorm.bias' for i in '01'}
  assert_same({name: new[name] for name in before}, before)


def test_an_added_layer_takes_no_others_name():
  model = ready(tl.Serial(tl.Dense(3), tl.Dense(3)), floats(1, 3))
  new = tl.replace(
    model, 'Dense', lambda old: tl.Serial(tl.Dense(3), old, name='pair')
  )
  before, after = tl.named(model), tl.named(new)
  assert_same({name: after[name] for name in before}, before)
  assert after.keys() - before.keys() == {
    'Dense.Dense.kernel',
    'Dense.Dense.bias',
  }


def test_a_shared_layer_stays_shared_and_a_patch_is_for_one_use():
  model = ready(decoder(mode='eval', tie_embeddings=True), TOKENS)
  new = tl.replace(model, 'Embedding', lambda _: tl.Embedding(20, 16))
  assert run(new).shape[-1] == 20
  same = tl.replace(
    model, 'Embedding', lambda x: tl.Serial(x, tl.Fn('Id', abs))
  )
  assert run(same).shape[-1] == 12


class Holder(tl.Layer):
  def __init__(self):
    first, second = tl.Dense(3), tl.Dense(3)
    super().__init__(sublayers=[first, second])
    self._parts, self._second = {'first': first}, lambda x: second(x)

  def forward(self, x):
    return self._second(self._parts['first'](x))


@pytest.mark.parametrize('kept', [0, 1])
def test_it_reaches_into_a_users_container(kept):
  x = floats(2, 3)
  model = ready(Holder(), x)
  path = ['Holder.Dense_1', 'Holder.Dense'][kept]
  new = tl.replace(model, path, lambda _: tl.Negate())
  kernel, bias = jax.device_get(model.weights[kept])
  assert_close(new(x), [-(x @ kernel + bias), -x @ kernel + bias][kept])


def test_before_init_and_bad_requests():
  model = tl.Serial(tl.Dense(3), tl.Relu())
  new = tl.replace(model, 'Relu', lambda _: tl.Tanh())
  assert np.min(ready(new, floats(9, 2))(floats(9, 2))) < 0
  with pytest.raises(ValueError, match=r"No layer matches 'Dens'.*Dense"):
    tl.replace(model, ['Relu', 'Dens'], lambda x: x)
  with pytest.raises(ValueError, match='1 inputs and 1 outputs'):
    tl.replace(model, 'Relu', lambda _: tl.Add())
  with pytest.raises(TypeError, match='must return a layer'):
    tl.replace(model, 'Relu', lambda _: None)
