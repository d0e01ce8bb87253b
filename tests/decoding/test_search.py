"""Beam search, log-probabilities, and caches smaller than the context."""

import functools
import itertools
import json

import jax
import numpy as np
import pytest
from support.arrays import assert_close, assert_within, ids, ready
from support.commands import invoke, succeed
from support.decoding import PROMPTS, language_model
from support.paths import IMPORTS
from support.sweeps import sweep
from support.zoo import MODELS, TINY, tiny_lm

import jaxlm
from jaxlm import layers as tl
from jaxlm import models
from jaxlm.core import cache
from jaxlm.decoding import engine, session
from jaxlm.supervised.decoding import beam_search

pytestmark = pytest.mark.accelerator
GPT2 = IMPORTS / 'hf_gpt2' / 'checkpoint'


def rescored(lm, prompt, rows):
  """Each continuation's log-probabilities, from eval mode."""
  if lm.takes_source:
    return lm.score(rows, source=[prompt] * len(rows))
  scores = lm.score([prompt + row for row in rows])
  return [s[len(s) - len(row) :] for s, row in zip(scores, rows, strict=True)]


@pytest.mark.parametrize(
  'name',
  sweep(
    ['like GPT-2', 'Transformer', 'LSH', 'Trax-style state', 'T5'],
    'like GPT-2',
    'Transformer',
  ),
)
def test_beams_score_as_in_eval_and_ignore_their_neighbours(name):
  lm, prompts = language_model(name), [[3, 1, 4, 7, 1], [2], [5, 6]]
  results = lm.beam_search(prompts, 3, 9, stop=5, ban=[2])
  for prompt, beams in zip(prompts, results, strict=True):
    rows = [[*output, 5][:9] for output, _ in beams]
    sums = [scores.sum() for scores in rescored(lm, prompt, rows)]
    assert_close([beam.log_prob for beam in beams], sums, 1e-4)
    means = [total / len(row) for total, row in zip(sums, rows, strict=True)]
    assert means == sorted(means, reverse=True)
    assert len(set(map(tuple, rows))) == 3
    assert not any(2 in row for row in rows)
  # With the same shapes, so that it needs no other program.
  [again, *_] = lm.beam_search([prompts[1], [9] * 6, [8]], 3, 9, stop=5, ban=2)
  assert [b.output for b in again] == [b.output for b in results[1]]


@pytest.mark.slow
@pytest.mark.parametrize('window', [None, 16])
def test_long_beams_keep_their_own_caches(window):
  model_fn = functools.partial(MODELS['modern'], max_len=96, window=window)
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn(mode='eval'), ids(1, 2)))
  prompts = [ids(20).tolist(), ids(37).tolist()]
  for prompt, beams in zip(
    prompts, lm.beam_search(prompts, 3, 50), strict=True
  ):
    sums = [x.sum() for x in rescored(lm, prompt, [b.output for b in beams])]
    assert_close([beam.log_prob for beam in beams], sums, 1e-5)


def test_width_one_is_greedy():
  lm = language_model('TransformerLM')
  [free, *_] = lm.generate(PROMPTS, 10, temperature=0)
  for stop in (11, free[2]):
    beams = lm.beam_search(PROMPTS, 1, 10, stop=stop)
    greedy = lm.generate(PROMPTS, 10, temperature=0, stop=stop)
    assert [best.output for [best] in beams] == greedy


@pytest.mark.slow
def test_a_wide_search_finds_every_sequence_in_order():
  model_fn = functools.partial(models.TransformerLM, 4, n_layers=1, **TINY)
  lm = jaxlm.LanguageModel(
    model_fn, ready(model_fn(mode='eval'), ids(1, 2, vocab_size=4))
  )
  for ends, penalty in (((), 1.0), ((1,), 0.0), ((1,), 2.0)):
    every = [list(row) for row in itertools.product(range(4), repeat=4)]
    cut = {tuple(r[: [*r, 1].index(1) + 1] if ends else r) for r in every}
    rows = [list(row) for row in cut]
    scores = [s.sum() / len(s) ** penalty for s in rescored(lm, [2], rows)]
    best = [
      [i for i in rows[j] if i not in ends] for j in np.argsort(scores)[::-1]
    ]
    [beams] = lm.beam_search([[2]], 256, 4, penalty, stop=ends)
    assert [beam.output for beam in beams] == best


@pytest.mark.slow
def test_beams_are_those_of_transformers():
  lm, cases = jaxlm.load(GPT2), json.loads((IMPORTS / 'beams.json').read_text())
  lm.end_tokens = []  # Each case was recorded with ends of its own.
  for case in cases:
    penalty, ends = case['length_penalty'], case['ends']
    [beams] = lm.beam_search([case['prompt']], 3, 12, penalty, stop=ends)
    rows = case['beams']
    assert [b.output for b in beams] == [
      [i for i in r if i not in ends] for r in rows
    ]
    sums = [
      s * len(r) ** penalty for s, r in zip(case['scores'], rows, strict=True)
    ]
    assert_close([b.log_prob for b in beams], sums, 1e-4)


@pytest.mark.parametrize('name', ['TransformerLM', 'Transformer'])
def test_traxs_beam_search(name):
  lm, prompts = language_model(name), ids(2, 3) + 1
  model = lm.model('predict')
  ranks = beam_search(model, prompts, 2, n_beams=3, eos_id=4, max_length=7)
  expected = lm.beam_search(list(prompts), 3, 7, stop=4)
  assert len(ranks) == 3
  for (tokens, log_probs), beams in zip(
    ranks, zip(*expected, strict=True), strict=True
  ):
    width = tokens.shape[1]
    assert tokens.tolist() == [[*b.output, 4, *[0] * 7][:width] for b in beams]
    assert_close(log_probs, np.array([b.log_prob for b in beams]))
  assert cache.positions_left(model.state) is None


@pytest.mark.parametrize(
  ('prompt', 'options', 'message'),
  [
    ([1], {'max_new_tokens': 40}, 'max_len=32 without ending'),
    ([1] * 32, {}, 'does not fit'),
    ([1], {'n_beams': 0}, 'at least one beam'),
    ([1], {'stop': 'x'}, 'not at strings'),
  ],
)
def test_what_beam_search_refuses(prompt, options, message):
  with pytest.raises(ValueError, match=message):
    language_model('TransformerLM').beam_search([prompt], **options)


@pytest.mark.slow
def test_log_probabilities_are_the_models_own():
  lm, settings = (
    language_model('like GPT-2'),
    dict(temperature=2.0, top_k=9, ban=[1], repetition_penalty=1.5),
  )
  results = lm.generate(PROMPTS, 64, **settings, logprobs=3)
  assert [r.output for r in results] == lm.generate(PROMPTS, 64, **settings)
  for prompt, (output, tokens) in zip(PROMPTS, results, strict=True):
    assert [token.id for token in tokens] == output
    [scores] = rescored(lm, prompt, [output])
    assert_close(np.array([token.log_prob for token in tokens]), scores)
    logits = np.asarray(lm.logits([prompt + output[:2]]))[0, -1]
    top = np.argsort(-logits)[:3]
    assert list(tokens[2].top) == top.tolist()
    log_probs = logits[top] - np.logaddexp.reduce(logits)
    assert_close(np.array([*tokens[2].top.values()]), log_probs)


@pytest.mark.slow
def test_the_command_prints_beams_and_log_probabilities():
  lm, command = (
    jaxlm.load(GPT2),
    ['sample', GPT2, '--prompt', '5 9', '--max-new-tokens', 4],
  )
  best = lm.beam_search([[5, 9]], 3, 4, ban=[24])[0][0].output
  printed = succeed(*command, '--beams', 3, '--ban', 24).stdout
  assert list(map(int, printed.split())) == [5, 9, *best]
  lines = succeed(*command, '--logprobs', 2).stdout.splitlines()
  [(_, tokens)] = lm.generate([[5, 9]], 4, logprobs=2)
  rows = map(json.loads, lines)
  assert [(r['id'], r['log_prob'], dict(r['top'])) for r in rows] == tokens
  assert (
    '--top-k has no effect'
    in invoke(*command, '--beams', 2, '--top-k', 2).stderr
  )


@pytest.mark.slow
@pytest.mark.parametrize(
  ('name', 'expected'),
  [('modern', [16, 32]), ('Terraformer', [32, 64])],
)
def test_a_cache_that_grows_gives_the_same_tokens(name, expected, monkeypatch):
  model_fn, x = functools.partial(MODELS[name], max_len=128), ids(1, 2)
  model = model_fn(mode='eval')
  lm = jaxlm.LanguageModel(
    model_fn, ready(model, (x, x) if model.n_in > 1 else x)
  )
  prompts, sizes, capacity = [[3], [3, 1, 2]], [], session.capacity
  whole = lm.generate(prompts, 18)
  monkeypatch.setattr(session, '_MIN_CAPACITY', 16)
  monkeypatch.setattr(engine, '_AHEAD', 9)
  monkeypatch.setattr(
    session, 'capacity', lambda *a: sizes.append(capacity(*a)) or sizes[-1]
  )
  assert lm.generate(prompts, 18) == whole
  assert sizes == expected


class Scaled(tl.Dense):
  def init_weights_and_state(self, input_signature):
    super().init_weights_and_state(input_signature)
    self.scale = input_signature.shape[-1] ** -0.5

  def forward(self, x):
    return super().forward(x) * self.scale


@pytest.mark.slow
def test_a_subclass_with_its_own_init_is_initialised_for_decoding():
  def model_fn(mode):
    return tl.Serial(tiny_lm(max_len=1000, mode=mode), Scaled(11))

  model = ready(model_fn('eval'), ids(1, 2))
  [(output, tokens)] = jaxlm.LanguageModel(model_fn, model).generate(
    [[1]], 3, logprobs=0
  )
  log_probs = tl.log_softmax(model(np.array([[1, *output]])))[
    0, [1, 2, 3], output
  ]
  assert_close(np.array([token.log_prob for token in tokens]), log_probs)


@pytest.mark.slow
def test_every_score_of_an_exhaustive_beam_search_is_that_of_eval_mode():
  model_fn = functools.partial(models.TransformerLM, 4, n_layers=1, **TINY)
  model = ready(model_fn(mode='eval'), ids(1, 2, vocab_size=4))
  [beams] = jaxlm.LanguageModel(model_fn, model).beam_search([[2]], 256, 4)
  rows = np.array([[2, *beam.output] for beam in beams])
  assert len(np.unique(rows, axis=0)) == 256
  log_probs = np.asarray(jax.nn.log_softmax(tl.Accelerate(model)(rows)))
  picked = np.take_along_axis(log_probs, rows[..., None], 2)[:, 1:, 0]
  assert_within([beam.log_prob for beam in beams], picked.sum(1))
