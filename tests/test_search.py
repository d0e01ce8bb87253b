"""Beam search, log-probabilities, and caches smaller than the context."""

import functools
import itertools
import json

import numpy as np
import pytest
from helpers import IMPORTS, TINY, assert_close, ids, ready
from test_cli import invoke, succeed
from test_decoding import PROMPTS, language_model

import jaxlm
from jaxlm import models
from jaxlm.decoding import generation, session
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
  'name', ['like GPT-2', 'Transformer', 'LSH', 'Trax-style state']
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
  again = lm.beam_search(prompts[::-1], 3, 9, stop=5, ban=[2])[::-1]
  assert [[b.output for b in r] for r in again] == [
    [b.output for b in r] for r in results
  ]


@pytest.mark.quick
def test_width_one_is_greedy():
  lm = language_model('TransformerLM')
  [free, *_] = lm.generate(PROMPTS, 10, temperature=0)
  for stop in (11, free[2]):
    beams = lm.beam_search(PROMPTS, 1, 10, stop=stop)
    greedy = lm.generate(PROMPTS, 10, temperature=0, stop=stop)
    assert [best.output for [best] in beams] == greedy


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


def test_beams_are_those_of_transformers():
  lm, cases = jaxlm.load(GPT2), json.loads((IMPORTS / 'beams.json').read_text())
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
  assert session.tree.room(model.state) is None


@pytest.mark.parametrize(
  ('prompt', 'options', 'message'),
  [
    ([1], {'max_new_tokens': 40}, 'max_len=32 without ending'),
    ([1] * 32, {}, 'does not fit'),
    ([1], {'n_beams': 0}, 'at least one beam'),
    ([1], {'stop': 'x'}, 'integer ids'),
  ],
)
def test_what_beam_search_refuses(prompt, options, message):
  with pytest.raises(ValueError, match=message):
    language_model('TransformerLM').beam_search([prompt], **options)


@pytest.mark.quick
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


@pytest.mark.parametrize('name', ['modern', 'Terraformer'])
def test_a_cache_that_grows_gives_the_same_tokens(name, monkeypatch):
  lm, prompts = language_model(name), [[3], [3, 1, 2]]
  expected = lm.generate(prompts, 18, stop=())
  monkeypatch.setattr(session, '_MIN_CAPACITY', 16)
  monkeypatch.setattr(generation, '_AHEAD', 9)
  sizes, capacity = [], session.capacity
  monkeypatch.setattr(
    session, 'capacity', lambda *a: sizes.append(capacity(*a)) or sizes[-1]
  )
  assert lm.generate(prompts, 18, stop=()) == expected
  assert len(sizes) == 2
