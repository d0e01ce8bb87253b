"""Sparse and recurrent layers, the tasks for them, and impossible settings."""

import functools
import itertools

import jax
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, floats, ids, ready
from support.zoo import TINY

from jaxlm import data, models, shapes, testing
from jaxlm import layers as tl


@pytest.mark.accelerator
@pytest.mark.parametrize('kind', ['1inN', 'Block'])
def test_decoding_reads_only_the_chosen_weights(kind):
  x = floats(1, 1, 8)
  make = functools.partial(
    *((tl.SparseFF, 32, 8, 3) if kind == '1inN' else (tl.BlockSparseFF, 32, 8))
  )
  whole, decoder = ready(make(mode='eval'), x), make(mode='predict')
  *controller, up, down, bias = map(np.array, jax.tree.leaves(whole.weights))
  if kind == '1inN':
    narrow, widen, offsets = controller
    logits = np.tensordot(x[0, 0] @ narrow, widen, 1) + offsets
    up[logits < logits.max(1, keepdims=True)] = np.nan
    down[logits < logits.max(1, keepdims=True)] = np.nan
  else:
    unused = np.arange(32) // 4 != (x @ controller[0]).argmax()
    up[:, unused] = down[unused] = np.nan
  layout = jax.tree.structure(whole.weights)
  decoder.weights = jax.tree.unflatten(layout, [*controller, up, down, bias])
  assert_close(tl.Accelerate(decoder)(x), whole(x))


@pytest.mark.slow
def test_a_hard_choice_still_trains_the_controller():
  x = floats(2, 5, 8)
  make = functools.partial(
    tl.SparseFF, 16, 4, 3, temperature=0.0, quant_prob=1.0
  )
  layer = ready(make(), x)
  y, pull = jax.vjp(
    lambda w: layer.pure_fn(x, w, layer.state, None)[0], layer.weights
  )
  assert_close(y, ready(make(mode='eval'), x)(x))
  assert all(abs(grad).max() > 1e-3 for grad in jax.tree.leaves(pull(y)))


def test_local_layers_read_a_ring_of_modules():
  x = floats(3, 8)
  layer = ready(tl.SparseDenseWithOptions(12, 8, 'local3', 4), x)
  kernel, bias = layer.weights
  parts = x.reshape(3, 4, 2)
  expected = [
    bias[s]
    + sum(
      parts[:, (s + j - 1) % 4] @ kernel[(s + j - 1) % 4, j] for j in range(3)
    )
    for s in range(4)
  ]
  assert_close(layer(x), np.concatenate(expected, axis=1))


def test_prob_sparse_picks_at_random_only_in_training():
  x = floats(3, 8)
  make = functools.partial(
    tl.SparseDenseWithOptions, 6, 8, 'mult', 2, prob_sparse=0.8
  )
  sparse, layer = ready(make(mode='eval'), x), ready(make(mode='train'), x)
  assert_same(sparse(x), sparse.sublayers[0](x))
  keys = jax.random.split(jax.random.PRNGKey(0), 400)
  ys = jax.vmap(
    lambda key: layer.pure_fn(x, layer.weights, layer.state, key)[0]
  )(keys)
  assert 0.72 < np.isclose(ys, sparse(x), atol=1e-5).all((1, 2)).mean() < 0.88


@pytest.mark.accelerator
def test_sru_is_its_recurrence_within_each_document():
  x, segments = floats(1, 37, 4), np.repeat([[1, 2]], [20, 17], axis=1)
  layer = ready(tl.SRU(4, tl.Tanh()), x)
  kernel, bias = jax.tree.leaves(layer.weights)
  reset, forget, value = np.split(x[0] @ kernel + bias, 3, axis=1)
  reset, forget = (1 / (1 + np.exp(-a)) for a in (reset, forget))
  expected, c = [], 0
  for t in range(37):
    c = forget[t] * c * (t != 20) + (1 - forget[t]) * value[t]
    expected.append(reset[t] * np.tanh(c) + 3**0.5 * (1 - reset[t]) * x[0, t])
  y = tl.Accelerate(layer)(x, context=tl.Context(segments=segments))
  assert_close(y[0], np.array(expected))


def test_an_lstm_hands_over_its_state():
  x, zeros = floats(2, 7, 3), np.zeros((2, 10), np.float32)
  layer = ready(tl.LSTM(5, return_state=True, initial_state=True), (x, zeros))
  first, state = layer((x[:, :4], zeros))
  second, state = layer((x[:, 4:], state))
  assert_close((np.concatenate([first, second], 1), state), layer((x, zeros)))


def test_scan_along_the_first_axis():
  x, total = floats(6, 2), tl.Fn('Total', lambda x, c: (x + c, x + c), 2)
  assert_close(tl.Scan(total)((x[:, 0], 0)), (x[:, 0].cumsum(), x[:, 0].sum()))


class Brittle(tl.Layer):
  """Chooses between two scores `gap` apart, and decodes the other way round."""

  def __init__(self, gap, mode):
    super().__init__(mode=mode)
    self._lead = -gap if mode == 'predict' else gap

  def forward(self, x):
    lead = jax.numpy.where(
      self.positions(x) + 0 * x[..., 0] == 5, self._lead, 1
    )
    return (
      x + tl.choose(jax.numpy.stack([1 + lead, 1 + 0 * lead], -1))[..., None]
    )


class Drifts(tl.Layer):
  def __init__(self, mode):
    super().__init__(mode=mode)

  def forward(self, x):
    return x + (self.mode == 'predict') * (self.positions(x) >= 7)[..., None]


def test_only_a_tie_excuses_another_choice():
  x = floats(1, 9, 2)
  with pytest.warns(UserWarning, match='Row 0 .* position 5'):
    testing.assert_eval_equals_predict(functools.partial(Brittle, 1e-6), x)
  with pytest.raises(AssertionError, match=r'Brittle.*position 5'):
    testing.assert_eval_equals_predict(functools.partial(Brittle, 1e-3), x)

  def tied_and_broken(mode):
    return tl.Serial(Brittle(0.0, mode), Drifts(mode))

  with pytest.raises(AssertionError, match=r'Drifts.*position 7'):
    testing.assert_eval_equals_predict(tied_and_broken, x)


@pytest.mark.parametrize('encdec', [False, True])
def test_addition_inputs_add_up(encdec):
  inputs = data.addition_inputs(
    13, 50, 12, 20, 24, pad_to_multiple=8, encdec=encdec
  )
  for stream, lengths in (
    (inputs.train_stream, range(3, 13)),
    (inputs.eval_stream, range(20, 25)),
  ):
    for x, y, weights in zip(*next(stream(1)), strict=True):
      text = ''.join('_0123456789+='[i] for i in x).strip('_=').split('=')[0]
      total = ''.join(str(i - 1) for i in y[weights > 0])
      assert sum(map(int, text[::-1].split('+'))) == int(total[::-1])
      assert len(text) in lengths and len(x) % 8 == 0


def test_copy_inputs_cover_their_lengths_and_resume():
  inputs = data.sequence_copy_inputs(
    5, 3, 4, 2, 3, reverse=True, pad_to_multiple=4
  )
  stream, lengths = inputs.train_stream(1), set()
  for x, y, weights in itertools.islice(stream, 30):
    lengths.add(n := int(weights[0].sum()))
    assert_same(y[weights > 0].reshape(3, n), x[:, n:0:-1])
    assert set(x[:, 1 : n + 1].flat) <= {1, 2, 3} and not x[:, [0, n + 1]].any()
  assert lengths == {1, 2, 3}
  again = inputs.train_stream(1)
  again.set_state(stream.get_state())
  assert_same(next(again), next(stream))


def lm(**options):
  model = models.ReformerLM(12, n_layers=1, **TINY, **options)
  model.init(shapes.signature(ids(1, 20)))


AXIAL = dict(pos_type='axial', pos_axial_shape=(4, 4), pos_d_axial_embs=(8, 8))


@pytest.mark.parametrize(
  ('build', 'named'),
  [
    (lambda: tl.LSHSelfAttention(n_buckets=7), 'n_buckets'),
    (lambda: tl.PureLSHSelfAttention(n_buckets=[4, 3]), 'n_buckets'),
    (lambda: tl.LSHSelfAttention(n_hashes=0), 'n_hashes'),
    (lambda: tl.LSHSelfAttention(chunk_len=0), 'chunk_len'),
    (lambda: tl.SelfAttention(n_chunks_before=1), 'chunk_len'),
    (lambda: tl.SelfAttention(mode='predict'), 'causal'),
    (lambda: tl.PureLSHSelfAttentionWrapper(num_weights=4), 'num_weights'),
    (lambda: lm(**AXIAL), 'pos_axial_shape'),
    (lambda: lm(**AXIAL | {'pos_d_axial_embs': (8, 4)}), 'pos_d_axial_embs'),
    (lambda: lm(pos_type='axail'), 'pos_type'),
    (lambda: lm(**AXIAL | {'pos_type': 'fixed_base'}), 'pos_type'),
    (lambda: lm(ff_sparsity=(4, 4, 0.1, 3.0)), 'quant_prob'),
    (lambda: lm(loss_sparsity=3, loss_sparsity_type='local'), 'loss_sparsity'),
    (
      lambda: ready(models.RNNLM(5, 4, rnn_cell=tl.GRUCell), ids(1, 2)),
      'multiplier=1',
    ),
    (lambda: lm(ff_sparsity=5), 'ff_sparsity'),
    (lambda: lm(loss_sparsity=5), 'loss_sparsity'),
    (lambda: lm(loss_sparsity=2, loss_sparsity_type='x'), 'sparsity_type'),
    (lambda: lm(attention_type=tl.Attention), 'not causal'),
    (lambda: tl.SparseFF(24, 5), 'n_elements_in_block'),
    (lambda: tl.BlockSparseFF(24, 5), 'n_experts'),
    (lambda: tl.FactoredDense(5, 8, 8), 'n_modules'),
    (lambda: tl.ModularCausalAttention(8, 2, 3), 'sparsity'),
    (lambda: tl.MultiplicativeConvCausalAttention(8, 2, 3), 'sparsity'),
    (lambda: tl.ReversibleSerial(tl.Dense(2)), r'layers\[0\] is Dense'),
    (lambda: tl.ReversibleSelect([1, 1]), 'indices'),
    (lambda: data.addition_inputs(13, 2, 2, 3, 4), 'train_length'),
  ],
)
def test_impossible_settings_are_refused(build, named):
  with pytest.raises(ValueError, match=named):
    build()
