"""The losses and gradients of SFT, DPO and GRPO against TRL's own trainers."""

import itertools
import json
import pathlib
import tempfile

import numpy as np
import optax
import pytest
import safetensors.numpy
from support.arrays import assert_within
from support.exports import with_transformers
from support.tuning import (
  TOKENIZER,
  chat_model,
  export_base,
  perturb,
  says,
  write,
)

import jaxlm
from jaxlm import data, training
from jaxlm import layers as tl
from jaxlm.training import rewards, trainer_lib

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
RATE = 1024.0  # At 1, a small gradient is lost in the rounding of its weight.
WORDS = ['red', 'a', 'green tea', 'no', 'blue sky', 'yes', 'up and down']
CHATS = [{'messages': says(*WORDS[i : i + 2 + i % 2 * 2])} for i in range(4)]
PAIRS = [
  dict(prompt=says(x), chosen=says(x, y)[1:], rejected=says(x, z)[1:])
  for x, y, z in zip(WORDS, WORDS[1:], WORDS[2:], strict=False)
]
GROUP_SIZE, MAX_NEW_TOKENS, TEMPERATURE = 4, 6, 0.7
STOP = list(range(1, 258, 5))  # So many that some completions end early.
SCORES = [0.0, 1, 3, 0.5, 2, 2, 2, 2, -1, 0, 4, 1, 5, 0, 0, 3, 1, 2, 0, 4]

# For each case: our objective's arguments, and those of TRL's config.
DPO = {
  'sigmoid': ({}, {}),
  # TRL's 'sigmoid' ignores the smoothing, and its 'robust' is another loss.
  # 'aot' sorts a batch's pairs first, so it is ours on one pair at a time.
  'smoothed': (
    dict(beta=0.3, label_smoothing=0.2),
    dict(beta=0.3, label_smoothing=0.2, loss_type=['aot']),
  ),
}
GRPO = {
  'dapo': ({}, {}),
  'masked dapo with kl': (
    dict(epsilon_high=0.3, beta=0.5, mask_truncated=True),
    dict(
      epsilon_high=0.3,
      beta=0.5,
      mask_truncated_completions=True,
    ),
  ),
  'masked grpo': (
    dict(normalization='sequence', mask_truncated=True),
    dict(loss_type='grpo', mask_truncated_completions=True),
  ),
  'dr_grpo': (
    dict(normalization='constant', epsilon=0.1),
    dict(loss_type='dr_grpo', epsilon=0.1),
  ),
}

SCRIPT = """
import json, os, sys
os.environ |= dict(HF_HUB_OFFLINE='1', HF_HUB_DISABLE_TELEMETRY='1')
os.environ['TRL_EXPERIMENTAL_SILENCE'] = '1'
reply, sys.stdout = sys.stdout, sys.stderr
import datasets, transformers, trl

os.chdir(sys.argv[1])
job = json.loads(sys.argv[2])
load = transformers.AutoModelForCausalLM.from_pretrained
weights = {name: load(name).state_dict() for name in ('sampler', 'policy')}
# The tokenizer's template, with the marks that assistant_only_loss needs.
MARKED = (
  "{% for m in messages %}{{ m.role[0] }}{% if m.role == 'user' %}"
  "{{ m.content }}<e>{% else %}{% generation %}{{ m.content }}<e>"
  "{% endgeneration %}{% endif %}{% endfor %}"
  "{{ 'a' if add_generation_prompt }}"
)

def make(kind, records, options, template=None, **arguments):
  tokenizer = transformers.AutoTokenizer.from_pretrained('base')
  tokenizer.chat_template = template or tokenizer.chat_template
  options = {'per_device_train_batch_size': len(records)} | options
  config = getattr(trl, kind + 'Config')(
    'out', use_cpu=True, bf16=False, report_to='none', **options
  )
  trainer = getattr(trl, kind + 'Trainer')(
    'base', args=config, processing_class=tokenizer,
    train_dataset=datasets.Dataset.from_list(records), **arguments
  )
  trainer.current_gradient_accumulation_steps = 1  # As `train` would set it.
  trainer.model.train()
  return trainer

def outcome(trainer, batches):
  model = trainer.model
  model.load_state_dict(weights['policy'])
  loss = sum(trainer.compute_loss(model, x) for x in batches) / len(batches)
  loss.backward()
  grads = {name: w.grad.tolist() for name, w in model.named_parameters()}
  logged = {name: x[-1] for name, x in trainer._metrics['train'].items()}
  return dict(loss=loss.item(), grads=grads, logged=logged)

def offline(kind, records, options, template=None):
  if options.get('loss_type') == ['aot']:
    options['per_device_train_batch_size'] = 1
  trainer = make(kind, records, options, template)
  return outcome(trainer, list(trainer.get_train_dataloader()))

def grpo(options):
  # TRL gets only the tokens and the rewards, and derives all the rest.
  records = [{'prompt': ''} for _ in job['scores']]
  trainer = make(
    'GRPO', records, job['sampling'] | options | {'num_iterations': 2},
    reward_funcs=lambda **_: job['scores'],
    rollout_func=lambda *_: job['samples'] | {'logprobs': None},
  )
  trainer.eos_token_ids = job['stop']
  trainer.model.load_state_dict(weights['sampler'])
  batch = trainer._generate_and_score_completions(records)
  advantages = batch['advantages'].tolist()
  return outcome(trainer, [batch]) | {'advantages': advantages}

found = {
  'sft': offline('SFT', job['chats'], {'assistant_only_loss': True}, MARKED),
  **{k: offline('DPO', job['pairs'], x) for k, x in job['dpo'].items()},
  **{k: grpo(x) for k, x in job['grpo'].items()},
}
json.dump(found, reply)
"""


def make_loop(folder, batches, objective):
  model = jaxlm.load(folder).model()
  loss = trainer_lib.scored(model, objective)
  task = training.TrainTask(batches, loss, optax.sgd(RATE))
  return training.Loop(model, task, mesh='data=1')


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
  """Has three models: the reference, the sampler and the one that trains."""
  folder = tmp_path_factory.mktemp('trl')
  lm = jaxlm.load(export_base(folder / 'base'))
  for name in ('sampler', 'policy'):
    lm.set_weights(perturb(lm.model(), part=''))
    jaxlm.export.save(lm, folder / name, 'hf')
  return folder


@pytest.fixture(scope='module')
def rollout(folder):
  rollouts = training.Rollouts(
    chat_model,
    TOKENIZER,
    [{'prompt': says(x)} for x in WORDS[:5]],
    lambda: SCORES,
    n_prompts=5,
    group_size=GROUP_SIZE,
    max_new_tokens=MAX_NEW_TOKENS,
    temperature=TEMPERATURE,
    stop=STOP,
  )
  make_loop(folder / 'sampler', rollouts, training.GRPO())
  return next(rollouts)


@pytest.fixture(scope='module')
def trl(folder, rollout):
  rows = list(zip(rollout[0], rollout[2] > 0, strict=True))
  scalings = {str(x): {'scale_rewards': x or 'none'} for x in rewards.SCALINGS}
  job = dict(
    chats=CHATS,
    pairs=PAIRS,
    dpo={name: theirs for name, (_, theirs) in DPO.items()},
    grpo={name: theirs for name, (_, theirs) in GRPO.items()} | scalings,
    sampling=dict(
      num_generations=GROUP_SIZE,
      max_completion_length=MAX_NEW_TOKENS,
      temperature=TEMPERATURE,
    ),
    samples=dict(
      prompt_ids=[ids[: is_new.argmax()].tolist() for ids, is_new in rows],
      completion_ids=[ids[is_new].tolist() for ids, is_new in rows],
    ),
    scores=SCORES,
    stop=STOP,
  )
  return with_transformers(SCRIPT, folder, json.dumps(job))


def one_step(folder, batch, objective):
  """The logged values, and the gradients as transformers lays weights out."""
  loop = make_loop(folder / 'base', itertools.repeat(batch), objective)
  lm = jaxlm.load(folder / 'policy')
  before = {name: np.array(w) for name, w in tl.named(lm.model()).items()}
  loop.update_weights_and_state(lm.model().weights)
  loop.run(1)
  after = tl.named(loop.model)
  lm.set_weights({name: (w - after[name]) / RATE for name, w in before.items()})
  with tempfile.TemporaryDirectory() as out:
    jaxlm.export.save(lm, out := pathlib.Path(out, 'grads'), 'hf')
    grads = safetensors.numpy.load_file(out / 'model.safetensors')
  return lambda name: loop.history.get('train', f'metrics/{name}')[0][1], grads


def assert_like(theirs, folder, batch, objective, **names):
  """`names` maps our logged values to TRL's."""
  logged, grads = one_step(folder, batch, objective)
  loss = logged(trainer_lib.scored(chat_model(mode='eval'), objective).name)
  assert_within(loss, theirs['loss'], TOLERANCE * min(abs(theirs['loss']), 1))
  for own, name in names.items():
    assert_within(logged(own), theirs['logged'][name], TOLERANCE)
  assert grads.keys() == theirs['grads'].keys()
  for name, expected in theirs['grads'].items():
    size = np.abs(expected).max()
    assert size > 0, name
    assert_within(grads[name], expected, TOLERANCE * min(size, 1))


def packed(inputs_fn, records, path, length):
  """A training batch of two rows. The last record is only held out."""
  file = write(path / 'records.jsonl', [*records, records[0]])
  inputs = inputs_fn(
    file, 'train[:-1]', 'train[-1:]', TOKENIZER, batch_size=2, length=length
  )
  return next(inputs.train_stream(1))


def test_sft_on_packed_conversations(trl, folder, tmp_path):
  batch = packed(data.chat_inputs, CHATS, tmp_path, 56)
  assert batch.segments.max(1).sum() == len(CHATS)
  assert_like(trl['sft'], folder, batch, training.SFT())


@pytest.mark.parametrize('case', DPO)
def test_dpo_on_packed_pairs(case, trl, folder, tmp_path):
  batch = packed(data.preference_inputs, PAIRS, tmp_path, 84)
  assert batch[3]['n_pairs'].sum() == len(PAIRS)
  assert abs(trl[case]['loss'] - np.log(2)) > 100 * TOLERANCE
  assert_like(trl[case], folder, batch, training.DPO(**DPO[case][0]))


@pytest.mark.parametrize('case', GRPO)
def test_grpo_on_an_earlier_models_rollouts(case, trl, folder, rollout):
  logged, own = trl[case]['logged'], GRPO[case][0]
  assert logged['clip_ratio/low_mean'] > 0 < logged['clip_ratio/high_mean']
  assert 0 < rollout[3]['finished'].mean() < 1
  # Our logs count the tokens of truncated completions even if the loss doesn't.
  names = dict(clipped='clip_ratio/region_mean', entropy='entropy')
  names = {} if own.get('mask_truncated') else names
  assert_like(trl[case], folder, rollout, training.GRPO(**own), **names)


@pytest.mark.parametrize('scaling', rewards.SCALINGS)
def test_advantages(scaling, trl):
  found = rewards.advantages(np.reshape(SCORES, (-1, GROUP_SIZE)), scaling)
  assert_within(found.ravel(), trl[str(scaling)]['advantages'], 1e-6)
