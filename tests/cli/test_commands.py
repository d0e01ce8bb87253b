"""The commands, and gin experiments through them."""

import functools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import gin
import jax
import pytest
from support.arrays import assert_same
from support.commands import contents, invoke, logged, refuse, stored, succeed
from support.corpora import TEXT
from support.paths import ROOT, needs_init_from

import jaxlm
from jaxlm import config, data, models
from jaxlm import layers as tl
from jaxlm.checkpoints.runs import Run
from jaxlm.supervised import trainer_lib

CONFIG = """
include 'quickstart.gin'
context = 16
text_inputs.tokenizer = 'char'
text_inputs.batch_size = 8
DecoderLM:
  d_model = 16
  d_ff = 16
  n_layers = 1
  dropout = 0.1
train.optimizer = @Adam
train.compute_dtype = 'float32'
train.mesh = 'data=1'
train.eval_frequency = 10
train.sample_prompt = None
"""


def train(folder, run='run', steps=15):
  return [
    'train',
    folder / 'tiny.gin',
    '--text',
    folder / 'text',
    '--output-dir',
    folder / run,
    '--steps',
    steps,
  ]


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
  folder = tmp_path_factory.mktemp("it's a %folder")
  (folder / 'tiny.gin').write_text(CONFIG, 'utf-8-sig', newline='\r\n')
  (folder / 'text').write_text(TEXT)
  result = succeed(*train(folder), '-p', "train.sample_prompt='the'")
  for expected in (
    'tokens/s',
    'bits_per_byte',
    'sample .the',
    'Attention kernel: ',
  ):
    assert re.search(expected, result.stderr)
  return folder


@pytest.fixture
def folder(trained, tmp_path):
  return shutil.copytree(trained, tmp_path / 'copy')


@pytest.mark.slow
def test_a_file_of_prompts(folder):
  run, lm = folder / 'run', jaxlm.load(folder / 'run')

  def sample(name, text, *options, check=succeed):
    (folder / name).write_text(text, 'utf-8-sig', newline='\r\n')
    return check('sample', run, '--prompts', folder / name, *options)

  def rows(result):
    return list(map(json.loads, result.stdout.splitlines()))

  prompts = ['the', 'the', '', '', ' an "a"', ' an "a"']
  options = '--samples', 2, '--batch-size', 3, '--draft', 'lookup'
  assert rows(
    sample('p.txt', 'the\n\n an "a"\n', '--max-new-tokens', 9, *options)
  ) == [
    {'prompt': prompt, 'continuation': text}
    for prompt, text in zip(prompts, lm.generate(prompts, 9), strict=True)
  ]
  line = '{"id": 7, "prompt": [1, 2], "max_new_tokens": 3}\n\n'
  [row] = rows(sample('p.JSONL', line, '--logprobs', 0))
  assert (row['id'], [row['continuation']]) == (7, lm.generate([[1, 2]], 3))
  assert [token['id'] for token in row['new_tokens']] == row['continuation']
  assert 'line 3, has no "prompt"' in sample(
    'p.json', line + '{}', check=refuse
  )
  assert 'JSON Lines' in sample('p.xlsx', 'PK', check=refuse)
  hot = '{"Prompt": "a", "Temperature": 2}'
  assert 'has "temperature"' in sample('p.jsonl', hot, check=refuse)
  assert 'no prompts' in sample('p.txt', '', check=refuse)
  assert 'no effect without' in invoke('sample', run, '--samples', 2).stderr


def test_train_sample_eval_and_check(folder):
  run, rows = folder / 'run', logged(folder / 'run')
  assert rows[-1]['step'] == 15
  assert rows[-1]['loss'] < rows[0]['loss']
  assert rows[-1]['bits_per_byte'] == pytest.approx(
    rows[-1]['loss'] / math.log(2)
  )

  lm = jaxlm.load(run)
  output = succeed(
    'sample', run, '--prompt', 'the', '--top-k', 5, '--seed', 2
  ).stdout
  assert output == f'the{lm.generate(["the"], 200, top_k=5, seed=2)[0]}\n'
  assert len(output) == 204

  report = json.loads(succeed('eval', run, '--text', folder / 'text').stdout)
  assert report['tokens'] == len(TEXT)
  assert report['loss'] == pytest.approx(-lm.score([TEXT])[0].mean())
  # Training's held-out loss is the mean over rows of the context's length.
  held_out = [TEXT[i : i + 16] for i in range(1350, 1500, 16)]
  nats = -sum(scores.sum() for scores in lm.score(held_out))
  assert rows[-1]['loss'] == pytest.approx(nats / 150, rel=1e-5)
  assert succeed('check', run).stdout.count('ok  ') == 4


@pytest.mark.slow
def test_the_same_command_resumes_bit_for_bit(folder):
  assert 'resumed at step 15' in succeed(*train(folder, steps=30)).stderr
  succeed(*train(folder, 'straight', 30))
  for item in ('model', 'trainers'):
    assert_same(
      *(Run(folder / r).restore('30', item) for r in ('run', 'straight'))
    )
  before = contents(folder)
  assert 'already reached' in succeed(*train(folder)).stderr
  assert contents(folder) == before


def test_the_stored_config_alone_reproduces_the_run(trained, tmp_path):
  succeed('train', trained / 'run' / 'config.gin', '--output-dir', tmp_path)
  assert_same(
    stored(tmp_path),
    stored(trained / 'run'),
  )


def test_init_from_brings_the_weights_and_the_tokenizer(folder):
  (folder / 'text').write_text(TEXT[-1500:].lower().replace('t', 'e'))
  frozen = [
    '-p',
    'cosine.max_value=0',
    '-p',
    'cosine.min_value=0',
    '-p',
    'Adam.weight_decay_rate=0',
  ]
  for steps in (1, 2):
    succeed(
      *train(folder, 'tuned', steps), '--init-from', folder / 'run', *frozen
    )
  assert_same(
    *(jaxlm.load(folder / r).score(['the end']) for r in ('run', 'tuned'))
  )


@pytest.mark.parametrize(
  ('arguments', 'message'),
  [
    (['-p', 'DecoderLN.d_model=8'], "'DecoderLN'"),
    (['-p', 'DecoderLM.d_modle=8'], "'d_modle'"),
    (['-p', 'train.model=@Nope'], 'Nope'),
    (['-p', "train.mesh='data"], 'not valid gin'),
    (
      [
        '-p',
        'DecoderLM.norm=@final/LayerNorm',
        '-p',
        'finl/LayerNorm.epsilon=1',
      ],
      "Did you mean 'final'",
    ),
    (['-p', 'DecoderLM.d_model=%widht'], 'widht'),
    (['-p', 'DecoderLM.max_len=8'], 'max_len=8'),
    (['-p', 'DecoderLM.vocab_size=9'], 'outside'),
    (['--text', 'nowhere.txt'], 'There is no file'),
    (['--mesh', 'rows=2'], 'data, fsdp, model'),
    (['--mesh', 'data=3'], 'multiple of 3'),
    (['-p', ' contxt=32'], 'macro %contxt'),
    (['-p', 'text_inputs.tokenizer=char'], 'needs quotes'),
    (['-p', "train.model='DecoderLM'"], 'function of `mode`'),
    (['-p', 'DecoderLM.n_heads=0'], 'does not divide'),
    (['-p', 'DecoderLM.n_layers=1.5'], 'TypeError'),
    (['missing.gin'], ', quickstart.gin, '),
  ],
)
def test_mistakes_get_one_message(folder, arguments, message):
  assert message in refuse(*train(folder, 'new'), *arguments)
  assert not list(folder.glob('new/checkpoints/[0-9]*'))


def test_an_error_in_a_file_names_its_line_and_an_unused_binding_warns(folder):
  assert 'Muon.adam_ratio' in succeed(*train(folder)).stderr
  (folder / 'tiny.gin').write_text('\n\nDecoderLM.depth = 2')
  assert 'tiny.gin, line 3' in refuse(*train(folder))


def test_another_experiment_is_refused_with_the_difference(folder):
  before = contents(folder / 'run')
  message = refuse(*train(folder, steps=20), '-p', 'cosine.max_value=0.5')
  assert 'cosine.max_value was 0.02 and is now 0.5' in message
  assert 'Adam.b1 was 0.9' in refuse(
    *train(folder, steps=20), '-p', 'Adam.b1=0.5'
  )
  (folder / 'text').write_text(TEXT[::-1])
  assert "the data's text was" in refuse(*train(folder, steps=20))
  assert contents(folder / 'run') == before


@pytest.mark.slow
def test_own_layers_are_checked_and_imported_only_on_request(
  folder, monkeypatch
):
  source = """
    import gin, jax.numpy as jnp
    from jaxlm import layers as tl

    @gin.configurable
    def Smear():
      return tl.Fn('Smear', lambda x: jnp.cumsum(x, axis=1))

    @gin.configurable
    def Square():
      return tl.Fn('Square', lambda x: x * x)
  """
  (folder / 'smear.py').write_text(textwrap.dedent(source))
  monkeypatch.chdir(folder)
  bindings = ['-p', 'import smear', '-p', 'DecoderLM.ff_activation=@Smear']
  result = invoke('check', 'tiny.gin', *bindings)
  assert result.exit_code == 1
  assert 'Smear (at block_0.FeedForward.Smear' in result.stderr
  assert 'Smear' in refuse(*train(folder, 'own', 1), *bindings)
  bindings[-1] = 'DecoderLM.ff_activation=@Square'
  succeed(*train(folder, 'own', 1), *bindings)
  assert '--import smear' in refuse('sample', 'own')
  succeed('sample', 'own', '--import', 'smear')


def test_loading_ignores_and_keeps_the_callers_gin(trained):
  expected = jaxlm.load(trained / 'run').score(['the'])
  gin.bind_parameter('DecoderLM.ff_activation', tl.Tanh)
  assert_same(jaxlm.load(trained / 'run').score(['the']), expected)
  assert gin.query_parameter('DecoderLM.ff_activation') is tl.Tanh


@pytest.mark.slow
def test_a_model_from_python_is_not_rebuilt_wrongly(trained, tmp_path):
  config.parse([str(trained / 'tiny.gin')])
  inputs = data.text_inputs(trained / 'text')
  model_fn = functools.partial(models.DecoderLM, 99, n_heads=4)
  loop = trainer_lib.train(tmp_path, model_fn, inputs=inputs, steps=1)
  with pytest.raises(ValueError, match='built in Python'):
    jaxlm.load(tmp_path)
  assert_same(
    jaxlm.LanguageModel(model_fn, tmp_path, tmp_path).model().weights,
    loop.model.weights,
  )


def test_indented_statements_and_includes_keep_their_order(tmp_path):
  (tmp_path / 'a.gin').write_text('train.steps = 1\ntrain.eval_steps = 1')
  indented = "  train.steps = 2\n  train.mesh = 'x'\n"
  (tmp_path / 'b.gin').write_text(
    indented + "include 'a.gin'\ntrain.eval_steps = 3"
  )
  config.parse([str(tmp_path / 'b.gin')], [' train.random_seed = 4'])
  assert config.bindings(gin.config_str()) == {
    'train.steps': 1,
    'train.mesh': 'x',
    'train.eval_steps': 3,
    'train.random_seed': 4,
  }


@pytest.mark.slow
def test_gins_own_entry_point_and_a_second_text_in_one_process(tmp_path):
  bindings = ["text_inputs.tokenizer = 'char'", 'DecoderLM.n_layers = 0']
  gin.parse_config_files_and_bindings(
    [ROOT / 'gin' / 'quickstart.gin'], bindings
  )
  for letters in ('ab', 'abcde'):
    (tmp_path / 'text').write_text(letters * 200)
    loop = trainer_lib.train(
      None, inputs=data.text_inputs(tmp_path / 'text'), steps=1
    )
    assert len(tl.named(loop.model)['Embedding.embedding']) == len(letters)


def test_steps_and_checkpoint_settings_may_change_through_macros(folder):
  arguments = [
    '-p',
    'n=16',
    '-p',
    'train.steps=%n',
    '-p',
    "train.checkpoint_lowest='loss'",
  ]
  assert 'resumed at step 15' in succeed(*train(folder)[:-2], *arguments).stderr


@pytest.mark.parametrize('file', sorted(p.name for p in ROOT.glob('gin/*.gin')))
def test_every_shipped_config_builds(file):
  config.parse(['translation.gin', file] if 'n_reformer' in file else [file])
  config.require_macros()
  if needs_init_from(file):
    assert not config.is_bound('train.model')
    return
  build = config.with_vocab_size(config.bound_model(gin.config_str()), 13)
  model = build('train')
  group = getattr(model, 'group_size', None)
  shape = (2, 8, group) if group else (2, 8)
  signature = jaxlm.shapes.ShapeDtype(shape, 'int32')
  outputs = model.output_signature(
    (signature,) * model.n_in if model.n_in > 1 else signature
  )
  logits = outputs[0] if model.n_in > 1 else outputs
  size = {
    'decoder_1b.gin': 128256,
    'decoder_7b.gin': 2**15,
    'experts_pod.gin': 50304,
    'reformer_1m.gin': 2**15,
    'reformer_pod.gin': 2**15,
  }
  assert logits.shape == (2, 8, 8 * group if group else size.get(file, 13))


@pytest.mark.slow
@pytest.mark.parametrize(
  ('file', 'vocab_size', 'n_weights'),
  [
    ('ctrl.gin', 246_534, 1_637_964_550),
    ('llaminate.gin', None, 201_424_960),
    ('gpt2_124m.gin', 50_257, 124_439_808),
  ],
)
def test_published_sizes(file, vocab_size, n_weights):
  config.parse([file])
  model = config.with_vocab_size(
    config.bound_model(gin.config_str()), vocab_size
  )('train')
  signature = jaxlm.shapes.ShapeDtype(
    (1, 2) if vocab_size else (1, 2, 8), 'int32'
  )
  weights, _ = model.weights_and_state_signature(signature)
  assert sum(math.prod(w.shape) for w in jax.tree.leaves(weights)) == n_weights


def test_help_imports_no_jax():
  command = [
    sys.executable,
    '-X',
    'importtime',
    '-m',
    'jaxlm',
    'train',
    '--help',
  ]
  result = subprocess.run(command, capture_output=True, text=True, check=True)
  assert '--output-dir' in result.stdout
  assert ' click\n' in result.stderr
  assert ' jax\n' not in result.stderr


def test_a_truncated_run_gets_one_line(folder):
  for path in (folder / 'run').glob('checkpoints/*/model/ocdbt*/d/*'):
    os.truncate(path, 16)  # The second half of a file may hold no array.
  command = [sys.executable, '-m', 'jaxlm', 'sample', folder / 'run']
  env = os.environ | {'XDG_CACHE_HOME': str(folder)}
  result = subprocess.run(command, env=env, capture_output=True, text=True)
  [message] = result.stderr.splitlines()
  assert result.returncode == 1
  assert 'checkpoints/15 is truncated' in message


@pytest.mark.slow
def test_killed_processes_resume_to_the_same_weights(folder):
  env = os.environ | {'XDG_CACHE_HOME': str(folder / 'cache')}
  del env['JAX_COMPILATION_CACHE_DIR']

  def launch(run, signal_number=None, after=0):
    arguments = [
      *map(str, train(folder, run, 60)),
      '-p',
      'train.eval_frequency=3',
    ]
    command = [sys.executable, '-m', 'jaxlm', *arguments]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as process:
      # A save starts as soon as an evaluation has been logged.
      for count, _ in enumerate(
        line for line in process.stderr if b' eval ' in line
      ):
        if signal_number and count == after:
          process.send_signal(signal_number)
    return process.returncode

  assert launch('unbroken') == 0
  assert any((folder / 'cache' / 'jaxlm').iterdir())
  for number, after in (
    (signal.SIGKILL, 3),
    (signal.SIGTERM, 1),
    (signal.SIGKILL, 2),
  ):
    assert launch('broken', number, after) == -number
  assert launch('broken') == 0
  assert_same(*(stored(folder / r) for r in ('broken', 'unbroken')))
  assert logged(folder / 'broken') == logged(folder / 'unbroken')
