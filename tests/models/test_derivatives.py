"""Forward mode and second derivatives pass through every built-in model.

Forward mode differentiates a model's own operations, and reverse mode runs its
custom gradients, so each is an independent check of the other.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.sweeps import sweep
from support.zoo import MODELS

from jaxlm import layers as tl

KEY = jax.random.PRNGKey(0)
ORIGIN = np.zeros(2, np.float32)


def loss_on_a_plane(name, **options):
  """A model's loss, as its weights move in two random directions."""
  model, tokens = MODELS[name](mode='train', **options), 1 + ids(2, 14)
  inputs = (tokens,) * model.n_in if model.n_in > 1 else tokens
  ready(model, inputs)
  (weights, layout), state = jax.tree.flatten(model.weights), model.state

  def loss(point):
    moved = [
      w + 0.05 * floats(*w.shape, 2, seed=i) @ point
      for i, w in enumerate(weights)
    ]
    y, _ = model.pure_fn(inputs, layout.unflatten(moved), state, KEY)
    return jnp.sin(jax.tree.leaves(y)[0]).mean()

  return loss


def slope(f):
  """The derivative along the first direction, in forward mode."""
  return lambda point: jax.jvp(f, (point,), (jnp.array([1.0, 0.0]),))[1]


@pytest.mark.parametrize('name', sweep(MODELS, 'TransformerLM', 'RNNLM'))
def test_every_model_has_a_gradient_of_its_forward_derivative(name):
  """It only traces, since compiling them all would take minutes."""
  loss = loss_on_a_plane(name)
  assert jax.eval_shape(jax.grad(slope(loss)), ORIGIN).shape == (2,)


OPTIONS = {
  'like GPT-2': dict(n_layers=1),
  'LSH': dict(attention_type=tl.SelfAttention, ff_activation=tl.FastGelu),
}


@pytest.mark.parametrize('name', sweep(OPTIONS, 'like GPT-2'))
def test_forward_mode_and_a_hessian_match_finite_differences(name):
  """The second model is a reversible stack, made smooth."""
  loss = loss_on_a_plane(name, **OPTIONS[name])

  def twice(point):
    return (jax.value_and_grad(loss)(point),) * 2

  derivatives = jax.jit(jax.jacfwd(twice, has_aux=True))
  (forward, hessian), (_, gradient) = derivatives(ORIGIN)
  assert_close(forward, gradient, 1e-6)
  for row, step in zip(hessian, np.float32(np.eye(2) / 100), strict=True):
    ahead, behind = (derivatives(x)[1][1] for x in (step, -step))
    assert_close(row, (ahead - behind) * 50)
