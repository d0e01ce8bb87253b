"""Rounding with a straight-through gradient, as a layer and as a function."""

import common
import numpy as np
from trax import fastmath
from trax import layers as tl
from trax.fastmath import numpy as jnp


class Round(tl.Layer):
  def forward(self, x):
    return jnp.round(x)

  @property
  def has_backward(self):
    return True

  def backward(self, inputs, output, grad, weights, state, new_state, rng):
    return grad * (jnp.abs(inputs) < 1), ()


x = np.linspace(-2, 2, 12, dtype=np.float32).reshape(4, 3)
model = tl.Serial(tl.Dense(4), Round(), tl.Dense(1))
common.seed_weights(model, x)


def loss(weights):
  y, _ = model.pure_fn(x, weights, model.state, fastmath.random.get_prng(1))
  return jnp.sum((y - 1) ** 2)


value, grads = fastmath.jit(fastmath.value_and_grad(loss))(model.weights)
sign = fastmath.custom_vjp(
  jnp.sign, lambda a: (jnp.sign(a), a), lambda a, grad: (grad * a,)
)
common.report(
  loss=value,
  grads=np.concatenate([g.ravel() for g in fastmath.tree_leaves(grads)]),
  own=fastmath.grad(lambda a: sign(a).sum())(x),
)
