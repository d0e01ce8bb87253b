"""Prefill, steps, sampling and search, for any model built in predict mode."""

from jaxlm.decoding.beams import Beam
from jaxlm.decoding.engine import Engine
from jaxlm.decoding.generation import Generator
from jaxlm.decoding.requests import Completion, Request, Token
from jaxlm.decoding.samplers import (
  autoregressive_sample,
  autoregressive_sample_stream,
  beam_search,
)
from jaxlm.decoding.sampling import Sampling
from jaxlm.decoding.session import PrefixCache
