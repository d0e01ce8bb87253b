"""The compiled loop that samples tokens, for the engine and for an export."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm.core import passes
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.decoding import sampling
from jaxlm.layers.combinators import is_serial
from jaxlm.shapes import Tree
from jaxlm.transforms.output_layer import replace_head

# From a state and [batch, 1] tokens to [batch, vocab] logits and a new state.
Feed = Callable[[Tree, Array], tuple[Array, Tree]]


def run_model(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, AuxOutputs]:
  """The logits, new state and `aux` of a one- or two-input model."""
  inputs = tokens if source is None else (source, tokens)
  outputs, state, aux = model.apply(inputs, weights, state, context=context)
  logits = outputs[0] if model.n_out > 1 else outputs
  return logits.astype(jnp.float32), state, aux


def prefill(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, AuxOutputs]:
  """As `run_model`, with the logits of each row's last real token alone."""
  last = jnp.ravel(context.count(tokens.shape[1])) - 1
  cut = tl.Fn('LastPosition', lambda x: x[jnp.arange(len(x)), last, None])
  # The output layer, which may be most of the work, runs after the cut.
  whole = model if is_serial(model) else tl.Serial(model)
  short = replace_head(whole, lambda head: [cut, head])
  with passes.scratch():
    model.weights, model.state = weights, state
    logits, short.state, aux = run_model(
      short, short.weights, short.state, tokens, source, context
    )
    return logits[:, 0], model.state, aux


def feeder(
  model: tl.Layer, weights: Tree, source: Array | None, context: tl.Context
) -> Feed:
  def feed(state: Tree, token: Array) -> tuple[Array, Tree]:
    # Finished rows run on. Nothing reads them, so no range is checked.
    logits, state, _ = run_model(model, weights, state, token, source, context)
    return logits[:, 0], state

  return feed


class SamplingState(NamedTuple):
  """What sampling carries from one token to the next, for each row."""

  keys: Array | np.ndarray  # uint32[batch, 2]; the second word counts tokens.
  seen: Array | np.ndarray  # bool[batch, vocab], for the repetition penalty.
  remaining: Any  # int[batch], the tokens that each row still wants.


class SamplingConfig(NamedTuple):
  """Sampling settings, passed as arrays so that a change compiles nothing.

  Each has a batch axis in front, or else holds for all rows.
  """

  settings: sampling.Sampling
  is_banned: Array | np.ndarray  # bool[vocab]
  is_stop: Array | np.ndarray  # bool[vocab]


class Sampled(NamedTuple):
  """[batch, steps] tokens and, if asked for, their log-probabilities."""

  tokens: Any  # Arrays on the device, and one row's lists on the host.
  log_probs: Any = None
  top_log_probs: Any = None  # [batch, steps, n_top]
  top_ids: Any = None

  @property
  def n_top(self) -> int | None:
    return None if self.top_ids is None else self.top_ids.shape[-1]

  def blank(self, size: int) -> 'Sampled':
    """Room for `size` steps like this one."""
    return jax.tree.map(lambda x: jnp.zeros_like(x).repeat(size, 1), self)

  def put(self, i: Array, step: 'Sampled') -> 'Sampled':
    return jax.tree.map(lambda a, x: a.at[:, i].set(x[:, 0]), self, step)


# The loop's carry: the model's state, and what `pick` gave and is not fed yet.
Carry = tuple[Tree, Sampled, SamplingState]


def where(rows: Array, new: Tree, old: Tree) -> Tree:
  """Chooses between two trees of [batch, ...] arrays, row by row."""
  return jax.tree.map(lambda a, b: jnp.where(rows, a.T, b.T).T, new, old)


def pick(
  logits: Array,
  progress: SamplingState,
  config: SamplingConfig,
  n_top: int | None = None,
) -> tuple[Sampled, SamplingState]:
  """Draws one step's tokens from [batch, vocab] logits."""
  settings = config.settings
  changed = sampling.penalise(
    logits, progress.seen, settings.repetition_penalty
  )
  changed = jnp.where(config.is_banned, -jnp.inf, changed)
  token = sampling.choose(changed, progress.keys, settings)
  sampled = Sampled(token[:, None])
  if n_top is not None:
    log_probs = jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(log_probs, sampled.tokens, 1)
    top = (x[:, None] for x in jax.lax.top_k(log_probs, n_top))
    sampled = Sampled(sampled.tokens, own, *top)
  is_token = sampled.tokens == jnp.arange(logits.shape[1])
  stops = (is_token & config.is_stop).any(1)
  return sampled, SamplingState(
    progress.keys + sampling.NEXT_KEY,
    progress.seen | is_token,
    jnp.where(stops, 0, progress.remaining - 1),
  )


def sample(
  feed: Feed,
  start: Carry,
  config: SamplingConfig,
  n_steps: Array | int,
  size: int,
  n_busy: Array | int = 1,
  stride: int = 1,
) -> tuple[Array, Sampled, Carry]:
  """Takes `n_steps`, or stops when fewer than `n_busy` rows are unfinished.

  Returns how many it took; their tokens, in arrays with room for `size`; and
  the next `start`. It takes `stride` steps at a time, so `n_steps` rounded up
  to a multiple of that must fit in `size`.
  """

  def unfinished(carry: Any) -> Array:
    i, _, (_, _, progress) = carry
    return (i < n_steps) & ((progress.remaining > 0).sum() >= n_busy)

  def step(carry: Any) -> Any:
    i, sampled, (state, last, progress) = carry
    logits, state = feed(state, last.tokens)
    new, progress = pick(logits, progress, config, last.n_top)
    return i + 1, sampled.put(i, new), (state, new, progress)

  def several(carry: Any) -> Any:
    return jax.lax.fori_loop(0, stride, lambda _, x: step(x), carry)

  carry = jnp.int32(0), start[1].blank(size), start
  return jax.lax.while_loop(unfinished, several if stride > 1 else step, carry)
