"""Meshes, the rules that map logical axes onto them, and arrays that follow."""

from jaxlm.sharding.meshes import (
  AnyMesh,
  MeshLike,
  abstract_mesh,
  describe,
  make_mesh,
  n_batch_shards,
)
from jaxlm.sharding.placing import (
  batch_sharding,
  mesh_of,
  onto,
  own_rows,
  put,
  shard_batch,
)
from jaxlm.sharding.rules import Axes, replicated, undivided, weight_sharding
from jaxlm.sharding.traced import (
  as_constants,
  by_heads,
  constrain,
  gathered,
  has_three_axes,
  head_shapes,
  head_sharding,
  splits_length,
  traced_mesh,
)
