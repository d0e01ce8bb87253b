"""Auxiliary outputs: what leaves a layer besides its outputs and its state.

They are one pytree, so they pass through `jit`, scans and custom gradients as
any other result does.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.core.errors import LayerError
from jaxlm.shapes import Tree


def divisor(weight: Array) -> Array:
  """What a mean of this total weight divides its sum by: that, or 1 for 0.

  Weights of both signs, such as advantages, may cancel though the sum does not.
  """
  return jnp.where(weight != 0, weight, 1)


class Mean(NamedTuple):
  """A weighted mean, in a form in which parts of a batch can be added up.

  Both arrays are scalars, or have an axis for each scan over blocks.
  """

  total: Array
  weight: Array

  @property
  def value(self) -> Array:
    return self.total / divisor(self.weight)


# By name, with an entry for each call of `add_loss` or `add_metric`.
Means = dict[str, list[Mean]]


class Choice(NamedTuple):
  """An argmax that `tl.choose` took. Both arrays are [batch, length, ...]."""

  winner: Array
  margin: Array  # The winner's lead, as a share of the largest magnitude.


# By a layer's path and the number of the choice within it.
Choices = dict[tuple[str, int], Tree]


class RangeCheck(NamedTuple):
  """Requires that some integers, such as token ids, lie in [0, limit)."""

  layer: str
  limit: int
  complaint: str  # With {value}, for the integer that does not.

  def enforce(self, values: Array | np.ndarray) -> None:
    low, high = int(np.min(values)), int(np.max(values))
    if low < 0 or high >= self.limit:
      complaint = self.complaint.format(value=low if low < 0 else high)
      raise LayerError(f'{self.layer}: {complaint}')


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class AuxOutputs:
  """What the layers of one call have reported.

  Attributes:
    losses: From `Layer.add_loss`.
    metrics: From `Layer.add_metric`.
    denominators: The total weight of the targets of each `tl.Metric`.
    ranges: The least and greatest integer seen by each `Layer.require_below`.
      XLA clamps an index that is out of range, so a compiled program returns
      these and the host raises.
    choices: From `tl.choose`, for a backward pass to repeat.
    captured: Every layer's outputs by path, if the caller asked for them.
    maxima: Metrics by name, of which the largest value counts.
  """

  losses: Means = dataclasses.field(default_factory=dict)
  metrics: Means = dataclasses.field(default_factory=dict)
  denominators: list[Array] = dataclasses.field(default_factory=list)
  ranges: dict[RangeCheck, Array] = dataclasses.field(default_factory=dict)
  choices: Choices = dataclasses.field(default_factory=dict)
  captured: collections.OrderedDict[str, Tree] = dataclasses.field(
    default_factory=collections.OrderedDict
  )
  maxima: dict[str, Array] = dataclasses.field(default_factory=dict)

  def added_loss(self) -> Array | float:
    """The sum of all that `add_loss` was given, or 0 if it was not called."""
    return total_loss(self.losses)

  def values(self) -> dict[str, Array]:
    """A scalar for each name: the sum of its losses, or the mean of metrics."""
    if both := self.losses.keys() & self.metrics.keys():
      raise ValueError(f'{min(both)!r} names both a loss and a metric.')
    found = {
      name: jnp.asarray(total_loss({name: means}))
      for name, means in self.losses.items()
    }
    for name, means in self.metrics.items():
      sums: Any = (sum(x.sum() for x in xs) for xs in zip(*means, strict=True))
      found[name] = Mean(*sums).value
    return found | {name: x.max() for name, x in self.maxima.items()}

  def merge(self, other: 'AuxOutputs') -> None:
    """Adds the reports of other calls."""
    for own, new in (
      (self.losses, other.losses),
      (self.metrics, other.metrics),
    ):
      for name, means in new.items():
        own[name] = [*own.get(name, ()), *means]
    self.denominators += [x.sum() for x in other.denominators]
    for check, extremes in other.ranges.items():
      self.check_range(check, extremes)
    for name, values in other.maxima.items():
      most = values.max()
      self.maxima[name] = jnp.maximum(most, self.maxima.get(name, most))
    self.choices.update(other.choices)
    self.captured.update(other.captured)

  def pooled(self) -> Self:
    """Combines the reports of one call's parts, which a scan has stacked.

    The parts are microbatches, chunks or time steps. Only the caller knows how
    their choices and captured values join, so those are left out.
    """
    sums = self.losses, self.metrics, self.denominators
    losses, metrics, denominators = jax.tree.map(lambda x: x.sum(0), sums)
    kept: Any = {'ranges': self.ranges, 'maxima': self.maxima}
    return type(self)(losses, metrics, denominators, **kept)

  def check_range(self, check: RangeCheck, values: Array) -> None:
    """Enforces `check` at once if the values are known, and else records it."""
    if not values.size:
      return
    if not isinstance(values, jax.core.Tracer):
      check.enforce(values)
      return
    values = jnp.append(values, self.ranges.get(check, values.min()))
    self.ranges[check] = jnp.stack([values.min(), values.max()])

  def in_range(self) -> Array:
    """Whether every range check holds, as a boolean on the device."""
    verdicts = [
      (extremes.min() >= 0) & (extremes.max() < check.limit)
      for check, extremes in self.ranges.items()
    ]
    return jnp.all(jnp.array(verdicts, bool))

  def nan_unless_in_range(self, outputs: Tree) -> Tree:
    """Turns floating-point outputs to NaN unless every range check holds."""
    return jax.tree.map(
      lambda x: (
        jnp.where(self.in_range(), x, jnp.nan)
        if jnp.issubdtype(jnp.result_type(x), jnp.floating)
        else x
      ),
      outputs,
    )

  def enforce(self) -> None:
    """Raises a LayerError for the first range check that does not hold."""
    for check, extremes in self.ranges.items():
      if not isinstance(extremes, jax.core.Tracer):
        check.enforce(np.asarray(extremes))


def total_loss(losses: Mapping[str, list[Mean]]) -> Any:
  """The sum of every mean."""
  return sum(mean.value.sum() for means in losses.values() for mean in means)


class Result(NamedTuple):
  """What a layer gives as a pure function."""

  outputs: Tree
  state: Tree
  aux: AuxOutputs
