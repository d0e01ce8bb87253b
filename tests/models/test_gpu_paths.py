"""What runs only on an accelerator, run here and compared with a CPU's way."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, floats, ids, ready
from support.training import MIXED, three_steps
from support.zoo import MODELS, decoder, tiny_lm

import jaxlm
from jaxlm import layers as tl
from jaxlm.decoding import batches, sampling, session
from jaxlm.kernels import hardware, matmul
from jaxlm.layers.attention.kv_cache import KVCache
from jaxlm.supervised import decoding

pytestmark = pytest.mark.accelerator
modern = functools.partial(decoder, n_heads=4, n_kv_heads=2, use_bias=True)


@contextlib.contextmanager
def choosing_for(platform):
  """The library makes that platform's choices, and this one runs them."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(hardware, 'platform', lambda arrays: platform)
    jax.clear_caches()
    yield
  jax.clear_caches()


def both_ways(f):
  results = []
  for platform in ('gpu', 'cpu'):
    with choosing_for(platform):
      results.append(f())
  return results


def n_products(model, x):
  traced = jax.jit(model.apply).trace(x, model.weights, model.state)

  def count(jaxpr):
    inner = sum(map(count, jax.extend.core.subjaxprs(jaxpr)))
    return inner + sum(x.primitive.name == 'dot_general' for x in jaxpr.eqns)

  return count(traced.jaxpr.jaxpr)


class Scaled(tl.Weighted):
  input_projection = 'w'

  def __init__(self):
    weight = tl.Weight(
      tl.GlorotUniformInitializer(), (None, 3), ('embed', 'mlp')
    )
    super().__init__({'w': weight})

  def forward(self, x):
    return 2 * self.project(x, 'w')


def test_layers_that_project_one_input_share_a_product():
  x = floats(2, 5, 8)
  branches = (
    tl.Dense(4),
    [tl.Dense(6), tl.Tanh()],
    Scaled(),
    [tl.Relu(), tl.Dense(2)],
  )
  model = ready(tl.Branch(*branches), x)
  (n, y), (n_apart, apart) = both_ways(
    lambda: (n_products(model, x), jax.jit(model.__call__)(x))
  )
  assert (n, n_apart) == (2, 4)
  assert_close(y, apart)


def test_a_layer_that_changes_its_weights_first_gets_its_own_product():
  class Pruned(tl.Dense):
    def forward(self, x):
      self.weights = jax.tree.map(lambda w: w * (w > 0), self.weights)
      return super().forward(x)

  x = floats(2, 8)
  model = ready(tl.Branch(Pruned(4), tl.Dense(4)), x)
  assert_close(*both_ways(lambda: jax.jit(model.__call__)(x)))


def test_bfloat16_holds_only_the_operands_of_products():
  model_fn = functools.partial(decoder, positions='learned')
  model = ready(model_fn(mode='eval'), ids(1, 2))
  lm = jaxlm.LanguageModel(model_fn, model, dtype='bfloat16')
  held = tl.named(lm.model('predict'))
  narrow = {name for name, w in held.items() if w.dtype == jnp.bfloat16}
  assert narrow == {x for x in held if x.endswith(('.kernel', '.embedding'))}


def test_other_inputs_share_nothing():
  x = floats(2, 8), floats(2, 8, seed=1)
  model = ready(tl.Parallel(tl.Dense(4), tl.Dense(4)), x)
  assert both_ways(lambda: n_products(model, x)) == [2, 2]


@pytest.mark.parametrize(
  'mesh', ['data=1', pytest.param(MIXED, marks=pytest.mark.slow)]
)
def test_training_gives_the_same_weights(mesh):
  mesh = mesh if jax.device_count() >= 8 else 'data=1'
  model = functools.partial(modern, ff_activation=tl.FastGelu)
  assert_close(*both_ways(lambda: three_steps(model, mesh)))


@pytest.mark.parametrize('is_tied', [False, True])
def test_an_odd_vocabulary_is_padded_inside_the_product(is_tied):
  x, table = floats(600, 8), floats(601, 8, seed=1)

  def loss(x, table):
    y = (
      matmul.project_onto_rows(x, table)
      if is_tied
      else matmul.project(x, table.T)
    )
    return jax.nn.logsumexp(y, -1).mean()

  with choosing_for('gpu'):
    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    assert '600,640' in str(step.trace(x, table).jaxpr)
    actual = step(x, table)
  plain = jax.value_and_grad(
    lambda x, w: jax.nn.logsumexp(x @ w.T, -1).mean(), (0, 1)
  )
  assert_close(actual, plain(x, table))


def test_top_k_and_top_p_keep_the_same_tokens():
  rng = np.random.default_rng(0)
  logits = (3 * floats(64, 300)).round(1)  # With ties.
  settings = sampling.Sampling(
    1.0, 0.7, rng.integers(40, size=64), rng.choice([0, 0.3, 0.9, 1], 64)
  )
  kept = both_ways(lambda: jnp.isfinite(sampling.narrow(logits, settings)))
  assert_same(*kept)
  assert 0 < kept[0].mean() < 0.5


def loaded(model_fn):
  model = model_fn(mode='eval')
  ready(model, (ids(1, 2),) * 2 if model.n_in > 1 else ids(1, 2))
  return jaxlm.LanguageModel(model_fn, model)


@pytest.mark.slow
def test_a_request_that_truncates_may_join_a_batch_that_did_not():
  def run():
    generator = loaded(modern).generator
    engine, outputs = generator.engine(batch_size=2, latency=0), [[], []]
    requests = [
      next(generator.requests([[1, 2]], [n], sampling.Sampling(**own), seed=3))
      for n, own in ((27, {}), (11, dict(top_k=2, temperature=5.0)))
    ]
    engine.submit(requests[0])
    for step in range(60):
      if step == 2:
        engine.submit(requests[1])
      for request, new in engine.step():
        outputs[requests.index(request)] += new.output
    return outputs

  on_gpu, on_cpu = both_ways(run)
  assert on_gpu == on_cpu
  assert list(map(len, on_gpu)) == [27, 11]


@pytest.mark.slow
@pytest.mark.parametrize('quantize', [None, 'int8'])
def test_experts_decode_alike(quantize):
  model_fn = MODELS['like DeepSeek']
  model = ready(model_fn(mode='eval'), ids(1, 2))

  def run():
    lm = jaxlm.LanguageModel(model_fn, model, quantize=quantize)
    [result] = lm.generate([[1, 2]], 3, temperature=0, logprobs=0)
    return np.array([token[:2] for token in result.tokens])

  # In int8 a CPU rounds the inputs of a product too.
  assert_close(*both_ways(run), 2e-3 if quantize else 1e-5)


def test_traxs_sampler_ends_at_the_last_rows_end_token():
  def run():
    np.random.seed(0)
    model = ready(tiny_lm(mode='predict'), ids(1, 1))
    return decoding.autoregressive_sample(
      model, None, 2, eos_id=4, max_length=31
    )

  on_gpu, on_cpu = both_ways(run)
  assert_same(on_gpu, on_cpu)
  assert on_cpu.shape[1] % 8 != 1 and on_cpu.shape[1] < 31


@pytest.mark.parametrize(
  'model_fn',
  [
    functools.partial(modern, window=[None, 40]),
    pytest.param(MODELS['Transformer'], marks=pytest.mark.slow),
  ],
)
@pytest.mark.slow
def test_attention_reads_only_the_filled_part_of_a_cache(model_fn, monkeypatch):
  monkeypatch.setattr(batches, '_LEAST_READ', 32)
  monkeypatch.setattr(batches, '_MAX_STEPS', 8)
  monkeypatch.setattr(session, '_MIN_CAPACITY', 128)
  sizes, read = set(), KVCache.read

  def recording(cache, *args):
    sizes.add(cache.keys.shape[2])
    return read(cache, *args)

  def run():
    lm = loaded(functools.partial(model_fn, max_len=128))
    results = lm.generate([[1], [3, 4, 5, 6]], [90, 20], seed=1, logprobs=0)
    return [np.array([token[:2] for token in x.tokens]) for x in results]

  with choosing_for('cpu'):
    expected = run()
  monkeypatch.setattr(KVCache, 'read', recording)
  with choosing_for('gpu'):
    assert_close(run(), expected)
  assert sizes >= {32, 64, 128}
