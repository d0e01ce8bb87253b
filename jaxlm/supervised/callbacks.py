"""Trax's path for these names."""

from jaxlm.training import TrainingStepCallback
