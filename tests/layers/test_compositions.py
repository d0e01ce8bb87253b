"""Built-in layers in unusual places decode and train as they evaluate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.zoo import between_embedding_and_head

import jaxlm
from jaxlm import layers as tl
from jaxlm import testing


def token_shift(mode):
  return tl.Residual(tl.ShiftRight(2, mode))


def chunked_gru(mode):
  return tl.ChunkPositions(tl.GRU(16, mode), 4)


@pytest.mark.parametrize('layer', [token_shift, chunked_gru])
def test_generate_gives_the_scores_of_evaluation(layer):
  model_fn = between_embedding_and_head(layer)
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), ids(1, 4)))
  [result] = lm.generate([[1, 2, 3]], 8, logprobs=0)
  [scores] = lm.score([[1, 2, 3, *result.output]])
  assert_close(np.array([t.log_prob for t in result.tokens]), scores[3:])


@pytest.mark.slow
@pytest.mark.parametrize('first', [tl.Shifted, None])
def test_an_inner_shift_keeps_the_promise(first):
  def model_fn(mode):
    trunk = [tl.Embedding(12, 8), token_shift(mode), tl.Dense(12)]
    shift = tl.ShiftRight(mode=mode)
    return first(trunk, mode) if first else tl.Serial(shift, trunk)

  testing.assert_eval_equals_predict(model_fn, length=12)
  testing.assert_isolates_documents(model_fn, length=12)


def test_the_caller_shifts_every_input_in_predict_mode():
  model = tl.Parallel(*(tl.ShiftRight(mode='predict') for _ in range(2)))
  inputs = ids(1, 3), floats(1, 3, 2)
  assert_close(model(inputs), inputs)


@pytest.mark.parametrize(
  'make',
  [
    functools.partial(tl.CausalDepthwiseConv, mode='eval'),
    functools.partial(tl.SinusoidalPositions, mode='eval'),
    functools.partial(tl.Conv1d, 4, 3, padding='SAME'),
  ],
)
def test_chunks_of_positions_change_no_layer_that_mixes_them(make):
  x = floats(1, 6, 4)
  layer = ready(make(), x)
  assert_close(jax.jit(tl.ChunkPositions(layer, 2))(x), jax.jit(layer)(x))


def test_check_names_a_shift_that_the_caller_cannot_make():
  def model_fn(mode):
    shifts = [tl.ShiftRight(mode=mode) for _ in range(2)]
    return tl.Serial(shifts, tl.Embedding(12, 4))

  with pytest.raises(AssertionError, match=r'differ is .* \(at ShiftRight_1,'):
    testing.assert_eval_equals_predict(model_fn, length=6)


def test_check_names_a_chunk_that_changes_the_result():
  def centre(mode):  # The rows of a piece are not those of the batch.
    return tl.Chunk([tl.Dropout(mode=mode), mean], 2)

  mean = tl.Fn('Centre', lambda x: x - jnp.mean(x, 0))
  with pytest.raises(AssertionError, match='differ is Chunk'):
    testing.assert_eval_equals_predict(centre, floats(4, 3, 2))


def test_check_names_a_layer_whose_outputs_change_once_it_has_a_cache():
  class Grows(tl.Layer):
    def forward(self, x):
      outputs = [x] if self.cache is None else [2 * x, x]
      self.cache = x[:, :1]
      return outputs

  def model_fn(mode):
    return tl.Serial(Grows(mode=mode), tl.Fn('First', lambda xs: xs[0]))

  with pytest.raises(AssertionError, match='differ is First'):
    testing.assert_eval_equals_predict(model_fn, floats(2, 3, 2))


def test_layers_after_a_cache_keep_their_keys_on_later_calls():
  class Noise(tl.Layer):
    def forward(self, x):
      return jax.random.normal(self.rng, x.shape)

  model, x = tl.Serial(tl.Cache(Noise()), Noise()), floats(1, 2)
  assert_close(model(x), model(x))
