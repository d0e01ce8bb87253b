"""Sampling from a session, in a compiled loop that reuses its cache."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlm import hosts
from jaxlm import layers as tl
from jaxlm.decoding import sampling, speculation, steps
from jaxlm.decoding.session import Session
from jaxlm.shapes import Tree

_MAX_STEPS = 256  # In one call of the compiled loop.
_MAX_TOP = 2**22  # Alternatives that such a call may list, over all its rows.
_pick = jax.jit(steps.pick, static_argnums=3)
_where = jax.jit(steps.where)


def _max_steps(last: steps.Drawn) -> int:
  n_listed = len(last.tokens) * (last.n_top or 1)
  return min(max(_MAX_TOP // n_listed, 1), _MAX_STEPS)


def _steps(
  model: tl.Layer,
  weights: Tree,
  start: steps.Start,
  inputs: tuple[Array | None, tl.Context],
  rules: steps.Rules,
  n_steps: Array,
  n_busy: Array,
) -> Any:
  feed = steps.feeder(model, weights, *inputs)
  return steps.draw(feed, start, rules, n_steps, _max_steps(start[1]), n_busy)


class Batch:
  """Draws tokens for a session's rows. Those past a row's end are garbage.

  Args:
    session: Its state moves on with the tokens.
    settings: How to choose each token.
    stop: Ids that finish a row.
    ban: Ids that are never chosen.
    latency: Roughly the seconds that one `run` may take.
    n_top: If given, tokens have log-probabilities and so many alternatives.
  """

  def __init__(
    self,
    session: Session,
    settings: sampling.Sampling,
    stop: Collection[int] = (),
    ban: Collection[int] = (),
    latency: float = 0.5,
    n_top: int | None = None,
  ) -> None:
    self.session, self._latency, self._n_steps = session, latency, 1
    self._rules = jax.device_put(
      steps.Rules(settings, *session.masks(ban, stop))
    )
    self._n_top = n_top and min(n_top, session.vocab_size)
    self._head: Any = None  # The tokens that are not fed yet, and the cursor.

  def begin(
    self,
    keys: np.ndarray,
    counts: Sequence[int] | np.ndarray,
    seen: Sequence[Any] = (),
    is_new: np.ndarray | None = None,
  ) -> steps.Drawn:
    """Gives the first tokens, which do not wait for the loop to compile.

    Args:
      keys: uint32[batch, 2]. Token i of a row uses its key plus (0, i).
      counts: How many tokens each row wants.
      seen: The ids of each row that the repetition penalty starts with.
      is_new: On later calls, the rows that begin; the others go on.
    """
    session = self.session
    was_seen = np.zeros(session.logits.shape, bool)
    for row, ids in zip(was_seen, seen, strict=False):
      row[[i for i in set(ids) if i < len(row)]] = True
    rows = session.shard((keys, was_seen, np.asarray(counts, np.int32)))
    head = _pick(session.logits, steps.Cursor(*rows), self._rules, self._n_top)
    if self._head is not None:
      head = _where(session.shard(is_new), head, self._head)
    self._head = head
    return jax.tree.map(np.array, hosts.fetch(head[0]))

  def run(self, n_busy: int = 1, limit: int = _MAX_STEPS) -> steps.Drawn:
    """Takes up to `limit` steps, while `n_busy` rows are unfinished."""
    n_steps = min(self._n_steps, limit, _max_steps(self._head[0]))
    began = time.perf_counter()
    n, drawn = self._advance(_steps, np.int32(n_steps), np.int32(n_busy))
    pace = n / (time.perf_counter() - began)
    n_steps = int(np.clip(self._latency * pace, 1, _MAX_STEPS))
    self._n_steps = hosts.gather(n_steps)[0]
    return jax.tree.map(lambda x: x[:, :n], drawn)

  def verify(self, guesses: Any) -> tuple[steps.Drawn, np.ndarray]:
    """Each row's next tokens, to the first that was not guessed; how many."""
    n, drawn = self._advance(speculation.verify, self.session.shard(guesses))
    return drawn, n

  def guess(self, draft: Session, news: np.ndarray, n_guesses: int) -> Array:
    """What a draft would draw next, once it has read the rows' `news`."""
    program = draft.program(speculation.propose, n_guesses, donate_argnums=1)
    guesses, draft.state = program(
      draft.weights,
      draft.state,
      draft.inputs,
      self._rules,
      self._head[1],
      draft.shard(news),
    )
    return guesses

  def _advance(self, function: Any, *args: Any) -> Any:
    session = self.session
    n, drawn, (session.state, *head) = session.program(
      function, donate_argnums=1
    )(
      session.weights,
      (session.state, *self._head),
      session.inputs,
      self._rules,
      *args,
    )
    self._head = tuple(head)
    return hosts.fetch((n, drawn))
