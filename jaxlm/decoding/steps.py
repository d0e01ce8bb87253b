"""The compiled loop that draws tokens, for a session and for an export."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm.core import passes
from jaxlm.decoding import sampling
from jaxlm.shapes import Tree
from jaxlm.transforms.output_layer import is_serial, replace_head

# From a state and [batch, 1] tokens to [batch, vocab] logits and a new state.
Feed = Callable[[Tree, Array], tuple[Array, Tree]]


def run_model(
  model: tl.Layer,
  weights: Tree,
  state: Tree,
  tokens: Array,
  source: Array | None,
  context: tl.Context,
) -> tuple[Array, Tree, Any]:
  """Gives the logits, new state and aux of a one- or two-input model."""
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
) -> tuple[Array, Tree, Any]:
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
    # Finished rows run on. Nothing reads them, so their aux do not matter.
    logits, state, _ = run_model(model, weights, state, token, source, context)
    return logits[:, 0], state

  return feed


class Cursor(NamedTuple):
  """What changes from one token to the next, besides the state."""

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

  @property
  def n_top(self) -> int | None:
    return None if self.top_ids is None else self.top_ids.shape[-1]

  def blank(self, size: int) -> 'Drawn':
    """Room for `size` steps like this one."""
    return jax.tree.map(lambda x: jnp.zeros_like(x).repeat(size, 1), self)

  def put(self, i: Array, step: 'Drawn') -> 'Drawn':
    return jax.tree.map(lambda a, x: a.at[:, i].set(x[:, 0]), self, step)


# A state, and what `pick` gave, which has not been fed yet.
Start = tuple[Tree, Drawn, Cursor]


def where(rows: Array, new: Tree, old: Tree) -> Tree:
  """Chooses between two trees of [batch, ...] arrays, row by row."""
  return jax.tree.map(lambda a, b: jnp.where(rows, a.T, b.T).T, new, old)


def pick(
  logits: Array, cursor: Cursor, rules: Rules, n_top: int | None = None
) -> tuple[Drawn, Cursor]:
  """Draws one step's tokens from [batch, vocab] logits."""
  settings = rules.settings
  changed = sampling.penalise(logits, cursor.seen, settings.repetition_penalty)
  changed = jnp.where(rules.is_banned, -jnp.inf, changed)
  token = sampling.choose(changed, cursor.keys, settings)
  drawn = Drawn(token[:, None])
  if n_top is not None:
    log_probs = jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(log_probs, drawn.tokens, 1)
    top = (x[:, None] for x in jax.lax.top_k(log_probs, n_top))
    drawn = Drawn(drawn.tokens, own, *top)
  return drawn, Cursor(
    cursor.keys + sampling.NEXT_KEY,
    cursor.seen | (drawn.tokens == jnp.arange(logits.shape[1])),
    jnp.where(jnp.asarray(rules.is_stop)[token], 0, cursor.remaining - 1),
  )


def draw(
  feed: Feed,
  start: Start,
  rules: Rules,
  n_steps: Array | int,
  size: int,
  n_busy: Array | int = 1,
) -> tuple[Array, Drawn, Start]:
  """Takes `n_steps`, or stops when fewer than `n_busy` rows are unfinished.

  Returns how many it took; their tokens, in arrays with room for `size`; and
  the next `start`.
  """

  def unfinished(carry: Any) -> Array:
    i, _, (_, _, cursor) = carry
    return (i < n_steps) & ((cursor.remaining > 0).sum() >= n_busy)

  def step(carry: Any) -> Any:
    i, drawn, (state, last, cursor) = carry
    logits, state = feed(state, last.tokens)
    new, cursor = pick(logits, cursor, rules, last.n_top)
    return i + 1, drawn.put(i, new), (state, new, cursor)

  carry = jnp.int32(0), start[1].blank(size), start
  return jax.lax.while_loop(unfinished, step, carry)
