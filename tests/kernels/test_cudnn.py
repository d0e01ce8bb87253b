"""The shipped experiments' training steps, through JAX's cuDNN front end."""

import json

import gin
import pytest
from support import cudnn
from support.arrays import lm_batches
from support.corpora import TEXT
from support.paths import needs_init_from
from support.training import LOSS

import jaxlm
from jaxlm import config, data, optimizers, planning
from jaxlm import layers as tl
from jaxlm.training import trainer_lib

FILES = sorted(
  p.name for p in config.SHIPPED.glob('*.gin') if not needs_init_from(p.name)
)
# These have only LSH and local attention, which run in bands.
WITHOUT_CUDNN = {
  'reformer_1m.gin',
  'reformer_copy.gin',
  'reformer_enwik8.gin',
  'reformer_pod.gin',
  'terraformer_copy.gin',
  'terraformer_purelsh_copy.gin',
}


@pytest.mark.parametrize(
  'file',
  [
    pytest.param(
      file, marks=[] if file == 'gpt2_124m.gin' else pytest.mark.slow
    )
    for file in FILES
  ],
)
def test_a_shipped_config_traces_for_an_h100(file, tmp_path, monkeypatch):
  base = ['translation.gin'] if file == 'translation_reformer.gin' else []
  config.parse([*base, file], ["train.compute_dtype = 'bfloat16'"])
  settings = config.settings(gin.config_str())
  for key, value in settings.items():
    if key.endswith('_layers'):  # Later blocks repeat the shapes of these.
      gin.bind_parameter(key, min(value, 2))
  inputs = settings['train.inputs'].name
  if inputs in ('pair_inputs', 'byte_group_inputs'):
    lines = TEXT.splitlines() * 9
    rows = (
      dict.fromkeys(('source', 'target', 'text'), x[:9] + '.') for x in lines
    )
    (tmp_path / 'rows.jsonl').write_text('\n'.join(map(json.dumps, rows)))
    gin.bind_parameter(f'{inputs}.data', str(tmp_path / 'rows.jsonl'))
  if inputs == 'pair_inputs':
    gin.bind_parameter('pair_inputs.end_token', 1)
  cudnn.pretend_h100(monkeypatch)
  step = planning.plan('h100', vocab_size=50257).training
  assert cudnn.has_gradient_of_cudnn(step) == (file not in WITHOUT_CUDNN)


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_readmes_fine_tune_traces_for_an_h100(monkeypatch):
  config.parse(['finetune.gin'])
  settings = gin.get_bindings(data.text_inputs)
  batch = next(lm_batches(settings['batch_size'], settings['length']))
  model = jaxlm.load('distilbert/distilgpt2').model('train')
  whole = tl.Serial(model, trainer_lib.scored(model, LOSS))
  cudnn.pretend_h100(monkeypatch)
  dtype = gin.query_parameter('train.compute_dtype')
  trainer = optimizers.Trainer(whole, optimizers.Adam(), 1, compute_dtype=dtype)
  assert cudnn.has_gradient_of_cudnn(trainer.trace(batch))
