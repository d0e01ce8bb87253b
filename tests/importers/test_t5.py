"""T5 from transformers and back, against its recordings."""

import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support.arrays import assert_same, assert_within, ids, ready
from support.commands import logged, succeed
from support.exports import t5_in_transformers
from support.paths import T5
from support.sweeps import sweep

import jaxlm
from jaxlm import data, export, importers, models, tokenizers
from jaxlm import layers as tl


def changed(folder, name='relu', tensors=lambda old: {}, **settings):
  """A copy of a recorded checkpoint, with more tensors or other settings."""
  shutil.copytree(T5 / name / 'checkpoint', folder, dirs_exist_ok=True)
  config, weights = folder / 'config.json', folder / 'model.safetensors'
  config.write_text(json.dumps(json.loads(config.read_text()) | settings))
  old = safetensors.numpy.load(weights.read_bytes())
  safetensors.numpy.save_file(old | tensors(old), weights)
  return folder


@pytest.mark.parametrize('name', sweep(['relu', 'gated'], 'gated'))
def test_logits_are_those_of_transformers(name):
  io, lm = np.load(T5 / name / 'io.npz'), jaxlm.load(T5 / name / 'checkpoint')
  logits, _ = tl.Accelerate(lm.model())((io['source'], io['target']))
  assert_within(logits, io['logits'], 1e-4)


def test_a_source_ends_as_in_transformers_and_a_target_only_once(tmp_path):
  io, lm = (
    np.load(T5 / 'relu/io.npz'),
    jaxlm.load(T5 / 'relu/checkpoint', max_len=12),
  )
  sources = lm.encode_prompts(io['texts'].tolist())
  assert [x.tolist() for x in sources] == [x[x > 0].tolist() for x in io['ids']]
  [cut] = lm.encode_prompts(['one ' * 20], truncate=True)
  assert cut.tolist() == [4] * 11 + [1]

  file = tmp_path / 'pairs.jsonl'
  file.write_text('{"source": "one", "target": "one one"}\n' * 100)
  inputs = data.pair_inputs(file, tokenizer=lm.tokenizer, boundaries=[4])
  source, target, _ = next(inputs.train_stream(1))
  assert_same((source[0], target[0]), (np.r_[4, 1, 0, 0], np.r_[4, 4, 1, 0]))


@pytest.mark.parametrize(
  'option',
  [
    {'decoder_start_token_id': 2},
    {'pad_token_id': 1},
    {'is_decoder': True},
    {'is_encoder_decoder': False},
    {'dense_act_fn': 'mish'},
    {'feed_forward_proj': 'gated-mish', 'dense_act_fn': None},
  ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(option, tmp_path):
  with pytest.raises(ValueError, match=f'implement {next(iter(option))}='):
    importers.find(changed(tmp_path, **option))


def test_copies_of_the_embedding_are_dropped_only_if_they_are_equal(tmp_path):
  def copies(old, factor=1):
    names = 'lm_head', 'decoder.embed_tokens'
    return {f'{x}.weight': factor * old['shared.weight'] for x in names}

  folders = changed(tmp_path, tensors=copies), T5 / 'relu/checkpoint'
  with_copies, plain = (importers.find(x).read().weights for x in folders)
  assert with_copies.keys() == plain.keys()
  with pytest.raises(ValueError, match=r'embed_tokens\.weight differs'):
    importers.find(changed(tmp_path, tensors=lambda old: copies(old, 2)))


def assert_travels(lm, folder, text='one two  three <extra_id_0>'):
  """Exports a model, and compares transformers' ids, logits and greedy ids."""
  export.save(lm, folder, 'hf')
  source, target, logits = t5_in_transformers(folder, text)
  assert source == lm.encode_prompts([text])[0].tolist()
  [greedy] = lm.generate([source], len(target), temperature=0)
  assert greedy == [i for i in target if i not in lm.end_tokens]
  own, _ = tl.Accelerate(lm.model())((np.int32([source]), np.int32([target])))
  assert_within(own[0], logits, 1e-4)


@pytest.mark.slow
def test_a_fine_tune_learns_and_goes_back_to_transformers(tmp_path):
  rng, file, run = (
    np.random.default_rng(0),
    tmp_path / 'x.jsonl',
    tmp_path / 'run',
  )
  words = (''.join(rng.choice([*'abcd'], 4)) for _ in range(400))
  rows = ({'source': word, 'target': word[::-1]} for word in words)
  file.write_text('\n'.join(map(json.dumps, rows)))
  succeed('convert', T5 / 'gated/checkpoint', tmp_path / 'converted')
  succeed(
    *('train', 'translation_finetune.gin', '--data', file, '--mesh', 'data=1'),
    *('--init-from', tmp_path / 'converted', '--output-dir', run),
    *('-p', 'steps=50', '-p', 'cosine.max_value=0.02', '-p', 'T5.dropout=0.05'),
    *('-p', 'pair_inputs.boundaries=(8,)'),
  )
  first, last = (row['loss'] for row in logged(run))
  assert last < first / 2
  assert_travels(jaxlm.load(run), tmp_path / 'hf')
  config = json.loads((tmp_path / 'hf/config.json').read_text())
  assert config['dropout_rate'] == 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
  'options',
  [
    dict(ff_activation=tl.Gelu, gated=True, scale_outputs=False),
    dict(ff_activation=tl.Swish, tie_embeddings=False, scale_outputs=True),
  ],
)
def test_a_t5_of_ones_own_goes_to_transformers(options, tmp_path):
  model_fn = functools.partial(models.T5, 37, 12, 14, 1, 2, 4, 5, **options)
  weights = ready(model_fn(mode='eval'), (ids(1, 2),) * 2)
  tokenizer = tokenizers.load(T5 / 'relu/checkpoint', with_start=True)
  lm = jaxlm.LanguageModel(model_fn, weights, tokenizer)
  assert_travels(lm, tmp_path)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.accelerator
@pytest.mark.parametrize('name', ['google-t5/t5-small', 'google/flan-t5-small'])
def test_ids_logits_and_greedy_text(name):
  lm, io = jaxlm.load(name), np.load(T5 / f'{name.split("/")[1]}.npz')
  prompts, model = io['prompts'].tolist(), tl.Accelerate(lm.model())
  texts = lm.generate(prompts, 40, temperature=0)
  for i, source in enumerate(lm.encode_prompts(prompts)):
    assert source.tolist() == io[f'ids_{i}'].tolist()
    assert texts[i] == str(io[f'text_{i}'])
    logits, _ = model((source[None], np.int32([io[f'greedy_{i}']])))
    assert_within(logits[0, :, ::1009], io[f'logits_{i}'], 1e-3)
