"""Language models from the zoo, and decoding by rerunning eval mode."""

import functools

import jax
import numpy as np
from support.arrays import ids, ready
from support.zoo import MODELS

import jaxlm
from jaxlm import layers as tl

PROMPTS = [[0], [3, 1, 0, 7, 1], ids(17).tolist()]


@functools.cache
def language_model(name, mesh=None):
  model = MODELS[name](mode='eval')
  ready(model, (ids(1, 2),) * 2 if model.n_in == 2 else ids(1, 2))
  return jaxlm.LanguageModel(MODELS[name], model, mesh=mesh)


@functools.cache
def _evaluating(lm):
  return lm.model('eval')


def slow_log_probs(lm, tokens, n_tokens, source=None):
  """Extends `tokens` greedily to `n_tokens`, scoring each as the docs say."""
  model = tl.Accelerate(_evaluating(lm))
  size = (lm.max_len or 64) + (not lm.has_start_token)
  tokens, scores = list(tokens), []
  start = 0
  for t in range(n_tokens):
    if t - start == size:
      start = t - size // 2
    row = np.zeros((1, size), np.int32)
    row[0, : t - start] = tokens[start:t]
    outputs = model(row if source is None else (np.array([source]), row))
    logits = np.asarray(jax.tree.leaves(outputs)[0])[0, t - start]
    tokens += [int(logits.argmax())] * (t == len(tokens))
    scores.append(logits[tokens[t]] - np.logaddexp.reduce(logits))
  return tokens, np.array(scores)


def slow(name):
  return functools.partial(slow_log_probs, language_model(name))
