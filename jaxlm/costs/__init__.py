"""What a step costs, by its trace or the compiler, and what a device offers."""

from jaxlm.costs.compiling import (
  compile_only_devices,
  compile_only_mesh,
  compile_trace,
)
from jaxlm.costs.devices import DEVICES, Device, peak_flops
from jaxlm.costs.flops import CONVENTION, training_flops
from jaxlm.costs.hlo import (
  COLLECTIVES,
  collective_bytes,
  compiled_bytes,
  instructions,
  kernel_counts,
)
from jaxlm.costs.memory import bytes_per_device, scratch_bytes
