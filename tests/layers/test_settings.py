"""Weights keep the meaning that they were trained with."""

import functools

import pytest
from support.arrays import assert_same

from jaxlm import layers as tl
from jaxlm import models, shapes
from jaxlm.core import binding

ONE_TOKEN = shapes.ShapeDtype((1, 1), 'int32')
lm = functools.partial(models.DecoderLM, 11, 16, n_layers=1, n_heads=2)


@pytest.fixture(scope='module')
def saved(tmp_path_factory):
  model, path = lm(), tmp_path_factory.mktemp('weights') / 'lm.safetensors'
  model.init(ONE_TOKEN)
  model.save_to_file(path)
  return model, path


def other_base(*args, **options):
  rotary = functools.partial(tl.Rotary, base=500.0)
  return tl.CausalAttention(*args, **options | {'rotary': rotary})


@pytest.mark.parametrize(
  ('change', 'message'),
  [
    (dict(n_heads=4), r'n_heads was 2 and is 4'),
    (dict(positions=None), r'rotary_base was 10000.0 and is absent'),
    (dict(attention=other_base), r'rotary_base was 10000.0 and is 500.0'),
    (dict(scale_embeddings=True), 'scale_embeddings was absent'),
    (dict(ff_activation=tl.Relu), "activation was 'Swish' and is 'Relu'"),
    (dict(start_token=False), 'start_token was absent and is False'),
    (dict(norm=lambda: tl.RMSNorm(1e-5)), 'epsilon was 1e-06.* and is 1e-05'),
  ],
)
def test_a_setting_that_no_shape_shows_is_refused(saved, change, message):
  with pytest.raises(ValueError, match=message):
    lm(**change).init_from_file(saved[1])


@pytest.mark.parametrize(
  'change', [dict(dropout=0.3, max_len=64, window=4), dict(mode='predict')]
)
def test_other_settings_are_free(saved, change):
  model = tl.Serial(lm(**change), tl.Sigmoid())
  model.init_from_file(saved[1])
  assert_same(model.weights, saved[0].weights)


def test_a_layer_of_ones_own_declares_settings(tmp_path):
  class Scaled(tl.Dense):
    def __init__(self, factor):
      super().__init__(2)
      self.weight_settings = {'factor': factor}

  layer = Scaled((1, 2))
  layer.init(shapes.ShapeDtype((1, 3)))
  layer.save_to_file(tmp_path / 'w')
  Scaled((1, 2)).init_from_file(tmp_path / 'w')
  with pytest.raises(ValueError, match=r'factor was \[1, 2\] and is \[1, 3\]'):
    Scaled((1, 3)).init_from_file(tmp_path / 'w')


@pytest.mark.parametrize('name', ['weighs', 'mode', 'n_units'])
def test_a_new_attribute_is_refused(name):
  with pytest.raises(ValueError, match=f'{name} cannot be set on Dense_2'):
    setattr(tl.Dense(2), name, 1)


def test_a_method_may_add_an_attribute_whatever_it_calls_the_layer():
  class Own(tl.Layer):
    def __init__(this):
      super().__init__()
      this.size = 3

  assert Own().size == 3


def test_predict_mode_may_leave_out_the_shift():
  model = tl.Serial(tl.ShiftRight(), tl.Embedding(5, 4))
  model.init(ONE_TOKEN)
  bare = tl.Serial(tl.Embedding(5, 4))
  binding.load(bare, model)
  assert_same(bare.weights, model.weights)


def test_a_model_of_ones_own_keeps_the_heads_that_it_splits():
  def own(n):
    heads = tl.SplitIntoHeads(n), tl.Softmax(), tl.MergeHeads(n)
    return tl.Serial(tl.Embedding(5, 4), heads, tl.Dense(5))

  model = own(2)
  model.init(ONE_TOKEN)
  with pytest.raises(ValueError, match='n_heads was 2 and is 4'):
    binding.load(own(4), model)


@pytest.mark.parametrize('size', [dict(d_model=10**12), dict(max_len=10**12)])
def test_weights_that_cannot_fit_are_refused_before_they_are_drawn(size):
  with pytest.raises(ValueError, match='GiB, and this machine has'):
    models.TransformerLM(11, **size).init(ONE_TOKEN)


@pytest.mark.parametrize('n_layers', [10**9, -1])
@pytest.mark.parametrize(
  'model_fn',
  [models.DecoderLM, models.TransformerLM, models.ReformerLM, models.GRULM],
)
def test_an_impossible_depth_is_refused(model_fn, n_layers):
  with pytest.raises(ValueError, match='from 0 to 4,096'):
    model_fn(11, n_layers=n_layers)
