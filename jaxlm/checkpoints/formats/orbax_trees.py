"""Trees of arrays in Orbax's format, with a checksum in every chunk."""

import contextlib
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxlm.shapes import Tree, abstract

# Orbax globs a path without escaping it. TensorStore takes a backslash for a
# slash, and rejects the rest.
_MISREAD = r'[\[*?\\]|gs:/(?!/)|\.__lock|[\ud800-\udfff]'
_BUDGET = 2**28


class _ZstdWithChecksum:
  """Orbax's default compression, plus the checksum that zstd can store.

  TensorStore verifies it when it decompresses a chunk, and so before any cast
  or resharding. This has the interface of Orbax's `CompressionSpec`.
  """

  algorithm = 'zstd'
  max_chunk_byte_size = None

  def resolved_level(self, *, use_zarr3: bool) -> int:
    return 1

  def zarr3_codec(self) -> dict[str, Any]:
    return {'name': 'zstd', 'configuration': {'level': 1, 'checksum': True}}


def _misread(path: pathlib.Path) -> re.Match[str] | None:
  return re.search(_MISREAD, os.fspath(path).replace(os.sep, '/'))


def require_usable(path: pathlib.Path) -> None:
  """Refuses a path under which Orbax would misplace the arrays."""
  if '://' in str(path) and not str(path).startswith('gs://'):
    raise ValueError(
      f'{path} is neither on a mounted file system nor in gs://. Mount it, or '
      'choose another folder.'
    )
  if found := _misread(path):
    raise ValueError(
      f'Orbax cannot keep checkpoints in {path}, because that path has '
      f'{found[0]!r} in it. Choose another folder.'
    )


@contextlib.contextmanager
def plain_path(folder: pathlib.Path) -> Iterator[pathlib.Path]:
  """The folder, or a symbolic link to it if Orbax would misread its path."""
  if '://' in str(folder) or not _misread(folder):
    yield folder
    return
  with tempfile.TemporaryDirectory() as temporary:
    require_usable(link := pathlib.Path(temporary, 'checkpoints'))
    folder.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder)
    yield link


def write_budget(trees: Tree) -> int | None:
  """The bytes to write at once, if a save would take memory that steps need.

  That is so for large arrays on a CPU, where Orbax's copies lie beside them.
  """
  sizes = [x.nbytes for x in jax.tree.leaves(trees)]
  is_tight = jax.default_backend() == 'cpu' and sum(sizes) > _BUDGET
  return max(_BUDGET, 2 * max(sizes)) if is_tight else None


def writer(budget: int | None) -> Any:
  """Returns an Orbax AsyncCheckpointer that puts a checksum in every chunk."""
  import orbax.checkpoint as ocp

  arrays = ocp.BasePyTreeCheckpointHandler(
    use_zarr3=True,
    compression_spec=_ZstdWithChecksum(),
    save_concurrent_bytes=budget,
  )
  trees = ocp.PyTreeCheckpointHandler(use_zarr3=True, handler_impl=arrays)
  handlers = ocp.DefaultCheckpointHandlerRegistry()
  handlers.add(None, ocp.args.PyTreeSave, trees)
  return ocp.AsyncCheckpointer(
    ocp.CompositeCheckpointHandler(handler_registry=handlers)
  )


def arguments(trees: Mapping[str, Tree], progress: Mapping[str, Any]) -> Any:
  """Returns the `args` of its `save`: a folder for each tree, and for JSON."""
  import orbax.checkpoint as ocp

  return ocp.args.Composite(
    progress=ocp.args.JsonSave(progress),
    **{item: ocp.args.PyTreeSave(tree) for item, tree in trees.items()},
  )


def shapes(folder: pathlib.Path) -> Tree:
  """The shapes and dtypes of a stored tree."""
  import orbax.checkpoint as ocp
  from etils import epath

  with ocp.PyTreeCheckpointer() as reader:
    return abstract(reader.handler.metadata(epath.Path(folder)).tree)


def restore(folder: pathlib.Path, like: Tree) -> Tree:
  """Reads a tree to the shardings in `like`, or without them to the host."""
  import orbax.checkpoint as ocp

  def how(x: Any) -> Any:
    if x.sharding is None:
      return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(jax.Array, x.dtype, sharding=x.sharding)

  with ocp.PyTreeCheckpointer() as reader:
    return reader.restore(folder, restore_args=jax.tree.map(how, like))
