"""From logits to a token. Settings are arrays, or None if left out."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.kernels import hardware

NEXT_KEY = np.array([0, 1], np.uint32)  # Added to a row's key at each token.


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

  def valid(self) -> dict[str, Any]:
    """Each rule, and whether it holds. The settings may be traced."""
    penalty, temperature, top_k, top_p = self
    return {
      'above 0': (penalty > 0) & (penalty < math.inf),
      '0 or more': (temperature >= 0) & (temperature < math.inf),
      'a count, or 0': (top_k >= 0) & (top_k % 1 == 0),
      'from 0 to 1': (top_p >= 0) & (top_p <= 1),
    }

  def checked(self) -> 'Sampling':
    """The settings as arrays of fixed dtypes."""
    rules = zip(self._fields, self, self.valid().items(), strict=True)
    for name, value, (rule, holds) in rules:
      if not holds:
        raise ValueError(f'{name} must be {rule}, not {value}.')
    return Sampling(*map(np.float32, self))


def _mix(x: Any) -> Any:
  """Scrambles uint32s one to one, with MurmurHash3's constants."""
  for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
    x = (x ^ (x >> shift)) * np.uint32(factor)
  return x


def prompt_hashes(prompts: Any, valid: Any = True) -> Any:
  """uint32[...] from [..., length] ids, in NumPy or in JAX."""
  xp = prompts.__array_namespace__()
  places = _mix(xp.arange(prompts.shape[-1], dtype=xp.uint32) + 1)
  terms = _mix(prompts.astype(xp.uint32) + places) * valid
  return terms.sum(-1, dtype=xp.uint32)


def row_keys(seed: Any, hashes: Any, repeats: Any) -> Any:
  """uint32[batch, 2], given how many earlier rows have each row's prompt."""
  xp = hashes.__array_namespace__()
  seed = _mix(xp.asarray(seed).astype(xp.uint32).reshape(1) + 1)
  first = _mix(_mix(hashes ^ seed) + xp.asarray(repeats, dtype=xp.uint32))
  return xp.stack([first, hashes], axis=1)


def _column(setting: Any) -> Array:
  """A setting of each row, or of all, to go with [batch, vocab] logits."""
  return jnp.expand_dims(setting, -1)


def penalise(logits: Array, seen: Any, penalty: Any) -> Array:
  """Makes the tokens that have been `seen`, bool[batch, vocab], less likely."""
  penalty = _column(penalty)
  return jnp.where(
    seen, logits * jnp.where(logits < 0, penalty, 1 / penalty), logits
  )


def _only_where(rows: Array, f: Callable[[Array], Array], x: Array) -> Array:
  """`f(x)` in some rows and `x` in the others. A CPU skips it if it can."""
  if hardware.platform(x) != 'cpu':  # A GPU would wait for the host to branch.
    return jnp.where(rows, f(x), x)
  return jax.lax.cond(
    rows.any(), lambda x: jnp.where(rows, f(x), x), lambda x: x, x
  )


def _keep_top(logits: Array, mass: Array, target: Array) -> Array:
  """Keeps the largest logits whose `mass` reaches `target`, without sorting.

  It finds the cut a digit at a time, on integers that order as the floats do.
  """
  bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
  ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))
  # On an accelerator, a pass costs its launch and not its comparisons.
  is_cpu = hardware.platform(logits) == 'cpu'
  n_bits = 1 if is_cpu else 4
  digits = jnp.arange(1, 2**n_bits, dtype=jnp.uint32)

  def try_digits(cut: Array, shift: Array) -> tuple[Array, None]:
    cuts = cut | digits << shift
    is_above = ranks[:, None] >= cuts[..., None]
    kept = jnp.where(is_above, mass[:, None], 0).sum(-1)
    return jnp.where(kept >= target, cuts, cut).max(1, keepdims=True), None

  shifts = jnp.arange(0, 32, n_bits, dtype=jnp.uint32)[::-1]
  start = jnp.zeros_like(ranks[:, :1])
  cut, _ = jax.lax.scan(try_digits, start, shifts, unroll=not is_cpu)
  return jnp.where(ranks >= cut, logits, -jnp.inf)


def narrow(logits: Array, settings: Sampling) -> Array:
  """Applies temperature, top-k and top-p to [batch, vocab] logits.

  A `top_k` or `top_p` of None is left out of the program.
  """
  _, temperature, k, p = jax.tree.map(_column, settings)

  def top_k(logits: Array) -> Array:
    return _keep_top(logits, jnp.ones((1, 1)), k)

  def top_p(logits: Array) -> Array:
    # The margin keeps rounding from admitting a token past an exact boundary.
    target = jnp.maximum(p - 1e-6, 1e-30)
    return _keep_top(logits, jax.nn.softmax(logits), target)

  temperature = jnp.maximum(temperature, 1e-30)  # Or 0 / 0.
  logits = (logits - logits.max(-1, keepdims=True)) / temperature
  logits = logits if k is None else _only_where(k > 0, top_k, logits)
  return logits if p is None else _only_where(p < 1, top_p, logits)


def choose(logits: Array, keys: Any, settings: Sampling) -> Array:
  """Samples a token for each row, with that row's key: uint32[batch, 2]."""

  def perturb(logits: Array) -> Array:
    typed = jax.random.wrap_key_data(keys, impl='threefry2x32')
    gumbel = functools.partial(jax.random.gumbel, shape=logits.shape[1:])
    return jax.vmap(gumbel)(typed) + narrow(logits, settings)

  scores = _only_where(_column(settings.temperature) > 0, perturb, logits)
  # On a CPU, two plain reductions are several times faster than argmax.
  ids, is_top = jnp.arange(scores.shape[1]), scores == scores.max(1)[:, None]
  return jnp.where(is_top, ids, ids[-1]).min(1)
