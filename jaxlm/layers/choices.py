"""Discrete choices, which a second run of a layer has to repeat.

The backward pass of a reversible stack rebuilds a layer's inputs, up to
rounding. That is enough to change an argmax, and with it the gradient.
"""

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
  call = passes.running()
  key = call.path, call.run.uses[call.path]
  call.run.uses[call.path] += 1
  if (choice := call.run.known_choices.get(key)) is None:
    choice = _best(jax.lax.stop_gradient(scores).astype(jnp.float32), mirrored)
    if time_axis != 1:
      choice = Choice(*(x.swapaxes(1, time_axis) for x in choice))
  call.run.aux.choices[key] = choice
  winner = choice.winner
  return winner if time_axis == 1 else winner.swapaxes(1, time_axis)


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
