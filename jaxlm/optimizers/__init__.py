"""Optimizers under Trax's names, and the trainer that applies them."""

from jaxlm import aliases
from jaxlm.optimizers.adafactor import Adafactor
from jaxlm.optimizers.muon import Muon
from jaxlm.optimizers.optimizer import Chain, Optax, Optimizer
from jaxlm.optimizers.sm3 import SM3, MomentumType
from jaxlm.optimizers.standard import (
  SGD,
  Adagrad,
  Adam,
  AdamW,
  Momentum,
  RMSProp,
)
from jaxlm.optimizers.trainers.blocks import (
  extract_reversible_blocks,
  init_reversible_blocks,
)
from jaxlm.optimizers.trainers.layerwise import ReversibleSerialTrainer
from jaxlm.optimizers.trainers.whole_model import Trainer

aliases.add(
  __name__,
  'adam base momentum rms_prop trainer',
)
