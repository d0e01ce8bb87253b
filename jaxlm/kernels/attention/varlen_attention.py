"""cuDNN on packed or padded rows, by their lengths and with no dense mask.

JAX offers packed rows only in a private module, which no other file imports.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as front_end

from jaxlm.kernels import hardware
from jaxlm.kernels.attention import blockwise_attention, cudnn_attention, masks
from jaxlm.kernels.attention.score_options import Scoring

# cuDNN's workspace grows with the documents that a row may have. If those of
# any row average fewer tokens than this, the batch runs the blockwise kernel.
_TOKENS_PER_DOCUMENT = 64


def obstacles(q: Array, v: Array, mask: masks.CausalMask) -> dict[str, Any]:
  """Maps each reason why the kernel might not run to whether it holds."""
  return cudnn_attention.obstacles(q, v, mask) | {
    'cuDNN packs rows only on Hopper or newer': not hardware.is_at_least(9),
    'cuDNN takes dropout only as a dense mask': mask.dropout is not None,
    'cuDNN takes chunks only as a dense mask': (
      mask.bounds is not None and mask.documents is None
    ),
  }


def attend(q: Array, k: Array, v: Array, mask: masks.CausalMask) -> Array:
  """As `dispatch.attend_causally`, where `obstacles` finds none."""
  if mask.documents is None:
    return cudnn_attention.attend(q, k, v, mask)
  batch, _, length, d_head = q.shape
  documents = jnp.broadcast_to(mask.documents[:, 0], (batch, length))
  starts = (documents != jnp.roll(documents, 1, 1)).at[:, 0].set(True)
  most = max(length // _TOKENS_PER_DOCUMENT, 2)

  def packed(q: Array, k: Array, v: Array) -> Array:
    # Both have -1 where a row has no more documents.
    offsets = jax.vmap(
      lambda row: jnp.flatnonzero(row, size=most + 1, fill_value=-1)
    )(starts)
    ends = jnp.where(offsets[:, 1:] < 0, length, offsets[:, 1:])
    lengths = jnp.where(offsets[:, :-1] < 0, -1, ends - offsets[:, :-1])
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return front_end.dot_product_attention(
      q,
      k,
      v,
      q_seqlen=lengths,
      kv_seqlen=lengths,
      q_offsets=offsets,
      kv_offsets=offsets,
      scale=mask.scoring.scale or d_head**-0.5,
      mask_type=front_end.MaskType.PADDING_CAUSAL,
      sliding_window_length=mask.window,
    ).swapaxes(1, 2)

  # Or every step would keep room for what this branch's gradient needs.
  @jax.checkpoint
  def blockwise(q: Array, k: Array, v: Array) -> Array:
    return blockwise_attention.attend(q, k, v, mask)

  # Padding, whose id is negative, may cut a document in two.
  fits = (starts.sum(1).max() <= most) & (documents.min() >= 0)
  return jax.lax.cond(fits, packed, blockwise, q, k, v)


def attend_to_keys(
  q: Array, k: Array, v: Array, visible: Array, scoring: Scoring = Scoring()
) -> Array:
  """Attention in which all queries see the keys of [batch, 1, 1, keys]."""
  visible = jnp.broadcast_to(visible[:, 0, 0], (len(k), k.shape[2]))
  # cuDNN takes the first so many keys, and their order does not matter.
  order = jnp.argsort(~visible)[:, None, :, None]
  k, v = (jnp.take_along_axis(x, order, 2) for x in (k, v))
  lengths = jnp.maximum(visible.sum(1), 1)
  k, v = masks.pad(k, 2), masks.pad(v, 2)  # The gradient takes even lengths.
  y = cudnn_attention.call(
    masks.pad(q, 2), k, v, scoring, key_value_seq_lengths=lengths
  )
  return y[:, :, : q.shape[2]]
