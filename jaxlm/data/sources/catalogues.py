"""The splits of TensorFlow Datasets and of Hugging Face's data sets."""

import os
import pathlib
import re
from collections.abc import Iterator, Mapping

from jaxlm import extras
from jaxlm.checkpoints.saved import read_json
from jaxlm.data.sources import shards
from jaxlm.data.sources.records import Record
from jaxlm.data.sources.shards import Shard

_INFO, _SPLITS = 'dataset_info.json', 'dataset_dict.json'
Splits = Mapping[str, list[Shard]]


def of_folder(folder: pathlib.Path) -> Splits | None:
  """The splits of a folder that TFDS or `save_to_disk` wrote, if it is one."""
  if names := read_json(folder / _SPLITS).get('splits'):
    return {name: _saved_to_disk(folder / name) for name in names}
  if not (folder / _INFO).exists():
    return None
  if (folder / 'state.json').exists():
    return {'train': _saved_to_disk(folder)}
  return _prepared(folder)


def _saved_to_disk(folder: pathlib.Path) -> list[Shard]:
  """The Arrow files that `datasets.Dataset.save_to_disk` wrote."""
  listed = read_json(folder / 'state.json').get('_data_files')
  paths = [folder / file['filename'] for file in listed or ()]
  missing = [path.name for path in paths if not path.is_file()]
  if listed is None or missing:
    raise FileNotFoundError(
      f'{folder} lacks {missing[0] if missing else "a valid state.json"}. Copy '
      'or save the data set again.'
    )
  return [*map(shards.of_file, paths)]


def _prepared(folder: pathlib.Path) -> Splits:
  """The splits of a folder that TFDS wrote, read without TensorFlow."""
  info, splits = read_json(folder / _INFO), {}
  if 'name' not in info or not isinstance(info.get('splits'), list):
    raise ValueError(
      f'{folder} is not a data set that TFDS prepared or `save_to_disk` wrote. '
      f"Name its files with a glob, such as '{folder}/*.arrow'."
    )
  kind = info.get('fileFormat') or 'tfrecord'
  if kind not in ('tfrecord', 'array_record'):
    raise ValueError(f'{folder} has the format {kind}, which is not supported.')
  for split in info['splits']:
    lengths, parts = [int(n) for n in split.get('shardLengths', ())], []
    for i, length in enumerate(lengths):
      name = (
        f'{info["name"]}-{split["name"]}.{kind}-{i:05d}-of-{len(lengths):05d}'
      )
      parts.append(_of_length(folder / name, length))
    splits[split['name']] = parts
  return splits


def _of_length(path: pathlib.Path, length: int) -> Shard:
  """A shard of TFDS, which must have the `length` that its metadata gives."""

  def read(start: int) -> Iterator[Record]:
    n_read = start
    for record in shards.of_file(path).read(start):
      n_read += 1
      yield record
    if n_read < length:
      raise ValueError(f'{path} ends after {n_read} of its {length} records.')

  # TFDS never rewrites a version, and a pass over one may take hours.
  return Shard(read, lambda: length, path, lambda: shards.fingerprint(path))


def tfds(name: str, data_dir: str | os.PathLike[str] | None) -> Splits:
  """Finds 'name[/config][:version]', or has TFDS download and prepare it."""
  root = data_dir or os.environ.get('TFDS_DATA_DIR', '~/tensorflow_datasets')
  root = pathlib.Path(root).expanduser()
  path, _, version = name.partition(':')
  found = [
    info.parent
    for pattern in (path, f'{path}/*')  # Without its config, if it has but one.
    for info in root.glob(f'{pattern}/{version or "*.*.*"}/{_INFO}')
    if info.parent.name.replace('.', '').isdigit()
  ]
  if len(configs := {folder.parent for folder in found}) > 1:
    names = ', '.join(sorted(str(c.relative_to(root)) for c in configs))
    raise ValueError(f'{root} has several configs of {name}: {names}.')
  if found:
    return _prepared(max(found, key=lambda f: [*map(int, f.name.split('.'))]))
  return _prepared(_download(name, root))


def _download(name: str, root: pathlib.Path) -> pathlib.Path:
  os.environ.setdefault('NO_GCE_CHECK', 'true')
  extras.require('tensorflow')  # Most builders, and the extractor, need it.
  import tensorflow_datasets as library
  from tensorflow_datasets.core import visibility

  # Or an unknown name would be looked up in a cloud bucket.
  visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
  for group in ('text', 'translate', 'summarization'):
    extras.require(f'tensorflow_datasets.{group}', 'tensorflow')
  try:
    builder = library.builder(name, data_dir=root, file_format='array_record')
  except library.core.registered.DatasetNotFoundError:
    raise FileNotFoundError(
      f'{name} is not prepared in {root}, and TFDS has no such data set.'
    ) from None
  builder.download_and_prepare()
  return pathlib.Path(builder.data_dir)


def huggingface(name: str, data_dir: str | os.PathLike[str] | None) -> Splits:
  """The splits of 'path[:subset]', from `datasets.load_dataset`."""
  path, _, subset = name.partition(':')
  folder = pathlib.Path(path)
  if (folder / 'state.json').exists() or (folder / _SPLITS).exists():
    raise ValueError(f'`save_to_disk` wrote {path}, so name it without "hf:".')
  if folder.is_dir() and re.search(r'[*?]|\[.+\]', str(folder.resolve())):
    raise ValueError(
      f'The datasets library would take the path {folder.resolve()} for a '
      'pattern. Rename the folder, or name its files without "hf:".'
    )
  cache = None if data_dir is None else os.fspath(data_dir)
  tables = extras.require('datasets').load_dataset(
    path, subset or None, cache_dir=cache
  )
  return {
    str(split): [shards.of_table(table, f'{name} {split}')]
    for split, table in tables.items()
  }
