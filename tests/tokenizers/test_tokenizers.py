"""Pretrained vocabularies, against their specifications and slow statements."""

import base64
import functools
import itertools
import json
import warnings

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers as library
from support.commands import refuse, succeed
from support.corpora import TEXT
from support.paths import IMPORTS, SHARED
from support.skips import need_shared

import jaxlm
from jaxlm import tokenizers

DATA = SHARED / 'data'
MIXED = 'Naïve  café_au\\lait, 12;3\n\n日本語 😀 <|endoftext|> end\n'
CODES = ['a b', 'ab c</w>', 'b c', 'a a', 'aa b</w>', 'c c</w>', 'bc a']
VOCAB = [
  'a@@',
  'b@@',
  'c@@',
  'a',
  'b',
  'c',
  'abc',
  'aa@@',
  'bca@@',
  'é@@',
  'Books',
]
SUBWORDS = [
  '<pad>',
  '<EOS>',
  *'_\\u;0123456789abcN ,',
  'caf',
  'ab_',
  ', _',
  "'",
]


@functools.cache
def real(name):
  return tokenizers.load(need_shared(DATA / name))


def write_lines(path, lines):
  path.parent.mkdir(exist_ok=True)
  path.write_text('\n'.join(lines) + '\n', 'utf-8-sig', newline='\r\n')
  return path


@pytest.fixture(scope='module')
def files(tmp_path_factory):
  """A small vocabulary of each kind, saved as Windows would."""
  folder = tmp_path_factory.mktemp('vocabularies')
  write_lines(folder / 'ctrl' / 'codes', [f'{code} 1' for code in CODES])
  write_lines(folder / 'ctrl' / 'vocab', [f'{token} 1' for token in VOCAB])
  write_lines(folder / 'en.subword', [f"'{s}'" for s in SUBWORDS])
  tokens = [*(bytes([i]) for i in range(256)), b'ca', b'caf', b' caf']
  ranks = [f'{base64.b64encode(t).decode()} {i}' for i, t in enumerate(tokens)]
  write_lines(folder / 'cl100k_base.tiktoken', ranks)
  (folder / 'llama').mkdir()
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(TEXT.splitlines()),
    model_prefix=folder / 'llama' / 'tokenizer',
    vocab_size=400,
    model_type='bpe',
    byte_fallback=True,
    normalization_rule_name='identity',
    remove_extra_whitespaces=False,
    minloglevel=2,
  )
  return folder


@pytest.mark.parametrize(
  ('name', 'text'),
  [
    ('ctrl', 'abc aab\n\nbcab éa\n'),
    ('en.subword', MIXED),
    ('cl100k_base.tiktoken', MIXED),
    ('llama', MIXED),
    (DATA / 'ctrl', 'Books Café overhyped\n\nunbelievably so.\n'),
    (DATA / 'cpm', '今天\n\n天气 不错\nhello  world\n'),
    (DATA / 'trax' / 'en_8k.subword', MIXED),
  ],
  ids=lambda x: getattr(x, 'name', x)[:12],
)
def test_text_survives_storing_and_streaming(name, text, files, tmp_path):
  tokenizer = (
    tokenizers.load(files / name) if isinstance(name, str) else real(name)
  )
  (tmp_path / 'tokenizer.json').write_text(tokenizer.to_json())
  stored, ids = tokenizers.load(tmp_path), tokenizer.encode(text)
  assert stored.encode(text).tolist() == ids.tolist()
  assert (stored.end_token, stored.to_json()) == (
    tokenizer.end_token,
    tokenizer.to_json(),
  )
  assert stored.decode(ids) == text
  assert stored.decode(stored.encode('')) == ''
  detokenizer = tokenizers.Detokenizer(stored)
  pieces = [detokenizer.push([i]) for i in ids] + [detokenizer.push([], True)]
  assert ''.join(pieces) == text
  # A model may say anything.
  noise = np.random.default_rng(0).integers(stored.vocab_size, size=300)
  assert stored.decode(noise).encode()


def test_cpm_gives_the_published_ids():
  cpm = real('cpm')
  assert cpm.encode('今天天气不错').tolist() == [837, 259, 497, 788]
  assert cpm.encode('\n').tolist() == [8, 3]
  assert (cpm.vocab_size, cpm.end_token) == (30000, 7)
  assert real('cpm/chinese_vocab.model').to_json() == cpm.to_json()


def test_ctrl_gives_the_published_ids():
  ctrl = real('ctrl')
  ids = ctrl.encode(
    'Wikipedia Salesforce is unbelievably overhyped\n\U0001fae0'
  )
  assert ids.tolist() == [
    *(37583, 84106, 780, 8, 99759, 7618, 1894, 5881, 18909),
    *(246533, 246532),
  ]
  assert (ctrl.vocab_size, len(ctrl.control_codes)) == (246534, 55)
  built_in = tokenizers.CtrlTokenizer(ctrl.fields['tokens'], [])
  assert sorted(built_in.control_codes) == sorted(ctrl.control_codes)


def slow_ctrl(word):
  """Merges by rank, and undoes the merges that leave the vocabulary."""
  pairs = [tuple(code.split()) for code in CODES]
  symbols = [*word[:-1], word[-1] + '</w>']
  while ranked := [p for p in pairs if p in itertools.pairwise(symbols)]:
    i = list(itertools.pairwise(symbols)).index(ranked[0])
    symbols[i : i + 2] = [''.join(ranked[0])]
  while symbols:
    symbol = symbols.pop(0)
    token = symbol[:-4] if symbol.endswith('</w>') else symbol + '@@'
    parts = [pair for pair in pairs if ''.join(pair) == symbol]
    if token in VOCAB or not parts:
      yield VOCAB.index(token) if token in VOCAB else len(VOCAB) + 1
    else:
      symbols[:0] = parts[0]


def test_ctrl_matches_a_slow_statement_of_its_bpe(files, tmp_path):
  ctrl, rng = tokenizers.load(files / 'ctrl'), np.random.default_rng(0)
  words = [''.join(rng.choice([*'aaabbbccéz'], 1 + i % 9)) for i in range(500)]
  expected = [i for word in words for i in slow_ctrl(word)]
  assert ctrl.encode(' '.join(words)).tolist() == expected

  ids = {token: i for i, token in enumerate(ctrl.fields['tokens'])}
  (tmp_path / 'vocab.json').write_text(json.dumps(ids))
  write_lines(tmp_path / 'merges.txt', ['#version: 0.2', *CODES])
  assert tokenizers.load(tmp_path).to_json() == ctrl.to_json()


def test_a_ctrl_prompt_without_a_control_code_gets_a_warning(files):
  ctrl = tokenizers.load(files / 'ctrl')
  lm = jaxlm.load(IMPORTS / 'hf_ctrl' / 'checkpoint', tokenizer=ctrl)
  with pytest.warns(match='control code'):
    lm.generate(['abc'], 0)
  with warnings.catch_warnings(action='error'):
    assert lm.generate([[VOCAB.index('Books')]], 0) == [[]]


def test_subwords_and_sentencepiece_give_traxs_ids():
  expected = json.loads((IMPORTS.parent / 'trax' / 'subwords.json').read_text())
  subword = real('trax/en_8k.subword')
  assert {text: subword.encode(text).tolist() for text in expected} == expected
  pieces = sentencepiece.SentencePieceProcessor(
    str(DATA / 'trax/sentencepiece.model')
  )
  assert real('trax/sentencepiece.model').encode(
    TEXT
  ).tolist() == pieces.encode(TEXT)


def test_subwords_take_any_text(files):
  subword, rng = tokenizers.load(files / 'en.subword'), np.random.default_rng(0)
  for _ in range(300):
    text = ''.join(rng.choice([*'ab  _\\u;1,é\n\r😀'], rng.integers(12)))
    assert subword.decode(subword.encode(text)) == text


def test_tiktoken_keeps_its_encodings_pattern_and_special_tokens(files):
  named = tokenizers.load(files / 'cl100k_base.tiktoken')
  assert named.encode('a caf<|endoftext|>').tolist() == [97, 258, 100257]
  ranks = {bytes([i]): i for i in range(256)} | {b'a ': 256, b'ab': 257}
  encoding = tiktoken.Encoding(
    'own', pat_str=r'\w+|\W', mergeable_ranks=ranks, special_tokens={}
  )
  own = tokenizers.TiktokenTokenizer.from_encoding(encoding)
  assert own.encode('a ab').tolist() == [97, 32, 257]


def test_a_models_folder_begins_a_text_as_transformers_would(files, tmp_path):
  for file in (IMPORTS / 'llama_linear' / 'checkpoint').iterdir():
    (tmp_path / file.name).symlink_to(file)
  (tmp_path / 'tokenizer.model').symlink_to(files / 'llama' / 'tokenizer.model')
  bare = tokenizers.load(files / 'llama').encode('ab').tolist()
  found = jaxlm.importers.find(tmp_path).tokenizer
  assert found.encode('ab').tolist() == [1, *bare]
  given = jaxlm.importers.find(tmp_path, tokenizer=files / 'llama').tokenizer
  assert given.same_as(found)
  (tmp_path / 'added_tokens.json').write_text('{"<user>": 400}')
  with pytest.raises(ValueError, match="adds '<user>'"):
    jaxlm.load(tmp_path)

  model = library.Tokenizer(library.models.BPE({'a': 0, 'b': 1, '<s>': 2}, []))
  model.post_processor = library.processors.TemplateProcessing(
    single='<s> $A <s>', special_tokens=[('<s>', 2)]
  )
  model.save(str(tmp_path / 'tokenizer.json'))
  assert tokenizers.load(tmp_path).encode('b').tolist() == [1]
  (tmp_path / 'stored.json').write_text(
    jaxlm.importers.find(tmp_path).tokenizer.to_json()
  )
  stored = tokenizers.load(tmp_path / 'stored.json')
  assert (stored.encode('b').tolist(), stored.decode([2, 1])) == ([2, 1], 'b')


@pytest.mark.parametrize(
  'name', ['a.model', 'a.subword', 'a.tiktoken', 'a.json', 'vocab']
)
def test_a_file_that_is_no_tokenizer_is_named(name, tmp_path):
  with pytest.raises(ValueError, match=f'{name} is not a tokenizer'):
    tokenizers.load(write_lines(tmp_path / name, ['Some words.']))


def test_training_bpe(tmp_path):
  text, file = (
    write_lines(tmp_path / 'text', ['aaabdaaabac']),
    tmp_path / 'a' / 'vocab.json',
  )
  log = succeed(
    'tokenizer', 'train', text, '-o', file, '--special', '<end>'
  ).stderr
  assert 'only 260' in log  # 'aa', 'ab' and 'aaab' repeat.
  bpe = tokenizers.load(file)
  pieces = [bpe.decode([i]) for i in bpe.encode('aaabdaaabac<end>')]
  assert pieces == ['aaab', 'd', 'aaab', 'a', 'c', '<end>']
  assert bpe.decode(bpe.encode(MIXED)) == MIXED
  assert 'exists already' in refuse('tokenizer', 'train', text, '-o', file)
  assert 'from 256' in refuse(
    'tokenizer', 'train', text, '-o', tmp_path, '--vocab-size', 9
  )

  bpe = tokenizers.train_bpe([TEXT], 300)
  library.Tokenizer.from_str(bpe.to_json()).model.save(str(tmp_path))
  assert bpe.vocab_size == 300
  assert (
    tokenizers.load(tmp_path).encode(TEXT).tolist() == bpe.encode(TEXT).tolist()
  )

  config = {
    'added_tokens_decoder': {'300': {'content': '<user>', 'special': True}},
    'bos_token': '<user>',
    'add_bos_token': True,
    'add_prefix_space': True,
  }
  (tmp_path / 'tokenizer_config.json').write_text(json.dumps(config))
  opening = tokenizers.for_model(tokenizers.load(tmp_path), tmp_path)
  tokens = opening.encode('the<user>').tolist()
  assert tokens == [300, *bpe.encode(' the'), 300]
