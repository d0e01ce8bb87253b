"""SM3 (Anil et al., 2019)."""

import enum
import functools
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.optimizers.optimizer import Chain, per_tensor

Sketch = list[Array]  # For each axis, the largest accumulator at each index.


class MomentumType(enum.IntEnum):
  """SM3's kind of momentum: EMA (a moving average), HEAVY_BALL or NESTEROV."""

  EMA = 1
  HEAVY_BALL = 2
  NESTEROV = 3


def _sketch(x: Array) -> Sketch:
  """For an [m, n] array, its maxima as [m, 1] and [1, n]; alike at any rank."""
  if not (axes := range(x.ndim)):
    return [x]
  return [x.max([a for a in axes if a != i], keepdims=True) for i in axes]


def _precondition(
  grad: Array, sketch: Sketch, decay: float
) -> tuple[Array, Sketch]:
  """Returns Adagrad's step under the sketched accumulators, and the sketch."""
  bound = functools.reduce(jnp.minimum, sketch)
  total = decay * bound + (1 - decay or 1) * grad * grad
  step = jnp.where(total > 0, grad / (jnp.sqrt(total) + 1e-16), 0)
  return step, _sketch(total)


@configurable
class SM3(Chain):
  """SM3: Adagrad with only a vector of accumulators for each axis of a weight.

  Args:
    learning_rate: Used where no schedule gives another.
    momentum: Its decay rate; 0 for no momentum, and no slot for it.
    second_moment_averaging: Below 1, the accumulators are moving averages with
      this decay rate, and a step has their direction but the length that plain
      sums give.
    weight_decay: This times the weight is added to a step, before momentum.
    momentum_type: A MomentumType.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

  def __init__(
    self,
    learning_rate: float = 0.01,
    momentum: float = 0.9,
    second_moment_averaging: float = 1.0,
    weight_decay: float = 0.0,
    momentum_type: MomentumType = MomentumType.EMA,
    clip_grad_norm: float | None = None,
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      momentum=momentum,
      weight_decay=weight_decay,
    )
    self._decays = sorted({second_moment_averaging, 1.0})
    self._momentum_type = MomentumType(momentum_type) if momentum else None

  def chain(self, step: Array, **p: Any) -> optax.GradientTransformation:
    def update(
      grad: Array, sketches: tuple[Sketch, ...]
    ) -> tuple[Array, tuple[Sketch, ...]]:
      pairs = zip(sketches, self._decays, strict=True)
      steps, new = zip(
        *(_precondition(grad, *pair) for pair in pairs), strict=True
      )
      if len(steps) == 1:
        return steps[0], new
      own, graft = map(jnp.linalg.vector_norm, steps)
      return steps[0] * graft / (own + 1e-16), new

    momentum = {
      None: optax.identity(),
      MomentumType.EMA: optax.ema(p['momentum'], debias=False),
      MomentumType.HEAVY_BALL: optax.trace(p['momentum']),
      MomentumType.NESTEROV: optax.trace(p['momentum'], nesterov=True),
    }
    return optax.chain(
      per_tensor(
        lambda w: tuple(_sketch(jnp.zeros_like(w)) for _ in self._decays),
        update,
      ),
      optax.add_decayed_weights(p['weight_decay']),
      momentum[self._momentum_type],
      optax.scale(-p['learning_rate']),
    )
