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
# Every key that `read` heeds.
KEYS = ('rope_parameters', 'rope_scaling', 'rope_theta', _ORIGINAL)


def read(config: ConfigReader, max_len: int) -> LayerSpec:
  """`tl.Rotary` with the config's base and scaling: DecoderLM's `positions`."""
  given = config.get('rope_scaling') or config.get('rope_parameters') or {}
  if not isinstance(given, dict):
    raise ValueError(f'rope_scaling must be an object, not {given!r}.')
  given = {key: value for key, value in given.items() if value is not None}
  if nested := [k for k, value in given.items() if isinstance(value, dict)]:
    raise ValueError(
      f'jaxlm does not implement rope_parameters for {nested[0]!r} alone.'
    )
  name = str(given.get('rope_type', given.get('type', 'default')))
  given[_ORIGINAL] = config.get(_ORIGINAL) or given.get(_ORIGINAL, max_len)
  if name == 'dynamic':  # transformers heeds no other length for it.
    given[_ORIGINAL] = max_len
  rope = ConfigReader(given)
  base = rope.number('rope_theta', config.get('rope_theta', 10000.0))
  rope.require(partial_rotary_factor=1, truncate=True, mscale_all_dim=0)
  if name == 'default':
    return LayerSpec(tl.Rotary, base=base)
  if name not in _SCALINGS:
    raise ValueError(f'jaxlm does not implement rope_type={name!r}.')
  fields = {
    field.name: rope.number(field.name)
    for field in dataclasses.fields(_SCALINGS[name])
    if field.name in given or field.name == 'factor'
  }
  return LayerSpec(tl.Rotary, base=base, scaling=_SCALINGS[name](**fields))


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
