"""From completions to rewards, and from a group's rewards to advantages."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config import configurable
from jaxlm.layers.losses.objective import named_arguments

Reward = Callable[..., Sequence[float | None]]
SCALINGS = 'group', 'batch', None
_EPSILON = 1e-4  # Added to a standard deviation, as in TRL.


class RewardError(ValueError):
  """A reward function has failed. The Loop saves, as no step is affected."""


@configurable
def exact_match(
  texts: Sequence[str], finished: Sequence[bool], answer: Sequence[Any]
) -> list[float]:
  """A reward: 1 for a completion that ended and is the record's `answer`."""
  if None in answer:
    raise ValueError('A record has no answer.')
  # A table's column of whole numbers may well be read as floats.
  whole = (
    int(x) if isinstance(x, float) and x.is_integer() else x for x in answer
  )
  return [
    float(has_ended and text.strip() == str(wanted).strip())
    for text, has_ended, wanted in zip(texts, finished, whole, strict=True)
  ]


def total(
  functions: Sequence[Reward], columns: Mapping[str, list[Any]]
) -> np.ndarray:
  """The sum of some reward functions, [n], given lists of n values by name."""
  n = len(columns['texts'])
  sums = np.zeros(n)
  for f in functions:
    name = f'The reward function {getattr(f, "__name__", f)}'
    arguments = named_arguments(f, columns, name)
    try:
      given = f(**arguments)
    except Exception as error:
      cause = str(error).partition('\n  In call to configurable')[0]
      raise RewardError(
        f'{name} raised {type(error).__name__}: {cause} (`jaxlm --debug ...` '
        'shows where.)'
      ) from error
    values = np.asarray(given, object)
    if values.shape != (n,):
      raise RewardError(
        f'{name} must return a list with a number for each of {n} '
        f'completions, not {given!r:.60}.'
      )
    for i, value in enumerate(values):
      is_number = isinstance(value, numbers.Real | np.bool_)
      if not (value is None or (is_number and math.isfinite(value))):
        raise RewardError(
          f'{name} gave {value!r:.40} for {columns["texts"][i]!r:.60}.'
        )
      sums[i] += value or 0
  return sums


def advantages(rewards: np.ndarray, scaling: str | None) -> np.ndarray:
  """[groups, size] rewards less their group's mean.

  They are divided by the standard deviation of the 'group' or of the 'batch',
  unless `scaling` is None.
  """
  centred = rewards - rewards.mean(1, keepdims=True)
  centred[np.ptp(rewards, axis=1) == 0] = 0  # The mean may have been rounded.
  if scaling is None:
    return centred
  axis = 1 if scaling == 'group' else None
  return centred / (rewards.std(axis, ddof=1, keepdims=True) + _EPSILON)
