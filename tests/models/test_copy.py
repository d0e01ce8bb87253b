"""The shipped copy configs, with the weights that testdata/copy keeps."""

import gin
import numpy as np
import pytest
from support.arrays import assert_close, first, ids
from support.commands import refuse, succeed
from support.paths import ROOT
from support.sweeps import sweep

import jaxlm
from jaxlm import config
from jaxlm import layers as tl
from jaxlm.core import tree

KEPT = ROOT / 'testdata' / 'copy'
NAMES = [
  'reformer_copy',
  'terraformer_copy',
  'terraformer_copy_self_attn',
  'terraformer_purelsh_copy',
]


@pytest.mark.accelerator
@pytest.mark.parametrize('name', sweep(NAMES))
def test_kept_weights_copy_in_one_padded_batch(name):
  file = KEPT / f'{name}.safetensors'
  assert file.stat().st_size < 2e6
  config.parse([f'{name}.gin', str(KEPT / 'narrow.gin')])
  lm = jaxlm.LanguageModel(config.bound_model(gin.config_str()), file)
  rng = np.random.default_rng(0)
  words = [rng.integers(1, 12, 1 + i % 32).tolist() for i in range(512)]
  prompts = words if lm.takes_source else [[0, *word, 0] for word in words]
  copies = lm.generate(prompts, 32, temperature=0)
  right = [w == copy[: len(w)] for w, copy in zip(words, copies, strict=True)]
  assert np.mean(right) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize('name', NAMES[:2])
def test_through_the_commands(name, tmp_path):
  run, kept = tmp_path / 'run', KEPT / f'{name}.safetensors'
  settings = ['train.eval_steps=1', "train.mesh='data=1'"]
  succeed(
    *('train', f'{name}.gin', KEPT / 'narrow.gin', '--output-dir', run),
    *('--init-from', kept, '--steps', 1, *(f'-p{s}' for s in settings)),
  )
  prompt = '0 3 7 5 11 0' if name == 'reformer_copy' else '3,7,5,11'
  sample = 'sample', run, '--temperature', 0, '--max-new-tokens', 4, '--prompt'
  shown = succeed(*sample, prompt).stdout
  assert shown == f'{prompt} ' * (name == 'reformer_copy') + '3 7 5 11\n'
  assert 'ids such as' in refuse(*sample, 'words')
  for binding in (
    'GRULM.d_model=8',
    'typo/LSHSelfAttention.n_hashes=8',
    'steps=4',
  ):
    assert 'no effect' in refuse(*sample, prompt, '-p', binding)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['terraformer_purelsh_copy', 'reformer_text'])
def test_check(name):
  assert succeed('check', f'{name}.gin').stdout.count('ok  ') == 4


@pytest.mark.slow
def test_a_text_run_loads_with_more_hash_rounds(tmp_path):
  settings = ['context=512', 'ReformerLM.n_layers=2', "train.mesh='data=1'"]
  succeed(
    *('train', 'reformer_text.gin', '--output-dir', tmp_path, '--steps', 2),
    *(f'-p{s}' for s in settings),
  )
  assert succeed('sample', tmp_path, '--prompt', 'def').stdout.startswith('def')
  tokens = np.random.default_rng(0).integers(256, size=(1, 400))
  few, many = (
    jaxlm.load(tmp_path, bindings=[f'LSHSelfAttention.n_hashes={n}']).logits(
      tokens
    )
    for n in (2, 8)
  )
  assert_close(few[:, :128], many[:, :128])
  assert abs(few - many).max() > 1e-3


@pytest.mark.slow
def test_copying_falls_to_chance_without_the_lsh_output():
  folder = ROOT / 'testdata' / 'copy'
  config.parse(['reformer_copy.gin', str(folder / 'narrow.gin')])
  model = config.bound_model(gin.config_str())(mode='eval')
  model.init_from_file(folder / 'reformer_copy.safetensors')
  words = np.pad(1 + ids(64, 32), [(0, 0), (1, 0)])

  def accuracy():
    guesses = first(tl.Accelerate(model)(np.tile(words, 2))).argmax(-1)
    return (guesses[:, 34:] == words[:, 1:]).mean()

  layers = tree.find(model, tl.LSHSelfAttention)
  assert layers
  assert accuracy() > 0.99
  for layer in layers:
    *kernels, output = layer.weights
    layer.weights = (*kernels, 0 * output)
  assert accuracy() < 1.5 / 11
