"""A folder that transformers loads, for models that are a GPT-2 or a Llama."""

import dataclasses
import inspect
import json
import pathlib
from typing import Any

import numpy as np

from jaxlm import layers as tl
from jaxlm.checkpoints import safetensors_file
from jaxlm.decoding import checks
from jaxlm.export import tokenizer
from jaxlm.importers.decoder import Decoder
from jaxlm.importers.families import FAMILIES
from jaxlm.language_model import LanguageModel
from jaxlm.layers import tree


def write(lm: LanguageModel, folder: pathlib.Path) -> None:
  if lm.dtype is not None or lm.quantize:  # Its weights may have been rounded.
    raise ValueError(
      'The hf format is float32; load the model with that dtype, and do not '
      'quantize it.'
    )
  model = lm.model('eval')
  decoder, weights = _describe(model), tl.named(model)
  kind, config, theirs = _fit(decoder)
  places = [place.name for place in decoder.places()]
  if extra := [name for name in weights if name not in places]:
    raise _refusal(f'they have no place for {tree.some(extra)}')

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
  padding = checks.unknown_ids(lm.tokenizer, decoder.vocab_size, ends)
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
  if not tree.is_built_in(model):
    raise _refusal('it has layers of your own')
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
  if len(norms) != 1 or not isinstance(
    given['norm'](), tl.LayerNorm | tl.RMSNorm
  ):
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
    # A zero bias does for none, and `positions` speaks for the rotary fields.
    same = {key for key in ('use_bias', 'ff_bias') if not getattr(decoder, key)}
    if decoder.positions != theirs.positions:
      same |= {'rotary_base', 'rotary_scaling'}
    differences = [
      f'{key}={value!r}'
      for key, value in vars(decoder).items()
      if value != getattr(theirs, key) and key not in same
    ]
    if decoder.d_model % decoder.n_heads:
      differences.append('a width that n_heads does not divide')
    if not differences:
      return kind, config, theirs
    reasons.append(f'{title} cannot have {", ".join(differences)}')
  raise _refusal('; '.join(reasons))


def _write_json(path: pathlib.Path, fields: dict[str, Any]) -> None:
  path.write_text(json.dumps(fields, indent=2) + '\n', 'utf-8')


def _write_tokenizer(lm: LanguageModel, folder: pathlib.Path) -> None:
  start = [0] if lm.has_start_token else []
  if (written := tokenizer.write(lm.tokenizer, folder, start)) is None:
    return
  # The family's own class would rebuild the tokenizer in its own way.
  config = {'tokenizer_class': 'PreTrainedTokenizerFast'}
  added = written.get_added_tokens_decoder()
  if lm.end_tokens and lm.end_tokens[0] in added:
    config['eos_token'] = added[lm.end_tokens[0]].content
  _write_json(folder / 'tokenizer_config.json', config)
