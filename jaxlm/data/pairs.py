"""Pairs of texts as batches for a translation model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm import tokenizers
from jaxlm.config import configurable
from jaxlm.data import batching, preparing, sources, steps
from jaxlm.data.buckets import BucketByLength
from jaxlm.data.inputs import TokenInputs
from jaxlm.data.shards import Record


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> np.ndarray:
  ids = tokenizer.encode(text).astype(np.int32)
  if not ids.all():
    raise ValueError(
      f'Id 0 is padding, but this tokenizer gives it for {text!r:.40}. Use '
      "one that keeps it apart, as `jaxlm tokenizer train --special '<pad>'` "
      'does.'
    )
  return ids


@configurable
def pair_inputs(
  data: Any = (),
  fields: Sequence[str] = ('source', 'target'),
  split: str = 'train[:99%]',
  eval_split: str = 'train[99%:]',
  tokenizer: tokenizers.Source = 'byte',
  end_token: int | str | None = None,
  boundaries: Sequence[int] = (16, 32, 64, 128),
  batch_tokens: int = 4096,
  queue_size: int = 16384,
  seed: int = 0,
) -> TokenInputs:
  """Gives (source, target, loss weights), in buckets by length.

  Args:
    data: A name or names, as `Source` takes them.
    fields: Those of the source and of the target.
    split: To train on.
    eval_split: To evaluate on.
    tokenizer: For both sides. It must not give id 0, which is padding.
    end_token: An id, or its text, that ends each target; by default the
      tokenizer's.
    boundaries: The buckets' lengths. Longer or empty pairs are left out.
    batch_tokens: A batch's rows times its bucket's length.
    queue_size: How many neighbouring pairs are shuffled together.
    seed: Sets the order of training.
  """
  loaded = tokenizers.load(tokenizer)
  if not (end := preparing.end_ids(loaded, end_token)) or not end[0]:
    raise ValueError('pair_inputs needs an end_token, other than id 0.')
  first, second = fields

  def encode(record: Record) -> tuple[np.ndarray, np.ndarray] | None:
    source, target = (
      _encode(loaded, sources.text(record, [f])) for f in (first, second)
    )
    if not (
      0 < len(source) <= boundaries[-1] and 0 < len(target) < boundaries[-1]
    ):
      return None
    return source, np.append(target, end).astype(np.int32)

  def batch(n_devices: int) -> list[steps.Step]:
    sizes = [
      max(batch_tokens // b // n_devices, 1) * n_devices for b in boundaries
    ]
    return [
      BucketByLength(boundaries, sizes, [0, 1], 0, True),
      steps.AddLossWeights(0),
    ]

  splits = [sources.Source(data, each) for each in (split, eval_split)]
  inputs = batching.of_records(
    TokenInputs, splits, encode, batch, queue_size, seed
  )
  inputs.tokenizer, inputs.end_token = loaded, end[0]
  return inputs
