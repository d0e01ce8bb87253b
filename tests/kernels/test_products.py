"""Every product of a program says how exact it must be."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from support import zoo
from support.arrays import assert_same, floats, ids, lm_batches, ready
from support.skips import need_gpu
from support.training import LOSS

from jaxlm import layers as tl
from jaxlm import models, optimizers

pytestmark = pytest.mark.accelerator

lsh = functools.partial(tl.LSHSelfAttention, chunk_len=2)
MODELS = {
  'decoder': lambda: models.DecoderLM(11, 16, n_layers=1, n_heads=2),
  'reformer': lambda: models.ReformerLM(
    11, 8, 8, 4, 4, n_layers=1, n_heads=2, attention_type=lsh
  ),
}


@pytest.fixture(autouse=True)
def _jax_as_it_comes():
  with jax.default_matmul_precision(None):
    yield


def precisions(traced):
  """Those of the products in a program for a TPU, the least exact platform."""
  text = traced.lower(lowering_platforms=('tpu',)).as_text()
  products = re.findall(r'stablehlo\.dot_general.*', text)
  found = (re.search(r'precision = \[(\w+)', line) for line in products)
  return {each[1] if each else 'DEFAULT' for each in found}


@pytest.mark.parametrize(
  ('name', 'length', 'dtype', 'expected'),
  [
    ('decoder', 8, 'float32', {'HIGHEST'}),
    ('decoder', 1100, 'float32', {'HIGHEST'}),
    ('reformer', 16, 'float32', {'HIGHEST'}),
    ('decoder', 8, 'tensorfloat32', {'HIGH'}),
    ('decoder', 8, 'bfloat16', {'DEFAULT'}),
  ],
)
def test_the_products_of_a_training_step(name, length, dtype, expected):
  model, batch = tl.Serial(MODELS[name](), LOSS()), next(lm_batches(1, length))
  model.init(batch)
  trainer = optimizers.Trainer(
    model,
    optimizers.Muon(dtype=dtype),
    1,
    compute_dtype=dtype,
    attention_kernel='blockwise',
  )
  assert precisions(trainer.trace(batch)) == expected


@pytest.mark.parametrize('name', ['like GPT-2', 'ConfigurableTransformerLM'])
def test_a_step_of_one_row_is_exact_on_every_platform(name):
  model = ready(zoo.MODELS[name](mode='predict'), ids(1, 1))
  step = jax.jit(lambda *args: model.pure_fn(*args, model.state, None)[0])
  traced = step.trace(ids(1, 1), model.weights)
  assert precisions(traced) == {'HIGHEST'}
  if jax.default_backend() == 'cpu':  # Where HIGHEST is slow for a vector.
    assert 'lhs_precision_type = f32' in traced.lower().as_text()


def test_products_in_ones_own_gradient_and_optimizer_are_in_float32():
  own = jax.custom_vjp(lambda x: x)
  own.defvjp(lambda x: (x, x), lambda x, grad: (grad @ x.mT @ x,))
  square = optax.stateless_with_tree_map(lambda g, _: g @ g.T @ g)
  layers = tl.Embedding(11, 11), tl.Fn('Own', lambda x: own(x)), LOSS()
  model, batch = tl.Serial(layers), next(lm_batches(1, 8))
  model.init(batch)
  trainer = optimizers.Trainer(model, square, 1)
  assert precisions(trainer.trace(batch)) == {'HIGHEST'}


def test_a_gradient_that_the_caller_takes_is_in_float32():
  x = floats(2, 5, 8)
  layer = ready(
    tl.Serial(tl.CausalAttention(8, 2), tl.Fn('Own', lambda x: x @ x.mT)), x
  )

  def loss(weights):
    return layer.pure_fn(x, weights, layer.state, None)[0].sum()

  assert precisions(jax.jit(jax.grad(loss)).trace(layer.weights)) == {'HIGHEST'}


def test_float32_is_as_exact_as_on_the_host():
  x = floats(64, 512)
  layer = ready(tl.Dense(64, use_bias=False), x)
  exact = np.float64(x) @ np.float64(layer.weights)
  assert abs(layer(x) - exact).max() < 1e-4  # TensorFloat-32 is 5e-3 off.


@pytest.mark.parametrize('name', MODELS)
def test_deterministic_steps_repeat_bit_for_bit(name):
  need_gpu()
  batch = next(lm_batches(8, 1024))

  def train():
    model = ready(tl.Serial(MODELS[name](), LOSS()), batch)
    trainer = optimizers.Trainer(
      model, optimizers.Adam(), 1, compute_dtype='bfloat16', deterministic=True
    )
    for step in range(3):
      trainer.one_step(batch, jax.random.PRNGKey(0), step)
    return model.weights

  assert_same(train(), train())
