"""config.json and generation_config.json for an export to transformers."""

from typing import Any

from jaxlm.decoding import checks
from jaxlm.export import tokenizer
from jaxlm.export.transformers_family import Fit
from jaxlm.inference.language_model import LanguageModel
from jaxlm.tokenizers import transformers_files

# They describe the source's files, or code that came with them.
_OF_THE_SOURCE = ('_name_or_path', 'auto_map', 'torch_dtype')
_IDS = (
  'bos_token_id',
  'eos_token_id',
  'pad_token_id',
  'decoder_start_token_id',
)


def files(lm: LanguageModel, fit: Fit) -> dict[str, dict[str, Any]]:
  """The two files by name: an imported model's own, but for what has changed.

  Args:
    lm: The model.
    fit: Its family, and the config that describes it there.
  """
  family, source = fit.family, lm.hf_config
  config = dict(source.get('config.json', {}))
  if config.get('model_type') != fit.model_type:
    source, config = {}, {'model_type': fit.model_type}
  if not source or family.read(config) != family.read(fit.config):
    stale = {*family.aliases, *family.alternative_keys}
    config = {k: v for k, v in config.items() if k not in stale} | fit.config
  config = {k: v for k, v in config.items() if k not in _OF_THE_SOURCE}
  config |= {'architectures': [family.architecture], 'dtype': 'float32'}
  for key in family.required_keys:
    config.setdefault(key, fit.config[key])
  rates = {
    'dropout': fit.ours.dropout,
    'attention_dropout': fit.ours.attention_dropout,
  }
  # An import has no dropout until a binding asks for some.
  config |= {
    key: rates[own]
    for key, own in family.dropout_keys.items()
    if rates[own] or not source
  }

  ids: dict[str, Any] = {}
  if (opening := tokenizer.opening(lm)) or not source:
    start = lm.tokenizer.start_token if lm.tokenizer else None
    ids['bos_token_id'] = opening[0] if opening else start
  ends, size = list(lm.end_tokens), fit.ours.vocab_size
  known = transformers_files.token_ids(source, 'eos_token_id', size)
  if not source or ends != (known or []):
    ids['eos_token_id'] = ends[0] if len(ends) == 1 else ends or None
  implied = {key: config[key] for key in _IDS if key in config}
  generation = source.get('generation_config.json', implied) | ids
  came_together = source and lm.tokenizer and lm.tokenizer.conventions.config
  padding = checks.unknown_ids(lm.tokenizer, size, ends)
  if padding and not came_together:
    banned = generation.get('suppress_tokens') or ()
    generation['suppress_tokens'] = sorted({*banned, *padding})
  return {'config.json': config | ids, 'generation_config.json': generation}
