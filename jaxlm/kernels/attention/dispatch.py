"""Attention, with the kernel chosen by platform."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.kernels import hardware
from jaxlm.kernels.attention import (
  blockwise_attention,
  cudnn_attention,
  dense_attention,
  masks,
  splash_attention,
  varlen_attention,
)
from jaxlm.kernels.attention.score_options import Scoring

KERNELS: dict[str, Any] = {
  'blockwise': blockwise_attention,
  'cudnn': cudnn_attention,
  'cudnn_varlen': varlen_attention,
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
  """Causal self-attention: [batch, heads, length, d_value].

  Args:
    q: [batch, heads, length, d_head].
    k: [batch, kv_heads, length, d_head].
    v: [batch, kv_heads, length, d_value].
    mask: The window, padding, documents, dropout and scoring.
    kernel: A key of `KERNELS`; by default, the fastest that can run.
  """
  if kernel is None:
    kernel, reason = _choose(q, k, v, mask)
  elif obstacle := _obstacle(kernel, q, v, mask):
    raise ValueError(f'attention_kernel={kernel!r} cannot run: {obstacle}.')
  else:
    reason = 'as asked'
  _log.info('Attention kernel: %s (%s).', kernel, reason)
  return sharding.by_heads(KERNELS[kernel].attend, q, k, v, mask)


def attend_where(
  q: Array,
  k: Array,
  v: Array,
  visible: Array,
  dropout: masks.Dropout | None = None,
  kernel: str | None = None,
  scoring: Scoring = Scoring(),
) -> Array:
  """As `dense_attention.attend`, by cuDNN if `kernel` asks and it can run.

  An encoder's attention and cross-attention take this path.
  """
  visible = jnp.expand_dims(visible, range(4 - visible.ndim))
  if (
    kernel not in ('cudnn', 'cudnn_varlen')
    or dropout is not None
    or k.shape[2] == 1
    or _obstacle('cudnn', q, v, masks.CausalMask(scoring=scoring))
  ):
    return dense_attention.attend(q, k, v, visible, dropout, scoring)
  operands = q, k, v, visible, scoring
  if kernel == 'cudnn_varlen' and visible.shape[1:3] == (1, 1):
    return sharding.by_heads(varlen_attention.attend_to_keys, *operands)
  return sharding.by_heads(cudnn_attention.attend_where, *operands)


def _obstacle(kernel: str, *args: Any) -> str | None:
  """The first reason why a kernel cannot run on (q, v, mask), if any."""
  obstacles = {} if kernel == 'blockwise' else KERNELS[kernel].obstacles(*args)
  return next((reason for reason, holds in obstacles.items() if holds), None)


def _choose(
  q: Array, k: Array, v: Array, mask: masks.CausalMask
) -> tuple[str, str]:
  """A kernel, and the reason for it.

  It depends only on shapes, so that all hosts and a resumed run choose alike.
  """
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
  own, *_, own_mask = sharding.head_shapes(q, k, v, mask)
  if cudnn_attention.mask_bytes(own, own_mask) > _MAX_MASK_BYTES:
    return 'blockwise', 'a mask for cuDNN would take over 4 GiB'
  return 'cudnn', 'on a GPU, with a mask'
