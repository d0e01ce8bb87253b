"""LSH attention without weights, and the wrapper that gives it projections.

The arguments are those of LSHSelfAttention.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.attention import patterns
from jaxlm.layers.attention.efficient import Buckets, Efficient, hashed
from jaxlm.layers.attention.heads import merge
from jaxlm.layers.basic import Dense, divide
from jaxlm.layers.combinators import Branch, Fn, Parallel, Serial
from jaxlm.layers.sparse.sparse_dense import FactoredDense, LocallyConvDense
from jaxlm.shapes import Tree


@configurable
class PureLSHSelfAttention(Efficient):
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
    self.pattern: Any = hashed(causal, *chunks, n_hashes, n_buckets, hash_seed)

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

  layer = Fn('SplitIntoHeads', split)
  layer.weight_settings = {'n_heads': n_heads}
  return layer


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
