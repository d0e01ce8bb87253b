"""An experiment does what its settings say, or is refused."""

import functools
import json
import shutil

import gin
import pytest
from support.arrays import lm_batches
from support.commands import contents, refuse, succeed
from support.corpora import TEXT
from support.paths import IMPORTS

import jaxlm
from jaxlm import layers as tl
from jaxlm import models, optimizers
from jaxlm.training import Loop, TrainTask

CONFIG = """
train.model = @DecoderLM
DecoderLM.vocab_size = @tokenizer_vocab_size()
DecoderLM.d_model = 16
DecoderLM.n_layers = 1
DecoderLM.n_heads = 2
text_inputs.batch_size = 8
text_inputs.length = 8
train.optimizer = @SGD
train.eval_steps = 1
train.steps = 1
train.mesh = 'data=1'
"""


@pytest.fixture(scope='module')
def home(tmp_path_factory):
  folder = tmp_path_factory.mktemp('meaning')
  (folder / 'tiny.gin').write_text(CONFIG)
  (folder / 'text.txt').write_text(TEXT)
  succeed(*train(folder, folder / 'a' / 'base'))
  return folder


def train(home, run, *more):
  given = home / 'tiny.gin', '--text', home / 'text.txt'
  return 'train', *given, '--output-dir', run, *more


def loop(folder, n_heads=2, lengths=(8,), **options):
  batches = (next(lm_batches(8, n)) for n in lengths * 9)
  task = TrainTask(batches, tl.WeightedCategoryCrossEntropy(), optimizers.SGD())
  model = models.DecoderLM(11, 16, n_layers=1, n_heads=n_heads, **options)
  return Loop(model, task, output_dir=folder, n_devices=1)


def test_a_python_loop_does_not_resume_with_other_heads(tmp_path):
  loop(tmp_path).run(1)
  before = contents(tmp_path)
  with pytest.raises(ValueError, match='n_heads was 2 and is 8'):
    loop(tmp_path, n_heads=8)
  assert contents(tmp_path) == before
  assert loop(tmp_path, dropout=0.1, max_len=64).step == 1


def test_commands_refuse_other_heads(home, tmp_path):
  base, heads = home / 'a' / 'base', ('-p', 'DecoderLM.n_heads=8')
  for command in (
    ('eval', base, '--text', home / 'text.txt'),
    train(home, tmp_path / 'run', '--init-from', base),
  ):
    assert 'n_heads was 2 and is 8' in refuse(*command, *heads)


def test_a_run_records_its_longest_row(home, tmp_path):
  loop(tmp_path, lengths=(4, 4, 6, 5)).run(3, conclude=True)
  assert json.loads((tmp_path / 'run.json').read_text())['trained_length'] == 6
  assert jaxlm.load(home / 'a' / 'base').max_len == 8


def test_weights_carry_their_longest_row(tmp_path):
  build = functools.partial(models.DecoderLM, 11, 16, n_layers=1, n_heads=2)
  model, file = build(), tmp_path / 'weights'
  model.init(next(lm_batches(8, 8))[0])
  assert jaxlm.LanguageModel(build, model).max_len == 2048
  loss = tl.WeightedCategoryCrossEntropy()
  task = TrainTask(lm_batches(8, 8), loss, optimizers.SGD())
  Loop(model, task, n_devices=1).run(1)
  model.save_to_file(file)
  assert jaxlm.LanguageModel(build, model).max_len == 8
  assert jaxlm.LanguageModel(build, file).max_len == 8
  model.weights = model.weights  # They might be anyone's now.
  assert jaxlm.LanguageModel(build, model).max_len == 2048


def test_a_run_resumes_only_from_its_own_first_weights(home, tmp_path):
  first, other = (tmp_path / name / 'base' for name in ('first', 'other'))
  shutil.copytree(home / 'a' / 'base', first)
  succeed(*train(home, other, '-p', 'train.random_seed=1'))
  tune = train(home, tmp_path / 'tuned', '--init-from')
  succeed(*tune, first)
  assert 'has other weights' in refuse(*tune, other, '--steps', 2)
  moved = shutil.move(first.parent, tmp_path / 'moved')
  succeed(*tune, f'{moved}/base', '--steps', 2)


@pytest.mark.parametrize(
  ('binding', 'message'),
  [
    ('SGD.learning_rate=10', 'train.lr_schedule_fn, overrides it'),
    ('SGD.learning_rate=0.01', 'train.lr_schedule_fn, overrides it'),
    ('Adam.b1=0.5', 'no effect'),
    ('CausalAttention.n_heads=4', 'no effect'),
    ('train.init_n_heads=4', 'no effect without init_checkpoint'),
    ("text_inputs.path='other.txt'", 'an option sets it'),
    ('text_inputs.bpe_size=300', 'no effect unless'),
  ],
)
def test_a_binding_with_no_effect_is_refused(home, tmp_path, binding, message):
  assert message in refuse(*train(home, tmp_path / 'run', '-p', binding))
  assert not (tmp_path / 'run').exists()


@gin.configurable
def late_rate(value=0.1):
  return value


@gin.configurable
def late_schedule():
  return lambda step: late_rate()


def test_a_schedule_may_read_a_binding_as_it_runs(home, tmp_path):
  bound = '-p', 'train.lr_schedule_fn=@late_schedule'
  succeed(*train(home, tmp_path, *bound, '-p', 'late_rate.value=0.25'))
  assert '0.25' in (tmp_path / 'metrics.jsonl').read_text()


def test_a_run_resumes_with_an_unread_binding_that_it_had(home, tmp_path):
  (tmp_path / 'unread.gin').write_text('Adam.b1 = 0.5')
  succeed(*train(home, tmp_path / 'run', tmp_path / 'unread.gin'))
  succeed(*train(home, tmp_path / 'run', '-p', 'Adam.b1=0.5', '--steps', 2))


def test_a_file_may_repeat_a_default_rate_but_not_set_one(home, tmp_path):
  file = tmp_path / 'rate.gin'
  command = train(home, home / 'a' / 'base', file)
  file.write_text('SGD.learning_rate = 0.5')
  assert 'overrides it' in refuse(*command)
  file.write_text('SGD.learning_rate = 0.01')
  succeed(*command)


def test_a_binding_that_a_pretrained_model_replaces_is_refused(home, tmp_path):
  command = train(
    home, tmp_path, '--init-from', IMPORTS / 'hf_gpt2' / 'checkpoint'
  )
  assert 'replaces it' in refuse(*command, '-p', 'DecoderLM.n_layers=7')
