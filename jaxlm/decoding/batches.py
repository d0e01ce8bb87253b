"""The engine's batch on the device: a compiled loop that reuses its caches."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import hosts
from jaxlm import layers as tl
from jaxlm.core import cache
from jaxlm.decoding import sampling, speculation, steps
from jaxlm.decoding.requests import Request
from jaxlm.decoding.session import Session, id_mask
from jaxlm.kernels import hardware
from jaxlm.shapes import Tree, power_of_two

_MAX_STEPS = 256  # In one call of the compiled loop.
_MAX_TOP = 2**22  # Alternatives that such a call may list, over all its rows.
# Steps between two tests of the loop's condition. For each test a GPU waits for
# the host, but it needs none in a loop of known length.
STRIDES = {'cpu': 1, 'gpu': 8, 'tpu': 1}
_LEAST_READ = 2048  # Entries of a KV cache. Less is not worth another program.
_pick = jax.jit(steps.pick, static_argnums=3)
_where = jax.jit(steps.where)
_take = jax.jit(lambda values, rows: jax.tree.map(lambda x: x[rows], values))


@jax.jit
def _longest(state: Tree, remaining: Array) -> Array:
  """The most positions that any sequence has in a row that wants tokens."""
  # A sequence with other rows than the batch's counts in all of them.
  counts: list[Any] = [x.count for x in cache.counters(state)]
  wants = remaining[:, None] > 0
  counts = [x * wants if len(x) == len(wants) else x for x in counts]
  return jnp.array([0, *(x.max() for x in counts)]).max()


def _max_steps(last: steps.Sampled) -> int:
  n_listed = len(last.tokens) * (last.n_top or 1)
  # Rounded down to a power of two, so that a stride divides it.
  most = power_of_two(max(_MAX_TOP // n_listed, 1) + 1) // 2
  return min(most, _MAX_STEPS)


def _steps(
  model: tl.Layer,
  weights: Tree,
  carry: steps.Carry,
  inputs: tuple[Array | None, tl.Context],
  config: steps.SamplingConfig,
  n_steps: Array,
  n_busy: Array,
) -> Any:
  feed = steps.feeder(model, weights, *inputs)
  size = _max_steps(carry[1])
  stride = min(STRIDES[hardware.platform(weights)], size)
  return steps.sample(feed, carry, config, n_steps, size, n_busy, stride)


class Batch:
  """Samples tokens for a fixed number of rows. A free row's are garbage.

  Args:
    sessions: The model's and then any draft's. Their states move on.
    n_top: If given, tokens have log-probabilities and so many alternatives.
  """

  def __init__(
    self, sessions: Sequence[Session], n_top: int | None = None
  ) -> None:
    self.sessions = list(sessions)
    self._n_top = n_top and min(n_top, sessions[0].vocab_size)
    self._n_drafted: dict[int, int] = {}  # A row's tokens that the draft read.
    self._on_cpu = hardware.platform(sessions[0].logits) == 'cpu'
    # The settings that no request has used. A CPU skips them by branching.
    self._unused = set() if self._on_cpu else {'top_k', 'top_p'}
    self._pace = 0.0  # Steps a second.
    # The tokens that are not fed yet, the SamplingState and the SamplingConfig.
    self._rows: Any = None

  @property
  def size(self) -> int:
    return len(self.sessions[0].logits)

  def fit(self, others: Sequence[Session]) -> bool:
    """Resizes the caches to take rows of `others`; False if it cannot."""
    pairs = list(zip(self.sessions, others, strict=True))
    if not all(own.can_take_rows_of(other) for own, other in pairs):
      return False
    for own, other in pairs:
      own.resize_like(other)
    return True

  def keep(self, rows: Sequence[int], size: int) -> None:
    """Becomes a batch of `size`, in which those rows come first."""
    places = np.resize(np.array(rows, np.int32), size)
    self.sessions = [each.select(places, keeps=False) for each in self.sessions]
    shard = self.sessions[0].shard
    last, state, config = shard(_take(self._rows, shard(places)))
    remaining = state.remaining * shard(np.arange(size) < len(rows))
    self._rows = last, state._replace(remaining=remaining), config
    self._n_drafted = {i: self._n_drafted[row] for i, row in enumerate(rows)}

  def replace(self, others: Sequence[Session], places: np.ndarray) -> None:
    """Row i becomes the others' row `places[i]`, unless that is -1."""
    for own, other in zip(self.sessions, others, strict=True):
      own.replace(other, places)

  def begin(self, requests: Mapping[int, Request]) -> steps.Sampled:
    """Starts a request in each of some rows, and gives their first tokens.

    Those do not wait for the loop to compile.
    """
    session, size = self.sessions[0], self.size
    keys, counts = np.zeros((size, 2), np.uint32), np.zeros(size, np.int32)
    seen, is_banned, is_stop = np.zeros((3, *session.logits.shape), bool)
    settings = np.tile(
      np.array(sampling.Sampling(temperature=0), 'float32'), (size, 1)
    )
    mask = functools.cache(lambda ids: id_mask(ids, session.vocab_size))
    for row, request in requests.items():
      keys[row], counts[row] = request.key, request.budget
      seen[row] = id_mask(request.tokens, session.vocab_size)
      is_banned[row], is_stop[row] = mask(request.ban), mask(request.stop_ids)
      settings[row], self._n_drafted[row] = (
        request.sampling,
        len(request.tokens),
      )
    plain = sampling.Sampling()._asdict()
    self._unused = {
      name
      for name in self._unused
      if all(
        getattr(x.sampling, name) == plain[name] for x in requests.values()
      )
    }
    state, config = session.shard(
      (
        steps.SamplingState(keys, seen, counts),
        steps.SamplingConfig(
          sampling.Sampling(*settings.T), is_banned, is_stop
        ),
      )
    )
    rows = (
      *_pick(session.logits, state, self._pruned(config), self._n_top),
      config,
    )
    if self._rows is not None:
      is_new = session.shard(np.isin(np.arange(size), list(requests)))
      rows = _where(is_new, rows, self._rows)
    self._rows = rows
    return jax.tree.map(np.array, hosts.fetch(rows[0]))

  def run(self, latency: float, n_busy: int = 1) -> steps.Sampled:
    """Decodes for about `latency` seconds, while `n_busy` rows want tokens."""
    n_steps = np.clip(latency * self._pace, 1, _max_steps(self._rows[0]))
    began = time.perf_counter()
    n, sampled = self._advance(
      _steps, np.int32(n_steps), np.int32(n_busy), n_filled=self._n_filled()
    )
    # Every host must take as many steps.
    self._pace = hosts.gather(int(n / (time.perf_counter() - began)))[0]
    return jax.tree.map(lambda x: x[:, :n], sampled)

  def verify(self, guesses: Any) -> tuple[steps.Sampled, np.ndarray]:
    """Each row's next tokens, to the first that was not guessed; how many."""
    guesses = self.sessions[0].shard(guesses)
    n, sampled = self._advance(speculation.verify, guesses)
    return sampled, n

  def guess(self, requests: Mapping[int, Request], n_guesses: int) -> Array:
    """[batch, n_guesses] tokens that the draft would sample next."""
    unread = np.full((self.size, n_guesses + 1), -1, np.int32)
    for row, request in requests.items():
      new = request.tokens[self._n_drafted[row] :]
      unread[row, : len(new)], self._n_drafted[row] = new, len(request.tokens)
    draft, (_, state, config) = self.sessions[1], self._rows
    program = draft.program(speculation.propose, n_guesses, donate_argnums=1)
    guesses, draft.state = program(
      draft.weights,
      draft.state,
      draft.inputs,
      self._pruned(config),
      state,
      draft.shard(unread),
    )
    return guesses

  def _pruned(self, config: steps.SamplingConfig) -> steps.SamplingConfig:
    settings = config.settings._replace(**dict.fromkeys(self._unused))
    return config._replace(settings=settings)

  def _n_filled(self) -> int | None:
    """A round bound on the positions after the next call, if it saves reads."""
    session = self.sessions[0]
    capacity = session.inputs[1].capacity or 0
    if self._on_cpu or capacity <= _LEAST_READ:
      return None
    n = hosts.fetch(_longest(session.state, self._rows[1].remaining))
    bound = max(power_of_two(int(n) + _MAX_STEPS), _LEAST_READ)
    return bound if bound < capacity else None

  def _advance(
    self, function: Any, *args: Any, n_filled: int | None = None
  ) -> Any:
    session, (*head, config) = self.sessions[0], self._rows
    source, context = session.inputs
    inputs = source, dataclasses.replace(context, n_filled=n_filled)
    program = session.program(function, donate_argnums=1)
    n, sampled, (session.state, *head) = program(
      session.weights,
      (session.state, *head),
      inputs,
      self._pruned(config),
      *args,
    )
    self._rows = *head, config
    return hosts.fetch((n, sampled))
