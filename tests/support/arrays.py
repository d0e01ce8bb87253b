"""Seeded inputs and weights, and assertions on trees of arrays."""

import jax
import numpy as np

from jaxlm import shapes


def ids(*shape, vocab_size=11, seed=0):
  return np.random.default_rng(seed).integers(
    vocab_size, size=shape, dtype=np.int32
  )


def floats(*shape, seed=0):
  return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ready(layer, inputs, seed=0):
  """Initialises `layer` with every weight random, zeros and ones included."""
  layer.init(shapes.signature(inputs))
  rng = np.random.default_rng(seed)
  layer.weights = jax.tree.map(
    lambda w: jax.device_put(
      np.asarray(w) + rng.normal(0, 0.2, w.shape).astype(w.dtype)
    ),
    layer.weights,
  )
  return layer


def lm_batches(rows=8, length=8, seed=0):
  """Endless batches whose rows count up, so that they can be learned."""
  rng = np.random.default_rng(seed)
  while True:
    tokens = (
      (rng.integers(11, size=(rows, 1)) + np.arange(length)) % 11
    ).astype('i')
    yield tokens, tokens, np.ones(tokens.shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
  actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
  assert expected
  for a, b in zip(actual, expected, strict=True):
    np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False)


def assert_same(actual, expected):
  assert_close(actual, expected, 0)


def assert_within(actual, expected, bound=1e-5):
  """With no relative part, which would widen the bound."""
  np.testing.assert_allclose(actual, expected, 0, bound, equal_nan=False)


def first(outputs):
  return np.asarray(jax.tree.leaves(outputs)[0])
