"""Causal attention on a TPU, with JAX's Pallas kernel."""

import functools
import math
from typing import Any

import jax
from jax import Array

from jaxlm.kernels import derivatives, hardware
from jaxlm.kernels.attention import masks

_LANES = 128
_BLOCK = 512


def obstacles(q: Array, v: Array, mask: masks.CausalMask) -> dict[str, bool]:
  """Maps each reason why the kernel might not run to whether it holds."""
  return {
    'splash needs a TPU': hardware.platform(q) != 'tpu',
    'splash takes no dropout': mask.dropout is not None,
    'splash takes no score bias': mask.scoring.bias is not None,
    'splash takes no chunks, shared keys or padded windows': (
      mask.bounds is not None and mask.documents is None
    ),
  }


def attend(
  q: Array, k: Array, v: Array, mask: masks.CausalMask, interpret: bool = False
) -> Array:
  """As `dispatch.attend_causally`, where `obstacles` finds none.

  With `interpret`, it runs slowly on any device.
  """
  from jax.experimental.pallas.ops.tpu import splash_attention as splash

  batch, n_heads, length, _ = q.shape
  q, k, v = (masks.pad(x, _LANES) for x in (mask.scoring.scaled(q), k, v))
  square, size = (q.shape[2],) * 2, math.gcd(q.shape[2], _BLOCK)
  pattern = (
    splash.CausalMask(square)
    if mask.window is None
    else splash.LocalMask(square, (mask.window - 1, 0), 0)
  )
  sizes: list[Any] = [size] * 8  # For the output and for both gradients.
  kernel = splash.make_splash_mha_single_device(
    splash.MultiHeadMask([pattern] * n_heads),
    block_sizes=splash.BlockSizes(*sizes),
    attn_logits_soft_cap=mask.scoring.soft_cap,
    interpret=interpret,
  )
  segments = None
  if mask.documents is not None:
    ids = masks.pad(mask.documents, _LANES)[:, 0]
    ids = jax.numpy.broadcast_to(ids, (batch, ids.shape[1]))
    segments = splash.SegmentIds(ids, ids)
  return _apply(kernel, q, k, v, segments)[:, :, :length]


def _each_row(kernel: Any, *args: Any) -> Array:
  return jax.vmap(kernel)(*args)


# The kernel has its own gradient. This holds it to the caller's precision.
_apply = derivatives.with_custom_gradient(
  _each_row,
  functools.partial(jax.vjp, _each_row),
  lambda pullback, dy: pullback(dy),
)
