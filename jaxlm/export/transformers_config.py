"""config.json and generation_config.json for an export to transformers."""

from collections.abc import Mapping
from typing import Any

from jaxlm.decoding import checks
from jaxlm.importers import families
from jaxlm.importers.decoder import Decoder
from jaxlm.language_model import LanguageModel
from jaxlm.tokenizers import transformers_files

# They describe the source's files, or code that came with them.
_OF_THE_SOURCE = ('_name_or_path', 'auto_map', 'torch_dtype')
_IDS = ('bos_token_id', 'eos_token_id', 'pad_token_id')
# For each family, its rates and the arguments of DecoderLM that they stand for.
_DROPOUT = {
  'gpt2': {
    'embd_pdrop': 'dropout',
    'resid_pdrop': 'dropout',
    'attn_pdrop': 'attention_dropout',
  },
  'llama': {'attention_dropout': 'attention_dropout'},
}


def files(
  lm: LanguageModel, kind: str, decoder: Decoder, arguments: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
  """The two files by name: an imported model's own, but for what has changed.

  Args:
    lm: The model.
    kind: The `model_type` that it fits.
    decoder: What the config is to describe.
    arguments: Those that its DecoderLM was built with.
  """
  family, source = families.FAMILIES[kind], lm.hf_config
  config = dict(source.get('config.json', {}))
  if config.get('model_type') != kind:
    source, config = {}, {'model_type': kind}
  if not source or family.read(config) != decoder:
    config = family.others(config) | family.write(decoder)
    config.pop('n_ctx', None)
  config = {k: v for k, v in config.items() if k not in _OF_THE_SOURCE}
  config |= {'architectures': [family.architecture], 'dtype': 'float32'}
  if kind == 'gpt2':  # llama.cpp's converter takes the context from it.
    config.setdefault('n_ctx', decoder.max_len)
  # An import has no dropout until a binding asks for some.
  config |= {
    key: arguments[own]
    for key, own in _DROPOUT[kind].items()
    if arguments[own] or not source
  }

  ids: dict[str, Any] = {}
  if lm.has_start_token or not source:
    start = lm.tokenizer.start_token if lm.tokenizer else None
    ids['bos_token_id'] = 0 if lm.has_start_token else start
  ends, size = list(lm.end_tokens), decoder.vocab_size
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
