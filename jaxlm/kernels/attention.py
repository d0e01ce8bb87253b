"""Causal attention, with the kernel chosen by platform."""

import concurrent.futures
import functools
import logging
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import hosts, sharding
from jaxlm.kernels import (
  blockwise_attention,
  cudnn_attention,
  hardware,
  masks,
  splash_attention,
)

KERNELS: dict[str, Any] = {
  'blockwise': blockwise_attention,
  'cudnn': cudnn_attention,
  'splash': splash_attention,
}
_NATIVE = {'gpu': 'cudnn', 'tpu': 'splash'}
_SPLASH_LENGTH = 128  # Below this, it would mostly work on padding.
_MAX_MASK_BYTES = 2**32
_log = logging.getLogger('jaxlm')


def attend_causally(
  q: Array,
  k: Array,
  v: Array,
  mask: masks.CausalMask = masks.CausalMask(),
  kernel: str | None = None,
) -> Array:
  """Shapes are those of `dense_attention.attend`. `kernel` forces a choice."""
  if kernel is None:
    kernel, reason = _choose(q, k, v, mask)
  elif obstacle := _obstacle(kernel, q, v, mask):
    raise ValueError(f'attention_kernel={kernel!r} cannot run: {obstacle}.')
  else:
    reason = 'as asked'
  _log.info('Attention kernel: %s (%s).', kernel, reason)
  return sharding.by_heads(KERNELS[kernel].attend, q, k, v, mask)


def _obstacle(kernel: str, *args: Any) -> str | None:
  obstacles = {} if kernel == 'blockwise' else KERNELS[kernel].obstacles(*args)
  return next((reason for reason, holds in obstacles.items() if holds), None)


def _choose(
  q: Array, k: Array, v: Array, mask: masks.CausalMask
) -> tuple[str, str]:
  """A kernel, and the reason for it."""
  platform = hardware.platform(q)
  native, reason = _NATIVE.get(platform), f'on a {platform.upper()}'
  if native is None:
    return 'blockwise', reason
  if obstacle := _obstacle(native, q, v, mask):
    return 'blockwise', obstacle
  if native == 'cudnn' and jax.default_backend() != platform:
    return 'blockwise', 'cuDNN cannot be traced without a GPU'
  if native == 'splash' and q.shape[2] < _SPLASH_LENGTH:
    return 'blockwise', f'fewer than {_SPLASH_LENGTH} positions'
  if native == 'splash' or not cudnn_attention.mask_bytes(q, mask):
    return native, reason
  if mask.is_prompt:
    return 'blockwise', 'cuDNN would need a mask for a padded prompt'

  shapes, layout = jax.tree.flatten(sharding.head_shapes(q, k, v, mask))
  if cudnn_attention.mask_bytes(shapes[0], mask) > _MAX_MASK_BYTES:
    return 'blockwise', 'a mask for cuDNN would take over 4 GiB'
  # A new thread is outside the trace, so it can run programs.
  with concurrent.futures.ThreadPoolExecutor(1) as pool:
    masked, blockwise = pool.submit(_race, layout, *shapes).result()
  return 'cudnn' if masked < blockwise else 'blockwise', (
    f'cuDNN with a mask took {1e3 * masked:.2f} ms, and blockwise '
    f'{1e3 * blockwise:.2f} ms'
  )


@functools.cache
def _race(layout: Any, *shapes: jax.ShapeDtypeStruct) -> list[float]:
  """Host 0's timings, since all hosts must compile the same program."""
  *qkv, mask = layout.unflatten([jnp.ones(x.shape, x.dtype) for x in shapes])
  if mask.bounds is not None:  # One whole document is the worst case.
    plain = masks.CausalMask(mask.window).as_bounds(shapes[0].shape[2])
    mask = masks.CausalMask(mask.window, mask.dropout, plain, None, mask.stride)
  own = [_seconds(kernel, qkv, mask) for kernel in ('cudnn', 'blockwise')]
  return hosts.gather(own)[0]


def _seconds(kernel: str, qkv: list[Array], mask: masks.CausalMask) -> float:
  """The best of some forward and backward passes; endless if they fail."""

  @jax.jit
  def both(qkv: list[Array], mask: masks.CausalMask) -> Any:
    y, pull = jax.vjp(lambda *xs: KERNELS[kernel].attend(*xs, mask), *qkv)
    return pull(y)

  best = math.inf
  try:
    for _ in range(4):
      start = time.perf_counter()
      jax.block_until_ready(both(qkv, mask))
      best = min(best, time.perf_counter() - start)
  except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
    _log.info('%s could not be timed: %.200s', kernel, error)
  return best
