"""Models: functions of a `mode` that return layers."""

from jaxlm import aliases
from jaxlm.models.configurable import (
  ConfigurableTransformer,
  ConfigurableTransformerLM,
)
from jaxlm.models.decoder_lm import DecoderLM
from jaxlm.models.decoder_spec import BlockSpec, DecoderSpec
from jaxlm.models.layer_spec import LayerSpec, with_settings
from jaxlm.models.llaminate import Llaminate
from jaxlm.models.mlp import MLP, FrameStackMLP
from jaxlm.models.reformer import Reformer, ReformerLM
from jaxlm.models.rnn import GRULM, RNNLM
from jaxlm.models.t5 import T5
from jaxlm.models.terraformer import ConfigurableTerraformer, Reformer2
from jaxlm.models.transformer import (
  Transformer,
  TransformerDecoder,
  TransformerEncoder,
  TransformerLM,
)

aliases.add(
  __name__,
  'atari_cnn reformer reformer.reformer research '
  'research.configurable_transformer research.terraformer',
)
