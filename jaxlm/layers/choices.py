"""Discrete choices, which a second run of a layer has to repeat.

The backward pass of a reversible stack rebuilds a layer's inputs, up to
rounding. That is enough to change an argmax, and with it the gradient.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.core import passes
from jaxlm.core.auxiliary import Choice


def choose(scores: Array, mirrored: bool = False, time_axis: int = 1) -> Array:
  """The argmax of [batch, length, ..., options], for use in a `forward`.

  Reversible stacks repeat it, and `jaxlm.testing` knows of its ties. If
  `mirrored`, the options go on with their negatives.
  """

  def decide(scores: Array) -> Choice:
    choice = _best(scores, mirrored)
    return (
      Choice(*(x.swapaxes(1, time_axis) for x in choice))
      if time_axis != 1
      else choice
    )

  winner = _recorded(decide, scores)
  return winner if time_axis == 1 else winner.swapaxes(1, time_axis)


def choose_top(scores: Array, k: int) -> Array:
  """As `choose`, for the `k` best options: [batch, length, ..., k], sorted."""

  def decide(scores: Array) -> Choice:
    top, winners = jax.lax.top_k(scores, min(k + 1, scores.shape[-1]))
    # Only the last place is contested; the order of the others does not matter.
    lead = (top[..., k - 1] - top[..., -1]) / abs(scores).max(-1)
    winners = jnp.sort(winners[..., :k])
    return Choice(winners, jnp.broadcast_to(lead[..., None], winners.shape))

  return _recorded(decide, scores)


def _recorded(decide: Callable[[Array], Choice], scores: Array) -> Array:
  """The winner of a choice that is new, or that this pass has to repeat."""
  call = passes.running()
  key = call.path, call.run.uses[call.path]
  call.run.uses[call.path] += 1
  if (choice := call.run.known_choices.get(key)) is None:
    choice = decide(jax.lax.stop_gradient(scores).astype(jnp.float32))
  call.run.aux.choices[key] = choice
  return choice.winner


def _best(scores: Array, mirrored: bool) -> Choice:
  n = scores.shape[-1]
  options = jnp.arange(n)
  if mirrored:
    options, scores = options + n * (scores < 0), abs(scores)
  top = scores.max(-1)
  # On a CPU, two plain reductions are several times faster than argmax.
  last = n * (1 + mirrored) - 1
  winner = jnp.where(scores == top[..., None], options, last).min(-1)
  second = jnp.where(options == winner[..., None], -jnp.inf, scores).max(-1)
  return Choice(winner, (top - second) / abs(scores).max(-1))
