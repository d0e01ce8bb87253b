import gzip
import os
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support.arrays import assert_same, floats, ids, ready
from support.paths import GOLDEN
from support.zoo import tiny_lm

from jaxlm import checkpoints, models, shapes
from jaxlm import layers as tl

TRAX_FILE = GOLDEN / 'transformer_lm' / 'model.pkl.gz'
TRAX_SIZE = dict(
  vocab_size=16, n_layers=2, d_model=16, d_ff=32, n_heads=2, max_len=32
)


def normed(mode='train'):
  return tl.Serial(
    tl.Dense(3, use_bfloat16=True),
    tl.Dropout(mode=mode),
    tl.BatchNorm(0, momentum=0.5, mode=mode),
  )


def test_round_trip_with_and_without_state(tmp_path):
  path, model = tmp_path / 'new' / 'model.pkl.gz', ready(normed(), floats(4, 2))
  fresh = model.state
  model(floats(4, 2))
  model.save_to_file(path)
  assert safetensors.numpy.load_file(path)['Dense.kernel'].dtype == jnp.bfloat16
  assert_same(normed('eval').init_from_file(path), (model.weights, model.state))
  assert_same(
    normed('eval').init_from_file(path, weights_only=True),
    (model.weights, fresh),
  )
  assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize('trax', [False, True])
@pytest.mark.parametrize(
  ('change', 'message'),
  [
    (dict(n_layers=1), r'has 38 arrays .* has 22|no place for block_1'),
    (dict(n_layers=3), r'has 38 arrays .* has 54|missing .*block_2'),
    (dict(d_ff=8), r'FeedForward.up.kernel has shape \(16, 32\) .* \(16, 8\)'),
  ],
)
def test_a_mismatch_is_named_and_changes_nothing(
  tmp_path, trax, change, message
):
  path = TRAX_FILE if trax else tmp_path / 'model'
  if not trax:
    ready(models.TransformerLM(**TRAX_SIZE), ids(1, 2)).save_to_file(path)
  model = ready(models.TransformerLM(**TRAX_SIZE | change), ids(1, 2))
  before = model.weights
  with pytest.raises(ValueError, match=message):
    model.init_from_file(path)
  assert_same(model.weights, before)


@pytest.mark.parametrize('trax', [False, True])
def test_any_truncation_is_refused(tmp_path, trax):
  path = tmp_path / 'model'
  ready(tiny_lm(), ids(1, 2)).save_to_file(path)
  whole = (TRAX_FILE if trax else path).read_bytes()
  for size in [
    0,
    1,
    len(whole) - 1,
    *np.random.default_rng(0).integers(len(whole), size=30),
  ]:
    path.write_bytes(whole[:size])
    with pytest.raises(ValueError, match='truncated'):
      checkpoints.read(path)


def write_pickle(path, weights, state=(), protocol=4):
  contents = {'flat_weights': weights, 'flat_state': list(state)}
  path.write_bytes(gzip.compress(pickle.dumps(contents, protocol)))
  return path


@pytest.mark.parametrize('protocol', [3, 4, 5])
def test_pickled_arrays_come_back_as_they_were(tmp_path, protocol):
  arrays = [
    np.asfortranarray(floats(3, 2)),
    floats(4).astype('>f8'),
    floats(2, 2).astype(jnp.bfloat16),
    np.int64(7),
    np.array([True, False]),
  ]
  read = checkpoints.read(
    write_pickle(tmp_path / 'm', arrays, protocol=protocol)
  )
  assert [a.dtype.name for a in read.weights] == [a.dtype.name for a in arrays]
  assert [a.tolist() for a in read.weights] == [a.tolist() for a in arrays]


def test_a_pickle_runs_no_code(tmp_path):
  class Touch:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / 'ran'),)

  with pytest.raises(
    ValueError, match=r'names \w+.mkdir, which is not allowed'
  ):
    checkpoints.read(write_pickle(tmp_path / 'm', [Touch()]))
  assert not (tmp_path / 'ran').exists()
  with pytest.raises(ValueError, match='array of object'):
    checkpoints.read(write_pickle(tmp_path / 'm', [np.array([None])]))


def test_trax_state_is_read_past_its_dropout_rates(tmp_path):
  weights = [floats(2, 3), floats(3), floats(3), floats(3)]
  state = [floats(1, 3), floats(1, 3, seed=1), np.int32(5)]
  path = write_pickle(tmp_path / 'm', weights, [np.float32(0.1), *state])
  model = normed()
  model.init_from_file(path, input_signature=shapes.ShapeDtype((4, 2)))
  assert_same(model.state, state)
