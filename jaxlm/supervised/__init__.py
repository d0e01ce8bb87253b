"""Trax's import paths."""

from jaxlm.supervised import (
  callbacks,
  decoding,
  history,
  lr_schedules,
  trainer_lib,
  training,
)
from jaxlm.training import EvalTask, Loop, TrainTask
