"""A layer from outside the package gets all that a built-in one gets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import outside
from support.arrays import assert_close, floats, ids, ready
from support.decoding import PROMPTS, slow_log_probs
from support.outside import outside_lm
from support.training import three_steps
from support.zoo import between_embedding_and_head, decoder

import jaxlm
from jaxlm import layers as tl
from jaxlm.core import cache, tree
from jaxlm.decoding import batches, session
from jaxlm.export.sampler import Sampler


@functools.cache
def loaded(max_len=32, **options):
  model_fn = functools.partial(outside_lm, max_len=max_len)
  weights = ready(model_fn(mode='eval'), ids(1, 2))
  return jaxlm.LanguageModel(model_fn, weights, **options)


def greedy(prompt, n):
  return slow_log_probs(loaded(), prompt, len(prompt) + n)[0][len(prompt) :]


def test_ragged_prompts_share_a_batch_that_refills(monkeypatch):
  sizes, begin = [], batches.Batch.begin
  monkeypatch.setattr(
    batches.Batch, 'begin', lambda b, new: sizes.append(b.size) or begin(b, new)
  )
  counts = [9, 2, 5]
  found = loaded().generate(PROMPTS, counts, temperature=0, batch_size=2)
  assert found == list(map(greedy, PROMPTS, counts))
  assert sizes == [2, 2]


@pytest.mark.slow
def test_its_cache_is_sized_for_the_request():
  loaded(100_000).generate([[1]], 5)
  assert outside.CAPACITIES[-1] == 256


@pytest.mark.slow
def test_beams_have_the_scores_of_eval_mode():
  lm = loaded()
  for prompt, beams in zip(PROMPTS, lm.beam_search(PROMPTS, 3, 4), strict=True):
    scores = lm.score([prompt + beam.output for beam in beams])
    assert_close([b.log_prob for b in beams], [x[-4:].sum() for x in scores])


@pytest.fixture
def rewinds(monkeypatch):
  found, rewind = [], cache.rewind
  monkeypatch.setattr(
    cache, 'rewind', lambda *x: found.append(rewind(*x)) or found[-1]
  )
  return found


@pytest.mark.slow
def test_speculation_rewinds(rewinds):
  lm, draft = loaded(), loaded(quantize='int8')
  assert lm.generate(PROMPTS, 9, draft=draft) == lm.generate(PROMPTS, 9)
  assert len(rewinds) == 2
  assert all(x is not None for x in rewinds)


@pytest.mark.slow
def test_int8_and_a_mesh():
  lm, tokens = loaded(quantize='int8'), ids(2, 9)
  assert tl.named(lm.model())['block_0.OwnAttention.kernel'].dtype == jnp.int8
  assert_close(lm.logits(tokens), loaded().logits(tokens), 0.1)
  lm = loaded(mesh='data=2,model=2')
  assert lm.generate(PROMPTS, 6) == loaded().generate(PROMPTS, 6)
  state = session.Session(lm.model('predict'), [[0, 1]] * 4).state
  split = [x for x in jax.tree.leaves(state) if x.ndim == 3]
  assert [x.sharding.shard_shape(x.shape) for x in split] == [(32, 2, 8)] * 2


@pytest.mark.slow
def test_scan_and_export():
  options = dict(scan=True, remat='full')
  assert_close(
    three_steps(outside_lm, 'fsdp=2,model=2', **options),
    three_steps(outside_lm, 'data=1'),
  )
  sampler = Sampler(loaded())
  settings = 5, 0, 1.0, 0.0, 0, np.array([3, 2]), 1.0
  tokens = jax.jit(sampler)(
    sampler.weights, np.array([[1, 2, 3]] * 2), *settings
  )
  assert tokens[:, :5].tolist() == [greedy([1, 2, 3], 5), greedy([1, 2], 5)]


class ReadsWeights(tl.Dense):
  def forward(self, x):
    kernel, bias = self.weights
    return x @ kernel + bias


def test_weights_in_8_bits_read_as_arrays():
  model_fn = between_embedding_and_head(lambda mode: ReadsWeights(7))
  model, tokens = ready(model_fn('eval'), ids(1, 2)), ids(1, 5)
  lm = jaxlm.LanguageModel(model_fn, model, quantize='int8')
  assert tl.named(lm.model())['ReadsWeights.kernel'].dtype == jnp.int8
  assert_close(lm.logits(tokens)[:, :-1], model(tokens)[:, 1:], 0.03)


class Twice(tl.Layer):
  """Gives attention two positions for each token."""

  def __init__(self, mode):
    attention = tl.CausalAttention(16, 2, max_inference_length=64, mode=mode)
    super().__init__(sublayers=[attention])

  def forward(self, x):
    valid = jax.tree.map(lambda v: jnp.repeat(v, 2, 1), self.context.valid)
    context = tl.Context(valid, capacity=self.context.capacity)
    return self.sublayers[0](jnp.repeat(x, 2, 1), context=context)[:, 1::2]


@pytest.mark.slow
def test_more_positions_than_tokens_are_not_cut_short(monkeypatch, rewinds):
  monkeypatch.setattr(session, '_MIN_CAPACITY', 16)
  model_fn = between_embedding_and_head(Twice)
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), ids(1, 2)))
  for draft in (None, lm):
    [(output, tokens)] = lm.generate([[1]], 14, logprobs=0, draft=draft)
    assert_close(
      [x.log_prob for x in tokens], [*lm.score([[1, *output]])[0][1:]]
    )
  assert rewinds == [None, None]


def test_one_counter_serves_all_the_layers_of_a_sequence():
  model = ready(decoder(n_layers=3, mode='predict'), ids(1, 1))
  state = jax.eval_shape(model.apply, ids(2, 3), model.weights, model.state)[1]
  is_counter = lambda x: isinstance(x, cache.PositionCounter)  # noqa: E731
  counters = list(filter(is_counter, jax.tree.leaves(state, is_counter)))
  assert (len(counters), len(jax.tree.leaves(counters))) == (6, 1)


class Counts(tl.Layer):
  def init_weights_and_state(self, input_signature):
    self.state = jnp.zeros(())

  def forward(self, x):
    self.state += 1
    return x


def test_state_advances_if_forward_changes_it_unless_the_layer_says_no():
  x, counts = floats(1, 2, 3), Counts()
  assert not tree.state_advances(ready(tl.Serial(tl.BatchNorm(mode='eval')), x))
  assert tree.state_advances(ready(tl.Serial(counts), x))
  counts.state_advances = False
  assert not tree.state_advances(counts)


class Advances(tl.Layer):
  def forward(self, x):
    self.sublayers[0].state = self.sublayers[0].state[0] + 1, 1, 0
    return self.sublayers[0](x)


def test_a_container_may_be_what_advances_a_state():
  norm = ready(tl.BatchNorm(mode='eval'), floats(1, 2, 3))
  model = tl.Serial(Advances(sublayers=[norm]))
  model.init(floats(1, 2, 3), use_cache=True)
  assert tree.state_advances(model)


class SoftPrompt(tl.Layer):
  """Feeds attention eight vectors before the first chunk."""

  def __init__(self, mode):
    attention = tl.CausalAttention(16, 2, max_inference_length=64, mode=mode)
    super().__init__(sublayers=[attention], mode=mode)

  def forward(self, x):
    [attention], prompt = self.sublayers, jnp.ones((len(x), 8, 16))
    if self.mode != 'predict':
      return attention(jnp.concatenate([prompt, x], 1))[:, 8:]
    if self.cache is None:
      self.cache, context = (), tl.Context(capacity=self.context.capacity)
      attention(prompt, state=attention.state, context=context)
    return attention(x, state=attention.state)


@pytest.mark.slow
def test_a_cache_that_is_fed_by_hand_is_not_sized_by_the_tokens(monkeypatch):
  monkeypatch.setattr(session, '_MIN_CAPACITY', 16)
  model_fn = between_embedding_and_head(SoftPrompt)
  model = model_fn('eval')
  model.init(ids(1, 2))
  lm = jaxlm.LanguageModel(model_fn, model)
  [(output, tokens)] = lm.generate([[1]], 14, logprobs=0)
  assert_close([x.log_prob for x in tokens], [*lm.score([[1, *output]])[0][1:]])
