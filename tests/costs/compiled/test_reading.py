"""Small compiled programs, whose bytes and kernels can be counted by hand."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import compiled as gpu

from jaxlm import costs

pytestmark = gpu.MARKS


def shaped(mesh, shape, dtype, *spec):
  place = NamedSharding(mesh, PartitionSpec(*spec))
  return jax.ShapeDtypeStruct(shape, dtype, sharding=place)


@pytest.mark.parametrize(
  ('device', 'n_devices'), [('a100', 2), ('h100', 8), ('h200', 16)]
)
def test_collectives_count_each_turn_of_their_loops(device, n_devices):
  mesh = costs.compile_only_mesh(device, 'data=-1', n_devices)
  assert len({x.process_index for x in mesh.devices.flat}) == 1 + n_devices // 9

  def inner(x, _):
    whole = jnp.sin(jax.lax.all_gather(x, 'data', tiled=True))
    return jax.lax.psum_scatter(whole, 'data', tiled=True), None

  def outer(x, _):
    x = jax.lax.scan(inner, x, length=3)[0]
    return x + jax.lax.psum(x.astype('float32'), 'data').astype(x.dtype), None

  split = PartitionSpec('data')
  f = jax.shard_map(
    lambda x: jax.lax.scan(outer, x, length=5)[0],
    mesh=mesh,
    in_specs=split,
    out_specs=split,
  )
  x = shaped(mesh, (1024, 256), 'bfloat16', 'data')
  compiled = costs.compile_trace(jax.jit(f).trace(x))
  assert costs.collective_bytes(compiled) == {
    'all-gather': 5 * 3 * 2 * x.size,
    'reduce-scatter': 5 * 3 * 2 * x.size,
    'all-reduce': 5 * 4 * x.size // n_devices,
  }
  assert costs.kernel_counts(compiled)['all-gather'] == 5 * 3


@pytest.mark.parametrize(('donated', 'n_arrays'), [((), 2), (0, 1)])
def test_a_fusion_is_one_kernel_and_donation_saves_a_buffer(donated, n_arrays):
  x = shaped(gpu.h100s(), (1024, 1024), 'float32')
  traced = jax.jit(lambda x: jnp.sin(x) + 1, donate_argnums=donated).trace(x)
  compiled = costs.compile_trace(traced)
  assert costs.kernel_counts(compiled) == {'fusion': 1}
  assert costs.compiled_bytes(compiled) == n_arrays * 4 * x.size


def test_compiling_again_meets_no_entry_in_the_cache():
  x = shaped(gpu.h100s(), (8,), 'float32')
  with warnings.catch_warnings(action='error'):
    for _ in range(2):
      costs.compile_trace(jax.jit(lambda x: x + 2).trace(x))


@pytest.mark.parametrize('n_rows', [1, 8])
@pytest.mark.parametrize(('dtype', 'n'), [('float32', 1), ('bfloat16', 0)])
def test_only_a_wide_weight_counts_as_converted(dtype, n, n_rows):
  def loop(w, x, n_steps):
    return jax.lax.fori_loop(0, n_steps, lambda _, x: x @ w.astype(x.dtype), x)

  mesh = gpu.h100s()
  traced = jax.jit(loop).trace(
    shaped(mesh, (256, 256), dtype),
    shaped(mesh, (n_rows, 256), 'bfloat16'),
    shaped(mesh, (), 'int32'),
  )
  assert len(gpu.weight_conversions(costs.compile_trace(traced))) == n
