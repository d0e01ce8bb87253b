"""Causal attention whose projections are sparse (Jaszczur et al., 2021)."""

import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.attention.dot_product import DotProductCausalAttention
from jaxlm.layers.attention.heads import head_size
from jaxlm.layers.basic import divide
from jaxlm.layers.combinators import Branch, Dup, Fn, Serial
from jaxlm.layers.sparse.sparse_dense import (
  FactoredDense,
  LocallyConnectedDense,
  LocallyConvDense,
)


@configurable
def ModularCausalAttention(
  d_feature: int,
  n_heads: int = 1,
  sparsity: int | None = None,
  dropout: float = 0.0,
  max_inference_length: int = 2048,
  kernel_size: int = 1,
  mode: str = 'train',
) -> Layer:
  """Projects `sparsity` slices of the features apart; by default, the heads."""
  head_size(d_feature, n_heads)
  n = n_heads if sparsity is None else sparsity

  def project(name: str) -> Layer:
    size = divide(d_feature, n)
    return LocallyConnectedDense(n, size, kernel_size).named(name)

  return Serial(
    Branch(*map(project, 'qkv')),
    DotProductCausalAttention(dropout, max_inference_length, mode, n_heads),
    project('output'),
    name='ModularCausalAttention',
  )


@configurable
def MultiplicativeConvCausalAttention(
  d_feature: int,
  n_heads: int = 1,
  sparsity: int | None = None,
  length_kernel_size: int = 3,
  dropout: float = 0.0,
  force_no_dropout: bool = False,
  max_inference_length: int = 2048,
  share_qk: bool = False,
  output_layer_type: str = 'none',
  v_concat_type: str = 'none',
  mode: str = 'train',
) -> Layer:
  """Makes q, k and v by small convolutions over one FactoredDense.

  Args:
    d_feature: The width of the input and the output.
    n_heads: The number of heads.
    sparsity: The number of modules; by default, `n_heads`.
    length_kernel_size: How many positions a convolution spans.
    dropout: The rate at which training drops attention weights.
    force_no_dropout: Overrides the rate that a model passes.
    max_inference_length: How many positions predict mode takes.
    share_qk: Whether the queries are also the keys.
    output_layer_type: 'none', 'mult', 'conv' or 'multconv'.
    v_concat_type: Whether v also sees the input: 'none', 'fixed' for module
      beside module, or 'original' for one vector after the other.
    mode: 'train', 'eval' or 'predict'.
  """
  for name, value, options in (
    ('output_layer_type', output_layer_type, 'none mult conv multconv'),
    ('v_concat_type', v_concat_type, 'none fixed original'),
  ):
    if value not in options.split():
      raise ValueError(f'{name} is one of {options.split()}, not {value!r}.')
  head_size(d_feature, n_heads)
  n = n_heads if sparsity is None else sparsity
  size = divide(d_feature, n)

  def conv(name: str, width: int) -> Layer:
    layer = LocallyConvDense(n, size, mode, width, length_kernel_size)
    return layer.named(name)

  def with_input(z: Array, x: Array) -> Array:
    if v_concat_type == 'none':
      return z
    shape = *x.shape[:2], n if v_concat_type == 'fixed' else 1, -1
    both = jnp.concatenate([z.reshape(shape), x.reshape(shape)], axis=-1)
    return both.reshape(*x.shape[:2], -1)

  queries_and_keys = (
    [[conv('q', 3), Dup()]] if share_qk else [conv('q', 3), conv('k', 3)]
  )
  join = Fn('WithInput', with_input)
  join.weight_settings = {'v_concat_type': v_concat_type}
  rate = 0.0 if force_no_dropout else dropout
  return Serial(
    Dup(),
    FactoredDense(n, d_feature, d_feature),  # z, x
    Branch(*queries_and_keys, [join, conv('v', 1)]),
    DotProductCausalAttention(rate, max_inference_length, mode, n_heads),
    [FactoredDense(n, d_feature, d_feature)] * ('mult' in output_layer_type),
    [conv('output', 3)] * ('conv' in output_layer_type),
    name='MultiplicativeConvCausalAttention',
  )
