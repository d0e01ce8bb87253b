"""Softmax attention, with the kernel chosen by platform.

Queries are [batch, heads, length, d_head]. Keys and values may have fewer
heads, each of which serves a group of neighbouring query heads.
"""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_log = logging.getLogger('jaxlm')


class Dropout(NamedTuple):
  rate: float
  rng: Array


def attend(
  q: Array, k: Array, v: Array, visible: Array, dropout: Dropout | None = None
) -> Array:
  """Attends where `visible`, which broadcasts to [batch, heads, q, k]."""
  batch, n_heads, length, d_head = q.shape
  # Folding a group's heads into the length reads each key head once.
  grouped = (batch, k.shape[1], -1)
  scores = jnp.einsum(
    'bhqd,bhkd->bhqk',
    (q * d_head**-0.5).reshape(*grouped, d_head),
    k,
    preferred_element_type=jnp.float32,
  ).reshape(batch, n_heads, length, -1)
  weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
  if dropout is not None:
    keep = jax.random.bernoulli(dropout.rng, 1 - dropout.rate, weights.shape)
    weights = jnp.where(keep, weights / (1 - dropout.rate), 0)
  weights = weights.astype(v.dtype).reshape(*grouped, k.shape[2])
  return (weights @ v).reshape(batch, n_heads, length, -1)


def band(first: Array, last: Array, keys: Array) -> Array:
  """Shows each query the keys numbered `first` to `last`: [batch, 1, q, k]."""
  keys = keys[:, None, None, :]
  return (first[:, None, :, None] <= keys) & (keys <= last[:, None, :, None])


def attend_causally(
  q: Array,
  k: Array,
  v: Array,
  window: int | None = None,
  dropout: Dropout | None = None,
  visible: Array | None = None,
) -> Array:
  """Attends to a position and the `window - 1` before it, by default to all.

  Rows with padding or several documents give their own mask as `visible`.
  """
  obstacle = _obstacle_to_cudnn(q, dropout, visible)
  if obstacle is None:
    _log.info('Attention kernel: cuDNN.')
    return jax.nn.dot_product_attention(
      q.swapaxes(1, 2),
      k.swapaxes(1, 2),
      v.swapaxes(1, 2),
      is_causal=True,
      local_window_size=None if window is None else (window - 1, 0),
      implementation='cudnn',
    ).swapaxes(1, 2)
  _log.info('Attention kernel: XLA (%s).', obstacle)
  if visible is None:
    index = jnp.arange(q.shape[2])[None]
    visible = band(index + 1 - (window or index.size), index, index)
  return attend(q, k, v, visible, dropout)


def _obstacle_to_cudnn(
  q: Array, dropout: Dropout | None, visible: Array | None
) -> str | None:
  device = jax.devices()[0]
  obstacles = {
    f'on {device.platform.upper()}': 'NVIDIA' not in device.device_kind,
    'cuDNN needs bfloat16': q.dtype != jnp.bfloat16,
    'cuDNN needs a head size that is a multiple of 8, up to 128': (
      q.shape[-1] % 8 or q.shape[-1] > 128
    ),
    'cuDNN takes no dropout': dropout is not None,
    'cuDNN takes no padding or packing': visible is not None,
    'one position': q.shape[2] == 1,
  }
  return next((reason for reason, holds in obstacles.items() if holds), None)
