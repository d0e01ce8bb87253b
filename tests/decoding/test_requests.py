"""End tokens, empty prompts, files of prompts, and what a model refuses."""

import functools
import json

import jax
import pytest
from support.arrays import assert_close, ids, ready
from support.commands import refuse, succeed
from support.decoding import language_model
from support.paths import IMPORTS, ROOT
from support.zoo import decoder

import jaxlm
from jaxlm import layers as tl
from jaxlm import tokenizers

RUN = ROOT / 'testdata' / 'format_1' / 'run'


def test_stop_adds_to_the_end_tokens():
  lm = jaxlm.load(RUN)
  [text] = lm.generate(['the'], 12, stop=())
  end = max(range(1, 12), key=lambda i: (text[i] not in text[:i], i))
  lm.end_tokens = lm.tokenizer.encode(text[end]).tolist()
  unseen = next(i for i in range(29) if lm.tokenizer.decode([i]) not in text)
  for stop in (None, '\t', ['\t'], unseen):
    assert lm.generate(['the'], 12, stop=stop) == [text[:end]]
    assert ''.join(lm.stream('the', 12, stop=stop)) == text[:end]
  assert lm.generate(['the'], 12, stop=()) == [text]
  assert lm.generate(['the'], 12, stop=text[0]) == ['']


def test_an_empty_prompt_is_the_start_token_or_else_the_end_token():
  model_fn = functools.partial(decoder, start_token=False)
  weights = ready(model_fn(mode='eval'), ids(1, 2))
  plain = tokenizers.CharTokenizer('abcdefghijkl')

  def first(tokenizer, **options):
    lm = jaxlm.LanguageModel(model_fn, weights, tokenizer, **options)
    return lm.encode_prompts([''])[0].tolist()

  assert first(plain.with_conventions(start_token=7), end_tokens=[3]) == [7]
  assert first(plain, end_tokens=[3]) == [3]
  with pytest.raises(ValueError, match='needs a prompt'):
    first(plain)


@pytest.mark.slow
@pytest.mark.pretrained
def test_distilgpt2_with_no_prompt():
  options = '--temperature', 0, '--max-new-tokens', 8
  result = succeed('sample', 'distilbert/distilgpt2', *options)
  assert result.stdout == ' The U.S. Department of Justice\n'


@pytest.mark.parametrize('name', ['weights', 'max_len', 'dtype', 'temperature'])
def test_an_attribute_that_would_do_nothing_is_refused(name):
  with pytest.raises(AttributeError, match=f'`{name}` would have no effect'):
    setattr(language_model('TransformerLM'), name, 1)


@pytest.mark.parametrize(
  ('source', 'd_head'), [(RUN, 8), (IMPORTS / 'hf_gpt2' / 'checkpoint', 32)]
)
def test_other_heads_are_refused_where_no_settings_are_recorded(source, d_head):
  sizes = 'n_heads=1', 'n_kv_heads=1', f'd_head={d_head}'
  with pytest.raises(ValueError, match=r'n_heads was \d and is 1'):
    jaxlm.load(source, bindings=[f'DecoderLM.{size}' for size in sizes])


def test_a_source_is_not_padded_for_a_model_that_would_read_the_padding():
  def model_fn(mode):
    return tl.Serial(
      tl.Parallel(
        tl.Embedding(9, 4), [tl.ShiftRight(mode=mode), tl.Embedding(9, 4)]
      ),
      tl.Fn('Mix', lambda source, x: x + source.mean(1, keepdims=True)),
      tl.Dense(9),
    )

  weights = ready(model_fn('eval'), (ids(1, 2, vocab_size=9),) * 2)
  lm, sources = jaxlm.LanguageModel(model_fn, weights), [[3], [4, 5, 6]]
  [alone] = lm.score([[1, 2]], sources[:1])
  assert_close(lm.score([[1, 2]] * 2, sources)[0], alone)
  with pytest.raises(ValueError, match='sources of one length'):
    lm.logits([[1, 2]] * 2, sources)


def test_matrices_that_are_given_in_bfloat16_are_held_so(tmp_path):
  layer = ready(decoder(mode='eval'), ids(1, 2))
  layer.weights = jax.tree.map(lambda w: w.astype('bfloat16'), layer.weights)
  layer.save_to_file(tmp_path / 'weights')
  for weights in (layer, tmp_path / 'weights'):
    for dtype in ('bfloat16', 'float32'):
      model = jaxlm.LanguageModel(decoder, weights, dtype=dtype).model()
      assert tl.named(model)['head.kernel'].dtype == dtype


@pytest.mark.parametrize(
  ('name', 'contents'),
  [
    ('a.jsonl', '{"text": "a"}\n{"text": ""}\n{"text": " "}\n'),
    ('a.csv', 'prompt\na\n\n \n'),
    ('a.tsv', 'id\tprompt\n1\ta\n\t\n\n\t \n'),
  ],
)
def test_each_record_gets_a_line(name, contents, tmp_path):
  (file := tmp_path / name).write_text(contents)
  result = succeed('sample', RUN, '--prompts', file, '--max-new-tokens', 0)
  rows = map(json.loads, result.stdout.splitlines())
  assert [row['prompt'] for row in rows] == ['a', '', ' ']


@pytest.mark.parametrize(
  ('prompt', 'cause'),
  [
    ('a\ud83d', 'surrogate'),
    ('é', 'é'),
    ([1, 29], 'id 29 is outside'),
    ('a' * 40, '40 tokens'),
  ],
)
def test_a_bad_record_is_named_before_anything_runs(prompt, cause, tmp_path):
  file = tmp_path / 'prompts.jsonl'
  prompts = [*([1, i % 29, i // 29] for i in range(40)), prompt]
  file.write_text(''.join(json.dumps({'prompt': p}) + '\n' for p in prompts))
  options = '--samples', 2, '--batch-size', 1
  message = refuse('sample', RUN, '--prompts', file, *options)
  assert f'{file}, line 41: ' in message
  assert cause in message


def test_eval_scores_each_record_alone(tmp_path):
  texts, file = ['the end', 'a line'], tmp_path / 'texts.jsonl'
  file.write_text(''.join(json.dumps({'body': t}) + '\n' for t in texts))
  result = succeed('eval', RUN, '--text', file, '--field', 'body')
  nats = -sum(row.sum() for row in jaxlm.load(RUN).score(texts))
  report = json.loads(result.stdout)
  assert (report['tokens'], report['loss']) == (13, pytest.approx(nats / 13))
