"""The samplers, against rerunning the model in eval mode for every token."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import (
  assert_close,
  assert_same,
  assert_within,
  first,
  floats,
  ids,
  ready,
)
from support.decoding import PROMPTS, language_model, slow
from support.sweeps import sweep
from support.training import LOSS
from support.zoo import MODELS, tiny_lm, tiny_translator

import jaxlm
from jaxlm import layers as tl
from jaxlm import models, optimizers
from jaxlm.core import tree
from jaxlm.decoding import Sampling, sampling
from jaxlm.decoding.steps import prefill
from jaxlm.supervised import training
from jaxlm.supervised.decoding import (
  autoregressive_sample,
  autoregressive_sample_stream,
)

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize(
  'name',
  sweep(
    ['TransformerLM', 'windowed', 'like GPT-2', 'Trax-style state'],
    'Trax-style state',
  ),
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


@pytest.mark.slow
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


def test_a_truncated_prompt_keeps_its_end():
  lm, prompt = language_model('modern'), ids(100).tolist()
  assert lm.generate([prompt], 9, temperature=0, truncate=True) == lm.generate(
    [prompt[-31:]], 9, temperature=0
  )


@pytest.mark.slow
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
  if jax.default_backend() != 'cpu':  # It leaves these out until they are used.
    lm.generate([[1, 2]], 3, top_k=2, top_p=0.5)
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


@pytest.mark.slow
def test_after_the_prefill_a_step_processes_one_position():
  lengths = []

  def count(x):
    jax.debug.callback(lambda: lengths.append(x.shape[1]))
    return x

  model = ready(
    tl.Serial(tiny_lm(mode='predict'), tl.Fn('Count', count)), ids(1, 1)
  )
  for _ in range(2):  # The first call also tests the model.
    lengths.clear()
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
  'name',
  [
    'TransformerDecoder',
    'modern',
    'Terraformer',
    'RNNLM',
  ],
)
def test_a_model_trained_at_one_batch_size_decodes_at_others(name, tmp_path):
  model = MODELS[name](mode='train')

  def inputs(target):
    return (1 + ids(len(target), 5), target) if model.n_in > 1 else target

  x = ids(4, 10)
  batch = inputs(x) if model.n_in > 1 else (x, x)
  batches = itertools.repeat((*batch, np.ones(x.shape, np.float32)))
  task = training.TrainTask(batches, LOSS(), optimizers.Adam(0.01), None, 2)
  training.Loop(model, task, output_dir=tmp_path, n_devices=1).run(2)

  whole = MODELS[name](mode='eval')
  whole.weights = model.weights
  target = ids(8, 10, seed=1)
  sources = jax.tree.leaves(inputs(target))[:-1]

  def rows(n, tokens):
    return (sources[0][:n], tokens[:n]) if sources else tokens[:n]

  expected = first(tl.Accelerate(whole)(rows(8, target)))
  shift = len(tree.find(whole, tl.ShiftRight))  # A bare decoder has none.
  fed = np.pad(target, [(0, 0), (shift, 0)])
  for n in (1, 3, 8):
    decoder = MODELS[name](mode='predict')
    decoder.init_from_file(tmp_path, weights_only=True)
    step = tl.Accelerate(decoder)
    logits = [first(step(rows(n, fed[:, t : t + 1]))) for t in range(10)]
    assert_within(np.concatenate(logits, 1), expected[:n])


@pytest.mark.slow
@pytest.mark.parametrize('name', ['modern', 'like GPT-2', 'LSH'])
def test_prompts_that_hold_the_padding_id_or_the_end_token(name):
  model = language_model(name).model()
  lm = jaxlm.LanguageModel(MODELS[name], model, end_tokens=[1])
  prompts = [[4], [3, 0, 0, 7, 0], [*range(2, 10), 1, *range(2, 9), 1]]

  def distributions(prompts):
    results = lm.generate(prompts, 4, temperature=0, ban=[1], logprobs=12)
    return [[[t.top[i] for i in range(12)] for t in ts] for _, ts in results]

  together = np.array(distributions(prompts))
  assert together.shape == (3, 4, 12)
  assert_within(together, [distributions([prompt])[0] for prompt in prompts])


@pytest.mark.slow
def test_sampled_log_probabilities_are_those_of_the_training_loss():
  model_fn = functools.partial(MODELS['modern'], max_len=80)
  model = ready(model_fn(mode='train'), ids(1, 2))
  [(output, tokens)] = jaxlm.LanguageModel(model_fn, model).generate(
    [[3]], 64, temperature=0.7, logprobs=0
  )
  row, loss = np.array([[3, *output]]), tl.Accelerate([model, LOSS()])
  alone = np.eye(65, dtype=np.float32)[1:, None]
  losses = [loss((row, row, weights)) for weights in alone]
  assert_within([-token.log_prob for token in tokens], losses)


def test_temperature_zero_alone_and_with_other_extremes():
  p = [1 / 8, 1 / 2, 1 / 8, 1 / 4]
  choose, keys = jax.jit(sampling.choose), np.uint32([[1, 2]])
  for top_k, top_p in itertools.product([0, 99], [0, 1]):
    settings = dict(temperature=0, top_k=top_k, top_p=top_p)
    assert kept(p, **settings)[0, 1]  # It also refuses NaN.
    assert choose(np.log([p]), keys, Sampling(**settings).checked()) == 1


@pytest.mark.parametrize('offset', [-10, 0, 10])
def test_a_penalty_never_favours_a_seen_token(offset):
  logits, seen = floats(50) + offset, np.arange(50) % 3 == 0

  def log_odds(x):
    return np.subtract.outer(np.asarray(x)[seen], np.asarray(x)[~seen])

  penalised = sampling.penalise(logits, seen, 1.2)
  assert (log_odds(penalised) < log_odds(logits)).all()
  assert_same(sampling.penalise(logits, seen, 1.0), logits)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['LSH', 'Terraformer'])
def test_reformers_decode_one_position_a_step_and_compile_once(
  name, compilations, monkeypatch
):
  lengths, forward = [], tl.LayerNorm.forward

  def counting(self, x):
    jax.debug.callback(lambda: lengths.append(x.shape[1]))
    return forward(self, x)

  lm = jaxlm.LanguageModel(MODELS[name], language_model(name).model())
  monkeypatch.setattr(tl.LayerNorm, 'forward', counting)

  def counts(prompt, n_tokens):
    lengths.clear()
    lm.generate([prompt], n_tokens, seed=n_tokens)
    jax.effects_barrier()
    return np.array([lengths.count(1), len(lengths) - lengths.count(1)])

  short = counts([3, 4, 5], 4)
  assert compilations
  compilations.clear()
  single, longer = counts([6, 5, 4, 3, 2], 20) - short
  assert single >= 16
  assert longer == 0
  assert not compilations
