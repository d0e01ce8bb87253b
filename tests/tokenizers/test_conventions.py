"""A model's start and end tokens and its settings stay with its tokenizer."""

import json

import numpy as np
import pytest
import sentencepiece
import tokenizers as library
from support import vocabularies
from support.commands import refuse, succeed
from support.corpora import TEXT
from support.paths import ROOT
from support.vocabularies import llama_folder, llama_with_weights, write_json

import jaxlm
from jaxlm import hub, importers, tokenizers
from jaxlm.checkpoints.runs import Run

START, END = 1, 2
FORMS = [('tokenizer.json',), ('tokenizer.model',)]


@pytest.fixture(scope='module')
def llama(tmp_path_factory):
  return llama_with_weights(tmp_path_factory.mktemp('llama'))


def plain(text):
  """SentencePiece's own ids, with a space before the text."""
  model = vocabularies.llama_model()
  return sentencepiece.SentencePieceProcessor(model_proto=model).encode(text)


def prepared(folder, tokenizer, lines):
  text = folder.with_suffix('.txt')
  text.write_text('\n'.join(lines))
  succeed(
    'data', 'prepare', text, '--lines', '--tokenizer', tokenizer, '-o', folder
  )
  return np.fromfile(folder / 'tokens.bin', '<u2').tolist()


def test_a_models_start_and_end_tokens_surround_each_document(llama, tmp_path):
  lines = ['Door 3 is shut.', 'the work']
  expected = [i for line in lines for i in (START, *plain(line), END)]
  importers.convert(llama, tmp_path / 'run')
  sources = llama, llama / 'tokenizer.json', tmp_path / 'run', tmp_path / '0'
  for i, source in enumerate(sources):
    assert prepared(tmp_path / str(i), source, lines) == expected


@pytest.mark.slow
def test_a_model_that_is_tuned_on_prepared_lines_stops(llama, tmp_path):
  lines = [f'Door {i % 10} is shut.' for i in range(600)]
  prepared(tmp_path / 'data', llama, lines)
  bindings = [
    'train.inputs=@prepared_inputs',
    'prepared_inputs.length=32',
    'prepared_inputs.batch_size=8',
    'train.eval_steps=1',
    'cosine.max_value=0.03',
  ]
  succeed(
    *('train', 'finetune.gin', '--init-from', llama, '--steps', 150),
    *('--data', tmp_path / 'data', '--output-dir', tmp_path / 'run'),
    *(word for binding in bindings for word in ('-p', binding)),
  )
  prompts = [f'Door {i}' for i in range(10)]
  ends = jaxlm.load(tmp_path / 'run').generate(prompts, 20, temperature=0)
  assert ends == [' is shut.'] * 10


def test_a_run_that_stored_no_conventions_still_gives_its_end(llama, tmp_path):
  importers.convert(llama, run := tmp_path / 'run')
  definition = vocabularies.llama_definition().to_str()
  stored = {'kind': 'huggingface', 'definition': definition, 'prefix': [START]}
  Run(run).write_tokenizer(json.dumps(stored))
  assert prepared(tmp_path / 'data', run, ['the']) == [
    START,
    *plain('the'),
    END,
  ]
  # It keeps the ids that it was trained on, which are not the source's.
  old = tokenizers.load(run)
  assert old.encode(' the').tolist() == [START, *plain(' the')]
  assert not old.same_as(importers.find(llama).tokenizer)
  assert jaxlm.load(run, tokenizer=llama).tokenizer.same_as(old)


@pytest.mark.parametrize(
  ('config', 'is_same'),
  [
    ({'chat_template': '{{ x }}', 'add_prefix_space': True}, True),
    ({'add_prefix_space': False}, False),
    ({'legacy': True}, False),
    ({'split_special_tokens': True}, False),
    ({'added_tokens_decoder': {2: {'content': '</s>', 'lstrip': True}}}, False),
  ],
)
def test_settings_that_change_ids_make_another_tokenizer(
  config, is_same, tmp_path
):
  usual = tokenizers.load(llama_folder(tmp_path / 'usual'))
  other = tokenizers.load(llama_folder(tmp_path / 'other', **config))
  assert (usual.same_as(other), other.same_as(usual)) == (is_same, is_same)


@pytest.mark.parametrize('space', [False, True])
def test_gpt2s_class_alone_makes_no_other_tokenizer(space):
  bare = tokenizers.train_bpe([TEXT], 300, ['<|endoftext|>'])
  config = {'tokenizer_class': 'GPT2Tokenizer', 'add_prefix_space': space}
  assert bare.same_as(bare.with_conventions(config=config)) != space


def test_data_with_other_settings_is_not_mixed(llama, tmp_path):
  (bare := tmp_path / 'bare.json').write_text(
    vocabularies.llama_definition().to_str()
  )
  folders = [tmp_path / 'old', tmp_path / 'new', tmp_path / 'again']
  for folder, source in zip(folders, (bare, llama, folders[1]), strict=True):
    prepared(folder, source, ['the work'] * 9)
  with pytest.raises(ValueError, match=r'vocabulary is the same.*Prepare one'):
    jaxlm.data.prepared_inputs(folders[:2], length=4)
  assert jaxlm.data.prepared_inputs(folders[1:], length=4).end_token == END


@pytest.mark.parametrize(
  ('ends', 'expected'), [(None, END), (5, 5), ([5, END], END), ([999], END)]
)
def test_the_models_end_token_comes_before_the_tokenizers(
  ends, expected, tmp_path
):
  write_json(llama_folder(tmp_path) / 'config.json', {'model_type': 'llama'})
  ids = {'eos_token_id': ends, 'bos_token_id': 7}
  write_json(tmp_path / 'generation_config.json', ids)
  tokenizer = tokenizers.load(tmp_path)
  assert (tokenizer.end_token, tokenizer.start_token) == (expected, 7)


@pytest.mark.parametrize('files', FORMS)
@pytest.mark.parametrize('kind', ['LlamaTokenizer', 'PreTrainedTokenizerFast'])
def test_a_text_that_spells_its_start_token_gets_no_second(
  files, kind, tmp_path
):
  llama_with_weights(tmp_path)
  config = (tmp_path / 'config.json').read_text()
  (tmp_path / 'tokenizer.json').unlink()
  llama_folder(tmp_path, files, tokenizer_class=kind, legacy=True)
  (tmp_path / 'config.json').write_text(config)
  tokenizer = importers.find(tmp_path).tokenizer
  expected = [START, *plain('[INST] Hi')]
  assert tokenizer.encode('<s>[INST] Hi').tolist() == expected
  assert tokenizer.encode('[INST] Hi').tolist() == expected


def test_an_ordinary_token_that_opens_each_text_is_not_taken_for_one():
  model = library.Tokenizer(library.models.BPE({'x': 0, 'y': 1}, []))
  tokenizer = tokenizers.HuggingFaceTokenizer(model.to_str(), [0])
  assert tokenizer.encode('xy').tolist() == [0, 0, 1]


def test_without_legacy_only_the_first_word_gets_a_space(llama, tmp_path):
  importers.convert(llama, tmp_path)
  unspaced = plain('\nwork')[2:]
  for tokenizer in (importers.find(x).tokenizer for x in (llama, tmp_path)):
    assert tokenizer.encode(' the work').tolist() == [START, *plain('the work')]
    assert tokenizer.encode('the</s>work').tolist() == [
      *(START, *plain('the'), END, *unspaced)
    ]


def test_an_added_token_must_have_the_id_that_it_is_listed_with(tmp_path):
  llama_folder(tmp_path, added_tokens_decoder={'405': {'content': '<user>'}})
  with pytest.raises(ValueError, match="'<user>' is listed as 405"):
    tokenizers.load(tmp_path)


@pytest.mark.parametrize('other', ['[1]', '// x\n{}', '{"model_type": "gpt2"}'])
def test_an_unrelated_config_leaves_a_named_file_alone(other, tmp_path):
  vocabularies.llama_definition().save(str(path := tmp_path / 'tokenizer.json'))
  (tmp_path / 'config.json').write_text(other)
  found = tokenizers.load(path, with_start=True)
  assert found.encode('the work').tolist() == plain('the work')
  write_json(tmp_path / 'tokenizer_config.json', vocabularies.LLAMA_CONFIG)
  assert tokenizers.load(path).end_token == END


def test_a_run_refuses_another_tokenizer(llama, tmp_path):
  importers.convert(llama, run := tmp_path / 'run')
  other = tmp_path / 'other.json'
  other.write_text(tokenizers.train_bpe([TEXT], 400).to_json())
  assert 'has its own tokenizer' in refuse('sample', run, '--tokenizer', other)
  own = jaxlm.load(run, tokenizer=llama).tokenizer
  assert own.encode('the').tolist() == [START, *plain('the')]


@pytest.mark.slow
def test_a_run_resumes_with_the_tokenizer_that_it_stored(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'text.txt').write_text(TEXT)
  (tmp_path / 'llama').mkdir()
  vocabularies.llama_definition().save('llama/tokenizer.json')
  train = 'train', ROOT / 'testdata/format_1/tiny.gin', '--output-dir', 'run'
  train += '-p', 'text_inputs.tokenizer="llama"', '--steps', 1
  succeed(*train)
  stored = (tmp_path / 'run/tokenizer.json').read_bytes()
  llama_folder(tmp_path / 'llama', add_prefix_space=False)
  assert not tokenizers.load('llama').same_as(tokenizers.load('run'))
  assert 'resumed at step 1' in succeed(*train[:-1], 2).stderr
  assert (tmp_path / 'run/tokenizer.json').read_bytes() == stored
  other = tokenizers.train_bpe([TEXT], 400).to_json()
  (tmp_path / 'llama/tokenizer.json').write_text(other)
  (tmp_path / 'llama/tokenizer_config.json').unlink()
  assert 'the tokenizer is another' in refuse(*train[:-1], 3)


def test_a_learned_tokenizer_is_not_written_to_a_url(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'text').write_text(TEXT)
  assert 'local path' in refuse('tokenizer', 'train', 'text', '-o', 'gs://b/t')
  assert [path.name for path in tmp_path.iterdir()] == ['text']


# Against transformers.


def variants(root):
  """Folders with each setting that changes ids."""
  user = {'content': '<user>', 'special': False, 'normalized': True}
  special = {
    str(i): {'content': text, 'special': True, 'normalized': False}
    for i, text in enumerate(['<unk>', '<s>', '</s>'])
  }
  stripping = special | {'2': special['2'] | {'lstrip': True, 'rstrip': True}}
  settings = [
    {},
    {'legacy': True},
    {'legacy': None, 'tokenizer_class': 'LlamaTokenizerFast'},
    {'add_prefix_space': False},
    {'add_bos_token': False},
    {'add_eos_token': True},
    {'split_special_tokens': True},
    {'added_tokens_decoder': special | {'400': user}},
    {'added_tokens_decoder': stripping},
    {'tokenizer_class': 'PreTrainedTokenizerFast', 'legacy': True},
  ]
  named = [{'pad_token': '<user>'}, {'additional_special_tokens': ['<user>']}]
  for i, config in enumerate(settings + named):
    yield llama_folder(root / f'json_{i}', **config)
  for i, config in enumerate(settings):
    yield llama_folder(root / f'model_{i}', FORMS[1], **config)

  folder = llama_folder(root / 'older')
  write_json(folder / 'special_tokens_map.json', {'pad_token': user})
  yield folder

  bpe = tokenizers.train_bpe([TEXT], 400, ['<|endoftext|>'])
  bpe = library.Tokenizer.from_str(bpe.to_json())
  for i, config in enumerate(
    [
      {},
      {'add_prefix_space': True},
      {'add_bos_token': True},
      {'pad_token': '<user>'},
      {'tokenizer_class': 'LlamaTokenizer', 'added_tokens_decoder': {}},
      {'tokenizer_class': 'PreTrainedTokenizerFast', 'add_prefix_space': True},
    ]
  ):
    for form in ('file', 'merges')[: 1 if 'tokenizer_class' in config else 2]:
      (folder := root / f'gpt2_{form}_{i}').mkdir()
      write_json(folder / 'config.json', {'model_type': 'gpt2'})
      write_json(folder / 'tokenizer_config.json', config)
      if form == 'file':
        bpe.save(str(folder / 'tokenizer.json'))
      else:
        bpe.model.save(str(folder))
      yield folder


def assert_ids_are_those_of_transformers(folders, tmp_path):
  texts, faults = vocabularies.random_texts(300), []
  seen = vocabularies.seen_by_peers(folders, texts)
  for folder, theirs in zip(folders, seen, strict=True):
    stored = tmp_path / 'stored.json'
    stored.write_text(tokenizers.load(folder, with_start=True).to_json())
    own = tokenizers.load(stored)
    # Neither a second start token nor an end token belongs in a prompt.
    prefix = [i for i in theirs['ids'][texts.index('')] if i != own.end_token]
    if theirs['ids'][texts.index('')] == [own.start_token]:
      prefix = [own.start_token]
    for text, ids in zip(texts, theirs['plain'], strict=True):
      expected = ids if ids[: len(prefix)] == prefix else prefix + ids
      if own.encode(text).tolist() != expected:
        faults.append((folder.name, text, own.encode(text).tolist(), expected))
        break
    if (own.vocab_size, own.end_token) != (theirs['size'], theirs['end']):
      faults.append(
        (
          folder.name,
          own.vocab_size,
          own.end_token,
          theirs['size'],
          theirs['end'],
        )
      )
  assert not faults, '\n'.join(map(str, faults))


@pytest.mark.slow
def test_each_setting_gives_the_ids_of_transformers(tmp_path):
  assert_ids_are_those_of_transformers(list(variants(tmp_path)), tmp_path)


@pytest.mark.slow
@pytest.mark.pretrained
def test_released_tokenizers_give_the_ids_of_transformers(tmp_path):
  names = (
    'openai-community/gpt2',
    'HuggingFaceTB/SmolLM2-135M-Instruct',
    'google-t5/t5-small',
  )
  folders = [hub.download(name, hub.SMALL_FILES) for name in names]
  assert_ids_are_those_of_transformers(folders, tmp_path)
  starts = [tokenizers.load(name).start_token for name in names]
  assert starts == [50256, 1, None]
