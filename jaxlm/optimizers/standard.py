"""The optimizers that are a line or two of Optax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import GradientTransformation

from jaxlm.config import configurable
from jaxlm.optimizers.optimizer import Chain


@configurable
class SGD(Chain):
  def __init__(
    self, learning_rate: float = 0.01, clip_grad_norm: float | None = None
  ) -> None:
    super().__init__(learning_rate, clip_grad_norm)

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    return optax.sgd(p['learning_rate'])


@configurable
class Momentum(Chain):
  def __init__(
    self,
    learning_rate: float = 0.01,
    mass: float = 0.9,
    weight_decay_rate: float = 1e-5,
    nesterov: bool = True,
    clip_grad_norm: float | None = None,
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      mass=mass,
      weight_decay_rate=weight_decay_rate,
    )
    self._nesterov = nesterov

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    return optax.sgd(p['learning_rate'], p['mass'], self._nesterov)


@configurable
class RMSProp(Chain):
  def __init__(
    self,
    learning_rate: float = 0.001,
    gamma: float = 0.9,
    eps: float = 1e-8,
    clip_grad_norm: float | None = None,
  ) -> None:
    super().__init__(learning_rate, clip_grad_norm, gamma=gamma, eps=eps)

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    return optax.rmsprop(
      p['learning_rate'],
      p['gamma'],
      p['eps'],
      initial_scale=1,
      eps_in_sqrt=False,
    )


@configurable
class Adagrad(Chain):
  def __init__(
    self,
    learning_rate: float = 0.01,
    initial_accumulator: float = 0.1,
    eps: float = 0.0,
    clip_grad_norm: float | None = None,
  ) -> None:
    super().__init__(learning_rate, clip_grad_norm, eps=eps)
    self._initial = initial_accumulator

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    return optax.adagrad(p['learning_rate'], self._initial, p['eps'])


@configurable
class Adam(Chain):
  """Trax's Adam, whose bias correction follows the `step` that it is given."""

  def __init__(
    self,
    learning_rate: float = 1e-4,
    weight_decay_rate: float = 1e-5,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-5,
    clip_grad_norm: float | None = None,
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      weight_decay_rate=weight_decay_rate,
      b1=b1,
      b2=b2,
      eps=eps,
    )

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    adam = optax.adam(p['learning_rate'], p['b1'], p['b2'], p['eps'])
    count = jnp.asarray(step, jnp.int32)
    return GradientTransformation(
      adam.init,
      lambda grads, state, params=None: adam.update(
        grads, optax.tree.set(state, count=count)
      ),
    )


@configurable
class AdamW(Chain):
  """Adam, with weights shrunk by learning_rate * weight_decay at each step.

  Vectors, such as biases and norm scales, shrink only if `decay_vectors`.
  `clip_tensor_norm` limits the norm of each array's gradient by itself.
  """

  def __init__(
    self,
    learning_rate: float = 1e-3,
    weight_decay: float = 0.01,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    clip_grad_norm: float | None = None,
    decay_vectors: bool = True,
    clip_tensor_norm: float | None = None,
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      weight_decay=weight_decay,
      b1=b1,
      b2=b2,
      eps=eps,
    )
    self._decay_vectors, self._limit = decay_vectors, clip_tensor_norm

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    def decays(weights: Any) -> Any:
      return jax.tree.map(lambda w: self._decay_vectors or w.ndim > 1, weights)

    adamw = optax.adamw(**p, mask=decays)
    if (limit := self._limit) is None:
      return adamw
    clip = optax.stateless_with_tree_map(
      lambda g, _: optax.projections.projection_l2_ball(g, limit)
    )
    return optax.chain(clip, adamw)
