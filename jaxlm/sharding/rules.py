"""Which axes of a mesh split which logical axes of an array."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from jaxlm.config import configurable
from jaxlm.sharding.meshes import BATCH_AXES, MESH_AXES

Axes = tuple[str | None, ...]  # What each axis of an array means.
Rules = Mapping[str, str | Sequence[str] | None]

RULES = {'embed': 'fsdp', 'heads': 'model', 'mlp': 'model', 'vocab': 'model'}


@configurable
def weight_sharding(
  mesh: Any, shape: Sequence[int], axes: Axes, rules: Rules = RULES
) -> NamedSharding:
  """Splits each axis that has a rule, if the mesh divides it.

  A rule names an axis of the mesh, or several. One of those splits only the
  first axis that asks for it. The axis 'batch' goes over `data` and `fsdp`.
  """
  targets = {'batch': BATCH_AXES} | dict(_checked(rules))
  spec: list[Any] = []
  free = {axis for axis, n in mesh.shape.items() if n > 1}
  for size, axis in zip(shape, axes, strict=False):
    wanted = tuple(filter(free.__contains__, targets.get(axis or '', ())))
    if size % math.prod(mesh.shape[name] for name in wanted):
      wanted = ()
    free -= set(wanted)
    spec.append(wanted or None)
  return NamedSharding(mesh, PartitionSpec(*spec))


def _checked(rules: Rules) -> Iterator[tuple[str, tuple[str, ...]]]:
  for axis, target in rules.items():
    names = (target,) if isinstance(target, str) else tuple(target or ())
    if axis == 'batch' or not set(names) <= set(MESH_AXES):
      raise ValueError(
        f"A rule maps a weight's axis to some of {', '.join(MESH_AXES)}; got "
        f'{axis!r}: {target!r}.'
      )
    yield axis, names


def undivided(mesh: Any, shape: Sequence[int], axes: Axes) -> Iterator[str]:
  """Describes each axis that a rule would split, if the mesh divided it."""
  for size, axis in zip(shape, axes, strict=False):
    [wanted] = weight_sharding(mesh, [mesh.size], (axis,)).spec
    if wanted and not weight_sharding(mesh, [size], (axis,)).spec[0]:
      names = [wanted] if isinstance(wanted, str) else wanted
      sizes = ' x '.join(f'{name}={mesh.shape[name]}' for name in names)
      yield f'{sizes} does not divide the {axis!r} axis of size {size}'


def replicated(mesh: Any) -> NamedSharding:
  return NamedSharding(mesh, PartitionSpec())
