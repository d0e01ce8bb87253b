"""An imported model as gin text, which is how a run folder stores a model.

A layer's own settings are bound in a scope, so they reach no other layer:

    DecoderLM.norm = @pretrained/norm/jaxlm.models.with_settings()
    pretrained/norm/with_settings.layer = @jaxlm.layers.RMSNorm
    pretrained/norm/with_settings.epsilon = 1e-05

A user need not know the scopes. A plain binding, here of `RMSNorm.epsilon`,
takes the place of the scoped one.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm import config
from jaxlm import layers as tl
from jaxlm.models import LayerSpec

_SCOPE = 'pretrained/'
_WITH_SETTINGS = 'with_settings'


def of_model(model: str, arguments: Mapping[str, Any]) -> str:
  """Gin text that makes `train.model` this one of `jaxlm.models`."""
  values = {config.MODEL: config.Reference('@', f'jaxlm.models.{model}')}

  def call(
    label: str, selector: str, fields: Mapping[str, Any]
  ) -> config.Reference:
    """Binds a configurable's arguments in a scope, and refers to its result."""
    scope, name = f'{_SCOPE}{label}/', selector.rpartition('.')[2]
    for key, value in fields.items():
      values[f'{scope}{name}.{key}'] = convert(f'{label}_{key}', value)
    return config.Reference('@', scope + selector, called=True)

  def convert(label: str, value: Any) -> Any:
    if isinstance(value, LayerSpec):
      fields = {'layer': value.func, **value.keywords}
      return call(label, f'jaxlm.models.{_WITH_SETTINGS}', fields)
    if isinstance(value, list | tuple):  # Equal items share one scope.
      return tuple(convert(f'{label}_{value.index(x)}', x) for x in value)
    if callable(value):
      return config.Reference('@', _selector(value))
    if dataclasses.is_dataclass(
      value
    ):  # Such as a scaling of rotary positions.
      return call(label, _selector(type(value)), vars(value))
    return value

  for key, value in arguments.items():
    values[f'{model}.{key}'] = convert(key, _shortest_cycle(value))
  return config.as_text(values)


def _shortest_cycle(value: Any) -> Any:
  """A list with an item for each block, as the least that cycles to give it."""
  if not isinstance(value, list) or not value:
    return value
  n = next(n for n in itertools.count(1) if value[n:] == value[:-n])
  return value[0] if n == 1 else value[:n]


def _selector(configurable: Any) -> str:
  """The name under which gin knows a function or a class."""
  name = configurable.__name__
  is_layer = getattr(tl, name, None) is configurable
  return f'{"jaxlm.layers" if is_layer else configurable.__module__}.{name}'


def plain_keys(values: Mapping[str, Any]) -> dict[str, str]:
  """For each scoped key of an imported model, the key that a user would bind.

  'pretrained/norm/with_settings.epsilon' gives 'RMSNorm.epsilon', for example.

  Args:
    values: Gin bindings by key, as `config.settings` gives them.
  """
  plain = {}
  for key in filter(lambda key: key.startswith(_SCOPE), values):
    selector, _, argument = key.rpartition('.')
    if selector.endswith(_WITH_SETTINGS):
      layer = values.get(f'{selector}.layer')
      if argument == 'layer' or not isinstance(layer, config.Reference):
        continue
      selector = layer.name
    plain[key] = _without_module(f'{selector.rpartition("/")[2]}.{argument}')
  return plain


def making_way(text: str, bindings: Sequence[str]) -> str:
  """`text`, without the scoped settings that a user's `bindings` replace."""
  if not bindings or _SCOPE not in text:
    return text
  try:
    given = config.bindings('\n'.join(x.strip() for x in bindings))
  except SyntaxError:
    return text  # Parsing them into gin says which is at fault, and why.
  keys, values = set(map(_without_module, given)), config.bindings(text)
  replaced = {key for key, x in plain_keys(values).items() if x in keys}
  if not replaced:
    return text
  kept = {key: value for key, value in values.items() if key not in replaced}
  return config.as_text(kept, config.imported(text))


def _without_module(key: str) -> str:
  """'jaxlm.layers.Rotary.base' -> 'Rotary.base'. Any scope stays."""
  scope, slash, name = key.rpartition('/')
  return scope + slash + '.'.join(name.split('.')[-2:])
