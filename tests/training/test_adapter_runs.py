"""A run that stores an adapter, and a checked reference to its base."""

import shutil

import numpy as np
import pytest
from support.arrays import assert_close, assert_same
from support.commands import logged, refuse, stored, succeed
from support.sweeps import sweep
from support.tuning import TOKENIZER, export_base, says, write

import jaxlm
from jaxlm import data, importers
from jaxlm import layers as tl
from jaxlm.checkpoints.formats import safetensors_file

pytestmark = pytest.mark.slow


def command(folder, base, run, *bindings):
  chats = [{'messages': says(f'{n}', f'{n % 7}')} for n in range(40)]
  settings = 'chat_inputs.length=32', 'cosine.max_value=0.02', *bindings
  return [
    *('train', 'sft.gin', 'lora.gin', '--init-from', base, '--mesh', 'data=2'),
    *('--data', write(folder / 'chats.jsonl', chats), '--output-dir', run),
    *(word for binding in settings for word in ('-p', binding)),
  ]


def held_out_loss(lm, folder):
  inputs = data.chat_inputs(
    folder / 'chats.jsonl', tokenizer=TOKENIZER, length=32
  )
  [(ids, _, weights, segments)] = inputs.eval_stream(1)
  documents = [
    (ids[0][segments[0] == i], weights[0][segments[0] == i]) for i in (1, 2)
  ]
  scores = lm.score([tokens.tolist() for tokens, _ in documents])
  return -np.concatenate(
    [
      x[counts[1:] > 0]
      for x, (_, counts) in zip(scores, documents, strict=True)
    ]
  ).mean()


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
  folder = tmp_path_factory.mktemp('lora')
  base = export_base(folder / 'base')
  succeed(*command(folder, base, folder / 'run'), '--steps', 6)
  return folder


def test_only_the_adapter_is_stored_and_the_merged_model_is_loaded(folder):
  names = stored(folder / 'run')[0]['weights']
  assert len(names) == 2 * 7 * 2
  assert all('.lora_' in name for name in names)
  lm, losses = jaxlm.load(folder / 'run'), logged(folder / 'run')
  assert losses[-1]['loss'] < losses[0]['loss'] - 0.1
  assert_close(held_out_loss(lm, folder), losses[-1]['loss'])
  succeed('convert', folder / 'run', folder / 'converted')
  succeed('export', folder / 'run', folder / 'hf', '--format', 'hf')
  for other in ('converted', 'hf'):
    assert_same(
      *(tl.named(x.model()) for x in (jaxlm.load(folder / other), lm))
    )
  with pytest.raises(ValueError, match='holds an adapter, and not its base'):
    lm.model().init_from_file(folder / 'run')
  built = jaxlm.LanguageModel(lm.model, folder / 'run')
  assert_same(tl.named(built.model()), tl.named(lm.model()))


def test_a_run_resumes_bit_for_bit_with_its_base_elsewhere(folder, tmp_path):
  base = shutil.copytree(folder / 'base', tmp_path / 'old' / 'base')
  succeed(*command(folder, base, tmp_path / 'run'), '--steps', 3)
  moved = base.rename(tmp_path / 'base')
  assert 'base cannot be found' in refuse('sample', tmp_path / 'run')
  jaxlm.load(tmp_path / 'run', base=moved)
  succeed(*command(folder, moved, tmp_path / 'run'), '--steps', 6)
  assert_same(stored(tmp_path / 'run'), stored(folder / 'run'))
  jaxlm.load(tmp_path / 'run')


def test_a_run_finds_a_base_that_has_moved_with_it(folder, tmp_path):
  base = shutil.copytree(folder / 'base', tmp_path / 'old' / 'base')
  succeed(*command(folder, base, tmp_path / 'old' / 'run'), '--steps', 1)
  new = base.parent.rename(tmp_path / 'new')
  assert importers.find(new / 'run').adapter().base_name == str(new / 'base')


def test_a_base_that_differs_in_one_number_is_refused(folder, tmp_path):
  base = shutil.copytree(folder / 'base', tmp_path / 'base')
  file = base / 'model.safetensors'
  tensors = {k: x.read() for k, x in safetensors_file.tensors(file).items()}
  tensors['model.layers.1.mlp.up_proj.weight'][-1, -1] += 1e-3
  safetensors_file.write_arrays(file, tensors, {})
  complaint = 'needs the weights that it began from'
  assert complaint in refuse('sample', folder / 'run', '--base', base)
  assert complaint in refuse(*command(folder, base, folder / 'run'))
  assert 'takes no base' in refuse('sample', base, '--base', base)


@pytest.mark.parametrize('dtype', sweep(['int8', 'bfloat16']))
def test_what_is_loaded_is_what_was_trained_over_rounded_weights(
  dtype, folder, tmp_path
):
  # The base is itself an adapter, and one more weight trains whole.
  bindings = f"LoRA.base_dtype='{dtype}'", "train.trainable='head'"
  arguments = command(folder, folder / 'run', tmp_path, *bindings)
  for steps in (2, 4):
    succeed(*arguments, '--steps', steps)
  assert stored(tmp_path)[0]['weights']['head.kernel'].dtype == 'float32'
  assert len(importers.find(tmp_path).adapter().held) == 2 * 7 + 1
  loss = held_out_loss(jaxlm.load(tmp_path), folder)
  assert_close(loss, logged(tmp_path)[-1]['loss'], 2e-5)


def test_an_adapter_needs_a_base(tmp_path):
  line = refuse('train', 'quickstart.gin', 'lora.gin', '--output-dir', tmp_path)
  assert 'needs a model to adapt' in line
