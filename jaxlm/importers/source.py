"""What every importer gives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin

from jaxlm import config, models  # noqa: F401  (Stored configs name them.)
from jaxlm import layers as tl
from jaxlm.checkpoints import Saved
from jaxlm.tokenizers import Tokenizer


@dataclasses.dataclass
class Source:
  """A checkpoint, with whatever its folder says of the model.

  Attributes:
    describe: Gives gin text that binds `train.model`, or raises why it cannot.
    read: Gives the weights. They may be `Stored`, and so not yet in memory.
    tokenizer: The model's own, or the one that the user gave in its place.
    end_tokens: The ids with which the model ends a text.
    vocab_size: The value of `@tokenizer_vocab_size()`.
    pretrained: Whether the model is from another framework's checkpoint.
    control_codes: The ids that opened its rows in training.
  """

  describe: Callable[[], str]
  read: Callable[[], Saved]
  tokenizer: Tokenizer | None = None
  end_tokens: Sequence[int] | None = None
  vocab_size: int | None = None
  pretrained: bool = False
  control_codes: Sequence[int] = ()

  def model_fn(
    self, imports: Sequence[str] = (), bindings: Sequence[str] = ()
  ) -> Callable[..., tl.Layer]:
    """Builds the model for a `mode`, apart from the caller's own gin config."""

    def build(mode: str) -> tl.Layer:
      with config.isolated():
        return self._build(mode, imports, bindings)

    return build

  def model_settings(
    self, imports: Sequence[str] = (), bindings: Sequence[str] = ()
  ) -> dict[str, Any]:
    """Every gin binding that the model reads, its defaults included."""
    with config.isolated():
      self._build('train', imports, bindings)
      read = config.settings(gin.operative_config_str())
    return {config.MODEL: config.model_reference(self.describe()), **read}

  def _build(
    self, mode: str, imports: Sequence[str], bindings: Sequence[str]
  ) -> tl.Layer:
    text = self.describe()
    config.replay(text, imports)
    config.parse((), bindings)
    build = config.with_vocab_size(config.bound_model(text), self.vocab_size)
    model = build(mode=mode)
    config.require_used(bindings)
    return model
