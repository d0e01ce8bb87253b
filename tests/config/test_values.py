"""Gin values that could never be evaluated are refused when they are read."""

import shutil

import gin
import pytest
from support.commands import refuse
from support.paths import ROOT

import jaxlm
from jaxlm import config, models  # noqa: F401  (The bindings name them.)

DOUBLING = ['m0 = 1', *(f'm{i + 1} = [%m{i}, %m{i}]' for i in range(40))]
CHAIN = ['m0 = 1', *(f'm{i + 1} = %m{i}' for i in range(400))]


@pytest.mark.parametrize(
  ('bindings', 'message'),
  [
    (['context=%context'], 'context uses context'),
    (['context=%other', 'other=(1, {2: %context})'], 'context uses other uses'),
    (['DecoderLM.norm=@DecoderLM()'], 'DecoderLM.norm uses DecoderLM.norm'),
    (['context=@a/Dense()', 'a/Dense.n_units=%context'], 'defined by itself'),
    (['\n'.join(DOUBLING), 'context=%m40'], 'more than 100,000 parts'),
    (['\n'.join(CHAIN), 'context=%m400'], 'nests more than 50'),
    ([f'context={"[" * 150}{"]" * 150}'], 'nests more than 50'),
    ([f'context={"[" * 5000}{"]" * 5000}'], 'not valid gin'),
  ],
)
def test_an_endless_value_is_refused(bindings, message, tmp_path):
  options = [x for binding in bindings for x in ('-p', binding)]
  run = tmp_path / 'run'
  assert message in refuse(
    'train', 'quickstart.gin', '--output-dir', run, *options
  )
  assert not run.exists()


def test_a_configurable_may_call_itself_in_another_scope():
  text = 'Dense.n_units = @inner/Dense()\ninner/Dense.n_units = 3'
  config.parse([], [text])
  assert gin.get_bindings('Dense')['n_units'].name == 'Dense_3'


def test_a_model_that_makes_itself_is_refused():
  with pytest.raises(ValueError, match='never ends'):
    jaxlm.load(
      ROOT / 'testdata/format_1/run', bindings='DecoderLM.norm=@DecoderLM'
    )


def test_a_stored_config_with_a_cycle_is_refused(tmp_path):
  run = shutil.copytree(ROOT / 'testdata/format_1/run', tmp_path / 'run')
  with (run / 'config.gin').open('a') as file:
    file.write('a = %a\nDecoderLM.d_ff = %a\n')
  with pytest.raises(ValueError, match='a uses a'):
    jaxlm.load(run)
