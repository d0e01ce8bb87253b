"""Damage to a stored array or its description is refused, and never loaded."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.arrays import assert_same, floats
from support.commands import refuse, succeed
from support.paths import ROOT

from jaxlm import checkpoints, sharding, tokenizers
from jaxlm.checkpoints import runs
from jaxlm.checkpoints.formats import safetensors_file
from jaxlm.shapes import ShapeDtype

# Orbax leaves its other reads behind when one fails.
pytestmark = pytest.mark.filterwarnings(
  'ignore::pytest.PytestUnraisableExceptionWarning'
)
# Random bits do not compress, so they can be found in the files.
BITS = np.random.default_rng(0).integers(2**32, size=(64, 32), dtype=np.uint32)
MATRIX = BITS.view(np.float32)


def flip(path, offset, bit=0):
  content = bytearray(path.read_bytes())
  content[offset] ^= 1 << bit
  path.write_bytes(content)


def flip_in(folder, piece):
  [path] = [
    p for p in folder.rglob('*') if p.is_file() and piece in p.read_bytes()
  ]
  flip(path, path.read_bytes().index(piece) + len(piece) - 1)


def placed(mesh, *axes):
  spec = jax.sharding.PartitionSpec(*axes)
  return jax.sharding.NamedSharding(sharding.make_mesh(mesh), spec)


@pytest.fixture
def run(tmp_path):
  run = runs.Run(tmp_path)
  tree = {'w': jax.device_put(MATRIX, placed('data=4', 'data'))}
  run.write_manifest()
  run.save({'model': tree, 'trainers': tree}, {'step': 1, 'best': 0.25}, [])
  run.wait()
  return run


@pytest.mark.parametrize(
  ('item', 'dtype', 'mesh'),
  [
    ('model', jnp.float32, None),
    ('model', jnp.bfloat16, 'model=2'),
    ('trainers', jnp.float32, 'model=8'),
  ],
)
def test_a_flipped_bit_in_a_shard(run, item, dtype, mesh):
  place = mesh and placed(mesh, None, 'model')
  like = {'w': jax.ShapeDtypeStruct(MATRIX.shape, dtype, sharding=place)}
  restored = np.asarray(run.restore('1', item, like)['w'])
  is_normal = (abs(MATRIX) > 1e-30) & (abs(MATRIX) < 1e30)
  assert (restored[is_normal] == MATRIX[is_normal].astype(dtype)).all()
  # The lowest bit of a float, which the cast would round away.
  flip_in(run.path / 'checkpoints' / '1' / item, MATRIX[50].tobytes()[:9])
  with pytest.raises(ValueError, match=r'damaged.*checksum.*Restore it'):
    run.restore('1', item, like)


def test_a_flipped_bit_in_the_json_of_a_checkpoint(run):
  assert run.progress('1')['best'] == 0.25
  flip_in(run.path / 'checkpoints' / '1' / 'progress', b'0.25')
  with pytest.raises(ValueError, match=r'damaged.*checksum'):
    run.progress('1')


@pytest.mark.parametrize('lazily', [False, True])
def test_a_flip_of_any_byte_of_a_weights_file(tmp_path, lazily):
  weights = {'w': floats(2, 3), 'b': floats(2).astype(jnp.bfloat16)}
  state = {'count': np.int32(7), 'none': floats(0, 2)}
  signature, path = ShapeDtype((1, 4), 'int32'), tmp_path / 'weights'
  checkpoints.write_file(path, checkpoints.Saved(weights, state, signature))

  def read():
    saved = safetensors_file.read(path, lazily)
    arrays = jax.tree.map(
      lambda x: x.read() if hasattr(x, 'read') else x, saved[:2]
    )
    return jax.tree.map(lambda x: x.tolist(), arrays), saved.signature

  expected = jax.tree.map(lambda x: x.tolist(), (weights, state)), signature
  assert read() == expected
  for offset in range(path.stat().st_size):
    flip(path, offset, offset % 8)
    try:
      assert read() == expected, offset
    except ValueError as error:
      assert str(path) in str(error)
    flip(path, offset, offset % 8)


def test_rows_are_verified_as_they_are_read(tmp_path):
  matrix, path = floats(1001, 1024), tmp_path / 'weights'
  safetensors_file.write_arrays(path, {'w': matrix}, {})
  assert_same(safetensors.numpy.load_file(path)['w'], matrix)
  stored = safetensors_file.tensors(path)['w']
  assert_same(stored.rows(499, 1001), matrix[499:])
  flip(path, -1)
  assert_same(stored.rows(3, 700), matrix[3:700])
  with pytest.raises(ValueError, match='w does not match its checksum'):
    stored.read()


def test_a_flipped_bit_in_a_converted_model(tmp_path):
  succeed('convert', ROOT / 'testdata' / 'format_1' / 'run', tmp_path / 'new')
  flip(tmp_path / 'new' / 'weights.safetensors', -4)
  message = refuse('sample', tmp_path / 'new', '--prompt', 'a')
  assert 'does not match its checksum' in message


@pytest.mark.parametrize(
  ('name', 'piece'),
  [('tokenizer.json', b'abc'), ('run.json', b'"trained_length": 1')],
)
def test_damage_that_parses_in_a_runs_json(name, piece, tmp_path):
  run = runs.Run(tmp_path)
  run.write_manifest()
  run.write_tokenizer(tokenizers.CharTokenizer('abc').to_json())
  run.write_manifest(trained_length=1)
  assert tokenizers.load(tmp_path).decode([2]) == 'c'
  flip_in(tmp_path, piece)
  for source in (tmp_path, tmp_path / 'tokenizer.json'):
    with pytest.raises(ValueError, match=rf'{name} is .*damaged.*checksum'):
      tokenizers.load(source)


def test_settings_are_kept_and_covered(tmp_path):
  path, settings = tmp_path / 'weights', {'attention': {'n_heads': 1234}}
  saved = checkpoints.Saved({'w': floats(2)}, {}, None, settings=settings)
  checkpoints.write_file(path, saved)
  with safetensors.safe_open(path, 'numpy') as file:
    assert json.loads(file.metadata()['jaxlm'])['settings'] == settings
  assert checkpoints.read(path).settings == settings
  flip_in(tmp_path, b'": 1234')
  with pytest.raises(ValueError, match='checksum'):
    checkpoints.read(path)
