"""What the hardware offers: its kind, its precision and compiler settings."""

import functools
import os
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import psutil

from jaxlm.kernels.precision import tensorfloat32
from jaxlm.sharding.meshes import AnyMesh

# XLA's options for each kind of program. Each must exist in every JAX that is
# supported, since an unknown one is an error.
OPTIONS: dict[str, dict[str, Any]] = {
  # XLA otherwise leaves half of each AVX-512 register unused.
  'cpu': {'xla_cpu_prefer_vector_width': 512},
  'gpu': {},
  # It runs collectives while other kernels compute. By itself XLA does so only
  # from Hopper on, and only for some kinds of collective.
  'several gpus': {'xla_gpu_enable_latency_hiding_scheduler': True},
  # It adds in a fixed order, and picks no kernel by timing it.
  'deterministic gpu': {
    'xla_gpu_exclude_nondeterministic_ops': True,
    'xla_gpu_autotune_level': 0,
  },
}

# device_put may share buffers even when told not to.
copy = jax.jit(functools.partial(jax.tree.map, jnp.copy))


def _device(arrays: Any) -> Any:
  """The device that arrays are traced for, which this machine may lack."""
  meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
  devices = (mesh.abstract_device for mesh in meshes if not mesh.empty)
  return next(filter(None, devices), None) or jax.devices()[0]


def platform(arrays: Any) -> str:
  """'cpu', 'gpu' or 'tpu': where a pytree of arrays will be computed."""
  return _device(arrays).platform


def device_kind(arrays: Any) -> str:
  """The model of the device for a pytree of arrays, such as 'NVIDIA H200'."""
  return _device(arrays).device_kind


@functools.cache
def _cpu_has_bfloat16() -> bool:
  info = pathlib.Path('/proc/cpuinfo')
  return info.exists() and 'avx512_bf16' in info.read_text()


def has_bfloat16() -> bool:
  """Whether bfloat16 products are native here, and so faster than float32."""
  is_cpu = jax.devices()[0].platform == 'cpu'
  return _cpu_has_bfloat16() if is_cpu else is_at_least(8)


def is_at_least(major: int) -> bool:
  """False if this machine has an older GPU; 8 is Ampere, and 9 is Hopper."""
  capability = str(getattr(jax.devices()[0], 'compute_capability', ''))
  own = re.fullmatch(r'(\d+)\.\d+', capability)
  return own is None or int(own[1]) >= major


def compute_dtype(name: Any) -> Any:
  """Resolves 'float32', 'tensorfloat32', 'bfloat16' or 'auto'.

  For 'float32' it gives None, which keeps each array's own dtype.
  """
  if name == 'auto':
    name = 'bfloat16' if has_bfloat16() else 'float32'
  if name in ('float32', jnp.float32):
    return None
  if name in ('tensorfloat32', tensorfloat32):
    return tensorfloat32
  if name in ('bfloat16', jnp.bfloat16):
    return jnp.bfloat16
  raise ValueError(
    "The compute dtype is 'float32', 'tensorfloat32', 'bfloat16' or 'auto', "
    f'not {name!r}.'
  )


def require_host_memory(n_bytes: int, what: str) -> None:
  """Raises if so many more bytes would have the system kill the process."""
  there = psutil.virtual_memory().total - psutil.Process().memory_info().rss
  if n_bytes > there:
    raise ValueError(
      f'{what} needs {n_bytes / 2**30:,.1f} GiB, and this machine has '
      f'{there / 2**30:,.1f} left. Make the model smaller, or use a mesh.'
    )


def compiler_options(
  mesh: AnyMesh | None = None, deterministic: bool = False
) -> dict[str, Any]:
  """XLA's options for a program, less those that XLA_FLAGS sets.

  Args:
    mesh: The program's devices; by default, one of this machine's.
    deterministic: Whether a GPU gives the same bits in every process, as a CPU
      and a TPU always do.
  """
  device = mesh.abstract_mesh.abstract_device if mesh else None
  kind = device.platform if device else jax.default_backend()
  options = dict(OPTIONS.get(kind, {}))
  if kind == 'gpu' and mesh and mesh.size > 1:
    options |= OPTIONS['several gpus']
  if kind == 'gpu' and deterministic:
    options |= OPTIONS['deterministic gpu']
  flags = re.findall(r'--(\w+)', os.environ.get('XLA_FLAGS', ''))
  return {name: x for name, x in options.items() if name not in flags}


def jit(
  function: Callable[..., Any],
  deterministic: bool = False,
  mesh: AnyMesh | None = None,
  **options: Any,
) -> Any:
  """`jax.jit` for a whole program, with the `compiler_options` that suit it."""
  settings = compiler_options(mesh, deterministic)
  return jax.jit(function, compiler_options=settings, **options)


def in_one_piece(f: Callable[..., Any], *args: Any) -> Any:
  """`f(*args)`, which the compiler may not interleave with other work.

  Its temporary arrays are then gone before the next piece makes its own.
  """
  if platform(args) != 'cpu':
    return jax.lax.optimization_barrier(f(*jax.lax.optimization_barrier(args)))
  # The CPU's scheduler looks through barriers, but not into a branch.
  f = jax.jit(functools.partial(f))
  shapes = f.eval_shape(*args)
  always = jax.lax.optimization_barrier(jnp.array(True))
  return jax.lax.cond(
    always, f, lambda *_: optax.tree.zeros_like(shapes), *args
  )
