"""What experts and recurrent layers learn, and how they decode.

docs/performance.md describes each task.
"""

import argparse
import functools
import itertools
import tempfile
import time

import gin
import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm import config, data, models, optimizers, shapes
from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.costs import flops
from jaxlm.supervised import lr_schedules, trainer_lib

CONFIGS = {
  'dense': 'quickstart.gin',
  'experts': 'experts_small.gin',
  'hybrid': 'hybrid_small.gin',
}
MAMBA = functools.partial(tl.Mamba2, d_state=32, d_head=32)
MIXERS = {
  'attention': dict(n_heads=2),
  'Gated DeltaNet': dict(n_heads=2, attention=tl.GatedDeltaNet),
  'Mamba-2': dict(attention=MAMBA),
  'hybrid': dict(n_heads=2, attention=[tl.GatedDeltaNet, tl.CausalAttention]),
}
N_KEYS = 128


def text(args):
  """Held-out loss after the FLOPs of the dense model's steps."""
  budget = None
  for name, file in CONFIGS.items():
    gin.clear_config()
    bindings = [f'text_inputs.path = {args.text!r}', 'train.sample_prompt=None']
    config.parse([file], bindings)
    model, batch = models.DecoderLM(256), shapes.ShapeDtype((16, 128), 'int32')
    model.init(batch)
    cost = flops.training_flops(model, batch)
    budget = budget or args.steps * cost
    steps = round(budget / cost)
    for key in ('train.steps', 'cosine.n_steps'):
      gin.bind_parameter(key, steps)
    with tempfile.TemporaryDirectory() as run:
      loop = trainer_lib.train(run, eval_steps=None, eval_frequency=0)
      _, loss = loop.history.get('eval', 'metrics/loss')[-1]
      n_weights = sum(w.size for w in tl.named(model).values())
      print(
        f'{name}: {n_weights:,} weights, {steps} steps of {cost:.3g} FLOPs, '
        f'held-out loss {loss:.3f}',
        flush=True,
      )
      if tree.find(model, tl.Router):
        compare_routes(run, args.text)


def compare_routes(run, file):
  """The loads, and how often a token is routed otherwise in decoding."""
  lm = jaxlm.load(run)
  tokens = lm.tokenizer.encode(data.read_text(file))[-64 * 128 :].reshape(
    64, -1
  )

  def routes(mode, dtype):
    """[layers, batch, length, top_k]"""
    model = lm.model(mode)
    paths = [p for p, x in tree.walk(model) if isinstance(x, tl.Router)]

    @jax.jit
    def call(x, weights, state):
      found, context = {}, tl.Context(dtype=jnp.dtype(dtype))
      _, state, _ = model.apply(x, weights, state, None, context, found)
      return jnp.sort(jnp.stack([found[p][0] for p in paths])), state

    if mode == 'eval':
      return call(tokens, model.weights, model.state)[0]
    state, steps = model.state, []
    for x in np.pad(tokens, [(0, 0), (1, 0)]).T[:-1, :, None]:
      chosen, state = call(x, model.weights, state)
      steps.append(chosen)
    return np.concatenate(steps, 2)

  for i, chosen in enumerate(routes('eval', 'float32')):
    loads = np.bincount(chosen.ravel(), minlength=8) / chosen.size
    print(f'  Loads in block {i} (%):', *(f'{100 * x:.0f}' for x in loads))
  for dtype in ('float32', 'bfloat16'):
    differs = (routes('eval', dtype) != routes('predict', dtype)).any(-1)
    print(f'  Routes that differ in {dtype}: {differs.sum()} of {differs.size}')


def recall_batches(sizes, seed):
  """Pairs of a key and a value, then the same pairs in other orders.

  The batches take turns with the numbers of pairs in `sizes`. All rows are as
  long as it takes to repeat the most pairs once.
  """
  rng = np.random.default_rng(seed)
  for n in itertools.cycle(sizes):
    keys = 1 + rng.random((32, N_KEYS)).argsort(1)[:, :n]
    values = 1 + N_KEYS + rng.integers(N_KEYS, size=keys.shape)
    pairs, n_rounds = np.stack([keys, values], 2), 2 * max(sizes) // n
    rows = [[rng.permutation(row) for _ in range(n_rounds)] for row in pairs]
    rows = np.reshape(rows, (32, -1)).astype('int32')
    weights = np.zeros(rows.shape, 'float32')
    weights[:, 2 * n + 1 :: 2] = 1
    yield rows, rows, weights


def recall(args):
  """The share of repeated keys for which a model gives the value."""
  for name, mixer in MIXERS.items():
    model = functools.partial(
      models.DecoderLM, 1 + 2 * N_KEYS, 64, 64, n_layers=2, **mixer
    )
    loop = trainer_lib.train(
      None,
      model,
      inputs=data.Inputs(lambda _: recall_batches((2, 4, 8, 16), 0)),
      optimizer=optimizers.Muon(beta=0.9, adam_ratio=1.0),
      lr_schedule_fn=lambda: lr_schedules.cosine(0.01, args.steps, 50),
      steps=args.steps,
      eval_steps=1,
      eval_frequency=args.steps // 5,
    )
    scorer = tl.Accelerate([model(mode='eval'), tl.WeightedCategoryAccuracy()])
    scorer.weights = loop.model.weights, ()
    for n_pairs in (4, 16, 64):
      batches = itertools.islice(recall_batches([n_pairs], 1), 8)
      accuracy = np.mean([scorer(batch) for batch in batches])
      print(f'{name}, {n_pairs} pairs: {accuracy:.1%}', flush=True)


def position(args):
  """The time of a decode step, early and late in a row."""
  for name in ('Gated DeltaNet', 'Mamba-2'):
    model_fn = functools.partial(
      models.DecoderLM, 256, 384, 1024, n_layers=4, **MIXERS[name]
    )
    model = model_fn(mode='eval')
    model.init(shapes.ShapeDtype((1, 1), 'int32'))
    lm, times = jaxlm.LanguageModel(model_fn, model), {}
    streams = {
      n: lm.stream([1] * n, None, stop=()) for n in (100, args.position)
    }
    for _ in range(6):  # The first round has the prefill.
      for n, stream in streams.items():
        start = time.perf_counter()
        list(itertools.islice(stream, 64))
        times[n] = min(times.get(n, np.inf), time.perf_counter() - start)
    for n, seconds in times.items():
      print(f'{name} after {n:,} tokens: {seconds / 64 * 1e3:.2f} ms a token')


if __name__ == '__main__':
  parser = argparse.ArgumentParser(description=__doc__)
  tasks = {task.__name__: task for task in (text, recall, position)}
  parser.add_argument('task', choices=tasks)
  parser.add_argument('--text', default='tinyshakespeare.txt')
  parser.add_argument('--steps', type=int, default=1000)
  parser.add_argument('--position', type=int, default=64_000)
  args = parser.parse_args()
  tasks[args.task](args)
