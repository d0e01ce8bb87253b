"""Run folders and programs that were made for commit 3a56b16 go on working.

A run stores gin names and weight names, and its keys and LSH hashes derive from
the paths of layers. testdata/format_1/released/ has what that commit gave.
"""

import json
import shutil

import gin
import numpy as np
import pytest
from support import fingerprints
from support.arrays import assert_close
from support.commands import logged, succeed
from support.paths import ROOT
from support.sweeps import sweep

import jaxlm
from jaxlm import optimizers, shapes

KEPT = ROOT / 'testdata' / 'format_1' / 'released'
NAMES, MODELS, RESULTS = (
  json.loads((KEPT / f'{name}.json').read_text())
  for name in ('names', 'models', 'results')
)


def breaks(old, new):
  """The parameters for which a call that fitted `old` no longer fits `new`."""

  def by_position(parameters):
    starred = [i for i, x in enumerate(parameters) if x[0] == '*']
    return parameters[: min(starred, default=None)]

  def name(parameter):
    return parameter.partition('=')[0]

  def kept(x, among):
    """A required parameter may gain a default, and *args another name."""
    if x[0] == '*':
      return x == '*' or any(
        y != '*' and y.count('*') == x.count('*') for y in among
      )
    return x in among or x in map(name, among)

  moved = [
    x
    for i, x in enumerate(by_position(old))
    if not kept(x, by_position(new)[i : i + 1])
  ]
  gone = [x for x in old if not kept(x, new)]
  required = [x for x in new if '=' not in x and x[0] != '*' and x not in old]
  return sorted({*moved, *gone, *required})


def broken(recorded, find):
  found = {
    name: breaks(old, fingerprints.parameters(find(name)))
    for name, old in recorded.items()
  }
  return {name: parameters for name, parameters in found.items() if parameters}


def test_gin_names_keep_their_modules_and_parameters():
  assert set(NAMES['gin']) - set(fingerprints.gin_names()) == set()
  assert broken(NAMES['gin'], gin.get_configurable) == {}


def test_no_new_gin_name_makes_a_stored_one_ambiguous():
  """A run's config has each name without its module, if that was unique."""
  new = set(fingerprints.gin_names()) - set(NAMES['gin'])
  taken = {name.rpartition('.')[2] for name in NAMES['gin']}
  assert [name for name in new if name.rpartition('.')[2] in taken] == []


def test_public_names_keep_their_parameters():
  assert broken(NAMES['public'], fingerprints.public) == {}


def test_optimizers_keep_the_names_of_their_slots():
  weights = {'w': shapes.ShapeDtype((2, 3)), 'b': shapes.ShapeDtype((3,))}
  assert NAMES['slots'] == {
    name: fingerprints.slot_names(getattr(optimizers, name)(), weights)
    for name in NAMES['slots']
  }


@pytest.mark.parametrize('name', sweep(MODELS, 'LSH'))
def test_a_model_keeps_its_weights_and_logits(name):
  model = fingerprints.initialised(name)
  found, recorded = fingerprints.weights(model), MODELS[name]['weights']
  assert list(found) == list(recorded)
  for weight, (shape, value) in recorded.items():
    assert found[weight] == [shape, pytest.approx(value, 1e-5, 1e-6)], weight
  assert_close(fingerprints.outputs(model), MODELS[name]['eval'])


@pytest.mark.slow
@pytest.mark.parametrize('name', fingerprints.WITH_DROPOUT)
def test_dropout_keeps_its_masks(name):
  model = fingerprints.initialised(name, 'train', dropout=0.2)
  assert_close(fingerprints.outputs(model), MODELS[name]['train'])


def test_an_lsh_run_gives_its_logits():
  logits = jaxlm.load(KEPT / 'run').logits([RESULTS['ids']])
  assert_close(np.asarray(logits)[0], np.array(RESULTS['logits']))


@pytest.mark.slow
def test_an_lsh_run_resumes_with_muon(tmp_path, monkeypatch):
  run = shutil.copytree(KEPT / 'run', tmp_path / 'run')
  monkeypatch.chdir(KEPT.parent)  # The config names its text from there.
  steps = len(RESULTS['losses']['train'])
  result = succeed(
    'train', KEPT / 'lsh.gin', '--output-dir', run, '--steps', steps
  )
  assert 'resumed at step 6' in result.stderr
  for mode, losses in RESULTS['losses'].items():
    assert_close([row['loss'] for row in logged(run, mode)], losses)
