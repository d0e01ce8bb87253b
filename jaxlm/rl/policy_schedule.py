"""A schedule in which a policy sets hyperparameters from the metrics so far."""

import os
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlm import extras, models
from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.rl.policies import policy_and_value_net
from jaxlm.shapes import signature
from jaxlm.training import History


class Control(NamedTuple):
  """A hyperparameter that the policy adjusts by multiplying it.

  Attributes:
    name: 'learning_rate', or another of the optimizer's `opt_params`.
    start: Its first value.
    bounds: (low, high), to which it is clipped.
    flip: Whether its distance from 1 is multiplied instead, as for a momentum.
  """

  name: str
  start: float
  bounds: tuple[float, float]
  flip: bool

  def _flipped(self, value: np.ndarray | float) -> np.ndarray:
    return np.asarray(1 - value if self.flip else value, float)

  def moved(self, value: float, multiplier: float) -> float:
    """Returns `value` after one action, within the bounds."""
    new = self._flipped(self._flipped(value) * multiplier)
    return float(np.clip(new, *self.bounds))

  def share(self, values: np.ndarray) -> np.ndarray:
    """Rescales values to [0, 1] between the bounds, on a logarithmic scale."""
    low, high = sorted(np.log(self._flipped(np.array(self.bounds))))
    return (np.log(self._flipped(values)) - low) / (high - low)


@configurable
class PolicySchedule:
  """A schedule in which a policy sets hyperparameters from the metrics so far.

  It maps a step to {hyperparameter: value}. After each evaluation the policy
  sees the history, and multiplies each of these controls by a factor of its
  choice.

  Args:
    history: By default, that of the Loop whose first task has this schedule.
    observation_metrics: The (mode, name) of each series that the policy sees.
      A Loop measures an EvalTask's metric in 'train' too, if it is here.
    include_controls_in_observation: Whether it sees the controls too.
    control_configs: (name, start, (low, high), flip) for each control, which is
      'learning_rate' or another of the optimizer's `opt_params`.
    observation_range: Metrics are clipped to it, and controls spread over it.
    action_multipliers: The factors from which the policy chooses.
    policy_and_value_model: The `body` of `policy_and_value_net`.
    policy_and_value_two_towers: Its `two_towers`.
    policy_and_value_vocab_size: Its `vocab_size`.
    policy_dir: The last of its files `model-NNNNNN*` has the policy's weights.
    temperature: For sampling the policy's choices; 0 takes the likeliest.
    seed: A choice depends on this and on the history alone, so runs resume.

  Attributes:
    net: The policy, in eval mode. Its `save_to_file` writes such a file.
    controls: The names of the optimizer's `opt_params` that it sets.
  """

  def __init__(
    self,
    history: History | None = None,
    observation_metrics: Sequence[tuple[str, str]] = (
      ('train', 'metrics/accuracy'),
      ('train', 'metrics/loss'),
      ('eval', 'metrics/accuracy'),
      ('eval', 'metrics/loss'),
    ),
    include_controls_in_observation: bool = False,
    control_configs: Sequence[tuple[str, float, tuple[float, float], bool]] = (
      ('learning_rate', 1e-3, (1e-9, 10.0), False),
    ),
    observation_range: tuple[float, float] = (0.0, 10.0),
    action_multipliers: Sequence[float] = (1 / 1.5, 1 / 1.25, 1.0, 1.25, 1.5),
    policy_and_value_model: Callable[..., tl.Layer] = models.FrameStackMLP,
    policy_and_value_two_towers: bool = False,
    policy_and_value_vocab_size: int | None = None,
    policy_dir: str | os.PathLike[str] | None = None,
    temperature: float = 1.0,
    seed: int = 0,
  ) -> None:
    self.history, self._follows = history, history is None
    self._range = observation_range
    self.observation_metrics = [
      (mode, name) for mode, name in observation_metrics
    ]
    self._controls = [Control(*config) for config in control_configs]
    self.controls = [control.name for control in self._controls]
    self._seen = self._controls if include_controls_in_observation else []
    self._multipliers, self._temperature = action_multipliers, temperature
    self._seed = seed
    self._latest: tuple[list[int], dict[str, float]] = [], {}
    if temperature < 0 or not self.observation_metrics or not self._controls:
      raise ValueError(
        'PolicySchedule needs a metric, a control and a temperature from 0 up.'
      )

    spaces = extras.require('gymnasium', 'rl').spaces
    width = len(self.observation_metrics) + len(self._seen)
    self.net = policy_and_value_net(
      spaces.Box(*observation_range, (width,)),
      spaces.MultiDiscrete([len(action_multipliers)] * len(self._controls)),
      policy_and_value_model,
      policy_and_value_vocab_size,
      policy_and_value_two_towers,
      mode='eval',
    )
    shapes = signature(self._inputs(np.zeros((1, width))))
    if policy_dir is None:
      self.net.init(shapes)
    else:
      self.net.init_from_file(_newest(policy_dir), True, shapes)
    self._has_policy = policy_dir is not None

  def follow(self, history: History) -> None:
    """Uses a Loop's history, unless the constructor was given another."""
    if self._follows:
      self.history, self._latest = history, ([], {})

  def __call__(self, step: int) -> dict[str, float]:
    if not self._has_policy or self.history is None:
      raise ValueError(
        'PolicySchedule needs a policy_dir, and a history or a first task.'
      )
    lengths = [
      len(self.history.get(*metric)) for metric in self.observation_metrics
    ]
    if lengths != self._latest[0]:
      self._latest = lengths, self._decide(self.history)
    return dict(self._latest[1])

  def _observations(self, history: History) -> np.ndarray:
    """[time, series], at the steps that all the series have."""
    controls = [('train', f'training/{each.name}') for each in self._seen]
    series = {
      key: _by_step(history, key)
      for key in (*self.observation_metrics, *controls)
    }
    steps = sorted(set.intersection(*map(set, series.values())))
    if not steps and any(len(x) > 1 for x in series.values()):
      known = {mode: history.metrics_for_mode(mode) for mode in history.modes}
      raise ValueError(
        f'The history has no step with {[*series]}, but {known}.'
      )

    def column(key: tuple[str, str]) -> np.ndarray:
      return np.array([series[key][step] for step in steps])

    low, high = self._range
    columns = [column(key) for key in self.observation_metrics]
    for control, key in zip(self._seen, controls, strict=True):
      columns.append(low + (high - low) * control.share(column(key)))
    table = np.stack(columns, 1)
    return np.where(np.isnan(table).any(0), 0, table.clip(low, high))

  def _inputs(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    actions = np.zeros(
      (1, len(observations) - 1, len(self._controls)), np.int32
    )
    return observations[None].astype(np.float32), actions

  def _decide(self, history: History) -> dict[str, float]:
    observations = self._observations(history)
    if not (n := len(observations)):
      return {control.name: control.start for control in self._controls}
    # Each length is met once, and one program compiles sooner than its parts.
    net, inputs = self.net, self._inputs(observations)
    (log_probs, _), _, aux = jax.jit(net.apply)(inputs, net.weights, net.state)
    aux.enforce()
    last = np.asarray(log_probs[0, -1])
    noise = np.random.default_rng([self._seed, n]).gumbel(size=last.shape)
    values, choices = {}, (last + self._temperature * noise).argmax(-1)
    for control, choice in zip(self._controls, choices, strict=True):
      past = _by_step(history, ('train', f'training/{control.name}'))
      value = past[max(past)] if past else control.start
      values[control.name] = control.moved(value, self._multipliers[choice])
    return values


def _by_step(history: History, key: tuple[str, str]) -> dict[int, float]:
  """Where several tasks log one name, the first task's values."""
  return dict(reversed(history.get(*key)))


def _newest(folder: str | os.PathLike[str]) -> pathlib.Path:
  files = pathlib.Path(folder).expanduser().glob('model-' + '[0-9]' * 6 + '*')
  if (newest := max(files, default=None)) is None:
    raise FileNotFoundError(f'{folder} has no file such as model-000001.pkl.')
  return newest
