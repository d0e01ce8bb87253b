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
      over `data` and `fsdp` if they divide, and its length over `sequence`.
    last: The logical axis of the features, such as 'embed' or 'mlp'.
  """
  if x.ndim < 2 or (mesh := traced_mesh(x)) is None:
    return x
  leading = 'batch', 'sequence', *[None] * x.ndim
  return _constrained(x, mesh, (*leading[: x.ndim - 1], last))


def _constrained(x: Array, mesh: AbstractMesh, axes: Axes) -> Array:
  """Splits an activation by its logical axes, and a long length unevenly."""
  n_parts = mesh.shape.get('sequence', 1)
  shape = [
    n_parts if axis == 'sequence' and size > n_parts else size
    for size, axis in zip(x.shape, axes, strict=False)
  ]
  return jax.lax.with_sharding_constraint(x, weight_sharding(mesh, shape, axes))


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


def splits_length(x: Array) -> bool:
  """Whether `x` is traced on a mesh that has a `sequence` axis."""
  mesh = traced_mesh(x)
  return mesh is not None and 'sequence' in mesh.shape


def _on_shards(
  f: Callable[..., Tree], place: NamedSharding, x: Array, *rest: Tree
) -> Tree:
  """`f(x, *rest)` on each device's shards, where `place` is x's sharding.

  Grouped key and value heads are repeated until the mesh divides them.
  """
  n_parts = x.shape[1] // place.shard_shape(x.shape)[1]

  def divisible(a: Array) -> Array:
    n = a.shape[1]
    is_ready = n == 1 or n % n_parts == 0
    return a if is_ready else a.repeat(math.lcm(n, n_parts) // n, 1)

  def spec(a: Array) -> PartitionSpec:
    pairs = zip(place.spec, a.shape, strict=False)
    return PartitionSpec(*(axes if n > 1 else None for axes, n in pairs))

  arrays = jax.tree.map(divisible, (x, *rest))
  specs = jax.tree.map(spec, arrays)
  return jax.shard_map(
    f, mesh=place.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
  )(*arrays)


def _on_whole_rows(
  f: Callable[..., Tree], mesh: AbstractMesh, x: Array, *rest: Tree
) -> Tree:
  """`by_heads` where `sequence` splits heads in `f`, and the length outside.

  The compiler moves from one split to the other with an all-to-all, as in
  DeepSpeed-Ulysses (Jacobs et al., 2023).
  """
  n_heads = x.shape[1]
  shape, axes = (len(x), mesh.size, mesh.size), ('batch', 'heads', 'sequence')
  rows, *others = weight_sharding(mesh, shape, axes).spec
  names = tuple(jax.tree.leaves(others))
  n_parts = math.prod(mesh.shape[name] for name in names)
  n_padded = n_heads + -n_heads % n_parts

  def by_length(a: Array) -> Array:
    return _constrained(a, mesh, axes)

  def prepared(a: Array) -> Array:
    if (n := a.shape[1]) == 1:
      return a
    n_copies = (n_heads if n_padded > n_heads else math.lcm(n, n_parts)) // n
    widths = [(0, 0), (0, n_padded - n_heads)] + [(0, 0)] * (a.ndim - 2)
    a = by_length(a).repeat(n_copies, 1)
    return by_length(jnp.pad(a, widths))

  place = NamedSharding(mesh, PartitionSpec(rows, names))
  results = _on_shards(f, place, *jax.tree.map(prepared, (x, *rest)))
  return jax.tree.map(lambda y: by_length(by_length(y)[:, :n_heads]), results)


def by_heads(
  f: Callable[..., Tree], x: Array, *rest: Tree, is_cache: bool = False
) -> Tree:
  """`f(x, *rest)` on each device's own rows and heads, at their whole length.

  On a mesh with `sequence`, that axis splits the heads too while `f` runs. If
  the devices do not divide the heads, some compute a spare one, which is then
  dropped. On any other mesh nothing moves between devices.

  Args:
    f: Treats rows and heads independently. Its results have those of `x`.
    x: [batch, heads, length, ...].
    *rest: Pytrees of [batch, heads, ...] arrays. Each may have one row, and one
      head or one for each group.
    is_cache: Whether `x` is a cache, which `sequence` does not split.
  """
  if (mesh := traced_mesh((x, rest))) is None:
    return f(x, *rest)
  if 'sequence' in mesh.shape and min(x.shape[1:3]) > 1 and not is_cache:
    return _on_whole_rows(f, mesh, x, *rest)
  return _on_shards(f, head_sharding(mesh, x.shape), x, *rest)


def head_shapes(*arrays: Tree) -> Tree:
  """The shapes of the shards of `arrays` that `by_heads` gives one device."""
  found = []

  def record(*parts: Tree) -> Array:
    found.append(abstract(parts))
    return parts[0]

  jax.eval_shape(lambda: by_heads(record, *arrays))
  return found[0]
