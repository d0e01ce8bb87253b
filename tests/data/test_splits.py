"""Splits select what TFDS selects."""

import pytest
from support.corpora import write

from jaxlm import data

LENGTHS = [3, 1, 1000, 21]  # A tenth of the sum is half way between records.


@pytest.fixture(scope='module')
def pattern(tmp_path_factory):
  folder = tmp_path_factory.mktemp('shards')
  for i, length in enumerate(LENGTHS):
    write(folder / f'{i}.jsonl', [f'{i} {j}' for j in range(length)])
  return folder / '*.jsonl'


@pytest.mark.parametrize(
  'split',
  [
    'all',
    'train[:1shard]',
    'train[-1shard]',
    'train[1shard:3shard]',
    'train[:1_000]',
    'train[-10%:]',
    'train[-30%:-10%]',
    'train[:0.5%] + train[-3:]',
    'train[9:2]',
  ],
)
def test_a_split_has_the_records_that_tfds_would_read(split, pattern):
  import tensorflow_datasets as tfds

  names = tfds.core.ShardedFileTemplate('x', '{SHARD_INDEX}', 'x', 'train', 'x')
  info = tfds.core.SplitInfo('train', LENGTHS, 0, names)
  expected = [
    f'{int(file.basename())} {j}'
    for file in tfds.core.SplitDict([info])[split].file_instructions
    for j in range(file.skip, file.skip + file.take)
  ]
  assert list(data.Source(pattern, split)) == expected


@pytest.mark.parametrize(
  'bounds', ['[:1026]', '[:101%]', '[1:2:3]', '[5', '[]']
)
def test_bad_bounds_are_refused(bounds, pattern):
  with pytest.raises(ValueError, match='not a split of its 1,025 records'):
    data.Source(pattern, f'train{bounds}')
