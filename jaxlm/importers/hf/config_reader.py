"""Checked access to the entries of a config.json."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxlm import layers as tl
from jaxlm.models.layer_spec import Factory

FULL, SLIDING = 'full_attention', 'sliding_attention'  # Of `layer_types`.
# Of several names for one activation, an export writes the first.
_ACTIVATIONS = {
  'gelu_new': tl.FastGelu,
  'gelu_fast': tl.FastGelu,
  'gelu_pytorch_tanh': tl.FastGelu,
  'gelu': tl.Gelu,
  'relu': tl.Relu,
  'relu2': tl.SquaredRelu,
  'silu': tl.Swish,
  'swish': tl.Swish,
}


def activation_name(activation: Factory | None) -> str | None:
  """What a config calls an activation, or None if transformers lacks it."""
  return next((k for k, x in _ACTIVATIONS.items() if x is activation), None)


class ConfigReader:
  """Gives a config's values, and raises by key for one of the wrong kind.

  A key that is absent or null has the default that the caller gives.
  """

  def __init__(self, values: Mapping[str, Any]) -> None:
    self._values = values

  def get(self, key: str, default: Any = None) -> Any:
    """A value of any kind, unchecked."""
    value = self._values.get(key)
    return default if value is None else value

  def replace(self, **values: Any) -> 'ConfigReader':
    """A reader in which these keys have these values."""
    return ConfigReader({**self._values, **values})

  def count(self, key: str, default: int, may_be_zero: bool = False) -> int:
    """A positive integer."""
    value = self.get(key, default)
    least = 0 if may_be_zero else 1
    is_valid = type(value) is int and least <= value < 2**31
    return _checked(key, value, is_valid, 'a count')

  def optional_count(self, key: str) -> int | None:
    """A positive integer, or None."""
    return None if self.get(key) is None else self.count(key, 0)

  def number(
    self, key: str, default: float | None = None, may_be_zero: bool = False
  ) -> float:
    """A positive number. Without a default, the config must have it."""
    value = self.get(key, default)
    is_valid = type(value) in (int, float) and 0 <= value < math.inf
    is_valid &= may_be_zero or value != 0
    return _checked(key, value, is_valid, 'a positive number')

  def listed(self, key: str) -> list[Any]:
    """A list, by default an empty one."""
    value = self.get(key, [])
    return _checked(key, value, isinstance(value, list), 'a list')

  def section(self, key: str) -> dict[str, Any]:
    """A copy of an object, without its nulls; by default an empty one."""
    value = self.get(key, {})
    _checked(key, value, isinstance(value, dict), 'an object')
    return {k: v for k, v in value.items() if v is not None}

  def flag(self, key: str, default: bool) -> bool:
    """True or false."""
    value = self.get(key, default)
    return _checked(key, value, value in (True, False), 'true or false')

  def activation(self, key: str, default: str) -> Factory:
    """The layer for an activation's name, such as `tl.Swish` for 'silu'."""
    name = self.get(key, default)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
      raise ValueError(f'jaxlm does not implement {key}={name!r}.')
    return _ACTIVATIONS[name]

  def require(self, **only: Any) -> None:
    """Refuses options, unless each has the only value that jaxlm implements."""
    for key, value in only.items():
      if (given := self.get(key, value)) != value:
        raise ValueError(f'jaxlm does not implement {key}={given!r}.')

  def layer_types(self, usual: list[str], known: Collection[str]) -> list[str]:
    """The kind of each block's mixer: one of `known`, by default as `usual`."""
    kinds = self.listed('layer_types') or usual
    if odd := [kind for kind in kinds if kind not in known]:
      raise ValueError(f'jaxlm does not implement {odd[0]!r} in layer_types.')
    rule = f'a list of {len(usual)}'
    return _checked('layer_types', kinds, len(kinds) == len(usual), rule)

  def require_full_attention(self) -> None:
    """Refuses `layer_types` in which some block has another kind of mixer."""
    self.layer_types(self.listed('layer_types'), [FULL])


def _checked(key: str, value: Any, is_valid: bool, rule: str) -> Any:
  if not is_valid:
    raise ValueError(f'{key} must be {rule}, not {value!r}.')
  return value
