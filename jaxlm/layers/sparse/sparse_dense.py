"""Stand-ins for Dense with fewer weights (Jaszczur et al., 2021)."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core import passes
from jaxlm.core.layer import Layer
from jaxlm.kernels.matmul import project, project_onto_rows
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import Dense, divide, weight_dtype
from jaxlm.layers.combinators import Combinator, Serial
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree

GLOROT = init.GlorotUniformInitializer()
SMALL = init.RandomNormalInitializer(1e-6)


def require_probability(value: float, argument: str) -> None:
  if not 0 <= value <= 1:
    raise ValueError(f'{argument} is from 0 to 1, not {value}.')


def _require_odd(kernel_size: int) -> None:
  if kernel_size < 1 or kernel_size % 2 == 0:
    raise ValueError(f'kernel_size must be odd, not {kernel_size}.')


class _Linear(Weighted):
  """A subclass writes `_product`, to which this adds any bias."""

  pointwise = True

  def __init__(
    self, weights: Mapping[str, Weight], bias: Weight | None, **options: Any
  ) -> None:
    super().__init__({**weights, **({'bias': bias} if bias else {})}, **options)

  def _product(self, x: Array, *weights: Array) -> Array:
    raise NotImplementedError

  def forward(self, x: Array) -> Array:
    params = self.stored
    bias = params.pop('bias', 0)
    y = self._product(x, *params.values()) + bias
    return y.reshape(*x.shape[:-1], -1).astype(self.context.dtype or y.dtype)


@configurable
class FactoredDense(_Linear):
  """Each of `n_modules` gates the input, and all share one projection."""

  def __init__(
    self,
    n_modules: int,
    d_in: int | None,
    d_out: int,
    use_bias: bool = True,
    use_bfloat16: bool = False,
  ) -> None:
    size = divide(d_out, n_modules, 'n_modules')
    gates = init.RandomNormalInitializer(0.5)
    weights = {
      'gates': Weight(gates, (n_modules, d_in), (None, 'embed')),
      'kernel': Weight(GLOROT, (d_in, size), ('embed', None)),
    }
    bias = Weight(SMALL, (d_out,)) if use_bias else None
    super().__init__(weights, bias, dtype=weight_dtype(use_bfloat16))

  def _product(self, x: Array, *weights: Array) -> Array:
    (gates, kernel), dtype = weights, self.context.dtype
    if x.size < kernel.size:  # Gate whichever is smaller.
      y = project(x[..., None, :] * gates, kernel, dtype)
      return y.reshape(*x.shape[:-1], -1)
    gated = gates.T[:, :, None] * kernel[:, None]
    return project(x, gated.reshape(len(kernel), -1), dtype)


@configurable
class EinsumDense(_Linear):
  """A Dense whose kernel is [d_output, d_input]."""

  def __init__(
    self, d_input: int | None, d_output: int, use_bias: bool
  ) -> None:
    kernel = Weight(
      GLOROT, (d_output, d_input), ('vocab', 'embed'), input_axes=(1,)
    )
    bias = Weight(SMALL, (d_output,), ('vocab',)) if use_bias else None
    super().__init__({'kernel': kernel}, bias)

  def _product(self, x: Array, *weights: Array) -> Array:
    return project_onto_rows(x, weights[0], self.context.dtype)


@configurable
def LowRankDense(n_units: int, d_lowrank: int) -> Layer:
  """Two Dense layers in turn: to `d_lowrank` features, and then `n_units`."""
  if not d_lowrank or d_lowrank < 1:
    raise ValueError(f'd_lowrank must be positive, not {d_lowrank}.')
  return Serial(Dense(d_lowrank, axes=('embed', None)), Dense(n_units))


class _Modular(_Linear):
  """Cuts the features into modules; None in a shape is the width of one."""

  def __init__(
    self, n_modules: int, kernel: Weight, bias: Weight | None, **options: Any
  ) -> None:
    super().__init__({'kernel': kernel}, bias, **options)
    self._n_modules = n_modules

  def _input_width(self, input_signature: Tree) -> int:
    return divide(input_signature.shape[-1], self._n_modules)

  def _modules(self, x: Array) -> Array:
    return x.reshape(*x.shape[:-1], self._n_modules, -1)


class LocallyConnected(_Modular):
  def _product(self, x: Array, *weights: Array) -> Array:
    [kernel], dtype = weights, self.context.dtype
    n_modules, n_taps = kernel.shape[:2]
    rows = jnp.moveaxis(self._modules(x), -2, 0)[:, None]
    rows = jnp.broadcast_to(rows, (n_modules, n_taps, *rows.shape[2:]))
    each = jax.vmap(jax.vmap(functools.partial(project, dtype=dtype)))
    shifted = [
      jnp.moveaxis(jnp.roll(y, n_taps // 2 - tap, 0), 0, -2)
      for tap, y in enumerate(jnp.unstack(each(rows, kernel), axis=1))
    ]
    return functools.reduce(jnp.add, shifted)


@configurable
def LocallyConnectedDense(
  n_modules: int,
  n_units: int,
  kernel_size: int = 1,
  kernel_initializer: init.Initializer = GLOROT,
  bias_initializer: init.Initializer = SMALL,
  use_bias: bool = True,
) -> Layer:
  """Gives `n_units` from each module and its neighbours, which form a ring."""
  _require_odd(kernel_size)
  if n_modules == 1:
    return Dense(n_units, kernel_initializer, bias_initializer, use_bias)
  shape = n_modules, kernel_size, None, n_units
  layer = LocallyConnected(
    n_modules,
    Weight(kernel_initializer, shape, ('heads',)),
    Weight(bias_initializer, (n_modules, n_units), ('heads',))
    if use_bias
    else None,
  )
  return layer.named('LocallyConnectedDense')


class LocalConv(_Modular):
  pointwise = False

  def _product(self, x: Array, *weights: Array) -> Array:
    [kernel] = weights
    n_steps, width, _, n_units = kernel.shape
    delayed, self.cache = self.context.lookback(x, n_steps - 1, self.cache)
    margins = [(0, 0), (0, 0), (width // 2, width // 2), (0, 0)]
    patches = [
      jnp.pad(self._modules(past), margins)[:, :, i : i + self._n_modules]
      for past in reversed(delayed)
      for i in range(width)
    ]
    kernel = kernel.reshape(-1, n_units)
    return project(jnp.concatenate(patches, -1), kernel, self.context.dtype)


@configurable
def LocallyConvDense(
  n_modules: int,
  n_units: int,
  mode: str,
  kernel_size: int = 1,
  length_kernel_size: int = 1,
) -> Layer:
  """One convolution for all modules: centred across them, causal in time."""
  _require_odd(kernel_size)
  if length_kernel_size < 1:
    raise ValueError('length_kernel_size must be positive.')
  if n_modules == 1:
    return Dense(n_units)
  shape = length_kernel_size, kernel_size, None, n_units
  kernel = Weight(init.GlorotNormalInitializer(), shape)
  layer = LocalConv(n_modules, kernel, Weight(SMALL, (n_units,)), mode=mode)
  return layer.named('LocallyConvDense')


class Either(Combinator):
  """Runs the first of two layers with some probability, drawn for each call."""

  def __init__(self, first: Layer, second: Layer, probability: float) -> None:
    super().__init__(1, 1, None, sublayers=[first, second])
    self._probability = probability
    self.pointwise = probability >= 1 and first.pointwise and second.pointwise

  def forward(self, x: Array) -> Array:
    first, second = self.sublayers
    if self._probability >= 1 and not passes.initialising():
      return first(x)
    coin = jax.random.bernoulli(self.rng, self._probability)
    return jnp.where(coin, first(x), second(x))


@configurable
def SparseDenseWithOptions(
  n_units: int,
  d_input: int | None = None,
  sparsity_type: str | None = None,
  sparsity: int = 0,
  d_lowrank: int | None = None,
  prob_sparse: float | None = None,
  mode: str | None = None,
  use_bias: bool = True,
  use_bfloat16: bool = False,
) -> Layer:
  """An output layer: a Dense if `sparsity` is 0, and else of `sparsity_type`.

  The types are 'mult', 'lowrank', 'einsum', 'local' and 'local3'. With
  `prob_sparse` it also holds a Dense, which training takes otherwise.
  """
  options: Any = {'use_bias': use_bias, 'use_bfloat16': use_bfloat16}
  dense = Dense(n_units, **options, axes=('embed', 'vocab'))
  if prob_sparse is not None:
    require_probability(prob_sparse, 'prob_sparse (loss_sparsity_prob)')
    sparse = SparseDenseWithOptions(
      n_units, d_input, sparsity_type, sparsity, d_lowrank, None, **options
    )
    return Either(
      sparse, dense, prob_sparse if mode in ('train', None) else 1.0
    )
  if sparsity_type in (None, 'None') or not sparsity:
    return dense
  if sparsity_type == 'mult':
    divide(n_units, sparsity)
    return FactoredDense(sparsity, d_input, n_units, **options)
  if use_bfloat16 or (sparsity_type == 'lowrank' and not use_bias):
    raise ValueError(
      f'sparsity_type={sparsity_type!r} does not take {options}.'
    )
  if sparsity_type == 'lowrank':
    return LowRankDense(n_units, d_lowrank or 0)
  if sparsity_type == 'einsum':
    return EinsumDense(d_input, n_units, use_bias)
  if sparsity_type in ('local', 'local3'):
    divide(d_input or sparsity, sparsity)
    size = divide(n_units, sparsity)
    kernel_size = 3 if sparsity_type == 'local3' else 1
    return LocallyConnectedDense(sparsity, size, kernel_size, use_bias=use_bias)
  raise ValueError(
    "sparsity_type is 'mult', 'lowrank', 'einsum', 'local', 'local3' or None; "
    f'got {sparsity_type!r}.'
  )
