"""GPUs that compile a program and cannot run it, on a machine that has none.

They need `jax[cuda13]`, and no driver. The compiler cannot time kernels without
a card, so a real one may choose other kernels for matrix products.
"""

import functools
import math
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxlm import sharding
from jaxlm.costs.devices import DEVICES

_PER_HOST = 8
# The fields of XLA's GpuDeviceInfoProto, as each card reports them.
_COMMON = {
  'threads_per_warp': 32,
  'threads_per_block_limit': 1024,
  'threads_per_core_limit': 2048,
  'registers_per_core_limit': 65536,
  'registers_per_block_limit': 65536,
  'shared_memory_per_block': 49152,
  'block_dim_limit_x': 2**31 - 1,
  'block_dim_limit_y': 65535,
  'block_dim_limit_z': 65535,
  'dnn_version': '"9.19.0"',
  'runtime_version': '"13.0.0"',
  'driver_version': '"13.0.0"',
}
_HOPPER = {
  'cuda_compute_capability': '{major: 9}',
  'core_count': 132,
  'fpus_per_core': 128,
  'clock_rate_ghz': 1.98,
  'shared_memory_per_block_optin': 232448,
  'shared_memory_per_core': 233472,
  'l2_cache_size': 50 * 2**20,
}
_CARDS: dict[str, dict[str, Any]] = {
  'a100': {
    'cuda_compute_capability': '{major: 8}',
    'core_count': 108,
    'fpus_per_core': 64,
    'clock_rate_ghz': 1.41,
    'shared_memory_per_block_optin': 166912,
    'shared_memory_per_core': 167936,
    'l2_cache_size': 40 * 2**20,
    'memory_bandwidth': 2_039_040_000_000,
  },
  'h100': _HOPPER | {'memory_bandwidth': 3_352_320_000_000},
  'h200': _HOPPER | {'memory_bandwidth': 4_800_000_000_000},
}


@functools.cache
def compile_only_devices(device: str, n_devices: int = 1) -> tuple[Any, ...]:
  """Devices for which JAX compiles as it would for real ones, 8 to a host.

  Args:
    device: 'a100', 'h100' or 'h200'.
    n_devices: How many.

  Raises:
    ValueError: For any other kind of device.
    ImportError: If JAX has not loaded its CUDA plugin.
  """
  if device not in _CARDS:
    raise ValueError(
      f'Compiling without the device works for {", ".join(_CARDS)}, and not '
      f'for {device!r}. The estimate needs no compiler.'
    )
  card = DEVICES[device]
  fields = _COMMON | _CARDS[device] | {'device_memory_size': card.memory}
  info = ' '.join(f'{name}: {value}' for name, value in fields.items())
  target = (
    f'platform_name: "CUDA" gpu_device_info {{{info}}} '
    f'device_description_str: "{card.abstract.device_kind}"'
  )
  n_hosts = math.ceil(n_devices / _PER_HOST)
  layout = f'{n_hosts}x1x{min(n_devices, _PER_HOST)}'
  # The plugin otherwise asks the driver for its version, and gives up.
  os.environ.setdefault('JAX_SKIP_CUDA_CONSTRAINTS_CHECK', '1')
  try:
    topology = topologies.get_topology_desc(
      device, 'cuda', target_config=target, topology=layout
    )
  except NotImplementedError:
    raise ImportError(
      "Compiling for a GPU needs JAX's CUDA plugin, which is for Linux: "
      "pip install 'jaxlm[cuda]'. If it is installed and there is no GPU, "
      'start Python with JAX_PLATFORMS=cpu.'
    ) from None
  return tuple(topology.devices[:n_devices])


def compile_only_mesh(
  device: str, mesh: sharding.MeshLike = None, n_devices: int | None = None
) -> Mesh:
  """`sharding.make_mesh` for `compile_only_devices`; by default, one device.

  Give it to a trainer, or shard `jax.ShapeDtypeStruct`s over it, and give the
  trace to `compile_trace`. No array can be put on it.
  """
  sizes = sharding.abstract_mesh(mesh, DEVICES[device].abstract, n_devices)
  devices = np.reshape(
    compile_only_devices(device, sizes.size), sizes.axis_sizes
  )
  return Mesh(devices, sizes.axis_names, sizes.axis_types)


def compile_trace(
  traced: jax.stages.Traced, **options: Any
) -> jax.stages.Compiled:
  """Compiles a trace on a `compile_only_mesh`, with any more XLA `options`.

  It stores nothing in the persistent cache. JAX could not read the entry back
  without a card, and would warn that it is damaged.
  """
  setting = 'jax_persistent_cache_min_compile_time_secs'
  usual = getattr(jax.config, setting)
  jax.config.update(setting, math.inf)
  try:
    return traced.lower().compile(options)
  finally:
    jax.config.update(setting, usual)
