"""Trax's Reformer never attended to its source, so its weights only start."""

import json
import shutil

import pytest
from support.commands import refuse
from support.paths import GOLDEN

import jaxlm
from jaxlm import importers
from jaxlm import layers as tl


def test_it_is_refused_except_for_training(tmp_path):
  folder = shutil.copytree(GOLDEN / 'reformer', tmp_path / 'trax')
  case = json.loads((folder / 'case.json').read_text())
  lines = [f'Reformer.{key} = {value}' for key, value in case['kwargs'].items()]
  (folder / 'config.gin').write_text(
    '\n'.join(['train.model = @trax.models.Reformer', *lines])
  )
  with pytest.raises(ValueError, match='--init-from'):
    jaxlm.load(folder)
  assert '--init-from' in refuse('convert', folder, tmp_path / 'run')

  model = importers.find(folder).model_fn()(mode='train')
  model.init_from_file(folder)
  shapes = [list(weight.shape) for weight in tl.named(model).values()]
  assert shapes == case['flat_weight_shapes']
