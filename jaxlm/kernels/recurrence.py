"""A linear recurrence on a matrix, computed in parallel within chunks.

Each head has a state S of [d_key, d_value]. A token decays it, writes a value
at its key, and reads it with its query:

  S = decay * S
  S = S + rate * outer(k, v - k @ S)  under the delta rule, and otherwise
  S = S + rate * outer(k, v)
  y = q @ S

The chunked forms are those of Mamba-2 (Dao and Gu, 2024) and of Gated DeltaNet
(Yang et al., 2024). A decode step is a chunk of one token.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxlm.kernels import hardware
from jaxlm.kernels.attention.masks import pad
from jaxlm.shapes import power_of_two

# Tokens in a chunk, a power of two. Results do not depend on it.
CHUNKS = {'cpu': 32, 'gpu': 64, 'tpu': 128}
# A CPU runs spans of so many chunks in turn, counting each head's and row's,
# and runs them again for the gradient. That is quicker than storing what they
# compute, since a span's arrays stay in the cache.
_SPAN = 48
# The log of a decay that leaves nothing. It is finite, for 0 * it.
FORGET = -1e4


@functools.partial(jax.jit, static_argnames='delta_rule')
def recur(
  q: Array,
  k: Array,
  v: Array,
  log_decay: Array,
  rate: Array,
  state: Array,
  delta_rule: bool,
) -> tuple[Array, Array]:
  """The outputs, [batch, heads, length, d_value], and the last state.

  All arrays are float32. A token whose log_decay and rate are 0 leaves the
  state as it is.

  Args:
    q: [batch, key_heads, length, d_key]. Each serves a group of heads.
    k: Likewise.
    v: [batch, heads, length, d_value].
    log_decay: [batch, heads, length], from `FORGET` to 0.
    rate: [batch, heads, length].
    state: [batch, heads, d_key, d_value].
    delta_rule: Whether a token first takes out what its key would read.
  """
  (batch, n_heads, length, d_value), platform = v.shape, hardware.platform(v)
  size = min(CHUNKS[platform], power_of_two(length))
  n_chunks, n_spans = -(-length // size), 1
  if platform == 'cpu':
    n_spans = -(-n_chunks // max(_SPAN // (batch * n_heads), 1))
  span = -(-n_chunks // n_spans) * size

  def in_spans(x: Array) -> Array:
    # Flat and in the layer's order, or XLA would transpose the whole array.
    x = pad(x, n_spans * span).swapaxes(1, 2)
    return x.reshape(batch, n_spans, -1).swapaxes(0, 1)

  def in_chunks(flat: Array, whole: Array) -> Array:
    _, heads, _, width = whole.shape
    return flat.reshape(batch, -1, size, heads, width).transpose(1, 0, 3, 2, 4)

  inputs = q, k, v, log_decay[..., None], rate[..., None]

  def run(state: Array, flat: list[Array]) -> tuple[Array, Array]:
    y, state = _over_chunks([*map(in_chunks, flat, inputs)], state, delta_rule)
    return state, y.transpose(1, 0, 3, 2, 4).reshape(batch, -1)

  if n_spans > 1:
    kept = jax.checkpoint_policies.save_only_these_names('inverse')
    run = jax.checkpoint(run, prevent_cse=False, policy=kept)
  state, y = jax.lax.scan(run, state, [*map(in_spans, inputs)])
  y = y.swapaxes(0, 1).reshape(batch, -1, n_heads, d_value)
  return y[:, :length].swapaxes(1, 2), state


def _over_chunks(
  inputs: list[Array], state: Array, delta_rule: bool
) -> tuple[Array, Array]:
  """As `recur`, with inputs and outputs of [chunks, batch, heads, size, d]."""
  q, k, v, log_decay, rate = inputs

  def for_heads(x: Array) -> Array:
    return x.repeat(v.shape[2] // x.shape[2], 2)

  between = _decays_between(log_decay[..., 0])
  from_start = jnp.exp(jnp.cumsum(log_decay[..., 0], -1))[..., None]
  to_end = between[..., -1, :, None]

  # Token i writes values[i] - erased[i] @ S, where S opened its chunk.
  values, erased = rate * v, None
  if delta_rule:
    overlaps = jnp.tril(rate * for_heads(_dot(k, k.mT)) * between, -1)
    inverse = _inverse_of_one_plus(overlaps)
    values = _dot(inverse, values)
    erased = _dot(inverse, rate * from_start * for_heads(k))

  def step(state: Array, chunk: Any) -> tuple[Array, Any]:
    keys, values, erased, decay = chunk
    written = values if erased is None else values - _dot(erased, state)
    return decay * state + _dot(keys.mT, written), (state, written)

  chunks: Any = for_heads(k) * to_end, values, erased, from_start[..., -1:, :]
  state, (states, written) = jax.lax.scan(step, state, chunks)
  scores = for_heads(_dot(q, k.mT)) * between
  return _dot(for_heads(q) * from_start, states) + _dot(scores, written), state


def _dot(a: Array, b: Array) -> Array:
  """a @ b. XLA is slow at a batch of products with a single row or column."""
  if 1 in a.shape[-2:]:
    return (a[..., None] * b[..., None, :, :]).sum(-2)
  return a @ b


def _decays_between(log_decay: Array) -> Array:
  """[..., n] -> [..., n, n]: what token i keeps of token j, or 0 if j is later.

  Each is summed afresh, since a difference of running sums would lose digits.
  """
  lower = np.tri(log_decay.shape[-1], dtype=np.float32)
  with jax.default_matmul_precision('highest'):
    sums = _dot(log_decay[..., None, :] * lower, jnp.tril(lower, -1))
  return jnp.exp(sums) * lower


@jax.custom_jvp
def _inverse_of_one_plus(a: Array) -> Array:
  """The inverse of I + a, for strictly lower triangular a of [..., n, n].

  It inverts the blocks on the diagonal, doubling their size at each turn.
  """
  n = a.shape[-1]
  rows, columns = np.indices((n, n))
  inverse = np.eye(n, dtype=np.float32) - a * (rows ^ columns == 1)
  with jax.default_matmul_precision('highest'):
    for level in range(1, n.bit_length() - 1):
      corners = a * ((rows ^ columns) >> level == 1)
      inverse -= inverse @ corners @ inverse
  return inverse


@_inverse_of_one_plus.defjvp
def _inverse_jvp(
  primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
  inverse = checkpoint_name(_inverse_of_one_plus(*primals), 'inverse')
  with jax.default_matmul_precision('highest'):
    return inverse, -inverse @ tangents[0] @ inverse
