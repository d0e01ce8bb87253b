"""Requests that join and leave a running batch, each with its own settings."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import ids, ready
from support.decoding import language_model
from support.sweeps import sweep
from support.zoo import (
  MODELS,
  TraxStyleCounter,
  between_embedding_and_head,
  tiny_lm,
)

import jaxlm
from jaxlm import layers as tl
from jaxlm.decoding import Generator, Sampling, batches, session
from jaxlm.decoding import engine as engines

# The prompt, the number of new tokens, and generate's other arguments.
JOBS = [
  ([1, 2], 12, dict(temperature=0)),
  ([3], 40, dict(temperature=1.3, top_k=3, seed=5)),
  ([4, 5, 6], 9, dict(top_p=0.6, ban=[0, 1, 2], repetition_penalty=1.5)),
  ([7, 1], 30, dict(stop=[4], seed=2)),
]


def request_for(generator, prompt, n, options):
  settings = {k: x for k, x in options.items() if k in Sampling._fields}
  rest = {k: x for k, x in options.items() if k not in settings}
  return next(generator.requests([prompt], [n], Sampling(**settings), **rest))


@pytest.mark.parametrize(
  'name', sweep(['modern', 'own layer', 'LSH', 'Transformer'], 'modern')
)
def test_late_requests_get_what_they_would_alone(name, monkeypatch):
  monkeypatch.setattr(session, '_MIN_CAPACITY', 16)  # So that caches must grow.
  model_fn = MODELS[name]
  if name != 'own layer':
    model_fn = functools.partial(model_fn, max_len=64)
  model = model_fn(mode='eval')
  ready(model, (ids(1, 2),) * 2 if model.n_in > 1 else ids(1, 2))
  lm = jaxlm.LanguageModel(model_fn, model)
  generator = lm.generator
  engine = generator.engine(batch_size=4, latency=0)
  requests = [request_for(generator, *job) for job in JOBS]
  cancelled = request_for(generator, [2], 50, {})
  outputs = {request: [] for request in (*requests, cancelled)}
  arrivals, most = [requests[0], cancelled, *requests[1:]], 0
  for step in range(200):
    if arrivals and step % 2 == 0:
      engine.submit(arrivals.pop(0))
    if step == 7:
      engine.cancel(cancelled)
    updates = engine.step()
    most = max(most, len(updates))
    for request, new in updates:
      outputs[request] += new.output
  assert engine.is_idle
  assert most >= 3
  assert 0 < len(outputs[cancelled]) < 6
  for request, (prompt, n, options) in zip(requests, JOBS, strict=True):
    assert [outputs[request]] == lm.generate([prompt], n, **options)


def test_a_request_that_is_cancelled_before_it_runs_gets_nothing():
  model = ready(between_embedding_and_head()('predict'), ids(1, 1))
  generator = Generator(model)
  engine = generator.engine(batch_size=1)
  first, second, third = generator.requests([[1], [2], [3]], [2] * 3)
  for request in (first, second, third):
    engine.submit(request)
  engine.cancel(third)
  served = {request for request, _ in engine.step()}
  engine.cancel(second)
  while not engine.is_idle:
    served |= {request for request, _ in engine.step()}
  assert served == {first}


def test_bad_requests_are_refused_before_they_can_harm_others():
  generator = language_model('TransformerLM').generator
  with pytest.raises(ValueError, match='id 99'):
    generator.requests([[1], [99]], [2, 2])
  with pytest.raises(ValueError, match='max_new_tokens'):
    generator.requests([[1]], [-1])
  model = ready(
    between_embedding_and_head(TraxStyleCounter)('predict'), ids(1, 1)
  )
  with pytest.raises(ValueError, match='wrong guess'):
    Generator(model).engine(draft='lookup', draft_length=3)


@pytest.mark.slow
def test_a_source_is_padded_only_for_a_model_that_masks_it():
  def model_fn(mode):
    mean = tl.Cache([tl.Embedding(12, 8), tl.Mean(1, keepdims=True)], mode)
    target = [tl.ShiftRight(mode=mode), tl.Embedding(12, 8)]
    return tl.Serial(tl.Parallel(mean, target), tl.Multiply(), tl.Dense(12))

  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), (ids(1, 2),) * 2))
  generate = functools.partial(lm.generate, max_new_tokens=8, logprobs=0)
  [_, (_, together)], [(_, alone)] = generate([[1] * 6, [7]]), generate([[7]])
  np.testing.assert_allclose(
    *([x.log_prob for x in y] for y in (together, alone)), 1e-5
  )


@pytest.mark.slow
def test_the_batch_shrinks_for_the_few_rows_that_go_on(monkeypatch):
  lm, counts = language_model('TransformerLM'), [2] * 7 + [25, 27]
  expected = lm.generate([[1]] * 9, counts)
  sizes, run = [], batches.Batch.run
  monkeypatch.setattr(engines, '_AHEAD', 4)
  monkeypatch.setattr(
    batches.Batch, 'run', lambda b, *a: sizes.append(b.size) or run(b, 0)
  )
  assert lm.generate([[1]] * 9, counts) == expected
  assert (sizes[0], sizes[-1]) in ((9, 2), (9, 1))


@pytest.mark.slow
def test_a_call_keeps_its_weights_and_the_model_its_own_copy():
  old, new = (ready(tiny_lm(mode='eval'), ids(1, 2), seed) for seed in (0, 1))
  lm, named = jaxlm.LanguageModel(tiny_lm, old), tl.named(new)
  named = {name: np.array(x) for name, x in named.items()}
  generate = functools.partial(lm.generate, [[1], [2], [3]], 40, batch_size=1)
  expected = generate()
  assert generate(on_result=lambda *_: lm.set_weights(named)) == expected
  logits = jnp.array(lm.logits([[1]]))
  for x in named.values():
    x *= 2
  assert (lm.logits([[1]]) == logits).all()
  assert generate() != expected
