"""GRPO: one model samples and trains, and a run resumes as if never killed."""

import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from support.arrays import assert_same
from support.commands import logged, stored, succeed
from support.sweeps import sweep
from support.training import MIXED
from support.tuning import export_base, says, write
from support.zoo import MODELS

from jaxlm import decoding, optimizers, tokenizers, training
from jaxlm.core import passes
from jaxlm.training import rewards

# Twelve ids, as the zoo's models have. A completion ends at '.'.
LETTERS = tokenizers.CharTokenizer('.abcdefghijk')
RECORDS = [{'prompt': x, 'answer': x[0]} for x in ('a', 'bc', 'def', 'gh', 'k')]


def share_of_a(texts):
  return [text.count('a') / 6 for text in texts]


def make_loop(model_fn, reward=share_of_a, objective=None, loop=(), **options):
  options = {'n_prompts': 2, 'group_size': 4, 'max_new_tokens': 6} | options
  options.setdefault('stop', [0])
  rollouts = training.Rollouts(model_fn, LETTERS, RECORDS, reward, **options)
  task = training.TrainTask(
    rollouts, objective or training.GRPO(), optimizers.Adam(0.02)
  )
  loop = {'mesh': 'data=1', 'eval_at': lambda _: True} | dict(loop)
  return training.Loop(model_fn(mode='eval'), task, **loop)


def history(loop, name):
  return np.array(loop.history.get('train', f'metrics/{name}'))[:, 1]


@pytest.mark.parametrize(
  ('name', 'temperature', 'mesh'),
  sweep(
    [
      ('like GPT-2', 0.6, 'data=1'),
      ('hybrid', 1.7, MIXED),
      ('like DeepSeek', 1.0, 'data=1'),
      ('LSH', 0.8, 'data=1'),
    ],
    ('like GPT-2', 0.6, 'data=1'),
  ),
)
def test_it_learns_from_its_own_samples_and_compiles_once(
  name, temperature, mesh, compilations
):
  loop = make_loop(MODELS[name], temperature=temperature, loop={'mesh': mesh})
  loop.run(2)
  compilations.clear()
  loop.run(28)
  assert compilations == []
  assert 0 < history(loop, 'log_prob_gap').max() < 1e-4
  assert not history(loop, 'clipped').any()
  assert (
    history(loop, 'reward')[-5:].mean()
    > history(loop, 'reward')[:3].mean() + 0.4
  )


def test_the_engine_has_the_trainers_buffers_and_reads_a_prompt_once(
  monkeypatch,
):
  seen, start = [], decoding.session.Session.__init__

  def addresses(weights):
    return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(weights)]

  def spy(self, model, prompts, *rest):
    start(self, model, prompts, *rest)
    with passes.scratch():
      seen.append(
        (len(prompts), addresses(self.weights), addresses(loop.model.weights))
      )

  loop = make_loop(MODELS['like GPT-2'])
  monkeypatch.setattr(decoding.session.Session, '__init__', spy)
  loop.run(3)
  assert [n for n, _, _ in seen] == [2, 2, 2]
  assert all(sampler == trainer for _, sampler, trainer in seen)
  assert set(seen[1][2]) & set(seen[2][2])  # The step did not copy them either.


@pytest.mark.parametrize('stop', sweep([0, '.'], 0))
def test_a_reward_function_sees_what_the_update_gets(stop):
  calls = []

  def reward(**columns):
    calls.append(columns)
    return [None, *columns['finished'][1:]]

  loop = make_loop(
    MODELS['like GPT-2'], [reward, share_of_a], stop=stop, temperature=5
  )
  ids, _, weights, extras = loop.tasks[0].next_batch()
  [columns] = calls
  assert 0 < sum(columns['finished']) < 8
  for i, new in enumerate(columns['completion_ids']):
    prompt, text, has_ended = (
      columns[x][i] for x in ('prompts', 'texts', 'finished')
    )
    assert ids[i][weights[i] > 0].tolist() == new
    assert LETTERS.decode(ids[i]).startswith(prompt + text)
    assert LETTERS.decode(new) == text + '.' * has_ended
    assert (columns['answer'][i], columns['completions'][i]) == (
      prompt[0],
      text,
    )
    assert has_ended or len(new) == 6
    total = (i > 0 and has_ended) + text.count('a') / 6
    assert extras['rewards'][i] == pytest.approx(total)


@pytest.mark.slow
def test_later_updates_on_a_batch_are_clipped_and_the_kl_grows():
  model_fn = lambda mode: training.LoRA()(MODELS['like GPT-2'](mode=mode))  # noqa: E731
  options = {'trainable': '*.lora_*', 'scan': True, 'remat': 'full'}
  loop = make_loop(
    model_fn, objective=training.GRPO(beta=0.1), loop=options, n_updates=3
  )
  loop.run(6)
  clipped, kl = history(loop, 'clipped'), history(loop, 'kl')
  assert not clipped[::3].any()
  assert clipped[2::3].all()
  assert kl[0] < 1e-9 < 1e-3 < kl[-1]
  assert history(loop, 'log_prob_gap').max() < 1e-4


@pytest.mark.slow
def test_a_run_saves_when_its_reward_fails(tmp_path):
  scores = iter([range(8)] * 3)
  loop = make_loop(
    MODELS['like GPT-2'],
    lambda texts: [*next(scores)],
    loop={'output_dir': tmp_path},
  )
  with pytest.raises(ValueError, match='raised StopIteration'):
    loop.run(5)
  assert (
    make_loop(MODELS['like GPT-2'], loop={'output_dir': tmp_path}).step == 3
  )


REWARD = """
import os, signal, gin

@gin.configurable
def capitals(completions, worth):
  capitals.calls = getattr(capitals, 'calls', 0) + 1
  if str(capitals.calls) == os.environ.get('DIE_AT_CALL'):
    os.kill(os.getpid(), signal.SIGKILL)
  replies = (reply['content'] for [reply] in completions)
  return [worth * sum(map(str.isupper, text)) for text in replies]
"""


@pytest.mark.slow
def test_a_killed_run_on_8_devices_resumes_bit_for_bit(tmp_path, monkeypatch):
  (tmp_path / 'own_reward.py').write_text(REWARD)
  monkeypatch.chdir(tmp_path)
  records = ({'prompt': says('x' * (n % 4 + 1))} for n in range(60))
  settings = [
    *(
      'Rollouts.reward=@capitals',
      'Rollouts.max_new_tokens=5',
      'GRPO.beta=0.05',
    ),
    *('Rollouts.n_prompts=2', 'Rollouts.n_updates=2', 'train.eval_frequency=3'),
    *('cosine.max_value=0.01', 'capitals.worth=2'),
  ]
  command = [
    *('train', 'grpo.gin', '--init-from', export_base(tmp_path / 'base')),
    *('--data', write(tmp_path / 'a.jsonl', records), '--import', 'own_reward'),
    *('--mesh', MIXED, '--steps', '12'),
    *(word for setting in settings for word in ('-p', setting)),
  ]
  succeed(*command, '--output-dir', 'whole')
  killed = subprocess.run(
    [sys.executable, '-m', 'jaxlm', *command, '--output-dir', 'run'],
    env=os.environ | {'DIE_AT_CALL': '10', 'JAX_NUM_CPU_DEVICES': '8'},
  )
  assert killed.returncode == -signal.SIGKILL
  assert 'resumed at step' in succeed(*command, '--output-dir', 'run').stderr
  assert_same(stored('run'), stored('whole'))
  convert = [sys.executable, '-m', 'jaxlm', 'convert', 'run', 'merged']
  subprocess.run(convert, check=True)  # The reward's module needs no trust.
  rows = logged(tmp_path / 'run')
  assert rows == logged(tmp_path / 'whole')
  assert {'reward', 'length', 'sample'} <= {
    name for row in rows for name in row
  }


@pytest.mark.parametrize(
  ('options', 'complaint'),
  [
    ({'group_size': 1}, 'group_size'),
    ({'temperature': 0}, 'temperature must be above 0'),
    ({'max_new_tokens': 40}, 'make 43 tokens, and the model reads'),
    ({'records': [{'question': 'a'}]}, 'Record 1: It needs "prompt"'),
    ({'records': [{'prompt': ''}]}, 'prompt is empty'),
    ({'model_fn': MODELS['T5']}, 'need a decoder'),
  ],
)
def test_bad_settings_are_refused_at_once(options, complaint):
  own = {'model_fn': MODELS['modern'], 'records': RECORDS, 'max_new_tokens': 4}
  with pytest.raises(ValueError, match=complaint):
    training.Rollouts(tokenizer=LETTERS, **own | options)


@pytest.mark.parametrize(
  ('f', 'complaint'),
  [
    (lambda texts: 1.0, 'a number for each of 2'),
    (lambda texts: [1, np.nan], "gave nan for 'b'"),
    (lambda texts: [1, '2'], "gave '2'"),
    (
      lambda texts: list(map(int, texts)),
      '<lambda> raised ValueError: invalid',
    ),
    (rewards.exact_match, "exact_match takes 'answer', but there are only"),
  ],
)
def test_a_bad_reward_is_named(f, complaint):
  with pytest.raises(ValueError, match=complaint):
    rewards.total([f], {'texts': ['a', 'b'], 'finished': [True, True]})
