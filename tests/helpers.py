import functools
import pathlib

import jax
import numpy as np

from jaxlm import models, shapes

ROOT = pathlib.Path(__file__).parents[1]
GOLDEN = ROOT / 'testdata' / 'trax'
IMPORTS = ROOT / 'testdata' / 'imports'
TORCH = ROOT / '.peers' / 'torch' / 'bin' / 'python'
SHARED = ROOT.parent / 'shared'
TINY = dict(d_model=16, d_ff=24, n_heads=2, max_len=32)

tiny_lm = functools.partial(models.TransformerLM, 11, n_layers=1, **TINY)
tiny_translator = functools.partial(
  models.Transformer, 11, n_encoder_layers=1, n_decoder_layers=1, **TINY
)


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
