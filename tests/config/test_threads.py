"""Loaded models and the caller's gin config leave each other alone."""

import concurrent.futures
import itertools
import shutil
import subprocess
import sys
import threading

import gin
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, ids
from support.commands import succeed
from support.paths import ROOT

import jaxlm
from jaxlm import layers as tl
from jaxlm import models

RUN = ROOT / 'testdata' / 'format_1' / 'run'
TOKENS = ids(1, 9)
WHILE_BUILDING = []  # Functions that `ScaledLM` calls.


@gin.configurable
def logit_scale(factor=1.0):
  return factor


@gin.configurable
def ScaledLM(mode):
  """The stored model, with a layer that reads gin when it is traced."""
  for action in WHILE_BUILDING:
    action()
  scale = tl.Fn('Scale', lambda x: x * logit_scale())
  return tl.Serial(models.DecoderLM(mode=mode), scale)


def scaled_run(folder, factor):
  shutil.copytree(RUN, folder)
  with (folder / 'config.gin').open('a') as file:
    file.write(f'train.model = @ScaledLM\nlogit_scale.factor = {factor}\n')
  return folder


def in_thread(function):
  with concurrent.futures.ThreadPoolExecutor(1) as pool:
    return pool.submit(function).result()


@pytest.fixture(scope='module')
def logits():
  return jaxlm.load(RUN).logits(TOKENS)


def test_another_thread_uses_its_config_in_the_middle_of_a_load(
  tmp_path, logits, monkeypatch
):
  seen = []

  def meddle():
    seen.append((logit_scale(), gin.config_is_locked()))
    with gin.unlock_config():
      gin.parse_config('DecoderLM.n_heads = 4')

  actions = [lambda: in_thread(meddle)]
  monkeypatch.setattr(sys.modules[__name__], 'WHILE_BUILDING', actions)
  gin.parse_config('logit_scale.factor = 7')
  gin.finalize()
  lm = jaxlm.load(scaled_run(tmp_path / 'run', 3))
  assert_close(lm.logits(TOKENS), 3 * logits)
  assert set(seen) == {(7, True)}
  assert gin.query_parameter('DecoderLM.n_heads') == 4


@pytest.mark.slow
def test_a_traced_layer_reads_the_bindings_of_its_run(tmp_path, logits):
  run = scaled_run(tmp_path / 'run', 3)
  lm = jaxlm.load(run, bindings='logit_scale.factor=2')
  succeed('convert', run, tmp_path / 'converted')
  assert 'factor = 3' in (tmp_path / 'converted' / 'config.gin').read_text()

  gin.parse_config('logit_scale.factor = 7')
  outputs = tl.Accelerate(lm.model())(TOKENS)
  assert_close(outputs[:, 1:], 2 * logits[:, :-1])

  gin.clear_config()
  gin.parse_config('logit_scale.factor = 7')
  before, seen = (gin.config_str(), gin.operative_config_str()), []
  lm.generate([[1]], 1, on_result=lambda *_: seen.append(gin.config_str()))
  assert seen == [before[0]]
  assert (gin.config_str(), gin.operative_config_str()) == before


def test_a_model_from_python_keeps_the_bindings_that_it_was_made_with():
  gin.parse_config_file(str(RUN / 'config.gin'))
  gin.parse_config('DecoderLM.vocab_size = 29')
  lm = jaxlm.LanguageModel(models.DecoderLM, RUN)
  gin.parse_config('DecoderLM.n_heads = 1')
  expected = jaxlm.load(RUN).model()
  assert_same(*(tl.Accelerate(x)(TOKENS) for x in (lm.model(), expected)))


@pytest.mark.slow
@pytest.mark.parametrize('mesh', [None, 'data=2,model=2'])
def test_many_threads_load_and_use_two_models(tmp_path, mesh):
  runs = [scaled_run(tmp_path / str(factor), factor) for factor in (1, 3)]

  def use(lm):
    streams = [lm.stream([i], 20, seed=i) for i in (1, 2)]
    turns = itertools.zip_longest(*streams, fillvalue=[])
    streamed = [[*itertools.chain(*each)] for each in zip(*turns, strict=True)]
    return streamed, lm.score(TOKENS)[0].tolist()

  expected = [use(jaxlm.load(run, mesh=mesh)) for run in runs]
  assert not np.allclose(expected[0][1], expected[1][1])
  barrier, is_done = threading.Barrier(4), threading.Event()

  def together(function, *args, **options):
    barrier.wait()
    return function(*args, **options)

  def parse_until_done():
    while not is_done.wait(0.005):
      gin.clear_config()
      gin.parse_config('logit_scale.factor = 7\nDecoderLM.n_heads = 1')
      assert logit_scale() == 7
      assert 'd_model' not in gin.config_str() + gin.operative_config_str()

  with concurrent.futures.ThreadPoolExecutor(5) as pool:
    parser = pool.submit(parse_until_done)
    try:
      lms = list(
        pool.map(lambda r: together(jaxlm.load, r, mesh=mesh), runs * 2)
      )
      found = list(pool.map(lambda lm: together(use, lm), lms[:2] * 2))
    finally:
      is_done.set()
    parser.result()
  assert found == expected * 2


@pytest.mark.slow
def test_the_first_load_may_follow_a_finalized_config():
  program = f'import gin, jaxlm; gin.finalize(); jaxlm.load({str(RUN)!r})'
  subprocess.run([sys.executable, '-c', program], check=True)
