"""Learning rates as functions of the step, which counts from 1."""

import math
from collections.abc import Callable

from jaxlm.config import configurable

Schedule = Callable[[int], float]


@configurable
def constant(value: float) -> Schedule:
  """A schedule whose learning rate is `value` at every step."""
  return warmup(0, value)


@configurable
def warmup(n_warmup_steps: int, max_value: float) -> Schedule:
  """A schedule that rises linearly to `max_value` just after the warm-up.

  The warm-up lasts `n_warmup_steps`, and the rate stays constant from then on.
  """
  return lambda step: max_value * min(step / (n_warmup_steps + 1), 1)


@configurable
def warmup_and_rsqrt_decay(n_warmup_steps: int, max_value: float) -> Schedule:
  """A schedule with a linear warm-up and an inverse square root decay.

  It reaches `max_value` just after `n_warmup_steps`, and then falls in
  proportion to 1 / sqrt(step).
  """
  peak = n_warmup_steps + 1
  return lambda step: (
    max_value * min(step / peak, math.sqrt(peak / max(step, 1)))
  )


@configurable
def cosine(
  max_value: float,
  n_steps: int,
  n_warmup_steps: int = 0,
  min_value: float = 0.0,
) -> Schedule:
  """A schedule with a linear warm-up and a cosine decay.

  It reaches `max_value` at step `n_warmup_steps`, falls by half a cosine to
  `min_value` at step `n_steps`, and stays there.
  """
  if not 0 <= n_warmup_steps < n_steps:
    raise ValueError(
      f'n_warmup_steps={n_warmup_steps} must be below n_steps={n_steps}.'
    )

  def schedule(step: int) -> float:
    if step < n_warmup_steps:
      return max_value * step / n_warmup_steps
    progress = min((step - n_warmup_steps) / (n_steps - n_warmup_steps), 1)
    return min_value + (max_value - min_value) * _half_cosine(progress)

  return schedule


@configurable
def multifactor(
  factors: str = 'constant * linear_warmup * rsqrt_decay',
  constant: float = 0.1,
  warmup_steps: int = 400,
  decay_factor: float = 0.5,
  steps_per_decay: int = 20000,
  steps_per_cycle: int = 100000,
  second_constant: float = 0.01,
  second_constant_step: int = 10000,
  minimum: float = 0,
) -> Schedule:
  """A schedule that is a product of named factors, as in Trax.

  Args:
    factors: Names joined by '*'. At step t, 'constant' is `constant`;
      'two_constants' is that until `second_constant_step`; 'linear_warmup' is
      min(t / warmup_steps, 1); 'rsqrt_decay' is 1 / sqrt(max(t, warmup_steps));
      'rsqrt_normalized_decay' is that times sqrt(warmup_steps); 'decay_every'
      falls in stairs; and 'cosine_decay' goes from 1 to 0 in each cycle.
    constant: The value of 'constant', and the first of 'two_constants'.
    warmup_steps: The length of the warm-up. The cosine's cycles start after it.
    decay_factor: What 'decay_every' is multiplied by at each stair.
    steps_per_decay: The length of a stair.
    steps_per_cycle: The length of a cycle of 'cosine_decay'.
    second_constant: The second value of 'two_constants'.
    second_constant_step: The step at which it takes over.
    minimum: The least learning rate.
  """
  known: dict[str, Schedule] = {
    'constant': lambda t: constant,
    'two_constants': lambda t: (
      constant if t < second_constant_step else second_constant
    ),
    'linear_warmup': lambda t: t / warmup_steps if t < warmup_steps else 1,
    'rsqrt_decay': lambda t: max(t, warmup_steps, 1) ** -0.5,
    'rsqrt_normalized_decay': lambda t: (
      (warmup_steps / max(t, warmup_steps, 1)) ** 0.5
    ),
    'decay_every': lambda t: decay_factor ** (t // steps_per_decay),
    'cosine_decay': lambda t: _half_cosine(
      max(t - warmup_steps, 0) / steps_per_cycle % 1
    ),
  }
  names = [name.strip() for name in factors.split('*')]
  for name in names:
    if name not in known:
      raise ValueError(f'No factor is called {name!r}; use {", ".join(known)}.')
  return lambda step: max(math.prod(known[n](step) for n in names), minimum)


def _half_cosine(progress: float) -> float:
  return (1 + math.cos(math.pi * progress)) / 2
