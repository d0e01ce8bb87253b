"""Requests that join and leave a running batch, each with its own settings."""

import functools

import pytest
from support.arrays import ids, ready
from support.sweeps import sweep
from support.zoo import MODELS, between_embedding_and_head

import jaxlm
from jaxlm.decoding import Generator, Sampling, session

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
  generator = Generator(lm.model('predict'))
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
