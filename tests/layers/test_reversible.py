"""Reversible stacks, chunking and the layer-at-a-time trainer."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import (
  assert_close,
  assert_same,
  floats,
  ids,
  lm_batches,
  ready,
)
from support.zoo import TINY, tiny_lm

from jaxlm import layers as tl
from jaxlm import models, optimizers, shapes
from jaxlm.kernels import hardware
from jaxlm.layers import choices
from jaxlm.layers.attention import hashing
from jaxlm.optimizers.trainers import blocks
from jaxlm.supervised import training

pytestmark = pytest.mark.accelerator
KEY = jax.random.PRNGKey(3)
lsh = functools.partial(
  tl.LSHSelfAttention, chunk_len=3, n_hashes=2, n_buckets=4
)
reformer_lm = functools.partial(
  models.ReformerLM, 11, d_attention_key=4, d_attention_value=4, **TINY
)


def gradient(layer, x, context=None):
  def loss(weights, x):
    y, _ = layer.pure_fn(x, weights, layer.state, KEY, context=context)
    return sum((a * floats(*a.shape)).sum() for a in jax.tree.leaves(y))

  return jax.jit(jax.grad(loss, (0, 1), allow_int=True))(layer.weights, x)


def assert_near(actual, expected, tolerance=1e-4):
  """Each array, by its own norm."""
  for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
    assert 0 < np.linalg.norm(want) >= np.linalg.norm(got - want) / tolerance


def ordinary_gradient(monkeypatch, *args):
  with monkeypatch.context() as patch:
    patch.setattr(tl.ReversibleSerial, 'forward', tl.Serial.forward)
    return gradient(*args)


@pytest.mark.slow
def test_gradients_with_dropout_lsh_and_sparse_ff(monkeypatch):
  tokens = ids(2, 20)
  model = reformer_lm(
    n_layers=12, attention_type=lsh, ff_sparsity=4, dropout=0.2
  )
  ready(model, tokens)
  expected, _ = ordinary_gradient(monkeypatch, model, tokens)
  assert_near(gradient(model, tokens)[0], expected)


class Switch(tl.Layer):
  """Scales by a weight that depends on the sign of each input."""

  def init_weights_and_state(self, input_signature):
    self.weights = jnp.array([1.0, 2.0])

  def forward(self, x):
    return self.weights[tl.choose(x[..., None], mirrored=True)] * (1 + x)


@pytest.mark.parametrize('chunk', [None, 4])
def test_the_backward_pass_repeats_the_forward_choices(chunk, monkeypatch):
  # The second half adds so much to the first one's input that its sign is lost.
  switch = tl.ChunkPositions(Switch(), chunk) if chunk else Switch()
  stack = tl.ReversibleSerial(
    tl.ReversibleHalfResidual(switch),
    tl.ReversibleSwap(),
    tl.ReversibleHalfResidual(tl.Fn('Large', lambda x: 0 * x + 1e3)),
  )
  x = floats(2, 5, 3), 1e-7 * floats(2, 5, 3, seed=1)
  ready(stack, x)
  assert_near(gradient(stack, x), ordinary_gradient(monkeypatch, stack, x))


class Scale(tl.ReversibleLayer):
  def init_weights_and_state(self, input_signature):
    self.weights = jnp.ones(input_signature.shape[-1])

  def forward(self, x):
    return x * self.weights + jax.random.normal(self.rng, x.shape)

  def reverse(self, output, weights=(), state=(), new_state=(), rng=None):
    return (output - jax.random.normal(rng, output.shape)) / weights


def assorted():
  shared = tl.ReversibleHalfResidual(
    tl.Dense(4), tl.BatchNorm(axis=(0, 1)), tl.Tanh()
  )
  gate = tl.Fn('Gate', lambda x, mask: x * mask[..., None])
  return [
    tl.ReversibleSelect([0, 0, 1]),
    shared,
    Scale(),
    tl.ReversibleSerial(tl.ReversibleSwap(), shared, name='inner'),
    tl.ReversibleHalfResidual(tl.Dense(4), attention_layer=gate),
    tl.ReversibleConcatenatePair(),
  ]


@pytest.mark.parametrize('platform', ['cpu', 'gpu'])
def test_own_layers_shared_weights_state_and_masks(platform, monkeypatch):
  # Both run here.
  monkeypatch.setattr(hardware, 'platform', lambda arrays: platform)
  x = floats(3, 5, 4), ids(3, 5) > 3
  layers = assorted()
  stack, plain = ready(tl.ReversibleSerial(layers), x), tl.Serial(layers)
  (dw, (dx, _)), (want_dw, (want_dx, _)) = (
    gradient(stack, x),
    gradient(plain, x),
  )
  assert_close((dw, dx), (want_dw, want_dx), 1e-4)

  values = stack.weights, stack.state
  y, state = jax.jit(stack.pure_fn)(x, *values, KEY)
  assert_close((y, state), jax.jit(plain.pure_fn)(x, *values, KEY))
  assert_close(jax.jit(stack.reverse)(y, *values, state, KEY)[0], x[0], 1e-4)


@pytest.mark.slow
def test_activation_memory_is_flat_in_depth():
  def temporaries(n_layers):
    tokens = ids(1, 4096)
    model = reformer_lm(
      n_layers=n_layers,
      max_len=4096,
      d_ff=256,
      dropout=0.0,
      attention_type=functools.partial(tl.SelfAttention, chunk_len=32),
    )
    weights, state = model.weights_and_state_signature(shapes.signature(tokens))
    model.init(shapes.signature(tokens))
    grad = jax.grad(lambda w, x: model.pure_fn(x, w, state, KEY)[0].sum())
    program = jax.jit(grad).lower(shapes.abstract(weights), tokens).compile()
    return program.memory_analysis().temp_size_in_bytes

  assert temporaries(12) < 1.1 * temporaries(2)


@pytest.mark.slow
def test_chunked_feed_forward_and_attention_change_nothing_but_memory():
  tokens, results = ids(4, 31), []
  for size in (0, 2):
    model = reformer_lm(
      n_layers=1,
      ff_sparsity=4,
      ff_chunk_size=12 * size,
      attention_chunk_size=size,
      attention_type=lsh,
      mode='eval',
    )
    results.append(gradient(ready(model, tokens), tokens)[0])
  assert_close(*results, 1e-4)


@pytest.mark.slow
def test_a_chunked_loss_has_the_same_gradient_in_less_memory():
  tokens = ids(4, 31, vocab_size=2000)
  batch = tokens, tokens, np.float32(ids(4, 31) % 3 * (np.arange(31) > 7))
  lm = models.TransformerLM(2000, n_layers=0, **TINY)
  ready(tl.Serial(lm, tl.WeightedCategoryCrossEntropy()), batch)
  results, sizes = [], []
  for size in (0, 12):
    model = blocks.chunk_loss([lm, tl.CrossEntropyLossWithLogSoftmax()], size)
    f = jax.jit(
      jax.value_and_grad(lambda w, x, m=model: m.pure_fn(x, w, m.state, KEY)[0])
    )
    results.append(f(model.weights, batch))
    # Large enough for the logits to outweigh a GPU library's own workspace.
    large = tuple(jax.ShapeDtypeStruct((512, 31), x.dtype) for x in batch)
    memory = f.lower(model.weights, large).compile().memory_analysis()
    sizes.append(memory.temp_size_in_bytes)
  assert_close(*results)
  assert sizes[1] < sizes[0] / 2


def test_a_loss_that_mixes_positions_is_not_chunked():
  with pytest.raises(ValueError, match=r'loss_chunk_size.*Mean'):
    optimizers.extract_reversible_blocks(
      [tiny_lm(), tl.Mean(1), tl.WeightedCategoryCrossEntropy()], 4
    )


@pytest.mark.slow
@pytest.mark.parametrize('n_devices', [1, 2])
def test_three_steps_match_the_plain_trainer(n_devices):
  if n_devices > jax.device_count():
    pytest.skip('It needs two devices.')
  source = (1 + ids(2, 6, vocab_size=10)) * (
    np.arange(6) < np.array([[6], [3]])
  )
  batch = source, ids(2, 8), np.ones((2, 8), np.float32)

  def build():
    model = models.ConfigurableTerraformer(
      11,
      n_encoder_layers=1,
      n_decoder_layers=1,
      n_decoder_attention_layers=1,
      ff_sparsity=4,
      pos_type=None,
      reversible_encoder=True,
      **TINY,
    )
    return ready(tl.Serial(model, tl.CrossEntropyLossWithLogSoftmax()), batch)

  plain, layered = build(), build()
  start = tl.named(build())
  blocks, loss = optimizers.extract_reversible_blocks(
    layered, loss_chunk_size=6
  )
  assert [len(reversible) for _, reversible in blocks] == [1, 1]
  trainers = (
    optimizers.Trainer(plain, optimizers.Adafactor(), 1),
    optimizers.ReversibleSerialTrainer(
      blocks, loss, optimizers.Adafactor, n_devices
    ),
  )
  for step, rate in enumerate([0.01, 0.03, 0.02]):
    assert_close(*(t.one_step(batch, KEY, step, rate) for t in trainers), 1e-4)
  assert_close(tl.named(layered), tl.named(plain))
  assert all((w != start[name]).any() for name, w in tl.named(layered).items())
  held = jax.tree.leaves((layered.weights, trainers[1].slots))
  assert {device.platform for x in held for device in x.devices()} == {'cpu'}


@pytest.mark.slow
def test_an_ordinary_model_also_trains_a_layer_at_a_time():
  tokens, _, weights = next(lm_batches())
  loops = [
    training.Loop(
      tiny_lm(),
      training.TrainTask(
        itertools.repeat((tokens, tokens, weights[:, :1])),
        tl.WeightedCategoryCrossEntropy(),
        optimizers.SGD,
      ),
      loss_chunk_size=24 * efficient,
      use_memory_efficient_trainer=efficient,
    )
    for efficient in (False, True)
  ]
  for each in loops:
    each.run(2)
  assert_close(*(each.model.weights for each in loops))
  stages = loops[1]._trainers[0]._stages
  assert (
    max(len(stage.owned) for stage in stages) == 10
  )  # Attention and its norm.


def tied_lm():
  embedding = tl.Embedding(11, 8)
  half = tl.ReversibleHalfResidual(tl.Dense(8), tl.Dropout(0.1), tl.Tanh())
  return tl.Serial(
    tl.ShiftRight(),
    embedding,
    tl.Dup(),
    tl.ReversibleSerial(half, tl.ReversibleSwap(), half),
    tl.Add(),
    tl.Unembedding(embedding),
    name='net',
  )


def loop(folder=None, batches=None, **options):
  loss = tl.WeightedCategoryCrossEntropy()
  task = training.TrainTask(
    batches or lm_batches(), loss, optimizers.Adam(0.01)
  )
  evaluation = training.EvalTask(lm_batches(), [loss])
  return training.Loop(tied_lm(), task, None, evaluation, folder, **options)


@pytest.mark.slow
def test_a_loop_trains_shared_weights_a_layer_at_a_time_and_resumes(tmp_path):
  plain = loop()
  plain.run(4)
  options = dict(use_memory_efficient_trainer=True, loss_chunk_size=24)
  # Each trainer takes up what the other saved.
  loop(tmp_path).run(1)
  loop(tmp_path, **options).run(2, conclude=True)
  resumed = loop(tmp_path)
  resumed.run(1)
  assert_close(resumed.model.weights, plain.model.weights)


@pytest.mark.parametrize(
  ('item', 'value', 'complaint'), [(0, 11, 'id 11'), (2, np.nan, 'not finite')]
)
def test_a_bad_batch_changes_nothing(item, value, complaint):
  good = next(lm_batches())
  bad = [x.copy() for x in good]
  bad[item][0, 0] = value
  run = loop(
    None,
    itertools.chain([good], itertools.repeat(bad)),
    use_memory_efficient_trainer=True,
  )
  before = run.model.weights
  with pytest.raises((ValueError, FloatingPointError), match=complaint):
    run.run(3)
  assert run.step == 0
  assert_same(run.model.weights, before)


@pytest.mark.slow
def test_a_bfloat16_backward_pass_has_the_forward_buckets(monkeypatch):
  used, hashes, choose, best = [], [], hashing.choose, choices._best
  hashed = functools.partial(tl.LSHSelfAttention, chunk_len=4, n_buckets=16)
  tokens = ids(8, 32)
  model = reformer_lm(n_layers=2, attention_type=hashed, dropout=0.1)
  ready(model, tokens)
  monkeypatch.setattr(
    hashing, 'choose', lambda *a, **k: used.append(1) or choose(*a, **k)
  )
  monkeypatch.setattr(choices, '_best', lambda *a: hashes.append(1) or best(*a))

  def loss(weights):
    context = tl.Context(dtype=jnp.bfloat16)
    y, _ = model.pure_fn(tokens, weights, model.state, KEY, context=context)
    return (y * floats(*y.shape)).sum()

  jax.eval_shape(jax.grad(loss), model.weights)
  # Each block takes buckets in both passes, and works them out only once.
  assert (len(used), len(hashes)) == (4, 2)
