"""Objectives against dense formulas, and DPO from a file to a trained run."""

import functools
import shutil

import jax
import numpy as np
import optax
import pytest
from support.arrays import assert_close, assert_same, ids, ready
from support.commands import logged, refuse, stored, succeed
from support.sweeps import sweep
from support.training import KEY, MIXED
from support.tuning import TOKENIZER, chat_model, export_base, says, write
from support.zoo import MODELS

import jaxlm
from jaxlm import data, optimizers, training
from jaxlm import layers as tl
from jaxlm.data.corpora import preferences
from jaxlm.data.sources.records import Record
from jaxlm.training import rewards
from jaxlm.transforms import sparse_head

TOKENS = ids(8, 13, vocab_size=12)


def batch_with_extras():
  rng = np.random.default_rng(0)
  weights = rng.random(TOKENS.shape) * (rng.random(TOKENS.shape) < 0.3)
  weights[0] = 0
  extras = {'gain': rng.normal(size=8), 'temperature': rng.uniform(0.5, 2, 8)}
  extras = {name: x.astype('float32') for name, x in extras.items()}
  return TOKENS, TOKENS, weights.astype('float32'), extras


def with_bonus(log_probs, entropy, weights, gain):
  losses = -gain[:, None] * log_probs - 0.1 * entropy
  logged = {'entropy': (entropy, weights)}
  return tl.Terms(losses, weights, logged, {'surprise': -log_probs})


@pytest.mark.parametrize(
  ('name', 'mesh', 'n_microbatches'),
  sweep(
    [
      ('like CTRL', 'data=1', 2),
      ('like GPT-2', MIXED, 1),
      ('ReformerLM', 'data=2', 2),
      ('modern', 'sequence=2', 1),
    ],
    ('like CTRL', 'data=1', 2),
  ),
)
def test_a_users_objective_has_the_gradient_of_its_dense_formula(
  name, mesh, n_microbatches, monkeypatch
):
  monkeypatch.setattr(sparse_head, 'MIN_LOGITS', 0)
  monkeypatch.setattr(sparse_head, 'MIN_POSITIONS', 16)
  model = ready(MODELS[name](mode='eval'), TOKENS)
  batch = _, _, weights, extras = batch_with_extras()

  def dense(own):
    logits, _ = model.pure_fn(TOKENS, own, model.state, None)
    every = jax.nn.log_softmax(logits / extras['temperature'][:, None, None])
    log_probs = jax.numpy.take_along_axis(every, TOKENS[..., None], 2)[..., 0]
    entropy = -(jax.numpy.exp(every) * every).sum(-1)
    terms = with_bonus(log_probs, entropy, weights, extras['gain'])
    loss, entropy = (
      (x * weights).sum() / weights.sum() for x in (terms.losses, entropy)
    )
    return loss, (entropy, (-log_probs * (weights > 0)).max())

  values, grads = jax.jit(jax.value_and_grad(dense, has_aux=True))(
    model.weights
  )
  expected = jax.tree.map(np.subtract, model.weights, grads)
  trainer = optimizers.Trainer(
    tl.Serial(model, tl.Objective(with_bonus)),
    optax.sgd(1.0),
    mesh=mesh,
    n_microbatches=n_microbatches,
  )
  loss, stats = trainer.one_step(batch, KEY)
  assert_close((loss, (stats['entropy'], stats['surprise'])), values)
  assert_close(model.weights, expected)


def test_the_output_layer_runs_only_where_there_is_a_loss(monkeypatch):
  monkeypatch.setattr(sparse_head, 'MIN_LOGITS', 0)
  monkeypatch.setattr(sparse_head, 'MIN_POSITIONS', 1)
  counts = []

  @jax.custom_jvp
  def count(x):  # Unlike a debug callback, it is dropped if nothing reads it.
    return jax.pure_callback(lambda x: counts.append(x[..., 0].size) or x, x, x)

  count.defjvps(lambda dx, *_: dx)
  counter = tl.Fn('Count', count)
  counter.pointwise = True
  tokens = ids(2, 32, vocab_size=12)
  whole = tl.Serial(MODELS['modern'](mode='train'), counter, training.SFT())
  weights = np.float32(np.arange(64).reshape(2, 32) % 8 == 3)
  whole.init(jaxlm.shapes.signature((tokens, tokens, weights)))
  trainer = optimizers.Trainer(whole, optax.sgd(1.0), n_devices=1)
  trainer.one_step((tokens, tokens, weights), KEY)
  assert counts == [8, 8]  # Forwards, and again for the gradient.


@pytest.mark.parametrize(
  ('f', 'complaint'),
  [
    (lambda log_probs, gian: gian, "takes 'gian', but there are only gain"),
    (lambda log_probs, gain: gain, r'losses of shape \(8, 13\)'),
  ],
)
def test_a_mistake_in_an_objective_is_named(f, complaint):
  _, *rest = batch_with_extras()
  with pytest.raises(ValueError, match=complaint):
    tl.Objective(f)((np.zeros((8, 13, 12), 'float32'), *rest))


def test_advantages_are_zero_in_a_group_of_equal_rewards():
  scores = np.array([[0.1] * 3, [0, 1, 2]])
  assert_same(
    rewards.advantages(scores, None), np.array([[0.0] * 3, [-1, 0, 1]])
  )
  for scaling, deviation in (('group', 1), ('batch', 0.643**0.5)):
    found = rewards.advantages(scores, scaling)
    assert not found[0].any()
    assert_close(found[1], np.array([-1, 0, 1]) / (deviation + 1e-4))


QUESTION, GOOD, BAD = says('q'), says('q', 'good')[1:], says('q', 'bad')[1:]


@pytest.mark.parametrize(
  'fields',
  [
    dict(prompt=QUESTION, chosen=GOOD, rejected=BAD),
    dict(chosen=QUESTION + GOOD, rejected=QUESTION + BAD),
    dict(prompt='q', chosen=QUESTION + GOOD, rejected=QUESTION + BAD),
    dict(prompt=QUESTION, chosen=QUESTION + GOOD, rejected=QUESTION + BAD),
    dict(prompt='q', chosen=GOOD, rejected=BAD),
    dict(Prompt=QUESTION, Chosen='good', Rejected='bad'),
  ],
)
def test_each_form_of_a_pair_gives_the_same_tokens(fields):
  pair = preferences.encode(TOKENIZER, Record(fields, ''))
  texts = [
    TOKENIZER.decode(x) for y in pair for x in (y.ids, y.ids[y.is_trained])
  ]
  assert texts == ['uq<e>agood<e>', 'good<e>', 'uq<e>abad<e>', 'bad<e>']


def test_texts_and_earlier_turns_that_a_pair_shares_are_its_prompt():
  def trained(**fields):
    pair = preferences.encode(TOKENIZER, Record(fields, 'Line 3'))
    return [TOKENIZER.decode(x.ids[x.is_trained]) for x in pair]

  assert trained(chosen='It is so', rejected='It is not') == [
    ' so<e>',
    ' not<e>',
  ]
  assert trained(chosen=says(*'abcd'), rejected=says(*'abce')) == [
    'd<e>',
    'e<e>',
  ]
  with pytest.raises(ValueError, match='Line 3: It needs "chosen" and "rej'):
    trained(chosen='a')


def pairs(path):
  rng = np.random.default_rng(0)
  words = (
    ''.join(rng.choice([*'xyz'], rng.integers(1, 5))) for _ in range(200)
  )
  return write(
    path, (dict(prompt=says(x), chosen=x.upper(), rejected=x) for x in words)
  )


@pytest.mark.slow
@pytest.mark.parametrize('adapter', [[], ['lora.gin']], ids=['whole', 'lora'])
def test_dpo_has_the_loss_of_its_pairs_alone_and_resumes(adapter, tmp_path):
  base, file = export_base(tmp_path / 'base'), pairs(tmp_path / 'pairs.jsonl')
  command = [
    *('train', 'dpo.gin', *adapter, '--init-from', base, '--data', file),
    *('--mesh', 'fsdp=2', '-p', 'preference_inputs.length=48'),
    *('-p', 'cosine.max_value=0.01', '-p', "train.checkpoint_highest='margin'"),
  ]
  succeed(*command, '--output-dir', tmp_path / 'whole', '--steps', 20)
  for steps in (7, 20):
    succeed(*command, '--output-dir', tmp_path / 'run', '--steps', steps)
  assert_same(stored(tmp_path / 'run'), stored(tmp_path / 'whole'))
  assert_close(logged(tmp_path / 'run', 'train')[0]['loss'], np.log(2))

  records = data.Source(file, 'train[95%:]').records()
  replies = [x for each in records for x in preferences.encode(TOKENIZER, each)]

  def totals(source):
    scores = jaxlm.load(source).score([x.ids.tolist() for x in replies])
    both = zip(scores, replies, strict=True)
    return np.array([x[y.is_trained[1:]].sum() for x, y in both]).reshape(-1, 2)

  gains = totals(tmp_path / 'run' / 'highest_margin') - totals(base)
  margins = 0.1 * (gains[:, 0] - gains[:, 1])
  last = logged(tmp_path / 'run')[-1]
  assert_close(last['loss'], np.logaddexp(0, -margins).mean())
  assert_close(last['margin'], margins.mean())
  assert last['accuracy'] == 1

  shutil.rmtree(base)
  export_base(base, seed=1)
  line = refuse(*command, '--output-dir', tmp_path / 'run')
  assert 'needs the weights that it began from' in line


@pytest.mark.slow
def test_dpo_is_refused_where_it_would_train_something_else(tmp_path):
  file = pairs(tmp_path / 'pairs.jsonl')
  inputs = data.preference_inputs(
    file, tokenizer=TOKENIZER, batch_size=8, length=32
  )
  train = functools.partial(
    training.trainer_lib.train, None, chat_model, steps=1
  )
  with pytest.raises(ValueError, match='are for an objective'):
    train(inputs=inputs)
  task = training.TrainTask(
    inputs.train_stream(1), training.DPO(), optimizers.SGD()
  )
  with pytest.raises(ValueError, match="Build the model with mode='eval'"):
    training.Loop(chat_model(mode='train'), task)
  chats = write(tmp_path / 'chats.jsonl', [{'messages': says('a', 'b')}] * 40)
  inputs = data.chat_inputs(chats, tokenizer=TOKENIZER, batch_size=8, length=32)
  with pytest.raises(ValueError, match="takes 'n_pairs'"):
    train(loss_fn=training.DPO, inputs=inputs)


@pytest.mark.slow
def test_a_batch_without_extras_gets_a_reference():
  def near(log_probs, reference):
    return (log_probs - reference) ** 2 - log_probs

  batch, objective = batch_with_extras()[:3], tl.Objective(near, reference=True)
  drift = tl.Objective(
    lambda log_probs, reference: log_probs - reference, reference=True
  )
  task = training.TrainTask([batch] * 3, objective, optimizers.SGD(0.01))
  tasks = training.EvalTask([batch], [drift, training.SFT()], ['drift', 'loss'])
  loop = training.Loop(
    MODELS['modern'](mode='eval'), task, None, tasks, n_devices=1
  )
  before = loop.run_evals()
  loop.run(2)
  after = loop.run_evals()
  assert after['drift'] > 0.01
  assert_close(
    [before['drift'], after['drift']], [0, before['loss'] - after['loss']]
  )
