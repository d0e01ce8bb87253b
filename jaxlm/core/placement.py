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


def placed_like(new: Tree, old: Tree) -> Tree:
  """Puts arrays where others are, so that nothing compiles again for them."""

  def put(x: Any, like: Any) -> Any:
    if getattr(like, 'committed', False):
      return sharding.put(x, like.sharding)
    # An array stays committed to its devices unless it goes through the host.
    is_committed = getattr(x, 'committed', False)
    return jax.device_put(hosts.fetch(x) if is_committed else x)

  return jax.tree.map(put, new, old)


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
