"""Logits and log-probabilities of given texts, in bounded memory."""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlm import hosts, sharding
from jaxlm import layers as tl
from jaxlm.core import passes, tree
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.decoding import checks, session, steps
from jaxlm.decoding.requests import window_at
from jaxlm.kernels import hardware
from jaxlm.layers.combinators import is_serial
from jaxlm.shapes import Tree, power_of_two
from jaxlm.transforms.output_layer import replace_head

_LOGITS_AT_ONCE = 512  # Tokens.


def _pick(logits: Array, targets: Array) -> Array:
  logits = logits.astype(jnp.float32)
  return -optax.softmax_cross_entropy_with_integer_labels(logits, targets)


def _log_probs(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  targets: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, AuxOutputs]:
  """As `steps.run_model`, with each target's log-probability: [batch, length].

  The output layer runs on some positions at a time.
  """
  beside = tl.Fn('WithTargets', lambda x: (x, targets), n_out=2)
  pick = tl.Fn('LogProbability', _pick)
  pick.pointwise = True
  short = replace_head(
    model if is_serial(model) else tl.Serial(model),
    lambda head: [beside, tl.ChunkPositions([head, pick], _LOGITS_AT_ONCE)],
  )
  with passes.scratch():
    model.weights, model.state = weights, state
    scores, short.state, aux = steps.run_model(
      short, short.weights, short.state, tokens, source, context
    )
    return scores, model.state, aux


class Scorer:
  """Runs a model over rows of ids.

  Args:
    model: In eval mode, with its weights.
    decoder: Gives the same model in predict mode, to read long rows a chunk at
      a time. If it gives None, they are read whole.
    window: The most tokens that are scored together.
    dtype: Of matrix products.
    control_ids: As for Generator.
  """

  def __init__(
    self,
    model: tl.Layer,
    decoder: Callable[[], tl.Layer | None],
    window: int,
    dtype: Any,
    control_ids: Collection[int],
  ) -> None:
    self._model, self._decoder = model, decoder
    self._window, self._control_ids = window, control_ids
    self._dtype, self._mesh = dtype, sharding.mesh_of(model.weights)

  def logits(self, tokens: np.ndarray, sources: Sequence[np.ndarray]) -> Array:
    """[batch, length] ids -> logits, in which row t predicts token t + 1."""
    is_ragged = len({len(source) for source in sources}) > 1
    if is_ragged and not tree.unwrap(self._model).masks_source_padding:
      raise ValueError(
        'This model does not set masks_source_padding, so padding would change '
        'its logits. Give sources of one length in each call.'
      )
    length = tokens.shape[1]
    # A causal model does not see padding at the right.
    ids, _ = session.pad(list(tokens), session.bucket(length + 1, self._window))
    logits, _ = self._run(
      steps.run_model, self._model, self._model.state, [ids], sources
    )
    return logits[:, 1 : length + 1]

  def log_probs(
    self, rows: Sequence[np.ndarray], sources: Sequence[np.ndarray]
  ) -> list[np.ndarray]:
    """Of each row's tokens, but for the first if there is no start token."""
    window, kept = self._window, self._window // 2
    unscored = int(not checks.has_start_token(self._model))
    # (row, where the window starts, how many of its tokens are only context)
    jobs = [
      (i, start, kept if start else unscored)
      for i, row in enumerate(rows)
      for start in range(
        0, max(len(row) - kept, min(len(row), 1)), window - kept
      )
    ]
    # Sources share an array only if they have one length once it is padded.
    widths = [session.pad_sources(self._model, [s]).shape[1] for s in sources]
    by_shape = collections.defaultdict(list)
    for i, start, skip in jobs:
      length = session.bucket(min(len(rows[i]) - start, window), window)
      by_shape[length, widths[i] if sources else 0].append((i, start, skip))

    scores = [np.zeros(len(row), np.float32) for row in rows]
    for (length, width), group in by_shape.items():
      size = max(session.CHUNK // (length + width), 1)
      size = min(size, power_of_two(len(group)))
      for first in range(0, len(group), size):
        batch = group[first : first + size]
        batch += batch[-1:] * (size - len(batch))  # One shape for all.
        pieces = [
          window_at(rows[i], start, window, self._control_ids)
          for i, start, _ in batch
        ]
        picked = sources and [sources[i] for i, _, _ in batch]
        results = self._score(pieces, picked, length)
        for (i, start, skip), piece, result in zip(
          batch, pieces, results, strict=True
        ):
          new = result[skip : len(piece)]
          scores[i][start + skip : start + len(piece)] = new
    return [row[unscored:] for row in scores]

  def _score(
    self, rows: list[np.ndarray], sources: Sequence[np.ndarray], length: int
  ) -> np.ndarray:
    """[batch, at least the longest row], from rows that fit in `length`."""
    ids, _ = session.pad(rows, length)
    if length <= session.CHUNK or (model := self._decoder()) is None:
      model = self._model
      scores, _ = self._run(_log_probs, model, model.state, [ids, ids], sources)
      return hosts.fetch(scores)

    chunks = []
    fed = np.pad(ids, [(0, 0), (1, 0)])[:, :-1]  # After the start token.
    n_source = max(map(len, sources), default=0)
    capacity = session.capacity(model, length, session.bucket(n_source))
    state = model.state
    for start in range(0, max(map(len, rows)), session.CHUNK):
      chunk = [x[:, start : start + session.CHUNK] for x in (fed, ids)]
      scores, state = self._run(
        _log_probs, model, state, chunk, sources, capacity
      )
      chunks.append(hosts.fetch(scores))
    return np.hstack(chunks)

  def _run(
    self,
    function: Callable[..., Any],
    model: tl.Layer,
    state: Tree,
    arrays: list[np.ndarray],
    sources: Sequence[np.ndarray],
    capacity: int | None = None,
  ) -> tuple[Array, Tree]:
    if (function,) not in model.programs:
      bound = functools.partial(function, model)
      model.programs[function,] = hardware.jit(bound)
    source = session.pad_sources(model, sources) if sources else None
    batch = sharding.shard_batch((*arrays, source), self._mesh)
    context = tl.Context(dtype=self._dtype, capacity=capacity)
    result, state, aux = model.programs[function,](
      model.weights, state, *batch, context
    )
    aux.enforce()
    return result, state
