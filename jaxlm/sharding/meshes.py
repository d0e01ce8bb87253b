"""From sizes such as 'data=2,model=4' to an arrangement of devices."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

AnyMesh = Mesh | AbstractMesh
MeshLike = AnyMesh | Mapping[str, int] | str | None


class MeshAxis(NamedTuple):
  """What one axis of a device mesh splits.

  Attributes:
    tokens: The axis of [batch, sequence, ...] activations that it splits.
    weights: The logical axes that it splits under the default rules.
    is_optional: Whether a mesh has the axis only when its size is above 1.
  """

  tokens: str | None = None
  weights: tuple[str, ...] = ()
  is_optional: bool = True


# In the order of a mesh's axes: the last gets the fastest links.
MESH_AXES = {
  'data': MeshAxis(tokens='batch', is_optional=False),
  'fsdp': MeshAxis(tokens='batch', weights=('embed',), is_optional=False),
  'sequence': MeshAxis(tokens='sequence'),
  'expert': MeshAxis(weights=('expert',)),
  'model': MeshAxis(weights=('heads', 'mlp', 'vocab'), is_optional=False),
}
# The mesh axes along which devices hold different tokens, and different rows.
TOKEN_AXES = tuple(name for name, axis in MESH_AXES.items() if axis.tokens)
BATCH_AXES = tuple(x for x in TOKEN_AXES if MESH_AXES[x].tokens == 'batch')
# For error messages, with the usual axes first.
AXIS_LIST = ', '.join(sorted(MESH_AXES, key=lambda x: MESH_AXES[x].is_optional))


def _axis_names(wanted: Container[str]) -> tuple[str, ...]:
  """The axes that every mesh has and the `wanted` ones, in their order."""
  return tuple(
    name
    for name, axis in MESH_AXES.items()
    if name in wanted or not axis.is_optional
  )


def are_standard_axes(names: tuple[str, ...]) -> bool:
  """Whether a mesh with these axes is laid out as `make_mesh` lays one out."""
  return names == _axis_names(names)


def _layout(
  sizes: Mapping[str, int],
) -> tuple[tuple[int, ...], tuple[str, ...]]:
  """The shape and the axis names of a mesh of these sizes."""
  names = _axis_names([name for name, n in sizes.items() if n > 1])
  return tuple(sizes.get(name, 1) for name in names), names


def _auto(names: Sequence[str]) -> tuple[AxisType, ...]:
  return (AxisType.Auto,) * len(names)


def make_mesh(mesh: MeshLike = None, n_devices: int | None = None) -> Any:
  """Builds a mesh from sizes such as 'data=2,model=4' or {'fsdp': 8}.

  Args:
    mesh: Sizes for some of MESH_AXES, of which one may be -1 for the devices
      that the others leave, or a mesh. None splits the batch over the devices.
    n_devices: How many devices the mesh must have. If `mesh` is None or has a
      -1, the default is all of them.

  Returns:
    A Mesh, unless `mesh` is an AbstractMesh, which is returned as it is.
  """
  if isinstance(mesh, AbstractMesh):
    return mesh
  devices = list(mesh.devices.flat) if isinstance(mesh, Mesh) else jax.devices()
  available = min(n_devices or len(devices), len(devices))
  if mesh is None:
    mesh = {'data': n_devices or len(devices)}
  sizes = _sizes(mesh, available)
  size = math.prod(sizes.values())
  leaves_out_hosts = jax.process_count() > 1 and size < jax.device_count()
  if size > len(devices) or n_devices not in (None, size) or leaves_out_hosts:
    raise ValueError(
      f'The mesh {sizes} needs {size} devices, but there are '
      f'{jax.device_count() if leaves_out_hosts else available}.'
    )
  if isinstance(mesh, Mesh) and are_standard_axes(mesh.axis_names):
    return Mesh(mesh.devices, mesh.axis_names, _auto(mesh.axis_names))
  shape, names = _layout(sizes)
  return Mesh(arrange(shape, devices[:size]), names, _auto(names))


def abstract_mesh(
  mesh: MeshLike, device: AbstractDevice, n_devices: int | None = None
) -> AbstractMesh:
  """`make_mesh` for devices that this machine lacks, to trace and lower for."""
  sizes = _sizes({'data': n_devices or 1} if mesh is None else mesh, n_devices)
  if n_devices not in (None, math.prod(sizes.values())):
    raise ValueError(f'The mesh {sizes} does not have {n_devices} devices.')
  shape, names = _layout(sizes)
  return AbstractMesh(shape, names, _auto(names), abstract_device=device)


def _sizes(
  mesh: AnyMesh | Mapping[str, int] | str, n_devices: int | None
) -> dict[str, int]:
  """Parses and checks the size of each axis, and works out a size of -1."""
  if isinstance(mesh, str):
    pairs = [
      [x.strip() for x in part.partition('=')] for part in mesh.split(',')
    ]
    if len({axis for axis, *_ in pairs}) < len(pairs):
      raise ValueError(f'The mesh {mesh!r} names an axis twice.')
    mesh = {a: int(n) if n.isdecimal() or n == '-1' else 0 for a, _, n in pairs}
  sizes = dict(mesh.shape if isinstance(mesh, AnyMesh) else mesh)
  given = [n for n in sizes.values() if n != -1]
  if (
    not sizes
    or not set(sizes) <= set(MESH_AXES)
    or min(given, default=1) < 1
    or len(sizes) - len(given) > 1
  ):
    raise ValueError(
      f'A mesh gives positive sizes to some of {AXIS_LIST}, as in '
      f"'data=2,model=2', and -1 to at most one; got {sizes}."
    )
  rest, extra = divmod(n_devices or 0, math.prod(given))
  if -1 in sizes.values() and (extra or not rest):
    raise ValueError(
      f'No size for -1 makes {sizes} a mesh of {n_devices} devices.'
      if n_devices
      else f'The -1 in {sizes} needs the number of devices.'
    )
  return {axis: rest if n == -1 else n for axis, n in sizes.items()}


def arrange(shape: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
  """Arranges devices in an array of `shape`, by the speed of their links.

  The slow links between TPU slices or GPU nodes go to the first axis, `data`,
  and any that are left to the next ones.
  """
  n_slices = len({getattr(device, 'slice_index', 0) for device in devices})
  if n_slices == 1:
    return mesh_utils.create_device_mesh(
      shape, devices, allow_split_physical_axes=True
    )
  across: list[int] = []
  for size in shape:
    across.append(math.gcd(size, n_slices // math.prod(across)))
  within = [size // n for size, n in zip(shape, across, strict=True)]
  return mesh_utils.create_hybrid_device_mesh(
    within, across, devices, allow_split_physical_axes=True
  )


def n_batch_shards(mesh: AnyMesh) -> int:
  """The number of parts into which the mesh splits the rows of a batch."""
  return math.prod(mesh.shape.get(axis, 1) for axis in BATCH_AXES)


def n_split_axes(mesh: AnyMesh) -> int:
  """The number of the mesh's axes whose size is above 1."""
  return sum(n > 1 for n in mesh.shape.values())


def describe(mesh: AnyMesh) -> str:
  """The devices and sizes for a log: '8 x TPU v5 (fsdp=4, model=2)'."""
  split = ', '.join(f'{axis}={n}' for axis, n in mesh.shape.items() if n > 1)
  kind = mesh.abstract_mesh.abstract_device.device_kind
  return f'{mesh.size} x {kind}' + (f' ({split})' if split else '')
