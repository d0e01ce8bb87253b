"""What stored runs depend on, measured alike in a release and in today's code.

testdata/format_1/released/record.py runs this on the release, so it may use
only names that the release has.
"""

import functools
import importlib
import inspect
import pkgutil

import gin
import jax
import numpy as np
from support.arrays import ids
from support.zoo import MODELS

import jaxlm
from jaxlm import layers as tl
from jaxlm import shapes

# The stored run covers LSH under dropout.
WITH_DROPOUT = 'TransformerLM', 'modern', 'sparse Terraformer'


def gin_names():
  """The full name of every configurable that jaxlm registers."""
  for module in pkgutil.walk_packages(jaxlm.__path__, 'jaxlm.'):
    if module.name.count('.') == 1 and module.name != 'jaxlm.__main__':
      importlib.import_module(module.name)
  names = (name for name, _ in gin.config._REGISTRY.items())
  return sorted(name for name in names if name.startswith('jaxlm.'))


def public(name):
  """The object for a name such as 'jaxlm.layers:Layer.init'."""
  module, path = name.split(':')
  return functools.reduce(
    getattr, path.split('.'), importlib.import_module(module)
  )


def parameters(function):
  """Such as ['x', 'n=1', '*', 'key=...']: only plain defaults are shown."""
  if inspect.isclass(function) and not issubclass(function, tuple):
    function = function.__init__
  found = []
  for x in inspect.signature(function).parameters.values():
    if x.kind is x.KEYWORD_ONLY and not any(y[0] == '*' for y in found):
      found.append('*')
    stars = {x.VAR_POSITIONAL: '*', x.VAR_KEYWORD: '**'}.get(x.kind, '')
    is_plain = type(x.default) in (type(None), bool, int, float, str, tuple)
    default = f'={x.default!r}' if is_plain else '=...'
    found.append(stars + x.name + ('' if x.default is x.empty else default))
  return [x for x in found if x != 'self']


def fingerprint(array, n):
  """`n` fixed random projections, each about as large as an entry."""
  flat = np.asarray(array, np.float64).ravel()
  directions = np.random.RandomState(0).normal(size=(n, flat.size))
  return (directions @ flat / flat.size**0.5).round(7).tolist()


def inputs_of(model):
  """Rows of several chunks, without which LSH hashes would not matter."""
  tokens = 1 + ids(2, 16)
  return (1 + ids(2, 16, seed=1), tokens) if model.n_in == 2 else tokens


def initialised(name, mode='eval', **options):
  model = MODELS[name](mode=mode, **options)
  model.init(shapes.signature(inputs_of(model)), jax.random.PRNGKey(7))
  return model


def weights(model):
  """[shape, fingerprint] of each weight by name, in order."""
  named = tl.named(model).items()
  return {name: [list(x.shape), *fingerprint(x, 1)] for name, x in named}


def outputs(model):
  """A fingerprint of the logits, with noise on the weights: some start at 0."""
  noise = np.random.RandomState(0)
  noisy = jax.tree.map(
    lambda w: np.asarray(w) + noise.normal(0, 0.2, w.shape).astype(w.dtype),
    model.weights,
  )
  y, _ = jax.jit(model.pure_fn)(
    inputs_of(model), noisy, model.state, jax.random.PRNGKey(8)
  )
  return fingerprint(jax.tree.leaves(y)[0], 4)


def slot_names(optimizer, weights):
  """The names under which a checkpoint has the slots of named weights."""
  slots = jax.eval_shape(optimizer.new_slots, shapes.abstract(weights))
  return sorted(
    jax.tree_util.keystr(path, simple=True, separator='.')
    for path, _ in jax.tree.leaves_with_path(slots)
  )
