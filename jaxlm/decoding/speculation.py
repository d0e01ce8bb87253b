"""Guessing several tokens, and checking them in one pass over the weights.

A token's noise depends only on its row and place. So the model draws what it
always would, and goes on for as long as that is what was guessed. A draft model
draws with the same noise, and so agrees wherever its odds are close.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm.core import cache
from jaxlm.decoding import steps
from jaxlm.shapes import Tree

_MATCHES = range(3, 9)  # A shorter one is wrong too often to pay for its check.
_SEARCHED = 4096  # Tokens.


def look_up(tokens: Sequence[int], n_guesses: int) -> np.ndarray:
  """What came after the latest longest match of the text's end, or else -1."""
  text = np.array(tokens[-_SEARCHED:], np.int32)
  ends, end = np.arange(1, len(text)), None
  for length in range(1, _MATCHES.stop):
    ends = ends[ends >= length]
    if not len(ends := ends[text[ends - length] == text[-length:][:1]]):
      break
    end = ends[-1] if length in _MATCHES else None
  # A match that reaches the text's end is a loop, which may well go on.
  return np.resize(np.int32(-1) if end is None else text[end:], n_guesses)


def verify(
  model: tl.Layer,
  weights: Tree,
  start: steps.Carry,
  inputs: tuple[Array | None, tl.Context],
  config: steps.SamplingConfig,
  guesses: Array,
) -> tuple[Array, steps.Sampled, steps.Carry]:
  """As `steps.sample`, with a count for each row. Guesses of -1 are none."""
  (state, last, progress), (source, context) = start, inputs
  tokens = jnp.concatenate([last.tokens, guesses], axis=1)
  places = jnp.arange(tokens.shape[1])
  following = jnp.where(places < places[-1], jnp.roll(tokens, -1, 1), -1)

  def feed(n: Array) -> tuple[Array, Tree]:
    valid = places < n[:, None]
    chunk = dataclasses.replace(context, valid=valid)
    ids = tokens * valid
    return steps.run_model(model, weights, state, ids, source, chunk)[:2]

  def step(carry: Any) -> Any:
    i, goes_on, n, sampled, head = carry
    new, progress = steps.pick(logits[:, i], head[1], config, last.n_top)
    head = steps.where(goes_on, (new, progress), head)
    is_right = (new.tokens[:, 0] == following[:, i]) & (progress.remaining > 0)
    return i + 1, goes_on & is_right, n + goes_on, sampled.put(i, new), head

  n_fed = jnp.clip(progress.remaining, 0, (tokens >= 0).sum(1))
  logits, ahead = feed(n_fed)
  carry = 0, n_fed > 0, 0 * n_fed, last.blank(len(places)), (last, progress)
  _, _, n, sampled, head = jax.lax.while_loop(lambda c: c[1].any(), step, carry)
  kept = cache.rewind(state, ahead, (n_fed - n)[:, None])
  # A cache that cannot rewind reads the accepted tokens again.
  return n, sampled, (feed(n)[1] if kept is None else kept, *head)


def propose(
  model: tl.Layer,
  n_guesses: int,
  weights: Tree,
  state: Tree,
  inputs: tuple[Array | None, tl.Context],
  config: steps.SamplingConfig,
  progress: steps.SamplingState,
  unread: Array,
) -> tuple[Array, Tree]:
  """A draft's guesses after `unread`, which -1 pads; its state before them."""
  source, context = inputs
  chunk = dataclasses.replace(context, valid=unread >= 0)
  logits, state, _ = steps.prefill(
    model, weights, state, jnp.maximum(unread, 0), source, chunk
  )
  first, progress = steps.pick(logits, progress, config)
  feed = steps.feeder(model, weights, *inputs)
  n, rest, (ahead, *_) = steps.sample(
    feed, (state, first, progress), config, n_guesses - 1, n_guesses
  )
  guesses = jnp.concatenate([first.tokens, rest.tokens[:, :-1]], axis=1)
  kept = cache.rewind(state, ahead, jnp.full((len(unread), 1), n))
  return guesses, state if kept is None else kept
