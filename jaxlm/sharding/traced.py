"""Sharding within a compiled program.

The type of a traced array says which mesh it came from, so nothing has to pass
the mesh along, and a caller's own `jit` of sharded arguments gets that layout.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxlm.shapes import Tree, abstract
from jaxlm.sharding.meshes import AnyMesh, are_standard_axes, n_split_axes
from jaxlm.sharding.placing import mesh_of
from jaxlm.sharding.rules import Axes, weight_sharding


def traced_mesh(tree: Tree) -> AbstractMesh | None:
  """The mesh over which the compiler has yet to split these arrays, if any."""
  for x in jax.tree.leaves(tree):
    if isinstance(x, jax.core.Tracer):
      mesh = jax.typeof(x).sharding.mesh
      if are_standard_axes(mesh.auto_axes) and mesh.size > 1:
        return mesh if _is_compiling() else None
  return None


def _is_compiling() -> bool:
  """False under a `grad` or `vmap` that runs each operation at once."""
  return isinstance(jax.lax.iota('int32', 1), jax.core.Tracer)


def as_constants(tree: Tree) -> Tree:
  """Copies sharded arrays to NumPy, if a one-device `jit` closes over them.

  In any other case `tree` is returned as it is.
  """
  mesh = mesh_of(tree)
  if mesh is None or mesh.size == 1 or traced_mesh(tree) or not _is_compiling():
    return tree
  return jax.tree.map(lambda x: np.asarray(x) if mesh_of(x) else x, tree)


def constrain(x: Array, last: str | None = None) -> Array:
  """Sets the sharding of an activation, within a program compiled for a mesh.

  Left alone, the compiler may follow the weights, and give up the batch's split
  in place of gathering them.

  Args:
    x: [batch, length, ..., features] or [batch, features]. Its rows are split
      over `data` and `fsdp`, and its length over `sequence`, where they divide.
    last: The logical axis of the features, such as 'embed' or 'mlp'.
  """
  if x.ndim < 2 or (mesh := traced_mesh(x)) is None:
    return x
  leading = 'batch', 'sequence', *[None] * x.ndim
  axes = *leading[: x.ndim - 1], last
  return jax.lax.with_sharding_constraint(
    x, weight_sharding(mesh, x.shape, axes)
  )


def gathered(weight: Array, axes: Axes, dtype: Any = None) -> Array:
  """All-gathers a weight over the mesh axes that split tokens, as FSDP does.

  It stays split over the others, such as `model` and `expert`. `axes` are its
  logical axes. If the compute `dtype` is bfloat16, a weight that has to move is
  rounded to that on the way, as is its gradient; the result has its own dtype.
  """
  if (mesh := traced_mesh(weight)) is None:
    return weight
  # Two leading axes claim those of the mesh, and leave the weight the rest.
  shape = mesh.size, mesh.size, *weight.shape
  beside = weight_sharding(mesh, shape, ('batch', 'sequence', *axes))
  place = NamedSharding(mesh, PartitionSpec(*beside.spec[2:]))
  own, sent = weight_sharding(mesh, weight.shape, axes), weight
  if weight.dtype == jnp.float32 and dtype == jnp.bfloat16 and own != place:
    # Without this constraint the compiler may gather first, and round after.
    sent = jax.lax.with_sharding_constraint(weight.astype(dtype), own)
  return jax.lax.with_sharding_constraint(sent, place).astype(weight.dtype)


def has_three_axes(weights: Tree) -> bool:
  """Whether traced weights lie on a mesh with three or more axes above 1.

  There they must be `gathered` before any product. The partitioner of JAX 0.10
  and 0.11 returns the rows of x @ w in the wrong order if x and the result are
  split as ((data, fsdp), model) and w as (model, fsdp). Another axis may
  take the part of `data`, so any three count.
  """
  mesh = traced_mesh(weights)
  return mesh is not None and n_split_axes(mesh) >= 3


def head_sharding(mesh: AnyMesh, shape: Sequence[int]) -> NamedSharding:
  """The sharding of a [batch, heads, ...] array, such as a KV cache."""
  return weight_sharding(mesh, shape, ('batch', 'heads'))


def _split_by_heads(mesh: AnyMesh, x: Array, *rest: Tree) -> tuple[Tree, Tree]:
  """Returns the arrays for `shard_map`, and their PartitionSpecs.

  Grouped key and value heads are repeated until the mesh divides them.
  """
  place = head_sharding(mesh, x.shape)
  n_parts = x.shape[1] // place.shard_shape(x.shape)[1]

  def divisible(a: Array) -> Array:
    n = a.shape[1]
    is_ready = n == 1 or n % n_parts == 0
    return a if is_ready else a.repeat(math.lcm(n, n_parts) // n, 1)

  def spec(a: Array) -> PartitionSpec:
    pairs = zip(place.spec, a.shape, strict=False)
    return PartitionSpec(*(axes if n > 1 else None for axes, n in pairs))

  arrays = jax.tree.map(divisible, (x, *rest))
  return arrays, jax.tree.map(spec, arrays)


def by_heads(f: Callable[..., Tree], x: Array, *rest: Tree) -> Tree:
  """`f(x, *rest)` on each device's own rows and heads, with no communication.

  Every array is [batch, heads, ...]. The results have the rows and heads of
  `x`; the others may have one row, and one head or one for each group. `f`
  sees whole rows: a length that `sequence` splits is gathered first.
  """
  if (mesh := traced_mesh((x, rest))) is None:
    return f(x, *rest)
  arrays, specs = _split_by_heads(mesh, x, *rest)
  return jax.shard_map(
    f, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False
  )(*arrays)


def head_shapes(*arrays: Tree) -> Tree:
  """The shapes of the shards of `arrays` that `by_heads` gives one device."""
  found = []

  def record(*parts: Tree) -> Array:
    found.append(abstract(parts))
    return parts[0]

  jax.eval_shape(lambda: by_heads(record, *arrays))
  return found[0]
