"""Attention on an NVIDIA GPU, with cuDNN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import hardware
from jaxlm.kernels.attention import masks
from jaxlm.kernels.attention.score_options import Scoring


def obstacles(q: Array, v: Array, mask: masks.CausalMask) -> dict[str, Any]:
  """Maps each reason why the kernel might not run to whether it holds."""
  return {
    'cuDNN needs an NVIDIA GPU': 'NVIDIA' not in hardware.device_kind(q),
    'cuDNN needs bfloat16': q.dtype != jnp.bfloat16,
    'cuDNN needs an Ampere or newer GPU': not hardware.has_bfloat16(),
    'cuDNN needs a head size that is a multiple of 8, up to 128': (
      q.shape[-1] % 8 or q.shape[-1] > 128
    ),
    'cuDNN needs values as wide as keys': q.shape[-1] != v.shape[-1],
    'cuDNN needs more than one position': q.shape[2] == 1,
    'cuDNN takes no soft cap': mask.scoring.soft_cap is not None,
    'cuDNN takes no score bias': mask.scoring.bias is not None,
  }


def mask_bytes(q: Any, mask: masks.CausalMask) -> int:
  """The size of the dense bias that cuDNN would be given, if any."""
  batch, n_heads, length, _ = q.shape
  copies = 2 * n_heads if mask.dropout else mask.bounds is not None
  return copies * batch * length**2 * q.dtype.itemsize


def attend(q: Array, k: Array, v: Array, mask: masks.CausalMask) -> Array:
  """As `dispatch.attend_causally`, where `obstacles` finds none."""
  # Its gradient takes only even lengths. No real query sees the padding.
  length, scoring = q.shape[2], mask.scoring
  q, k, v, dropout = jax.tree.map(
    lambda x: masks.pad(x, 2), (q, k, v, mask.dropout)
  )
  if dropout is None and mask.bounds is None:
    window = None if mask.window is None else (mask.window - 1, 0)
    y = call(q, k, v, scoring, is_causal=True, local_window_size=window)
    return y[:, :, :length]
  bounds = [masks.pad(x, 2, -1) for x in mask.as_bounds(length)]
  if dropout is None:
    y = call(q, k, v, scoring, mask=masks.band(*bounds), is_causal=True)
  else:
    y = _with_dropout(q, k, v, bounds, dropout, scoring)
  return y[:, :, :length]


@jax.checkpoint  # Or every layer would keep its own mask for the backward pass.
def _with_dropout(
  q: Array,
  k: Array,
  v: Array,
  bounds: masks.Bounds,
  dropout: masks.Dropout,
  scoring: Scoring,
) -> Array:
  # A dropped pair still counts in the softmax, so it gets a twin of its key,
  # whose value is zero.
  visible, kept = masks.band(*bounds), dropout.keeps()
  visible = jnp.concatenate([visible & kept, visible & ~kept], axis=3)
  k, v = (jnp.concatenate(pair, axis=2) for pair in ((k, k), (v, 0 * v)))
  return call(q, k, v, scoring, mask=visible) / (1 - dropout.rate)


def attend_where(
  q: Array, k: Array, v: Array, visible: Array, scoring: Scoring = Scoring()
) -> Array:
  """Attention under a mask that broadcasts to [batch, heads, queries, keys]."""
  length = q.shape[2]
  visible = jnp.broadcast_to(visible, (*visible.shape[:2], length, k.shape[2]))
  visible = masks.pad(masks.pad(visible, 2).mT, 2).mT
  q, k, v = (masks.pad(x, 2) for x in (q, k, v))
  return call(q, k, v, scoring, mask=visible)[:, :, :length]


def call(
  q: Array, k: Array, v: Array, scoring: Scoring = Scoring(), **options: Any
) -> Array:
  """`jax.nn.dot_product_attention` by cuDNN, on [batch, heads, length, d]."""
  return jax.nn.dot_product_attention(
    *(x.swapaxes(1, 2) for x in (q, k, v)),
    scale=scoring.scale,
    implementation='cudnn',
    **options,
  ).swapaxes(1, 2)
