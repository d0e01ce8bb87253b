"""Sequence models for control. Trax's RL agents are not here."""

from jaxlm import aliases
from jaxlm.rl import serialization_utils, space_serializer
from jaxlm.rl.policies import (
  RawPolicy,
  SerializedPolicy,
  analyze_action_space,
  policy_and_value_net,
  wrap_policy,
)
from jaxlm.rl.policy_schedule import PolicySchedule
from jaxlm.rl.serialization_utils import SerializedModel, TimeSeriesModel

aliases.add(__name__, 'serialization_utils')
