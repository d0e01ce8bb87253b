"""A checkpoint of any format, as every importer gives it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import gin

from jaxlm import config, models  # noqa: F401  (Stored configs name them.)
from jaxlm import layers as tl
from jaxlm.checkpoints import Saved, runs
from jaxlm.core import binding
from jaxlm.importers import gin_text
from jaxlm.tokenizers import Tokenizer

# How a frozen matrix is held: in bfloat16, or in 8 bits with these input axes.
Holding = Literal['bfloat16'] | Sequence[int]


class Adapter(NamedTuple):
  """A change to a base model's weights.

  Attributes:
    base: The model that it changes.
    base_name: Its path, or its Hugging Face id.
    weights: Arrays by name. For a matrix w of the base, 'w.lora_a' and
      'w.lora_b' add `scale * a @ b` to it. Any other replaces the base's.
    scale: Of those products.
    held: The base's weights that were rounded for training, by name.
  """

  base: 'Source'
  base_name: str
  weights: Mapping[str, Any]
  scale: float
  held: Mapping[str, Holding] = {}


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
    trained_length: The tokens in its longest row of training, if known.
    hf_config: The config.json and generation_config.json that the model came
      with, by those names, for an export to repeat.
    adapter: If the checkpoint holds only an adapter, this opens it and its
      base. `read` then gives the merged weights.
    hf_type: The `model_type` of its folder, if transformers can load that.
  """

  describe: Callable[[], str]
  read: Callable[[], Saved]
  tokenizer: Tokenizer | None = None
  end_tokens: Sequence[int] | None = None
  vocab_size: int | None = None
  pretrained: bool = False
  control_codes: Sequence[int] = ()
  trained_length: int | None = None
  hf_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  adapter: Callable[[], Adapter] | None = None
  hf_type: str | None = None

  def weights(self, imports: Sequence[str] = ()) -> Saved:
    """`read()`, for a model that may differ from the one that is described.

    If the checkpoint does not record the settings that give its weights their
    meaning, they are those of the description, so that a change is refused.
    """
    saved = self.read()
    if saved.settings is None:
      with contextlib.suppress(ValueError):  # There may be no description.
        model = self.model_fn(imports)(mode='eval')
        return saved._replace(settings=binding.settings_of(model))
    return saved

  def model_fn(
    self, imports: Sequence[str] = (), bindings: Sequence[str] = ()
  ) -> Callable[..., tl.Layer]:
    """Builds the model for a `mode`, apart from the caller's own gin config."""
    tables = config.Tables()
    with config.using(tables):
      return config.under(tables, self.parse(imports, bindings))

  def parse(
    self, imports: Sequence[str], bindings: Sequence[str]
  ) -> Callable[..., tl.Layer]:
    """Parses the model into the active gin config, and gives its builder."""
    text = self.describe()
    config.replay(gin_text.making_way(text, bindings), imports)
    config.parse((), bindings)
    return config.with_vocab_size(config.bound_model(text), self.vocab_size)

  def model_settings(
    self, imports: Sequence[str] = (), bindings: Sequence[str] = ()
  ) -> dict[str, Any]:
    """Every gin binding that the model reads, its defaults included."""
    with config.isolated():
      model = self.parse(imports, bindings)(mode='train')
      read = config.settings(gin.operative_config_str())
      if config.settings(gin.config_str()).keys() - {config.MODEL, *read}:
        # A layer may read more when it runs.
        if signature := self.read().signature:
          stack = tl.Serial(model)  # It takes the top of a whole batch.
          stack.output_signature(signature)
        read = config.settings(gin.operative_config_str())
      config.require_used(bindings)
    return {config.MODEL: config.model_reference(self.describe()), **read}

  def length_limit(self, bindings: Sequence[str] = ()) -> int | None:
    """`trained_length`, unless `bindings` set a `max_len`, which asks for more.

    They may set it through a macro.
    """
    keys = config.bindings('\n'.join(bindings))
    if not keys or self.trained_length is None:
      return self.trained_length
    marked = self.describe() + '\n' + config.as_text(dict.fromkeys(keys, '?'))
    is_set = any(
      key.endswith('.max_len') and value == '?'
      for key, value in config.settings(marked).items()
    )
    return None if is_set else self.trained_length


def trained_length(run: runs.Run) -> int | None:
  """The tokens in the longest row that a run's weights were trained on.

  It is unknown for weights that came from elsewhere. For a run that does not
  record it, it is known if all rows had one length, and counts only if the run
  left `max_len` at its default: a length that was chosen stands.
  """
  manifest = run.manifest()
  if 'trained_length' in manifest or manifest.get('pretrained'):
    return manifest.get('trained_length')
  settings = config.settings(run.read_text('config.gin') or '')
  others = 'train.init_checkpoint', 'train.additional_train_tasks'
  is_chosen = any(key.endswith('.max_len') for key in manifest.get('bound', ()))
  if is_chosen or any(map(settings.get, others)):
    return None
  data = manifest.get('data', {})
  return (
    data.get('length')
    or data.get('shape', [None])[-1]
    or settings.get('byte_group_inputs.length')
  )
