"""One program on several hosts, over JAX's distributed runtime.

Every host must reach each of these calls, in the same order.
"""

import contextlib
import functools
import ipaddress
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_MESSAGE = 4096  # Bytes.
# With None, JAX tries all that it knows.
_DETECTION = {'slurm': 'slurm', 'tpu': None}


def join(
  coordinator: str | None = None,
  n_hosts: int | None = None,
  host_id: int | None = None,
  cluster: str | None = None,
  timeout: int = 100,
) -> None:
  """Connects this process to the others. Call it before any other JAX code.

  From then on an uncaught exception ends the process at once, so that the
  others notice.

  Args:
    coordinator: 'ADDRESS:PORT' of host 0.
    n_hosts: The number of processes.
    host_id: This one's number, from 0.
    cluster: 'tpu' or 'slurm', to ask the environment for those three.
    timeout: The seconds of silence after which a host counts as dead.
  """
  if cluster not in (*_DETECTION, None):
    raise ValueError(f"cluster is 'tpu' or 'slurm', not {cluster!r}.")
  address, _, port = (coordinator or '').rpartition(':')
  if not cluster and not (
    address and port.isdigit() and host_id in range(n_hosts or 0)
  ):
    raise ValueError(
      'Give a coordinator as ADDRESS:PORT, the number of hosts, and a host id '
      'from 0 to one below that; or name the cluster to ask.'
    )
  # It would swallow SIGTERM, and does not tell the hosts of SIGINT.
  jax.config.update('jax_enable_preemption_service', False)
  jax.distributed.initialize(
    coordinator,
    n_hosts,
    host_id,
    cluster_detection_method=_DETECTION[cluster] if cluster else 'deactivate',
    heartbeat_timeout_seconds=timeout,
    coordinator_bind_address=coordinator if _is_loopback(address) else None,
  )
  report = sys.excepthook

  def report_and_leave(*error: Any) -> None:
    report(*error)
    abort()

  sys.excepthook = report_and_leave


def abort() -> None:
  """Exits now: an orderly exit would wait for hosts that wait for this one."""
  sys.stdout.flush()
  os._exit(1)


def _is_loopback(address: str) -> bool:
  """Whether an address is local. JAX would still listen on every interface."""
  try:
    return ipaddress.ip_address(address.strip('[]')).is_loopback
  except ValueError:
    return address == 'localhost'


def are_several() -> bool:
  """Whether this program runs as more than one process."""
  return jax.process_count() > 1


def is_chief() -> bool:
  """Whether this is the host that logs, and that writes the run folder."""
  return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
  """Waits for all hosts, and gives each one's small JSON value."""
  if not are_several():
    return [value]
  message = np.frombuffer(json.dumps(value).ljust(_MESSAGE).encode(), np.uint8)
  rows = multihost_utils.process_allgather(message)
  return [json.loads(row.tobytes()) for row in rows]


def from_chief(array: np.ndarray) -> np.ndarray:
  """Host 0's array, given one of the same shape and dtype on each host."""
  if not are_several():
    return array
  return np.asarray(multihost_utils.broadcast_one_to_all(array))


def agree(value: Any) -> bool:
  """Waits for all hosts, and returns whether they gave the same JSON value."""
  first, *others = gather(value)
  return all(first == other for other in others)


@contextlib.contextmanager
def together() -> Iterator[None]:
  """A barrier at the end of a block. If it raises on one host, all raise."""
  try:
    yield
  except Exception as error:
    gather(str(error)[:300])
    raise
  for host, failure in enumerate(gather()):
    if failure is not None:
      raise OSError(f'Host {host}: {failure}')


def start_max(number: int) -> Array:
  """Returns the largest of the hosts' numbers, as a scalar array.

  The all-reduce is asynchronous: only reading the result waits for the others.
  """
  spread, program = _max_program()
  own = np.full(jax.local_device_count(), number, np.int32)
  return program(jax.make_array_from_process_local_data(spread, own))


@functools.cache
def _max_program() -> tuple[NamedSharding, Any]:
  mesh = Mesh(jax.devices(), 'all')
  whole = NamedSharding(mesh, PartitionSpec())
  program = jax.jit(jax.numpy.max, out_shardings=whole)
  return NamedSharding(mesh, PartitionSpec('all')), program


def fetch(tree: Any) -> Any:
  """Copies a tree of arrays to NumPy, gathering the shards on other hosts."""

  def whole(x: Any) -> np.ndarray:
    if getattr(x, 'is_fully_addressable', True):
      return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)

  return jax.tree.map(whole, tree)
