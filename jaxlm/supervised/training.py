"""Trax's path for these names."""

from jaxlm.training import EvalTask, Loop, TrainTask
