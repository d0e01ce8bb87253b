"""Policies: (observations, actions) -> (log-probabilities, values).

Observations are [batch, T + 1, ...] and actions [batch, T, ...]. The results
are [batch, T + 1, controls, choices] and [batch, T + 1].
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm import models
from jaxlm.config import configurable
from jaxlm.rl import space_serializer
from jaxlm.rl.serialization_utils import Deinterleave, Interleave, Serialize
from jaxlm.rl.space_serializer import SpaceSerializer


def _value() -> list[tl.Layer]:
  return [tl.Dense(1).named('value'), tl.Flatten()]


def RawPolicy(seq_model: tl.Layer, n_controls: int, n_actions: int) -> tl.Layer:
  """A policy and value function on raw observations. It ignores actions.

  It maps observations [batch, T + 1, ...] and actions [batch, T, ...] to
  log-probabilities [batch, T + 1, controls, choices] and values [batch, T + 1].

  Args:
    seq_model: From observations to vectors, [batch, T + 1, features].
    n_controls: The number of choices that make one action.
    n_actions: How many options each of those choices has.
  """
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
  """A policy and value function on observations and actions as symbols.

  It maps observations [batch, T + 1, ...] and actions [batch, T, ...] to
  log-probabilities [batch, T + 1, controls, choices] and values [batch, T + 1].
  A control's choice may depend on those of the controls before it.

  Args:
    seq_model: A causal model from symbols [batch, length] to vectors [batch,
      length, features]. It must not shift its input.
    n_controls: The number of choices that make one action.
    n_actions: How many options each of those choices has.
    observation_serializer: Turns an observation into symbols.
    action_serializer: Turns an action into `n_controls` symbols.
  """
  if action_serializer.representation_length != n_controls:
    raise ValueError(
      f'{n_controls} controls need as many symbols for an action, not '
      f'{action_serializer.representation_length}.'
    )
  choices = [tl.Dense(n_actions).named('choices'), tl.LogSoftmax()]
  value = [tl.Fn('FirstControl', lambda x: x[:, :, 0]), _value()]
  size = observation_serializer.representation_length

  def with_last_action(rows: Array) -> Array:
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
  """Returns (controls, choices for each) of a Discrete or a MultiDiscrete."""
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
  """Adds a policy head and a value head to a sequence model.

  Args:
    seq_model: The body, as `SerializedPolicy` or `RawPolicy` takes it.
    observation_space: A Gymnasium space.
    action_space: A Discrete, or a MultiDiscrete of equal sizes.
    vocab_size: The number of symbols of a `SerializedPolicy`, or None for a
      `RawPolicy`.
  """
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
  """Builds a policy and its value function for two Gymnasium spaces.

  It maps observations [batch, T + 1, ...] and actions [batch, T, ...] to
  log-probabilities [batch, T + 1, controls, choices] and values [batch, T + 1].

  Args:
    observation_space: A Gymnasium space.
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
