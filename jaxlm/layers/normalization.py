"""Normalisation. Statistics are taken in float32 whatever the precision."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels import derivatives
from jaxlm.kernels.norms import normalise
from jaxlm.layers.initializers import ConstantInitializer
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import ShapeDtype

_SCALE = {'scale': Weight(ConstantInitializer(1.0), (None,))}


class _Norm(Weighted):
  # Whether its weights' gradient is finished before any earlier layer's begins.
  has_early_gradient = False

  def __init__(
    self, name: str, weights: Mapping[str, Weight], center: bool, epsilon: float
  ) -> None:
    super().__init__(weights, name=name)
    self._center, self._epsilon = center, epsilon
    kind = 'layer' if center else 'rms'
    self.weight_settings = {'norm': kind, 'epsilon': epsilon}

  def forward(self, x: Array) -> Array:
    used = {k: w for k, w in self.params.items() if self._center or k != 'bias'}
    if self.has_early_gradient:
      x, used = derivatives.with_joint_gradient((x, used))
    return normalise(x, used, self._center, self._epsilon, self.context.dtype)


@configurable
class LayerNorm(_Norm):
  """Normalises the last axis, then applies a scale and a bias.

  With `center=False` it is Trax's RMS norm, which stores a bias but does not
  use it. With `affine=False` it has no weights.
  """

  def __init__(
    self, center: bool = True, epsilon: float = 1e-6, affine: bool = True
  ) -> None:
    weights = {**_SCALE, 'bias': Weight(ConstantInitializer(0.0), (None,))}
    super().__init__('LayerNorm', weights if affine else {}, center, epsilon)


@configurable
class RMSNorm(_Norm):
  """Divides the last axis by its root mean square, then applies a scale."""

  def __init__(self, epsilon: float = 1e-6, affine: bool = True) -> None:
    super().__init__('RMSNorm', _SCALE if affine else {}, False, epsilon)


@configurable
class BatchNorm(Layer):
  """Normalises over `axis`: by the batch in train mode, else by running means.

  Weights are (bias, scale), and the state is (mean, variance, batches seen).
  """

  def __init__(
    self,
    axis: int | Sequence[int] = (0, 1, 2),
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    momentum: float = 0.999,
    mode: str = 'train',
  ) -> None:
    super().__init__(mode=mode)
    self.mixes_rows = mode == 'train'
    self._axes = (axis,) if isinstance(axis, int) else tuple(axis)
    self._epsilon, self._momentum = epsilon, momentum
    self._center, self._scale = center, scale
    self.weight_settings = {'norm': 'batch', 'epsilon': epsilon}

  def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
    zeros = jnp.zeros(input_signature.shape).sum(self._axes, keepdims=True)
    flat = zeros.squeeze(self._axes)
    self.weights = flat if self._center else (), flat + 1 if self._scale else ()
    self.state = zeros, zeros + 1, jnp.zeros((), jnp.int32)

  def forward(self, x: Array) -> Array:
    (bias, scale), (mean, variance, n_batches) = self.weights, self.state
    x = x.astype(jnp.float32)
    if self.mode == 'train':
      real = self.context.mask(jnp.ones(x.shape, bool))
      running = mean, variance
      mean = x.mean(self._axes, keepdims=True, where=real)
      variance = x.var(self._axes, keepdims=True, where=real)
      new = mean, variance
      running = optax.tree.update_moment(new, running, self._momentum, 1)
      self.state = *running, n_batches + 1
    x = (x - mean) * jax.lax.rsqrt(variance + self._epsilon)
    x = x * scale.reshape(mean.shape) if self._scale else x
    return x + bias.reshape(mean.shape) if self._center else x
