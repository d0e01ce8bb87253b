"""Accelerators, by their makers' data sheets."""

from typing import Any, NamedTuple

from jax.sharding import AbstractDevice
from jaxlib import xla_client

GIB = 2**30
_USABLE = 0.9  # Of a device's memory; the runtime and the program need some.


class Device(NamedTuple):
  """One accelerator chip.

  Attributes:
    abstract: Stands for it in an AbstractMesh, with the kind that JAX reports.
    memory: Its memory, in bytes.
    flops: Its peak FLOPs a second, for dense bfloat16 matrix products.
  """

  abstract: AbstractDevice
  memory: int
  flops: float

  @property
  def usable_fraction(self) -> float:
    """The share of its memory that the installed JAX lets a program use.

    On a GPU, XLA_CLIENT_MEM_FRACTION sets it. Otherwise JAX reserves 75%, which
    is the limit in JAX 0.10, and only the start of a pool that grows in 0.12.
    """
    if self.abstract.platform != 'gpu':
      return _USABLE
    options: Any = xla_client.generate_pjrt_gpu_plugin_options()
    grows = options.get('memory_fraction_policy', '').endswith('+')
    return options.get('memory_fraction', _USABLE if grows else 0.75)


DEVICES = {
  'tpu-v4': Device(AbstractDevice('TPU v4', 2, 'tpu'), 32 * GIB, 275e12),
  'tpu-v5e': Device(AbstractDevice('TPU v5 lite', 1, 'tpu'), 16 * GIB, 197e12),
  'tpu-v5p': Device(AbstractDevice('TPU v5', 2, 'tpu'), 95 * GIB, 459e12),
  'tpu-v6e': Device(AbstractDevice('TPU v6 lite', 1, 'tpu'), 32 * GIB, 918e12),
  'a100': Device(
    AbstractDevice('NVIDIA A100-SXM4-80GB', None, 'gpu'), 80 * GIB, 312e12
  ),
  'h100': Device(
    AbstractDevice('NVIDIA H100 80GB HBM3', None, 'gpu'), 80 * GIB, 989e12
  ),
  'h200': Device(AbstractDevice('NVIDIA H200', None, 'gpu'), 140 * GIB, 989e12),
}


def peak_flops(kind: str) -> float | None:
  """The peak bfloat16 FLOPs a second of a `device_kind`, if it is listed."""
  peaks = {d.abstract.device_kind: d.flops for d in DEVICES.values()}
  return (peaks | {'TPU v5p': peaks['TPU v5']}).get(kind)
