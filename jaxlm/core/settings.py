"""The settings that give weights their meaning, such as the number of heads.

Shapes do not show them: weights trained with two heads also fit a model with
eight, and compute something else there. So a checkpoint records what its
layers declare in `weight_settings`, and loading compares.
"""

import json
from typing import TYPE_CHECKING, Any

from jaxlm.core import tree

if TYPE_CHECKING:
  from jaxlm.core.layer import Layer

Settings = dict[str, list[Any]]


def of(model: 'Layer') -> Settings:
  """JSON such as {'block_0.CausalAttention.n_heads': [8]}.

  A key names the place of the layer that declares the setting, and not its
  class, so a subclass may stand in for it. The list has a value for each such
  layer there. Layers after the last weights do not count.
  """
  uses = list(tree.walk(model))
  while uses and not uses[-1][1]._has_own_init:
    uses.pop()
  found: Settings = {}
  for path, layer in uses:
    place = ''.join(path.rpartition('.')[:2])
    for name, value in layer.weight_settings.items():
      found.setdefault(place + name, []).append(value)
  return json.loads(json.dumps(found, default=float))


def require_same(model: 'Layer', saved: Settings | None, origin: Any) -> None:
  """Raises if the weights from `origin` were trained under other settings."""
  if saved is None:
    return
  own, changes = of(model), dict[str, str]()
  for key in {**saved, **own}:
    if saved.get(key) != own.get(key):
      change = (
        f'{key} was {_shown(saved.get(key))} and is {_shown(own.get(key))}'
      )
      changes.setdefault(key.rpartition('.')[2], change)  # One for all blocks.
  if changes:
    raise ValueError(
      f'The weights of {origin} would mean something else in this model: '
      f'{"; ".join(changes.values())}. Build it as they were trained.'
    )


def _shown(values: list[Any] | None) -> str:
  return 'absent' if values is None else ', '.join(map(repr, values))
