"""Guessing several tokens, and checking them in one pass over the weights.

A token's noise depends only on its row and place. So the model draws what it
always would, and goes on for as long as that is what was guessed. A draft model
draws with the same noise, and so agrees wherever its odds are close.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.core.context import PositionCounter
from jaxlm.decoding import steps
from jaxlm.layers.attention.kv_cache import KVCache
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
  start: steps.Start,
  inputs: tuple[Array | None, tl.Context],
  rules: steps.Rules,
  guesses: Array,
) -> tuple[Array, steps.Drawn, steps.Start]:
  """As `steps.draw`, with a count for each row. Guesses of -1 are none."""
  (state, last, cursor), (source, context) = start, inputs
  tokens = jnp.concatenate([last.tokens, guesses], axis=1)
  places = jnp.arange(tokens.shape[1])
  following = jnp.where(places < places[-1], jnp.roll(tokens, -1, 1), -1)

  def feed(n: Array) -> tuple[Array, Tree]:
    valid = places < n[:, None]
    chunk = dataclasses.replace(context, valid=valid)
    ids = tokens * valid
    return steps.run_model(model, weights, state, ids, source, chunk)[:2]

  def step(carry: Any) -> Any:
    i, goes_on, n, drawn, head = carry
    new, cursor = steps.pick(logits[:, i], head[1], rules, last.n_top)
    head = steps.where(goes_on, (new, cursor), head)
    is_right = (new.tokens[:, 0] == following[:, i]) & (cursor.remaining > 0)
    return i + 1, goes_on & is_right, n + goes_on, drawn.put(i, new), head

  n_fed = jnp.clip(cursor.remaining, 0, (tokens >= 0).sum(1))
  logits, ahead = feed(n_fed)
  carry = 0, n_fed > 0, 0 * n_fed, last.blank(len(places)), (last, cursor)
  _, _, n, drawn, head = jax.lax.while_loop(lambda c: c[1].any(), step, carry)
  kept = _rewound(model, context, state, ahead, (n_fed - n)[:, None])
  return n, drawn, (feed(n)[1] if kept is None else kept, *head)


def propose(
  model: tl.Layer,
  n_guesses: int,
  weights: Tree,
  state: Tree,
  inputs: tuple[Array | None, tl.Context],
  rules: steps.Rules,
  cursor: steps.Cursor,
  news: Array,
) -> tuple[Array, Tree]:
  """A draft's guesses after `news`, which -1 pads; its state before them."""
  source, context = inputs
  chunk = dataclasses.replace(context, valid=news >= 0)
  logits, state, _ = steps.prefill(
    model, weights, state, jnp.maximum(news, 0), source, chunk
  )
  first, cursor = steps.pick(logits, cursor, rules)
  feed = steps.feeder(model, weights, *inputs)
  n, rest, (ahead, *_) = steps.draw(
    feed, (state, first, cursor), rules, n_guesses - 1, n_guesses
  )
  guesses = jnp.concatenate([first.tokens, rest.tokens[:, :-1]], axis=1)
  kept = _rewound(model, context, state, ahead, n)
  return guesses, state if kept is None else kept


def _rewound(
  model: tl.Layer, context: tl.Context, before: Tree, after: Tree, n: Array
) -> Tree | None:
  """`after` without each row's last `n` tokens, if it has forgotten nothing.

  A ring or a recurrent state has, so the caller must go back to `before`.
  """
  longest = context.capacity or tl.max_len(model) or math.inf

  def back(old: Any, new: Any) -> Any:
    if isinstance(new, PositionCounter):
      return PositionCounter(new.count - n, new.limit)
    if isinstance(new, KVCache) and new.keys.shape[2] >= longest:
      return new._replace(last=new.last - n)
    return new if new is old else None

  def is_whole(x: Any) -> bool:
    return isinstance(x, PositionCounter | KVCache)

  olds, news = (jax.tree.leaves(x, is_whole) for x in (before, after))
  parts = list(map(back, olds, news))
  if not tree.is_built_in(model) or any(part is None for part in parts):
    return None
  return jax.tree.unflatten(jax.tree.structure(after, is_whole), parts)
