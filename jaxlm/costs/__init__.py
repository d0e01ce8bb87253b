"""What a step costs, read from its trace, and what a device offers."""

from jaxlm.costs.devices import DEVICES, Device, peak_flops
from jaxlm.costs.flops import CONVENTION, training_flops
from jaxlm.costs.memory import bytes_per_device, scratch_bytes
