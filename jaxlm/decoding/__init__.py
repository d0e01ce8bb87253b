"""Prefill, steps and sampling, for any model built in predict mode."""

from jaxlm.decoding.generation import Generator
from jaxlm.decoding.samplers import (
  autoregressive_sample,
  autoregressive_sample_stream,
)
from jaxlm.decoding.sampling import Sampling
