"""Each token through the experts that it chose, at the cost of those alone.

The choices are sorted by expert and cut into blocks, of which each has one
expert. So no token is dropped, however uneven the loads are. A loop takes one
block at a time through the whole feed-forward layer, so that its activations
stay in the cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.kernels import derivatives, hardware, int8, matmul
from jaxlm.shapes import Tree, power_of_two

# The most rows in a block. Larger ones read each expert fewer times, and have
# more padding.
BLOCKS = {'cpu': 256, 'gpu': 2048, 'tpu': 2048}
# A CPU reads a kernel sooner in several distant parts at once than in order.
_STREAMS = 4
Kernels = Array | int8.Int8  # [experts, inputs, outputs]
# From a [rows, d_ff] array for each up projection to one such array.
Activation = Callable[..., Array]


class _Inputs(NamedTuple):
  x: Array  # [tokens, d]
  gates: Array  # [tokens, k]
  ups: Sequence[Kernels]
  down: Kernels


class _Blocks(NamedTuple):
  """The choices, sorted by expert and cut into blocks."""

  choices: Array  # int[tokens * k + padding], indices into the flat gates.
  experts: Array  # int[blocks]
  starts: Array  # int[blocks], the place of each in `choices`.
  counts: Array  # int[blocks], how many choices each has.
  bounds: Array  # int[sizes + 1], the first block of each size, and the end.


class _Block(NamedTuple):
  """One block. The indices of its padding are out of range."""

  expert: Array
  start: Array
  choices: Array  # int[rows]
  tokens: Array  # int[rows]


def mix(
  activation: Activation,
  x: Array,
  chosen: Array,
  gates: Array,
  ups: Sequence[Kernels],
  down: Kernels,
  mean_load: int,
) -> Array:
  """The sum of the chosen experts' outputs times their gates: [tokens, d].

  An expert gives `activation(*(x @ up for up in ups)) @ down`.

  Args:
    activation: An elementwise function, which closes over no traced value.
    x: [tokens, d], in the dtype of products.
    chosen: int[tokens, k]. One outside [0, experts) adds nothing.
    gates: [tokens, k].
    ups: The up projections of this device's experts, each [experts, d, d_ff].
    down: [experts, d_ff, d].
    mean_load: How many tokens each expert would get if the loads were even.
  """
  inputs, platform = _Inputs(x, gates, ups, down), hardware.platform(x)
  sizes = _sizes(mean_load, platform)
  blocks = _sort(chosen.ravel(), down.shape[0], sizes)
  if sizes == (1,) and platform != 'cpu':
    # A decode step's products are too small to launch one by one.
    def run(i: Array) -> tuple[Array, Array]:
      block = _block(inputs, blocks, i, 1)
      return block.tokens, _feed_forward(activation, inputs, block)[0]

    return _add(jnp.zeros(x.shape), *jax.vmap(run)(jnp.arange(chosen.size)))

  forward = functools.partial(_forward, activation, sizes)

  def primal(inputs: _Inputs, blocks: _Blocks) -> Array:
    return forward(inputs, blocks, save=False)[0]

  if any(map(int8.is_int8, [*ups, down])):
    return primal(inputs, blocks)
  backward = functools.partial(_backward, activation, sizes)
  return derivatives.with_custom_gradient(primal, forward, backward)(
    inputs, blocks
  )


def _sizes(mean_load: int, platform: str) -> tuple[int, ...]:
  """The numbers of rows that a block may have, in rising order."""
  if platform != 'cpu':
    return (min(power_of_two(max(mean_load // 2, 1)), BLOCKS[platform]),)
  if mean_load < 4:  # Single rows need no sorting and no copy of a kernel.
    return (1,)
  # Reading an expert costs as much as dozens of rows, so few blocks are best. A
  # second size saves padding, but is one more loop to compile.
  size = min(power_of_two(mean_load), BLOCKS[platform])
  return (size // 2, size) if size == BLOCKS[platform] else (size,)


def _sort(chosen: Array, n_experts: int, sizes: tuple[int, ...]) -> _Blocks:
  """Cuts each expert's choices into full blocks of the last size, and a rest.

  The blocks are ordered by the smallest size that holds them, empty ones first.
  """
  n, largest = len(chosen), sizes[-1]
  is_own = (chosen >= 0) & (chosen < n_experts)
  if largest == 1:
    places = jnp.arange(n)
    experts, counts = jnp.where(is_own, chosen, 0), is_own.astype(int)
    return _Blocks(places, experts, places, counts, jnp.array([0, n]))
  chosen = jnp.where(is_own, chosen, n_experts)
  loads = jnp.bincount(chosen, length=n_experts + 1)[:-1]
  ends = jnp.cumsum(-(-loads // largest))
  i = jnp.arange((n + min(n_experts, n) * (largest - 1)) // largest)
  experts = (i[:, None] >= ends[:-1]).sum(1)
  done = (i - jnp.append(0, ends)[experts]) * largest
  counts = jnp.clip(loads[experts] - done, 0, largest)
  starts = jnp.cumsum(counts) - counts
  order = jnp.argsort(counts)
  bounds = (counts <= jnp.array([0, *sizes])[:, None]).sum(1)
  choices = jnp.pad(jnp.argsort(chosen), (0, largest))
  return _Blocks(choices, experts[order], starts[order], counts[order], bounds)


def _block(inputs: _Inputs, blocks: _Blocks, i: Array, size: int) -> _Block:
  start, gates = blocks.starts[i], inputs.gates
  choices = jax.lax.dynamic_slice_in_dim(blocks.choices, start, size)
  choices = jnp.where(jnp.arange(size) < blocks.counts[i], choices, gates.size)
  return _Block(blocks.experts[i], start, choices, choices // gates.shape[1])


def _for_each(
  sizes: tuple[int, ...],
  body: Callable[..., Tree],
  operands: tuple[Any, ...],
  carry: Tree,
) -> Tree:
  """`carry = body(block, carry, inputs, *rest)`, in a loop for each size."""

  def turn(size: int, operands: Any, i: Array, carry: Tree) -> Tree:
    inputs, blocks, *rest = operands
    return body(_block(inputs, blocks, i, size), carry, inputs, *rest)

  bounds, limit = operands[1].bounds, len(operands[1].experts)
  for i, size in enumerate(sizes):
    sized = functools.partial(turn, size)
    carry = derivatives.bounded_loop(
      bounds[i], bounds[i + 1], limit, sized, operands, carry
    )
  return carry


def _take(x: Array, indices: Array) -> Array:
  return x.at[indices].get(mode='fill', fill_value=0)


def _add(x: Array, indices: Array, values: Array) -> Array:
  return x.at[indices].add(values.astype(x.dtype), mode='drop')


def _times(x: Array, kernels: Kernels, expert: Array) -> Array:
  """[rows, inputs] times one expert's kernel, in the dtype of x."""
  kernel: Any
  if isinstance(kernels, int8.Int8):
    values, scales = kernels.values[expert], kernels.scales[expert]
    kernel = dataclasses.replace(kernels, values=values, scales=scales)
  elif len(x) == 1 and x.size % _STREAMS == 0 and hardware.platform(x) == 'cpu':
    return _row_times(x[0], kernels, expert)[None]
  else:
    kernel = kernels[expert]
  return matmul.project(x, kernel, x.dtype).astype(x.dtype)


def _row_times(x: Array, kernels: Array, expert: Array) -> Array:
  """[inputs] times one expert's kernel, which a product would first copy."""
  n = len(x) // _STREAMS

  def add(i: Array, y: Array) -> Array:
    for j in (i + n * stream for stream in range(_STREAMS)):
      y += x[j].astype(y.dtype) * kernels[expert, j].astype(x.dtype)
    return y

  y = jax.lax.fori_loop(0, n, add, jnp.zeros(kernels.shape[2]))
  return y.astype(x.dtype)


def _gated(activation: Activation, hidden: list[Array], gates: Array) -> Array:
  return (activation(*hidden) * gates[:, None]).astype(hidden[0].dtype)


def _feed_forward(
  activation: Activation, inputs: _Inputs, block: _Block
) -> tuple[Array, list[Array]]:
  """A block's outputs times their gates, and its up projections."""
  x = _take(inputs.x, block.tokens)
  gates = _take(inputs.gates.ravel(), block.choices)
  hidden = [_times(x, up, block.expert) for up in inputs.ups]
  y = _times(_gated(activation, hidden, gates), inputs.down, block.expert)
  return y, hidden


def _zeros_after(x: Array, like: Tree) -> Tree:
  """Zeros like a tree of arrays, which are not made until `x` is.

  Of constant zeros, XLA would make one array as the step starts, and copy it
  at once for every loop of every layer.
  """
  leaves, tree = jax.tree.flatten(like)
  zeros = 0 * jnp.nan_to_num(jax.lax.stop_gradient(x).ravel()[: len(leaves)])
  # Each has a zero of its own, or XLA would again merge those of one shape.
  filled = (
    jnp.full_like(a, zeros[i : i + 1].sum()) for i, a in enumerate(leaves)
  )
  return jax.tree.unflatten(tree, filled)


def _forward(
  activation: Activation,
  sizes: tuple[int, ...],
  inputs: _Inputs,
  blocks: _Blocks,
  save: bool = True,
) -> tuple[Array, Tree]:
  """The outputs and the residuals, with every choice's up projections."""

  def body(block: _Block, carry: Tree, inputs: _Inputs) -> Tree:
    total, saved = carry
    y, hidden = _feed_forward(activation, inputs, block)
    is_real = block.tokens[:, None] < len(total)

    def write(saved: Array, new: Array) -> Array:
      # A block's padding lies over the rows of the next.
      old = jax.lax.dynamic_slice_in_dim(saved, block.start, len(new))
      new = jnp.where(is_real, new, old)
      return jax.lax.dynamic_update_slice_in_dim(saved, new, block.start, 0)

    return _add(total, block.tokens, y), [*map(write, saved, hidden)]

  x, shape = inputs.x, (len(blocks.choices), inputs.down.shape[1])
  saved = [jnp.zeros(shape, x.dtype) for _ in inputs.ups if save]
  y, saved = _for_each(
    sizes, body, (inputs, blocks), _zeros_after(x, (jnp.zeros(x.shape), saved))
  )
  return y, (inputs, blocks, saved)


def _backward(
  activation: Activation, sizes: tuple[int, ...], residuals: Tree, dy: Array
) -> tuple[_Inputs, None]:
  """Adds to one expert's gradient for each block; autodiff adds to all."""

  def body(
    block: _Block, sums: Any, inputs: Any, saved: list[Array], dy: Array
  ) -> _Inputs:
    def back(dy: Array, kernels: Array) -> Array:
      return matmul.project(dy, kernels[block.expert].T, dy.dtype)

    def add_outer(sums: Array, x: Array, dy: Array) -> Array:
      part = jnp.matmul(x.T, dy, preferred_element_type=jnp.float32)
      return jax.lax.dynamic_update_index_in_dim(
        sums, sums[block.expert] + part, block.expert, 0
      )

    x, dy = _take(inputs.x, block.tokens), _take(dy, block.tokens)
    gates = _take(inputs.gates.ravel(), block.choices)
    hidden = [
      jax.lax.dynamic_slice_in_dim(each, block.start, len(x)) for each in saved
    ]
    gated, pullback = jax.vjp(
      functools.partial(_gated, activation), hidden, gates
    )
    d_hidden, d_gates = pullback(back(dy, inputs.down).astype(x.dtype))
    dx = functools.reduce(jnp.add, map(back, d_hidden, inputs.ups))
    d_gates = _add(sums.gates.ravel(), block.choices, d_gates)
    return _Inputs(
      _add(sums.x, block.tokens, dx),
      d_gates.reshape(inputs.gates.shape),
      [add_outer(s, x, d) for s, d in zip(sums.ups, d_hidden, strict=True)],
      add_outer(sums.down, gated, dy),
    )

  inputs = residuals[0]
  zeros = _zeros_after(dy, jax.tree.map(lambda a: jnp.zeros(a.shape), inputs))
  operands = *residuals, dy.astype(inputs.x.dtype)
  sums = _for_each(sizes, body, operands, zeros)
  return jax.tree.map(lambda s, a: s.astype(a.dtype), sums, inputs), None
