"""Long texts and large requests take bounded memory, or are refused."""

import functools

import jax
import numpy as np
import pytest
from support.arrays import assert_close, ids, ready
from support.commands import invoke, refuse
from support.decoding import language_model
from support.paths import ROOT

import jaxlm
from jaxlm import layers as tl
from jaxlm import models
from jaxlm.kernels import hardware
from jaxlm.supervised import decoding

RUN = ROOT / 'testdata' / 'format_1' / 'run'
VOCAB = 101  # No other axis has this size.
attending = functools.partial(
  models.DecoderLM, VOCAB, 4, n_layers=1, n_heads=1, max_len=2**17
)


def with_own_output_layer(mode):
  cap = tl.Fn('Cap', jax.numpy.tanh)
  return tl.Serial(attending(mode=mode, start_token=False), cap)


@pytest.fixture
def largest_logits(monkeypatch):
  """Gives the most rows of logits that any program has held in one array."""
  sizes, jit = [], hardware.jit

  def search(jaxpr):
    for equation in jaxpr.eqns:
      shapes = (getattr(x.aval, 'shape', ()) for x in equation.outvars)
      sizes.extend(np.prod(s[:-1]) for s in shapes if s[-1:] == (VOCAB,))
      for value in jax.tree.leaves(equation.params):
        if hasattr(value, 'eqns'):
          search(value)

  def watched(function, **options):
    program = jit(function, **options)

    def run(*args):
      search(program.trace(*args).jaxpr)
      return program(*args)

    return run

  monkeypatch.setattr(hardware, 'jit', watched)
  return lambda: max(sizes)


@pytest.mark.parametrize(
  'model_fn',
  [
    functools.partial(models.GRULM, VOCAB, 4),
    pytest.param(attending, marks=pytest.mark.slow),
    pytest.param(with_own_output_layer, marks=pytest.mark.slow),
  ],
)
def test_logits_exist_for_a_chunk_at_a_time(model_fn, largest_logits):
  model, text = ready(model_fn(mode='eval'), ids(1, 2)), ids(2300)
  logits = tl.Accelerate(model)(text[None])[0]
  log_probs = np.asarray(jax.nn.log_softmax(logits))

  lm = jaxlm.LanguageModel(model_fn, model)
  expected = log_probs[np.arange(len(text)), text][not lm.has_start_token :]
  assert_close(lm.score([text])[0], expected)
  # Together, so that the shorter row ends before the last chunk.
  session = jaxlm.decoding.session.Session(
    lm.model('predict'), [[0, *text[:n]] for n in (5, 2299)]
  )
  assert_close(jax.nn.log_softmax(session.logits), log_probs[[5, 2299]])
  assert largest_logits() <= 2048 * (1 + (model_fn is with_own_output_layer))


@pytest.mark.parametrize(
  'options',
  [
    ('--prompts', __file__, '--samples', 10**9),
    ('--beams', 10**6),
    ('--draft', 'lookup', '--draft-length', 10**6),
  ],
)
def test_the_command_refuses_before_it_loads(options):
  result = invoke('sample', 'no/such/run', *options)
  assert result.exit_code == 2
  assert f'{options[-1]} is not in the range' in result.stderr


def test_samples_of_many_prompts_are_refused(tmp_path):
  (tmp_path / 'prompts').write_text('a\n' * 1001)
  assert 'more than 1,000,000 results' in refuse(
    'sample',
    'no/such/run',
    '--prompts',
    tmp_path / 'prompts',
    '--samples',
    1000,
  )


def test_the_library_refuses_huge_requests():
  lm = language_model('TransformerLM')
  with pytest.raises(ValueError, match=r'n_beams .* to 4,096'):
    lm.beam_search([[1]], 10**6)
  with pytest.raises(ValueError, match=r'draft_length .* to 128'):
    lm.generate([[1]], draft='lookup', draft_length=10**9)
  with pytest.raises(ValueError, match=r'batch_size .* to 65,536'):
    decoding.autoregressive_sample(lm.model('predict'), batch_size=10**12)
  with pytest.raises(ValueError, match=r'max_new_tokens .* to 65,536'):
    language_model('GRULM').beam_search([[1]], 2, 10**400)


def test_caches_that_would_not_fit_are_refused(monkeypatch):
  lm = language_model('TransformerLM')
  monkeypatch.setattr(jaxlm.decoding.session, '_memory', lambda _: 2**20)
  with pytest.raises(ValueError, match=r'n_beams=1000 needs .* GiB'):
    lm.beam_search([[1]], 1000, 5)
  with pytest.raises(ValueError, match=r'batch_size=1000 needs .* GiB'):
    lm.generate([[1]] * 1000, batch_size=10**9)


@pytest.mark.slow
def test_results_come_before_the_later_rows_are_made(monkeypatch):
  made, row = [], jaxlm.decoding.generation.Request
  monkeypatch.setattr(
    jaxlm.decoding.generation,
    'Request',
    lambda *x, **k: made.append(x) or row(*x, **k),
  )
  lm, counts = language_model('TransformerLM'), []
  results = lm.generate(
    [[1]] * 1500, 6, on_result=lambda *_: counts.append(len(made))
  )
  assert (counts[0], counts[-1]) == (1024, 1500)
  assert results[1024:] != results[:476]


@pytest.mark.slow
def test_many_alternatives_take_fewer_steps_at_a_time(monkeypatch):
  def run():
    lm = language_model.__wrapped__('TransformerLM')
    return lm.generate([[1], [2]], 20, logprobs=10**9)

  expected = run()
  monkeypatch.setattr(jaxlm.decoding.batches, '_MAX_TOP', 2 * 12 * 3)
  assert run() == expected
