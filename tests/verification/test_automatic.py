"""Training and decoding test a model of the user's own before they use it."""

import contextlib
import functools
import itertools

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import zoo
from support.arrays import ids, ready
from support.training import make_loop
from support.zoo import between_embedding_and_head, decoder

import jaxlm
from jaxlm import data, optimizers, verification
from jaxlm import layers as tl
from jaxlm.core import binding, tree
from jaxlm.decoding import session
from jaxlm.supervised import decoding, trainer_lib
from jaxlm.training import Loop, TrainTask
from jaxlm.verification import running, shortening

TOKENS = ids(4, 16)
PLAIN = TOKENS, TOKENS, np.ones(TOKENS.shape, np.float32)
PACKED = data.Packed(*PLAIN, np.broadcast_to(np.arange(16) // 6, (4, 16)))


class RunsOn(tl.Layer):
  """It decodes, but does not start afresh at a document."""

  def __init__(self, mode):
    super().__init__(mode=mode)

  def forward(self, x):
    sums = jnp.cumsum(self.context.mask(x), axis=1)
    sums += 0 if self.cache is None else self.cache
    self.cache = sums[:, -1:]
    return sums


def Forgets(mode):
  return tl.Fn('Forgets', lambda x: jnp.cumsum(x, axis=1))


def Peeks(mode):
  return tl.Fn('Peeks', lambda x: x + 0.1 * jnp.roll(x, -1, axis=1))


def with_attention(layer, **options):
  """The layer follows a projection that starts at zero."""

  def attention(d_model, mode, **settings):
    return [tl.CausalAttention(d_model, mode=mode, **settings), layer(mode)]

  return functools.partial(decoder, attention=attention, **options)


def train(model_fn, folder=None):
  inputs = data.Inputs(lambda n_devices: itertools.repeat(PLAIN))
  return trainer_lib.train(
    folder, model_fn, inputs=inputs, optimizer=optimizers.SGD, mesh='data=1'
  )


def check_all(model_fn, batch=PLAIN):
  model, evaluated = model_fn(mode='train'), model_fn(mode='eval')
  binding.load(
    evaluated, ready(model, batch[:2] if model.n_in > 1 else batch[0])
  )
  verification.require_trainable(model, evaluated, batch)
  verification.require_language_model(model_fn, evaluated, batch)


@pytest.fixture
def runs(monkeypatch):
  """The models that the checks have run to the end, once for each call."""
  found, call = [], running.Runner.__call__

  def record(self, *args, **kwargs):
    result = call(self, *args, **kwargs)
    found.append(self.model)
    return result

  monkeypatch.setattr(running.Runner, '__call__', record)
  return found


def test_a_leak_is_refused_only_if_rows_are_packed():
  model_fn = between_embedding_and_head(RunsOn)
  with pytest.raises(ValueError, match=r'packed document.*RunsOn.*isolate'):
    make_loop(batches=itertools.repeat(PACKED), model=model_fn)
  make_loop(batches=itertools.repeat(PLAIN), model=model_fn)


def test_a_model_that_sees_its_targets_is_refused():
  with pytest.raises(ValueError, match=r'sees the tokens.*Peeks'):
    make_loop(model=between_embedding_and_head(Peeks))


def test_a_text_model_with_no_shift_is_refused():
  model = ready(tl.Serial(tl.Embedding(11, 4), tl.Dense(11)), TOKENS)
  model_fn = lambda mode: model  # noqa: E731
  verification.require_language_model(model_fn, model, PLAIN)
  with pytest.raises(ValueError, match=r'sees the tokens.*ShiftRight'):
    verification.require_language_model(model_fn, model, PLAIN, is_text=True)


def test_an_autoencoder_may_see_its_targets():
  def autoencoder(mode):
    code = [tl.Embedding(12, 4), tl.Mean(axis=1, keepdims=True)]
    shifted = [tl.ShiftRight(mode=mode), tl.Embedding(12, 4)]
    return tl.Serial(tl.Branch(code, shifted), tl.Add(), tl.Dense(12))

  make_loop(model=autoencoder)


@pytest.mark.parametrize('axis', [0, 2])
def test_microbatches_refuse_a_loss_that_mixes_rows(axis):
  centre = tl.Fn('Centre', lambda x: x - x.mean(axis, keepdims=True))
  loss = tl.Serial(centre, tl.WeightedCategoryCrossEntropy())
  task = TrainTask([PLAIN], loss, optimizers.SGD(), n_microbatches=2)
  refusal = pytest.raises(ValueError, match='mixes rows')
  with contextlib.nullcontext() if axis else refusal:
    Loop(zoo.tiny_lm(mode='train'), task, n_devices=1)


def not_for_decoding(mode):
  if mode == 'predict':
    raise ValueError('It only scores.')
  return Forgets(mode)


@pytest.mark.parametrize('layer', [Forgets, not_for_decoding])
def test_a_model_that_does_not_decode_still_scores(layer, monkeypatch):
  monkeypatch.setattr(session, 'CHUNK', 8)
  model_fn = between_embedding_and_head(layer)
  model = ready(model_fn('eval'), TOKENS)
  lm, row = jaxlm.LanguageModel(model_fn, model), TOKENS[0]
  expected = jax.nn.log_softmax(model(TOKENS))[0, np.arange(16), row]
  np.testing.assert_allclose(lm.score([row])[0], expected, atol=1e-5)
  with pytest.raises(ValueError, match=r'Decoding does not|only scores'):
    lm.generate([[1]], 1)


def test_train_refuses_a_model_that_would_decode_otherwise(tmp_path):
  with pytest.raises(ValueError, match=r'Decoding does not.*Forgets'):
    train(between_embedding_and_head(Forgets), tmp_path / 'run')
  assert not list(tmp_path.glob('run/*'))


def test_the_first_decode_refuses_a_mismatch():
  model_fn = between_embedding_and_head(Forgets)
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), TOKENS))
  with pytest.raises(ValueError, match=r'Decoding does not.*Forgets'):
    lm.generate([[1, 2]], 2)
  with pytest.raises(ValueError, match=r'Decoding does not.*Forgets'):
    decoding.autoregressive_sample(lm.model('predict'))


def test_a_model_that_predicts_two_ahead_does_not_generate():
  gin.bind_parameter('ShiftRight.n_positions', 2)
  lm = jaxlm.LanguageModel(zoo.tiny_lm, ready(zoo.tiny_lm(), TOKENS))
  with pytest.raises(ValueError, match='2 tokens ahead'):
    lm.generate([[1, 2]], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('model_fn', 'message'),
  [
    (with_attention(RunsOn), r'packed.* block_0.RunsOn'),
    (with_attention(RunsOn, start_token=False), r'packed.* block_0.RunsOn'),
    (
      with_attention(lambda mode: Peeks(mode) if mode == 'train' else None),
      'sees the tokens.*Peeks',
    ),
    (
      between_embedding_and_head(lambda mode: tl.GRU(16, mode='eval')),
      'Decoding does not',
    ),
    (
      lambda mode: tl.Serial(
        tl.Embedding(11, 8), tl.ShiftRight(mode=mode), tl.Dense(11)
      ),
      'Decoding does not.*differ is ShiftRight',
    ),
  ],
)
def test_faults_behind_zero_weights_and_in_compositions(model_fn, message):
  model, evaluated = model_fn(mode='train'), model_fn(mode='eval')
  model.init(TOKENS)
  binding.load(evaluated, model)
  with pytest.raises(ValueError, match=message):
    verification.require_trainable(model, evaluated, PACKED)
    verification.require_language_model(model_fn, evaluated, PACKED)


@pytest.mark.parametrize('name', zoo.MODELS)
def test_which_models_are_stock(name):
  own = 'convolutions', 'shared block', 'own layer', 'Trax-style state'
  assert zoo.MODELS[name](mode='eval').is_stock == (name not in own)


def test_a_stock_model_is_not_run_unless_it_is_given_other_layers(runs):
  gin.parse_config('DecoderLM.norm = @scope/LayerNorm')
  check_all(decoder, PACKED)
  assert not runs
  assert not decoder(norm=lambda: tl.Softmax(axis=1)).is_stock
  assert not decoder(norm=functools.partial(tl.Softmax, axis=1)).is_stock
  assert not tl.Serial(decoder(), tl.Softmax(axis=1)).is_stock
  changed = decoder()
  changed.sublayers[3].sublayers[0] = Peeks('train')
  assert not changed.is_stock


def test_a_deep_model_is_tested_on_one_block_of_each_kind():
  model = with_attention(RunsOn, n_layers=6, window=(3, None))(mode='eval')
  dropped = shortening.repeats(ready(model, TOKENS))
  blocks = {x.name for x in shortening.without(model, dropped).sublayers}
  assert {x for x in blocks if 'block' in x} == {'block_0', 'block_1'}


def in_bfloat16(mode):
  narrow = tl.Fn('Narrow', lambda x: x.astype(jnp.bfloat16))
  return [narrow, tl.Dense(16, use_bfloat16=True), RunsOn(mode)]


def hashed(mode):
  return zoo.lsh()(2, 8, 8, causal=True, mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('layer', 'batch'),
  [
    (in_bfloat16, PLAIN),
    (hashed, PACKED),
    (zoo.TraxStyleCounter, PLAIN),
    (functools.partial(tl.BatchNorm, (0, 1)), PACKED),
    (functools.partial(tl.SparseFF, 16, 4, 2), PACKED),
    (lambda mode: tl.Dropout(0.5), PACKED),
  ],
)
def test_sound_layers_are_tested_and_pass(layer, batch, runs):
  check_all(between_embedding_and_head(layer), batch)
  assert any('predict' in tree.modes(model) for model in runs)


@pytest.mark.slow
def test_a_translator_of_the_users_own_is_tested(runs):
  def model_fn(mode, activation=tl.Relu):
    return zoo.tiny_translator(mode=mode, ff_activation=lambda: activation())

  batch = 1 + ids(4, 9, vocab_size=10), *PLAIN[1:]
  check_all(model_fn, batch)
  assert runs
  with pytest.raises(ValueError, match=r'sees the tokens.*Peeks'):
    check_all(functools.partial(model_fn, activation=lambda: Peeks('')), batch)


@pytest.mark.slow
@pytest.mark.parametrize(
  'options', [{'quantize': 'int8'}, {'mesh': 'data=2,model=2'}]
)
def test_the_first_decode_takes_quantised_and_sharded_weights(options, runs):
  model_fn = with_attention(RunsOn, tie_embeddings=True)
  weights = ready(model_fn(mode='eval'), TOKENS)
  lm = jaxlm.LanguageModel(model_fn, weights, **options)
  assert len(lm.generate([[1, 2]], 2)[0]) == 2
  assert runs


def test_models_that_predict_no_next_token_are_let_through():
  labels = ids(4, vocab_size=2)
  classifier = tl.Serial(
    tl.ShiftRight(), tl.Embedding(11, 4), tl.Mean(axis=1), tl.Dense(2)
  )
  verification.require_trainable(
    ready(classifier, TOKENS), classifier, (TOKENS, labels)
  )
  tagger = ready(between_embedding_and_head(Peeks)('train'), TOKENS)
  verification.require_trainable(tagger, tagger, (TOKENS, TOKENS % 2))
  # It looks ahead only in a prefix, which the loss leaves out.
  early = (np.arange(16) < 8)[:, None]
  both_ways = tl.Fn('Prefix', lambda x: x + early * x[:, :8].mean(1)[:, None])
  model = between_embedding_and_head(lambda mode: both_ways)('train')
  weights = PLAIN[2] * ~early[:, 0]
  ready(model, TOKENS)
  verification.require_trainable(model, model, (TOKENS, TOKENS, weights))
  with pytest.raises(ValueError, match='sees the tokens'):
    verification.require_trainable(model, model, PLAIN)
