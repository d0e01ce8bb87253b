"""Beam search, in one compiled loop.

Each step extends every live beam by every token. An extension that ends, and
is among the row's best `n_beams`, joins the finished ones; the best of those
that do not end live on. A row is done when it has `n_beams` finished beams and
no live one scores better than the worst of them.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import hosts
from jaxlm import layers as tl
from jaxlm.core import cache
from jaxlm.decoding import checks, session, steps
from jaxlm.shapes import Tree

MAX_BEAMS = 4096
MAX_TOKENS = 2**16  # Each step copies every beam's.


class Beam(NamedTuple):
  """A continuation, and the sum of the log-probabilities of its tokens."""

  output: Any
  log_prob: float


class _Beams(NamedTuple):
  """[batch, beams, ...]; a beam that does not exist scores minus infinity."""

  scores: Array
  log_probs: Array
  lengths: Array
  tokens: Array


def _best(beams: Tree, scores: Array, n: int) -> Tree:
  rows, (_, picks) = jnp.arange(len(scores))[:, None], jax.lax.top_k(scores, n)
  return jax.tree.map(lambda x: x[rows, picks], beams)


def _search(
  model: tl.Layer,
  n_beams: int,
  n_ends: int,
  size: int,
  weights: Tree,
  start: tuple[Array, Tree],
  inputs: tuple[Array | None, tl.Context],
  rules: tuple[Array, Array, Array, Array],
) -> _Beams:
  batch, vocab_size = start[0].shape
  is_banned, is_end, counts, length_penalty = rules
  # Beams are mapped over, so the model and its source keep their batch size.
  feed = jax.vmap(steps.feeder(model, weights, *inputs))
  # So many that `n_beams` are left even if all those that end are among them.
  n_candidates = n_beams * min(1 + n_ends, vocab_size)

  def step(carry: Any) -> Any:
    i, is_done, live, finished, (logits, state) = carry
    log_probs = jnp.where(is_banned, -jnp.inf, jax.nn.log_softmax(logits))
    sums = live.log_probs[..., None] + log_probs.swapaxes(0, 1)
    sums, picks = jax.lax.top_k(sums.reshape(batch, -1), n_candidates)
    parents, token = jnp.divmod(picks, vocab_size)
    tokens = live.tokens[jnp.arange(batch)[:, None], parents]
    scores = sums / (i + 1) ** length_penalty
    new = _Beams(
      scores, sums, jnp.full_like(token, i + 1), tokens.at[..., i].set(token)
    )

    ends = is_end[token] | (i + 1 == counts)[:, None]
    finishes = ends & (jnp.arange(n_candidates) < n_beams) & ~is_done[:, None]
    ended = new._replace(scores=jnp.where(finishes, scores, -jnp.inf))
    both = jax.tree.map(lambda *x: jnp.concatenate(x, 1), finished, ended)
    finished = _best(both, both.scores, n_beams)

    sums, scores = (jnp.where(ends, -jnp.inf, x) for x in (sums, scores))
    new = new._replace(scores=scores, log_probs=sums)
    live, parents, token = _best((new, parents, token), sums, n_beams)
    is_done |= ~(live.scores[:, 0] > finished.scores[:, -1])
    state = cache.reorder_beams(start[1], state, parents)
    return i + 1, is_done, live, finished, feed(state, token.T[..., None])

  never = jnp.full((batch, n_beams), -jnp.inf, jnp.float32)
  tokens = jnp.zeros((batch, n_beams, size), jnp.int32)
  none = _Beams(never, never, tokens[..., 0], tokens)
  carry = (
    jnp.int32(0),
    jnp.zeros(batch, bool),
    none._replace(log_probs=never.at[:, 0].set(0)),
    none,
    jax.tree.map(lambda x: jnp.broadcast_to(x, (n_beams, *x.shape)), start),
  )
  return jax.lax.while_loop(lambda carry: ~carry[1].all(), step, carry)[3]


def checked(n_beams: Any, max_new_tokens: Any, length_penalty: float) -> Any:
  """The first two as integers, if a search can take all three."""
  if n_beams < 1 or max_new_tokens < 1 or not math.isfinite(length_penalty):
    raise ValueError(
      'Beam search needs at least one beam and one token, and a finite '
      f'length_penalty; got {n_beams}, {max_new_tokens} and {length_penalty}.'
    )
  n_tokens = checks.as_count('max_new_tokens', max_new_tokens)
  n_beams = checks.as_count('n_beams', n_beams, 1, MAX_BEAMS)
  return n_beams, min(n_tokens, checks.NO_LIMIT)


def search(
  batch: session.Session,
  n_beams: int,
  max_new_tokens: int,
  budgets: np.ndarray,
  max_len: int | None,
  ends: Collection[int] = (),
  ban: Collection[int] = (),
  length_penalty: float = 1.0,
) -> list[list[Beam]]:
  """Each row's beams, end tokens included, from the best to the worst.

  They rank by log-probability over length ** `length_penalty`. `budgets` say
  how many tokens each row can add before the model's context of `max_len` is
  full.
  """
  if len(budgets) > 1:
    cache.require_rows(batch.state, len(budgets))
  counts = np.minimum(budgets, max_new_tokens).astype(np.int32)
  longest = checks.as_count('max_new_tokens', int(counts.max()), 1, MAX_TOKENS)
  sizes = n_beams, len(ends), session.bucket(longest)
  # A step holds the old beams and the new, with the tokens of each candidate.
  n_bytes = 4 * sizes[2] * (2 + len(ends))
  batch.require_memory(
    2 * n_beams * len(budgets), f'n_beams={n_beams}', n_bytes
  )
  masks = (session.id_mask(ids, batch.vocab_size) for ids in (ban, ends))
  rules = *masks, counts, np.float32(length_penalty)
  found = hosts.fetch(
    batch.program(_search, *sizes)(
      batch.weights, (batch.logits, batch.state), batch.inputs, rules
    )
  )
  results = []
  for scores, log_probs, lengths, tokens in zip(*found, strict=True):
    beams = [
      Beam(ids[:n].tolist(), float(log_prob))
      for ids, n, log_prob in zip(tokens, lengths, log_probs, strict=True)
    ][: np.isfinite(scores).sum()]
    if any(len(b) < max_new_tokens and b[-1] not in ends for b, _ in beams):
      raise ValueError(
        f"A beam has reached the model's max_len={max_len} "
        'without ending. Ask for fewer tokens, or shorten the prompt.'
      )
    results.append(beams)
  return results
