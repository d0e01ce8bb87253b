"""The two reasons for which a test may be skipped in CI."""

import jax
import pytest

NO_GPU = 'It needs an NVIDIA GPU.'
NO_SHARED = 'It needs third-party data in ../shared.'
EXPECTED = NO_GPU, NO_SHARED


def need_gpu():
  if 'NVIDIA' not in jax.devices()[0].device_kind:
    pytest.skip(NO_GPU)


def need_shared(path):
  """Gives `path`, which is under SHARED, or skips the test if it is absent."""
  if not path.exists():
    pytest.skip(NO_SHARED)
  return path
