"""Other frameworks' checkpoints, against what those frameworks gave."""

import argparse
import json
import shutil
import subprocess
import sys

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import torch_files
from support.arrays import assert_close, assert_same, floats
from support.commands import logged, refuse, succeed
from support.corpora import TEXT
from support.paths import GOLDEN, IMPORTS
from support.torch_files import save_ranks

import jaxlm
from jaxlm import importers, tokenizers
from jaxlm import layers as tl
from jaxlm.checkpoints import stored
from jaxlm.core import tree
from jaxlm.importers import hf, pretrained
from jaxlm.supervised import trainer_lib
from jaxlm.training import fine_tuning

CASES = sorted(path.parent.name for path in IMPORTS.glob('*/io.npz'))
GPT2, CPM = (
  IMPORTS / name / 'checkpoint' for name in ('hf_gpt2', 'megatron_v0_zip')
)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
  monkeypatch.setattr(stored, '_BLOCK', 1000)


def load(case, **options):
  heads = IMPORTS / case / 'n_heads.txt'
  n_heads = int(heads.read_text()) if heads.exists() else None
  return jaxlm.load(IMPORTS / case / 'checkpoint', n_heads, **options)


def weights(source, n_heads=None):
  found = importers.find(source, n_heads).read().weights
  return {name: x.read('float32') for name, x in found.items()}


@pytest.fixture
def gpt2(tmp_path):
  """A copy of the GPT-2 folder, with a function to change it."""

  def copy(tensors=lambda x: x, source=GPT2, **config):
    folder = shutil.copytree(source, tmp_path / 'model', dirs_exist_ok=True)
    file = folder / 'config.json'
    text = json.dumps(json.loads(file.read_text()) | config, indent=1)
    file.write_text(text, 'utf-8-sig', newline='\r\n')
    file = folder / 'model.safetensors'
    safetensors.numpy.save_file(
      tensors(safetensors.numpy.load_file(file)), file
    )
    return folder

  return copy


@pytest.mark.accelerator
@pytest.mark.parametrize('case', CASES)
def test_logits_match_in_eval_mode_and_step_by_step(case):
  lm, io = load(case), np.load(IMPORTS / case / 'io.npz')
  tokens = io['tokens']
  np.testing.assert_allclose(lm.logits(tokens), io['logits'], 0, 1e-4)
  step = tl.Accelerate(lm.model('predict'))
  step(0 * tokens[:, :1])
  logits = np.concatenate([step(t[:, None]) for t in tokens.T], axis=1)
  np.testing.assert_allclose(logits, io['logits'], 0, 1e-4)


@pytest.mark.accelerator
def test_weights_arrive_sharded_and_narrow():
  lm = load('llama3_sharded', mesh='fsdp=2,model=2', dtype='bfloat16')
  io, named = np.load(IMPORTS / 'llama3_sharded/io.npz'), tl.named(lm.model())
  kernel = named['block_1.FeedForward.up.kernel']
  assert kernel.dtype == jnp.bfloat16
  assert kernel.addressable_shards[0].data.shape == (12, 10)
  assert named['RMSNorm.scale'].dtype == jnp.float32
  assert {w.dtype.name for w in jax.tree.leaves(lm.model('train').weights)} == {
    'float32'
  }
  assert abs(lm.logits(io['tokens']) - io['logits']).mean() < 0.05


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != 'linux', reason='It reads /proc.')
@pytest.mark.parametrize(
  ('dtype', 'call'),
  [
    (
      'float32',
      "jaxlm.importers.convert(x, 'a'); gc.collect(); jaxlm.load('a')",
    ),
    ('bfloat16', "jaxlm.load(x, dtype='bfloat16')"),
  ],
)
def test_loading_takes_little_more_memory_than_the_model(dtype, call, tmp_path):
  # Two tensors are nearly all of it, and each is cast or transposed.
  config = dict(vocab_size=100_000, hidden_size=256, intermediate_size=64)
  config |= dict(model_type='llama', num_hidden_layers=1)
  llama = hf.FAMILIES['llama']
  shapes = pretrained.describe(llama.read(config)).weight_shapes()
  tensors = llama.names.write(shapes, lambda name: np.ones(shapes[name], 'f2'))
  tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
  (tmp_path / 'config.json').write_text(json.dumps(config))
  safetensors.numpy.save_file(tensors, tmp_path / 'model.safetensors')
  script = f"""
import gc, jaxlm
def peak():
  return int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
jaxlm.load({str(GPT2)!r})
before = peak()
x = {str(tmp_path)!r}
{call}
print(1024 * (peak() - before))
"""
  grown = int(
    subprocess.check_output([sys.executable, '-c', script], cwd=tmp_path)
  )
  size = sum(x.size for x in tensors.values()) * jnp.dtype(dtype).itemsize
  assert 0.9 * size < grown < 1.3 * size


# Hugging Face.


def test_older_and_headless_folders_give_the_same_weights(gpt2):
  def older(tensors):
    bare = {k.removeprefix('transformer.'): v for k, v in tensors.items()}
    return bare | {'h.0.attn.bias': np.ones((1, 1, 4, 4), bool)}

  assert_same(weights(gpt2(older)), weights(GPT2))

  tensors = safetensors.numpy.load_file(GPT2 / 'model.safetensors')
  tensors['lm_head.weight'] = tensors['transformer.wte.weight']
  index, folder = {name: f'{len(name) % 2}.bin' for name in tensors}, gpt2()
  for file in set(index.values()):
    shard = {k: v for k, v in tensors.items() if index[k] == file}
    torch_files.save(shard, folder / file, legacy=True)
  (folder / 'model.safetensors').unlink()
  text = json.dumps({'weight_map': index})
  (folder / 'pytorch_model.bin.index.json').write_text(text)
  assert_same(weights(folder), weights(GPT2))
  (folder / '1.bin').unlink()
  with pytest.raises(FileNotFoundError, match=r'lacks 1\.bin'):
    jaxlm.load(folder)


FUSED = 'transformer.h.1.attn.c_attn.weight'


@pytest.mark.parametrize(
  ('change', 'message'),
  [
    (lambda t: {k: t[k] for k in t if k != FUSED}, f'missing from .*{FUSED}'),
    (lambda t: t | {'score.weight': floats(2)}, 'no place for score.weight'),
    (lambda t: t | {FUSED: floats(96, 32)}, rf'{FUSED} has shape \(96, 32\)'),
    (lambda t: t | {FUSED: t[FUSED].astype('i1')}, f'{FUSED} .* of floats'),
    (
      lambda t: t | {'lm_head.weight': floats(96, 32)},
      'lm_head.weight differs',
    ),
  ],
)
def test_every_tensor_is_accounted_for(gpt2, change, message):
  with pytest.raises(ValueError, match=message):
    jaxlm.load(gpt2(change))


@pytest.mark.parametrize(
  ('case', 'config', 'message'),
  [
    ('hf_gpt2', {'scale_attn_weights': False}, 'scale_attn_weights=False'),
    ('hf_gpt2', {'activation_function': 'mish'}, "activation_function='mish'"),
    ('hf_gpt2', {'quantization_config': {'bits': 4}}, 'quantization_config'),
    ('hf_gpt2', {'model_type': 'bert'}, "model_type 'bert'"),
    ('hf_gpt2', {'n_head': '4\nimport os'}, 'n_head must be a count'),
    ('hf_gpt2', {'n_head': 5}, 'c_attn.weight has shape'),
    ('hf_gpt2', {'n_layer': 10**9}, 'too few tensors'),
    ('hf_gpt2', {'n_layer': 1}, 'no place for transformer.h.1'),
    ('hf_ctrl', {'layer_norm_epsilon': 0.1}, 'layer_norm_epsilon=0.1'),
    ('llama_linear', {'partial_rotary_factor': 0.5}, 'partial_rotary_factor'),
    ('llama_linear', {'rope_scaling': {'type': 'longrope'}}, 'longrope'),
    ('llama_linear', {'rope_scaling': {'type': 'yarn'}}, 'factor must be'),
    (
      'llama_linear',
      {'rope_scaling': {'type': 'yarn', 'factor': 2, 'beta_fast': 0}},
      'beta_fast must be',
    ),
    ('llama_linear', {'rope_parameters': {'full_attention': {}}}, 'full_att'),
    ('llama_linear', {'layer_types': ['sliding_attention']}, 'layer_types'),
    ('llama_linear', {'attention_chunk_size': 4}, 'attention_chunk_size'),
    ('hf_gpt2', {'transformers_weights': 'b.safetensors'}, 'transformers_w'),
  ],
)
def test_a_config_that_we_cannot_follow_is_named(gpt2, case, config, message):
  with pytest.raises(ValueError, match=message):
    jaxlm.load(gpt2(source=IMPORTS / case / 'checkpoint', **config))


def test_gpt2_takes_llamas_names_for_its_sizes(gpt2):
  aliased = importers.find(gpt2(num_attention_heads=1)).describe()
  assert aliased != importers.find(GPT2).describe()
  assert 'DecoderLM.n_heads = 1\n' in aliased


def test_the_older_form_of_rotary_scaling_means_the_same(gpt2):
  source = IMPORTS / 'llama_linear' / 'checkpoint'
  scaling = {'type': 'linear', 'factor': 3.0}
  folder = gpt2(
    source=source, rope_parameters=None, rope_scaling=scaling, rope_theta=50.0
  )
  assert importers.find(folder).describe() == importers.find(source).describe()


def test_dynamic_scaling_keeps_to_the_context_where_it_does_nothing(gpt2):
  scaling = {'type': 'dynamic', 'factor': 3.0}
  source = IMPORTS / 'llama_linear' / 'checkpoint'
  found = importers.find(gpt2(source=source, rope_scaling=scaling))
  rotary = tree.find(found.model_fn()('eval'), tl.Rotary)[0]
  x = floats(1, 9, 8)
  assert_same(rotary((x, x)), tl.Rotary(8)((x, x)))
  with pytest.raises(ValueError, match='at most 64'):
    found.model_fn(bindings=['DecoderLM.max_len=65'])('eval')


LINEAR = IMPORTS / 'llama_linear' / 'checkpoint'


def test_an_imported_models_settings_reach_no_other_layer(gpt2):
  found = importers.find(gpt2(source=LINEAR, rms_norm_eps=0.25))
  with jaxlm.config.isolated():
    model = found.parse((), ())('eval')
    assert tl.RMSNorm().weight_settings['epsilon'] == 1e-6
    assert (tl.Rotary(8).base, tl.Rotary(8).scaling) == (10000, None)
    assert tl.LinearScaling(2.0).factor == 2
  block = model.description.blocks[0]
  assert block.norm.keywords == {'epsilon': 0.25}
  assert block.mixer.keywords['rotary'].keywords['base'] == 50


@pytest.mark.parametrize('is_converted', [False, True])
def test_a_plain_binding_changes_an_imported_model(is_converted, tmp_path):
  source = tmp_path / 'run' if is_converted else LINEAR
  if is_converted:
    importers.convert(LINEAR, source)

  def rotary(*bindings):
    found = importers.find(source)
    found.model_settings(bindings=bindings)  # It refuses an unread binding.
    return tree.find(found.model_fn((), bindings)('eval'), tl.Rotary)[-1]

  assert rotary().scaling == tl.LinearScaling(3.0)
  assert rotary('LinearScaling.factor=5').scaling == tl.LinearScaling(5)
  assert rotary('jaxlm.layers.Rotary.scaling=None').scaling is None
  yarn = rotary(
    'Rotary.scaling=@YarnScaling()',
    'YarnScaling.factor=2',
    'DecoderLM.max_len=99',
  )
  assert (yarn.base, yarn.max_len) == (50, 99)
  assert yarn.scaling == tl.YarnScaling(2)
  with pytest.raises(ValueError, match=r'rotary_base was 50\.0 and is 9'):
    jaxlm.load(source, bindings='Rotary.base=9')


def test_an_experiments_binding_changes_only_a_model_that_it_lacks():
  found, binding = importers.find(LINEAR), 'Rotary.scaling=None'
  gin.parse_config(binding)
  overlay = fine_tuning.model_config(found, None)
  with jaxlm.config.using(jaxlm.config.frozen()):
    gin.parse_config(overlay)
    model = jaxlm.config.bound_model(overlay)(mode='eval')
  rotary = tree.find(model, tl.Rotary)[0]
  assert (rotary.base, rotary.scaling) == (50, None)
  gin.parse_config('train.model = @DecoderLM')
  with pytest.raises(ValueError, match=r'Rotary\.scaling has no effect'):
    fine_tuning.model_config(found, jaxlm.models.DecoderLM, [binding])


@pytest.mark.slow
def test_a_row_ends_at_the_models_end_tokens(gpt2):
  [free] = jaxlm.load(GPT2).generate([[5, 9]], 12, stop=())
  folder = gpt2()
  ends = json.dumps({'eos_token_id': [free[4], free[7], 50256]})
  (folder / 'generation_config.json').write_text(ends)
  lm = jaxlm.load(folder)
  assert lm.end_tokens == [free[4], free[7]]
  assert lm.generate([[5, 9]], 12) == [free[: free.index(free[4])]]


def test_a_mistyped_path_is_not_taken_for_an_id(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'runs').mkdir()
  for name in ('runs/typo', 'typo', './a/b', 'a/b/c'):
    assert 'There is no file or folder' in refuse('sample', name)
  assert 'not a run folder or a checkpoint' in refuse('sample', 'runs')


# Megatron.


def split(n_ranks, version, dtype, padding=0):
  """The golden GPT-2's tensors for each rank, as the format's rules say."""
  hf = safetensors.numpy.load_file(GPT2 / 'model.safetensors')
  hf = {k.removeprefix('transformer.'): v.astype(dtype) for k, v in hf.items()}
  table = np.concatenate([hf['wte.weight'], np.full((padding, 32), 9, dtype)])
  for rank in range(n_ranks):

    def part(x, axis, rank=rank):
      return np.split(x, n_ranks, axis)[rank]

    def fused(x):  # From [..., 3 * heads * features].
      heads = part(x.T.reshape(3, 4, 8, -1), 1)
      order = [(0, 1, 2, 3), (1, 2, 0, 3), (1, 0, 2, 3)][min(version, 2)]
      return heads.transpose(order).reshape(-1, *x.shape[:-1])

    tensors = {
      'word_embeddings.weight': part(table, 0),
      'position_embeddings.weight': hf['wpe.weight'],
    }
    for kind in ('weight', 'bias'):
      tensors[f'transformer.final_layernorm.{kind}'] = hf[f'ln_f.{kind}']
      columns = (lambda x: part(x.T, 1)) if kind == 'weight' else np.copy
      for i in range(2):
        tensors |= {
          f'transformer.layers.{i}.{name}.{kind}': f(hf[f'h.{i}.{old}.{kind}'])
          for name, old, f in (
            ('input_layernorm', 'ln_1', np.copy),
            ('attention.query_key_value', 'attn.c_attn', fused),
            ('attention.dense', 'attn.c_proj', columns),
            ('post_attention_layernorm', 'ln_2', np.copy),
            ('mlp.dense_h_to_4h', 'mlp.c_fc', lambda x: part(x.T, 0)),
            ('mlp.dense_4h_to_h', 'mlp.c_proj', columns),
          )
        }
    yield tensors


@pytest.mark.parametrize('n_ranks', [1, 2, 4])
@pytest.mark.parametrize('version', [0, 1, 2, 3])
def test_any_split_merges_to_the_whole(n_ranks, version, tmp_path):
  dtype = (jnp.bfloat16, 'float16', 'float32')[(n_ranks + version) % 3]
  save_ranks(tmp_path, split(n_ranks, version, dtype), version)
  whole = {k: v.astype(dtype).astype('f') for k, v in weights(GPT2).items()}
  assert_same(weights(tmp_path, 4), whole)


def test_the_later_layout_says_its_own_settings(tmp_path):
  def write(**options):
    args = argparse.Namespace(num_attention_heads=4, **options)
    for rank, tensors in enumerate(split(2, 2, 'float32')):
      model = {'embedding': {}, 'encoder': {}}
      for name, x in tensors.items():
        if name.startswith('transformer.'):
          name = name.replace('.attention.', '.self_attention.')
          model['encoder'][name.removeprefix('transformer.')] = x
        else:
          model['embedding'][name.removesuffix('.weight')] = {'weight': x}
      contents = {'model': {'language_model': model}, 'args': args}
      file = tmp_path / f'iter_0000100/mp_rank_0{rank}/model_optim_rng.pt'
      torch_files.save(contents | {'checkpoint_version': 3.0}, file)

  (tmp_path / 'latest_checkpointed_iteration.txt').write_bytes(b'100\r\n')
  write(layernorm_epsilon=0.5, bias_gelu_fusion=False)
  assert_same(weights(tmp_path), weights(GPT2))
  text = importers.find(tmp_path).describe()
  assert 'epsilon = 0.5' in text
  assert 'layers.Gelu' in text
  with pytest.raises(ValueError, match='it is not 2'):
    jaxlm.load(tmp_path, n_heads=2)
  write(num_layers=3)
  with pytest.raises(ValueError, match=r'missing from .*layers\.2'):
    jaxlm.load(tmp_path)
  write(apply_residual_connection_post_layernorm=True)
  with pytest.raises(ValueError, match='apply_residual_connection'):
    jaxlm.load(tmp_path)


def test_a_padded_vocabulary_ends_with_the_tokenizers(tmp_path):
  save_ranks(tmp_path, split(2, 0, 'float32', padding=32))
  tokenizer = tokenizers.CharTokenizer(''.join(map(chr, range(32, 128))))
  io = np.load(IMPORTS / 'hf_gpt2' / 'io.npz')
  lm = jaxlm.load(tmp_path, n_heads=4, tokenizer=tokenizer)
  assert_close(lm.logits(io['tokens']), io['logits'], 1e-4)

  save_ranks(tmp_path, split(2, 0, 'float32', padding=300))
  with pytest.warns(match='padding does not explain'):
    found = importers.find(tmp_path, 4, tokenizer)
  assert 'vocab_size = 396' in found.describe()


@pytest.mark.parametrize('rank', [0, 2, 3])
def test_a_missing_rank_is_named(rank, tmp_path):
  save_ranks(tmp_path, split(4, 0, 'float16'))
  (tmp_path / f'mp_rank_0{rank}_model_states.pt').unlink()
  with pytest.raises(ValueError, match=f'mp_rank_0{rank} is missing'):
    jaxlm.load(tmp_path, n_heads=4)


def test_ranks_must_agree(tmp_path):
  first, second = split(2, 0, 'float16')
  name = 'transformer.layers.1.mlp.dense_4h_to_h.bias'
  save_ranks(tmp_path, [first, second | {name: second[name][:5]}])
  with pytest.raises(ValueError, match=rf'{name} is float16\[5\] in .*rank_01'):
    jaxlm.load(tmp_path, n_heads=4)
  save_ranks(tmp_path, [first, second | {name: second[name] + 1}])
  with pytest.raises(ValueError, match=f'{name} differs between rank 0 and'):
    jaxlm.load(tmp_path, n_heads=4)
  del second[name]
  with pytest.raises(ValueError, match=f'missing from .*rank_01.*{name}'):
    jaxlm.load(save_ranks(tmp_path, [first, second]), n_heads=4)


@pytest.mark.parametrize(
  ('source', 'heads', 'message'),
  [
    (CPM, [], '--n-heads'),
    (IMPORTS / 'tf_ctrl' / 'checkpoint', [], '--n-heads'),
    (CPM, ['--n-heads', 5], 'does not divide'),
    (CPM, ['--n-heads', 1], '2 ranks cannot share'),
    (GPT2, ['--n-heads', 2], 'it is not 2'),
  ],
)
def test_the_head_count_is_never_guessed(source, heads, message):
  assert message in refuse('sample', source, '--prompt', '1', *heads)


def test_a_missing_extra_is_named(monkeypatch):
  monkeypatch.setitem(sys.modules, 'tensorflow', None)
  source = IMPORTS / 'tf_ctrl' / 'checkpoint'
  assert 'jaxlm[tensorflow]' in refuse('sample', source, '--n-heads', 4)


# Trax.


@pytest.mark.parametrize('name', ['ReformerLM', 'Transformer'])
def test_the_output_of_traxs_trainer_loads_and_converts(name, tmp_path):
  folder = GOLDEN / 'trainer_output' / name
  io, lm = np.load(folder / 'io.npz'), jaxlm.load(folder)
  source = io['tokens'][::-1] if lm.takes_source else None
  logits = lm.logits(io['tokens'], source)
  np.testing.assert_allclose(logits[:, :-1], io['logits'][:, 1:], 0, 1e-4)
  succeed('convert', folder, tmp_path)
  converted = jaxlm.load(tmp_path)
  shutil.rmtree(tmp_path)
  assert_same(converted.logits(io['tokens'], source), logits)
  assert_same(converted.model().weights, lm.model().weights)


def test_a_trax_folder_must_describe_a_model_that_we_have(tmp_path):
  assert 'nothing describes' in refuse('sample', GOLDEN / 'loop_output')
  shutil.copytree(GOLDEN / 'trainer_output/Transformer', tmp_path / 'trax')
  file = tmp_path / 'trax' / 'config.gin'
  text = file.read_text()
  for line, message in (
    ('train.model = @trax.models.HourglassLM', 'HourglassLM'),
    ('Transformer.ff_activation = @os.system', 'os.system'),
    ('Transformer.new_option = 1', 'new_option'),
  ):
    file.write_text(f'{text}\n{line}\n')
    assert message in refuse('sample', file.parent, '--prompt', '1')


# Converting and fine-tuning.


@pytest.fixture
def text(tmp_path):
  (tmp_path / 'text').write_text(TEXT)
  (tmp_path / 'chars.json').write_text(tokenizers.CharTokenizer(TEXT).to_json())
  return tmp_path / 'text'


@pytest.mark.slow
def test_convert_keeps_the_model_its_tokenizer_and_its_end(text, tmp_path):
  run, chars = tmp_path / 'new' / 'run', tmp_path / 'chars.json'
  succeed('convert', GPT2, run, '--tokenizer', chars)
  assert 'exists already' in refuse('convert', GPT2, run)
  lm, original = jaxlm.load(run), jaxlm.load(GPT2, tokenizer=chars)
  assert_same(lm.model().weights, original.model().weights)
  assert lm.end_tokens == [0]
  assert lm.generate(['the'], 9) == original.generate(['the'], 9)

  assert 'no effect' in refuse(
    'convert', GPT2, run.with_name('other'), '-p', 'MLP.flatten=True'
  )
  assert [path.name for path in run.parent.iterdir()] == ['run']

  command = (
    'train',
    'finetune.gin',
    '--text',
    text,
    '-p',
    'text_inputs.length=9',
  )
  settings = (run / 'config.gin').read_text()
  assert 'converted' in refuse(
    *command, '--init-from', run, '--output-dir', run
  )
  assert (run / 'config.gin').read_text() == settings
  trax = GOLDEN / 'trainer_output' / 'ReformerLM'
  command += '--init-from', trax, '--output-dir', tmp_path / 'tuned'
  assert 'has no tokenizer' in refuse(*command)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('config', 'case', 'heads'),
  [
    ('finetune.gin', 'megatron_v1_zip', ['--n-heads', 4]),
    ('quickstart.gin', 'hf_ctrl', []),
  ],
)
def test_fine_tuning_starts_from_the_source_and_resumes(
  config, case, heads, text, tmp_path
):
  source, run = (
    shutil.copytree(IMPORTS / case, tmp_path / 'source'),
    tmp_path / 'run',
  )
  command = ['train', config, '--text', text, '--output-dir', run, *heads]
  command += ['--init-from', source / 'checkpoint', '--mesh', 'fsdp=2']
  for binding in (
    'text_inputs.length=30',
    "train.compute_dtype='float32'",
    'train.sample_prompt=None',
    'cosine.n_warmup_steps=10000000',  # So the first step changes nothing.
    'cosine.n_steps=20000000',
    'DecoderLM.dropout=0.125',
  ):
    command += ['-p', binding]
  if config == 'finetune.gin':
    assert 'has no tokenizer' in refuse(*command)
  command += ['--tokenizer', tmp_path / 'chars.json']
  log = succeed(*command, '--steps', 1).stderr
  assert ('DecoderLM.n_heads' in log) == (config == 'quickstart.gin')
  assert 'DecoderLM.dropout = 0.125' in (run / 'config.gin').read_text()

  original = load(case, tokenizer=tmp_path / 'chars.json')
  scores = original.score([TEXT[i : i + 30] for i in range(1350, 1500, 30)])
  assert logged(run)[0]['loss'] == pytest.approx(-np.mean(scores), rel=1e-4)

  shutil.rmtree(source)
  assert 'resumed at step 1' in succeed(*command, '--steps', 2).stderr
  assert 'different experiment' in refuse(
    *command, '-p', 'DecoderLM.dropout=0.5'
  )
  assert_close(jaxlm.load(run).score(['the']), original.score(['the']), 1e-4)


@pytest.mark.slow
def test_fine_tuning_from_python_leaves_gin_as_it_was(text):
  inputs = jaxlm.data.text_inputs(text, 'char', batch_size=8, length=8)
  loop = trainer_lib.train(
    None,
    inputs=inputs,
    init_checkpoint=GPT2,
    steps=1,
    eval_steps=1,
    mesh='data=1',
  )
  assert tl.named(loop.model).keys() == weights(GPT2).keys()
  assert tl.LayerNorm().weight_settings['epsilon'] == 1e-6


def test_ctrl_without_one_of_its_tensors_is_refused(tmp_path):
  folder = shutil.copytree(IMPORTS / 'hf_ctrl' / 'checkpoint', tmp_path / 'a')
  tensors = safetensors.numpy.load_file(folder / 'model.safetensors')
  for name in ('lm_head.bias', 'transformer.h.1.multi_head_attention.Wk.bias'):
    assert name in tensors
    rest = {key: x for key, x in tensors.items() if key != name}
    safetensors.numpy.save_file(rest, folder / 'model.safetensors')
    with pytest.raises(ValueError, match=f'missing from .*{name}'):
      jaxlm.load(folder)
