"""Feed-forward layers in which a controller picks the units that a token uses.

Training runs every unit under a mask. Decoding reads only the chosen weights.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels.matmul import project
from jaxlm.kernels.precision import with_vector
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import Dropout, divide, weight_dtype
from jaxlm.layers.choices import choose
from jaxlm.layers.chunks import ChunkPositions
from jaxlm.layers.combinators import Serial
from jaxlm.layers.sparse.sparse_dense import GLOROT, SMALL, require_probability
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree


class _Controlled(Weighted):
  """Chooses among the options on the last axis of some logits."""

  pointwise = True

  def __init__(
    self, temperature: float, quant_prob: float, *args: Any, **options: Any
  ) -> None:
    require_probability(quant_prob, 'quant_prob')
    if temperature < 0:
      raise ValueError(f'temperature cannot be negative: {temperature}.')
    super().__init__(*args, **options)
    self._temperature, self._quant_prob = temperature, quant_prob

  def _gathers(self, x: Array, n_options: int) -> bool:
    """False for so many tokens that nearly every weight will be chosen."""
    return self.mode == 'predict' and x.size <= 2 * n_options * x.shape[-1]

  def _mask(self, logits: Array) -> tuple[Array, Array | bool]:
    """Gives a weight for each option, and whether they are one-hot."""
    n, logits = logits.shape[-1], logits.astype(jnp.float32)
    if self.mode != 'train':
      return jax.nn.one_hot(choose(logits), n), True
    noise, coin = self.new_rngs(2)
    soft = jax.nn.softmax(logits)
    if self._temperature:
      logits += self._temperature * jax.random.gumbel(noise, logits.shape)
    # One-hot on the way forward, and the softmax on the way back.
    hard = jax.nn.one_hot(choose(logits), n) + (
      soft - jax.lax.stop_gradient(soft)
    )
    is_hard = jax.random.bernoulli(coin, float(self._quant_prob))
    return jnp.where(is_hard, hard, soft), is_hard


class OneInN(_Controlled):
  """Unlike Trax's, both kernels are [blocks, units, d]: a unit is one row."""

  scales_by_controller = False

  def from_trax(self, weights: Tree) -> Tree:
    *controller, up, down, bias = weights
    if up.ndim != 3 or down.ndim != 3:
      return weights  # The check of shapes will name it.
    return *controller, up.transpose(1, 2, 0), down.swapaxes(0, 1), bias

  def forward(self, x: Array) -> Array:
    narrow, widen, offsets, up, down, bias = self.weights
    (n_blocks, n_units, d), dtype = up.shape, self.context.dtype
    logits = project(project(x, narrow), widen.reshape(len(widen), -1))
    logits = logits.reshape(*x.shape[:-1], n_blocks, n_units) + offsets
    soft = jax.nn.softmax(logits)

    if self._gathers(x, n_units):
      index = choose(logits)
      rows = jnp.arange(n_blocks), index
      hidden = jax.nn.relu(with_vector(jnp.matvec, up[rows].astype(x.dtype), x))
      if self.scales_by_controller:
        hidden *= soft.max(-1)
      return with_vector(jnp.vecmat, hidden, down[rows].astype(x.dtype)) + bias

    mask, is_hard = self._mask(logits)
    hidden = project(x, up.reshape(-1, d).T, dtype).reshape(mask.shape)
    hidden = jax.nn.relu(hidden * mask)
    if self.scales_by_controller:
      hidden *= jax.lax.stop_gradient(jnp.where(is_hard, soft, 1))
    hidden = hidden.reshape(*x.shape[:-1], -1)
    return project(hidden, down.reshape(-1, d), dtype) + bias


@configurable
def SparseFF(
  d_ff: int,
  n_elements_in_block: int = 32,
  d_lowrank: int = 64,
  temperature: float = 0.1,
  quant_prob: float = 0.3,
  use_bfloat16: bool = False,
  big_weights_in_bfloat16: bool = False,
  mode: str = 'train',
  kernel_initializer: init.Initializer = GLOROT,
  bias_initializer: init.Initializer = SMALL,
  dropout_rate: float = 0.0,
  dropout_shared_axes: Sequence[int] | None = None,
  ff_chunk_size: int = 0,
  multiply_by_controller_output: bool = False,
  kernel_scaling: bool = False,
) -> Layer:
  """A ReLU feed-forward layer that uses one unit of each block.

  Args:
    d_ff: The number of hidden units.
    n_elements_in_block: The units in a block, and so the saving.
    d_lowrank: The rank of the controller.
    temperature: Of the Gumbel noise on its choices, in training.
    quant_prob: How often a training step chooses, and does not take a softmax.
    use_bfloat16: Whether the weights are stored in bfloat16.
    big_weights_in_bfloat16: The same, for the two large kernels alone.
    mode: 'train', 'eval' or 'predict'.
    kernel_initializer: Gets the shapes that a dense layer has.
    bias_initializer: For the controller's bias and the output's.
    dropout_rate: On the output.
    dropout_shared_axes: The axes along which it drops alike.
    ff_chunk_size: If positive, training runs this many tokens at a time.
    multiply_by_controller_output: Scales a unit by its probability.
    kernel_scaling: Starts the second kernel larger, by the root of the saving.
  """
  n = n_elements_in_block
  blocks = divide(d_ff, n, 'n_elements_in_block'), n
  if d_lowrank < 1:
    raise ValueError(f'd_lowrank must be positive, not {d_lowrank}.')

  def widen(shape: Sequence[int], rng: Array) -> Array:
    return kernel_initializer((d_lowrank, d_ff), rng).reshape(shape)

  def up(shape: Sequence[int], rng: Array) -> Array:
    return kernel_initializer((shape[-1], d_ff), rng).T.reshape(shape)

  def down(shape: Sequence[int], rng: Array) -> Array:
    kernel = kernel_initializer((d_ff, shape[-1]), rng).reshape(shape)
    return kernel * n**0.5 if kernel_scaling else kernel

  big = weight_dtype(use_bfloat16 or big_weights_in_bfloat16)
  weights = {
    'narrow': Weight(kernel_initializer, (None, d_lowrank), ('embed', None)),
    'widen': Weight(widen, (d_lowrank, *blocks), (None, 'mlp', None)),
    'offsets': Weight(bias_initializer, blocks, ('mlp', None)),
    'up': Weight(up, (*blocks, None), ('mlp', None, 'embed'), big),
    'down': Weight(down, (*blocks, None), ('mlp', None, 'embed'), big),
    'bias': Weight(bias_initializer, (None,)),
  }
  core = OneInN(
    temperature,
    quant_prob,
    weights,
    weight_dtype(use_bfloat16),
    name=f'SparseFF_{d_ff}',
    mode=mode,
  ).named('SparseFF')
  core.scales_by_controller = multiply_by_controller_output
  core.weight_settings = {
    'multiply_by_controller_output': multiply_by_controller_output
  }
  return Serial(
    ChunkPositions(core, ff_chunk_size) if ff_chunk_size else core,
    Dropout(dropout_rate, dropout_shared_axes, mode),
  )


@configurable
class BlockSparseFF(_Controlled):
  """A ReLU feed-forward layer that uses one of `n_experts` slices a token."""

  def __init__(
    self,
    d_ff: int,
    n_experts: int = 64,
    temperature: float = 0.7,
    mode: str = 'train',
    kernel_initializer: init.Initializer = GLOROT,
    bias_initializer: init.Initializer = SMALL,
  ) -> None:
    self._size = divide(d_ff, n_experts, 'n_experts')
    weights = {
      'router': Weight(kernel_initializer, (None, n_experts), ('embed', None)),
      'up': Weight(kernel_initializer, (None, d_ff), ('embed', 'mlp')),
      'down': Weight(kernel_initializer, (d_ff, None), ('mlp', 'embed')),
      'bias': Weight(bias_initializer, (None,)),
    }
    super().__init__(
      temperature, 0.5, weights, name=f'BlockSparseFF_{d_ff}', mode=mode
    )

  def forward(self, x: Array) -> Array:
    router, up, down, bias = self.weights
    logits, dtype = project(x, router), self.context.dtype

    def expert(token: Array, index: Array) -> Array:
      first, second = (
        jax.lax.dynamic_slice_in_dim(w, index * self._size, self._size, axis)
        for w, axis in ((up, 1), (down, 0))
      )
      return project(jax.nn.relu(project(token, first, dtype)), second, dtype)

    if self._gathers(x, logits.shape[-1]):
      y = jax.vmap(expert)(x.reshape(-1, x.shape[-1]), choose(logits).ravel())
      return y.reshape(x.shape) + bias
    mask = jnp.repeat(self._mask(logits)[0], self._size, axis=-1)
    return (
      project(jax.nn.relu(project(x, up, dtype) * mask), down, dtype) + bias
    )
