"""Cases for `pytest.mark.parametrize`, of which `make test` runs a few."""

import itertools

import pytest


def sweep(cases, *default):
  """Gives `cases`, each marked slow unless it is in `default`."""
  cases = list(cases)
  assert all(case in cases for case in default)
  return [
    pytest.param(
      *(case if isinstance(case, tuple) else [case]),
      marks=() if case in default else pytest.mark.slow,
    )
    for case in cases
  ]


def covering(names, settings, *pairs):
  """Gives (name, setting) pairs that have every name and every setting.

  Args:
    names: Usually of models. One that is not in `pairs` appears once.
    settings: Such as meshes. They are dealt out to those names in turn.
    *pairs: Pairs that must be among the results.
  """
  rest = [name for name in names if name not in dict(pairs)]
  pairs = [*pairs, *zip(rest, itertools.cycle(settings))]
  assert {setting for _, setting in pairs} >= set(settings)
  return pairs
