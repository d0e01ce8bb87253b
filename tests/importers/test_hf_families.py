"""Each decoder family of transformers, in and out, against its recordings."""

import functools
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from support.arrays import assert_close, assert_same, floats, ids, ready
from support.commands import logged, succeed
from support.corpora import TEXT
from support.exports import logits_in_transformers
from support.paths import HF_FAMILIES as DATA
from support.sweeps import sweep
from support.vocabularies import seen_by_peers, write_json

import jaxlm
from jaxlm import export, importers, models, testing
from jaxlm import layers as tl
from jaxlm.checkpoints import stored
from jaxlm.importers import hf, huggingface
from jaxlm.tokenizers import CharTokenizer, train_bpe

CASES = sorted(path.parent.name for path in DATA.glob('*/io.npz'))
TYPES = [case for case in CASES if case in hf.FAMILIES]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
  monkeypatch.setattr(stored, '_BLOCK', 200)


def checkpoint(case):
  return DATA / case / 'checkpoint'


def config_of(folder):
  return json.loads((folder / 'config.json').read_text())


@pytest.fixture
def changed(tmp_path):
  """Copies a case, with other tensors or other entries in its config."""

  def copy(case, tensors=lambda x: x, without=(), **config):
    folder = shutil.copytree(checkpoint(case), tmp_path / 'model')
    config = config_of(folder) | config
    config = {key: config[key] for key in config if key not in without}
    (folder / 'config.json').write_text(json.dumps(config))
    arrays = {k: v.read('f') for k, v in huggingface._tensors(folder).items()}
    safetensors.numpy.save_file(tensors(arrays), folder / 'model.safetensors')
    return folder

  return copy


def weights(folder):
  found = importers.find(folder).read().weights
  return {name: x.read('float32') for name, x in found.items()}


@pytest.mark.accelerator
@pytest.mark.parametrize('case', sweep(CASES, 'deepseek_v3_stacked'))
def test_logits_match_whole_and_after_a_prefill(case):
  lm, io = jaxlm.load(checkpoint(case)), np.load(DATA / case / 'io.npz')
  tokens = io['tokens']
  np.testing.assert_allclose(lm.logits(tokens), io['logits'], 0, 1e-4)
  step = tl.Accelerate(lm.model('predict'))
  parts = [np.pad(tokens[:, :40], [(0, 0), (1, 0)]), *tokens.T[40:, :, None]]
  logits = np.concatenate([step(part) for part in parts], axis=1)[:, 1:]
  np.testing.assert_allclose(logits, io['logits'], 0, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize('case', TYPES)
def test_it_is_causal_and_packs(case):
  lm, tokens = jaxlm.load(checkpoint(case)), ids(2, 20)
  for check in (testing.assert_causal, testing.assert_isolates_documents):
    check(lm.model, tokens, weights=lm.model(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize('case', TYPES)
def test_beams_and_speculation_on_a_mesh_follow_the_logits(case):
  lm = jaxlm.load(checkpoint(case), mesh='model=2,expert=3')
  io, greedy = np.load(DATA / case / 'io.npz'), dict(temperature=0, stop=())
  np.testing.assert_allclose(lm.logits(io['tokens']), io['logits'], 0, 1e-4)
  prompt = [*io['tokens'][0, :5].tolist() * 2]
  [new] = lm.generate([prompt], 12, **greedy, draft='lookup')
  [[(best, score), _]] = lm.beam_search([prompt], 2, 12, stop=())
  rows = np.pad([prompt + new, prompt + best], [(0, 0), (0, 48)])
  log_probs = jax.nn.log_softmax(lm.logits(rows)[:, 9:21])
  assert log_probs[0].argmax(-1).tolist() == new
  assert_close(log_probs[1, np.arange(12), np.array(best)].sum(), score, 1e-4)


@pytest.mark.parametrize('case', sweep(TYPES, 'mamba2'))
def test_a_converted_model_exports_what_transformers_wrote(case, tmp_path):
  importers.convert(checkpoint(case), tmp_path / 'run')
  succeed('export', tmp_path / 'run', tmp_path / 'out', '--format', 'hf')
  theirs = config_of(checkpoint(case)) | {'dtype': 'float32'}
  assert config_of(tmp_path / 'out') == theirs
  originals = huggingface._tensors(checkpoint(case))
  assert_same(
    safetensors.numpy.load_file(tmp_path / 'out' / 'model.safetensors'),
    {name: originals[name].read('f') for name in sorted(originals)},
  )


def mixture(router=None, **settings):
  router = functools.partial(tl.Router, **router or {})
  return functools.partial(tl.MixtureOfExperts, router=router, **settings)


SIGMOID = dict(scores='sigmoid', n_groups=2, scale=1.5)
OWN = {
  'mistral': dict(window=5, n_heads=3, d_head=6),
  'qwen2': dict(window=[5, None]),
  'qwen3': dict(qk_norm=True, n_kv_heads=1),
  'gemma3_text': dict(
    qk_norm=True,
    output_norm=tl.RMSNorm,
    scale_embeddings=True,
    window=[5, None],
    ff_activation=tl.FastGelu,
  ),
  'gpt_neox': dict(
    norm=tl.LayerNorm,
    gated=False,
    residual='parallel',
    positions=functools.partial(tl.Rotary, fraction=0.5),
  ),
  'mixtral': dict(feed_forward=tl.MixtureOfExperts),
  'qwen3_moe': dict(
    qk_norm=True,
    feed_forward=[mixture({'normalize': False}, d_ff=4), tl.FeedForward],
  ),
  'deepseek_v3': dict(
    attention=tl.LatentAttention,
    feed_forward=[tl.FeedForward, mixture(SIGMOID, n_experts=6, d_shared=24)],
  ),
  'mamba2': dict(
    attention=functools.partial(tl.Mamba2, d_state=4, epsilon=1e-6),
    feed_forward=None,
    d_ff=None,
    n_heads=8,
    d_head=8,
  ),
  'qwen3_5_text': dict(
    qk_norm=True,
    attention=[
      tl.GatedDeltaNet,
      functools.partial(tl.CausalAttention, output_gate=True),
    ],
  ),
}


def own_model(**options):
  sizes = dict(d_model=16, d_ff=12, n_layers=2, n_heads=2, start_token=False)
  model_fn = functools.partial(models.DecoderLM, 31, **sizes | options)
  return jaxlm.LanguageModel(model_fn, ready(model_fn(mode='eval'), ids(1, 2)))


@pytest.mark.slow
def test_transformers_gives_the_logits_of_each_export(tmp_path):
  """Our own models get their configs from `write_config`, with no source."""
  lms = {f'own {name}': own_model(**OWN[name]) for name in OWN}
  for case in CASES:
    found = importers.find(checkpoint(case))
    is_multimodal = 'text_config' in config_of(checkpoint(case))
    lms[case] = jaxlm.LanguageModel(
      found.model_fn(),
      found.read(),
      hf_config=is_multimodal and found.hf_config,
    )
  tokens = np.load(DATA / 'mistral' / 'io.npz')['tokens']
  for name, lm in lms.items():
    export.save(lm, tmp_path / name, 'hf')
  types = [config_of(tmp_path / f'own {name}')['model_type'] for name in OWN]
  assert types == list(OWN)
  theirs = logits_in_transformers([tmp_path / name for name in lms], tokens)
  for (name, lm), logits in zip(lms.items(), theirs, strict=True):
    np.testing.assert_allclose(lm.logits(tokens), logits, 0, 1e-4, err_msg=name)


@pytest.mark.slow
def test_gin_bindings_of_a_mixture_reach_its_export(tmp_path):
  with jaxlm.config.isolated():
    bindings = 'MixtureOfExperts.n_experts=3', 'Router.balance_loss=0.5'
    jaxlm.config.parse((), bindings)
    lm = own_model(n_layers=1, feed_forward=tl.MixtureOfExperts)
  export.save(lm, tmp_path, 'hf')
  expected = {'num_local_experts': 3, 'router_aux_loss_coef': 0.5}
  assert config_of(tmp_path).items() >= expected.items()


@pytest.mark.slow
@pytest.mark.parametrize('case', ['deepseek_v3', 'qwen3_5', 'mamba2'])
def test_fine_tuning_learns_and_keeps_the_family(case, tmp_path):
  text, run = tmp_path / 'text.txt', tmp_path / 'run'
  text.write_text('a bad cab, a faded bead. ' * 400)
  letters = CharTokenizer(text.read_text())
  importers.convert(checkpoint(case), tmp_path / 'start', tokenizer=letters)
  succeed(
    *('train', 'finetune.gin', '--init-from', tmp_path / 'start'),
    *('--text', text, '--output-dir', run, '--mesh', 'data=1'),
    *('-p', 'steps=30', '-p', 'text_inputs.length=40'),
  )
  losses = [row['loss'] for row in logged(run)]
  assert losses[-1] < losses[0]
  succeed('export', run, tmp_path / 'out', '--format', 'hf')
  assert config_of(tmp_path / 'out')['model_type'].startswith(case)


OLDER_FORMS = {
  'gpt_neox': dict(rotary_pct=0.7, rotary_emb_base=50),
  'gemma3_text': dict(
    rope_theta=90.0,
    rope_local_base_freq=20.0,
    rope_scaling={'rope_type': 'linear', 'factor': 3.0},
    sliding_window_pattern=2,
  ),
  'qwen2': dict(rope_theta=50.0),
  'qwen3_5_text': dict(
    rope_theta=50.0, partial_rotary_factor=0.75, full_attention_interval=2
  ),
  'mamba2': dict(time_step_limit=[0.0, float('inf')]),
}


@pytest.mark.parametrize('case', OLDER_FORMS)
@pytest.mark.slow
def test_an_older_config_means_the_same(case, changed):
  newer = 'rope_parameters', 'layer_types'
  older = importers.find(changed(case, without=newer, **OLDER_FORMS[case]))
  assert older.describe() == importers.find(checkpoint(case)).describe()


@pytest.mark.slow
def test_binding_a_yarn_factor_is_as_editing_the_config(changed):
  rope = config_of(checkpoint('deepseek_v3'))['rope_parameters']
  edited = changed('deepseek_v3', rope_parameters=rope | {'factor': 8.0})
  bound = jaxlm.load(checkpoint('deepseek_v3'), bindings='YarnScaling.factor=8')
  assert_same(bound.logits(ids(1, 9)), jaxlm.load(edited).logits(ids(1, 9)))


def test_a_text_models_end_token_is_its_tokenizers_too(changed):
  inner = config_of(checkpoint('qwen3_5'))['text_config'] | {'eos_token_id': 7}
  folder = changed('qwen3_5', text_config=inner)
  (folder / 'tokenizer.json').write_text(train_bpe([TEXT], 260).definition)
  assert importers.find(folder).tokenizer.end_token == 7


@pytest.mark.slow
def test_only_qwens_tokenizer_is_exported_in_a_qwen2(tmp_path):
  lm = own_model(**OWN['qwen2'])
  lm = jaxlm.LanguageModel(lm.model, lm.model(), CharTokenizer('ab'))
  with pytest.raises(ValueError, match='as Qwen2Tokenizer does'):
    export.save(lm, tmp_path, 'hf')


@pytest.mark.slow
def test_qwens_text_is_split_as_in_transformers(changed, tmp_path):
  texts = ["Hello 2024, IT'S cafe\u0301  नमस्ते दुनिया!\r\n\n"]
  bpe, folders = train_bpe(texts * 3, 400, ['<|endoftext|>']), []
  for case in ('qwen2', 'qwen3', 'qwen3_5'):
    folders.append(changed(case).rename(tmp_path / case))
    named = 'GPT2Tokenizer' if case == 'qwen2' else 'Qwen2Tokenizer'
    write_json(
      folders[-1] / 'tokenizer_config.json', {'tokenizer_class': named}
    )
    bpe.pipeline.model.save(str(folders[-1]))  # vocab.json and merges.txt.
  (folders[-1] / 'tokenizer.json').write_text(bpe.definition)
  for folder, seen in zip(folders, seen_by_peers(folders, texts), strict=True):
    tokenizer = jaxlm.tokenizers.load(folder)
    assert [tokenizer.encode(text).tolist() for text in texts] == seen['ids']


def test_a_null_is_not_an_absent_key():
  def window(**config):
    return hf.FAMILIES['mistral'].read(config)['window']

  assert (window(), window(sliding_window=None)) == (4096, None)


@pytest.mark.parametrize(
  ('case', 'old', 'new'),
  [
    ('gemma3', 'language_model.model.', 'model.language_model.'),
    ('gpt_neox', 'embed_out.', 'lm_head.'),
    ('gpt_neox', 'gpt_neox.', ''),
    ('mamba2', 'embeddings.', 'embedding.'),
  ],
)
@pytest.mark.slow
def test_other_releases_names_give_the_same_weights(case, old, new, changed):
  folder = changed(case, lambda x: {k.replace(old, new): x[k] for k in x})
  assert_same(weights(folder), weights(checkpoint(case)))


@pytest.mark.parametrize(
  ('case', 'config', 'message'),
  [
    ('gemma3_text', {'final_logit_softcapping': 30}, 'final_logit_softcapping'),
    ('gemma3_text', {'use_bidirectional_attention': True}, 'use_bidirectional'),
    ('gemma3', {'quantization_config': {'bits': 4}}, 'quantization_config'),
    ('gemma3', {'text_config': []}, 'text_config must be an object'),
    ('mistral', {'layer_types': ['full_attention']}, 'layer_types'),
    ('qwen2', {'use_sliding_window': False}, "'sliding_attention' in layer_t"),
    ('qwen3', {'layer_types': ['full_attention']}, 'must be a list of 3'),
    ('qwen3', {'num_hidden_layers': 10**9}, 'number of layers is from'),
    ('qwen3_moe', {'num_local_experts': 10**9}, 'too few tensors'),
    ('qwen3_moe', {'mlp_only_layers': 1}, 'mlp_only_layers must be a list'),
    ('mixtral', {'num_experts_per_tok': 6}, 'top_k must be from 1 to 5'),
    ('deepseek_v3', {'scoring_func': 'softmax'}, 'scoring_func'),
    ('deepseek_v3', {'attention_bias': True}, 'attention_bias'),
    ('mamba2', {'time_step_limit': [0, 2]}, r'time_step_limit=\[0, 2\]'),
    ('mamba2', {'num_heads': 5}, r'num_heads \* head_dim'),
    ('qwen3_5_text', {'hidden_act': 'gelu'}, "hidden_act='gelu'"),
  ],
)
def test_an_option_that_we_lack_is_named(case, config, message, changed):
  with pytest.raises(ValueError, match=message):
    importers.find(changed(case, **config))


EXPERT = 'model.layers.2.block_sparse_moe.experts.3.w2.weight'


@pytest.mark.parametrize(
  ('change', 'message'),
  [
    (lambda t: {k: t[k] for k in t if k != EXPERT}, f'missing .*{EXPERT}'),
    (lambda t: t | {EXPERT: t[EXPERT].T.copy()}, f'{EXPERT} has shape'),
    (lambda t: t | {EXPERT.replace('3', '5'): floats(2)}, 'no place for'),
    (
      lambda t: t | {EXPERT.replace('block_sparse_moe', 'mlp'): t[EXPERT]},
      'under two names',
    ),
  ],
)
@pytest.mark.slow
def test_every_expert_is_accounted_for(change, message, changed):
  with pytest.raises(ValueError, match=message):
    importers.find(changed('mixtral', change))


@pytest.mark.slow
def test_an_installed_package_adds_a_family_to_the_commands(changed, tmp_path):
  (tmp_path / 'breeze.py').write_text(
    "from jaxlm.importers import hf\nFAMILY = hf.FAMILIES['mistral']\n"
  )
  (info := tmp_path / 'breeze-1.dist-info').mkdir()
  (info / 'METADATA').write_text('Name: breeze\nVersion: 1\n')
  (info / 'entry_points.txt').write_text(
    '[jaxlm.families]\nbreeze = breeze:FAMILY\n'
  )
  folder = changed('mistral', model_type='breeze')
  with pytest.raises(ValueError, match="model_type 'breeze'"):
    importers.find(folder)
  command = [sys.executable, '-m', 'jaxlm', 'convert', folder, 'run']
  subprocess.run(command, cwd=tmp_path, check=True)
  io = np.load(DATA / 'mistral' / 'io.npz')
  assert_close(
    jaxlm.load(tmp_path / 'run').logits(io['tokens']), io['logits'], 1e-4
  )
