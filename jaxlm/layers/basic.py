"""Dense layers, embeddings, dropout and plain array operations."""

import functools
from collections.abc import Sequence
from typing import Any, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import sharding
from jaxlm.config import configurable
from jaxlm.core import tree
from jaxlm.core.layer import Layer
from jaxlm.kernels import int8, matmul
from jaxlm.layers import initializers as init
from jaxlm.layers.combinators import Fn
from jaxlm.layers.flax import Leaf
from jaxlm.layers.weighted import Weight
from jaxlm.shapes import ShapeDtype, Tree
from jaxlm.sharding import Axes


def weight_dtype(use_bfloat16: bool) -> Any:
  return jnp.bfloat16 if use_bfloat16 else jnp.float32


def divide(width: int, n_parts: int, argument: str = 'sparsity') -> int:
  if n_parts < 1 or width % n_parts:
    raise ValueError(f'{argument}={n_parts} does not divide the width {width}.')
  return width // n_parts


@functools.cache
def _product(dtype: Any) -> Any:
  return lambda x, kernel, *_, **__: matmul.project(x, kernel, dtype)


@configurable
class Dense(Leaf):
  """[..., d] -> x @ kernel + bias, [..., n_units].

  `axes` are the logical axes of the kernel, which say how a mesh splits it.
  """

  pointwise, input_projection = True, 'kernel'

  def __init__(
    self,
    n_units: int,
    kernel_initializer: init.Initializer = init.GlorotUniformInitializer(),
    bias_initializer: init.Initializer = init.RandomNormalInitializer(1e-6),
    use_bias: bool = True,
    use_bfloat16: bool = False,
    axes: Axes = ('embed', 'mlp'),
  ) -> None:
    weights = {
      'kernel': Weight(
        kernel_initializer, (None, n_units), axes, input_axes=(0,)
      )
    }
    if use_bias:
      weights['bias'] = Weight(bias_initializer, (n_units,), axes[1:])
    module = nn.Dense(n_units, use_bias)
    super().__init__(
      module, f'Dense_{n_units}', weights, weight_dtype(use_bfloat16)
    )

  def forward(self, x: Array) -> Array:
    dtype, params = self.context.dtype, self.stored
    if (y := self._shared_product(x)) is not None:
      y += params.get('bias', 0)
    elif int8.is_int8(params['kernel']):
      y = self.project(x) + params.get('bias', 0)
    else:  # The bias is added at its own precision, and its gradient summed so.
      y = self.run_module(x, dot_general=_product(dtype))
    y = y.astype(dtype or y.dtype)
    return sharding.constrain(y, *self.weight_axes['kernel'][1:])


@configurable
class Embedding(Leaf):
  """Maps ids in [0, vocab_size) to vectors; any other id is an error."""

  def __init__(
    self,
    vocab_size: int,
    d_feature: int,
    use_bfloat16: bool = False,
    kernel_initializer: init.Initializer = init.ScaledInitializer(
      -1, -2, 1.0, 'fan_out', 'uniform'
    ),
  ) -> None:
    table = Weight(
      kernel_initializer,
      (vocab_size, d_feature),
      ('vocab', 'embed'),
      input_axes=(1,),
    )
    super().__init__(
      nn.Embed(vocab_size, d_feature),
      f'Embedding_{vocab_size}_{d_feature}',
      {'embedding': table},
      weight_dtype(use_bfloat16),
    )
    self.vocab_size = vocab_size

  def forward(self, ids: Array) -> Array:
    if not jnp.issubdtype(ids.dtype, jnp.integer):
      raise ValueError('Ids must be integers.')
    size = self.vocab_size
    complaint = f'id {{value}} is outside the vocabulary of {size} ids.'
    self.require_below(size, ids, complaint)
    # Under a caller's own jit, a negative id must give NaN and not wrap round.
    ids, params = jnp.where(ids < 0, size, ids.astype(int)), self.stored
    if int8.is_int8(params['embedding']):
      rows = int8.take(params['embedding'], ids)
    else:
      # A decode step moves its few rows instead; three axes have gathered it.
      if ids.shape[1:] != (1,) and not sharding.has_three_axes(params):
        table = params['embedding'], self.weight_axes['embedding']
        params = {'embedding': sharding.gathered(*table, self.context.dtype)}
      rows = self.run_module(ids, params)
    # The table may be held narrower.
    return sharding.constrain(rows.astype(self._dtype), 'embed')


class Unembedding(Layer):
  """Scores vectors against an Embedding's table: a tied output layer."""

  transparent = pointwise = pure_init = True

  def __init__(self, embedding: Embedding) -> None:
    super().__init__(sublayers=[embedding])

  def with_sublayers(self, sublayers: Sequence[Layer]) -> Self:
    if tree.unwrap(sublayers[0]).sublayers:
      raise ValueError(
        'A tied output layer reads the table of its embedding, and does not '
        "call it. To patch the lookup, name only that use: 'Embedding'."
      )
    return super().with_sublayers(sublayers)

  def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
    self.sublayers[0].init(ShapeDtype(input_signature.shape[:-1], jnp.int32))

  def forward(self, x: Array) -> Array:
    table = tree.gather(self.sublayers[0], 'weights')
    if not int8.is_int8(table):
      table = self.sublayers[0].weights
    logits = matmul.project_onto_rows(x, table, self.context.dtype)
    return sharding.constrain(logits, 'vocab')


class Weights(Layer):
  """Pushes a trainable array onto the stack."""

  pure_init = True

  def __init__(
    self,
    initializer: init.Initializer,
    shape: Sequence[int] = (),
    use_bfloat16: bool = False,
  ) -> None:
    super().__init__(n_in=0, name=f'Weights_{tuple(shape)}')
    self._initializer, self._shape = initializer, shape
    self._dtype = weight_dtype(use_bfloat16)

  def init_weights_and_state(self, input_signature: Tree) -> None:
    self.weights = init.draw(
      self._initializer, self._shape, self.rng, self._dtype
    )

  def forward(self, inputs: Tree) -> Array:
    return self.weights


def dropout_rate(rate: float, mode: str) -> float:
  """The rate that applies in `mode`."""
  if mode == 'train' and not 0 <= rate < 1:
    raise ValueError(f'A dropout rate is at least 0 and below 1, not {rate}.')
  return rate if mode == 'train' else 0.0


def drop(
  x: Array, rate: float, shared_axes: Sequence[int], rng: Array
) -> Array:
  module = nn.Dropout(rate, tuple(shared_axes), deterministic=False)
  return cast(Array, module.apply({}, x, rng=rng))


@configurable
class Dropout(Layer):
  """Zeroes values at random in train mode, alike along `shared_axes`."""

  # Trax keeps the rate in the state.
  is_noise = has_trax_state = True

  def __init__(
    self,
    rate: float = 0.0,
    shared_axes: Sequence[int] | None = None,
    mode: str = 'train',
  ) -> None:
    super().__init__(mode=mode)
    self._rate = dropout_rate(rate, mode)
    self._shared_axes = tuple(shared_axes or ())

  def forward(self, x: Array) -> Array:
    return drop(x, self._rate, self._shared_axes, self.rng) if self._rate else x


log_softmax = jax.nn.log_softmax


def to_list(outputs: Tree) -> Tree:
  """Arrays as nested lists, for printing and for tests."""
  lists = jax.tree.map(lambda x: np.asarray(x).tolist(), outputs)
  return list(lists) if isinstance(lists, tuple) else lists


def one_hot(x: Any, n_categories: int, dtype: Any = jnp.float32) -> Array:
  """Integers [...] -> [..., n_categories], with a 1 at each integer."""
  return jax.nn.one_hot(x, n_categories, dtype=dtype)


def logsoftmax_sample(log_probs: Any, temperature: float = 1.0) -> Any:
  """Samples on the last axis, with NumPy's global generator; 0 is greedy."""
  noise = np.random.gumbel(size=np.shape(log_probs))
  return np.argmax(log_probs + temperature * noise, axis=-1)


def Flatten(n_axes_to_keep: int = 1) -> Layer:
  """Merges all axes after the first `n_axes_to_keep` into one."""

  def flatten(x: Array) -> Array:
    if x.ndim <= n_axes_to_keep:
      raise ValueError(f'Expected more than {n_axes_to_keep} axes.')
    return x.reshape(*x.shape[:n_axes_to_keep], -1)

  return Fn(f'Flatten_keep{n_axes_to_keep}', flatten)


@configurable
def LogSoftmax(axis: int = -1) -> Layer:
  """Logits -> log-probabilities along `axis`, in float32."""
  layer = Fn('LogSoftmax', lambda x: jax.nn.log_softmax(x.astype(float), axis))
  layer.pointwise = axis == -1
  layer.weight_settings = {'activation': ['LogSoftmax', axis]}
  return layer


@configurable
def Softmax(axis: int = -1) -> Layer:
  """Logits -> probabilities along `axis`, in float32."""
  layer = Fn('Softmax', lambda x: jax.nn.softmax(x.astype(float), axis))
  layer.weight_settings = {'activation': ['Softmax', axis]}
  return layer


def Mean(axis: Any = -1, keepdims: bool = False) -> Layer:
  """The mean along `axis`."""
  return Fn('Mean', lambda x: jnp.mean(x, axis, keepdims=keepdims))


def Sum(axis: Any = None, keepdims: bool = False) -> Layer:
  """The sum along `axis`; by default, of the whole array."""
  return Fn('Sum', lambda x: jnp.sum(x, axis, keepdims=keepdims))


def Max(axis: Any = -1, keepdims: bool = False) -> Layer:
  """The largest value along `axis`."""
  return Fn('Max', lambda x: jnp.max(x, axis, keepdims=keepdims))


def Min(axis: Any = -1, keepdims: bool = False) -> Layer:
  """The smallest value along `axis`."""
  return Fn('Min', lambda x: jnp.min(x, axis, keepdims=keepdims))


def ArgMax(axis: int = -1) -> Layer:
  """The index of the largest value along `axis`."""
  return Fn('ArgMax', lambda x: jnp.argmax(x, axis))


def ThresholdToBinary(threshold: float = 0.5) -> Layer:
  """1 where the input is above `threshold` and else 0, as int32."""
  return Fn('ThresholdToBinary', lambda x: (x > threshold).astype(jnp.int32))


def Negate() -> Layer:
  """x -> -x."""
  return Fn('Negate', lambda x: -x)


def ToFloat() -> Layer:
  """Casts its input to float32."""
  return Fn('ToFloat', lambda x: x.astype(jnp.float32))


def StopGradient() -> Layer:
  """The identity, through which no gradient passes."""
  return Fn('StopGradient', lambda x: jax.lax.stop_gradient(x))
