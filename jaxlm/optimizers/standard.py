"""The optimizers that are a line or two of Optax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath
from optax import GradientTransformation

from jaxlm.config import configurable
from jaxlm.optimizers.optimizer import Chain, ChainWithAxes


@configurable
class SGD(Chain):
  """Plain stochastic gradient descent, which has no slots.

  Args:
    learning_rate: Used where no schedule gives another.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

  def __init__(
    self, learning_rate: float = 0.01, clip_grad_norm: float | None = None
  ) -> None:
    super().__init__(learning_rate, clip_grad_norm)

  def chain(self, step: Array, **p: Any) -> GradientTransformation:
    return optax.sgd(p['learning_rate'])


@configurable
class Momentum(Chain):
  """Gradient descent with momentum. A weight's slot is its velocity.

  Args:
    learning_rate: Used where no schedule gives another.
    mass: The share of the velocity that is kept at each step.
    weight_decay_rate: The share by which weights shrink at each step, whatever
      the learning rate.
    nesterov: Whether to use Nesterov's form, which looks one step ahead.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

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
  """Divides each gradient by the root of a moving average of its square.

  Args:
    learning_rate: Used where no schedule gives another.
    gamma: The decay rate of the average, which starts at 1.
    eps: Added to the root.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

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
  """Divides each gradient by the root of the sum of its squares so far.

  Args:
    learning_rate: Used where no schedule gives another.
    initial_accumulator: The value at which the sum starts.
    eps: Added to the sum, under the root.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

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
  """Adam (Kingma and Ba, 2014), with Trax's defaults and weight decay.

  Its bias correction follows the `step` that it is given, and no own count.

  Args:
    learning_rate: Used where no schedule gives another.
    weight_decay_rate: The share by which weights shrink at each step, whatever
      the learning rate.
    b1: The decay rate of the gradient's moving average.
    b2: The decay rate of the squared gradient's moving average.
    eps: Added to the root of the second average.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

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
class AdamW(ChainWithAxes):
  """Adam with decoupled weight decay (Loshchilov and Hutter, 2017).

  Args:
    learning_rate: Used where no schedule gives another.
    weight_decay: Weights shrink by learning_rate times this at each step.
    b1: The decay rate of the gradient's moving average.
    b2: The decay rate of the squared gradient's moving average.
    eps: Added to the root of the second average.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
    decay_vectors: Whether vectors, such as biases and norm scales, shrink too.
      A weight with one axis besides 'expert' is a vector for each expert.
    clip_tensor_norm: If given, limits the norm of each array's own gradient.
  """

  is_per_array = True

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
    def decays(path: KeyPath, weight: Array) -> bool:
      rank = weight.ndim - self.axes_at(path).count('expert')
      return self._decay_vectors or rank > 1

    adamw = optax.adamw(
      **p, mask=lambda weights: jax.tree.map_with_path(decays, weights)
    )
    if (limit := self._limit) is None:
      return adamw
    clip = optax.stateless_with_tree_map(
      lambda g, _: optax.projections.projection_l2_ball(g, limit)
    )
    return optax.chain(clip, adamw)
