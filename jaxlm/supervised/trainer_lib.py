"""Trax's path for these names."""

from jaxlm.training.trainer_lib import named_stream, train
