"""LoRA adapters to and from PEFT, against the library itself."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from support.commands import refuse, succeed
from support.exports import with_transformers
from support.paths import HF_FAMILIES, ROOT
from support.tuning import TOKENIZER, chat_model, says, write

import jaxlm
from jaxlm import export, hub, importers
from jaxlm.core import tree
from jaxlm.importers import adapters
from jaxlm.importers.source import Adapter

TOKENS = np.random.default_rng(0).integers(2, 30, (2, 12))
BASES = {x.parent.name: x for x in HF_FAMILIES.glob('*/checkpoint')} | {
  'gpt2': ROOT / 'testdata/imports/hf_gpt2/checkpoint',
  't5': ROOT / 'testdata/t5/relu/checkpoint',
  't5_gated': ROOT / 'testdata/t5/gated/checkpoint',
}
STACKS = ['experts.gate_up_proj', 'experts.down_proj']
ALL = {'target_modules': 'all-linear'}
# By name: a base, and the options of the adapter that PEFT makes for it.
IMPORTS = {
  'gpt2': (
    'gpt2',
    ALL | {'fan_in_fan_out': True, 'bias': 'all', 'modules_to_save': ['ln_f']},
  ),
  'tied': (
    'gpt2',
    {'modules_to_save': ['wte', 'lm_head'], 'ensure_weight_tying': True},
  ),
  'patterns': (
    'gpt_neox',
    {
      'target_modules': ['query_key_value', 'dense', 'embed_in', 'lm_head'],
      'use_rslora': True,
      'rank_pattern': {r'1\.attention\.dense': 5},
      'alpha_pattern': {'query_key_value': 3, 'dense': 11},
      'modules_to_save': ['input_layernorm'],
      'bias': 'lora_only',
    },
  ),
  'gemma3': ('gemma3', ALL | {'modules_to_save': ['norm']}),
  'qwen3_5': ('qwen3_5', ALL),
  'pickled': ('mamba2', {'target_modules': ['in_proj']}),
  't5': ('t5_gated', ALL),
  'mixtral': ('mixtral', ALL),
  'deepseek_v3': ('deepseek_v3', ALL),
  'one_stack': (
    'qwen3_moe',
    {'target_modules': [], 'target_parameters': STACKS[:1]},
  ),
}
BLOCKS = '*block_*'
# By name: a base, and for each adapter on it what is adapted and replaced.
EXPORTS = {
  'gpt2': ('gpt2', (BLOCKS, ['*.k.bias', '*.embedding', 'LayerNorm.*'])),
  'some': (
    'gpt_neox',
    (['block_1.*.[qv].*', 'head.*', 'Embedding.*'], ['block_0.*.k.kernel']),
  ),
  'gemma3': ('gemma3', (BLOCKS, ['*.scale'])),
  'qwen3_5': ('qwen3_5', (BLOCKS, ['*.log_rate', '*.k_conv.*'])),
  'mamba2': ('mamba2', (BLOCKS, [])),
  't5': ('t5_gated', ([BLOCKS, '*.embedding'], ['head.*', '*Bias*'])),
  'mixtral': ('mixtral', (BLOCKS, ['*.Router.*', 'block_0.*.Experts.up'])),
  'deepseek_v3': ('deepseek_v3', (BLOCKS, [])),
  'one_stack': ('qwen3_moe', ('*.Experts.up', [])),
  'chain': ('qwen2', (BLOCKS, ['*.q.kernel']), (BLOCKS, ['*.v.kernel'])),
}
SCRIPT = """
import json, sys, peft, torch, transformers
tokens, cases = map(json.loads, sys.argv[1:])
tokens = torch.tensor(tokens)
torch.manual_seed(0)
torch.set_grad_enabled(False)
def logits(base, folder, options):
  is_t5 = '/t5/' in base
  kind = 'AutoModelForSeq2SeqLM' if is_t5 else 'AutoModelForCausalLM'
  load = lambda: getattr(transformers, kind).from_pretrained(
    base, dtype='float32', experts_implementation='eager'
  )
  if options is not None:
    config = peft.LoraConfig(r=3, lora_alpha=5, **options)
    model = peft.get_peft_model(load(), config)
    for weight in model.parameters():
      if weight.requires_grad:
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, safe_serialization='pickled' not in folder)
  else:
    model = peft.PeftModel(load(), peft.PeftConfig.from_pretrained(folder))
    report = model.load_adapter(folder, 'default')
    assert not report.missing_keys + report.unexpected_keys, (folder, report)
  model = peft.PeftModel.from_pretrained(load(), folder)
  opened = torch.nn.functional.pad(tokens, (1, 0))
  inputs = {'decoder_input_ids': opened} if is_t5 else {}
  found = model(input_ids=tokens, use_cache=False, **inputs).logits
  return found[:, int(is_t5):].tolist()
print(json.dumps({case[1]: logits(*case) for case in cases}))
"""


def logits(source):
  lm = jaxlm.LanguageModel(source.model_fn(), source.read())
  return lm.logits(TOKENS, TOKENS if lm.takes_source else None)


def adapted(base, name, pattern, replaced, seed):
  """As a run with random factors would be, without the time to train one."""
  rng, weights = np.random.default_rng(seed), {}

  def noise(*shape):
    return rng.normal(0, 0.1, shape).astype('float32')

  for key, w in base.read().weights.items():
    if tree.matches(key, replaced):
      weights[key] = adapters.narrowed(w, None) + noise(*w.shape)
    is_fixed = any(x in key for x in ('_conv', 'Router', 'Bias'))
    if len(w.shape) > 1 and tree.matches(key, pattern) and not is_fixed:
      weights[f'{key}.lora_a'] = noise(*w.shape[:-1], 2)
      weights[f'{key}.lora_b'] = noise(*w.shape[:-2], 2, w.shape[-1])
  adapter = Adapter(base, name, weights, 1.5 + seed)
  saved = base.read()._replace(weights=adapters.merged(adapter))
  return dataclasses.replace(base, read=lambda: saved, adapter=lambda: adapter)


def merged(source):
  weights = source.read().weights
  return {key: adapters.narrowed(w, None) for key, w in weights.items()}


def assert_same_weights(ours, theirs):
  close = functools.partial(np.testing.assert_allclose, atol=1e-6)
  jax.tree.map(close, merged(ours), merged(theirs))


def train(folder, base, run, *bindings):
  chats = [{'messages': says(f'{n}', f'{n % 7}')} for n in range(40)]
  settings = 'chat_inputs.length=32', 'cosine.max_value=0.02', *bindings
  succeed(
    *('train', 'sft.gin', 'lora.gin', '--init-from', base, '--steps', 2),
    *('--data', write(folder / 'chats.jsonl', chats), '--output-dir', run),
    *('--mesh', 'data=1'),
    *(word for binding in settings for word in ('-p', binding)),
  )


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
  return tmp_path_factory.mktemp('peft')


@pytest.fixture(scope='module')
def run(folder):
  """A trained adapter whose base is a run, exported together with that."""
  model = chat_model(mode='eval')
  model.init(jaxlm.shapes.one_token(1), jax.random.PRNGKey(0))
  lm = jaxlm.LanguageModel(chat_model, model, TOKENIZER)
  export.save(lm, folder / 'first', 'hf')
  source = dataclasses.replace(importers.find(folder / 'first'), hf_config={})
  importers.run_folder.write(source, folder / 'base')
  train(folder, folder / 'base', folder / 'run', "train.trainable='head'")
  with pytest.warns(UserWarning, match='Export that too'):
    export.save_adapter(folder / 'run', folder / 'out_run')
  succeed('export', folder / 'base', folder / 'hf', '--format', 'hf')
  return folder / 'run'


@pytest.fixture(scope='module')
def sources(folder):
  found = {}
  for name, (base, *chain) in EXPORTS.items():
    source = importers.find(BASES[base])
    for seed, changes in enumerate(chain):
      source = adapted(source, str(BASES[base]), *changes, seed)
    (folder / f'out_{name}').mkdir()
    export.peft_adapter.write(source, folder / f'out_{name}', ())
    found[name] = source
  return found


@pytest.fixture(scope='module')
def in_peft(folder, sources, run):
  cases = [
    (BASES[x], f'in_{k}', options) for k, (x, options) in IMPORTS.items()
  ]
  cases += [(BASES[x], f'out_{k}', None) for k, (x, *_) in EXPORTS.items()]
  cases += [(folder / 'hf', 'out_run', None)]
  listed = [(str(x), str(folder / k), options) for x, k, options in cases]
  found = with_transformers(SCRIPT, *map(json.dumps, (TOKENS.tolist(), listed)))
  return lambda name: found[str(folder / name)]


@pytest.mark.slow
@pytest.mark.parametrize('name', IMPORTS)
def test_an_import_has_the_logits_of_peft(name, folder, in_peft):
  ours = logits(importers.find(folder / f'in_{name}'))
  np.testing.assert_allclose(ours, in_peft(f'in_{name}'), 0, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize('name', EXPORTS)
def test_an_export_has_our_logits_in_peft(name, folder, sources, in_peft):
  ours = logits(sources[name])
  np.testing.assert_allclose(ours, in_peft(f'out_{name}'), 0, 1e-4)
  assert_same_weights(importers.find(folder / f'out_{name}'), sources[name])


@pytest.mark.slow
def test_a_run_on_a_run_fits_the_export_of_its_base(folder, run, in_peft):
  ours = jaxlm.load(run).logits(TOKENS)
  np.testing.assert_allclose(ours, in_peft('out_run'), 0, 1e-4)
  out = folder / 'out_run'
  assert 'names no base' in refuse('sample', out)
  assert 'did not come' in refuse('sample', out, '--base', folder / 'base')
  back = jaxlm.load(out, base=folder / 'hf')
  assert_same_weights(
    importers.find(out, base=folder / 'hf'), importers.find(run)
  )
  messages = says('1', '2')
  np.testing.assert_equal(
    back.chat_tokens(messages), jaxlm.load(run).chat_tokens(messages)
  )


Q = 'model.layers.0.self_attn.q_proj'


@pytest.fixture
def adapter(tmp_path):
  """Writes an adapter on one matrix, with other tensors or options."""

  def make(tensors=None, base='qwen2', **options):
    weights = importers.find(BASES[base]).read().weights
    rows, columns = weights['block_0.CausalAttention.q.kernel'].shape
    shapes = {
      f'{Q}.lora_A.weight': (2, rows),
      f'{Q}.lora_B.weight': (columns, 2),
    } | (tensors or {})
    path = tmp_path / 'adapter'
    path.mkdir()
    safetensors.numpy.save_file(
      {
        f'base_model.model.{name}': np.full(shape, 0.5, 'float32')
        for name, shape in shapes.items()
        if shape
      },
      path / 'adapter_model.safetensors',
    )
    config = {'peft_type': 'LORA', 'r': 2} | options
    config.setdefault('base_model_name_or_path', str(BASES[base]))
    (path / 'adapter_config.json').write_text(json.dumps(config))
    return path

  return make


@pytest.mark.parametrize(
  'options',
  [
    {'use_dora': True},
    {'peft_type': 'IA3'},
    {'task_type': 'SEQ_CLS'},
    {'init_lora_weights': 'pissa_niter_4'},
    {'layer_replication': [[0, 2], [1, 2]]},
    {'alora_invocation_tokens': [1]},
    {'from_a_later_version': 1},
    {'revision': 'step1000'},
    {'lora_alpha': 'eight'},
  ],
  ids=lambda options: next(iter(options)),
)
def test_an_option_that_is_not_implemented_is_named(options, adapter):
  with pytest.raises(ValueError, match=next(iter(options))):
    importers.find(adapter(**options))


def pair(module, rows=4, columns=4):
  names = f'{module}.lora_A.weight', f'{module}.lora_B.weight'
  return dict(zip(names, [(2, rows), (columns, 2)], strict=True))


@pytest.mark.parametrize(
  ('tensors', 'options', 'complaint'),
  [
    ({f'{Q}.lora_B.weight': None}, {}, 'q_proj has only one'),
    ({}, {'r': 4}, 'gives it rank 4'),
    (pair(Q), {}, 'q_proj.weight have shapes'),
    (pair('model.other'), {}, 'model.other.weight.* lacks'),
    ({f'{Q}.lora_magnitude_vector': (4,)}, {}, 'no place for.*magnitude'),
    ({'model.norm.weight': (3,)}, {}, 'norm.weight has shape'),
    (pair('lm_head'), {'base': 'gemma3_text'}, 'adapts lm_head.weight, which'),
    (
      {'lm_head.weight': (4, 4)},
      {'base': 'gemma3_text', 'modules_to_save': ['lm_head']},
      'the base ties them',
    ),
    (
      pair('model.layers.0.mlp.experts.0.w1'),
      {'base': 'mixtral'},
      'missing.*experts.1.w1',
    ),
  ],
)
def test_a_tensor_that_does_not_fit_is_named(
  tensors, options, complaint, adapter
):
  with pytest.raises(ValueError, match=complaint):
    importers.find(adapter(tensors, **options))


def test_each_expert_may_have_a_module_as_in_transformers_4(adapter):
  name = 'block_0.MixtureOfExperts.Experts.up'
  base = merged(importers.find(BASES['mixtral']))
  n_experts, *shape = base[name].shape
  tensors = {}
  for i in range(n_experts):
    tensors |= pair(f'model.layers.0.block_sparse_moe.experts.{i}.w3', *shape)
  ours = merged(importers.find(adapter(tensors, 'mixtral', lora_alpha=4)))
  np.testing.assert_allclose(ours[name], base[name] + 1, atol=1e-6)


def test_ids_are_downloaded_even_if_the_base_has_no_owner(
  adapter, monkeypatch, tmp_path
):
  path = adapter(base_model_name_or_path='tiny')
  folders = {'owner/adapter': path, 'tiny': BASES['qwen2']}
  monkeypatch.setattr(hub, 'download', lambda name, *_: folders[name])
  export.save_adapter('owner/adapter', tmp_path / 'out')
  assert importers.find(tmp_path / 'out').adapter().base_name == 'tiny'
  assert_same_weights(importers.find(tmp_path / 'out'), importers.find(path))


def test_the_tokenizer_of_an_adapter_comes_first(adapter, tmp_path):
  base = shutil.copytree(BASES['qwen2'], tmp_path / 'base')
  export.tokenizer.write(jaxlm.tokenizers.load('byte'), base)
  path = adapter()
  assert importers.find(path, base=base).tokenizer.vocab_size == 256
  export.tokenizer.write(TOKENIZER, path)
  assert importers.find(path, base=base).tokenizer.vocab_size == 258


def test_an_export_refuses_what_it_would_lose(adapter, tmp_path):
  path, rest = adapter(), (tmp_path / 'out', '--format', 'peft')
  assert 'holds no adapter' in refuse('export', BASES['qwen2'], *rest)
  for option, value in [
    ('--max-len', 8),
    ('--dtype', 'bfloat16'),
    ('--quantize', 'int8'),
    ('-p', 'DecoderLM.max_len=8'),
  ]:
    line = refuse('export', path, *rest, option, value)
    assert f'{option} has no effect' in line
  source = importers.find(path)
  for binding, complaint in [
    ('DecoderLM.n_layers = 1', 'another num_hidden_layers'),
    ('DecoderLM.scale_embeddings = True', 'fits no family'),
  ]:
    text = f'{source.describe()}\n{binding}'
    changed = dataclasses.replace(source, describe=lambda text=text: text)
    with pytest.raises(ValueError, match=complaint):
      export.peft_adapter.write(changed, tmp_path, ())
  succeed('export', path, *rest)
