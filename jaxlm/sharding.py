"""Meshes, and the rules that map a weight's logical axes onto them."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlm.config import configurable
from jaxlm.shapes import Tree

Axes = tuple[str | None, ...]  # What each axis of a weight means.
MeshLike = Mesh | Mapping[str, int] | str | None

MESH_AXES = ('data', 'fsdp', 'model')
BATCH_AXES = ('data', 'fsdp')
RULES = {'embed': 'fsdp', 'heads': 'model', 'mlp': 'model', 'vocab': 'model'}


def make_mesh(mesh: MeshLike = None, n_devices: int | None = None) -> Mesh:
  """Builds a mesh from sizes such as 'data=2,model=4' or {'fsdp': 8}.

  Without sizes, the batch is split over `n_devices`, by default all of them.
  """
  if mesh is None:
    mesh = {'data': n_devices or jax.device_count()}
  if isinstance(mesh, str):
    pairs = (part.partition('=') for part in mesh.split(','))
    mesh = {a.strip(): int(n) if n.isdigit() else 0 for a, _, n in pairs}
  sizes = dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
  if not set(sizes) <= set(MESH_AXES) or min(sizes.values(), default=0) < 1:
    raise ValueError(
      f'A mesh gives positive sizes to some of {", ".join(MESH_AXES)}, as in '
      f"'data=2,model=2'; got {sizes}."
    )
  shape = [sizes.get(axis, 1) for axis in MESH_AXES]
  size = math.prod(shape)
  devices = list(mesh.devices.flat) if isinstance(mesh, Mesh) else jax.devices()
  if size > len(devices) or n_devices not in (None, size):
    raise ValueError(
      f'The mesh {sizes} needs {size} devices, but there are '
      f'{min(n_devices or len(devices), len(devices))}.'
    )
  auto = (AxisType.Auto,) * len(MESH_AXES)
  return jax.make_mesh(shape, MESH_AXES, auto, devices=devices[:size])


@configurable
def weight_sharding(
  mesh: Mesh,
  shape: Sequence[int],
  axes: Axes,
  rules: Mapping[str, str] = RULES,
) -> NamedSharding:
  """Splits each axis that has a rule, if the mesh divides it."""
  spec: list[str | None] = []
  for size, axis in zip(shape, axes, strict=False):
    target = rules.get(axis or '')
    fits = target and target not in spec and size % mesh.shape[target] == 0
    spec.append(target if fits else None)
  return NamedSharding(mesh, PartitionSpec(*spec))


def replicated(mesh: Mesh) -> NamedSharding:
  return NamedSharding(mesh, PartitionSpec())


def n_batch_shards(mesh: Mesh) -> int:
  return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def shard_batch(batch: Tree, mesh: Mesh | None) -> Tree:
  """Splits rows over the devices; arrays that do not divide are replicated."""
  if mesh is None or mesh.size == 1:
    return batch

  def place(x: jax.Array) -> jax.Array:
    divides = x.ndim and len(x) % n_batch_shards(mesh) == 0
    spec = PartitionSpec(BATCH_AXES) if divides else PartitionSpec()
    return jax.device_put(x, NamedSharding(mesh, spec))

  return jax.tree.map(place, batch)


def onto(tree: Tree, mesh: Mesh) -> Tree:
  """Replicates arrays that are held elsewhere, as on the host."""
  devices = set(mesh.devices.flat)

  def place(x: jax.Array) -> jax.Array:
    is_elsewhere = isinstance(x, jax.Array) and x.devices() != devices
    return jax.device_put(x, replicated(mesh)) if is_elsewhere else x

  return jax.tree.map(place, tree)


def mesh_of(tree: Tree) -> Mesh | None:
  """The mesh from `make_mesh` that the arrays of `tree` live on, if any."""
  for leaf in jax.tree.leaves(tree):
    mesh = getattr(getattr(leaf, 'sharding', None), 'mesh', None)
    if isinstance(mesh, Mesh) and mesh.axis_names == MESH_AXES:
      return mesh
  return None
