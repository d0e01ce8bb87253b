"""The splits of TensorFlow Datasets and of Hugging Face's data sets."""

import os
import pathlib
from collections.abc import Iterator, Mapping

from jaxlm import extras
from jaxlm.checkpoints.saved import read_json
from jaxlm.data import shards
from jaxlm.data.shards import Record, Shard

INFO = 'dataset_info.json'
Splits = Mapping[str, list[Shard]]


def prepared(folder: pathlib.Path) -> Splits:
  """A folder that TFDS wrote. Its own readers of TFRecords need TensorFlow."""
  info, splits = read_json(folder / INFO), {}
  kind = info.get('fileFormat') or 'tfrecord'
  if kind not in ('tfrecord', 'array_record'):
    raise ValueError(f'{folder} has the format {kind}, which is not supported.')
  for split in info.get('splits', ()):
    lengths, parts = [int(n) for n in split.get('shardLengths', ())], []
    for i, length in enumerate(lengths):
      name = (
        f'{info["name"]}-{split["name"]}.{kind}-{i:05d}-of-{len(lengths):05d}'
      )
      parts.append(_of_length(folder / name, length))
    splits[split['name']] = parts
  return splits


def _of_length(path: pathlib.Path, length: int) -> Shard:
  def read(start: int) -> Iterator[Record]:
    n_read = start
    for record in shards.of_file(path).read(start):
      n_read += 1
      yield record
    if n_read < length:
      raise ValueError(f'{path} ends after {n_read} of its {length} records.')

  return Shard(read, lambda: length, path)


def tfds(name: str, data_dir: str | os.PathLike[str] | None) -> Splits:
  """Finds 'name[/config][:version]', or has TFDS download and prepare it."""
  root = data_dir or os.environ.get('TFDS_DATA_DIR', '~/tensorflow_datasets')
  root = pathlib.Path(root).expanduser()
  path, _, version = name.partition(':')
  found = [
    info.parent
    for pattern in (path, f'{path}/*')  # Without its config, if it has but one.
    for info in root.glob(f'{pattern}/{version or "*.*.*"}/{INFO}')
    if info.parent.name.replace('.', '').isdigit()
  ]
  if len(configs := {folder.parent for folder in found}) > 1:
    names = ', '.join(sorted(str(c.relative_to(root)) for c in configs))
    raise ValueError(f'{root} has several configs of {name}: {names}.')
  if found:
    return prepared(max(found, key=lambda f: [*map(int, f.name.split('.'))]))
  return prepared(_download(name, root))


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
  """Takes 'path[:subset]', as `datasets.load_dataset` does."""
  path, _, subset = name.partition(':')
  cache = None if data_dir is None else os.fspath(data_dir)
  tables = extras.require('datasets').load_dataset(
    path, subset or None, cache_dir=cache
  )
  return {
    str(split): [shards.of_table(table, f'{name} {split}')]
    for split, table in tables.items()
  }
