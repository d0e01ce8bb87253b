"""Every format and compression gives the records of the clean file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import shutil
import zipfile

import numpy as np
import pyarrow
import pytest
from pyarrow import feather, parquet
from support.commands import refuse, succeed
from support.corpora import take, write

from jaxlm import data, tokenizers
from jaxlm.data.sources import shards
from jaxlm.data.sources.records import field

TEXTS = ['one, two; three', '"Hi," é\t😀', '', 'a\n\nb', ' 007', 'null', '1.0']
ROWS = [{'id': str(i), 'text': text} for i, text in enumerate(TEXTS)]
JSON_LINES = ''.join(json.dumps(row) + '\n' for row in ROWS).encode()


def table(rows=ROWS, **dialect):
  file = io.StringIO()
  writer = csv.DictWriter(file, [*rows[0]], **dialect)
  writer.writeheader()
  writer.writerows(rows)
  return file.getvalue().encode()


def columnar(write_table, **options):
  file = io.BytesIO()
  write_table(pyarrow.Table.from_pylist(ROWS), file, **options)
  return file.getvalue()


def arrow_stream(rows, file):
  with pyarrow.ipc.new_stream(file, rows.schema) as writer:
    writer.write_table(rows, max_chunksize=2)


def zipped(members):
  with zipfile.ZipFile(file := io.BytesIO(), 'w', zipfile.ZIP_DEFLATED) as out:
    for name, contents in members.items():
      out.writestr(zipfile.ZipInfo(name), contents)
  return file.getvalue()


def in_two_frames(codec):
  """As files that were compressed in parallel, or joined, are."""
  halves = JSON_LINES[:50], JSON_LINES[50:]
  return b''.join(pyarrow.compress(h, codec, asbytes=True) for h in halves)


def with_long_window():
  """A zstd frame of one raw block, with the window of `zstd --long=31`."""
  header = b'\x28\xb5\x2f\xfd\0' + bytes([(31 - 10) << 3])
  return header + (len(JSON_LINES) << 3 | 1).to_bytes(3, 'little') + JSON_LINES


COMPRESSED = {
  'a.jsonl.gz': gzip.compress(JSON_LINES),
  'a.jsonl.bz2': bz2.compress(JSON_LINES),
  'a.jsonl.xz': lzma.compress(JSON_LINES),
  'A.JSONL.ZST': in_two_frames('zstd'),
  'a.jsonl.lz4': in_two_frames('lz4'),
  'a.csv.zstd': pyarrow.compress(table(), 'zstd', asbytes=True),
  'a.zip': zipped({'x/': '', 'x/a.csv': table(), '__MACOSX/._a.csv': '\0'}),
}
FILES = COMPRESSED | {
  'long.jsonl.zst': with_long_window(),
  'a.jl': JSON_LINES,
  'a.jsonlines': JSON_LINES,
  'from.parquet.jsonl': JSON_LINES,
  'array.json': b'\xef\xbb\xbf\r\n' + json.dumps(ROWS, indent=2).encode(),
  'strings.json': json.dumps(TEXTS).encode(),
  'a.csv': table(),
  'excel.CSV': b'\xef\xbb\xbf' + table(delimiter=';') + b';\r\n\r\n',
  'capitals.csv': table().replace(b'id,text', b'ID,Text'),
  'joined.csv': table(ROWS[:3]) + table(ROWS[3:]),
  'marked.csv': b''.join(
    b'\xef\xbb\xbf' + table(rows, quoting=csv.QUOTE_ALL)
    for rows in (ROWS[:3], ROWS[3:])
  ),
  'one_column_marked.csv': b''.join(
    b'\xef\xbb\xbf' + table([{'text': text} for text in texts])
    for texts in (TEXTS[:3], TEXTS[3:])
  ),
  'quoted_names.csv': table().replace(b'id,', b'"a; b; c, d",', 1),
  'commas_in_names.tsv': table(delimiter='\t').replace(b'id', b'a, b, c', 1),
  'one_column.csv': table([{'text': text} for text in TEXTS]),
  'a.tsv': table(delimiter='\t'),
  'all_quoted.tsv': table(delimiter='\t', quoting=csv.QUOTE_ALL),
  'a.parquet': columnar(parquet.write_table, row_group_size=3),
  'a.arrow': columnar(arrow_stream),
  'a.feather': columnar(feather.write_feather, chunksize=3),
}


@pytest.mark.parametrize('name', FILES)
def test_each_format_gives_each_record(name, tmp_path):
  (path := tmp_path / name).write_bytes(FILES[name])
  assert list(data.Source(path)) == TEXTS
  assert data.read_documents(path) == [text for text in TEXTS if text]
  for start in range(len(TEXTS) + 1):
    found = shards.of_file(path, lines=True).read(start)
    assert [field(record, 'text') for record in found] == TEXTS[start:]


@pytest.mark.parametrize('name', [*COMPRESSED, 'a.parquet', 'a.feather'])
def test_a_truncated_file_is_named(name, tmp_path):
  (tmp_path / name).write_bytes(FILES[name][:-20])
  assert f'{tmp_path / name} ' in refuse('data', 'stats', tmp_path / name)


@pytest.mark.parametrize(
  ('ending', 'pack'),
  [
    ('bz2', bz2.compress),
    ('xz', lambda text: lzma.compress(text) + bytes(8)),  # With padding.
    ('gz', gzip.compress),
    ('zst', lambda text: pyarrow.compress(text, 'zstd', asbytes=True)),
  ],
)
def test_a_damaged_later_stream_is_refused(ending, pack, tmp_path):
  path, first, second = tmp_path / f'a.txt.{ending}', pack(b'a\n'), pack(b'b')
  path.write_bytes(first + second)
  assert data.read_text(path) == 'a\nb'
  for damaged in (b'?' + second[1:], second[:9]):
    path.write_bytes(first + damaged)
    with pytest.raises(ValueError, match='truncated or corrupt'):
      data.read_text(path)


@pytest.mark.parametrize(
  'texts',
  [
    ['"Hello," she said.', 'Fine'],
    ['"It opens', 'and never closes'],
    ['"Whole"', 'He said "no"'],
    ['"It opens', 'goes on', 'and closes"', 'Fine'],
  ],
)
def test_a_corpus_in_tsv_keeps_its_quotation_marks(texts, tmp_path):
  (path := tmp_path / 'a.tsv').write_text(
    'id\ttext\n' + ''.join(f'1\t{text}\n' for text in texts)
  )
  assert list(data.Source(path)) == texts


@pytest.mark.parametrize('name', ['a.csv.txt', 'a.json.MD', 'a.tab.txt.gz'])
def test_a_last_ending_of_text_makes_plain_text(name, tmp_path):
  pack = gzip.compress if name.endswith('.gz') else bytes
  (tmp_path / name).write_bytes(pack(JSON_LINES))
  assert list(data.Source(tmp_path / name)) == [JSON_LINES.decode()]


def test_a_cell_may_hold_a_book(tmp_path):
  (tmp_path / 'a.csv').write_bytes(table([{'text': 'a, b\n' * 30_000}]))
  assert list(data.Source(tmp_path / 'a.csv')) == ['a, b\n' * 30_000]


@pytest.mark.parametrize(
  ('name', 'contents', 'message'),
  [
    ('a.csv', b'id,text\n1,"a\nb"\n2,b,c\n', 'a.csv, line 4, has 3 cells'),
    ('a.csv', b'id,text\n1,a\n2\n', 'a.csv, line 3, has 1 cells'),
    ('a.csv', b'id,text\n1,"a\n2,b\n', 'a.csv, line 2, is not valid CSV'),
    ('a.csv', b'text,text\na,b\n', "line 1, names two columns 'text'"),
    ('a.csv', b'text\ncaf\xe9\n', 'a.csv, line 2, is not UTF-8'),
    ('a.json', b'[\n{"text": "a"},\n{text}]', 'a.json, line 3, is not JSON'),
    ('a.jsonl.zst', JSON_LINES, 'not compressed as its name says'),
    ('a.zip', zipped({'a.txt': 'a', 'b.txt': 'b'}), 'it holds 2 files'),
    ('a.tar.gz', b'', 'a.tar.gz: jaxlm does not read'),
    ('a.array_record', b'damaged', 'a.array_record, record 1, is truncated'),
    ('part-00000', JSON_LINES, 'Name the file *.jsonl'),
    ('blank', b'\n \n ' + JSON_LINES, 'Name the file *.jsonl'),
    ('array', json.dumps(ROWS).encode(), 'Name the file *.jsonl'),
    ('indented', json.dumps(ROWS, indent=2).encode(), 'Name the file *.jsonl'),
  ],
  ids=lambda value: value if isinstance(value, str) else '',
)
def test_a_refusal_names_the_file_and_place(name, contents, message, tmp_path):
  (tmp_path / name).write_bytes(contents)
  assert message in refuse('data', 'stats', tmp_path / name)


def test_a_folder_from_save_to_disk(tmp_path):
  import datasets

  rows = datasets.Dataset.from_list(ROWS)
  rows.save_to_disk(tmp_path / 'one', num_shards=3)
  both = datasets.DatasetDict(train=rows, test=rows.select([4, 1]))
  both.save_to_disk(tmp_path / 'two')
  assert list(data.Source(tmp_path / 'one')) == TEXTS
  found = data.Source(tmp_path / 'two', 'test+train[:1]')
  assert list(found) == [TEXTS[4], TEXTS[1], TEXTS[0]]
  assert 'without "hf:"' in refuse('data', 'stats', f'hf:{tmp_path}/two')
  (tmp_path / 'one/data-00001-of-00003.arrow').unlink()
  assert 'lacks data-00001' in refuse('data', 'stats', tmp_path / 'one')


def test_a_name_that_exists_is_not_a_pattern(tmp_path):
  for folder in ('d [1]', 'd 1'):
    (tmp_path / folder / 'deep').mkdir(parents=True)
    write(tmp_path / folder / 'a.jsonl', [folder])
    write(tmp_path / folder / 'deep' / 'b.jsonl', [f'{folder}/deep'])
  assert list(data.Source(tmp_path / 'd [1]/*.jsonl')) == ['d [1]']
  every = data.Source(tmp_path / 'd [1]/**/*.jsonl')
  assert list(every) == ['d [1]', 'd [1]/deep']
  assert list(data.Source(tmp_path / 'd [1]*/*.jsonl')) == ['d [1]']
  (tmp_path / 'd 1' / 'd 1').mkdir()
  write(tmp_path / 'd 1' / 'd 1' / 'c.jsonl', ['another'])
  assert list(data.Source(tmp_path / '**/d [1]/*.jsonl')) == ['d [1]']
  assert 'for a pattern' in refuse('data', 'stats', f'hf:{tmp_path}/d [1]')
  shutil.rmtree(tmp_path / 'd [1]')
  assert list(data.Source(tmp_path / 'd [1]/*.jsonl')) == ['d 1']


# As --text reads them.


def test_records_train_as_their_lines_do(tmp_path):
  lines = [f'Door {i} is shut.' for i in range(30)]
  (tmp_path / 'a.txt').write_text(''.join(f'{line}\n' for line in lines))
  records, plain = (
    data.text_inputs(path, 'char', batch_size=2, length=8)
    for path in (write(tmp_path / 'a.jsonl', lines), tmp_path / 'a.txt')
  )
  assert records.tokenizer.to_json() == plain.tokenizer.to_json()
  np.testing.assert_array_equal(
    take(records.train_stream(1), 3), take(plain.train_stream(1), 3)
  )


def test_the_end_token_follows_each_record(tmp_path):
  path = tmp_path / 'a.csv'
  path.write_bytes(table([{'body': body} for body in ('ab', '', 'c') * 4]))
  tokenizer = tokenizers.load('byte').with_conventions(end_token=ord('$'))
  inputs = data.text_inputs(path, tokenizer, 1, 10, 0.5, fields='body')
  assert inputs.end_token == ord('$')
  for stream in (inputs.train_stream, inputs.eval_stream):
    assert tokenizer.decode(next(iter(stream(1)))[0][0]) == 'ab$c$ab$c$'


def test_a_text_may_be_compressed_or_come_from_a_pipe(tmp_path):
  (tmp_path / 'a.txt.xz').write_bytes(lzma.compress(b'one\r\ntwo'))
  assert data.read_text(tmp_path / 'a.txt.xz') == 'one\ntwo'
  reading, writing = os.pipe()
  with open(writing, 'w') as pipe:
    pipe.write('one\ntwo')
  with open(reading):
    assert data.read_text(f'/dev/fd/{reading}') == 'one\ntwo'


@pytest.mark.parametrize('text', ['\n[1] A note\n', '[{{name}}]\n', '{a}\n\nb'])
def test_prose_may_open_with_a_bracket(text, tmp_path):
  (tmp_path / 'prose').write_text(text)
  assert data.read_text(tmp_path / 'prose') == text


@pytest.mark.parametrize('read', [data.read_text, data.Source])
def test_records_in_a_pipe_are_to_be_saved(read):
  reading, writing = os.pipe()
  with open(writing, 'wb') as pipe:
    pipe.write(JSON_LINES)
  with open(reading), pytest.raises(ValueError, match='Save it to a file'):
    read(f'/dev/fd/{reading}')


def test_a_text_may_be_one_long_line(tmp_path, monkeypatch):
  monkeypatch.setattr('jaxlm.data.sources.files.MAX_LINE', 16)
  monkeypatch.setattr('jaxlm.data.sources.formats.plain._PASSAGE', 8)
  monkeypatch.setattr('jaxlm.data.corpora.preparing._GROUP', 20)
  (path := tmp_path / 'text8').write_text(text := 'word ' * 20)
  assert data.read_text(path) == text
  succeed('data', 'prepare', path, '-o', tmp_path / 'out')
  assert (tmp_path / 'out/tokens.bin').read_text() == text
  assert 'line 1, has 16 characters' in refuse('data', 'stats', path, '--lines')
