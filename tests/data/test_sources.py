"""Reading files and data sets."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from support.commands import refuse, succeed
from support.corpora import TEXT
from support.paths import IMPORTS, SHARED
from support.skips import need_shared

from jaxlm import data
from jaxlm.data.sources.formats import plain, tfrecords

RECORDS, SAMPLES = IMPORTS / 'tf_ctrl', SHARED / 'data' / 'trax'
ROWS = [
  {'text': f'Document {i} é\n😀', 'meta': {'tags': ['a', str(i)]}}
  for i in range(23)
]
TEXTS = [row['text'] for row in ROWS]


def fields(source):
  return [record.fields for record in source.records()]


@pytest.fixture
def folder(tmp_path):
  """The same rows in each format, over files of unequal lengths."""
  for i, rows in enumerate((ROWS[:3], ROWS[3:4], [], ROWS[4:])):
    text = '\n \n'.join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / f'{i}.JSONL').write_text(text, 'utf-8-sig', newline='\r\n')
    (tmp_path / f'{i}.jsonl-of-4.gz').write_bytes(gzip.compress(text.encode()))
    table = pyarrow.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / f'{i}.parquet', row_group_size=5)
  return tmp_path


@pytest.mark.parametrize('pattern', ['*.JSONL', '*.gz', '*.parquet'])
def test_splits_are_slices(pattern, folder):
  rng, name = np.random.default_rng(0), folder / pattern
  assert list(data.Source(name)) == TEXTS
  for a, b in rng.integers(-23, 24, (30, 2)):
    assert list(data.Source(name, f'train[{a}:{b}]')) == TEXTS[a:b]
  both = data.Source([name, name], 'train[90%:] + train[:10%]')
  assert list(both) == (TEXTS[21:] + TEXTS[:2]) * 2
  joined = data.Source(name, 'train[5:6]', ['meta/tags', 'text'], '|')
  assert list(joined) == [f'a|5|{TEXTS[5]}']


def test_a_text_file_is_one_document_or_one_a_line(tmp_path, monkeypatch):
  monkeypatch.setattr(plain, '_PASSAGE', 100)
  (tmp_path / 'text').write_text(TEXT, 'utf-8-sig', newline='\r\n')
  passages = list(data.Source(tmp_path / 'text'))
  assert len(passages) > 3
  assert ''.join(passages) == TEXT
  assert list(data.Source(tmp_path / 'text', lines=True)) == TEXT.splitlines()
  assert data.stats(data.Source(tmp_path / 'text'))['documents'] == 1


@pytest.mark.parametrize(
  ('name', 'contents', 'options', 'message'),
  [
    (
      'a.jsonl',
      b'{"text": "a"}\n\n{"text": ',
      [],
      'a.jsonl, line 3, is not JSON',
    ),
    ('a.jsonl', b'1', [], 'line 1, is not a JSON object'),
    ('a.jsonl', b'{"body": "a"}', [], "line 1, has no field 'text', only body"),
    ('a.jsonl', b'{"text": null}', [], "line 1: the field 'text' is not text"),
    ('a.jsonl', b'{"text": "\\ud800"}', [], 'is not text'),
    ('a.txt', b'fine\ncaf\xe9\n', [], 'a.txt, line 2, is not UTF-8'),
    ('a.txt', 'ab'.encode('utf-16-le'), [], 'line 1, is not UTF-8'),
    (
      'a.txt.gz',
      gzip.compress(b'abc' * 99, mtime=0)[:-9],
      [],
      'a.txt.gz is truncated',
    ),
    ('a.txt', b'', [], 'no documents'),
    ('a.parquet', b'PAR1', [], 'a.parquet is not Parquet'),
    ('a.xlsx', b'PK', [], 'a.xlsx: jaxlm does not read'),
    ('a.txt', b'a', ['--split', 'test'], "no split 'test', only train"),
    ('a.txt', b'a', ['--split', 'train[1]'], 'not a split'),
    ('a.txt', b'a', ['--split', 'train[:101%]'], '101%'),
  ],
)
def test_bad_data_is_placed(name, contents, options, message, tmp_path):
  (tmp_path / name).write_bytes(contents)
  assert message in refuse('data', 'stats', tmp_path / name, *options)


def test_stats(folder):
  command = 'data', 'stats', folder / '*.parquet'
  found = json.loads(succeed(*command, '--json').stdout)
  assert found['documents'] == 23
  assert [found['characters'][k] for k in ('min', 'max')] == [14, 15]
  assert found['bytes']['total'] == len(''.join(TEXTS).encode())
  assert found['tokens']['histogram'] == {'32': 23}
  assert '<= 32           23 ####' in succeed(*command).stdout


def test_tensorflows_records_read_without_it():
  script = f"""
import sys
sys.modules['tensorflow'] = None
import numpy as np
from jaxlm import data
tokens = np.load({str(RECORDS / 'record_tokens.npy')!r})
source = data.Source({str(RECORDS / 'train.tfrecords*')!r})
found = np.array(list(data.Read(source, ['input', 'output'], repeat=False)()))
expected = np.stack([tokens[:, :-1], tokens[:, 1:]], axis=1)
assert found.tolist() == 2 * expected.tolist()
"""
  subprocess.run([sys.executable, '-c', script], check=True)


def test_any_damage_to_a_record_is_found(tmp_path):
  whole, path = (RECORDS / 'train.tfrecords').read_bytes(), tmp_path / 'file'
  ends = np.cumsum(
    [len(r) + 16 for r in tfrecords.frames(RECORDS / 'train.tfrecords')]
  )
  for i in set(range(1, len(whole))) - set(ends):
    for damaged in (
      whole[:i],
      whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :],
    ):
      path.write_bytes(damaged)
      with pytest.raises(ValueError, match=f'record {1 + (ends <= i).sum()},'):
        list(tfrecords.frames(path))


@pytest.mark.slow
def test_tensorflow_reads_our_records(folder):
  import tensorflow as tf

  succeed(
    'data',
    'prepare',
    folder / '*.parquet',
    '-o',
    folder / 'out',
    '--format',
    'tfrecords',
  )
  records = tf.data.TFRecordDataset(str(folder / 'out' / 'tokens.tfrecords'))
  examples = (tf.train.Example.FromString(r.numpy()) for r in records)
  tokens = (e.features.feature['tokens'].int64_list.value for e in examples)
  assert [bytes(list(ids)).decode() for ids in tokens] == TEXTS


@pytest.mark.parametrize(
  ('name', 'keys'),
  [
    ('c4', ['text']),
    ('para_crawl/ende', ['en', 'de']),
    ('squad/v1.1:3.0.0', ['question', 'answers/text']),
  ],
)
def test_real_tfds_samples_read_as_in_tensorflow(name, keys):
  import tensorflow as tf

  need_shared(SAMPLES)
  [file] = SAMPLES.glob(f'{name.split("/")[0]}/**/*-train.*')
  spec = dict.fromkeys(keys, tf.io.VarLenFeature(tf.string))
  parsed = (
    tf.io.parse_single_example(r, spec)
    for r in tf.data.TFRecordDataset(str(file))
  )
  expected = [
    b'\n'.join(x for k in keys for x in p[k].values.numpy()).decode()
    for p in parsed
  ]
  source = data.Source(f'tfds:{name}', 'train[20%:]', keys, data_dir=SAMPLES)
  assert list(source) == expected[2:] != []


def test_tfds_prepares_array_records_that_split_as_its_own_do(tmp_path):
  import tensorflow_datasets as tfds

  class JaxlmExample(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version('1.0.0')

    def _info(self):
      features = tfds.features.FeaturesDict({'text': tfds.features.Text()})
      return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, manager):
      return {
        'train': self._generate_examples(TEXTS),
        'test': self._generate_examples('abc'),
      }

    def _generate_examples(self, texts):
      return enumerate({'text': text} for text in texts)

  for split in ('train[10%:50%]+test[:50%]', 'train[-3:]', 'test'):
    found = list(data.Source('tfds:jaxlm_example', split, data_dir=tmp_path))
    own = JaxlmExample(data_dir=tmp_path).as_data_source(split)
    assert found == [row['text'].decode() for row in own]
  stream = data.TFDS('jaxlm_example', tmp_path, keys=['text'], train=False)()
  assert sorted(next(stream) for _ in range(6)) == sorted(
    [(b'a',), (b'b',), (b'c',)] * 2
  )


def test_hugging_face_data_sets(folder, monkeypatch):
  monkeypatch.setattr('datasets.config.HF_HUB_OFFLINE', True)
  (folder / 'set').mkdir()
  (folder / '3.parquet').rename(folder / 'set' / 'train.parquet')
  (folder / '0.parquet').rename(folder / 'set' / 'test.parquet')
  source = data.Source(
    f'hf:{folder / "set"}', 'test+train[1:4]', data_dir=folder / 'cache'
  )
  assert list(source) == TEXTS[:3] + TEXTS[5:8]
