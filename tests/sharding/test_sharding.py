"""A mesh changes where arrays lie, and no result."""

import functools
import re
import types

import gin
import jax
import numpy as np
import optax
import pytest
from support.arrays import (
  assert_close,
  assert_same,
  assert_within,
  ids,
  lm_batches,
)
from support.commands import logged, refuse, succeed
from support.sweeps import covering, sweep
from support.training import KEY, LOSS, MIXED, three_steps, trainer_for
from support.zoo import FAMILIES, MODELS, decoder, tiny_lm

import jaxlm
from jaxlm import config, optimizers, planning, shapes, sharding
from jaxlm import layers as tl
from jaxlm.sharding import meshes
from jaxlm.supervised import trainer_lib, training

MESHES = 'data=8', 'fsdp=8', 'model=8', 'fsdp=4,model=2', MIXED

PAIRS = covering(
  FAMILIES, MESHES, ('modern', 'model=8'), ('LSH', MIXED), ('like GPT-2', MIXED)
)


@pytest.mark.parametrize(('name', 'mesh'), sweep(PAIRS, ('like GPT-2', MIXED)))
def test_each_mesh_trains_as_one_device_does(name, mesh):
  assert_close(
    three_steps(MODELS[name], mesh), three_steps(MODELS[name], 'data=1')
  )


WIDE = functools.partial(
  decoder, vocab_size=88, d_model=48, d_ff=80, n_heads=4, n_layers=1, max_len=72
)


def bytes_on_a_device(arrays):
  matrices = (x for x in jax.tree.leaves(arrays) if x.ndim > 1)
  return sum(x.addressable_shards[0].data.nbytes for x in matrices)


@pytest.mark.parametrize(
  ('mesh', 'n_parts'),
  sweep([('data=8', 1), ('fsdp=8', 8), (MIXED, 4)], (MIXED, 4)),
)
def test_weights_and_slots_are_drawn_and_restored_in_parts(
  mesh, n_parts, tmp_path, monkeypatch
):
  def build(mesh):
    task = training.TrainTask(lm_batches(), LOSS(), optimizers.Adam())
    return training.Loop(WIDE(), task, output_dir=tmp_path, mesh=mesh)

  alone = build('data=1')
  whole = bytes_on_a_device(alone.model.weights)
  # What reaches a mesh by a move has been somewhere else first.
  moved, put = [], jax.device_put

  def watch(tree, *args, **kwargs):
    arrays = (x for x in jax.tree.leaves(tree) if np.ndim(x) > 1)
    moved.extend(x for x in arrays if sharding.mesh_of(x) is None)
    return put(tree, *args, **kwargs)

  with monkeypatch.context() as patch:
    patch.setattr(sharding, 'put', watch)
    drawn = build(mesh)
    assert_close(drawn.model.weights, alone.model.weights, 1e-7)
    alone.run(1)
    moved.clear()
    build(None if n_parts == 1 else mesh)
    restored = build(mesh)
  assert not moved
  assert_same(restored.model.weights, alone.model.weights)
  assert_same(restored._trainers[0].slots, alone._trainers[0].slots)
  for loop in (drawn, restored):
    assert bytes_on_a_device(loop.model.weights) == whole // n_parts
    assert bytes_on_a_device(loop._trainers[0].slots) == 2 * whole // n_parts


@pytest.mark.parametrize('mesh', sweep(['fsdp=2', MIXED], 'fsdp=2'))
def test_fsdp_rounds_a_table_that_it_gathers_for_bfloat16(mesh):
  table, tokens = tl.Embedding(12, 8), ids(8, 4)
  table.init(tokens, mesh=mesh)

  def lookup(weights, dtype):
    context = tl.Context(dtype=dtype)
    return table.apply(tokens, weights, (), context=context).outputs

  lookup, exact = jax.jit(lookup, static_argnums=1), np.array(table.weights)
  assert_same(lookup(table.weights, None), exact[tokens])
  rounded = np.float32(exact.astype(jax.dtypes.bfloat16))
  assert_same(lookup(table.weights, jax.numpy.bfloat16), rounded[tokens])


def gathered(compiled):
  """The sizes of the floating-point arrays that a program gathers."""
  results = re.findall(r'= (.*?) all-gather(?:-start)?\(', compiled.as_text())
  found = re.findall(r'f32\[([\d,]+)\]', ' '.join(results))
  return [
    tuple(sorted(int(n) for n in s.split(',') if n != '1')) for s in found
  ]


def whole_matrices(model):
  return {
    tuple(sorted(w.shape)) for w in tl.named(model).values() if w.ndim > 1
  }


@pytest.mark.parametrize(
  ('name', 'mesh'),
  sweep(
    [
      ('wide', 'data=8'),
      ('wide', 'data=2,model=4'),
      ('wide', 'fsdp=4,model=2'),
      ('LSH', 'data=2,model=4'),
      ('LSH', 'fsdp=4,model=2'),
    ],
    ('wide', 'fsdp=4,model=2'),
  ),
)
def test_a_step_gathers_weights_only_over_fsdp(name, mesh):
  model_fn = (
    WIDE
    if name == 'wide'
    else functools.partial(
      MODELS[name], vocab_size=88, d_model=48, d_ff=80, n_heads=4
    )
  )
  trainer, batch = trainer_for(model_fn, mesh, optimizers.Adam(), length=14)
  found = gathered(trainer.trace(batch).lower().compile())
  assert bool(found) == ('fsdp' in mesh)
  assert not set(found) & whole_matrices(trainer.model_with_loss)
  assert not [shape for shape in found if 14 in shape]  # Nor activations.


@pytest.mark.parametrize(
  ('name', 'mesh'),
  sweep([('wide', MIXED), ('LSH', 'data=2,model=4')], ('wide', MIXED)),
)
def test_decoding_splits_the_cache_and_gathers_none_of_it(name, mesh):
  model_fn = (
    WIDE
    if name == 'wide'
    else functools.partial(
      MODELS[name], vocab_size=88, d_model=48, d_ff=80, n_heads=4, max_len=72
    )
  )
  model, mesh = model_fn(mode='predict'), sharding.make_mesh(mesh)
  compiled = planning.trace_decoding(model, mesh, 4)[0].lower().compile()
  found = gathered(compiled)
  model.init(shapes.ShapeDtype((1, 1), 'int32'), mesh=mesh)
  assert not set(found) & whole_matrices(model)
  assert not [shape for shape in found if 72 in shape]

  session = jaxlm.decoding.session.Session(model, [[1, 2, 3]] * 4)
  caches = [x for x in jax.tree.leaves(session.state) if 72 in x.shape]
  assert bytes_on_a_device(caches) * 8 == sum(x.nbytes for x in caches) > 0


@pytest.mark.slow
def test_an_axis_that_does_not_divide_is_replicated_and_logged(caplog):
  model = tiny_lm()
  model.init(shapes.signature(ids(1, 4)), mesh='model=2')
  assert tl.named(model)['Embedding.embedding'].is_fully_replicated
  assert caplog.messages == [
    "model=2 does not divide the 'vocab' axis of size 11, so that is "
    'replicated in Embedding.embedding, head.kernel, head.bias.'
  ]


@pytest.mark.slow
def test_rules_come_from_gin():
  gin.bind_parameter('weight_sharding.rules', {'mlp': ('data', 'model')})
  trainer, batch = trainer_for(WIDE, MIXED, optax.sgd(0.1))
  loss, _ = trainer.one_step(batch, KEY)
  weights = tl.named(trainer.model_with_loss)
  up = weights['block_0.FeedForward.up.kernel']
  assert up.addressable_shards[0].data.shape == (48, 20)
  assert weights['head.kernel'].is_fully_replicated
  assert_close(loss, trainer_for(WIDE, 'data=1')[0].one_step(batch, KEY)[0])
  gin.bind_parameter('weight_sharding.rules', {'mlp': 'tensor'})
  with pytest.raises(ValueError, match="'mlp': 'tensor'"):
    trainer_for(WIDE, MIXED)


@pytest.mark.slow
def test_a_callers_own_transforms_of_a_model_on_a_mesh():
  model, tokens = WIDE(mode='eval', zero_init=False), ids(8, 4)

  def results():
    def total(weights):
      return model.pure_fn(tokens, weights, (), None)[0].sum()

    return jax.jit(model)(tokens), jax.grad(total)(model.weights)

  model.init(tokens)
  expected = results()
  tl.place(model, 'data=2,model=2')
  assert_close(results(), expected, 1e-4)


def test_an_initializer_in_numpy():
  layer = tl.Dense(4, lambda shape, rng: np.full(shape, np.asarray(rng)[0] % 7))
  alone = layer.init(np.ones((2, 4), 'f'))
  assert_close(layer.init(np.ones((2, 4), 'f'), mesh='fsdp=2')[0], alone[0])


def test_sizes():
  assert sharding.make_mesh(' fsdp = -1, model=2').devices.shape == (1, 4, 2)
  for text, message in {
    'data=-1,model=3': 'No size for -1',
    'data=-1,model=-1': 'at most one',
    'data=2,data=4': 'twice',
    'tensor=2': 'some of data, fsdp, model',
    'data=16': 'needs 16 devices, but there are 8',
  }.items():
    with pytest.raises(ValueError, match=message):
      sharding.make_mesh(text)


@pytest.mark.parametrize(
  ('shape', 'within'), [((4, 2, 2), 1), ((8, 1, 2), 1), ((2, 4, 2), 2)]
)
def test_the_data_axis_goes_across_slices(shape, within):
  devices = [
    types.SimpleNamespace(
      id=i, slice_index=i % 4, platform='gpu', device_kind='gpu'
    )
    for i in range(16)
  ]
  slices = np.vectorize(lambda d: d.slice_index)(meshes.arrange(shape, devices))
  assert [len(np.unique(part)) for part in slices] == [within] * shape[0]
  assert (slices == slices[..., :1]).all()


@pytest.mark.slow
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
