"""The compiled loop that draws tokens, for a session and for an export."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm.decoding import sampling
from jaxlm.shapes import Tree

# From a state and [batch] tokens, to [batch, vocab] logits and the next state.
Feed = Callable[[Tree, Array], tuple[Array, Tree]]


def run_model(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, Any]:
  """Gives the logits, new state and notes of a one- or two-input model."""
  inputs = tokens if source is None else (source, tokens)
  outputs, state, notes = model.apply(inputs, weights, state, context=context)
  logits = outputs[0] if model.n_out > 1 else outputs
  return logits.astype(jnp.float32), state, notes


def prefill(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, Any]:
  """As `run_model`, with the logits of each row's last real token alone."""
  logits, state, notes = run_model(
    model, weights, state, tokens, source, context
  )
  last = jnp.ravel(context.count(tokens.shape[1])) - 1
  return logits[jnp.arange(len(logits)), last], state, notes


def feeder(
  model: tl.Layer, weights: Tree, source: Array | None, context: tl.Context
) -> Feed:
  def feed(state: Tree, token: Array) -> tuple[Array, Tree]:
    # Finished rows run on. Nothing reads them, so their notes do not matter.
    logits, state, _ = run_model(
      model, weights, state, token[:, None], source, context
    )
    return logits[:, 0], state

  return feed


class Cursor(NamedTuple):
  """What changes from one step to the next."""

  state: Tree
  logits: Array  # [batch, vocab], for the next token.
  keys: Array  # [batch, 2]; the second word counts the row's tokens.
  seen: Array  # [batch, vocab]
  remaining: Array  # [batch], the tokens that each row still wants.


class Rules(NamedTuple):
  """What does not."""

  settings: sampling.Sampling
  is_banned: Any  # [vocab]
  is_stop: Any


class Drawn(NamedTuple):
  """[batch, steps] tokens and, if asked for, what the model made of them."""

  tokens: Any
  log_probs: Any = None
  top_log_probs: Any = None  # [batch, steps, n_top]
  top_ids: Any = None


def draw(
  feed: Feed,
  cursor: Cursor,
  rules: Rules,
  n_steps: Array,
  size: int,
  n_top: int | None = None,
) -> tuple[Array, Drawn, Cursor]:
  """Takes `n_steps`, or fewer if all rows finish, and says how many it took.

  The results have room for `size` steps.
  """

  def pick(cursor: Cursor) -> Drawn:
    settings = rules.settings
    logits = sampling.penalise(
      cursor.logits, cursor.seen, settings.repetition_penalty
    )
    logits = jnp.where(rules.is_banned, -jnp.inf, logits)
    token = sampling.choose(logits, cursor.keys, settings)
    if n_top is None:
      return Drawn(token)
    log_probs = jax.nn.log_softmax(cursor.logits)
    own = jnp.take_along_axis(log_probs, token[:, None], 1)[:, 0]
    return Drawn(token, own, *jax.lax.top_k(log_probs, n_top))

  def unfinished(carry: tuple[Array, Drawn, Cursor]) -> Array:
    i, _, cursor = carry
    return (i < n_steps) & (cursor.remaining.max() > 0)

  def step(carry: tuple[Array, Drawn, Cursor]) -> tuple[Array, Drawn, Cursor]:
    i, drawn, cursor = carry
    token = (new := pick(cursor)).tokens
    logits, state = feed(cursor.state, token)
    cursor = Cursor(
      state,
      logits,
      cursor.keys + sampling.NEXT_KEY,
      cursor.seen | (token[:, None] == jnp.arange(logits.shape[1])),
      jnp.where(jnp.asarray(rules.is_stop)[token], 0, cursor.remaining - 1),
    )
    return (
      i + 1,
      jax.tree.map(lambda a, x: a.at[:, i].set(x), drawn, new),
      cursor,
    )

  empty = jax.tree.map(
    lambda x: jnp.zeros((x.shape[0], size, *x.shape[1:]), x.dtype),
    jax.eval_shape(pick, cursor),
  )
  return jax.lax.while_loop(unfinished, step, (jnp.int32(0), empty, cursor))
