import itertools
import json
import os
import shutil
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support.arrays import assert_close, assert_same, floats, lm_batches
from support.commands import contents
from support.training import LOSS, at, make_loop
from support.zoo import tiny_lm

from jaxlm import layers as tl
from jaxlm import optimizers
from jaxlm.checkpoints.runs import Run
from jaxlm.supervised import callbacks, training


@pytest.fixture(scope='module')
def four_steps(tmp_path_factory):
  folder = tmp_path_factory.mktemp('run')
  make_loop(folder).run(4)
  return folder


@pytest.fixture
def run(four_steps, tmp_path):
  return shutil.copytree(four_steps, tmp_path / 'moved')


def test_resuming_is_bit_for_bit_with_dropout(tmp_path):
  straight = make_loop(tmp_path / 'a')
  straight.run(16)
  make_loop(tmp_path / 'b').run(6)  # Two steps past its last checkpoint.
  with (tmp_path / 'b' / 'metrics.jsonl').open('a') as log:
    log.write('{"step": 6, "mode": "eval", "loss": 1}\n{"step": 7, "mo')
  resumed = make_loop(tmp_path / 'b')
  assert resumed.step == 4
  resumed.run(12)
  assert_same(resumed.model.weights, straight.model.weights)
  assert_same(resumed.eval_model.weights, straight.model.weights)
  losses = resumed.history.get('eval', 'metrics/loss')
  assert losses == straight.history.get('eval', 'metrics/loss')
  assert [step for step, _ in losses] == [1, 4, 8, 12, 16]
  assert losses[-1][1] < 0.7 * losses[0][1]
  rows = map(
    json.loads, (tmp_path / 'b' / 'metrics.jsonl').read_text().splitlines()
  )
  assert [(r['step'], r['loss']) for r in rows if r['mode'] == 'eval'] == losses
  events = b''.join(
    p.read_bytes() for p in (tmp_path / 'b' / 'train').iterdir()
  )
  assert b'metrics/loss' in events


@pytest.mark.slow
def test_a_seed_covers_data_from_the_global_generator(tmp_path):
  def batches():
    while True:
      yield next(lm_batches(seed=np.random.randint(1000)))

  make_loop(tmp_path, batches(), random_seed=1).run(4)
  loops = []
  for folder, n_steps in ((tmp_path, 2), (None, 6)):
    loops.append(make_loop(folder, batches(), random_seed=1))
    loops[-1].run(n_steps)
  assert_same(*(loop.model.weights for loop in loops))


def test_branching_and_the_users_own_files(run, tmp_path):
  branch = make_loop(tmp_path / 'branch')
  branch.load_checkpoint(run, 'model.pkl.gz')
  assert branch.step == 4
  branch.model.save_to_file(run / 'model.pkl.gz')
  own = [run / 'tokenizer.json', run / 'checkpoints' / '4_backup']
  for path in own:
    path.write_text('mine')
  loop = make_loop(run)
  loop.run(4)
  assert all(path.exists() for path in own)
  assert_same(
    tiny_lm().init_from_file(run / 'model.pkl.gz')[0], loop.model.weights
  )


@pytest.mark.slow
def test_resuming_on_another_mesh(run):
  one, eight = (
    make_loop(),
    make_loop(run, n_devices=None, mesh='fsdp=4,model=2'),
  )
  one.run(4)
  assert_same(eight.model.weights, one.model.weights)
  one.run(1)
  eight.run(4)
  assert make_loop(run).step == 8


@pytest.mark.slow
def test_best_and_permanent_checkpoints(tmp_path):
  def spoil(loop):
    loop.update_weights_and_state(
      jax.tree.map(lambda w: -3 * w, loop.model.weights)
    )

  seen = {}
  keep = [
    at(n, lambda loop: seen.update({loop.step: loop.model.weights}))
    for n in (2, 8)
  ]
  options = dict(
    checkpoint_low_metric='loss', permanent_checkpoint_at=lambda n: n == 2
  )
  make_loop(tmp_path, callbacks=keep, **options).run(8)
  loop = make_loop(tmp_path, callbacks=[at(12, spoil)], **options)
  loop.run(4)
  loop.save_checkpoint('mine')
  assert sorted(os.listdir(tmp_path / 'checkpoints')) == ['12_1', '2', '8']
  for name, weights in {
    'model_2.pkl.gz': seen[2],
    'lowest_loss': seen[8],
    'model.pkl.gz': loop.model.weights,
    'mine': loop.model.weights,
  }.items():
    assert_same(
      tiny_lm(mode='predict').init_from_file(tmp_path / name)[0], weights
    )
  with pytest.raises(
    FileNotFoundError, match=r"no checkpoint 'model_4'.*model_2"
  ):
    tiny_lm().init_from_file(tmp_path / 'model_4.pkl.gz')


@pytest.mark.slow
def test_two_tasks_with_their_own_heads_and_optimizers(tmp_path):
  x = floats(8, 3)

  def build():
    heads, own = [tl.Dense(1), tl.Dense(1)], tl.Dense(1)
    model = tl.Serial(tl.Dense(4), tl.Branch(*heads))
    data = [
      itertools.repeat((x, x[:, i : i + 1], np.ones((8, 1)))) for i in (0, 1)
    ]
    losses = [
      tl.Serial(tl.Select([0], n_in=2), tl.L2Loss()),
      tl.Serial(tl.Select([1], n_in=2), own, tl.L2Loss()),
    ]
    rules = optimizers.SGD(0.1), optimizers.Adam(0.03)
    loop = training.Loop(
      model,
      [
        training.TrainTask(*task, n_steps_per_checkpoint=200)
        for task in zip(data, losses, rules, strict=True)
      ],
      eval_tasks=[
        training.EvalTask(d, [f], [f'l2_{id(f) == id(losses[1])}'])
        for d, f in zip(data, losses, strict=True)
      ],
      output_dir=tmp_path,
      which_task=lambda step: step > 3 and step % 2,
    )
    return loop, heads, own

  loop, heads, own = build()
  before = [head.weights for head in heads]
  loop.run(3)
  assert_same(heads[1].weights, before[1])
  assert not np.allclose(heads[0].weights[0], before[0][0])
  loop.run(397)
  assert max(loop.run_evals().values()) < 1e-2
  assert_same(build()[2].weights, own.weights)


def test_a_finite_evaluation_counts_each_token_once():
  batches = [next(lm_batches(rows, seed=rows)) for rows in (8, 3)]
  loop = training.Loop(
    tiny_lm(dropout=0.0),
    training.TrainTask(lm_batches(), LOSS(), optimizers.SGD()),
    eval_tasks=training.EvalTask(
      batches, [LOSS()], ['loss'], n_eval_batches=None
    ),
  )
  whole = jax.tree.map(lambda *xs: np.concatenate(xs), *batches)
  assert_close(
    loop.run_evals()['loss'],
    tl.Accelerate(tl.Serial(loop.model, LOSS()))(whole),
  )


@pytest.mark.slow
@pytest.mark.parametrize('last', [tl.Negate, tl.Exp])
def test_an_evaluation_in_microbatches(last):
  x, y, _ = next(lm_batches())
  batch = x, y, np.float32(np.arange(8) < np.c_[[8, 0, 1, 0, 7, 0, 2, 0]])
  metric = tl.Serial(LOSS(), last())
  task = training.TrainTask([batch], LOSS(), optimizers.SGD(), n_microbatches=2)
  evals = training.EvalTask([batch], [metric], ['m'])
  loop = training.Loop(tiny_lm(dropout=0.0), task, None, evals, n_devices=1)
  assert len(loop._evaluators[0]._parts(batch)) == 1 + (last is tl.Negate)
  expected = tl.Accelerate(tl.Serial(loop.model, metric))(batch)
  assert_close(loop.run_evals()['m'], expected)


def test_callbacks_run_around_their_steps():
  calls = []

  class Record(callbacks.TrainingStepCallback):
    def call_at(self, step):
      return step % 2 == 0

    def on_step_begin(self, step):
      calls.append(-step)

    def on_step_end(self, step):
      calls.append(self._loop.step)

  make_loop(callbacks=[Record]).run(5)
  assert calls == [-2, 2, -4, 4]


@pytest.mark.parametrize('bad_step', [6, 8])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(
  run, bad_step
):
  batches = (
    (x, y, w * (np.nan if i == bad_step else 1))
    for i, (x, y, w) in enumerate(lm_batches())
  )
  before, loop = contents(run / 'checkpoints'), make_loop(run, batches)
  with pytest.raises(
    FloatingPointError, match=f'Step {bad_step}: .* Checkpoint 4 is kept'
  ):
    loop.run(8)
  assert contents(run / 'checkpoints') == before
  assert loop.step == bad_step - 1
  sound = make_loop()
  sound.run(loop.step)
  assert_same(loop.model.weights, sound.model.weights)


@pytest.mark.parametrize('n_steps', [4, 9])
def test_a_failed_save_raises_and_keeps_the_checkpoint(
  run, monkeypatch, n_steps
):
  async def full_disk(*args, **kwargs):
    raise OSError('No space left on device')

  before, loop = contents(run / 'checkpoints' / '4'), make_loop(run)
  with monkeypatch.context() as patch:
    patch.setattr(ocp.JsonCheckpointHandler, '_save_fn', full_disk)
    with pytest.raises(OSError, match=r'Could not save step 8.*No space left'):
      loop.run(n_steps)
  assert contents(run / 'checkpoints' / '4') == before
  make_loop(run).run(4)
  assert os.listdir(run / 'checkpoints') == ['8']


@pytest.mark.slow
def test_an_interrupt_or_the_end_of_the_data_saves_first(run):
  # A shell's background job begins with the signal ignored.
  signal.signal(signal.SIGINT, signal.default_int_handler)
  interrupt = at(6, lambda loop: signal.raise_signal(signal.SIGINT))
  with pytest.raises(KeyboardInterrupt):
    make_loop(run, callbacks=[interrupt]).run(99)
  loop = make_loop(run, itertools.islice(lm_batches(), 8))
  assert loop.step == 6
  with pytest.raises(EOFError, match='ran out after 8 batches'):
    loop.run(99)
  assert Run(run).latest() == '7'


@pytest.mark.parametrize(
  ('change', 'message'),
  [
    (
      dict(model=lambda mode: tiny_lm(d_ff=8, mode=mode)),
      'up.kernel has shape',
    ),
    (dict(optimizer=optimizers.AdamW), 'trained with Adam'),
  ],
)
def test_another_experiment_is_refused(run, change, message):
  before = contents(run)
  with pytest.raises(ValueError, match=f'different experiment.*{message}'):
    make_loop(run, **change)
  assert contents(run) == before


def test_a_folder_in_use_or_advanced_or_foreign_is_refused(run, tmp_path):
  loop, before = make_loop(run), contents(run)
  with (
    Run(run).locked(),
    pytest.raises(ValueError, match='in use by another run'),
  ):
    loop.run(4)
  assert contents(run) == before
  make_loop(run).run(4)
  with pytest.raises(ValueError, match='Another run has saved'):
    loop.run(4)
  (tmp_path / 'config.gin').write_text('mine')
  with pytest.raises(ValueError, match='not from a jaxlm run'):
    make_loop(tmp_path)


@pytest.mark.parametrize('part', ['model', 'trainers', 'progress'])
def test_a_truncated_checkpoint_is_refused(run, part):
  files = contents(run / 'checkpoints' / '4' / part)
  for path in [p for p in files if p.parent.name in ('d', 'progress')]:
    path.write_bytes(files[path][: len(files[path]) // 2])
  before = contents(run)
  with pytest.raises(ValueError, match='checkpoints/4 is truncated'):
    make_loop(run)
  assert contents(run) == before
