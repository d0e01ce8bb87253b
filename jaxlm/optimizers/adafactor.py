"""Adafactor (Shazeer and Stern, 2018)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.optimizers.optimizer import Chain, Params, per_tensor

Moments = tuple[Array, ...]  # Of the rows and the columns, or of each entry.


def _scale_by_second_moments(
  factored: bool, decay: Array, eps: Array
) -> optax.GradientTransformation:
  """Divides gradients by the root of their estimated second moments.

  If `factored`, the slots of a [..., m, n] weight are [..., m, 1] and
  [..., 1, n], as in Trax. Optax would factor the two longest axes instead.
  """

  def moments(squares: Array) -> Moments:
    if factored and squares.ndim > 1:
      return squares.mean(-1, keepdims=True), squares.mean(-2, keepdims=True)
    return (squares,)

  def update(grad: Array, old: Moments) -> tuple[Array, Moments]:
    new = optax.tree.update_moment(moments(grad * grad), old, decay, 1)
    for moment in new:
      grad *= jax.lax.rsqrt(moment + eps)
    if len(new) == 2:
      grad *= jnp.sqrt(new[0].mean(-2, keepdims=True))
    return grad, new

  return per_tensor(lambda w: moments(jnp.zeros_like(w)), update)


@configurable
class Adafactor(Chain):
  """Adafactor, which keeps a matrix's second moments as a row and a column.

  Args:
    learning_rate: Used where no schedule gives another.
    factored: Whether to do so, over the last two axes, or keep every entry.
    multiply_by_parameter_scale: Scales a step by its weight's root mean square.
    do_clipping: Whether `clipping_threshold` applies.
    do_momentum: Whether steps are averaged, which takes a full-size slot.
    momentum_in_bfloat16: Whether that slot is bfloat16.
    beta1: The decay rate of that average.
    decay_rate: At step t, second moments decay by 1 - (t + 1) ** -decay_rate.
    clipping_threshold: The largest root mean square of a normalised gradient.
    weight_decay_rate: The share by which weights shrink at each step, whatever
      the learning rate.
    weight_decay_n_steps: If positive, that share falls to 0 over so many steps.
    epsilon1: Added to the second moments.
    epsilon2: The least value that a weight's root mean square counts as.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
  """

  is_per_array = True

  def __init__(
    self,
    learning_rate: float = 0.05,
    factored: bool = True,
    multiply_by_parameter_scale: bool = True,
    do_clipping: bool = True,
    do_momentum: bool = False,
    momentum_in_bfloat16: bool = False,
    beta1: float = 0.0,
    decay_rate: float = 0.8,
    clipping_threshold: float = 1.0,
    weight_decay_rate: float = 1e-5,
    weight_decay_n_steps: int = 0,
    epsilon1: float = 1e-16,
    epsilon2: float = 1e-3,
    clip_grad_norm: float | None = None,
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      beta1=beta1,
      decay_rate=decay_rate,
      clipping_threshold=clipping_threshold,
      weight_decay_rate=weight_decay_rate,
      epsilon1=epsilon1,
      epsilon2=epsilon2,
    )
    self._factored, self._relative = factored, multiply_by_parameter_scale
    self._clips, self._has_momentum = do_clipping, do_momentum
    self._momentum_dtype = jnp.bfloat16 if momentum_in_bfloat16 else None
    self._decay_steps = weight_decay_n_steps

  def chain(self, step: Array, **p: Any) -> optax.GradientTransformation:
    decay = 1 - (step + 1.0) ** -p['decay_rate']
    links = [_scale_by_second_moments(self._factored, decay, p['epsilon1'])]
    if self._clips:
      links.append(optax.clip_by_block_rms(p['clipping_threshold']))
    if self._relative:
      links.append(optax.scale_by_param_block_rms(p['epsilon2']))
    links.append(optax.scale(-p['learning_rate']))
    if self._has_momentum:
      links.append(optax.ema(p['beta1'], False, self._momentum_dtype))
    return optax.chain(*links)

  def decay_rate(self, step: Array, opt_params: Params) -> Array | float:
    left = (
      jnp.maximum(1 - step / self._decay_steps, 0) if self._decay_steps else 1
    )
    return left * opt_params['weight_decay_rate']
