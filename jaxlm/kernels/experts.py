"""Each token through the experts that it chose, at the cost of those alone.

Tokens are sorted by expert into blocks, of which each has one expert and may
end in empty slots. So no token is dropped, however uneven the loads are.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import derivatives, hardware, int8, matmul
from jaxlm.shapes import power_of_two

# The most slots in a block. Larger ones read each expert fewer times, and have
# more empty slots.
BLOCKS = {'cpu': 128, 'gpu': 2048, 'tpu': 2048}
Kernels = Array | int8.Int8  # [experts, inputs, outputs]
# From (an array of [blocks, slots, inputs], kernels) to each block's product.
Product = Callable[[Array, Kernels], Array]


class Blocks(NamedTuple):
  """Whose the blocks are.

  Attributes:
    experts: int[blocks], the expert of each.
    n_used: How many have tokens. Those come first.
  """

  experts: Array
  n_used: Array


def mix(
  f: Callable[[Array, Product], Array],
  x: Array,
  chosen: Array,
  gates: Array,
  n_experts: int,
  mean_load: int,
) -> Array:
  """The sum of the chosen experts' outputs times their gates: [tokens, d].

  Args:
    f: The experts, as a function of blocks of tokens and of a `Product`.
    x: [tokens, d], in the dtype of products.
    chosen: int[tokens, k]. One outside [0, n_experts) adds nothing.
    gates: [tokens, k].
    n_experts: How many this device has.
    mean_load: How many tokens each would get if the loads were even.
  """
  size = min(power_of_two(max(mean_load // 2, 1)), BLOCKS[hardware.platform(x)])
  blocks, slots = _sort(chosen.ravel(), n_experts, size)
  n_slots = len(blocks.experts) * size
  tokens = jnp.arange(chosen.size) // chosen.shape[1]
  sources = jnp.full(n_slots, len(x)).at[slots].set(tokens, mode='drop')
  weights = jnp.zeros(n_slots).at[slots].set(gates.ravel(), mode='drop')
  rows = x.at[sources].get(mode='fill', fill_value=0)
  y = f(rows.reshape(-1, size, x.shape[1]), functools.partial(_product, blocks))
  y = y.reshape(n_slots, -1) * weights[:, None]
  return jnp.zeros((len(x), y.shape[1])).at[sources].add(y, mode='drop')


def _sort(chosen: Array, n_experts: int, size: int) -> tuple[Blocks, Array]:
  """The blocks, and each choice's slot; past the end if it is for no expert."""
  n = len(chosen)
  is_own = (chosen >= 0) & (chosen < n_experts)
  if size == 1:
    experts = jnp.where(is_own, chosen, 0)
    return Blocks(experts, jnp.array(n)), jnp.where(is_own, jnp.arange(n), n)
  n_blocks = (n + min(n_experts, n) * (size - 1)) // size
  chosen = jnp.where(is_own, chosen, n_experts)
  loads = jnp.bincount(chosen, length=n_experts + 1)[:-1]
  counts = -(-loads // size)
  ends = jnp.cumsum(counts)
  # A choice's slot is its sorted place plus the empty slots before it.
  empty = counts * size - loads
  shifts = jnp.append(jnp.cumsum(empty) - empty, n_blocks * size)
  places = jnp.zeros(n, int).at[jnp.argsort(chosen)].set(jnp.arange(n))
  experts = (jnp.arange(n_blocks)[:, None] >= ends[:-1]).sum(1)
  return Blocks(experts, ends[-1]), places + shifts[chosen]


def _product(blocks: Blocks, x: Array, kernels: Kernels) -> Array:
  """[blocks, slots, inputs] -> [blocks, slots, outputs], in the dtype of x."""
  if x.shape[1] == 1 and hardware.platform(x) != 'cpu':
    # A decode step's products are too small to launch one by one.
    own = jax.vmap(lambda x, expert: _times(x, kernels, expert))
    return own(x, blocks.experts)
  if int8.is_int8(kernels):
    return _in_turn(x, kernels, blocks)
  return _with_gradient(x, kernels, blocks)


def _times(x: Array, kernels: Kernels, expert: Array) -> Array:
  """[slots, inputs] times one expert's kernel."""
  kernel: Any
  if isinstance(kernels, int8.Int8):
    values, scales = kernels.values[expert], kernels.scales[expert]
    kernel = dataclasses.replace(kernels, values=values, scales=scales)
  else:
    kernel = kernels[expert]
  return matmul.project(x, kernel, x.dtype).astype(x.dtype)


def _for_each(blocks: Blocks, body: Any, operands: Any, carry: Array) -> Array:
  n_used, limit = blocks.n_used, len(blocks.experts)
  operands = operands, blocks.experts
  return derivatives.bounded_loop(
    jnp.array(0), n_used, limit, body, operands, carry
  )


def _in_turn(x: Array, kernels: Kernels, blocks: Blocks) -> Array:
  def body(operands: Any, i: Array, y: Array) -> Array:
    (x, kernels), experts = operands
    return jax.lax.dynamic_update_index_in_dim(
      y, _times(x[i], kernels, experts[i]), i, 0
    )

  y = jnp.zeros((*x.shape[:2], kernels.shape[2]), x.dtype)
  return _for_each(blocks, body, (x, kernels), y)


def _backward(
  inputs: tuple[Array, Array, Blocks], dy: Array
) -> tuple[Any, ...]:
  """Adds to one expert's gradient for each block; autodiff adds to all."""
  x, kernels, blocks = inputs

  def body(operands: Any, i: Array, sums: Array) -> Array:
    (x, dy), experts = operands
    part = jnp.matmul(x[i].T, dy[i], preferred_element_type=jnp.float32)
    return jax.lax.dynamic_update_index_in_dim(
      sums, sums[experts[i]] + part, experts[i], 0
    )

  sums = _for_each(blocks, body, (x, dy), jnp.zeros(kernels.shape))
  return _in_turn(dy, kernels.mT, blocks), sums.astype(kernels.dtype), None


_with_gradient = derivatives.with_custom_gradient(
  _in_turn, lambda *inputs: (_in_turn(*inputs), inputs), _backward
)
