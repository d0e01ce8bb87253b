"""Trax's path for these names."""

from jaxlm.decoding import (
  autoregressive_sample,
  autoregressive_sample_stream,
  beam_search,
)
