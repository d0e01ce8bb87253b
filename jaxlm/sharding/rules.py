"""Which axes of a mesh split which logical axes of an array."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from jaxlm.config import configurable
from jaxlm.sharding.meshes import AXIS_LIST, MESH_AXES, TOKEN_AXES, AnyMesh

# The logical name of each axis of an array, such as ('embed', 'mlp'). None, or
# a tuple that ends early, leaves an axis unnamed.
Axes = tuple[str | None, ...]
# For a logical axis, the axis or axes of the mesh that split it.
Rules = Mapping[str, str | Sequence[str] | None]

RULES = {x: name for name, axis in MESH_AXES.items() for x in axis.weights}
# For 'batch' and 'sequence'. A user's rules cannot change these.
_TOKEN_RULES = {
  axis.tokens: tuple(
    x for x in TOKEN_AXES if MESH_AXES[x].tokens == axis.tokens
  )
  for axis in MESH_AXES.values()
  if axis.tokens
}


@configurable
def weight_sharding(
  mesh: Any, shape: Sequence[int], axes: Axes, rules: Rules = RULES
) -> NamedSharding:
  """The sharding of an array on a mesh, from the logical names of its axes.

  An axis is replicated if it has no rule, or if the mesh does not divide it.
  Each axis of the mesh splits only the first logical axis that asks for it.

  Args:
    mesh: From `make_mesh` or `abstract_mesh`.
    shape: The shape of the whole array.
    axes: Its logical axes. 'batch' is always split over `data` and `fsdp`, and
      'sequence' over `sequence`.
    rules: For each other logical axis, the mesh axes that split it. Those that
      this mesh lacks count as having size 1.
  """
  targets = _TOKEN_RULES | dict(_checked(rules))
  spec: list[tuple[str, ...] | None] = []
  free = {axis for axis, n in mesh.shape.items() if n > 1}
  free -= set(mesh.manual_axes)  # A `shard_map` has already split these.
  _require_rules_for(free, targets)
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
    if axis in _TOKEN_RULES or not set(names) <= set(MESH_AXES):
      raise ValueError(
        f"A rule maps a weight's axis to some of {AXIS_LIST}; got "
        f'{axis!r}: {target!r}.'
      )
    yield axis, names


def _require_rules_for(
  mesh_axes: set[str], targets: Mapping[str, Sequence[str]]
) -> None:
  """Refuses an optional axis along which devices would only repeat work."""
  for name, axis in MESH_AXES.items():
    is_idle = not any(name in target for target in targets.values())
    if axis.is_optional and name in mesh_axes and is_idle:
      raise ValueError(
        f'The mesh has the axis {name!r}, but no rule splits anything over it. '
        f'Add {dict.fromkeys(axis.weights, name)} to weight_sharding.rules, or '
        'leave the axis out.'
      )


def undivided(mesh: AnyMesh, shape: Sequence[int], axes: Axes) -> Iterator[str]:
  """Describes each axis that a rule would split, if the mesh divided it."""
  for size, axis in zip(shape, axes, strict=False):
    [wanted] = weight_sharding(mesh, [mesh.size], (axis,)).spec
    if wanted and not weight_sharding(mesh, [size], (axis,)).spec[0]:
      names = [wanted] if isinstance(wanted, str) else wanted
      sizes = ' x '.join(f'{name}={mesh.shape[name]}' for name in names)
      yield f'{sizes} does not divide the {axis!r} axis of size {size}'


def replicated(mesh: AnyMesh) -> NamedSharding:
  """The sharding in which every device of the mesh holds the whole array."""
  return NamedSharding(mesh, PartitionSpec())
