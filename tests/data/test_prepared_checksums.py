"""Damage to prepared tokens is found when they are read."""

import shutil

import numpy as np
import pytest
from support.corpora import prepared, take

from jaxlm import data
from jaxlm.data.corpora.prepared import Corpus

TEXTS = [f'Door {i}.' for i in range(1100)]  # Three blocks of each file.


@pytest.fixture(scope='module')
def clean(tmp_path_factory):
  return prepared(tmp_path_factory.mktemp('corpus'), TEXTS)


@pytest.fixture
def folder(clean, tmp_path):
  return shutil.copytree(clean, tmp_path / 'tokens')


def flip(path, index, bit=0):
  np.memmap(path, np.uint8, 'r+')[index] ^= 1 << int(bit)


def read_all(folder):
  """A row of nearly all the training tokens, and those that are held out."""
  inputs = data.prepared_inputs(
    folder, batch_size=1, length=9000, held_out=0.08
  )
  return np.array([*take(inputs.train_stream(1), 1), *inputs.eval_stream(1)])


@pytest.mark.parametrize('name', ['tokens.bin', 'ends.bin'])
def test_a_flipped_bit_is_refused(name, folder):
  rng, size = np.random.default_rng(0), (folder / name).stat().st_size
  for index in (0, 4095, 4096, size - 1, *rng.integers(size, size=8)):
    flip(folder / name, index, bit := rng.integers(8))
    with pytest.raises(ValueError, match=f'{name} is damaged'):
      read_all(folder)
    flip(folder / name, index, bit)


def test_a_row_is_right_or_refused_and_far_blocks_are_not_read(folder):
  whole = np.frombuffer(''.join(TEXTS).encode(), np.uint8)
  ends, corpus = np.cumsum([*map(len, TEXTS)]), Corpus(folder, 0.001)
  with open(folder / 'ends.bin', 'r+b') as file:
    file.seek(4096)  # Every binary search passes through this block.
    file.write(bytes(4096))
  flip(folder / 'tokens.bin', 5000)
  right = []
  for start in range(0, len(whole) - 50, 37):
    try:
      ids, found = corpus.tokens(start, 50), corpus.document_starts(start, 50)
    except ValueError:
      continue
    assert ids.tolist() == whole[start : start + 50].tolist()
    assert found.tolist() == [e - start for e in ends if 0 < e - start < 50]
    right.append(start)
  assert right and 4995 not in right


@pytest.mark.parametrize(
  ('name', 'old', 'new'),
  [
    ('prepared.json', '"end_token": null', '"end_token": 10'),
    ('tokenizer.json', '}', ', "x": 1}'),
  ],
)
def test_the_manifest_and_the_tokenizer_are_covered(name, old, new, folder):
  (folder / name).write_text((folder / name).read_text().replace(old, new))
  with pytest.raises(ValueError, match='changed or damaged'):
    data.prepared_inputs(folder)


def test_lost_checksums_are_not_taken_for_an_older_folder(folder):
  (folder / 'tokens.crc').unlink()
  with pytest.raises(ValueError, match=r'tokens\.crc is truncated or missing'):
    data.prepared_inputs(folder)
