"""What jaxlm needs to know of one `model_type`, to import and to export it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxlm import config as gin_config
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import DECODER, Arguments, ModelKind

# Options of any family, and the only value of each that jaxlm implements.
_OPTIONS: dict[str, Any] = {
  'add_cross_attention': False,
  'attention_chunk_size': None,
  'is_causal': True,
  'is_encoder_decoder': False,
  'per_layer_config': {},
  'pruned_heads': {},
  'quantization_config': None,
  'transformers_weights': None,
}
# What a multimodal config says for its text model too.
_OF_THE_WHOLE = (*_OPTIONS, 'tie_word_embeddings', 'eos_token_id')


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
  """A family of models in transformers: a config function and a name table.

  Attributes:
    title: What messages call it.
    architecture: Its class in transformers.
    prefix: Begins tensors' names, unless the model was saved without its head.
    names: The tensor that holds each weight: a table, or a function from what
      `read_config` gives to one.
    read_config: Gives the model's arguments for a config.json. It raises a
      ValueError that names any option that jaxlm does not implement.
    write_config: Gives the config.json nearest to a description, or is None if
      the family is not exported. It checks nothing: an export reads the result
      back, and refuses a model that differs from what it gets.
    model: The model that it builds, by default DecoderLM.
    embedding_copies: Tensors that may repeat the embedding table.
    ties_by_tensors: Whether the head is tied unless a checkpoint has one that
      differs from the embedding, whatever its config says.
    defaults: The values of keys that a config lacks, where they differ from
      those that `read_config` assumes. A null is not replaced.
    multimodal_type: The `model_type` of a folder that has this model as its
      `text_config`. The table leaves out the tensors of the other parts.
    aliases: Other names that the config may have for a key, and which come
      before that key: {other name: key}.
    alternative_keys: Keys that say in another way what `write_config` does. An
      export that rewrites an imported config drops them, and the aliases.
    required_keys: Keys of `write_config` that an export adds even to an
      imported config that it otherwise repeats.
    dropout_keys: The config's rates: {key: 'dropout' or 'attention_dropout'}.
      An import ignores them, and an export writes them.
  """

  title: str
  architecture: str
  prefix: str
  names: NameTable | Callable[[Arguments], NameTable]
  read_config: Callable[[ConfigReader], Arguments]
  write_config: Callable[[Any], dict[str, Any]] | None = None
  model: ModelKind = DECODER
  embedding_copies: Collection[str] = ()
  ties_by_tensors: bool = False
  defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  multimodal_type: str | None = None
  aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
  alternative_keys: Collection[str] = ()
  required_keys: Collection[str] = ()
  dropout_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)

  def read(self, config: Mapping[str, Any]) -> Arguments:
    """The model's arguments for the contents of a config.json."""
    aliased = {key: config[x] for x, key in self.aliases.items() if x in config}
    reader = ConfigReader({**self.defaults, **config, **aliased})
    has_source = self.model.n_inputs > 1
    reader.require(**_OPTIONS | {'is_encoder_decoder': has_source})
    with gin_config.isolated():  # The caller's bindings are not the model's.
      return self.read_config(reader)

  def table(self, arguments: Arguments) -> NameTable:
    """The name table for the model that has these arguments."""
    return self.names(arguments) if callable(self.names) else self.names


def text_config(config: Mapping[str, Any], model_type: str) -> dict[str, Any]:
  """The config.json that a multimodal model's text model would have alone."""
  outer = {key: config[key] for key in _OF_THE_WHOLE if key in config}
  own = ConfigReader(config).section('text_config')
  return own | outer | {'model_type': model_type}
