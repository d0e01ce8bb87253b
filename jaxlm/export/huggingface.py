"""A folder that transformers loads, for models that are a GPT-2 or a Llama."""

import dataclasses
import inspect
import json
import logging
import pathlib
from typing import Any

import numpy as np
import tokenizers as library
from tokenizers import decoders, models, processors

from jaxlm import layers as tl
from jaxlm import tokenizers
from jaxlm.checkpoints import safetensors_file
from jaxlm.importers.decoder import Decoder
from jaxlm.importers.families import FAMILIES
from jaxlm.language_model import LanguageModel
from jaxlm.layers import files, tree

_log = logging.getLogger('jaxlm')


def write(lm: LanguageModel, folder: pathlib.Path) -> None:
  model = lm.model('eval')
  decoder, weights = _describe(model), tl.named(model)
  kind, config, theirs = _fit(decoder)
  places = [place.name for place in decoder.places()]
  if extra := [name for name in weights if name not in places]:
    raise _refusal(f'they have no place for {files.some(extra)}')

  layout, tensors = FAMILIES[kind].layout, {}
  for name, parts in layout.table(theirs).items():
    # A bias that only their model has is zero.
    arrays = [
      np.asarray(weights.get(part.name, np.zeros(part.shape)), np.float32)
      for part in parts
    ]
    whole = np.concatenate(arrays, axis=-1) if arrays[1:] else arrays[0]
    tensors[name] = whole.T if layout.flips(parts[0]) else whole
  safetensors_file.write_arrays(
    folder / 'model.safetensors', tensors, {'format': 'pt'}
  )

  ends = lm.end_tokens
  ids = {
    'bos_token_id': 0 if lm.has_start_token else None,
    'eos_token_id': ends[0] if len(ends) == 1 else ends or None,
  }
  _write_json(folder / 'config.json', config | ids | {'dtype': 'float32'})
  vocab_size = lm.tokenizer.vocab_size if lm.tokenizer else decoder.vocab_size
  padding = list(range(vocab_size, decoder.vocab_size))
  _write_json(
    folder / 'generation_config.json',
    ids | {'suppress_tokens': padding or None},
  )
  _write_tokenizer(lm, folder)


def _refusal(reason: str) -> ValueError:
  return ValueError(
    f'This model fits neither GPT-2 nor Llama: {reason}. The savedmodel and '
    'stablehlo formats take any model.'
  )


def _describe(model: tl.Layer) -> Decoder:
  given = getattr(model, 'decoder_arguments', None)
  if given is None:
    raise _refusal(
      "it is not a DecoderLM (Trax's Transformers have a bias on their logits, "
      'and its other models have other layers)'
    )
  for key in ('window', 'qk_norm'):
    if given[key]:
      raise _refusal(f'it has {key}={given[key]}')
  if inspect.unwrap(given['attention']) is not inspect.unwrap(
    tl.CausalAttention
  ):
    raise _refusal('its attention is not CausalAttention')
  # Gin gave these their arguments, so only the layers themselves know them.
  norms = {
    (type(layer.module).__name__, layer.module.epsilon)
    for kind in (tl.LayerNorm, tl.RMSNorm)
    for layer in tree.find(model, kind)
    if layer.weight_axes and type(layer.module).__name__ == layer.name
  }
  if len(norms) != 1:
    raise _refusal('its norms are not a plain LayerNorm or RMSNorm')
  [(norm, epsilon)] = norms
  activation = inspect.unwrap(given['ff_activation'])
  name = getattr(activation, '__name__', '')
  is_ours = inspect.unwrap(getattr(tl, name, tl.Layer)) is activation
  rotary = next(iter(tree.find(model, tl.Rotary)), None)
  ff_bias, d_model, n_heads = map(given.get, ('ff_bias', 'd_model', 'n_heads'))
  values = given | {
    'd_ff': given['d_ff'] or 4 * d_model,
    'n_kv_heads': given['n_kv_heads'] or n_heads,
    'd_head': given['d_head'] or d_model // n_heads,
    'ff_bias': given['use_bias'] if ff_bias is None else ff_bias,
    'ff_activation': name if is_ours else repr(activation),
    'norm': norm,
    'epsilon': epsilon,
    'rotary_base': rotary and rotary.base,
    'rotary_scaling': rotary and rotary.scaling,
  }
  return Decoder(
    **{f.name: values[f.name] for f in dataclasses.fields(Decoder)}
  )


def _fit(decoder: Decoder) -> tuple[str, dict[str, Any], Decoder]:
  """The family whose config, when it is read back, describes the same model."""
  reasons = []
  for kind, title in (('gpt2', 'GPT-2'), ('llama', 'Llama')):
    config = {'model_type': kind, **FAMILIES[kind].write(decoder)}
    theirs = FAMILIES[kind].read(config)
    differences = [
      f'{key}={value!r}'
      for key, value in vars(decoder).items()
      if value != getattr(theirs, key)
      and not (key in ('use_bias', 'ff_bias') and not value)
      and not key.startswith('rotary' if kind == 'gpt2' else ' ')
    ]
    if not differences:
      return kind, config, theirs
    reasons.append(f'{title} cannot have {", ".join(differences)}')
  raise _refusal('; '.join(reasons))


def _write_json(path: pathlib.Path, fields: dict[str, Any]) -> None:
  path.write_text(json.dumps(fields, indent=2) + '\n', 'utf-8')


def _write_tokenizer(lm: LanguageModel, folder: pathlib.Path) -> None:
  prefix = [0] * lm.has_start_token
  match own := lm.tokenizer:
    case tokenizers.HuggingFaceTokenizer():
      tokenizer = library.Tokenizer.from_str(own.definition)
      prefix += own.prefix
    case tokenizers.ByteTokenizer():
      # With no other tokens, every character falls back to its bytes.
      vocab = {f'<0x{byte:02X}>': byte for byte in range(256)}
      tokenizer = library.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
      tokenizer.decoder = decoders.ByteFallback()
    case tokenizers.CharTokenizer():
      vocab = {own.decode([i]): i for i in range(own.vocab_size)}
      tokenizer = library.Tokenizer(models.BPE(vocab, []))
      tokenizer.decoder = decoders.Fuse()
    case _:
      if own is not None:
        _log.warning(
          'A %s tokenizer has no form for transformers, so the folder has '
          'none; give the model ids.',
          own.kind,
        )
      return
  marks = {f'start_{i}': i for i in prefix}
  tokenizer.post_processor = processors.TemplateProcessing(
    single=[*(f'start_{i}' for i in prefix), '$A'],
    special_tokens=[
      {'id': mark, 'ids': [i], 'tokens': [tokenizer.id_to_token(i)]}
      for mark, i in marks.items()
    ],
  )
  tokenizer.save(str(folder / tokenizers.FILE))
  # The family's own class would rebuild the tokenizer in its own way.
  config = {'tokenizer_class': 'PreTrainedTokenizerFast'}
  added = tokenizer.get_added_tokens_decoder()
  for end in filter(added.__contains__, lm.end_tokens[:1]):
    config['eos_token'] = added[end].content
  _write_json(folder / 'tokenizer_config.json', config)
