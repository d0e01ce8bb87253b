"""Translation and control codes, from their gin files."""

import functools
import json

import numpy as np
import pytest
from support.arrays import assert_close, ids, ready
from support.commands import logged, refuse, succeed
from support.corpora import TEXT, take
from support.paths import IMPORTS
from support.zoo import TINY

import jaxlm
from jaxlm import data, models, tokenizers
from jaxlm.data.corpora import ctrl_records

WORDS = {'eins': 'one', 'zwei': 'two', 'drei': 'three', 'vier': 'four'}


def bindings(*each):
  each += ("train.compute_dtype='float32'", "train.mesh='data=1'")
  return [word for binding in each for word in ('-p', binding)]


@pytest.fixture
def pairs(tmp_path):
  rng, file = np.random.default_rng(0), tmp_path / 'pairs.jsonl'
  sentences = [rng.choice([*WORDS], rng.integers(4, 7)) for _ in range(700)]
  rows = (
    {'source': ' '.join(s), 'target': ' '.join(map(WORDS.get, s))}
    for s in sentences
  )
  file.write_text('\n'.join(map(json.dumps, rows)))
  fields = '--field', 'source', '--field', 'target'
  specials = '--special', '<pad>', '--special', '</s>'
  succeed('tokenizer', 'train', file, *fields, *specials, '-o', tmp_path)
  return file


@pytest.mark.slow
@pytest.mark.parametrize('more', [[], ['translation_reformer.gin']])
def test_translation_learns(more, pairs, tmp_path):
  run = tmp_path / 'run'
  command = [
    'train',
    'translation_small.gin',
    *more,
    '--data',
    pairs,
    '--tokenizer',
    tmp_path,
    '--output-dir',
    run,
  ]
  command += bindings(
    'd_model=32',
    'd_ff=32',
    'n_layers=1',
    'dropout=0.0',
    'cosine.n_steps=200',
    'cosine.max_value=0.03',
    'pair_inputs.boundaries=(8,)',
    'pair_inputs.batch_tokens=168',
  )
  succeed(*command, '--steps', 200)
  report = json.loads(
    succeed('bleu', run, '--data', pairs, '--split', 'train[97%:]').stdout
  )
  assert report['pairs'] == 21
  assert report['bleu'] > 90
  printed = succeed(
    'sample', run, '--prompt', 'vier eins drei zwei', '--beams', 2
  ).stdout
  assert printed == 'four one three two\n'

  command[command.index(pairs)] = moved = pairs.rename(tmp_path / 'moved.jsonl')
  assert 'resumed at step 200' in succeed(*command, '--steps', 200).stderr
  moved.write_text(moved.read_text().replace('eins', 'zwei'))
  assert "the data's contents" in refuse(*command)


def test_a_tokenizer_that_uses_the_padding_id_is_refused(pairs):
  characters = tokenizers.CharTokenizer(pairs.read_text().replace('\n', ''))
  with pytest.raises(ValueError, match='Id 0 is padding'):
    data.pair_inputs(pairs, tokenizer=characters, end_token='}')


def test_pairs_that_leave_nothing_to_read_are_refused(pairs):
  with pytest.raises(ValueError, match='693 of 693 pairs'):
    data.pair_inputs(pairs, end_token=1, boundaries=[2])
  with pytest.raises(ValueError, match=r"'train\[:0\]' has no records"):
    data.pair_inputs(pairs, end_token=1, eval_split='train[:0]')


# Control codes.


def test_records_are_cut_as_ctrl_cuts_them():
  documents = np.split(np.array([1, 2, 3, 4, 0, 5, 0, 6, 7, 8, 9]), [2, 3])
  assert list(ctrl_records.records(documents, 99, 4, unknown=0)) == [
    {'input': [99, 1, 2, 3], 'output': [1, 2, 3, 4]},
    {'input': [99, 0, 6, 7], 'output': [0, 6, 7, 8]},
  ]


@pytest.fixture
def coded(tmp_path):
  """Prepares a text with a control code."""
  tokenizer = tokenizers.CharTokenizer(TEXT + '①②')
  (tmp_path / 'tokenizer.json').write_text(tokenizer.to_json())

  def prepare(text, code, *options):
    (tmp_path / 'text').write_text(text)
    folder = tmp_path / code
    succeed(
      'data',
      'prepare',
      tmp_path / 'text',
      '-o',
      folder,
      '--tokenizer',
      tmp_path,
      '--control-code',
      code,
      *options,
    )
    return folder

  return tokenizer, prepare


@pytest.mark.slow
def test_a_model_follows_and_attributes_its_codes(coded, tmp_path):
  tokenizer, prepare = coded
  rng, run = np.random.default_rng(0), tmp_path / 'run'
  # Only the code tells them apart once the window has slid.
  texts = {
    '①': ''.join(rng.choice([*'aaab'], 4000)),
    '②': ''.join(rng.choice([*'abbb'], 4000)),
  }
  folders = [prepare(text, code) for code, text in texts.items()]
  for row, _, weights in take(
    data.prepared_inputs(folders, length=9).train_stream(1), 1
  ):
    assert {*tokenizer.decode(row[:, 0])} == {*texts}
    assert weights[0].tolist() == [0] + [1] * 8
  command = ['train', 'ctrl_small.gin', '--output-dir', run, '--steps', 400]
  command += bindings(
    'context=8',
    'DecoderLM.d_model=16',
    'DecoderLM.n_layers=1',
    'cosine.n_steps=400',
  )
  succeed(*command, '--data', folders[0], '--data', folders[1])

  lm = jaxlm.load(run)
  first, second = lm.generate([*texts], 300)
  assert first.count('a') > 200 > 100 > second.count('a')
  (tmp_path / 'text').write_text(texts['②'][-60:])
  lines = succeed(
    'attribute', run, '--text', tmp_path / 'text'
  ).stdout.splitlines()
  best, other = map(json.loads, lines)
  assert (best['code'], other['code']) == ('②', '①')
  assert best['probability'] > 0.99
  [scores] = lm.score(['②' + texts['②'][-60:]])
  assert best['perplexity'] == pytest.approx(np.exp(-scores.mean()), 1e-5)


@pytest.mark.slow
def test_the_code_stays_first_when_the_window_slides():
  model_fn = functools.partial(
    models.DecoderLM, 11, n_layers=1, start_token=False, **TINY | {'max_len': 7}
  )
  model = ready(model_fn(mode='eval'), ids(1, 2))
  lm = jaxlm.LanguageModel(model_fn, model, control_codes=[9])
  [(output, tokens)] = lm.generate([[9]], 8, logprobs=0)
  # Eight tokens fill the window, of which four then stay.
  logits = lm.logits([[9, *output[4:7]]])[0, -1]
  assert_close(tokens[7].log_prob, jaxlm.layers.log_softmax(logits)[output[7]])
  assert_close(
    lm.score([[9, *output]])[0], np.array([t.log_prob for t in tokens])
  )


@pytest.mark.slow
def test_fine_tuning_from_records(coded, tmp_path):
  tokenizer, prepare = coded
  source, run = IMPORTS / 'hf_ctrl' / 'checkpoint', tmp_path / 'run'
  folder = prepare(TEXT, '①', '--format', 'tfrecords', '--length', 20)
  command = [
    'train',
    'ctrl_finetune.gin',
    '--init-from',
    source,
    '--output-dir',
    run,
    '--tokenizer',
    tmp_path,
  ]
  succeed(
    *command, '--data', folder / '*.tfrecords', '--steps', 30, *bindings()
  )
  first, last = logged(run)
  assert last['loss'] < first['loss'] - 0.1
  lm = jaxlm.load(run)
  assert lm.control_codes == tokenizer.encode('①').tolist()
  held_out = ['①' + TEXT[i * 19 :][:20] for i in range(74, 78)]
  assert last['loss'] == pytest.approx(-np.mean(lm.score(held_out)), 1e-5)
  assert 'take no --data' in refuse(
    'train', 'quickstart.gin', '--data', folder, '--output-dir', run
  )


def test_one_file_may_hold_records_of_several_codes(coded, tmp_path):
  tokenizer, prepare = coded
  options = '--format', 'tfrecords', '--length', 20
  files = [prepare(TEXT, code, *options) / 'tokens.tfrecords' for code in '①②']
  (tmp_path / 'all.tfrecords').write_bytes(
    b''.join(f.read_bytes() for f in files)
  )
  inputs = data.record_inputs(tmp_path / 'all.tfrecords', tokenizer=tokenizer)
  assert tokenizer.decode(inputs.control_codes) == '①②'


def test_a_text_can_train_its_own_bpe(tmp_path):
  (tmp_path / 'text').write_text(TEXT)
  first, second = (
    data.text_inputs(tmp_path / 'text', 'bpe', length=8, bpe_size=300)
    for _ in 'ab'
  )
  assert first.tokenizer.vocab_size == 300
  assert (
    first.tokenizer.to_json() == second.tokenizer.to_json()
  )  # For resuming.
