"""Causal attention, with the kernel chosen by platform."""

import logging

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import bands, hardware
from jaxlm.kernels.banded_attention import attend_in_bands
from jaxlm.kernels.dense_attention import Dropout, attend

_log = logging.getLogger('jaxlm')


@jax.jit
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
  bounds: tuple[Array, Array, Array] | None = None,
  stride: int = 1,
) -> Array:
  """Attends to a position and the `window - 1` before it, by default to all.

  Shapes are those of `attend`. `bounds` narrow that, for padding or documents:
  they are the arguments of `band`, each [batch or 1, length]. With a `stride`,
  they promise that each window starts at a multiple of it.
  """
  obstacle = _obstacle_to_cudnn(q, v, dropout, bounds)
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
  length, is_plain = q.shape[2], bounds is None
  numbers = jnp.arange(length)[None]
  low, high, keys = bounds or (
    numbers + 1 - (window or length),
    numbers,
    numbers,
  )
  if window and length > 4 * max(window, 64):
    local = bands.intervals(
      low[:, None], high[:, None], keys[:, None], window, stride
    )
    return attend_in_bands(q, k, v, [local], dropout)

  # Blocks of queries skip the keys that the mask hides from all of them.
  size, blocks = max(128, -(-length // 8)), []
  for start in range(0, length, size):
    end = min(start + size, length)
    first = max(start + 1 - window, 0) if window and is_plain else 0
    shown = band(low[:, start:end], high[:, start:end], keys[:, first:end])
    blocks.append(
      attend(
        q[:, :, start:end],
        k[:, :, first:end],
        v[:, :, first:end],
        shown,
        dropout and dropout.fold_in(start),
      )
    )
  return jnp.concatenate(blocks, axis=2)


def _obstacle_to_cudnn(
  q: Array, v: Array, dropout: Dropout | None, bounds: object
) -> str | None:
  device = jax.devices()[0]
  obstacles = {
    f'on {device.platform.upper()}': 'NVIDIA' not in device.device_kind,
    'cuDNN needs bfloat16': q.dtype != jnp.bfloat16,
    'cuDNN needs an Ampere or newer GPU': not hardware.has_bfloat16(),
    'cuDNN needs a head size that is a multiple of 8, up to 128': (
      q.shape[-1] % 8 or q.shape[-1] > 128
    ),
    'cuDNN needs values as wide as keys': q.shape[-1] != v.shape[-1],
    'cuDNN takes no dropout': dropout is not None,
    'cuDNN takes no padding, packing or chunks': bounds is not None,
    'one position': q.shape[2] == 1,
  }
  return next((reason for reason, holds in obstacles.items() if holds), None)
