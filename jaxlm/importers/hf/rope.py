"""Rotary positions (RoPE) in a config.json, in its older and newer forms."""

import dataclasses
from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.models import LayerSpec

_SCALINGS = {
  'linear': tl.LinearScaling,
  'llama3': tl.Llama3Scaling,
  'dynamic': tl.DynamicScaling,
  'yarn': tl.YarnScaling,
}
_ORIGINAL = 'original_max_position_embeddings'
_FRACTION = 'partial_rotary_factor'
# Every key that `read` heeds.
KEYS = ('rope_parameters', 'rope_scaling', 'rope_theta', _ORIGINAL, _FRACTION)


def read(
  config: ConfigReader, max_len: int, may_be_partial: bool = False
) -> LayerSpec:
  """`tl.Rotary` with the config's base and scaling: DecoderLM's `positions`."""
  given = _parameters(config)
  name = str(given.get('rope_type', given.get('type', 'default')))
  given[_ORIGINAL] = config.get(_ORIGINAL) or given.get(_ORIGINAL, max_len)
  if name == 'dynamic':  # transformers heeds no other length for it.
    given[_ORIGINAL] = max_len
  rope = ConfigReader({_FRACTION: config.get(_FRACTION)} | given)
  settings: dict[str, Any] = {
    'base': rope.number('rope_theta', config.get('rope_theta', 10000.0))
  }
  rope.require(truncate=True)
  if name not in ('default', 'yarn'):
    rope.require(mscale_all_dim=0)
  if may_be_partial:
    settings['fraction'] = rope.number(_FRACTION, 1.0)
  else:
    rope.require(partial_rotary_factor=1)
  if name == 'default':
    return LayerSpec(tl.Rotary, **settings)
  if name not in _SCALINGS:
    raise ValueError(f'jaxlm does not implement rope_type={name!r}.')
  fields = {
    field.name: rope.number(field.name, may_be_zero='mscale' in field.name)
    for field in dataclasses.fields(_SCALINGS[name])
    if field.name in given or field.name == 'factor'
  }
  return LayerSpec(tl.Rotary, **settings, scaling=_SCALINGS[name](**fields))


def _parameters(config: ConfigReader) -> dict[str, Any]:
  given = config.section('rope_scaling') or config.section('rope_parameters')
  if nested := [k for k, value in given.items() if isinstance(value, dict)]:
    raise ValueError(
      f'jaxlm does not implement rope_parameters for {nested[0]!r} alone.'
    )
  return given


def write(rotary: object) -> dict[str, Any]:
  """The inverse of `read`: the entries for a mixer's setting `rotary`."""
  if not isinstance(rotary, LayerSpec):
    return {}
  config = {'rope_theta': rotary.keywords.get('base')}
  for name, kind in _SCALINGS.items():
    if type(scaling := rotary.keywords.get('scaling')) is kind:
      given = {k: v for k, v in vars(scaling).items() if v is not None}
      config['rope_scaling'] = {'rope_type': name, **given}
  return config


def fraction(rotary: object) -> float:
  """The share of each head that a mixer's setting `rotary` turns."""
  settings = rotary.keywords if isinstance(rotary, LayerSpec) else {}
  return settings.get('fraction', 1.0)
