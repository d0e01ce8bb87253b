"""What LSH attention learns, beside full and local attention.

docs/performance.md describes the two tasks.
"""

import argparse
import functools
import itertools

import gin
import numpy as np

from jaxlm import config, data, models, optimizers
from jaxlm import layers as tl
from jaxlm.supervised import lr_schedules, trainer_lib

CHUNK = 64


def attention(kind):
  """`kind` is a number of hash rounds, 'full' or 'local'."""
  if kind == 'full':
    return functools.partial(tl.SelfAttention, share_qk=True)
  if kind == 'local':  # Exactly the window that LSH has beside its buckets.
    window = dict(chunk_len=1, n_chunks_before=2 * CHUNK)
    return functools.partial(tl.SelfAttention, share_qk=True, **window)
  return functools.partial(
    tl.LSHSelfAttention, chunk_len=CHUNK, n_hashes=int(kind)
  )


def duplication(args):
  n = args.length // 2  # The word has one id less.
  inputs = data.sequence_copy_inputs(
    129, args.batch_size, n, n - 1, n, pad_to_multiple=1, train_min_length=n - 1
  )

  # Positions start as random vectors of the embeddings' size.
  initializer = tl.RandomNormalInitializer(256**-0.5)
  gin.bind_parameter('AxialPositionalEncoding.kernel_initializer', initializer)

  def model(kind, mode):
    sizes = dict(d_model=256, d_ff=256, n_layers=1, n_heads=4, dropout=0.0)
    table = dict(
      pos_type='axial', pos_axial_shape=[args.length], pos_d_axial_embs=[256]
    )
    return models.ReformerLM(
      128,
      **sizes,
      **table,
      max_len=args.length,
      attention_type=attention(kind),
      mode=mode,
    )

  def accuracy(weights, kind):
    scorer = tl.Accelerate([model(kind, 'eval'), tl.WeightedCategoryAccuracy()])
    scorer.weights = weights, ()
    batches = itertools.islice(inputs.eval_stream(1), 4)
    return 100 * np.mean([scorer(batch) for batch in batches])

  for trained in args.kinds or ['4', '2', '1']:
    loop = trainer_lib.train(
      None,
      functools.partial(model, trained),
      inputs=inputs,
      optimizer=optimizers.Muon(beta=0.9, adam_ratio=1.0),
      lr_schedule_fn=lambda: lr_schedules.cosine(args.rate, args.steps, 100),
      steps=args.steps,
      eval_steps=1,
      eval_frequency=args.steps // 5,
      compute_dtype='auto',
    )
    scores = (
      f'{kind}: {accuracy(loop.model.weights, kind):.2f}'
      for kind in ('full', 8, 4, 2, 1, 'local')
    )
    print(
      f'Trained with {trained}; accuracy (%) with',
      ', '.join(scores),
      flush=True,
    )


def text(args):
  for kind in args.kinds or ['full', 'local', '2']:
    gin.clear_config()
    bindings = [
      f'steps = {args.steps}',
      f'context = {args.length}',
      f'text_inputs.batch_size = {args.batch_size}',
      f'cosine.max_value = {args.rate}',
    ]
    config.parse(['reformer_text.gin'], bindings)
    types = [tl.SelfAttention, attention(kind)]
    if kind == 'full':  # The config gives SelfAttention chunks.
      types[1] = functools.partial(types[1], chunk_len=None, n_chunks_before=0)
    model = functools.partial(models.ReformerLM, attention_type=types)
    loop = trainer_lib.train(None, model, eval_steps=None, eval_frequency=0)
    _, loss = loop.history.get('eval', 'metrics/loss')[-1]
    print(f'Held-out loss with {kind}: {loss:.3f}', flush=True)


if __name__ == '__main__':
  parser = argparse.ArgumentParser(description=__doc__)
  tasks = parser.add_subparsers(required=True)
  for task, length, batch_size, steps, rate in (
    (duplication, 1024, 16, 400, 0.02),
    (text, 2048, 2, 500, 0.01),
  ):
    options = tasks.add_parser(task.__name__)
    options.set_defaults(task=task)
    options.add_argument('--length', type=int, default=length)
    options.add_argument('--batch-size', type=int, default=batch_size)
    options.add_argument('--steps', type=int, default=steps)
    options.add_argument('--rate', type=float, default=rate)
    options.add_argument(
      '--kinds', nargs='+', help='full, local or hash rounds'
    )
  args = parser.parse_args()
  args.task(args)
