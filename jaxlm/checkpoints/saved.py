"""The contents of a checkpoint, and helpers for paths and atomic writes."""

import contextlib
import json
import os
import pathlib
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxlm.checkpoints import cleanup
from jaxlm.shapes import ShapeDtype, Tree, signature

FORMAT = 1
# Arrays, or `jax.ShapeDtypeStruct`s that stand for them, by name.
ByName = dict[str, Any]


class Saved(NamedTuple):
  """A model's weights and state, as a checkpoint of any format holds them.

  Attributes:
    weights: Arrays by name. Trax's checkpoints have a list, with no names.
    state: The model's other arrays, in the same form.
    signature: The shapes and dtypes of the model's inputs, or None.
    fetch: If given, `weights` and `state` are only shapes so far. It takes the
      weights' shapes with their shardings, and reads (weights, state).
    settings: JSON with each layer's settings that give its weights their
      meaning, such as the number of heads; or None if the checkpoint records
      none.
    trained_length: The tokens in the longest row of training, if it is known.
  """

  weights: ByName | list[Any]
  state: ByName | list[Any]
  signature: Tree
  fetch: Callable[[ByName], tuple[ByName, ByName]] | None = None
  settings: dict[str, Any] | None = None
  trained_length: int | None = None


def local(path: str | os.PathLike[str]) -> pathlib.Path:
  """A path on a mounted file system. A URL such as gs://bucket/x is refused."""
  # With one slash too, which is what pathlib makes of a URL.
  if re.match(r'[a-zA-Z][a-zA-Z0-9+.-]+:/', os.fspath(path)):
    raise ValueError(
      f'{path} is not on a mounted file system, and only the folder of a '
      'training run can be in a bucket. Use a local path and copy it, or mount '
      'the bucket.'
    )
  return pathlib.Path(path).expanduser()


def location(path: str | os.PathLike[str]) -> Any:
  """Returns a `pathlib.Path`, or an `epath.Path` for a gs:// URL."""
  if '://' not in os.fspath(path):
    if os.fspath(path).startswith('gs:/'):
      raise ValueError(
        f'{path} lacks a slash after gs:/, which a pathlib.Path drops. Give '
        'the URL as a string.'
      )
    return pathlib.Path(path).expanduser()
  from etils import epath

  try:
    return epath.Path(path)
  except KeyError:
    raise ValueError(f'{path} is no kind of path that Orbax takes.') from None


def signature_to_json(inputs: Tree) -> Any:
  """Describes the shapes and dtypes of a tree of arrays as JSON."""
  if inputs is None:
    return None
  if isinstance(inputs, tuple | list):
    return [signature_to_json(each) for each in inputs]
  if isinstance(inputs, dict):
    return {'items': {k: signature_to_json(v) for k, v in inputs.items()}}
  shape, dtype = signature(inputs).as_tuple()
  return {'shape': shape, 'dtype': dtype.name}


def signature_from_json(value: Any) -> Tree:
  """Returns the tree of `ShapeDtype`s that `signature_to_json` described."""
  if value is None:
    return None
  if isinstance(value, list):
    return tuple(map(signature_from_json, value))
  if 'items' in value:
    return {k: signature_from_json(v) for k, v in value['items'].items()}
  return ShapeDtype(value['shape'], value['dtype'])


def require_known_format(version: Any, path: pathlib.Path) -> None:
  """Raises unless this release reads the format version found at `path`."""
  if version != FORMAT:
    raise ValueError(
      f'{path} has format {version}, and this jaxlm reads format {FORMAT}. '
      'Upgrade jaxlm.'
    )


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
  """Yields a temporary file to write, and then renames it to `path`."""
  with _temporary(local(path)) as temporary:
    yield temporary


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
  """Yields a temporary folder to fill, and then renames it to `path`."""
  path = local(path).resolve()
  if path.exists() and (path.is_file() or any(path.iterdir())):
    raise FileExistsError(f'{path} exists already. Choose a new folder.')
  if path.is_mount() or path == pathlib.Path.cwd():
    raise FileExistsError(
      f'{path} is a mount point or the working folder, and cannot be replaced. '
      'Choose a new folder inside it.'
    )
  with _temporary(path) as temporary:
    temporary.mkdir()
    yield temporary


@contextlib.contextmanager
def _temporary(path: pathlib.Path) -> Iterator[pathlib.Path]:
  """A hidden name beside `path`, which is renamed to it if all goes well."""
  path.parent.mkdir(parents=True, exist_ok=True)
  temporary = path.with_name(f'.{path.name[:40]}.{uuid.uuid4().hex}')
  with cleanup.removing(temporary):
    yield temporary
    os.replace(temporary, path)


def read_json(path: pathlib.Path) -> dict[str, Any]:
  """Reads a JSON object. A missing file gives an empty one."""
  try:
    fields = json.loads(path.read_bytes()) if path.exists() else {}
  except (ValueError, RecursionError) as error:
    raise ValueError(f'{path} is not valid JSON: {error}') from None
  if not isinstance(fields, dict):
    raise ValueError(f'{path} does not hold a JSON object.')
  return fields
