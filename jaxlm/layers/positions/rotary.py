"""Rotary positions, and the scalings that stretch them to a longer context."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.positions.encodings import rates


@configurable
@dataclasses.dataclass(frozen=True)
class LinearScaling:
  """Slows every rotation by `factor`. Subclasses spare the fast ones."""

  factor: float

  def spared(self, rates: np.ndarray, base: float) -> np.ndarray:
    """How far each rate keeps its value, from 0 to 1."""
    return np.zeros_like(rates)

  @property
  def gain(self) -> float:
    """Multiplies queries and keys."""
    return 1.0

  @property
  def score_gain(self) -> float:
    """Multiplies the scores of `LatentAttention`, their unrotated part too."""
    return 1.0


@configurable
@dataclasses.dataclass(frozen=True)
class Llama3Scaling(LinearScaling):
  """Goes by how often a rotation turns in the original context."""

  original_max_position_embeddings: int = 8192
  low_freq_factor: float = 1.0
  high_freq_factor: float = 4.0

  def spared(self, rates: np.ndarray, base: float) -> np.ndarray:
    turns = self.original_max_position_embeddings * rates / (2 * np.pi)
    ends = self.low_freq_factor, self.high_freq_factor
    return np.interp(turns, ends, (0, 1))


@configurable
@dataclasses.dataclass(frozen=True)
class YarnScaling(LinearScaling):
  """Peng et al. 2023: a ramp over whole features, and sharper attention.

  The gain is `attention_factor`, by default 1 + 0.1 * log(factor). DeepSeek
  weighs that logarithm by `mscale`, and by `mscale_all_dim` for a gain on all
  the features of `LatentAttention`.
  """

  original_max_position_embeddings: int = 2048
  beta_fast: float = 32.0
  beta_slow: float = 1.0
  attention_factor: float | None = None
  mscale: float | None = None
  mscale_all_dim: float | None = None

  def spared(self, rates: np.ndarray, base: float) -> np.ndarray:
    def feature(turns: float) -> float:
      rate = 2 * math.pi * turns / self.original_max_position_embeddings
      return -len(rates) * math.log(rate, base)

    first = max(math.floor(feature(self.beta_fast)), 0)
    last = min(math.ceil(feature(self.beta_slow)), 2 * len(rates) - 1)
    ramp = (np.arange(len(rates)) - first) / (last - first or 1e-3)
    return 1 - ramp.clip(0, 1)

  @property
  def gain(self) -> float:
    usual = self._gain(1)
    if self.mscale and self.mscale_all_dim:
      usual = self._gain(self.mscale) / self._gain(self.mscale_all_dim)
    return self.attention_factor or usual

  @property
  def score_gain(self) -> float:
    return self._gain(self.mscale_all_dim or 0) ** 2

  def _gain(self, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(self.factor, 1))


@configurable
@dataclasses.dataclass(frozen=True)
class DynamicScaling(LinearScaling):
  """Changes nothing within the original context, and is refused beyond it.

  There its rates would depend on later tokens, so eval could not equal predict.
  """

  original_max_position_embeddings: int = 2048

  def spared(self, rates: np.ndarray, base: float) -> np.ndarray:
    return np.ones_like(rates)


@configurable
class Rotary(Layer):
  """Rotates queries and keys, [batch, length, heads * d_head], by position.

  Feature i of a head pairs with feature i + d_head / 2, as in Llama. With a
  `fraction` below 1, only that share of each head's features turns: the first
  ones, which pair among themselves, as in GPT-NeoX. If `interleaved`, feature
  2 i pairs with feature 2 i + 1, as in DeepSeek-V3.
  """

  def __init__(
    self,
    d_head: int,
    base: float = 10000.0,
    max_len: int | None = None,
    mode: str = 'train',
    scaling: LinearScaling | None = None,
    fraction: float = 1.0,
    interleaved: bool = False,
  ) -> None:
    if not 0 < fraction <= 1 or d_head * fraction < 1:
      raise ValueError(
        f'fraction must leave from 2 to all features, not {fraction}.'
      )
    self._width, d_head = d_head, int(d_head * fraction)
    if d_head % 2:
      raise ValueError(f'Rotary positions need an even d_head, not {d_head}.')
    if isinstance(scaling, DynamicScaling):
      limit = scaling.original_max_position_embeddings
      if (max_len := max_len or limit) > limit:
        raise ValueError(f'DynamicScaling takes a max_len of at most {limit}.')
    super().__init__(n_in=2, n_out=2, mode=mode)
    self.base, self.scaling, self.max_len = base, scaling, max_len
    # A scaling is meant to be added to trained weights, so it is not listed.
    self.weight_settings = {'rotary_base': base, 'rotary_width': d_head}
    self.weight_settings |= {'rotary_interleaved': True} if interleaved else {}
    self.fraction, self.interleaved = fraction, interleaved
    self._rates, self._gain = rates(d_head, base), 1.0
    if scaling is not None:
      spared = scaling.spared(self._rates, base)
      self._rates *= spared + (1 - spared) / scaling.factor
      self._gain = scaling.gain

  def forward(self, inputs: tuple[Array, Array]) -> tuple[Array, ...]:
    layout = self._width, self.interleaved
    positions = self.positions(inputs[0])
    return _rotate(inputs, positions, self._rates, self._gain, *layout)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _rotate(
  inputs: tuple[Array, ...],
  positions: Array,
  rates: Array,
  gain: float,
  d_head: int,
  interleaved: bool,
) -> tuple[Array, ...]:
  angles = positions[:, :, None, None] * rates
  # Or XLA would compute them anew for every row and head.
  cos, sin = jax.lax.optimization_barrier(
    (gain * jnp.cos(angles), gain * jnp.sin(angles))
  )

  def rotate(x: Array) -> Array:
    heads, n = x.reshape(*x.shape[:2], -1, d_head), len(rates)
    a, b, rest = jnp.split(heads, [n, 2 * n], axis=-1)
    if interleaved:
      a, b = heads[..., : 2 * n : 2], heads[..., 1 : 2 * n : 2]
    turned = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
      turned = [jnp.stack(turned, -1).reshape(*a.shape[:-1], 2 * n)]
    return jnp.concatenate([*turned, rest], -1).reshape(x.shape).astype(x.dtype)

  return tuple(map(rotate, inputs))
