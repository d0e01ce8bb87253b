"""Files of format 1, as an earlier jaxlm wrote them, must go on working."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.arrays import assert_close, assert_same
from support.commands import contents, logged, refuse, succeed
from support.paths import ROOT

import jaxlm
from jaxlm import data, models
from jaxlm.checkpoints import saved
from jaxlm.checkpoints.formats import orbax_trees
from jaxlm.checkpoints.runs import Run

KEPT = ROOT / 'testdata' / 'format_1'
RECORDED = json.loads((KEPT / 'recorded.json').read_text())
NEWER = saved.FORMAT + 1
REFUSAL = f'has format {NEWER}, and this jaxlm reads format'


@pytest.fixture
def folder(tmp_path, monkeypatch):
  """A copy, as the working directory, since the config names its text so."""
  monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / 'copy'))
  return tmp_path / 'copy'


def from_weights(file):
  model_fn = functools.partial(
    models.DecoderLM, len(RECORDED['last_logits']), 8, 12, 1, 2, max_len=32
  )
  return jaxlm.LanguageModel(model_fn, file)


def assert_recorded_logits(lm):
  logits = np.asarray(lm.logits([RECORDED['ids']]))[0, -1]
  assert_close(logits, np.array(RECORDED['last_logits']))


def test_a_run_loads_samples_and_resumes(folder):
  run, prompt, later = (
    folder / 'run',
    RECORDED['prompt'],
    RECORDED['later_step'],
  )
  assert json.loads((run / 'run.json').read_text())['format'] == 1
  lm = jaxlm.load(run)
  assert lm.tokenizer.encode(prompt).tolist() == RECORDED['ids']
  assert_recorded_logits(lm)
  assert lm.generate([prompt], 24, temperature=0) == [RECORDED['continuation']]

  result = succeed('train', 'tiny.gin', '--output-dir', run, '--steps', later)
  assert 'resumed at step 18' in result.stderr
  for mode in ('train', 'eval'):
    rows = logged(run, mode)
    assert [row['step'] for row in rows] == [1, 6, 12, 18, later]
    assert_close(rows[-1]['loss'], RECORDED['later_losses'][mode])


def test_a_weights_file_loads():
  assert_recorded_logits(from_weights(KEPT / 'weights.safetensors'))


def test_prepared_tokens_give_back_their_documents():
  lines = (KEPT / 'text.txt').read_text().splitlines()
  corpus = data.corpora.prepared.Corpus(KEPT / 'prepared', held_out=0.1)
  tokens = corpus.tokens(0, corpus.size)
  ends = corpus.document_starts(0, corpus.size)
  assert list(map(corpus.tokenizer.decode, np.split(tokens, ends))) == lines
  inputs = data.prepared_inputs(KEPT / 'prepared', None, 2, 16, 0.1)
  for row in next(inputs.train_stream(1)).inputs:
    assert inputs.tokenizer.decode(row) in ''.join(lines)


def make_newer(file):
  file.write_text(json.dumps(json.loads(file.read_text()) | {'format': NEWER}))


def test_a_newer_run_is_refused_and_left_alone(folder):
  make_newer(folder / 'run' / 'run.json')
  before = contents(folder)
  for command in (
    ['sample', 'run'],
    ['train', 'tiny.gin', '--output-dir', 'run', '--steps', 24],
  ):
    message = refuse(*command)
    assert REFUSAL in message
    assert 'Upgrade jaxlm' in message
  assert contents(folder) == before


def test_newer_weights_and_tokens_are_refused(folder):
  make_newer(folder / 'prepared' / 'prepared.json')
  with pytest.raises(ValueError, match=REFUSAL):
    data.prepared_inputs('prepared')
  with safetensors.safe_open('weights.safetensors', 'numpy') as file:
    header = json.loads(file.metadata()['jaxlm']) | {'format': NEWER}
  arrays = safetensors.numpy.load_file('weights.safetensors')
  safetensors.numpy.save_file(arrays, 'newer', {'jaxlm': json.dumps(header)})
  with pytest.raises(ValueError, match=REFUSAL):
    from_weights('newer')


def test_a_large_save_on_a_cpu_is_whole_when_it_returns(tmp_path, monkeypatch):
  monkeypatch.setattr(orbax_trees, '_BUDGET', 1000)
  run, trees = Run(tmp_path), {'model': {'w': jax.numpy.arange(5000.0)}}
  run.save(trees, {'step': 1}, [])
  assert run.latest() == '1'
  assert_same(run.restore('1', 'model'), trees['model'])
