"""The Reformer's attention (Kitaev et al., 2020): chunked, hashed and cross.

These layers take Trax's arguments. Those that only tuned its execution or its
memory have no effect: n_parallel_heads, use_python_loop, use_reference_code,
max_length_for_buckets and predict_drop_len. Outside a model, predict mode takes
2,048 positions, or `predict_mem_len` if that is more; with chunks, any number.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.config import configurable
from jaxlm.kernels import matmul
from jaxlm.layers import initializers as init
from jaxlm.layers.attention import patterns
from jaxlm.layers.attention.heads import BARE_MAX_LEN, Heads, merge
from jaxlm.layers.basic import drop, dropout_rate
from jaxlm.layers.combinators import as_stack
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.shapes import Tree

Buckets = int | Sequence[int] | None


def _offsets(chunk_len: int | None, before: int, after: int) -> range:
  if chunk_len is None and (before or after):
    raise ValueError('n_chunks_before and n_chunks_after need a chunk_len.')
  if chunk_len is not None and chunk_len < 1:
    raise ValueError(f'chunk_len must be positive, not {chunk_len}.')
  if min(before, after) < 0:
    raise ValueError('n_chunks_before and n_chunks_after cannot be negative.')
  return range(-before, after + 1)


def hashed(
  causal: bool,
  chunk_len: int,
  before: int,
  after: int,
  n_hashes: int,
  n_buckets: Buckets,
  seed: int,
) -> patterns.CausalHashed | patterns.BothWays:
  offsets = _offsets(chunk_len or 0, before, after)
  hashing = patterns.Hashing(n_hashes, n_buckets, chunk_len, seed)
  if causal:
    return patterns.CausalHashed(hashing, chunk_len * (1 + before))
  return patterns.BothWays(chunk_len, offsets, True, hashing)


class Efficient(Heads):
  """Takes a mask as its last input if `masked`, and drops out its output."""

  def __init__(
    self,
    n_in: int,
    n_heads: int,
    masked: bool,
    attention_dropout: float,
    output_dropout: float,
    mode: str,
    causal: bool | None = None,
    predict_mem_len: int | None = None,
  ) -> None:
    if mode == 'predict' and causal is False:
      raise ValueError("Only attention with causal=True has mode='predict'.")
    capacity = max(predict_mem_len or 0, BARE_MAX_LEN) if causal else None
    super().__init__(
      n_in + masked, 1, n_heads, attention_dropout, mode, capacity
    )
    self._masked = masked
    self.weight_settings = {**self.weight_settings, 'causal': bool(causal)}
    self._output_rate = dropout_rate(output_dropout, mode)

  def _take_mask(self, inputs: Tree) -> tuple[Array, ...]:
    """Moves the mask from the inputs to the context."""
    if not self._masked:
      return inputs if self.n_in > 1 else (inputs,)
    *inputs, mask = inputs
    valid = jnp.asarray(mask, bool).reshape(len(mask), -1)
    self.context = dataclasses.replace(
      self.context, valid=self.context.mask(valid)
    )
    return tuple(inputs)

  def _drop_output(self, y: Array) -> Array:
    rate = self._output_rate
    return drop(y, rate, [-2], self.new_rng()) if rate else y

  def _warn_of_trax(self, pattern: patterns.Pattern) -> None:
    if isinstance(pattern, patterns.CausalHashed):
      warnings.warn(
        "Trax trained these weights under its own LSH rule, which isn't "
        f'causal. Results differ from its after {pattern.n_local} positions.',
        stacklevel=1,
      )


def _glorot_over_heads(shape: Sequence[int], rng: Array) -> Array:
  n_heads, d_input, size = shape
  limit = math.sqrt(6 / (d_input + n_heads * size))
  return init.RandomUniformInitializer(limit)(shape, rng)


def _transposed_glorot(shape: Sequence[int], rng: Array) -> Array:
  n_heads, size, d_output = shape
  return _glorot_over_heads((n_heads, d_output, size), rng).swapaxes(1, 2)


class _Projected(Efficient, Weighted):
  """Has kernels [heads, d_in, d_head] and an output [heads, d_v, d_model]."""

  def _declare(
    self, sizes: dict[str, int], bias: bool, source_index: int = 0
  ) -> None:
    """Keys and values are projected from the input at `source_index`."""
    n, axes = self._n_heads, ('heads', 'embed', None)

    def shape(index: int, size: int) -> Callable[[Tree], tuple[int, int, int]]:
      return lambda inputs: (n, as_stack(inputs)[index].shape[-1], size)

    def output_shape(inputs: Tree) -> tuple[int, int, int]:
      return n, sizes['v'], as_stack(inputs)[0].shape[-1]

    weights = {
      name: Weight(
        _glorot_over_heads,
        shape(0 if name == 'q' else source_index, size),
        axes,
        input_axes=(1,),
      )
      for name, size in sizes.items()
    }
    weights['output'] = Weight(
      _transposed_glorot, output_shape, ('heads', None, 'embed'), None, (0, 1)
    )
    for name, size in sizes.items() if bias else ():
      zeros = init.ConstantInitializer(0.0)
      weights[f'{name}_bias'] = Weight(zeros, (n, size), ('heads', None))
    self._sizes, self._bias = sizes, bias
    self.declare(weights)

  def _weight_key(self, index: int) -> Array:
    return self.new_rng()

  def _project(self, name: str, x: Array) -> Array:
    y = matmul.project_heads(x, self.stored[name], self.context.dtype)
    y = y + self.stored[f'{name}_bias'][:, None] if self._bias else y
    return y.astype(self.context.dtype or y.dtype)

  def _output(self, y: Array) -> Array:
    kernel = self.stored['output']
    if not isinstance(kernel, matmul.Int8):
      kernel = kernel.reshape(-1, kernel.shape[-1])
    y = matmul.project(merge(y), kernel, self.context.dtype)
    return self._drop_output(sharding.constrain(y, 'embed'))


class _SelfAttention(_Projected):
  _pattern: patterns.Pattern

  def _keys(self, x: Array, q: Array) -> Array:
    return q

  def forward(self, inputs: Tree) -> Array:
    [x] = self._take_mask(inputs)
    q, v = self._project('q', x), self._project('v', x)
    return self._output(self.attend(self._pattern, q, self._keys(x, q), v))


@configurable
class SelfAttention(_SelfAttention):
  """x, or (x, mask) if `masked` -> attention over everything or over chunks.

  With a `chunk_len`, a chunk sees itself, `n_chunks_before` and, unless causal,
  `n_chunks_after`. With `share_qk`, keys are the queries at unit scale, and a
  position sees itself only if it sees nothing else.
  """

  def __init__(
    self,
    n_heads: int = 2,
    d_qk: int = 64,
    d_v: int = 64,
    share_qk: bool = False,
    causal: bool = False,
    masked: bool = False,
    chunk_len: int | None = None,
    n_chunks_before: int = 0,
    n_chunks_after: int = 0,
    bias: bool = False,
    mode: str = 'train',
    predict_mem_len: int | None = None,
    predict_drop_len: int | None = None,
    attention_dropout: float = 0.0,
    output_dropout: float = 0.0,
    n_parallel_heads: int | None = None,
    use_python_loop: bool = False,
    use_reference_code: bool = False,
  ) -> None:
    rates = attention_dropout, output_dropout
    super().__init__(1, n_heads, masked, *rates, mode, causal, predict_mem_len)
    self._declare(
      {'q': d_qk, **({} if share_qk else {'k': d_qk}), 'v': d_v}, bias
    )
    offsets = _offsets(chunk_len, n_chunks_before, n_chunks_after)
    window = chunk_len and chunk_len * (1 + n_chunks_before)
    if window and self._capacity:  # A ring never fills up.
      self._capacity, self.max_len = window, None
    self._pattern = (
      patterns.Causal(window, chunk_len or 1, share_qk)
      if causal
      else patterns.BothWays(chunk_len, offsets, share_qk)
    )

  def _keys(self, x: Array, q: Array) -> Array:
    return self._project('k', x) if 'k' in self._sizes else patterns.unit(q)


@configurable
class LSHSelfAttention(_SelfAttention):
  """Shared-QK attention to positions whose queries point the same way.

  If causal, a position sees the chunk_len * (1 + n_chunks_before) before it,
  and for each of `n_hashes` rounds the last `chunk_len` earlier ones in its
  bucket. Otherwise each round sorts by bucket, and attends in chunks.

  `n_buckets` is even, or a list of even factors; by default it is twice the
  chunks in the model's max_len. Outside training, `hash_seed` fixes the hashes.
  """

  def __init__(
    self,
    n_heads: int = 2,
    d_qk: int = 64,
    d_v: int = 64,
    share_qk: Any = 'unused',
    causal: bool = False,
    masked: bool = False,
    chunk_len: int = 128,
    n_chunks_before: int = 1,
    n_chunks_after: int = 0,
    n_hashes: int = 1,
    n_buckets: Buckets = None,
    mode: str = 'train',
    predict_mem_len: int | None = 2048,
    predict_drop_len: int | None = 256,
    attention_dropout: float = 0.0,
    output_dropout: float = 0.0,
    max_length_for_buckets: int | None = None,
    bias: bool = False,
    n_parallel_heads: int | None = 1,
    use_python_loop: bool = False,
    use_reference_code: bool = False,
    hash_seed: int = 0,
  ) -> None:
    rates = attention_dropout, output_dropout
    super().__init__(1, n_heads, masked, *rates, mode, causal, predict_mem_len)
    self._declare({'q': d_qk, 'v': d_v}, bias)
    chunks = chunk_len, n_chunks_before, n_chunks_after
    self._pattern = hashed(causal, *chunks, n_hashes, n_buckets, hash_seed)

  def from_trax(self, weights: Tree) -> Tree:
    self._warn_of_trax(self._pattern)
    return weights


@configurable
class EncDecAttention(_Projected):
  """(x, source, the source's mask if `masked`) -> what x reads from it."""

  def __init__(
    self,
    n_heads: int = 2,
    d_qk: int = 64,
    d_v: int = 64,
    masked: bool = True,
    mode: str = 'train',
    attention_dropout: float = 0.0,
    output_dropout: float = 0.0,
    n_parallel_heads: int | None = None,
    use_python_loop: bool = False,
    use_reference_code: bool = False,
  ) -> None:
    super().__init__(
      2, n_heads, masked, attention_dropout, output_dropout, mode
    )
    self._declare({'q': d_qk, 'k': d_qk, 'v': d_v}, bias=False, source_index=1)

  def from_trax(self, weights: Tree) -> Tree:
    if self.mode != 'train':
      raise ValueError(
        "Trax's EncDecAttention adds up the source in place of attending to "
        'it, so these weights would give other results here. Train on from '
        'them, with `jaxlm train --init-from`, and use that run.'
      )
    return weights

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    x, source, *mask = inputs
    visible = jnp.asarray(mask[0] if mask else jnp.ones(source.shape[:2]), bool)
    k, v = self.cache = self.cache or tuple(
      self._project(n, source) for n in 'kv'
    )
    visible = visible.reshape(len(source), 1, 1, -1)
    return self._output(self.attend_where(visible, self._project('q', x), k, v))
