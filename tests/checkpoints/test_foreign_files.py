"""The readers of other frameworks' files."""

import collections
import json
import os
import pickle
import shutil
import struct
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import torch_files
from support.paths import IMPORTS
from support.torch_files import View

from jaxlm.checkpoints import stored
from jaxlm.checkpoints.formats import (
  pickles,
  safetensors_file,
  tensorflow_checkpoint,
  torch_file,
)

DTYPES = ['float32', 'float16', jnp.bfloat16]
containers = pytest.mark.parametrize('legacy', [False, True])


def read_all(path):
  tensors = torch_file.tensors(torch_file.read(path), path)
  return {
    name: x.read()
    for name, x in tensors.items()
    if x.shape and x.size * x.dtype.itemsize
  }


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
  monkeypatch.setattr(stored, '_BLOCK', 16)


@pytest.mark.parametrize('name', ['zip.pt', 'legacy.pt'])
def test_what_pytorch_wrote(name):
  base, found = np.arange(24).reshape(4, 6), read_all(IMPORTS / name)
  assert {name: (x.dtype.name, x.tolist()) for name, x in found.items()} == {
    'whole': ('float32', base.tolist()),
    'transposed': ('float32', base.T.tolist()),
    'strided': ('float32', base[1:, 1::2].tolist()),
    'parameter': ('bfloat16', base.tolist()),
    'nested.half': ('float16', base[2].tolist()),
    'nested.long': ('int64', base.tolist()),
  }
  assert torch_file.read(IMPORTS / name)['args'].state == {'heads': 4}


@containers
def test_any_view_of_a_storage_reads_as_numpy_has_it(legacy, tmp_path):
  rng, views, expected = np.random.default_rng(0), {}, {}
  for i in range(100):
    shape = rng.integers(1, 7, rng.integers(1, 4))
    data = rng.normal(size=shape.prod()).astype(DTYPES[i % 3])
    cuts = (slice(rng.integers(n), None, rng.integers(1, 3)) for n in shape)
    x = data.reshape(shape)[tuple(cuts)].transpose(rng.permutation(len(shape)))
    offset = (x.ctypes.data - data.ctypes.data) // x.itemsize
    strides = tuple(n // x.itemsize for n in x.strides)
    views[str(i)], expected[str(i)] = View(data, offset, x.shape, strides), x
  torch_files.save(views, tmp_path / 'file', legacy)
  found = read_all(tmp_path / 'file')
  assert list(found) == list(expected)
  for name, x in expected.items():
    np.testing.assert_array_equal(found[name], x, strict=True)


def test_safetensors_read_in_blocks_as_the_library_wrote_them(tmp_path):
  rng = np.random.default_rng(0)
  arrays = {
    str(i): rng.normal(size=rng.integers(1, 9, 1 + i % 2)).astype(DTYPES[i % 3])
    for i in range(60)
  }
  safetensors.numpy.save_file(arrays, tmp_path / 'file')
  found = safetensors_file.tensors(tmp_path / 'file')
  assert found.keys() == arrays.keys()
  for name, x in arrays.items():
    np.testing.assert_array_equal(found[name].read(), x, strict=True)
    np.testing.assert_array_equal(
      found[name].read('float32'), x.astype('float32'), strict=True
    )


@pytest.mark.parametrize('name', ['zip.pt', 'legacy.pt'])
def test_a_file_cut_anywhere_is_refused(name, tmp_path):
  whole, path = (IMPORTS / name).read_bytes(), tmp_path / name
  for length in [*range(0, len(whole), 41), len(whole) - 1]:
    path.write_bytes(whole[:length])
    with pytest.raises(ValueError, match=f'{name} is truncated'):
      torch_file.read(path)


@containers
def test_changed_bytes_give_tensors_or_a_clear_error(legacy, tmp_path):
  path, rng = tmp_path / 'file', np.random.default_rng(1)
  torch_files.save({k: np.ones((2, 3), 'f') for k in 'ab'}, path, legacy)
  whole, outcomes = np.fromfile(path, np.uint8), collections.Counter()
  for _ in range(400):
    damaged = whole.copy()
    damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
    damaged.tofile(path)
    try:
      outcomes['read'] += all(x.size <= 6 for x in read_all(path).values())
    except ValueError as error:
      outcomes['refused'] += str(path) in str(error)
  assert outcomes.total() == 400
  assert min(outcomes['read'], outcomes['refused']) > 20


@containers
@pytest.mark.parametrize(
  'view',
  [(0, (7,), (1,)), (1, (2, 3), (3, 1)), (0, (2**40,), (1,)), (3, (2,), (-1,))],
)
def test_a_tensor_may_not_leave_its_storage(view, legacy, tmp_path):
  path = tmp_path / 'file'
  torch_files.save({'x': View(np.ones(6, 'f'), *view)}, path, legacy)
  with pytest.raises(ValueError, match=r'more data than|malformed tensor'):
    torch_file.read(path)


def test_an_expanded_tensor_is_not_read(tmp_path):
  huge = View(np.ones(1, 'f'), 0, (2**20, 2**20), (0, 0))
  torch_files.save({'x': huge}, tmp_path / 'file')
  assert torch_file.read(tmp_path / 'file')['x'].dtype == 'V'


def test_a_safetensors_header_may_not_claim_too_much(tmp_path):
  entry = {'dtype': 'F32', 'shape': [2**38], 'data_offsets': [0, 2**40]}
  header = json.dumps({'x': entry}).encode()
  for length in (len(header), 2**60):
    (tmp_path / 'file').write_bytes(struct.pack('<Q', length) + header)
    with pytest.raises(ValueError, match='truncated'):
      safetensors_file.tensors(tmp_path / 'file')


@pytest.mark.parametrize('suffix', ['index', 'data-00000-of-00001'])
@pytest.mark.slow
def test_a_cut_tensorflow_checkpoint_is_refused(suffix, tmp_path):
  folder = shutil.copytree(IMPORTS / 'tf_ctrl' / 'checkpoint', tmp_path / 'c')
  os.truncate(folder / f'model.ckpt-413000.{suffix}', 1000)
  with pytest.raises(ValueError, match='truncated'):
    tensorflow_checkpoint.tensors(tensorflow_checkpoint.find(folder))


class Runs:
  def __init__(self, function, *arguments):
    self.call = function, arguments

  def __reduce__(self):
    return self.call


@containers
def test_a_pickle_runs_nothing_that_it_names(legacy, tmp_path):
  mark = tmp_path / 'mark'
  contents = {
    'x': np.ones(2, 'f'),
    'call': Runs(os.mkdir, str(mark)),
    'code': Runs(eval, f'open({str(mark)!r}, "w")'),
    'nested': Runs(getattr, Runs(__import__, 'this'), 's'),
  }
  pickle.loads(pickle.dumps(contents['call']))
  mark.rmdir()  # So an ordinary unpickler does run it.
  torch_files.save(contents, tmp_path / 'file', legacy)
  assert list(read_all(tmp_path / 'file')) == ['x']
  assert isinstance(torch_file.read(tmp_path / 'file')['call'], pickles.Inert)
  assert not mark.exists()


@pytest.mark.parametrize(
  ('body', 'cause'),
  [
    (b'Nr\xff\xff\xff\x7f.', 'as number 2147483647'),
    (b'\x8e' + struct.pack('<Q', 2**40), 'but only'),
    (b'\x96' + struct.pack('<Q', 2**34), 'but only'),
    (b'\x95' + struct.pack('<Q', 2**40) + b'N.', 'past the end'),
    (b'}N' + b'2\x86' * 80 + b'Ns.', 'tuple of over'),
    (b'}N' + b'\x85' * 10**6 + b'Ns.', 'tuple of over'),
  ],
  ids=['memo', 'bytes', 'bytearray', 'frame', 'doubling', 'nesting'],
)
def test_a_short_pickle_cannot_cost_much(body, cause, tmp_path):
  with zipfile.ZipFile(tmp_path / 'file', 'w') as archive:
    archive.writestr('a/data.pkl', b'\x80\x05' + body)
  with pytest.raises(ValueError, match=cause):
    torch_file.read(tmp_path / 'file')
