"""Rows that the `sequence` axis splits over devices."""

import functools

import jax
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids
from support.sweeps import sweep
from support.training import KEY, LOSS, make_loop
from support.zoo import TINY

import jaxlm
from jaxlm import data, models, optimizers, shapes, sharding
from jaxlm import layers as tl

SIZE = dict(vocab_size=12, n_layers=1, **TINY) | {'n_heads': 4, 'dropout': 0.1}
decoder = functools.partial(models.DecoderLM, **SIZE)
MODELS = {
  'grouped heads': functools.partial(decoder, n_kv_heads=2),
  'a window on 3 heads': functools.partial(
    decoder,
    n_heads=3,
    d_head=4,
    window=5,
    max_len=300,
    start_token=False,
    tie_embeddings=True,
  ),
  'LSH': functools.partial(
    models.ReformerLM,
    **SIZE,
    d_attention_key=4,
    d_attention_value=4,
    ff_chunk_size=32,
    attention_type=functools.partial(tl.LSHSelfAttention, chunk_len=3),
  ),
  'convolutions': functools.partial(
    models.ConfigurableTransformerLM,
    **SIZE,
    attention_type=functools.partial(tl.CausalAttention, use_dconv=True),
  ),
}


def trainer_and_batch(name, mesh, length, packed):
  tokens = 1 + ids(4, length)
  batch = tokens, tokens, np.float32(ids(4, length, seed=2) > 2)
  model = tl.Serial(MODELS[name](mode='train'), LOSS())
  model.init(shapes.signature(batch), mesh=mesh)
  if packed:  # Documents end anywhere, and most span several devices.
    batch = data.Packed(*batch, np.cumsum(ids(4, length, seed=3) == 0, 1))
  return optimizers.Trainer(model, optimizers.SGD(0.1), mesh=mesh), batch


def two_steps(*args):
  trainer, batch = trainer_and_batch(*args)
  losses = [trainer.one_step(batch, KEY, step)[0] for step in range(2)]
  return np.array(losses), jax.device_get(tl.named(trainer.model_with_loss))


@pytest.mark.parametrize(
  ('name', 'mesh', 'length', 'packed'),
  sweep(
    [
      ('grouped heads', 'fsdp=2,sequence=2,model=2', 16, True),
      # It runs in bands, on a length and heads that the mesh does not divide.
      ('a window on 3 heads', 'data=2,sequence=4', 299, False),
      ('LSH', 'sequence=4,model=2', 32, True),
      ('convolutions', 'sequence=4,expert=2', 16, True),
    ],
    ('grouped heads', 'fsdp=2,sequence=2,model=2', 16, True),
  ),
)
def test_training_equals_one_devices(name, mesh, length, packed):
  ours, expected = (
    two_steps(name, m, length, packed) for m in (mesh, 'data=1')
  )
  assert_close(ours, expected)


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh(tmp_path):
  # Adam would blow up the rounding in a gradient that is zero, as a key bias's.
  loop = functools.partial(make_loop, optimizer=optimizers.Momentum)
  loop(tmp_path, n_devices=None, mesh='sequence=4,model=2').run(4)
  resumed = loop(tmp_path, n_devices=None, mesh='fsdp=4,sequence=2')
  resumed.run(2)
  unbroken = loop()
  unbroken.run(6)
  assert resumed.step == 6
  assert_close(resumed.model.weights, unbroken.model.weights)


@pytest.mark.slow
def test_a_prompt_is_split_and_then_decoded_from_a_whole_cache():
  model_fn, tokens = MODELS['grouped heads'], ids(2, 9)
  model = model_fn(mode='eval')
  model.init(tokens)
  ours, expected = (
    jaxlm.LanguageModel(model_fn, model, mesh=mesh).generate(
      tokens.tolist(), 4, temperature=0
    )
    for mesh in ('sequence=4,model=2', None)
  )
  assert_close(ours, expected, 0)


@pytest.mark.parametrize(
  ('mesh', 'n_heads', 'n_kv_heads', 'q_shard', 'k_shard'),
  [
    ('data=2,sequence=2,model=2', 8, 4, (1, 2), (1, 1)),
    ('sequence=8', 16, 2, (2, 2), (2, 1)),
    ('sequence=8', 12, 4, (2, 2), (2, 2)),
    ('sequence=4,model=2', 3, 1, (2, 1), (2, 1)),
  ],
)
def test_a_kernel_gets_whole_rows_of_a_few_heads(
  mesh, n_heads, n_kv_heads, q_shard, k_shard
):
  def kernel(q, k):
    seen.extend([q.shape, k.shape])
    return q * k.cumsum(2).repeat(q.shape[1] // k.shape[1], 1)

  seen, q, k = [], floats(2, n_heads, 8, 2), floats(2, n_kv_heads, 8, 2, seed=1)
  placed = sharding.shard_batch((q, k), sharding.make_mesh(mesh))
  y = jax.jit(functools.partial(sharding.by_heads, kernel))(*placed)
  assert seen == [(*q_shard, 8, 2), (*k_shard, 8, 2)]
  assert_close(y, kernel(q, k))
