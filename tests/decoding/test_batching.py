"""Refilled batches and speculation, against decoding each prompt alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, ids, ready
from support.decoding import language_model, slow
from support.sweeps import sweep
from support.zoo import CACHE_KINDS, MODELS, between_embedding_and_head

import jaxlm
from jaxlm import layers as tl
from jaxlm.decoding import batches, engine, session, speculation

pytestmark = pytest.mark.accelerator
DECODERS = [*CACHE_KINDS, 'Trax-style state']


def workload(seed, n=7):
  """Prompts, of which the last repeats the first, and how much each wants."""
  rng = np.random.default_rng(seed)
  prompts = [
    rng.integers(1, 12, rng.integers(1, 15)).tolist() for _ in range(n)
  ]
  return [*prompts, prompts[0]], [*rng.integers(1, 16, n - 1), 0, 9]


def draft_of(name, noise):
  """The model itself, with its weights disturbed."""
  model, rng = language_model(name).model(), np.random.default_rng(1)
  model.weights = jax.tree.map(
    lambda w: w + rng.normal(0, noise, w.shape).astype(w.dtype), model.weights
  )
  return jaxlm.LanguageModel(MODELS[name], model)


@pytest.fixture
def calls(monkeypatch):
  """Records what a method returns."""

  def watch(owner, name):
    results, method = [], getattr(owner, name)

    def watched(*args, **options):
      results.append(method(*args, **options))
      return results[-1]

    monkeypatch.setattr(owner, name, watched)
    return results

  return watch


@pytest.mark.parametrize('name', sweep(DECODERS, 'Trax-style state'))
def test_refilled_rows_get_what_they_would_alone(name):
  lm, (prompts, counts) = language_model(name), workload(0)
  options = dict(seed=2, repetition_penalty=1.3, stop=[3], logprobs=1)
  found = lm.generate(prompts, counts, batch_size=3, **options)
  assert len({len(each.output) for each in found}) > 2
  alone = lm.generate(prompts, counts, batch_size=1, **options)
  assert [x.output for x in found] == [x.output for x in alone]
  assert (
    found[2].output == lm.generate(prompts[2:3], counts[2], **options)[0][0]
  )
  assert_close(
    *([t.log_prob for x in each for t in x.tokens] for each in (found, alone))
  )


@pytest.mark.slow
def test_refilled_rows_of_many_lengths_slide_their_windows(monkeypatch):
  monkeypatch.setattr(engine, '_PREFILL_TOKENS', 32)
  monkeypatch.setattr(engine, '_BATCHES_AT_ONCE', 2)
  prompts = [ids(n, seed=n).tolist() for n in (1, 20, 3, 30, 9, 2, 17)]
  counts, order = [40, 3, 25, 9, 1, 12, 20], []
  found = language_model('like GPT-2').generate(
    prompts,
    counts,
    temperature=0,
    batch_size=3,
    on_result=lambda *pair: order.append(pair),
  )
  assert order == list(enumerate(found))
  for prompt, n, result in zip(prompts, counts, found, strict=True):
    assert prompt + result == slow('like GPT-2')(prompt, len(prompt) + n)[0]


def test_the_batch_stays_full_and_a_shared_prompt_is_read_once(
  calls, monkeypatch
):
  monkeypatch.setitem(batches.STRIDES, jax.default_backend(), 1)
  lm, runs = language_model('like GPT-2'), calls(batches.Batch, 'run')
  prefills = calls(session.Session, '__init__')
  counts = [21, 3, 3] * 6
  found = lm.generate([[1, 2]] * 18, counts, batch_size=3)
  assert list(map(len, found)) == counts
  assert len({tuple(row) for row in found[::3]}) == 6
  assert len(prefills) == 1
  # Batches that waited for their longest row would take 120 steps.
  assert 48 <= sum(run.tokens.shape[1] for run in runs) <= 60


class Clocked(tl.Layer):
  def __init__(self, mode):
    super().__init__(mode=mode)

  def forward(self, x):
    self.cache = jnp.zeros(())
    return x


def test_a_cache_without_rows_is_refused_and_not_mixed_up():
  model_fn = between_embedding_and_head(Clocked)
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), ids(1, 2)))
  with pytest.raises(ValueError, match='batch axis first'):
    lm.generate([[1], [1]], 2)
  assert len(lm.generate([[1], [1]], 2, batch_size=1)) == 2


@pytest.mark.parametrize('name', sweep(CACHE_KINDS, 'like GPT-2'))
@pytest.mark.slow
def test_a_draft_changes_no_token(name, calls):
  lm, (prompts, counts) = language_model(name), workload(1)
  counts[1], draft = 45, draft_of(name, 0.05)  # Past the window.
  checks = calls(batches.Batch, 'verify')
  for temperature in (0, 1):
    generate = functools.partial(
      lm.generate,
      prompts,
      counts,
      temperature,
      top_p=0.95,
      repetition_penalty=1.3,
      logprobs=1,
      batch_size=3,
    )
    both = generate(), generate(draft=draft, draft_length=3)
    np.testing.assert_equal(*([x.output for x in each] for each in both))
    assert_close(
      *([t.log_prob for x in each for t in x.tokens] for each in both), 1e-4
    )
  assert {1, 2, 3, 4} <= {n for _, counts in checks for n in counts}


@pytest.mark.slow
@pytest.mark.parametrize('name', ['modern', 'Reformer', 'GRULM'])
def test_a_model_accepts_all_its_own_guesses(name, calls):
  lm, checks = language_model(name), calls(batches.Batch, 'verify')
  lm.generate([[1, 2, 3]], 21, draft=lm, draft_length=4)
  assert [int(n) for _, [n] in checks] == [5] * 4


@pytest.mark.slow
def test_look_up_changes_no_token_and_saves_passes(calls):
  lm, checks = language_model('modern'), calls(batches.Batch, 'verify')
  prompt = [1, 2, 3, 4, 1, 2, 3]
  pieces = lm.stream(prompt, 60, temperature=0, draft='lookup')
  expected = slow('modern')(prompt, 67)[0][7:]
  assert list(itertools.chain(*pieces)) == expected
  gains = [int(n) for _, [n] in checks]
  assert min(gains) < max(gains) == 8


@pytest.mark.slow
def test_speculative_samples_follow_the_model_and_not_the_draft():
  lm, draft = language_model('modern'), draft_of('modern', 0.3)
  pairs = np.array(
    lm.generate([[5]] * 6000, 2, draft=draft, draft_length=2, batch_size=1000)
  )
  rows = np.stack([np.full(12, 5), np.arange(12)], 1)

  def joint(model):
    p = np.asarray(jax.nn.softmax(model.logits(rows)))
    return p[0, 0][:, None] * p[:, 1]

  seen = np.bincount(pairs @ [12, 1], minlength=144).reshape(12, 12) / 6000
  assert abs(seen - joint(lm)).sum() < 0.15
  assert abs(seen - joint(draft)).sum() > 0.5


@pytest.mark.parametrize('seed', range(5))
def test_look_up_continues_the_latest_longest_match(seed):
  rng = np.random.default_rng(seed)
  for length in range(60):
    text, expected = rng.integers(2 + seed % 2, size=length).tolist(), [-1] * 5
    for n, end in itertools.product(range(3, 9), range(length)):
      if end >= n and text[end - n : end] == text[-n:]:
        expected = (text[end:] * 5)[:5]
    assert speculation.look_up(text, 5).tolist() == expected


@pytest.mark.slow
def test_on_a_mesh():
  if jax.device_count() < 4:
    pytest.skip('It needs 4 devices.')
  lm, (prompts, counts) = (
    language_model('modern', 'data=2,model=2'),
    workload(2),
  )
  expected = language_model('modern').generate(prompts, counts)
  assert lm.generate(prompts, counts, batch_size=4, draft=lm) == expected


def other_draft(**changes):
  model_fn = functools.partial(MODELS['modern'], **changes)
  return jaxlm.LanguageModel(model_fn, ready(model_fn(), ids(1, 2)))


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    (lambda: dict(batch_size=0), 'batch_size'),
    (lambda: dict(batch_size=1.5), 'batch_size'),
    (lambda: dict(max_new_tokens=[1, 2]), '2 entries for 1 prompts'),
    (lambda: dict(max_new_tokens=[-1]), 'a count'),
    (lambda: dict(draft='gpt2'), "'lookup' or a model"),
    (lambda: dict(draft='lookup', draft_length=0), 'draft_length'),
    (lambda: dict(draft=other_draft(vocab_size=13)), '13 ids'),
    (lambda: dict(draft=other_draft(max_len=8)), 'reads 8 tokens'),
    (lambda: dict(draft=language_model('Transformer')), 'source'),
    (lambda: dict(draft=language_model('Trax-style state')), 'own `state`'),
  ],
)
def test_bad_requests(options, message):
  with pytest.raises(ValueError, match=message):
    language_model('modern').generate([[1]], **options())
