"""Errors that name a layer, and checks whose verdict must wait for the host."""

import dataclasses
import pathlib
import sys
import traceback
from typing import Any, NamedTuple

import gin
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LIBRARIES = tuple(
  f'{pathlib.Path(file).parents[up]}/'
  for file, up in ((__file__, 1), (gin.__file__, 0))
)


class LayerError(ValueError):
  """A failure inside a layer; the message says which, and on what inputs."""


def creation_site() -> str:
  """The innermost line on the stack that is neither jaxlm's nor gin's."""
  frame = sys._getframe()
  while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
    frame = frame.f_back
  return f'{frame.f_code.co_filename}:{frame.f_lineno}'


def failure_site(error: Exception, method: str) -> str:
  """Where in a method of the user's own an error arose, if it did."""
  for frame in traceback.extract_tb(error.__traceback__):
    if frame.name == method and not frame.filename.startswith(_LIBRARIES):
      return f' ({frame.filename}:{frame.lineno})'
  return ''


class RangeCheck(NamedTuple):
  """Says that some integers lie in [0, limit)."""

  layer: str
  limit: int
  complaint: str  # With {value}, for the integer that does not.

  def enforce(self, extremes: Any) -> None:
    low, high = int(np.min(extremes)), int(np.max(extremes))
    if low < 0 or high >= self.limit:
      complaint = self.complaint.format(value=low if low < 0 else high)
      raise LayerError(f'{self.layer}: {complaint}')


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class AuxOutputs:
  """What layers report besides their outputs.

  XLA clamps an index that is out of range, so a compiled program returns
  its aux and the host enforces them.

  Attributes:
    extremes: The least and greatest integer seen under each bound.
    totals: The denominator of each mean that a loss or metric took.
  """

  extremes: dict[RangeCheck, Array] = dataclasses.field(default_factory=dict)
  totals: list[Array] = dataclasses.field(default_factory=list)

  def absorb(self, other: 'AuxOutputs') -> None:
    """Adds the aux of an inner pass, which may be stacked by a scan."""
    for bound, extremes in other.extremes.items():
      self.watch(bound, extremes)
    self.totals += [total.sum() for total in other.totals]

  def watch(self, bound: RangeCheck, values: Array) -> None:
    """Enforces `bound` at once if the values are known, and else later."""
    if not values.size:
      return
    if not isinstance(values, jax.core.Tracer):
      bound.enforce(values)
      return
    values = jnp.append(values, self.extremes.get(bound, values.min()))
    self.extremes[bound] = jnp.stack([values.min(), values.max()])

  def hold(self) -> Array:
    """Whether every bound holds, as a value on the device."""
    verdicts = [
      (extremes.min() >= 0) & (extremes.max() < bound.limit)
      for bound, extremes in self.extremes.items()
    ]
    return jnp.all(jnp.array(verdicts, bool))

  def poison(self, outputs: Any) -> Any:
    """Turns floating-point outputs to NaN unless every bound holds."""
    return jax.tree.map(
      lambda x: (
        jnp.where(self.hold(), x, jnp.nan)
        if jnp.issubdtype(jnp.result_type(x), jnp.floating)
        else x
      ),
      outputs,
    )

  def enforce(self) -> None:
    """Raises a LayerError for the first bound that does not hold."""
    for bound, extremes in self.extremes.items():
      if not isinstance(extremes, jax.core.Tracer):
        bound.enforce(np.asarray(extremes))
