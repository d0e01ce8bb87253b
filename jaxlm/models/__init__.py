"""Models: functions of a `mode` that return layers."""

from jaxlm.models.decoder_lm import DecoderLM
from jaxlm.models.mlp import MLP
from jaxlm.models.transformer import (
  Transformer,
  TransformerDecoder,
  TransformerEncoder,
  TransformerLM,
)
