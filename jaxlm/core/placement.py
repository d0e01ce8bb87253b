"""Where a layer's arrays live: on a mesh, or in the host's memory."""

import collections
import logging
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxlm import hosts, sharding
from jaxlm.core import tree
from jaxlm.core.node import Node
from jaxlm.shapes import Tree

_log = logging.getLogger('jaxlm')


def shardings(layer: Node, mesh: Any) -> dict[str, NamedSharding]:
  """Where each named weight belongs on `mesh`."""
  return {
    name: sharding.weight_sharding(mesh, value.shape, axes)
    for name, value, axes in tree.entries(layer, 'weights')
  }


def log_replicated(layer: Node, mesh: Any) -> None:
  """Names the weights that are split less than their rules ask."""
  names = collections.defaultdict(list)
  for name, value, axes in tree.entries(layer, 'weights'):
    for cause in sharding.undivided(mesh, value.shape, axes):
      names[cause].append(name)
  for cause, found in names.items() if jax.process_index() == 0 else ():
    _log.warning('%s, so that is replicated in %s.', cause, tree.some(found))


def place(layer: Node, mesh: sharding.MeshLike) -> None:
  """Moves a layer's weights and state onto a mesh."""
  mesh = sharding.make_mesh(mesh)
  log_replicated(layer, mesh)
  tree.assign(
    layer, 'weights', sharding.put(tree.named(layer), shardings(layer, mesh))
  )
  state = sharding.put(tree.gather(layer, 'state'), sharding.replicated(mesh))
  tree.scatter(layer, 'state', state)


def committed(arrays: Tree) -> Tree:
  """The sharding of each array, or None if it is not committed to devices."""
  return jax.tree.map(
    lambda x: x.sharding if getattr(x, 'committed', False) else None, arrays
  )


def commit(arrays: Tree, places: Tree) -> Tree:
  """Puts arrays as `committed` found others, so that nothing compiles again."""

  def put(x: Any, place: Any) -> Any:
    # An array stays committed to its devices unless it goes through the host.
    is_stuck = place is None and getattr(x, 'committed', False)
    return sharding.put(hosts.fetch(x) if is_stuck else x, place)

  return jax.tree.map(put, arrays, places)


def _host() -> Any:
  return jax.local_devices(backend='cpu')[0]


def drawing_on_cpu() -> Any:
  """A context in which new arrays are made in the host's memory."""
  return jax.default_device(_host())


def on_cpu(values: Tree) -> Tree:
  """Moves arrays to the host's memory."""
  return jax.device_put(values, _host())


def on_accelerator(values: Tree) -> Tree:
  """Moves arrays to the first device."""
  return jax.device_put(values, jax.local_devices()[0])
