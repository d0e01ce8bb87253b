"""What lower precisions do to the pretrained models' predictions."""

import argparse
import inspect
import json
import textwrap

import jax
import numpy as np
from workers.measure import PRETRAINED

import jaxlm
from jaxlm import data

NARROW, INT8 = {'dtype': 'bfloat16'}, {'quantize': 'int8'}
PRECISIONS = NARROW, INT8, NARROW | INT8
SHAPE = 4, 511  # Rows, and tokens in each.


def log_probs(lm, rows):
  """Of the next token, at each position of each row."""
  logits = (lm.logits(row[None, :-1])[0].astype(float) for row in rows)
  return np.stack([jax.nn.log_softmax(x) for x in logits])


def loss(log_probs, rows):
  return -np.take_along_axis(log_probs, rows[:, 1:, None], 2).mean()


def compare(name, texts):
  exact, *others = (
    jaxlm.load(name, **options) for options in ({}, *PRECISIONS)
  )
  for title, text in texts.items():
    rows = exact.tokenizer.encode(text)[-np.prod(SHAPE) :].reshape(SHAPE)
    want = log_probs(exact, rows)
    print(f'{name} on {title}: loss {loss(want, rows):.4f}')
    for lm, options in zip(others, PRECISIONS, strict=True):
      got = log_probs(lm, rows)
      change = loss(got, rows) / loss(want, rows) - 1
      divergence = (np.exp(want) * (want - got)).sum(-1).mean()
      print(f'  {json.dumps(options)}: {change:+.2%}, KL {divergence:.4f}')


if __name__ == '__main__':
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('texts', nargs='+', help='The end of each is scored.')
  files = parser.parse_args().texts
  texts = {file: data.read_text(file)[-50_000:] for file in files}
  for name in PRETRAINED:
    compare(name, texts | {'textwrap.py': inspect.getsource(textwrap)})
