"""Discrete choices, which a second run of a layer has to repeat.

The backward pass of a reversible stack rebuilds a layer's inputs, up to
rounding. That is enough to change an argmax, and with it the gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.layers import frame


class Choice(NamedTuple):
  winner: Array
  margin: Array  # The winner's lead, as a share of the largest magnitude.


def choose(scores: Array) -> Array:
  """The argmax of [batch, length, ..., options], for use in a `forward`.

  Reversible stacks repeat it, and `jaxlm.testing` knows of its ties.
  """
  call = frame.running()
  made = {} if call.run.choices is None else call.run.choices
  key = call.path, call.run.uses[call.path]
  call.run.uses[call.path] += 1
  if key not in made:
    scores = jax.lax.stop_gradient(scores).astype(jnp.float32)
    top, options = scores.max(-1), jnp.arange(scores.shape[-1])
    # On a CPU, two plain reductions are several times faster than argmax.
    index = jnp.where(scores == top[..., None], options, options[-1]).min(-1)
    second = jnp.where(options == index[..., None], -jnp.inf, scores).max(-1)
    made[key] = Choice(index, (top - second) / abs(scores).max(-1))
  return made[key].winner
