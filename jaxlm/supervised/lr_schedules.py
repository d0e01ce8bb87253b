"""Trax's path for these names."""

from jaxlm.training.lr_schedules import (
  constant,
  cosine,
  multifactor,
  warmup,
  warmup_and_rsqrt_decay,
)
