"""The samplers, against rerunning the model in eval mode for every token."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
  assert_close,
  assert_same,
  floats,
  ids,
  ready,
  tiny_lm,
  tiny_translator,
)
from test_equivalence import MODELS

import jaxlm
from jaxlm import layers as tl
from jaxlm import models
from jaxlm.decoding import Sampling, sampling
from jaxlm.decoding.steps import prefill
from jaxlm.supervised.decoding import (
  autoregressive_sample,
  autoregressive_sample_stream,
)

pytestmark = pytest.mark.accelerator
PROMPTS = [[0], [3, 1, 0, 7, 1], ids(17).tolist()]


@functools.cache
def language_model(name, mesh=None):
  model = MODELS[name](mode='eval')
  ready(model, (ids(1, 2),) * 2 if model.n_in == 2 else ids(1, 2))
  return jaxlm.LanguageModel(MODELS[name], model, mesh=mesh)


def slow_log_probs(lm, tokens, n_tokens, source=None):
  """Extends `tokens` greedily to `n_tokens`, scoring each as the docs say."""
  model = tl.Accelerate(lm.slow_model)
  size = (lm.max_len or 64) + (not lm.has_start_token)
  tokens, scores = list(tokens), []
  start = 0
  for t in range(n_tokens):
    if t - start == size:
      start = t - size // 2
    row = np.zeros((1, size), np.int32)
    row[0, : t - start] = tokens[start:t]
    outputs = model(row if source is None else (np.array([source]), row))
    logits = np.asarray(jax.tree.leaves(outputs)[0])[0, t - start]
    tokens += [int(logits.argmax())] * (t == len(tokens))
    scores.append(logits[tokens[t]] - np.logaddexp.reduce(logits))
  return tokens, np.array(scores)


def slow(name):
  lm = language_model(name)
  if not hasattr(lm, 'slow_model'):
    lm.slow_model = lm.model('eval')
  return functools.partial(slow_log_probs, lm)


@pytest.mark.quick
@pytest.mark.parametrize(
  'name', ['TransformerLM', 'windowed', 'like GPT-2', 'Trax-style state']
)
def test_ragged_greedy_generation_and_scores_past_the_context(name):
  lm, n = language_model(name), 60 if name != 'Trax-style state' else 20
  expected = [slow(name)(prompt, len(prompt) + n) for prompt in PROMPTS]
  results = lm.generate(PROMPTS, n, temperature=0)
  assert [p + r for p, r in zip(PROMPTS, results, strict=True)] == [
    t for t, _ in expected
  ]
  texts = [
    ids(length, seed=length).tolist() for length in (1, 5, 32, 33, 49, 64)
  ]
  expected = [slow(name)(t, len(t))[1][not lm.has_start_token :] for t in texts]
  assert_close(lm.score(texts), expected)


def test_two_input_models_take_the_prompt_as_the_source():
  lm, sources = language_model('Transformer'), [[4], [3, 1, 9, 7, 1]]
  expected = [slow('Transformer')([], 8, source) for source in sources]
  targets = lm.generate(sources, 8, temperature=0)
  assert targets == [tokens for tokens, _ in expected]
  assert_close(lm.score(targets, source=sources), [s for _, s in expected])
  with pytest.raises(ValueError, match='source='):
    lm.logits(targets)


@pytest.mark.parametrize('name', ['modern', 'like GPT-2'])
def test_logits_predict_the_next_token_up_to_the_limit(name):
  lm = language_model(name)
  tokens = ids(2, 32 - lm.has_start_token)
  log_probs = np.asarray(jax.nn.log_softmax(lm.logits(tokens)))
  expected = slow(name)(tokens[1].tolist(), tokens.shape[1])[1][1:]
  assert_close(log_probs[1, np.arange(len(expected)), tokens[1, 1:]], expected)
  with pytest.raises(ValueError, match='max_len=32'):
    lm.logits(ids(2, tokens.shape[1] + 1))


def test_a_long_prompt_keeps_its_end():
  lm, prompt = language_model('modern'), ids(100).tolist()
  assert lm.generate([prompt], 9, temperature=0) == lm.generate(
    [prompt[-31:]], 9, temperature=0
  )


def test_sharded_generation():
  if jax.device_count() < 4:
    pytest.skip('It needs 4 devices.')
  prompts = [*PROMPTS, [5]]
  sharded = language_model('modern', 'data=2,model=2').generate(prompts, 40)
  assert sharded == language_model('modern').generate(prompts, 40)


def test_samples_depend_on_the_seed_and_not_on_neighbours():
  lm = language_model('modern')
  together = lm.generate([*PROMPTS, PROMPTS[0]], 50, seed=3)
  for prompt, result in zip(PROMPTS, together, strict=False):
    assert lm.generate([prompt], 50, seed=3) == [result]
    assert list(itertools.chain(*lm.stream(prompt, 50, seed=3))) == result
  assert together[3] != together[0]
  assert lm.generate(PROMPTS[:1], 50, seed=4)[0] != together[0]


def test_rows_stop_on_their_own_and_bans_hold():
  lm = language_model('modern')
  free, stopped = (
    lm.generate(PROMPTS, 50),
    lm.generate(PROMPTS, 50, stop=[4, 9]),
  )
  assert stopped == [
    list(itertools.takewhile(lambda t: t not in (4, 9), r)) for r in free
  ]
  assert len({len(row) for row in stopped}) > 1
  assert set(np.ravel(lm.generate(PROMPTS, 50, ban=range(10)))) == {10, 11}
  assert lm.generate(PROMPTS, 0) == [[]] * 3
  assert lm.generate([]) == []


def test_samples_follow_the_model():
  lm = language_model('modern')
  [tokens] = np.array(lm.generate([[5]] * 4000, 1, temperature=2.0)).T
  expected = jax.nn.softmax(lm.logits([[5]])[0, 0] / 2)
  np.testing.assert_allclose(
    np.bincount(tokens, minlength=12) / 4000, expected, atol=0.02
  )


def test_new_lengths_and_settings_do_not_recompile(compilations):
  lm = language_model('modern')
  lm.generate([[1, 2]], 3)
  compilations.clear()
  for n in range(15):
    lm.generate(
      [[1] * n],
      1 + n,
      temperature=n / 7,
      top_k=n,
      top_p=1 - n / 20,
      stop=range(n % 3),
      seed=n,
    )
  assert not compilations
  lm.generate([[1]] * 7, 3)
  assert compilations


def test_after_the_prefill_a_step_processes_one_position():
  lengths = []

  def count(x):
    jax.debug.callback(lambda: lengths.append(x.shape[1]))
    return x

  model = ready(
    tl.Serial(tiny_lm(mode='predict'), tl.Fn('Count', count)), ids(1, 1)
  )
  autoregressive_sample(model, ids(1, 15), eos_id=-1, max_length=9)
  jax.effects_barrier()
  assert lengths == [16] + [1] * 8  # The last token is not fed.


def test_text_streams_whole_characters_and_stops_on_strings():
  model_fn = functools.partial(
    models.DecoderLM, 300, 16, n_layers=1, n_heads=2, max_len=32
  )
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn(), ids(1, 2)), 'byte')
  # Mostly two-byte characters, and some broken ones.
  options = dict(ban=set(range(256)) - {97, 98, 0xC3, 0xA9}, temperature=9)
  [raw] = lm.generate([list(b'x')], 300, **options)
  text = bytes(raw).decode(errors='replace')
  assert 'é' in text
  assert ''.join(lm.stream('x', 300, **options)) == text
  assert lm.generate(['x'], 300, stop='éa', **options) == [
    text[: text.index('éa')]
  ]


@pytest.mark.parametrize(
  ('call', 'message'),
  [
    (lambda lm: lm.generate([[1, 12]]), 'id 12 is outside'),
    (lambda lm: lm.generate([[-1]]), 'id -1 is outside'),
    (lambda lm: lm.generate([[2**32 + 1]]), 'outside'),
    (lambda lm: lm.generate([[1.5]]), 'integer'),
    (lambda lm: lm.score([[1, 12]]), 'id 12 is outside'),
    (lambda lm: lm.generate([1, 2]), 'a list of ids'),
    (lambda lm: lm.generate('text'), 'Expected a list'),
    (lambda lm: lm.generate(['text']), 'no tokenizer'),
    (lambda lm: lm.generate([[]]), 'needs a prompt'),
    (lambda lm: lm.generate([[1]], temperature=-1), 'temperature'),
    (lambda lm: lm.generate([[1]], top_p=1.5), 'top_p'),
    (lambda lm: lm.generate([[1]], ban=range(12)), 'banned'),
    (lambda lm: lm.generate([[1]], ban=['a']), 'integer'),
    (lambda lm: lm.generate([[1]], stop=12), 'below 12'),
    (
      lambda lm: jaxlm.LanguageModel(MODELS['TransformerDecoder'], None),
      'ShiftRight',
    ),
    (
      lambda lm: autoregressive_sample(
        tl.Serial(tiny_lm(mode='predict'), tl.CausalConv(2))
      ),
      'CausalConv .* train mode',
    ),
  ],
)
def test_bad_requests(call, message):
  with pytest.raises(ValueError, match=message):
    call(language_model('like GPT-2'))


def kept(probabilities, **settings):
  logits = jnp.log(jnp.atleast_2d(jnp.asarray(probabilities)))
  narrowed = jax.jit(sampling.narrow)(logits, Sampling(**settings).checked())
  assert not np.isnan(narrowed).any()
  return np.isfinite(narrowed)


def test_boundaries_of_top_k_and_top_p():
  p = [1 / 8, 1 / 2, 1 / 8, 1 / 4]
  assert [kept(p, top_p=x).sum() for x in (0, 0.5, 0.75, 0.76, 1)] == [
    1,
    1,
    2,
    4,
    4,
  ]
  assert [kept(p, top_k=k).sum() for k in (0, 1, 2, 3, 99)] == [4, 1, 2, 4, 4]
  assert kept(p, temperature=1e-40, top_p=0.9).tolist() == [[0, 1, 0, 0]]


@pytest.mark.parametrize('seed', range(10))
def test_top_k_then_top_p_agree_with_sorting(seed):
  rng = np.random.default_rng(seed)
  p, k, top_p = (
    rng.dirichlet(np.full(200, 0.5)),
    rng.integers(1, 200),
    rng.random(),
  )
  order = np.argsort(-p)[:k]
  n = np.searchsorted(np.cumsum(p[order]) / p[order].sum(), top_p) + 1
  assert set(kept(p, top_k=k, top_p=top_p)[0].nonzero()[0]) == set(order[:n])


def test_the_penalty_lowers_seen_tokens_of_either_sign():
  logits, seen = floats(1, 50), floats(1, 50, seed=1) > 0
  change = sampling.penalise(logits, seen, 1.2) - logits
  assert (change[seen] < 0).all()
  assert not change[~seen].any()
  [tokens] = language_model('modern').generate(
    [[3]], 3, temperature=0, repetition_penalty=1e6
  )
  assert len({3, *tokens}) == 4


@pytest.mark.quick
@pytest.mark.parametrize('model_fn', [tiny_lm, tiny_translator])
@pytest.mark.parametrize('temperature', [0, 1])
def test_trax_samplers_agree_with_eval_mode_and_leave_the_model(
  model_fn, temperature
):
  whole, stepwise = model_fn(mode='eval'), model_fn(mode='predict')
  ready(whole, (ids(1, 2),) * 2 if whole.n_in == 2 else ids(1, 2))
  stepwise.weights = whole.weights
  fresh, options = (
    stepwise.state,
    dict(inputs=ids(3, 5), batch_size=3, temperature=temperature),
  )

  def seeded(sampler, model, **more):
    np.random.seed(0)
    return sampler(model, **options, **more)

  expected = seeded(
    autoregressive_sample, whole, eos_id=-1, max_length=20, eval_mode=True
  )
  assert_same(
    seeded(autoregressive_sample, stepwise, eos_id=-1, max_length=20), expected
  )
  stream = seeded(autoregressive_sample_stream, tl.Accelerate(stepwise))
  assert_same(np.stack(list(itertools.islice(stream, 20)), 1), expected)
  assert stepwise.state == fresh
  for eos_id in set.intersection(*map(set, expected.tolist())):
    length = (expected == eos_id).argmax(1).max() + 1
    assert_same(
      seeded(autoregressive_sample, stepwise, eos_id=eos_id),
      expected[:, :length],
    )


def test_trax_samplers_go_on_from_the_state_and_refuse_at_the_limit():
  model = ready(tiny_lm(mode='predict'), ids(1, 1))
  sample = functools.partial(
    autoregressive_sample, model, temperature=0, eos_id=-1
  )
  tokens = sample(max_length=32)
  with pytest.raises(ValueError, match='max_len=32'):
    sample(max_length=33)
  with pytest.raises(ValueError, match='max_len=32'):
    list(autoregressive_sample_stream(model))
  tl.Accelerate(model)(np.hstack([[[0]], tokens[:, :9]]))
  for _ in range(2):
    assert_same(sample(start_id=tokens[0, 9], max_length=22), tokens[:, 10:])
  with pytest.raises(ValueError, match='max_len=32'):
    sample(max_length=23)
  with pytest.raises(ValueError, match="mode='predict'"):
    autoregressive_sample(ready(tiny_lm(mode='eval'), ids(1, 1)))
  with pytest.raises(ValueError, match='batch_size=1'):
    sample(ids(2, 3))


def test_a_prefill_has_only_the_last_positions_logits():
  model, tokens = MODELS['like CTRL'](mode='predict', vocab_size=77), ids(2, 9)
  model.init(tokens)
  first = functools.partial(prefill, model, source=None, context=tl.Context())
  program = str(jax.make_jaxpr(first)(model.weights, model.state, tokens))
  assert '[2,1,77]' in program
  assert '[2,9,77]' not in program
