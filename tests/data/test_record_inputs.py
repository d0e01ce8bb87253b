"""Inputs that read records: what they leave out, and what they resume on."""

import functools
import json

import pytest
from support.corpora import take

from jaxlm import data
from jaxlm.data.pipelines import stream_inputs

pair_inputs = functools.partial(data.pair_inputs, end_token=1, boundaries=[8])
BUILDERS = {
  'pairs': pair_inputs,
  'bytes': functools.partial(data.byte_group_inputs, fields='target'),
  'control': functools.partial(data.record_inputs, tokenizer='byte'),
}


def write(path, targets, padding=0):
  rest = {'source': 'a', 'input': [1, 2], 'output': [2, 3], 'x': ' ' * padding}
  path.write_text('\n'.join(json.dumps(rest | {'target': t}) for t in targets))
  return path


def test_pairs_that_are_left_out_are_counted(tmp_path, caplog):
  targets = ['short', 'far too long', 'fine', '', 'good'] * 20
  pair_inputs(write(tmp_path / 'a.jsonl', targets))
  [message] = caplog.messages
  assert '40 of 99 pairs (40%) are empty or too long' in message


def test_over_half_may_not_be_left_out(tmp_path):
  path = write(tmp_path / 'a.jsonl', (['far too long'] * 9 + ['fine']) * 10)
  with pytest.raises(ValueError, match=r'90 of 99 pairs .* pair_inputs\.bound'):
    pair_inputs(path)
  path = write(tmp_path / 'a.jsonl', ['fine'] * 99 + ['far too long'])
  with pytest.raises(ValueError, match=r"'train\[99%:\]', 1 of 1 pairs"):
    pair_inputs(path)


def test_a_large_source_is_sampled_throughout(tmp_path, monkeypatch):
  monkeypatch.setattr(stream_inputs, '_MAX_SAMPLE', 50)
  path = write(tmp_path / 'a.jsonl', ['fine'] * 50 + ['far too long'] * 250)
  with pytest.raises(ValueError, match=r'about 2\d\d of 297 pairs'):
    pair_inputs(path)


def test_records_that_are_cut_to_a_row_are_counted(tmp_path, caplog):
  path = write(tmp_path / 'a.jsonl', ['four', 'five!'] * 5)
  data.byte_group_inputs(path, 'target', length=2, group_size=8)
  assert '4 of 9 records (44%) are cut to the 4 characters' in caplog.text


def test_a_pair_that_cannot_be_encoded_is_placed(tmp_path):
  path = write(tmp_path / 'a.jsonl', ['fine'] * 6 + ['\0'] + ['fine'] * 93)
  with pytest.raises(ValueError, match=r'a\.jsonl, line 7: Id 0 is padding'):
    pair_inputs(path)


@pytest.mark.parametrize('build', BUILDERS.values(), ids=BUILDERS)
def test_training_may_not_read_what_evaluation_does(build, tmp_path):
  path = write(tmp_path / 'a.jsonl', ['fine'] * 100)
  for split in ('train', 'train[:5]+train[-1:]', 'all'):
    with pytest.raises(ValueError, match=r'share records, from .*a\.jsonl, li'):
      build(path, split=split).train_stream(1)
  build(
    path, split='train[:7]+train[8:]', eval_split='train[7:8]'
  ).train_stream(1)


def read(path):
  return data.Read(data.Source(path), ['input', 'output'])


@pytest.mark.parametrize(
  'build',
  [
    *BUILDERS.values(),
    lambda path: data.make_inputs([read(path), lambda examples: examples]),
    lambda path: data.batcher((data.Serial(read(path)), read(path))),
  ],
  ids=[*BUILDERS, 'make_inputs', 'batcher'],
)
def test_an_edit_changes_the_identity_and_a_move_does_not(build, tmp_path):
  targets = ['fine'] * 100  # The edit is over 64 KiB from either end.
  first = build(write(tmp_path / 'a.jsonl', targets, 2000)).identity
  assert json.loads(json.dumps(first)) == first
  assert build(write(tmp_path / 'b.jsonl', targets, 2000)).identity == first
  targets[50] = 'edit'
  assert build(write(tmp_path / 'a.jsonl', targets, 2000)).identity != first


def test_a_stream_resumes_only_on_the_same_data(tmp_path):
  def stream(*targets):
    source = data.Source(write(tmp_path / 'a.jsonl', targets), fields='target')
    return data.Serial(data.Read(source), data.Shuffle(2))()

  take(first := stream('a', 'b', 'c'), 1)
  state = json.loads(json.dumps(first.get_state()))
  stream('a', 'b', 'c').set_state(state)
  with pytest.raises(ValueError, match='The data have changed'):
    stream('a', 'b', 'x').set_state(state)


def test_what_the_first_release_stored_still_matches(tmp_path):
  path = write(tmp_path / 'a.jsonl', [f'{i}' for i in range(100)])
  assert pair_inputs(path).identity['files'] == 'd076b07de540043c'
  stream = data.Read(data.Source(path, fields='target'))()
  stream.set_state({'part': 0, 'record': 7, 'read': 7, 'kept': 7})
  assert next(stream) == ('7',)
