"""Conversations for fine-tuning: their fields, their packing and their loss."""

import csv
import functools
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.arrays import assert_close, assert_same, ready
from support.commands import logged, stored, succeed
from support.training import KEY
from support.tuning import BARE, TEMPLATE, TOKENIZER, says, write

import jaxlm
from jaxlm import data, models, optimizers
from jaxlm import layers as tl
from jaxlm.data.corpora import chats, packing
from jaxlm.data.sources.records import Record


def echoes(n, longest=6):
  rng = np.random.default_rng(0)
  words = (
    ''.join(rng.choice([*'xyz'], rng.integers(1, longest))) for _ in range(n)
  )
  return [{'messages': says(word, word[0].upper())} for word in words]


def inputs_of(path, **options):
  splits = 'train[:-4]', 'train[-4:]'
  options = dict(batch_size=2, length=30) | options
  return data.chat_inputs(path, *splits, TOKENIZER, **options)


@pytest.mark.parametrize(
  ('fields', 'expected'),
  [
    ({'messages': says('1', '2', '3', '4')}, 'u1<e>a[2<e>]u3<e>a[4<e>]'),
    (
      {'Prompt': says('1', '2', '3'), 'Completion': says('', '4')[1:]},
      'u1<e>a2<e>u3<e>a[4<e>]',
    ),
    ({'prompt': '1', 'completion': '2', 'messages': None}, '<s>1[2<e>]'),
    (
      {
        'prompt': json.dumps(says('1')),
        'completion': json.dumps(says('', '2')[1:]),
      },
      'u1<e>a[2<e>]',
    ),
    (
      {
        'messages': [
          *says('1'),
          says('', '2')[1] | {'weight': 0},
          *says('3', '4'),
        ]
      },
      'u1<e>a2<e>u3<e>a[4<e>]',
    ),
    ({'prompt': json.dumps(says('1')), 'completion': '2'}, 'u1<e>a[2<e>]'),
    ({'prompt': '<s>1', 'completion': '2<e>'}, '<s>1[2<e>]'),
  ],
)
def test_the_loss_is_on_what_is_in_brackets(fields, expected):
  ids, is_trained = chats.encode(TOKENIZER, Record(fields, ''))
  edges = np.flatnonzero(np.diff(is_trained, append=False)) + 1
  runs = [TOKENIZER.pipeline.decode(x, False) for x in np.split(ids, edges)]
  marks = itertools.cycle('[]')
  assert ''.join(run + next(marks) for run in runs[:-1]) + runs[-1] == expected


def test_packing_keeps_each_conversation_whole_and_once():
  rng = np.random.default_rng(0)
  for length in (7, 64):
    sizes = rng.integers(1, length + 1, 500)
    examples = [
      packing.Example(np.full(n, i), None) for i, n in enumerate(sizes)
    ]
    rows = packing.pack([[x] for x in examples], length)
    assert sorted(x.ids[0] for row in rows for x in row) == list(range(500))
    assert max(sum(len(x.ids) for x in row) for row in rows) == length
    assert len(rows) < 1.05 * sizes.sum() / length


@pytest.mark.slow
def test_a_packed_batch_has_the_loss_of_its_conversations_alone(tmp_path):
  records = echoes(8)
  [batch] = inputs_of(write(tmp_path / 'a.jsonl', records)).eval_stream(1)
  assert batch.segments.max() > 1
  model_fn = functools.partial(models.DecoderLM, 258, 16, n_layers=1, n_heads=2)
  model = ready(model_fn(mode='eval'), batch.inputs)
  lm, scores = jaxlm.LanguageModel(model_fn, model, TOKENIZER), []
  for record in records[-4:]:
    ids, is_trained = lm.chat_tokens(record['messages'])
    scores += [*lm.score([ids])[0][is_trained]]
  with_loss = tl.Serial(model, tl.WeightedCategoryCrossEntropy())
  trainer = optimizers.Trainer(
    ready(with_loss, batch[:3]), optimizers.SGD(0.0), 1
  )
  assert_close(trainer.one_step(batch, KEY)[0], -np.mean(scores))


def test_csv_and_parquet_give_the_same_batches(tmp_path):
  records = echoes(8)
  for i, record in enumerate(
    records
  ):  # Parquet gives each the other's key too.
    record['messages'][0]['name'] = {'ab'[i % 2]: 1}
  pq.write_table(pa.Table.from_pylist(records), tmp_path / 'a.parquet')
  with (tmp_path / 'a.csv').open('w', encoding='utf-8-sig', newline='') as file:
    cells = ([json.dumps(record['messages'])] for record in records)
    csv.writer(file).writerows([['Messages'], *cells])
  write(tmp_path / 'a.jsonl', records)
  expected, *others = (
    next(inputs_of(tmp_path / name, length=60).train_stream(1))
    for name in ('a.jsonl', 'a.csv', 'a.parquet')
  )
  assert_same(others, [expected] * 2)


def test_a_templates_date_is_the_same_on_any_day():
  dated = BARE.with_chat_template('{{ strftime_now("%F") }}' + TEMPLATE)
  ids, _ = chats.encode(dated, Record({'messages': says('1', '2')}, ''))
  assert dated.decode(ids).startswith('2026-01-01')


def test_a_long_conversation_is_counted_and_not_cut(tmp_path, caplog):
  file = write(
    tmp_path / 'a.jsonl', [{'messages': says('x', 'Q' * 30)}, *echoes(6)]
  )
  batch = next(inputs_of(file).train_stream(1))
  assert '1 of 3 conversations have more than 30 tokens' in caplog.text
  assert 'Q' not in TOKENIZER.decode(batch.inputs.ravel())
  with pytest.raises(ValueError, match=r'Raise chat_inputs\.length'):
    inputs_of(file, length=5)


@pytest.mark.parametrize(
  ('record', 'complaint'),
  [
    ({'messages': says('x')}, "no token of the assistant's"),
    ({'text': 'x'}, 'has only text'),
    ({'messages': '[{'}, 'not JSON'),
    ({'prompt': repr(says('x')), 'completion': 'y'}, 'Write them as JSON'),
    ({'messages': [{'from': 'human'}]}, 'Message 1 has no "role"'),
    (
      {'prompt': 'x', 'completion': says('x')},
      'lists of messages, or two texts',
    ),
  ],
)
def test_a_bad_record_is_refused_with_its_place(record, complaint, tmp_path):
  file = write(tmp_path / 'a.jsonl', [*echoes(2), record, *echoes(6)])
  with pytest.raises(ValueError, match=rf'a\.jsonl, line 3.*{complaint}'):
    inputs_of(file)


@pytest.mark.slow
def test_a_base_model_learns_to_reply_and_to_stop_and_resumes(tmp_path):
  model_fn = functools.partial(
    models.DecoderLM, 258, 32, n_layers=2, n_heads=2, start_token=False
  )
  model = model_fn(mode='eval')
  model.init(jaxlm.shapes.one_token(1))
  base = jaxlm.LanguageModel(model_fn, model, BARE, end_tokens=[0])
  jaxlm.export.save(base, tmp_path / 'base', 'hf')
  (tmp_path / 'chat.jinja').write_text(TEMPLATE)
  command = [
    *('train', 'sft.gin', '--init-from', tmp_path / 'base', '--mesh', 'data=2'),
    *('--data', write(tmp_path / 'a.jsonl', echoes(400))),
    *('-p', f'chat_inputs.template="{tmp_path}/chat.jinja"'),
    *('-p', 'chat_inputs.length=64', '-p', 'cosine.max_value=0.01'),
  ]
  succeed(*command, '--output-dir', tmp_path / 'whole')
  for steps in (70, 200):
    succeed(*command, '--output-dir', tmp_path / 'run', '--steps', steps)
  assert_same(stored(tmp_path / 'run'), stored(tmp_path / 'whole'))
  assert logged(tmp_path / 'run')[-1]['loss'] < 0.1
  assert jaxlm.load(tmp_path / 'run').end_tokens == [0, 1]
  questions = [says('zxy'), says('yxxzx')]
  assert jaxlm.load(tmp_path / 'run').chat(questions, temperature=0) == [
    'Z',
    'Y',
  ]
