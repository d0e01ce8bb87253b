"""Policies: (observations, actions) -> (log-probabilities, values).

Observations are [batch, T + 1, ...] and actions [batch, T, ...]. The results
are [batch, T + 1, controls, choices] and [batch, T + 1].
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxlm import layers as tl
from jaxlm import models
from jaxlm.config import configurable
from jaxlm.rl import space_serializer
from jaxlm.rl.serialization_utils import Deinterleave, Interleave, Serialize
from jaxlm.rl.space_serializer import SpaceSerializer


def _value() -> list[tl.Layer]:
  return [tl.Dense(1).named('value'), tl.Flatten()]


def RawPolicy(seq_model: tl.Layer, n_controls: int, n_actions: int) -> tl.Layer:
  """Puts the two heads on a model of the observations as they are."""
  choices = [
    tl.Dense(n_controls * n_actions).named('choices'),
    tl.Fn('ByControl', lambda x: x.reshape(*x.shape[:2], n_controls, -1)),
    tl.LogSoftmax(),
  ]
  return tl.Serial(
    tl.Select([0], n_in=2), seq_model, tl.Dup(), tl.Parallel(choices, _value())
  )


def SerializedPolicy(
  seq_model: tl.Layer,
  n_controls: int,
  n_actions: int,
  observation_serializer: SpaceSerializer,
  action_serializer: SpaceSerializer,
) -> tl.Layer:
  """Puts them on a model from symbols to vectors, which has no shift.

  A control's choice may depend on those of the controls before it.
  """
  if action_serializer.representation_length != n_controls:
    raise ValueError(
      f'{n_controls} controls need as many symbols for an action, not '
      f'{action_serializer.representation_length}.'
    )
  choices = [tl.Dense(n_actions).named('choices'), tl.LogSoftmax()]
  value = [tl.Fn('FirstControl', lambda x: x[:, :, 0]), _value()]
  size = observation_serializer.representation_length

  def with_last_action(rows: Any) -> Any:
    return jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % (size + n_controls))])

  return tl.Serial(
    tl.Parallel(
      Serialize(observation_serializer), Serialize(action_serializer)
    ),
    Interleave(),
    tl.Fn('LastAction', with_last_action),
    tl.ShiftRight(),
    seq_model,
    Deinterleave(size, n_controls),
    tl.Select([1, 1]),
    tl.Parallel(choices, value),
  )


def analyze_action_space(action_space: Any) -> tuple[int, int]:
  """How many controls there are, and how many choices each has."""
  sizes = space_serializer.sizes_of(action_space)
  if len(set(sizes)) != 1:
    raise ValueError(f'Each control needs as many choices: {action_space}.')
  return len(sizes), int(sizes[0])


def wrap_policy(
  seq_model: tl.Layer,
  observation_space: Any,
  action_space: Any,
  vocab_size: int | None,
) -> tl.Layer:
  """A SerializedPolicy, or without a `vocab_size` a RawPolicy."""
  sizes = analyze_action_space(action_space)
  if vocab_size is None:
    return RawPolicy(seq_model, *sizes)
  observations, actions = (
    space_serializer.create(space, vocab_size)
    for space in (observation_space, action_space)
  )
  return SerializedPolicy(seq_model, *sizes, observations, actions)


@configurable
def policy_and_value_net(
  observation_space: Any,
  action_space: Any,
  body: Callable[..., tl.Layer] = models.TransformerDecoder,
  vocab_size: int | None = None,
  two_towers: bool = False,
  mode: str = 'train',
) -> tl.Layer:
  """A policy with its value function.

  Args:
    observation_space: Of Gymnasium.
    action_space: A Discrete, or a MultiDiscrete of equal sizes.
    body: A function of `mode`, and of `vocab_size` if that is given here.
    vocab_size: With it, the body reads serialized observations and actions.
      Without it, the body reads the observations as they are.
    two_towers: Whether the values have a body of their own.
    mode: 'train' or 'eval'.
  """
  if mode == 'predict':
    raise ValueError("A policy reads whole trajectories; use mode='eval'.")
  options = {} if vocab_size is None else {'vocab_size': vocab_size}

  def tower() -> tl.Layer:
    inner = body(mode=mode, **options)
    return wrap_policy(inner, observation_space, action_space, vocab_size)

  if not two_towers:
    return tower()
  towers = tl.Branch(tower().named('policy'), tower().named('critic'))
  return tl.Serial(towers, tl.Select([0, 3]))
