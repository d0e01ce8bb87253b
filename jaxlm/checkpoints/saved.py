"""What every kind of checkpoint holds."""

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


class Saved(NamedTuple):
  """A model's arrays: by name, or from Trax in order and without names.

  With a `fetch`, they are only shapes so far. That takes the weights' shapes
  with their shardings, and reads the weights and the state. `settings` is JSON
  with each layer's settings that give its weights their meaning, or None if the
  checkpoint records none. `trained_length` is the tokens in the longest row of
  training, if that is known.
  """

  weights: dict[str, Any] | list[Any]
  state: dict[str, Any] | list[Any]
  signature: Tree
  fetch: Callable[[Tree], tuple[Tree, Tree]] | None = None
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
  """A local path, or one such as gs://bucket/run."""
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
  if inputs is None:
    return None
  if isinstance(inputs, tuple | list):
    return [signature_to_json(each) for each in inputs]
  if isinstance(inputs, dict):
    return {'items': {k: signature_to_json(v) for k, v in inputs.items()}}
  shape, dtype = signature(inputs).as_tuple()
  return {'shape': shape, 'dtype': dtype.name}


def signature_from_json(value: Any) -> Tree:
  if value is None:
    return None
  if isinstance(value, list):
    return tuple(map(signature_from_json, value))
  if 'items' in value:
    return {k: signature_from_json(v) for k, v in value['items'].items()}
  return ShapeDtype(value['shape'], value['dtype'])


def require_known_format(version: Any, path: pathlib.Path) -> None:
  if version != FORMAT:
    raise ValueError(
      f'{path} has format {version}, and this jaxlm reads format {FORMAT}. '
      'Upgrade jaxlm.'
    )


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
  """Gives a file to write, which takes the place of `path` only once whole."""
  with _draft(local(path)) as draft:
    yield draft


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
  """Gives a folder to fill, which becomes `path` only once whole."""
  path = local(path).resolve()
  if path.exists() and (path.is_file() or any(path.iterdir())):
    raise FileExistsError(f'{path} exists already. Choose a new folder.')
  if path.is_mount() or path == pathlib.Path.cwd():
    raise FileExistsError(
      f'{path} is a mount point or the working folder, and cannot be replaced. '
      'Choose a new folder inside it.'
    )
  with _draft(path) as draft:
    draft.mkdir()
    yield draft


@contextlib.contextmanager
def _draft(path: pathlib.Path) -> Iterator[pathlib.Path]:
  """A hidden name beside `path`, which is renamed to it if all goes well."""
  path.parent.mkdir(parents=True, exist_ok=True)
  draft = path.with_name(f'.{path.name[:40]}.{uuid.uuid4().hex}')
  with cleanup.removing(draft):
    yield draft
    os.replace(draft, path)


def read_json(path: pathlib.Path) -> dict[str, Any]:
  """An object, which is empty if there is no such file."""
  try:
    fields = json.loads(path.read_bytes()) if path.exists() else {}
  except (ValueError, RecursionError) as error:
    raise ValueError(f'{path} is not valid JSON: {error}') from None
  if not isinstance(fields, dict):
    raise ValueError(f'{path} does not hold a JSON object.')
  return fields
