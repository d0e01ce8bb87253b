"""Compares two runs of a model, and names the first layer that differs."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm import layers as tl
from jaxlm.core import printing, tree
from jaxlm.verification.running import CHOICE, Outputs, Runner

# From whether every layer is recorded to the expected and the actual outputs.
Comparison = Callable[[bool], tuple[Outputs, Outputs]]


class Divergence(AssertionError):
  """Outputs that should be equal are not."""


class NotPerPosition(AssertionError):
  """A model's output is not [batch, length, ...], so it cannot be compared."""


class Tolerance(NamedTuple):
  """How far rounding may take two runs apart."""

  atol: float
  rtol: float
  tie: float = 1e-5  # The largest lead in a `tl.choose` that it may overturn.
  warns: bool = True  # When it has.


def decoding(
  whole: Runner,
  stepwise: Runner,
  tokens: np.ndarray,
  shift: int,
  chunks: Sequence[np.ndarray],
) -> Comparison:
  """Whole rows against `Runner.decode`, which is fed `shift` zeros first."""
  fed = np.roll(tokens, shift, axis=1)
  fed[:, :shift] = 0
  return lambda every_layer: (
    whole(tokens, every_layer)[0],
    stepwise.decode(fed, chunks, every_layer),
  )


def influence(
  run: Runner,
  tokens: np.ndarray,
  changed: np.ndarray,
  watched: np.ndarray,
  **context: Any,
) -> Comparison:
  """Two inputs, at the places where [batch, length] `watched` is true."""
  # Inside tl.Shifted, a row is shorter by one.
  masks = {m.shape: m for m in (watched[:, 1:] & watched[:, :-1], watched)}

  def masked(y: np.ndarray) -> np.ndarray:
    if (mask := masks.get(y.shape[:2])) is None:
      return np.zeros(0)
    return np.where(mask.T, y.T, 0).T

  def outputs(x: np.ndarray, every_layer: bool) -> Outputs:
    found, _ = run(x, every_layer, **context)
    return {path: [*map(masked, values)] for path, values in found.items()}

  return lambda every_layer: (
    outputs(tokens, every_layer),
    outputs(changed, every_layer),
  )


class Gap(NamedTuple):
  """Where a layer's outputs first differ, and their largest difference."""

  path: str
  position: int
  size: float


def gaps(expected: Outputs, actual: Outputs, tolerance: Tolerance) -> list[Gap]:
  """One for each output that differs by more than the tolerance."""
  found = []
  for path, values in expected.items():
    if path.startswith(CHOICE):
      continue
    for want, got in zip(values, actual.get(path, ()), strict=False):
      if got.ndim > 1 and path and want.shape[1:2] == (got.shape[1] - 1,):
        got = got[:, 1:]  # Under tl.Shifted, eval mode has no placeholder.
      if want.shape != got.shape or want.ndim < 2:
        if not path:
          raise NotPerPosition('The output is not one for each position.')
        continue
      want, got = want.astype(np.float32), got.astype(np.float32)
      wrong = ~np.isclose(got, want, tolerance.rtol, tolerance.atol)
      if wrong.any():
        size = float(abs(got[wrong] - want[wrong]).max())
        found.append(Gap(path, int(wrong.nonzero()[1].min()), size))
  return found


def excuse_ties(
  expected: Outputs, actual: Outputs, tolerance: Tolerance
) -> Outputs:
  """`actual`, made equal in a row from where a tied choice went otherwise."""
  [want], [got] = expected[''], actual['']
  for path in actual.keys() & expected.keys():
    if not path.startswith(CHOICE):
      continue
    (winner, margin), (other, _) = expected[path], actual[path]
    if winner.shape != other.shape or winner.shape[:2] != got.shape[:2]:
      continue
    flips = (winner != other) & (margin < tolerance.tie)
    for row, position, *_ in np.argwhere(flips):
      if tolerance.warns:
        warnings.warn(
          f'Row {row} is not compared from position {position} on: rounding '
          f'overturned a tie in the {path}.',
          stacklevel=1,
        )
      got = got.copy()
      got[row, position:] = want[row, position:]
  return actual | {'': [got]}


def require_close(
  model: tl.Layer,
  compare: Comparison,
  tolerance: Tolerance,
  complaint: str,
  remedy: str = '',
) -> float:
  """Returns the largest difference, or raises and says where it begins."""
  expected, actual = compare(False)
  actual = excuse_ties(expected, actual, tolerance)
  if not (outer := gaps(expected, actual, tolerance)):
    want, got = expected[''][0], actual[''][0]
    return float(abs(want[want != got] - got[want != got]).max(initial=0))
  # Inner values are less well scaled than the output, so rounding is larger.
  wider = Tolerance(10 * tolerance.atol, 10 * tolerance.rtol)
  recorded = compare(True)
  # An earlier gap of nearly the size of the first clear one is no rounding.
  clear = (gaps(*recorded, wider) or outer)[0]
  inner = [
    g for g in gaps(*recorded, tolerance) if not g.size < clear.size / 30
  ]
  path, position, _ = (inner or outer)[0]
  layer = dict(tree.walk(model)).get(path)
  culprit = printing.locate(layer, path) if layer else path
  raise Divergence(
    f'{complaint}: outputs differ by up to {outer[0].size:.2g}. '
    + (
      f'The first layer to differ is {culprit}, at position {position}.'
      if path
      else 'No one layer stands out, so this may be rounding.'
    )
    + f' {remedy}'.rstrip()
  )
