"""Faults that users of similar libraries report, where no other test looks."""

import functools
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import gin
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import test_hosts
from helpers import (
  IMPORTS,
  ROOT,
  TINY,
  assert_same,
  floats,
  ids,
  lm_batches,
  ready,
)
from test_cli import logged, refuse, stored, succeed
from test_decoding import kept, language_model
from test_docs import BLOCK
from test_efficient_attention import buckets_of, dense, spread
from test_equivalence import MODELS, reformer_lm
from test_imports import save_ranks
from test_loop import contents
from test_pipelines import DOCUMENTS, prepared

import jaxlm
from jaxlm import config, data, models, optimizers, tokenizers
from jaxlm import layers as tl
from jaxlm.decoding import Sampling, sampling
from jaxlm.layers import choices, patterns
from jaxlm.supervised import trainer_lib, training

slow = pytest.mark.slow
LOSS = tl.WeightedCategoryCrossEntropy
KEY = jax.random.PRNGKey(0)
CONFIG = """
include 'quickstart.gin'
context = 16
text_inputs.path = 'text'
text_inputs.batch_size = 4
DecoderLM:
  d_model = 16
  d_ff = 16
  n_layers = 1
  dropout = 0.1
train.optimizer = @Adam
train.compute_dtype = 'float32'
train.mesh = 'data=1'
train.eval_frequency = 2
train.eval_steps = None
train.sample_prompt = None
"""


def assert_within(actual, expected, bound=1e-5):
  """With no relative part, which would widen the bound."""
  np.testing.assert_allclose(actual, expected, 0, bound, equal_nan=False)


def first(outputs):
  return np.asarray(jax.tree.leaves(outputs)[0])


@pytest.fixture
def folder(tmp_path, monkeypatch):
  """The working directory, with a config and a text of 7 steps an epoch."""
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'tiny.gin').write_text(CONFIG)
  (tmp_path / 'text').write_text(''.join(map(chr, 97 + ids(520))))
  return tmp_path


def train(run, steps):
  return ['train', 'tiny.gin', '--output-dir', run, '--steps', str(steps)]


def watch_steps(monkeypatch):
  """Gives a list that gets each training step's trainer, batch and controls."""
  steps, start = [], optimizers.Trainer.start_step

  def record(self, batch, rng, step, controls, *args, **kwargs):
    steps.append((self, batch, dict(controls)))
    return start(self, batch, rng, step, controls, *args, **kwargs)

  monkeypatch.setattr(optimizers.Trainer, 'start_step', record)
  return steps


# Decoding.


@slow
@pytest.mark.parametrize(
  'name',
  [
    *('TransformerLM', 'TransformerDecoder', 'Transformer', 'modern'),
    *('ConfigurableTransformerLM', 'sparse Transformer', 'LSH', 'Reformer'),
    *('Terraformer', 'RNNLM', 'GRULM'),
  ],
)
def test_a_model_trained_at_one_batch_size_decodes_at_others(name, tmp_path):
  model = MODELS[name](mode='train')

  def inputs(target):
    return (1 + ids(len(target), 5), target) if model.n_in > 1 else target

  x = ids(4, 10)
  batch = inputs(x) if model.n_in > 1 else (x, x)
  batches = itertools.repeat((*batch, np.ones(x.shape, np.float32)))
  task = training.TrainTask(batches, LOSS(), optimizers.Adam(0.01), None, 2)
  training.Loop(model, task, output_dir=tmp_path, n_devices=1).run(2)

  whole = MODELS[name](mode='eval')
  whole.weights = model.weights
  target = ids(8, 10, seed=1)
  sources = jax.tree.leaves(inputs(target))[:-1]

  def rows(n, tokens):
    return (sources[0][:n], tokens[:n]) if sources else tokens[:n]

  expected = first(tl.Accelerate(whole)(rows(8, target)))
  shift = len(tl.tree.find(whole, tl.ShiftRight))  # A bare decoder has none.
  fed = np.pad(target, [(0, 0), (shift, 0)])
  for n in (1, 3, 8):
    decoder = MODELS[name](mode='predict')
    decoder.init_from_file(tmp_path, weights_only=True)
    step = tl.Accelerate(decoder)
    logits = [first(step(rows(n, fed[:, t : t + 1]))) for t in range(10)]
    assert_within(np.concatenate(logits, 1), expected[:n])


@slow
def test_every_score_of_an_exhaustive_beam_search_is_that_of_eval_mode():
  model_fn = functools.partial(models.TransformerLM, 4, n_layers=1, **TINY)
  model = ready(model_fn(mode='eval'), ids(1, 2, vocab_size=4))
  [beams] = jaxlm.LanguageModel(model_fn, model).beam_search([[2]], 256, 4)
  rows = np.array([[2, *beam.output] for beam in beams])
  assert len(np.unique(rows, axis=0)) == 256
  log_probs = np.asarray(jax.nn.log_softmax(tl.Accelerate(model)(rows)))
  picked = np.take_along_axis(log_probs, rows[..., None], 2)[:, 1:, 0]
  assert_within([beam.log_prob for beam in beams], picked.sum(1))


@slow
@pytest.mark.parametrize('name', ['modern', 'like GPT-2', 'LSH'])
def test_prompts_that_hold_the_padding_id_or_the_end_token(name):
  model = language_model(name).model()
  lm = jaxlm.LanguageModel(MODELS[name], model, end_tokens=[1])
  prompts = [[4], [3, 0, 0, 7, 0], [*range(2, 10), 1, *range(2, 9), 1]]

  def distributions(prompts):
    results = lm.generate(prompts, 4, temperature=0, ban=[1], logprobs=12)
    return [[[t.top[i] for i in range(12)] for t in ts] for _, ts in results]

  together = np.array(distributions(prompts))
  assert together.shape == (3, 4, 12)
  assert_within(together, [distributions([prompt])[0] for prompt in prompts])


@slow
def test_sampled_log_probabilities_are_those_of_the_training_loss():
  model_fn = functools.partial(MODELS['modern'], max_len=80)
  model = ready(model_fn(mode='train'), ids(1, 2))
  [(output, tokens)] = jaxlm.LanguageModel(model_fn, model).generate(
    [[3]], 64, temperature=0.7, logprobs=0
  )
  row, loss = np.array([[3, *output]]), tl.Accelerate([model, LOSS()])
  alone = np.eye(65, dtype=np.float32)[1:, None]
  losses = [loss((row, row, weights)) for weights in alone]
  assert_within([-token.log_prob for token in tokens], losses)


RINGS = {
  'window': functools.partial(tl.CausalAttention, 8, 2, window=8),
  'chunks': functools.partial(
    tl.SelfAttention, 2, 4, 4, causal=True, chunk_len=8, n_chunks_before=1
  ),
  'LSH': functools.partial(
    tl.LSHSelfAttention, 2, 4, 4, causal=True, chunk_len=8, n_buckets=4
  ),
}


@slow
@pytest.mark.parametrize('kind', RINGS)
def test_prefills_around_a_chunk_of_eight(kind):
  x = floats(2, 45, 8)
  whole = ready(RINGS[kind](mode='eval'), x)
  expected = tl.Accelerate(whole)(x)
  step = tl.Accelerate(RINGS[kind](mode='predict'))
  step.weights = whole.weights
  fresh = step.state
  for pieces in ([7], [8], [9], [25], [1, 6], [7, 1], [1, 8], [9, 7, 9]):
    step.state, n = fresh, sum(pieces) + 20
    parts = np.split(x[:, :n], np.cumsum(pieces + [1] * 19), axis=1)
    assert_within(np.concatenate([*map(step, parts)], 1), expected[:, :n])


def test_temperature_zero_alone_and_with_other_extremes():
  p = [1 / 8, 1 / 2, 1 / 8, 1 / 4]
  choose, keys = jax.jit(sampling.choose), np.uint32([[1, 2]])
  for top_k, top_p in itertools.product([0, 99], [0, 1]):
    settings = dict(temperature=0, top_k=top_k, top_p=top_p)
    assert kept(p, **settings)[0, 1]  # It also refuses NaN.
    assert choose(np.log([p]), keys, Sampling(**settings).checked()) == 1


@pytest.mark.parametrize('offset', [-10, 0, 10])
def test_a_penalty_never_favours_a_seen_token(offset):
  logits, seen = floats(50) + offset, np.arange(50) % 3 == 0

  def log_odds(x):
    return np.subtract.outer(np.asarray(x)[seen], np.asarray(x)[~seen])

  penalised = sampling.penalise(logits, seen, 1.2)
  assert (log_odds(penalised) < log_odds(logits)).all()
  assert_same(sampling.penalise(logits, seen, 1.0), logits)


@slow
@pytest.mark.parametrize('name', ['LSH', 'Reformer', 'Terraformer'])
def test_reformers_decode_one_position_a_step_and_compile_once(
  name, compilations, monkeypatch
):
  lengths, forward = [], tl.LayerNorm.forward

  def counting(self, x):
    jax.debug.callback(lambda: lengths.append(x.shape[1]))
    return forward(self, x)

  lm = jaxlm.LanguageModel(MODELS[name], language_model(name).model())
  monkeypatch.setattr(tl.LayerNorm, 'forward', counting)

  def counts(prompt, n_tokens):
    lengths.clear()
    lm.generate([prompt], n_tokens, seed=n_tokens)
    jax.effects_barrier()
    return np.array([lengths.count(1), len(lengths) - lengths.count(1)])

  short = counts([3, 4, 5], 4)
  assert compilations
  compilations.clear()
  single, longer = counts([6, 5, 4, 3, 2], 20) - short
  assert single >= 16
  assert longer == 0
  assert not compilations


# Long contexts.


@slow
def test_one_chunk_and_one_bucket_is_full_shared_qk_attention():
  x = spread('one bucket', 12)
  make = functools.partial(
    tl.LSHSelfAttention, 2, 6, 4, causal=True, chunk_len=12, n_chunks_before=0
  )
  layer, step = ready(make(mode='eval'), x), make(mode='predict')
  step.weights = layer.weights
  assert not np.ptp(buckets_of(layer, x) + np.zeros((2, 12, 2, 1)), 1).any()
  earlier = np.tri(12, k=-1, dtype=bool)[None, None]
  expected = jax.jit(lambda w: dense(w, x, earlier))(layer.weights)
  for each in (layer, step):
    assert_within(tl.Accelerate(each)(x), expected)


@slow
def test_a_bfloat16_backward_pass_has_the_forward_buckets(monkeypatch):
  used, hashes, choose, best = [], [], patterns.choose, choices._best
  hashed = functools.partial(tl.LSHSelfAttention, chunk_len=4, n_buckets=16)
  tokens = ids(8, 32)
  model = reformer_lm(n_layers=2, attention_type=hashed, dropout=0.1)
  ready(model, tokens)
  monkeypatch.setattr(
    patterns, 'choose', lambda *a, **k: used.append(1) or choose(*a, **k)
  )
  monkeypatch.setattr(choices, '_best', lambda *a: hashes.append(1) or best(*a))

  def loss(weights):
    context = tl.Context(dtype=jnp.bfloat16)
    y, _ = model.pure_fn(tokens, weights, model.state, KEY, context=context)
    return (y * floats(*y.shape)).sum()

  jax.eval_shape(jax.grad(loss), model.weights)
  # Each block takes buckets in both passes, and works them out only once.
  assert (len(used), len(hashes)) == (4, 2)


@slow
def test_copying_falls_to_chance_without_the_lsh_output():
  folder = ROOT / 'testdata' / 'copy'
  config.parse(['reformer_copy.gin', str(folder / 'narrow.gin')])
  model = config.bound_model(gin.config_str())(mode='eval')
  model.init_from_file(folder / 'reformer_copy.safetensors')
  words = np.pad(1 + ids(64, 32), [(0, 0), (1, 0)])

  def accuracy():
    guesses = first(tl.Accelerate(model)(np.tile(words, 2))).argmax(-1)
    return (guesses[:, 34:] == words[:, 1:]).mean()

  layers = tl.tree.find(model, tl.LSHSelfAttention)
  assert layers
  assert accuracy() > 0.99
  for layer in layers:
    *kernels, output = layer.weights
    layer.weights = (*kernels, 0 * output)
  assert accuracy() < 1.5 / 11


# Imports.


def megatron_gpt():
  """Whole tensors, of which no two kinds of dimension have the same size."""
  d, d_ff, sizes = 24, 56, {}
  for i in range(2):
    sizes |= {
      f'layers.{i}.input_layernorm': (d,),
      f'layers.{i}.attention.query_key_value': (3 * d, d),
      f'layers.{i}.attention.dense': (d, d),
      f'layers.{i}.post_attention_layernorm': (d,),
      f'layers.{i}.mlp.dense_h_to_4h': (d_ff, d),
      f'layers.{i}.mlp.dense_4h_to_h': (d, d_ff),
    }
  shapes = {
    'word_embeddings.weight': (40, d),
    'position_embeddings.weight': (19, d),
  }
  for name, shape in (sizes | {'final_layernorm': (d,)}).items():
    shapes[f'transformer.{name}.weight'] = shape
    shapes[f'transformer.{name}.bias'] = shape[:1]
  return {
    name: 0.4 * floats(*shape, seed=i)
    for i, (name, shape) in enumerate(shapes.items())
  }


def megatron_logits(w, tokens):
  def affine(x, name):
    weight, bias = (w[f'transformer.{name}.{k}'] for k in ('weight', 'bias'))
    if weight.ndim == 2:
      return x @ weight.T + bias
    return (x - x.mean(1)[:, None]) / (
      x.var(1)[:, None] + 1e-5
    ) ** 0.5 * weight + bias

  n, table = len(tokens), np.float64(w['word_embeddings.weight'])
  x = table[tokens] + w['position_embeddings.weight'][:n]
  for at in ('layers.0.', 'layers.1.'):
    y = affine(
      affine(x, at + 'input_layernorm'), at + 'attention.query_key_value'
    )
    q, k, v = y.reshape(n, 3, 4, 6).transpose(1, 2, 0, 3)
    p = np.exp(q @ k.swapaxes(1, 2) / 6**0.5) * np.tri(n)
    y = (p / p.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(n, -1)
    x = x + affine(y, at + 'attention.dense')
    y = affine(
      affine(x, at + 'post_attention_layernorm'), at + 'mlp.dense_h_to_4h'
    )
    y = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
    x = x + affine(y, at + 'mlp.dense_4h_to_h')
  return affine(x, 'final_layernorm') @ table.T


def megatron_part(name, x, version, rank):
  if 'query_key_value' in name:
    heads = np.split(x.reshape(3, 4, 6, -1), 2, axis=1)[rank]
    order = [(0, 1, 2, 3), (1, 2, 0, 3), (1, 0, 2, 3)][version]
    return heads.transpose(order).reshape(-1, *x.shape[1:])
  if re.search('word_embeddings|h_to_4h', name):
    return np.split(x, 2)[rank]
  if re.search(r'(dense|4h_to_h)\.weight', name):
    return np.split(x, 2, axis=1)[rank].copy()
  return x


@slow
@pytest.mark.parametrize('version', [0, 1, 2])
def test_megatron_with_distinct_sizes_and_a_padded_vocabulary(
  version, tmp_path
):
  whole, tokens = megatron_gpt(), ids(13, vocab_size=37)
  whole['word_embeddings.weight'][37:] *= 50  # They would often be chosen.
  ranks = [
    {name: megatron_part(name, x, version, rank) for name, x in whole.items()}
    for rank in range(2)
  ]
  tokenizer = tokenizers.CharTokenizer(''.join(map(chr, range(48, 85))))
  load = functools.partial(jaxlm.load, tmp_path, 4, tokenizer=tokenizer)
  save_ranks(tmp_path, ranks, version)
  lm, expected = load(), megatron_logits(whole, tokens)
  assert expected.argmax(1).max() >= 37
  assert_within(lm.logits([tokens])[0], expected[:, :37], 1e-4)
  assert np.max(lm.generate([[1]] * 32, 12, temperature=5.0)) == 36

  extra = {'transformer.layers.0.adapter.weight': floats(5)}
  save_ranks(tmp_path, [rank | extra for rank in ranks], version)
  with pytest.raises(ValueError, match=r'no place for .*adapter'):
    load()


def test_ctrl_without_one_of_its_tensors_is_refused(tmp_path):
  folder = shutil.copytree(IMPORTS / 'hf_ctrl' / 'checkpoint', tmp_path / 'a')
  tensors = safetensors.numpy.load_file(folder / 'model.safetensors')
  for name in ('lm_head.bias', 'transformer.h.1.multi_head_attention.Wk.bias'):
    assert name in tensors
    rest = {key: x for key, x in tensors.items() if key != name}
    safetensors.numpy.save_file(rest, folder / 'model.safetensors')
    with pytest.raises(ValueError, match=f'missing from .*{name}'):
      jaxlm.load(folder)


# Training.


@slow
def test_a_restart_repeats_the_batches_and_learning_rates(folder, monkeypatch):
  steps = watch_steps(monkeypatch)
  for run, last in (('straight', 20), ('broken', 10), ('broken', 20)):
    succeed(*train(run, last))
  fed = [(batch, controls['learning_rate']) for _, batch, controls in steps]
  assert len(fed) == 40
  assert len({float(rate) for _, rate in fed[10:20]}) > 5
  assert_same(fed[20:], fed[:20])
  assert_same(stored('broken'), stored('straight'))


@slow
@pytest.mark.parametrize('last', [4, 9])
def test_a_failed_save_fails_the_command(last, folder, monkeypatch):
  async def full_disk(*args, **kwargs):
    raise OSError('No space left on device')

  succeed(*train('run', 2))
  before = contents(folder / 'run' / 'checkpoints' / '2')
  assert before
  monkeypatch.setattr(ocp.JsonCheckpointHandler, '_save_fn', full_disk)
  message = refuse(*train('run', last))
  assert re.search('Could not save step 4.*No space left', message)
  assert contents(folder / 'run' / 'checkpoints' / '2') == before


# Counts the changes that a save makes to files, and dies before the n-th.
DYING = """
import os, signal, sys
from jaxlm import cli

n, count = int(sys.argv.pop(1)), 0

def hook(event, args):
  global count
  writes = event == 'open' and args[2] & (os.O_WRONLY | os.O_RDWR)
  if writes or event in ('os.mkdir', 'os.rename', 'os.remove', 'os.rmdir'):
    in_rmtree = event in ('os.remove', 'os.rmdir') and args[1] != -1
    if in_rmtree or '/checkpoints/' in str(args[0]):
      count += 1
      os.write(1, b'+')
      if count == n:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(hook)
cli.main()
"""


@slow
def test_kills_at_ten_points_of_a_save(folder):
  env = os.environ | {'XDG_CACHE_HOME': str(folder), 'JAX_PLATFORMS': 'cpu'}

  def launch(run, n):
    shutil.copytree('start', run)
    command = [sys.executable, '-c', DYING, str(n), *train(run, 4)]
    return subprocess.run(command, env=env, capture_output=True, timeout=180)

  succeed(*train('start', 2))
  whole = launch('whole', 0)
  assert whole.returncode == 0, whole.stderr
  succeed(*train('whole', 6))
  n_changes, resumed = whole.stdout.count(b'+'), set()
  assert n_changes >= 10
  for n in np.linspace(1, n_changes, 10).astype(int):
    run = f'killed{n}'
    assert launch(run, n).returncode == -signal.SIGKILL
    last = max(filter(str.isdigit, os.listdir(f'{run}/checkpoints')))
    assert f'resumed at step {last}' in succeed(*train(run, 6)).stderr
    assert_same(stored(run), stored('whole'))
    assert os.listdir(f'{run}/checkpoints') == ['6']
    resumed.add(last)
  assert resumed == {'2', '4'}


@slow
def test_a_resume_does_not_read_its_way_through_the_data(tmp_path, monkeypatch):
  prepared(tmp_path, DOCUMENTS * 100)
  starts, read = [], data.prepared.Corpus.row

  def row(self, start, length):
    starts.extend([start] * (start < self.cut))
    return read(self, start, length)

  def run(steps):
    starts.clear()
    inputs = data.prepared_inputs(tmp_path / 'tokens', None, 2, 8, 0.1)
    model = functools.partial(models.DecoderLM, 256, n_layers=1, **TINY)
    trainer_lib.train(
      tmp_path / 'run', model, inputs=inputs, steps=steps, mesh='data=1'
    )
    return list(starts)

  monkeypatch.setattr(data.prepared.Corpus, 'row', row)
  earlier, later = run(40), run(44)
  assert len(set(earlier)) >= 80
  assert len(set(later) - set(earlier[:80])) >= 8
  # The first batch gives the shapes, and a few more are read ahead of it.
  assert not set(later) & set(earlier[16:80])


@slow
@pytest.mark.parametrize('interrupted', [False, True])
def test_two_hosts_leave_nothing_and_warn_of_no_leak(interrupted, tmp_path):
  prepared(tmp_path, DOCUMENTS * 20)
  (tmp_path / 'pod.gin').write_text(test_hosts.CONFIG)
  (tmp_path / 'witness.py').write_text(test_hosts.WITNESS)
  steps = 10**5 if interrupted else 2
  # It looks for processes and shared memory itself.
  with test_hosts.training(
    tmp_path, 'run', '--steps', steps, n_hosts=2
  ) as hosts:
    if interrupted:
      hosts[0].wait_for('eval odd')
      hosts[0].terminate()
  for host in hosts:
    assert host.returncode == -signal.SIGTERM * interrupted, host.log
    log = host.log.replace(str(tmp_path), '')
    assert not re.search('leak|resource_tracker|ResourceWarning', log)


@slow
def test_the_quickstart_on_four_devices(tmp_path, monkeypatch):
  if jax.device_count() < 4:
    pytest.skip('It needs 4 devices.')
  (tmp_path / 'text').write_text(''.join(map(chr, 97 + ids(9000))))
  settings = [
    f'text_inputs.path={str(tmp_path / "text")!r}',
    *('train.steps=1', 'train.eval_steps=1', 'train.sample_prompt=None'),
    "train.compute_dtype='float32'",
  ]
  shards, place = [], jaxlm.sharding.shard_batch

  def record(batch, mesh):
    placed = place(batch, mesh)
    if isinstance(x := jax.tree.leaves(placed)[0], jax.Array):
      shards.append({s.device: s.data.shape for s in x.addressable_shards})
    return placed

  def command(run, *more):
    bindings = (f'-p{s}' for s in [*settings, *more])
    return 'train', 'quickstart.gin', '--output-dir', tmp_path / run, *bindings

  def from_python():
    gin.clear_config()
    config.parse(['quickstart.gin'], settings)
    trainer_lib.train(tmp_path / 'python', mesh='data=4')

  def losses(run):
    modes = 'train', 'eval'
    return [row['loss'] for m in modes for row in logged(tmp_path / run, m)]

  succeed(*command('one', "train.mesh='data=1'"))
  monkeypatch.setattr(jaxlm.sharding, 'shard_batch', record)
  four = "train.mesh='data=4'"
  for run, start in {
    'gin': lambda: succeed(*command('gin', four)),
    'python': from_python,
  }.items():
    shards.clear()
    start()
    assert shards
    assert all([*each.values()] == [(4, 128)] * 4 for each in shards)
    assert_within(losses(run), losses('one'))
  message = refuse(*command('odd', four, 'text_inputs.batch_size=6'))
  assert re.search(r'\b6\b.*\b4\b', message)


@slow
def test_a_bound_checkpoint_gives_the_loss_at_step_zero(folder):
  succeed(*train('source', 10))
  gin.clear_config()
  config.parse(['tiny.gin'], ["train.init_checkpoint='source'"])
  loop, rows = trainer_lib.train('new', steps=0), logged(folder / 'source')
  assert loop.step == 0
  assert rows[-1]['loss'] < rows[0]['loss'] - 0.1
  assert_within(loop.run_evals()['loss'], rows[-1]['loss'])


@slow
@pytest.mark.parametrize(
  ('attention', 'n_kernels', 'n_pairs'),
  [
    # Chunks of 4 see themselves and the one before: 1..8, then 5..8 twice.
    (
      functools.partial(tl.SelfAttention, chunk_len=4, n_chunks_before=1),
      4,
      36 + 2 * 26,
    ),
    # The first sees itself, and the others at most 4 neighbours and 2 mates.
    (functools.partial(tl.LSHSelfAttention, chunk_len=2), 3, 1 + 21 + 9 * 6),
  ],
  ids=['local', 'LSH'],
)
def test_the_logged_mfu_of_sparse_attention(attention, n_kernels, n_pairs):
  model = models.ReformerLM(11, 12, 20, 5, 5, 1, 3, attention_type=attention)
  task = training.TrainTask(lm_batches(2, 16), LOSS(), optimizers.SGD())
  loop = training.Loop(model, task, n_devices=1, peak_flops=1e12)
  loop.run(1)
  [(_, use)], [(_, rate)] = (
    loop.history.get('train', f'training/{name}')
    for name in ('MFU', 'tokens per second')
  )
  weights = n_kernels * 12 * 15 + 2 * 12 * 20 + 24 * 11
  per_token = 6 * weights + 12 * 15 * n_pairs / 16
  assert use * 1e12 / rate == pytest.approx(per_token)


@slow
@pytest.mark.accelerator
@pytest.mark.parametrize('dropout', [0.0, 0.1])
@pytest.mark.parametrize('packed', [False, True])
def test_a_gpu_step_has_the_kernel_that_the_log_names(packed, dropout, caplog):
  if 'NVIDIA' not in jax.devices()[0].device_kind:
    pytest.skip('It needs an NVIDIA GPU.')
  batch = next(lm_batches(4, 128))
  if packed:
    batch = data.Packed(*batch, np.tile(np.arange(128) // 50, (4, 1)))
  lm = models.DecoderLM(11, 64, 64, 1, 2, attention_dropout=dropout)
  model = ready(tl.Serial(lm, LOSS()), tuple(batch[:3]))

  def compiled(dtype='bfloat16', **options):
    trainer = optimizers.Trainer(
      model, optimizers.SGD(), 1, compute_dtype=dtype, **options
    )
    with jax.default_matmul_precision('default'):
      return trainer.trace(batch).lower().compile().as_text()

  caplog.set_level('INFO', 'jaxlm')
  for kernel in (None, 'cudnn', 'blockwise'):
    caplog.clear()
    program = compiled(attention_kernel=kernel)
    [named] = set(re.findall(r'Attention kernel: (\w+)', caplog.text))
    assert named == (kernel or named)
    assert ('__cudnn$fmha' in program) == (named == 'cudnn')
  with pytest.raises((ValueError, tl.LayerError), match='needs bfloat16'):
    compiled('float32', attention_kernel='cudnn')


# Installing.

STRICT = """
import sys, warnings
sys.modules['tensorflow'] = None
for kind in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
  warnings.filterwarnings('error', category=kind, module='jaxlm')
"""


@slow
def test_the_readme_runs_from_a_wheel_without_tensorflow_or_warnings(tmp_path):
  source, site = tmp_path / 'source', tmp_path / 'site'
  ignored = shutil.ignore_patterns(
    '.*', 'runs', 'build', '*.egg-info', 'test*s', 'testdata'
  )
  shutil.copytree(ROOT, source, ignore=ignored)
  env = os.environ | {'PYTHONPATH': str(site), 'XDG_CACHE_HOME': str(tmp_path)}

  def python(*args):
    result = subprocess.run(
      [sys.executable, *args],
      cwd=tmp_path,
      env=env,
      capture_output=True,
      text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout

  python('-m', 'pip', 'install', '--no-deps', '--target', site, source)
  (site / 'sitecustomize.py').write_text(STRICT)
  probe = 'import sys, jaxlm; print(jaxlm.__file__, sys.modules["tensorflow"])'
  assert python('-c', probe) == f'{site}/jaxlm/__init__.py None\n'
  blocks = BLOCK.findall((ROOT / 'README.md').read_text())
  assert blocks
  for language, code in blocks:
    if language == 'python':
      python('-c', code)
    else:
      for line in code.splitlines():
        python('-m', *shlex.split(line, comments=True))
