"""An export for transformers keeps what its source said, or is refused."""

import functools
import json
import shutil

import pytest
from support import vocabularies
from support.arrays import assert_close, ids, ready
from support.commands import refuse, succeed
from support.corpora import TEXT
from support.exports import own_model
from support.paths import IMPORTS
from support.vocabularies import llama_with_weights, write_json
from support.zoo import TINY

import jaxlm
from jaxlm import export, hub, importers, models, tokenizers
from jaxlm import layers as tl
from jaxlm.core import tree

GPT2 = IMPORTS / 'hf_gpt2' / 'checkpoint'
AS_GPT2 = dict(positions='learned', norm=tl.LayerNorm, gated=False)


@pytest.fixture(scope='module')
def llama(tmp_path_factory):
  return llama_with_weights(tmp_path_factory.mktemp('llama'))


def read(folder, name='config.json'):
  return json.loads((folder / name).read_text())


def exported(source, folder, *options):
  succeed('export', source, folder, '--format', 'hf', *options)
  return folder


def assert_same_files(folder, source):
  for file in source.glob('*.json'):
    assert read(folder, file.name) == read(source, file.name)
  assert (folder / 'tokenizer.model').read_bytes() == vocabularies.llama_model()


def test_a_converted_model_exports_the_files_that_it_came_with(llama, tmp_path):
  importers.convert(llama, tmp_path / 'run')
  assert_same_files(exported(tmp_path / 'run', tmp_path / 'out'), llama)


@pytest.mark.slow
def test_so_does_a_fine_tuned_one(llama, tmp_path):
  (text := tmp_path / 'text').write_text(TEXT)
  # These tokens come with no chat template.
  whole = tokenizers.load(llama, with_start=True)
  config = {**whole.conventions.config}
  del config['chat_template']
  bare = whole.with_conventions(config=config)
  jaxlm.data.prepare(jaxlm.data.Source(text), tmp_path / 'data', bare)
  succeed(
    *('train', 'finetune.gin', '--init-from', llama, '--steps', 1),
    *('--data', tmp_path / 'data', '--output-dir', tmp_path / 'run'),
    *('-p', 'train.inputs=@prepared_inputs', '-p', 'train.eval_steps=1'),
    *('-p', 'prepared_inputs.length=16', '-p', 'prepared_inputs.batch_size=8'),
  )
  assert_same_files(exported(tmp_path / 'run', tmp_path / 'out'), llama)


def test_bindings_change_only_their_own_entries(llama, tmp_path):
  changes = 'DecoderLM.attention_dropout=0.5', 'DecoderLM.max_len=64'
  source = shutil.copytree(llama, tmp_path / 'source')
  rope = {'rope_type': 'default', 'rope_theta': 100.0}
  write_json(source / 'config.json', read(llama) | {'rope_parameters': rope})
  lm = jaxlm.load(source, bindings=changes)
  lm.end_tokens = [2, 7]
  export.save(lm, out := tmp_path / 'out', 'hf')
  ends = {'eos_token_id': [2, 7]}
  expected = read(llama) | ends | {'attention_dropout': 0.5, 'rope_theta': 100}
  expected['max_position_embeddings'] = 64
  assert read(out).items() >= expected.items()
  assert 'rope_parameters' not in read(out)
  name = 'generation_config.json'
  assert read(out, name) == read(llama, name) | ends


def test_a_model_without_a_tokenizer_keeps_its_config(tmp_path):
  source = shutil.copytree(GPT2, tmp_path / 'source')
  extras = {
    'n_ctx': 7,
    'resid_pdrop': 0.3,
    'bos_token_id': 3,
    'pad_token_id': 4,
  }
  write_json(source / 'config.json', read(source) | extras)
  assert read(exported(source, tmp_path / 'out')) == read(source)


def test_a_chat_template_in_a_file_of_its_own_is_kept(llama, tmp_path):
  source = shutil.copytree(llama, tmp_path / 'source')
  (source / 'chat_template.jinja').write_text('{{ é }}', 'utf-8')
  config = read(exported(source, tmp_path / 'out'), 'tokenizer_config.json')
  assert config['chat_template'] == '{{ é }}'


def test_our_own_model_states_its_dropout_and_context(tmp_path):
  # Its characters lack 'a', and the first is also the start token.
  lm = own_model(tokenizers.CharTokenizer('xyz'), dropout=0.2, **AS_GPT2)
  export.save(lm, tmp_path, 'hf')
  rates = {'embd_pdrop': 0.2, 'resid_pdrop': 0.2, 'attn_pdrop': 0}
  assert read(tmp_path).items() >= (rates | {'n_ctx': lm.max_len}).items()
  assert tokenizers.load(tmp_path, True).encode('xy').tolist() == [0, 0, 1]


def test_positions_that_were_never_trained_are_left_out(tmp_path):
  model_fn = functools.partial(
    models.DecoderLM, 50, n_layers=1, **TINY | AS_GPT2
  )
  model = ready(model_fn(mode='eval'), ids(1, 2))
  lm = jaxlm.LanguageModel(model_fn, model, trained_length=8)
  export.save(lm, tmp_path, 'hf')
  assert read(tmp_path)['n_positions'] == read(tmp_path)['n_ctx'] == 8
  tokens = ids(1, 7)
  logits = jaxlm.load(tmp_path).logits([[0, *tokens[0]]])
  assert_close(logits[:, 1:], lm.logits(tokens))


def test_convert_refuses_another_head_count(tmp_path):
  message = refuse(
    'convert',
    GPT2,
    tmp_path,
    '-p',
    'DecoderLM.n_heads=1',
    '-p',
    'DecoderLM.d_head=32',
    '-p',
    'DecoderLM.n_kv_heads=1',
  )
  assert 'n_heads was' in message


@pytest.mark.parametrize(
  ('binding', 'reason'),
  [
    ('CausalAttention.rotate_inputs=True', 'rotate_inputs=True'),
    ('ShiftRight.n_positions=2', 'ShiftRight'),
    ('CausalAttention.use_dconv=True', 'use_dconv=True'),
  ],
)
def test_a_setting_that_the_format_lacks_is_refused(binding, reason, tmp_path):
  with jaxlm.config.isolated():
    jaxlm.config.parse((), [binding])
    lm = own_model(None)
    with pytest.raises(ValueError, match=f'fits no family.*{reason}'):
      export.save(lm, tmp_path / 'out', 'hf')
  assert not list(tmp_path.iterdir())


def test_so_is_a_model_that_was_changed_after_it_was_built(tmp_path):
  def model_fn(mode):
    model = models.DecoderLM(50, n_layers=1, mode=mode, **TINY)
    wide = models.DecoderLM(50, n_layers=1, window=1000, mode=mode, **TINY)
    return tl.replace(model, 'block_0', lambda _: wide.sublayers[3])

  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), ids(1, 2)))
  with pytest.raises(ValueError, match='changed after it was built'):
    export.save(lm, tmp_path / 'out', 'hf')


def test_so_are_blocks_that_differ(tmp_path):
  narrow = functools.partial(tl.FeedForward, d_ff=8)
  model_fn = functools.partial(
    models.DecoderLM,
    50,
    n_layers=2,
    feed_forward=[tl.FeedForward, narrow],
    **TINY,
  )
  lm = jaxlm.LanguageModel(model_fn, ready(model_fn(mode='eval'), ids(1, 2)))
  with pytest.raises(
    ValueError, match=r'Llama cannot have feed_forward.d_ff=8'
  ):
    export.save(lm, tmp_path / 'out', 'hf')


def test_settings_that_gin_gave_to_the_layers_are_exported(tmp_path):
  with jaxlm.config.isolated():
    bindings = 'RMSNorm.epsilon=0.5', 'Rotary.base=70.0'
    jaxlm.config.parse((), [*bindings, 'DecoderLM.ff_activation=@a/Gelu'])
    lm = own_model(None)
  export.save(lm, tmp_path, 'hf')
  expected = {'rms_norm_eps': 0.5, 'rope_theta': 70, 'hidden_act': 'gelu'}
  assert read(tmp_path).items() >= expected.items()


def test_so_is_a_change_that_only_the_logits_show(tmp_path):
  def model_fn(mode):
    model = models.DecoderLM(50, n_layers=2, mode=mode, **TINY)
    tree.find(model, tl.Rotary)[1]._gain = 2.0
    return model

  lm = jaxlm.LanguageModel(model_fn, ready(model_fn('eval'), ids(1, 2)))
  with pytest.raises(ValueError, match='logits of the export differ'):
    export.save(lm, tmp_path / 'out', 'hf')
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize('command', ['export', 'convert'])
def test_a_url_is_refused_as_the_output(command, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  options = ['--format', 'hf'] * (command == 'export')
  assert 'local path' in refuse(command, GPT2, 'gs://bucket/x', *options)
  assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.pretrained
def test_transformers_and_gguf_see_what_they_saw_in_the_source(llama, tmp_path):
  # SmolLM2's tokenizer, with weights that are quicker to write than its own.
  smol = hub.download('HuggingFaceTB/SmolLM2-135M-Instruct', hub.SMALL_FILES)
  tiny = llama_with_weights(tmp_path / 'tiny')
  (tiny / 'tokenizer.model').unlink()
  for file in smol.glob('*token*.json'):
    shutil.copyfile(file, tiny / file.name)
  outs = [exported(x, tmp_path / f'{x.name}_out') for x in (llama, tiny)]
  texts = vocabularies.random_texts(100)
  seen = vocabularies.seen_by_peers([llama, tiny, *outs], texts)
  assert seen[2:] == seen[:2]
