"""The programs in ported/ are written for Trax, and run here on jaxlm.

testdata/trax/ported.json has what they print on Trax 1.4.1.
"""

import json
import runpy

import gin
import numpy as np
import pytest
from support.arrays import assert_same, ids, ready
from support.decoding import language_model, slow
from support.ported import RECORDED, TRAINER, copy_programs, python
from support.sweeps import sweep
from support.zoo import tiny_lm

import jaxlm
from jaxlm import fastmath
from jaxlm.supervised import decoding, trainer_lib


def assert_as_recorded(name, printed):
  found = json.loads(printed.splitlines()[-1])
  assert found.keys() == RECORDED[name].keys()
  for key, expected in RECORDED[name].items():
    assert np.size(expected)
    np.testing.assert_allclose(found[key], expected, 1e-4, 1e-5, err_msg=key)


@pytest.mark.parametrize('name', sweep(RECORDED, 'custom_layer'))
def test_a_program_gives_traxs_results(name, tmp_path, monkeypatch, capsys):
  copy_programs(tmp_path, 'jaxlm')
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(tmp_path)
  runpy.run_path(f'{name}.py')
  assert_as_recorded(name, capsys.readouterr().out)


@pytest.mark.slow
def test_the_trainer_takes_traxs_flags_and_gin(tmp_path):
  copy_programs(tmp_path, 'jaxlm')
  python(tmp_path, '-m', 'jaxlm.trainer', *TRAINER)
  stored = jaxlm.config.settings((tmp_path / 'run' / 'config.gin').read_text())
  assert stored['near/SelfAttention.chunk_len'] == 8
  assert (stored['train.steps'], stored['ReformerLM.dropout']) == (2, 0)
  assert len(jaxlm.load(tmp_path / 'run').generate([[1]], 3)[0]) == 3


def test_inputs_default_to_a_batcher_that_is_bound():
  def examples():
    return iter([(ids(6), ids(6))] * 99)

  gin.bind_parameter('batcher.data_streams', (examples, examples))
  gin.bind_parameter('batcher.buckets', ([], [8]))
  loop = trainer_lib.train(None, tiny_lm, steps=0)
  assert_same(loop.tasks[0].sample_batch[0], np.stack([ids(6)] * 8))
  loop.log_summary({'bleu': 3}, None, 'metrics/', 'eval')
  assert loop.history.get('eval', 'metrics/bleu') == [(0, 3)]


def test_other_backends_are_refused():
  with pytest.raises(ValueError, match='jaxlm export'):
    fastmath.use_backend(fastmath.Backend.TFNP)
  gin.parse_config("backend.name = 'tensorflow-numpy'")
  with pytest.raises(ValueError, match='jaxlm export'):
    trainer_lib.train(None, tiny_lm)


def test_traxs_inner_modules():
  from jaxlm.fastmath.numpy import zeros
  from jaxlm.layers.base import Fn
  from jaxlm.layers.research import efficient_attention

  from jaxlm.models.reformer import reformer

  assert efficient_attention.LSHSelfAttention is jaxlm.layers.LSHSelfAttention
  assert reformer.ReformerLM is jaxlm.models.ReformerLM
  layer = ready(Fn('Zero', lambda x: zeros(x.shape)), ids(2))
  assert not layer(ids(2)).any()
  with pytest.raises(ImportError, match='LSHFF'):
    from jaxlm.layers.research.efficient_attention import LSHFF  # noqa: F401


@pytest.mark.parametrize('name', ['TransformerLM', 'Transformer'])
def test_a_forced_prefix_opens_the_output(name):
  lm, given, prefix = language_model(name), [3, 7], [5, 1, 2]
  if lm.takes_source:
    expected = slow(name)(prefix, 9, given)[0]
  else:
    expected = slow(name)(given + prefix, 11)[0][2:]
  options = dict(inputs=np.array([given]), prefix=[prefix], temperature=0)
  model = lm.model('predict')
  for n in (2, 9):
    found = decoding.autoregressive_sample(
      model, eos_id=-1, max_length=n, **options
    )
    assert found.tolist() == [expected[:n]]
  stream = decoding.autoregressive_sample_stream(model, **options)
  assert [next(stream)[0] for _ in range(9)] == expected
