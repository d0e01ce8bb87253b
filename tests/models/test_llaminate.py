"""The model with no tokenizer, against a recording of the original."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, ids, ready
from support.commands import logged, refuse, succeed
from support.paths import ROOT

import jaxlm
from jaxlm import data, models, optimizers
from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.data import byte_groups
from jaxlm.inference.byte_model import ByteModel
from jaxlm.layers.losses.byte_group_metrics import to_bytes

GOLDEN = ROOT / 'testdata' / 'llaminate'
CASE, IO = (
  json.loads((GOLDEN / 'case.json').read_text()),
  np.load(GOLDEN / 'io.npz'),
)
tiny = functools.partial(models.Llaminate, 8, 32, 48, 2, 2, 16, max_len=12)


def write(path, rows):
  path.write_text('\n'.join(map(json.dumps, rows)))
  return path


def test_the_pipeline_gives_the_recorded_arrays(tmp_path):
  records = CASE['records']
  rows = [
    dict(zip(records, row, strict=True))
    for row in zip(*records.values(), strict=True)
  ]
  file = write(tmp_path / 'rows.jsonl', rows)
  inputs = data.byte_group_inputs(
    file, [*records], eval_split='train', batch_size=4, length=12
  )
  [batch] = inputs.eval_stream(1)
  for ours, name in zip(batch, ('inputs', 'targets', 'weights'), strict=True):
    np.testing.assert_array_equal(ours, IO[name], strict=True)
  texts = map(byte_groups.to_text, to_bytes(batch[1], binary=True))
  assert list(texts) == CASE['text_of_targets']


@pytest.mark.accelerator
def test_outputs_loss_and_accuracies_are_the_recorded_ones():
  model, step = (ready(tiny(mode=m), IO['inputs']) for m in ('eval', 'predict'))
  recorded = np.load(GOLDEN / 'weights.npz').values()
  pairs = zip(tl.named(model).items(), recorded, strict=True)
  weights = {name: x.reshape(own.shape) for (name, own), x in pairs}
  for each in (model, step):
    tree.assign(each, 'weights', weights)
  logits = tl.Accelerate(model)(IO['inputs'])
  assert_close(jax.nn.sigmoid(logits), IO['outputs'], 1e-4)
  step = tl.Accelerate(step)
  chunks = np.split(IO['inputs'], [9, 10, 11], axis=1)
  assert_close(np.concatenate([*map(step, chunks)], 1), logits)

  rest = IO['targets'], IO['weights']
  assert_close(tl.ByteGroupLoss()((logits, *rest)), CASE['loss_of_outputs'])
  noisy = jax.scipy.special.logit(IO['noisy_predictions'].clip(0, 1))
  for n, expected in CASE['group_accuracy_of_noisy_predictions'].items():
    assert_close(tl.ByteGroupAccuracy(int(n))((noisy, *rest)), expected)


def test_a_plain_text_fills_rows_with_all_of_itself(tmp_path):
  text = ''.join(f'line {i} é\n' for i in range(4001))
  (tmp_path / 'text').write_text(text)
  inputs = data.byte_group_inputs(
    tmp_path / 'text', eval_split='train', length=50
  )
  targets = np.concatenate([batch[1] for batch in inputs.eval_stream(1)])
  assert byte_groups.to_text(to_bytes(targets, True)).rstrip('\0') == text


def test_the_raw_head():
  inputs, targets, weights = byte_groups.encode('aÿ한😀', 3, 8, binary=False)
  assert byte_groups.to_text(to_bytes(targets, False)) == 'aÿ한😀\0\0'
  assert to_bytes(jnp.ones(1), False) == 255
  batch = np.zeros((1, 3, 8), 'f'), targets[None], weights[None]
  expected = (np.square(0.5 - targets).mean(1) * weights).mean()
  assert_close(tl.ByteGroupLoss(binary=False)(batch), expected)
  assert tiny(binary=False).output_signature(
    jaxlm.shapes.signature(inputs[None])
  ).shape == (1, 3, 8)


@pytest.mark.slow
def test_generation_equals_rerunning_eval_mode_past_the_context():
  model = tl.Accelerate(ready(tiny(mode='eval'), ids(1, 2, 8)))
  lm = ByteModel(tiny, model.sublayer)
  for prompt in ('', 'a', '한글😀', 'x' * 31):
    text = prompt[: len(prompt) // 2 * 2]
    groups, start = [[0] * 8, *byte_groups.to_bytes(text).reshape(-1, 8)], None
    for i in range(20):
      if start is None or len(groups) - start > 12:
        start = max(len(groups) - (12 if start is None else 6), 0)
      row = np.zeros((1, 12, 8), np.int32)
      row[0, : len(groups) - start] = groups[start:]
      group = np.packbits(
        np.asarray(model(row))[0, len(groups) - start - 1] > 0
      )
      if i == 0 and len(prompt) % 2:
        group[:4] = byte_groups.to_bytes(prompt[-1])
      groups.append(group)
    # Random weights give no valid characters, so compare the bytes themselves.
    with pytest.MonkeyPatch.context() as patch:
      patch.setattr(byte_groups, 'to_text', lambda x: bytes(x.tolist()).hex())
      [found] = lm.generate([prompt], 20, temperature=0, truncate=True)
    assert found == np.uint8(groups[1:]).tobytes().hex()[8 * len(prompt) :]


@pytest.mark.slow
def test_korean_emoji_and_code_come_back_unchanged(tmp_path):
  texts = ['하늘은 파랗다 🙂', 'def f(x):\n\treturn 👩‍💻']
  file, run = (
    write(tmp_path / 'a.jsonl', [{'text': t} for t in texts] * 10),
    tmp_path / 'run',
  )
  command = [
    'train',
    'llaminate_small.gin',
    '--data',
    file,
    '--output-dir',
    run,
    '--mesh',
    'data=1',
  ]
  for binding in (
    'positions=12',
    'group_size=8',
    'steps=300',
    'byte_group_inputs.batch_size=2',
    'byte_group_inputs.queue_size=1',
    'Llaminate.d_model=64',
    'Llaminate.n_layers=1',
    "train.compute_dtype='float32'",
    'train.histogram_frequency=300',
  ):
    command += ['-p', binding]
  succeed(*command)
  assert logged(run)[-1]['character_accuracy'] > 0.99
  assert list(run.glob('train/plugins/profile/*/*.xplane.pb'))
  assert any(
    b'head.kernel' in f.read_bytes() for f in run.glob('train/events*')
  )

  lm, cuts = jaxlm.load(run), (2, 3)
  for text in texts:
    assert lm.generate([text[:n] for n in cuts], temperature=0) == [
      text[n:] for n in cuts
    ]
  printed = succeed(
    'sample', run, '--prompt', 'def', '--temperature', 0, '--stop', 'ret'
  ).stdout
  assert printed == 'def f(x):\n\t\n'
  assert 'no top_k' in refuse('sample', run, '--top-k', 2)
  for source in (run, 'llaminate_small.gin'):
    assert 'can only sample' in refuse('check', source)


def test_adamw_clips_each_tensor_alone():
  weights = {'a': jnp.zeros(2), 'b': jnp.zeros(2), 'c': jnp.zeros(2)}
  grads = {
    'a': jnp.array([3.0, 4]),
    'b': jnp.array([0.3, 0.4]),
    'c': jnp.zeros(2),
  }
  clipped = grads | {'a': jnp.array([0.6, 0.8])}

  def step(grads, **options):
    optimizer = optimizers.AdamW(eps=1.0, **options)
    return optimizer.tree_update(
      0, grads, weights, *optimizer.tree_init(weights)
    )[0]

  assert_close(step(grads, clip_tensor_norm=1.0), step(clipped), 1e-8)
  assert_same(step(grads)['b'], step(clipped)['b'])
