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

from jaxlm.config import configurable
from jaxlm.kernels import matmul
from jaxlm.layers import initializers as init
from jaxlm.layers import patterns
from jaxlm.layers.base import Layer
from jaxlm.layers.combinators import Branch, Fn, Parallel, Serial
from jaxlm.layers.core import Dense, drop, dropout_rate
from jaxlm.layers.heads import BARE_MAX_LEN, Heads, merge
from jaxlm.layers.sparse_dense import FactoredDense, LocallyConvDense, divide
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


def _hashed(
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


class _Efficient(Heads):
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


class _Projected(_Efficient):
  """Has kernels [heads, d_in, d_head] and an output [heads, d_v, d_model]."""

  pure_init = True

  def _declare(self, sizes: dict[str, int], bias: bool) -> None:
    self._sizes, self._bias = sizes, bias
    self.weight_axes = {
      **dict.fromkeys(sizes, ('heads', 'embed', None)),
      'output': ('heads', None, 'embed'),
      **{f'{name}_bias': ('heads', None) for name in sizes if bias},
    }

  def _draw(self, d_model: int, d_source: int) -> None:
    def kernel(d: int, size: int) -> Array:
      limit = math.sqrt(6 / (d + self._n_heads * size))
      shape = self._n_heads, d, size
      return init.RandomUniformInitializer(limit)(shape, self.new_rng())

    sizes = self._sizes
    self.weights = (
      *(kernel(d_model if n == 'q' else d_source, sizes[n]) for n in sizes),
      kernel(d_model, sizes['v']).swapaxes(1, 2),
      *(jnp.zeros((self._n_heads, n)) for n in sizes.values() if self._bias),
    )

  def _weight(self, name: str) -> Array:
    return self.weights[list(self.weight_axes).index(name)]

  def _project(self, name: str, x: Array) -> Array:
    y = matmul.project_heads(x, self._weight(name), self.context.dtype)
    y = y + self._weight(f'{name}_bias')[:, None] if self._bias else y
    return y.astype(self.context.dtype or y.dtype)

  def _output(self, y: Array) -> Array:
    kernel = self._weight('output')
    kernel = kernel.reshape(-1, kernel.shape[-1])
    return self._drop_output(
      matmul.project(merge(y), kernel, self.context.dtype)
    )


class _SelfAttention(_Projected):
  _pattern: patterns.Pattern

  def init_weights_and_state(self, input_signature: Tree) -> None:
    x = input_signature[0] if self._masked else input_signature
    self._draw(x.shape[-1], x.shape[-1])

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
    self._pattern = _hashed(causal, *chunks, n_hashes, n_buckets, hash_seed)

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
    self._declare({'q': d_qk, 'k': d_qk, 'v': d_v}, bias=False)

  def init_weights_and_state(self, input_signature: Tree) -> None:
    self._draw(*(x.shape[-1] for x in input_signature[:2]))

  def from_trax(self, weights: Tree) -> Tree:
    warnings.warn(
      "Trax's EncDecAttention adds up the source in place of attending to it, "
      'so these weights give other results here.',
      stacklevel=1,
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


@configurable
class PureLSHSelfAttention(_Efficient):
  """LSHSelfAttention without weights: (qk, v, mask if `masked`) -> output.

  All but the mask are [batch * heads, length, d_head].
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
    super().__init__(2, n_heads, masked, *rates, mode, causal, predict_mem_len)
    chunks = chunk_len, n_chunks_before, n_chunks_after
    self.pattern: Any = _hashed(causal, *chunks, n_hashes, n_buckets, hash_seed)

  def from_trax(self, weights: Tree) -> Tree:
    self._warn_of_trax(getattr(self.pattern, 'hashed', self.pattern))
    return weights

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    q, v = (
      x.reshape(-1, self._n_heads, *x.shape[1:])
      for x in self._take_mask(inputs)
    )
    dtype = self.context.dtype or jnp.result_type(q, v)
    q, v = q.astype(dtype), v.astype(dtype)
    y = self.attend(self.pattern, q, q, v)
    return self._drop_output(y.reshape(-1, *y.shape[2:]))


@configurable
def MixedLSHSelfAttention(
  n_heads: int = 1,
  d_qk: int = 64,
  d_v: int = 64,
  causal: bool = False,
  masked: bool = False,
  std_length: int | None = None,
  mode: str = 'train',
  output_dropout: float = 0.0,
  attention_dropout: float = 0.0,
  force_no_dropout: bool = False,
  **pure_lsh_implementation_kwargs: Any,
) -> Layer:
  """A PureLSHSelfAttention that is ordinary attention up to `std_length`.

  If causal, that is for the first so many positions, and else for rows that are
  no longer. There, keys are the queries as they are, and see themselves.
  """
  layer = PureLSHSelfAttention(
    n_heads,
    d_qk,
    d_v,
    causal=causal,
    masked=masked,
    mode=mode,
    attention_dropout=0.0 if force_no_dropout else attention_dropout,
    output_dropout=0.0 if force_no_dropout else output_dropout,
    **pure_lsh_implementation_kwargs,
  )
  if std_length is not None and std_length < 0:
    raise ValueError(f'std_length cannot be negative: {std_length}.')
  if std_length:
    layer.pattern = patterns.Mixed(std_length, layer.pattern)
  return layer


def SplitIntoHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
  """[batch, length, heads * d_head] -> [batch * heads, length, d_head]."""

  def split(x: Array) -> Array:
    x = x.reshape(*x.shape[:2], n_heads, -1).swapaxes(1, 2)
    return x.reshape(-1, *x.shape[2:]) if merged_batch_and_head else x

  return Fn('SplitIntoHeads', split)


def MergeHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
  """The inverse of SplitIntoHeads, whether or not that merged two axes."""
  return Fn(
    'MergeHeads', lambda x: merge(x.reshape(-1, n_heads, *x.shape[-2:]))
  )


@configurable
def PureLSHSelfAttentionWrapper(
  n_heads: int = 1,
  d_qk: int = 64,
  d_v: int = 64,
  causal: bool = False,
  masked: bool = False,
  output_dropout: float = 0.0,
  attention_dropout: float = 0.0,
  pure_lsh_implementation: Callable[..., Layer] | None = None,
  bias: bool = True,
  mode: str = 'train',
  num_weights: int = 3,
  sparsity: int = 16,
  weights_format: str = 'model',
  rotary_position_emb: bool = False,
  **pure_lsh_implementation_kwargs: Any,
) -> Layer:
  """Projections of width n_heads * d_qk around a PureLSHSelfAttention.

  With `num_weights=3` the shared queries are the mean of two projections. With
  `weights_format='sparse'` they are MultiplicativeConvCausalAttention's, and
  have biases whatever `bias` is, as in Trax.
  """
  if num_weights not in (2, 3):
    raise ValueError(f'num_weights is 2 or 3, not {num_weights}.')
  if weights_format not in ('model', 'sparse'):
    raise ValueError(
      f"weights_format is 'model' or 'sparse', not {weights_format!r}."
    )
  if rotary_position_emb:
    raise ValueError('rotary_position_emb is not implemented.')
  width, is_sparse = n_heads * d_qk, weights_format == 'sparse'
  if is_sparse and d_v != d_qk:
    raise ValueError(f"weights_format='sparse' needs d_v={d_v} to equal d_qk.")

  def project(name: str) -> Layer:
    if not is_sparse:
      n_units = n_heads * d_v if name == 'v' else width
      return Dense(n_units, use_bias=bias, axes=('embed', 'heads')).named(name)
    size, kernel = divide(width, sparsity), 1 if name == 'v' else 3
    return LocallyConvDense(sparsity, size, mode, kernel, 3).named(name)

  core = (pure_lsh_implementation or PureLSHSelfAttention)(
    n_heads=n_heads,
    d_qk=d_qk,
    d_v=d_v,
    causal=causal,
    masked=masked,
    mode=mode,
    output_dropout=output_dropout,
    attention_dropout=attention_dropout,
    **pure_lsh_implementation_kwargs,
  )
  projections = Branch(*map(project, 'qkv' if num_weights == 3 else 'qv'))
  output = Dense(width, use_bias=bias, axes=('heads', 'embed'))
  return Serial(
    FactoredDense(sparsity, width, width) if is_sparse else None,
    projections,
    Fn('Mean', lambda q, k: (q + k) / 2) if num_weights == 3 else None,
    Parallel(SplitIntoHeads(n_heads), SplitIntoHeads(n_heads)),
    core,
    MergeHeads(n_heads),
    None if is_sparse else output.named('output'),
    name='PureLSHSelfAttentionWrapper',
  )
