"""Moving arrays onto a mesh, of which a host may have only a part."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxlm.shapes import Tree
from jaxlm.sharding.meshes import AnyMesh, are_standard_axes
from jaxlm.sharding.rules import replicated, weight_sharding


def put(tree: Tree, places: Tree) -> Tree:
  """`jax.device_put` that, on several hosts, copies only each host's shards.

  Args:
    tree: Arrays. Every host must hold the same values of a NumPy one.
    places: Shardings, as a prefix of `tree`. None leaves an array where it is.
  """
  if jax.process_count() == 1:
    return jax.device_put(tree, places)

  def place(where: Sharding | None, x: Any) -> jax.Array:
    if not getattr(x, 'is_fully_addressable', True):
      return jax.device_put(x, where or x.sharding)
    if where is None:
      return jax.device_put(x, where)
    x = np.asarray(x)
    return jax.make_array_from_callback(x.shape, where, x.__getitem__)

  return jax.tree.map(
    lambda where, part: jax.tree.map(lambda x: place(where, x), part),
    places,
    tree,
    is_leaf=lambda where: where is None,
  )


def batch_sharding(mesh: AnyMesh, shape: Sequence[int]) -> NamedSharding:
  """The sharding of a [batch, ...] array, split by rows if they divide."""
  return weight_sharding(mesh, shape, ('batch',))


def shard_batch(batch: Tree, mesh: Mesh | None) -> Tree:
  """Splits rows over the devices; arrays that do not divide are replicated."""
  if mesh is None or mesh.size == 1:
    return batch
  return put(
    batch, jax.tree.map(lambda x: batch_sharding(mesh, x.shape), batch)
  )


def own_rows(mesh: Mesh, n_rows: int) -> list[int]:
  """The indices of the rows of a batch that this host's devices get."""
  place = batch_sharding(mesh, [n_rows])
  parts = place.addressable_devices_indices_map((n_rows,)).values()
  return sorted({i for part in parts for i in range(n_rows)[part[0]]})  # type: ignore[index]


def onto(tree: Tree, mesh: Mesh) -> Tree:
  """Replicates on `mesh` each JAX array of `tree` that is on other devices."""
  devices = set(mesh.devices.flat)

  def place(x: jax.Array) -> jax.Array:
    is_elsewhere = isinstance(x, jax.Array) and x.sharding.device_set != devices
    return put(x, replicated(mesh)) if is_elsewhere else x

  return jax.tree.map(place, tree)


def mesh_of(tree: Tree) -> Mesh | None:
  """The mesh from `make_mesh` that the arrays of `tree` live on, if any."""
  for leaf in jax.tree.leaves(tree):
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
      continue
    mesh = getattr(leaf.sharding, 'mesh', None)
    if isinstance(mesh, Mesh) and are_standard_axes(mesh.axis_names):
      return mesh
  return None
