"""A folder that transformers loads, for models that are a GPT-2 or a Llama."""

import dataclasses
import inspect
import json
import pathlib
from typing import Any

import numpy as np

from jaxlm import config, importers
from jaxlm import layers as tl
from jaxlm.checkpoints.formats import safetensors_file
from jaxlm.core import binding, tree
from jaxlm.export import tokenizer, transformers_config
from jaxlm.importers.decoder import Decoder, Layout, Place
from jaxlm.importers.families import FAMILIES
from jaxlm.language_model import LanguageModel

_COMPARED_LENGTH = 63
_TOLERANCE = 1e-4  # As a share of the largest logit.


def write(lm: LanguageModel, folder: pathlib.Path) -> None:
  if lm.dtype is not None or lm.quantize:  # Its weights may have been rounded.
    raise ValueError(
      'The hf format is float32; load the model with that dtype, and do not '
      'quantize it.'
    )
  model = lm.model('eval')
  # transformers is not to read positions that were never trained.
  decoder = _describe(model)
  decoder = dataclasses.replace(decoder, max_len=lm.max_len or decoder.max_len)
  kind, theirs = _fit(decoder)
  weights, places = tl.named(model), [place.name for place in decoder.places()]
  if extra := [name for name in weights if name not in places]:
    raise _refusal(f'they have no place for {tree.some(extra)}')
  _write_weights(weights, FAMILIES[kind].layout, theirs, folder)
  arguments = vars(model)['decoder_arguments']
  files = transformers_config.files(lm, kind, theirs, arguments)
  files |= tokenizer.write_for_transformers(lm, folder)
  for name, fields in files.items():
    (folder / name).write_text(json.dumps(fields, indent=2) + '\n', 'utf-8')
  _require_same(lm, importers.find(folder), decoder.vocab_size)


def _write_weights(
  weights: dict[str, Any], layout: Layout, theirs: Decoder, folder: pathlib.Path
) -> None:
  def array(place: Place) -> np.ndarray:
    if place.name not in weights:  # A bias that only their model has.
      return np.zeros(place.shape, np.float32)
    rows = theirs.max_len if place.role == 'positions' else None
    own = np.asarray(weights[place.name], np.float32)[:rows]
    if own.shape != place.shape:
      raise _refusal(f'{place.name} has shape {own.shape}, not {place.shape}')
    return own

  tensors = {}
  for name, parts in layout.table(theirs).items():
    arrays = list(map(array, parts))
    whole = np.concatenate(arrays, axis=-1) if arrays[1:] else arrays[0]
    tensors[name] = whole.T if layout.flips(parts[0]) else whole
  safetensors_file.write_arrays(
    folder / 'model.safetensors', tensors, {'format': 'pt'}
  )


def _require_same(
  lm: LanguageModel, written: importers.Source, vocab_size: int
) -> None:
  """Gin can give any layer a setting for which a config has no key."""
  exported = LanguageModel(written.model_fn(), written.read())
  ours, theirs = (binding.settings_of(x.model('eval')) for x in (lm, exported))
  for key, values in ours.items():
    if theirs.get(key, values) != values:
      raise _refusal(f'they cannot have {key}={values[0]!r}')
  n_start = int(lm.has_start_token)
  length = min(_COMPARED_LENGTH, (lm.max_len or 0) - n_start)
  tokens = np.random.default_rng(0).integers(vocab_size, size=(1, length))
  own = np.asarray(lm.logits(tokens))
  opened = np.pad(tokens, [(0, 0), (n_start, 0)])
  gap = np.abs(np.asarray(exported.logits(opened))[:, n_start:] - own).max()
  if not gap <= _TOLERANCE * np.abs(own).max():
    raise _refusal(
      'a layer has a setting that they lack, so the logits of the export '
      f'differ by {gap:.2g}'
    )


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
  if not model.is_stock:
    raise _refusal('it has layers of your own')
  for key in ('window', 'qk_norm'):
    if given[key]:
      raise _refusal(f'it has {key}={given[key]}')
  for shift in tree.find(model, tl.ShiftRight):
    if shift.n_positions != 1:
      raise _refusal(f'it has ShiftRight.n_positions={shift.n_positions}')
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
  with config.isolated():
    is_plain = isinstance(given['norm'](), tl.LayerNorm | tl.RMSNorm)
  if len(norms) != 1 or not is_plain:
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


def _fit(decoder: Decoder) -> tuple[str, Decoder]:
  """The family whose config, when it is read back, describes the same model."""
  reasons = []
  for kind, title in (('gpt2', 'GPT-2'), ('llama', 'Llama')):
    theirs = FAMILIES[kind].read(FAMILIES[kind].write(decoder))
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
      return kind, theirs
    reasons.append(f'{title} cannot have {", ".join(differences)}')
  raise _refusal('; '.join(reasons))
