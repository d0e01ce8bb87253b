"""From logits to a token. Every setting is data, so none recompiles."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Sampling(NamedTuple):
  """How to choose a token; the settings apply in this order.

  Attributes:
    repetition_penalty: Shrinks a seen token's logit if it is positive, and
      stretches it if it is negative.
    temperature: Divides the logits; 0 is greedy.
    top_k: Keeps so many of the likeliest tokens; 0 keeps all.
    top_p: Keeps the fewest whose probabilities add up to this. Like top_k, it
      keeps any that tie with the last.
  """

  repetition_penalty: Any = 1.0
  temperature: Any = 1.0
  top_k: Any = 0
  top_p: Any = 1.0

  def checked(self) -> 'Sampling':
    """The settings as arrays of fixed dtypes."""
    for name, is_valid, rule in (
      ('repetition_penalty', 0 < self.repetition_penalty < math.inf, 'above 0'),
      ('temperature', 0 <= self.temperature < math.inf, '0 or more'),
      ('top_k', self.top_k >= 0 and self.top_k % 1 == 0, 'a count, or 0'),
      ('top_p', 0 <= self.top_p <= 1, 'from 0 to 1'),
    ):
      if not is_valid:
        raise ValueError(f'{name} must be {rule}, not {getattr(self, name)}.')
    return Sampling(*map(np.float32, self))


def penalise(logits: Array, seen: Array, penalty: Array) -> Array:
  return jnp.where(
    seen, logits * jnp.where(logits < 0, penalty, 1 / penalty), logits
  )


def _keep_top(logits: Array, mass: Array, target: Array) -> Array:
  """Keeps the largest logits whose `mass` reaches `target`, without sorting.

  It finds the cut a bit at a time, on integers that order as the floats do.
  """
  bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
  ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))

  def try_bit(cut: Array, bit: Array) -> tuple[Array, None]:
    kept = jnp.where(ranks >= cut | bit, mass, 0).sum(-1, keepdims=True)
    return jnp.where(kept >= target, cut | bit, cut), None

  high_to_low = 1 << jnp.arange(32, dtype=jnp.uint32)[::-1]
  cut, _ = jax.lax.scan(try_bit, jnp.zeros_like(ranks[:, :1]), high_to_low)
  return jnp.where(ranks >= cut, logits, -jnp.inf)


def narrow(logits: Array, settings: Sampling) -> Array:
  """Applies temperature, top-k and top-p to [batch, vocab] logits."""

  def top_k(logits: Array) -> Array:
    return _keep_top(logits, jnp.ones(()), settings.top_k)

  def top_p(logits: Array) -> Array:
    # The margin keeps rounding from admitting a token past an exact boundary.
    target = jnp.maximum(settings.top_p - 1e-6, 1e-30)
    return _keep_top(logits, jax.nn.softmax(logits), target)

  temperature = jnp.maximum(settings.temperature, 1e-30)  # Or 0 / 0.
  logits = (logits - logits.max(-1, keepdims=True)) / temperature
  logits = jax.lax.cond(settings.top_k > 0, top_k, lambda x: x, logits)
  return jax.lax.cond(settings.top_p < 1, top_p, lambda x: x, logits)


def choose(logits: Array, keys: Array, settings: Sampling) -> Array:
  """Draws a token for each row, with that row's key: uint32[batch, 2]."""

  def draw() -> Array:
    row_keys = jax.random.wrap_key_data(keys, impl='threefry2x32')
    return jax.vmap(jax.random.categorical)(row_keys, narrow(logits, settings))

  return jax.lax.cond(settings.temperature > 0, draw, lambda: logits.argmax(-1))
