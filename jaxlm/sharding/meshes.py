"""From sizes such as 'data=2,model=4' to an arrangement of devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

MeshLike = Mesh | AbstractMesh | Mapping[str, int] | str | None

MESH_AXES = ('data', 'fsdp', 'model')
BATCH_AXES = ('data', 'fsdp')
_AUTO = (AxisType.Auto,) * len(MESH_AXES)


def make_mesh(mesh: MeshLike = None, n_devices: int | None = None) -> Any:
  """Builds a mesh from sizes such as 'data=2,model=4' or {'fsdp': 8}.

  A size of -1 takes the devices that the others leave. Without sizes, the batch
  is split over `n_devices`, by default all of them.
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
  if isinstance(mesh, Mesh) and mesh.axis_names == MESH_AXES:
    return Mesh(mesh.devices, MESH_AXES, _AUTO)
  shape = [sizes.get(axis, 1) for axis in MESH_AXES]
  return Mesh(arrange(shape, devices[:size]), MESH_AXES, _AUTO)


def abstract_mesh(
  mesh: MeshLike, device: AbstractDevice, n_devices: int | None = None
) -> AbstractMesh:
  """A mesh of devices that need not be here, to trace and lower for."""
  sizes = _sizes({'data': n_devices or 1} if mesh is None else mesh, n_devices)
  if n_devices not in (None, math.prod(sizes.values())):
    raise ValueError(f'The mesh {sizes} does not have {n_devices} devices.')
  shape = tuple(sizes.get(axis, 1) for axis in MESH_AXES)
  return AbstractMesh(shape, MESH_AXES, _AUTO, abstract_device=device)


def _sizes(mesh: Any, n_devices: int | None) -> dict[str, int]:
  if isinstance(mesh, str):
    pairs = [
      [x.strip() for x in part.partition('=')] for part in mesh.split(',')
    ]
    if len({axis for axis, *_ in pairs}) < len(pairs):
      raise ValueError(f'The mesh {mesh!r} names an axis twice.')
    mesh = {a: int(n) if n.isdecimal() or n == '-1' else 0 for a, _, n in pairs}
  sizes = dict(getattr(mesh, 'shape', mesh))
  given = [n for n in sizes.values() if n != -1]
  if (
    not sizes
    or not set(sizes) <= set(MESH_AXES)
    or min(given, default=1) < 1
    or len(sizes) - len(given) > 1
  ):
    raise ValueError(
      f'A mesh gives positive sizes to some of {", ".join(MESH_AXES)}, as in '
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


def arrange(shape: Sequence[int], devices: Sequence[Any]) -> Any:
  """The slow links between slices go to `data`, and any more to `fsdp`."""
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


def n_batch_shards(mesh: Any) -> int:
  return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def describe(mesh: Any) -> str:
  """Such as '8 x TPU v5 (fsdp=4, model=2)'."""
  split = ', '.join(f'{axis}={n}' for axis, n in mesh.shape.items() if n > 1)
  kind = mesh.abstract_mesh.abstract_device.device_kind
  return f'{mesh.size} x {kind}' + (f' ({split})' if split else '')
