"""Products are right in whatever layout the compiler is asked for."""

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support.arrays import assert_close, floats, ready
from support.training import MIXED

from jaxlm import layers as tl
from jaxlm import sharding


class Down(tl.Layer):
  def init_weights_and_state(self, input_signature):
    self.weight_axes = {'kernel': ('mlp', 'embed')}
    self.weights = floats(8, 8)

  def forward(self, x):
    return x @ self.weights


@pytest.mark.parametrize('is_backward', [False, True])
def test_rows_keep_their_order_on_a_mesh_of_three_axes(is_backward):
  x, mesh = floats(4, 8, seed=1), sharding.make_mesh(MIXED)
  layer = ready(tl.Dense(8, use_bias=False) if is_backward else Down(), x)
  expected = x @ (layer.weights.T if is_backward else layer.weights)

  def product(x, weights):
    y, pull = jax.vjp(lambda x: layer.pure_fn(x, weights, (), None)[0], x)
    return pull(x)[0] if is_backward else y

  tl.place(layer, mesh)
  split = NamedSharding(mesh, PartitionSpec(('data', 'fsdp'), 'model'))
  compiled = jax.jit(product, out_shardings=split)
  assert_close(compiled(jax.device_put(x, split), layer.weights), expected)
