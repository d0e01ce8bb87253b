"""Prepared tokens, packing, and Trax's steps."""

import collections
import functools
import itertools
import json
import os

import jax
import numpy as np
import pytest
from support.arrays import assert_close, assert_same
from support.commands import logged, refuse, succeed
from support.corpora import DOCUMENTS, TEXT, prepared, take, write
from support.zoo import TINY

import jaxlm
from jaxlm import data, models, optimizers, tokenizers
from jaxlm import layers as tl
from jaxlm.data.corpora import preparing
from jaxlm.data.sources.formats import plain
from jaxlm.supervised import trainer_lib


def documents(batch):
  """The real ids of each segment of each row."""
  for ids, _, weights, segments in zip(*batch, strict=True):
    for segment in np.unique(segments[weights > 0]):
      yield ids[(segments == segment) & (weights > 0)].tolist()


def test_preparing_in_pieces_gives_the_tokens_of_the_whole(
  tmp_path, monkeypatch
):
  monkeypatch.setattr(plain, '_PASSAGE', 50)
  monkeypatch.setattr(preparing, '_GROUP', 100)
  bpe = tokenizers.train_bpe([TEXT], 400, ['<s>', '<end>'])
  bpe = tokenizers.HuggingFaceTokenizer(bpe.definition, prefix=[0])
  for name, text in zip('abc', (TEXT, '', TEXT[::-1]), strict=True):
    (tmp_path / f'{name}.txt').write_text(text)
  manifest = data.prepare(
    data.Source(tmp_path / '*.txt'), tmp_path / 'out', bpe, '<end>'
  )
  first, second = ([*bpe.encode(text), 1] for text in (TEXT, TEXT[::-1]))
  assert (
    np.fromfile(tmp_path / 'out/tokens.bin', '<u2').tolist() == first + second
  )
  ends = np.fromfile(tmp_path / 'out/ends.bin', '<i8').tolist()
  assert ends == [len(first), manifest['tokens']]


def test_rows_keep_documents_apart_and_evaluation_has_each_token_once(tmp_path):
  texts = [chr(65 + i) * (11 - i * 7 % 11) for i in range(60)]
  folder = prepared(tmp_path, texts)
  inputs = data.prepared_inputs(folder, batch_size=4, length=8, held_out=0.3)
  held_out = [d for batch in inputs.eval_stream(1) for d in documents(batch)]
  batches = take(inputs.train_stream(1), 100)
  training = [d for batch in batches for d in documents(batch)]
  assert all(len(set(d)) == 1 for d in training + held_out)
  for ids, _, _, segments in batches:
    assert_same(np.diff(segments) != 0, np.diff(ids) != 0)
  counts = collections.Counter(i for d in held_out for i in d)
  assert counts == {65 + i: len(texts[i]) for i in range(min(counts) - 65, 60)}
  assert {d[0] for d in training} == set(range(65, min(counts)))


def test_a_text_and_its_prepared_tokens_give_the_same_training_rows(tmp_path):
  text = TEXT.encode('ascii', 'ignore').decode()
  (tmp_path / 'a.txt').write_text(text)
  sizes = dict(batch_size=3, length=16, held_out=0.2, seed=5)
  in_memory = data.text_inputs(tmp_path / 'a.txt', **sizes)
  on_disk = data.prepared_inputs(
    prepared(tmp_path, [text]), isolate=False, **sizes
  )
  assert_same(*(take(x.train_stream(1), 60) for x in (in_memory, on_disk)))


def test_the_order_of_rows_is_that_of_stored_runs(tmp_path):
  """A run resumes from a batch's number, so batch n must never change."""
  (tmp_path / 'a.txt').write_text(''.join(map(chr, range(32, 122))))
  texts = [[''.join(map(chr, range(i, i + 40)))] for i in (32, 80)]
  folders = [prepared(tmp_path, t, n) for t, n in zip(texts, 'ab', strict=True)]
  sizes = dict(batch_size=3, length=8, held_out=0.1, seed=7)

  def first_ids(inputs):
    return [row[0] for b in take(inputs.train_stream(1), 5) for row in b[0]]

  recorded = [73, 41, 65, 97, 57, 81, 89, 105, 49, 80, 64, 88, 96, 104, 48]
  assert first_ids(data.text_inputs(tmp_path / 'a.txt', **sizes)) == recorded
  recorded = [60, 44, 97, 52, 51, 105, 59, 43, 89, 43, 35, 99, 51, 57, 91]
  assert first_ids(data.prepared_inputs(folders, [2, 1], **sizes)) == recorded


def test_mixtures_resume_and_split_over_hosts(tmp_path):
  folders = [prepared(tmp_path, [c * 9] * 50, c) for c in 'ab']
  build = functools.partial(data.prepared_inputs, folders, [3, 1], 8, 4)
  stream = build().train_stream(1)
  first, state = take(stream, 5), json.dumps(stream.get_state())
  assert np.mean([batch.inputs == ord('a') for batch in first]) == 0.75
  shares = [build(host_id=i, n_hosts=4).train_stream(1) for i in range(4)]
  for share in shares:
    share.set_state(json.loads(state))
  for whole in take(stream, 3):
    assert_same(
      jax.tree.map(lambda *x: np.concatenate(x), *map(next, shares)), whole
    )

  os.truncate(folders[0] / 'tokens.bin', 10)
  with pytest.raises(ValueError, match=r'tokens\.bin is truncated'):
    build()
  other = prepared(
    tmp_path, ['b' * 99], 'c', tokenizer=tokenizers.CharTokenizer('b')
  )
  with pytest.raises(ValueError, match='different tokenizers'):
    data.prepared_inputs([folders[1], other], length=4)


@pytest.mark.slow
@pytest.mark.parametrize('start_token', [True, False])
def test_packed_training_scores_each_document_alone(start_token, tmp_path):
  file, run = write(tmp_path / 'a.jsonl', DOCUMENTS), tmp_path / 'run'
  succeed(
    'data', 'prepare', file, '-o', tmp_path / 'tokens', '--end-token', '\n'
  )
  command = [
    'train',
    'documents.gin',
    '--data',
    tmp_path / 'tokens',
    '--output-dir',
    run,
    '--mesh',
    'data=2',
  ]
  for binding in (
    'context=32',
    'prepared_inputs.batch_size=4',
    'prepared_inputs.held_out=0.2',
    'DecoderLM.n_layers=1',
    'DecoderLM.zero_init=False',
    f'DecoderLM.start_token={start_token}',
    "train.compute_dtype='float32'",
    'train.optimizer=@Adam',
    'train.n_microbatches=2',
  ):
    command += ['-p', binding]
  succeed(*command, '--steps', 2)

  lm = jaxlm.load(run)
  inputs = data.prepared_inputs(tmp_path / 'tokens', None, 4, 32, 0.2)
  alone = lm.score([d for b in inputs.eval_stream(1) for d in documents(b)])
  assert logged(run)[-1]['loss'] == pytest.approx(
    -np.concatenate(alone).mean(), 1e-5
  )
  assert lm.end_tokens == [10]
  command[3] = prepared(tmp_path, DOCUMENTS[1:], 'other')
  assert 'different experiment' in refuse(*command)


def test_a_packed_step_has_the_loss_of_its_documents():
  model = tl.Serial(
    models.DecoderLM(11, n_layers=1, zero_init=False, **TINY),
    tl.WeightedCategoryCrossEntropy(),
  )
  ids = np.random.default_rng(0).integers(11, size=(1, 8), dtype=np.int32)
  apart = ids.reshape(2, 4), ids.reshape(2, 4), np.ones((2, 4), 'f')
  packed = data.Packed(ids, ids, np.ones((1, 8), 'f'), np.arange(8)[None] // 4)
  model.init(jaxlm.shapes.signature(apart))
  expected, key = model(apart), jax.random.PRNGKey(0)
  loss, _ = optimizers.Trainer(model, optimizers.SGD(), 1).one_step(packed, key)
  assert_close(loss, expected)
  in_layers = optimizers.ReversibleSerialTrainer(
    [], model, optimizers.SGD, n_devices=1
  )
  with pytest.raises(ValueError, match='packed rows'):
    in_layers.one_step(packed, key)


# Trax's steps.


def pipeline(folder, *more, repeat=True, **reading):
  source = data.Source(
    [write(folder / f'{i}.jsonl', DOCUMENTS[i::3]) for i in range(3)]
  )
  return [
    data.Read(source, ['text', 'text'], repeat, seed=0, **reading),
    data.Tokenize(vocab_type='char', n_reserved_ids=2),
    data.AppendValue({1: [1]}),
    *more,
    data.Shuffle(7),
    data.FilterByLength(70),
    data.BucketByLength([16, 64], [4, 3, 2]),
    data.AddLossWeights(id_to_mask=0),
  ]


def test_a_finite_pipeline_gives_each_example_once(tmp_path):
  found = []
  for host_id in range(2):
    steps = pipeline(tmp_path, repeat=False, host_id=host_id, n_hosts=2)
    for inputs, targets, weights in data.Serial(steps)():
      assert_same(weights.sum(1), (inputs > 0).sum(1) + 1)
      found += [
        data.detokenize(row, 'char', n_reserved_ids=2) for row in targets
      ]
  assert sorted(found) == sorted(text for text in DOCUMENTS if len(text) < 70)


@pytest.mark.slow
def test_a_pipeline_resumes_from_any_batch(tmp_path):
  chain = data.Serial(pipeline(tmp_path))
  whole, stream = take(chain(), 30), chain()
  for i in range(25):
    resumed = chain()
    next(resumed)  # As a task does, for the shapes.
    resumed.set_state(json.loads(json.dumps(stream.get_state())))
    assert_same(take(resumed, 5), whole[i : i + 5])
    next(stream)
  # It must not claim to, after a step that cannot.
  own = data.Serial(
    pipeline(tmp_path, lambda g: (next(g) for _ in range(999)))
  )()
  assert not hasattr(own, 'get_state')
  assert_same(take(own, 30), whole)


def test_an_endless_stream_is_not_evaluated_whole(tmp_path):
  batches = data.make_inputs([], pipeline(tmp_path)).eval_stream(1)
  with pytest.raises(ValueError, match='This stream repeats'):
    jaxlm.training.EvalTask(batches, [tl.L2Loss()], n_eval_batches=None)


def test_padding_is_traxs():
  examples = [
    (np.ones(n, 'i'), np.ones(m, 'i'))
    for n, m in ((3, 20), (5, 17), (40, 1), (2, 33))
  ]

  def shapes(step):
    return [[x.shape for x in batch] for batch in step(iter(examples))]

  assert shapes(data.Batch(3)) == [[(3, 40), (3, 20)], [(1, 2), (1, 33)]]
  loose, strict = (
    data.BucketByLength([32], [2, 2], strict_pad_on_len=s)
    for s in (False, True)
  )
  assert shapes(loose) == [[(2, 8), (2, 32)], [(2, 40), (2, 33)]]
  assert shapes(strict) == [[(2, 32), (2, 32)], [(2, 40), (2, 33)]]


@pytest.mark.slow
def test_the_batcher_evaluates_each_example_once():
  rng = np.random.default_rng(0)
  rows = [rng.integers(1, 11, n) for n in rng.integers(5, 9, 37)]
  examples = [(row, row) for row in rows]
  streams = lambda: itertools.cycle(examples), lambda: iter(examples)
  inputs = data.batcher(
    streams, batch_size=8, eval_batch_size=8, bucket_length=8, id_to_mask=0
  )
  model_fn = functools.partial(models.TransformerLM, 11, n_layers=1, **TINY)
  loop = trainer_lib.train(
    None, model_fn, inputs=inputs, steps=2, eval_steps=None, mesh='data=2'
  )
  scores = np.concatenate(jaxlm.LanguageModel(model_fn, loop.model).score(rows))
  assert loop.history.get('eval', 'metrics/loss')[-1][1] == pytest.approx(
    -scores.mean(), 1e-5
  )


def test_a_chain_declares_what_it_reads(tmp_path):
  read, *others = pipeline(tmp_path, lambda examples: examples)
  chain = data.Serial([data.Serial(read), others])
  assert chain.repeats and chain.sources == read.sources != []
  assert not data.Serial(pipeline(tmp_path, repeat=False)).repeats
  assert not data.Serial(others).sources
