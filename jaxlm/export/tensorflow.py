"""TensorFlow: the sampler as a SavedModel, and any layer as a module."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlm import extras
from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.export import sampler
from jaxlm.shapes import Tree

# The inputs of `serving_default`; `serving_full` has all of sampler.INPUTS.
_DEFAULT = ('inp', 'length', 'top_k', 'top_p', 'temperature')
_WIDE = ('inp', 'length', 'seed', 'prompt_lengths')  # These are int64.


def _convert(
  function: Callable[..., Tree], **options: Any
) -> Callable[..., Any]:
  """A JAX function as a TensorFlow one, lowered for every platform."""
  from jax.experimental import jax2tf

  return jax2tf.convert(
    function, native_serialization_platforms=sampler.PLATFORMS, **options
  )


def write(function: sampler.Sampler, folder: pathlib.Path) -> None:
  """Writes a SavedModel with `serving_default` and `serving_full`."""
  tf = extras.require('tensorflow')
  module = tf.Module()
  # As constants they would not fit in the graph's 2 GB.
  module.weights = [
    tf.Variable(w, trainable=False, name=name)
    for name, w in function.weights.items()
  ]
  specs, shapes = {}, []
  for name, (dtype, shape) in sampler.INPUTS.items():
    rank = len(shape.split())
    dtype = tf.int64 if name in _WIDE else tf.as_dtype(dtype)
    specs[name] = tf.TensorSpec([None] * rank, dtype, name)
    shapes.append(shape or None)
  converted = _convert(
    lambda weights, *inputs: function(
      dict(zip(function.weights, weights, strict=True)), *inputs
    ),
    polymorphic_shapes=[None, *shapes],
    with_gradient=False,
  )
  compiled = tf.function(
    lambda *inputs: converted(list(module.weights), *inputs),
    autograph=False,
    jit_compile=True,
  )

  @tf.function(autograph=False, input_signature=list(specs.values()))
  def full(*arguments: Any) -> dict[str, Any]:
    given = dict(zip(specs, arguments, strict=True))
    inputs = given | {
      # Clipped, so that a value out of range stays so.
      name: tf.cast(tf.clip_by_value(given[name], -1, 2**31 - 1), tf.int32)
      for name in _WIDE
    }
    inputs['seed'] = tf.cast(given['seed'], tf.int32)  # Modulo 2**32.
    # One width for every prompt, so that only a new batch size compiles.
    width = tf.shape(given['inp'])[1]
    padding = [(0, 0), (0, tf.maximum(function.max_len - width, 0))]
    inputs['inp'] = tf.pad(inputs['inp'], padding)
    lengths = inputs['prompt_lengths']
    inputs['prompt_lengths'] = tf.where(lengths > width, -1, lengths)
    batch = tf.shape(given['inp'])[0]
    is_whole = (batch > 0) & (tf.size(lengths) == batch)
    message = 'Expected at least one row, and a prompt length for each.'
    with tf.control_dependencies([tf.Assert(is_whole, [message])]):
      tokens = compiled(*inputs.values())
    fault = -1 - tf.minimum(tokens[0, 0], -1)
    check = tf.Assert(tokens[0, 0] >= 0, [tf.gather(function.faults, fault)])
    with tf.control_dependencies([check]):
      new = tf.cast(tokens[:, : inputs['length']], tf.int64)
    return {'output_0': tf.concat([given['inp'], new], axis=1)}

  @tf.function(autograph=False, input_signature=[specs[n] for n in _DEFAULT])
  def default(inp: Any, *settings: Any) -> dict[str, Any]:
    batch, width = tf.unstack(tf.shape(inp, tf.int64))
    return full(inp, *settings, 0, tf.fill([batch], width), 1.0)

  signatures = {'serving_default': default, 'serving_full': full}
  options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
  tf.saved_model.save(module, str(folder), signatures, options)


def to_tensorflow(layer: tl.Layer, by_row: bool = False) -> Any:
  """A `tf.Module` that runs `layer` on TensorFlow's tensors.

  The layer's weights are copied to trainable variables, and its state to
  others. `module(x, rng=None)` and `module.pure_fn(x, state, rng=None)` work as
  the layer's own do, eagerly, in `tf.function` and under a gradient tape.

  Args:
    layer: With its weights.
    by_row: Runs each row alone, so that a `tf.function` may leave the batch
      size open. A layer that has state or mixes rows is refused.
  """
  for each in tree.layers(layer):
    is_empty = not (
      each.own_variables.initialised or jax.tree.leaves(each.weights)
    )
    if each.has_own_init and is_empty:
      raise ValueError(f'{each.name} has no weights yet; call its init first.')
  if by_row and (
    jax.tree.leaves(layer.state) or 'predict' in tree.modes(layer)
  ):
    raise ValueError('by_row is for layers without state.')
  return _module_class()(layer, by_row)


@functools.cache
def _module_class() -> type:
  """The class of `to_tensorflow`'s result, which needs TensorFlow imported."""
  tf = extras.require('tensorflow')

  class LayerModule(tf.Module):  # type: ignore[name-defined]
    def __init__(self, layer: tl.Layer, by_row: bool) -> None:
      super().__init__()
      weights, weights_tree = jax.tree.flatten(layer.weights)
      state, self._state_tree = jax.tree.flatten(layer.state)
      self.weights = [tf.Variable(np.asarray(w)) for w in weights]
      self._state = [tf.Variable(np.asarray(s), trainable=False) for s in state]
      self._decodes = 'predict' in tree.modes(layer)

      def run(weights: Tree, x: Tree, state: Tree, rng: Any) -> Tree:
        weights = jax.tree.unflatten(weights_tree, weights)
        return layer.pure_fn(x, weights, state, rng)

      self._run, self._by_row = run, by_row
      self._checked: set[str] = set()
      self._first = functools.partial(run, weights)

    def _require_rows_apart(self, x: Tree) -> None:
      """Tests the layer once for each shape of a row."""
      rows = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype.as_numpy_dtype), x
      )
      if str(rows) not in self._checked:
        key = jax.random.PRNGKey(0)
        _require_rows_apart(lambda x: self._first(x, self.state, key)[0], rows)
        self._checked.add(str(rows))

    @property
    def state(self) -> Tree:
      """The state's variables, nested as the layer's own state is."""
      return jax.tree.unflatten(self._state_tree, list(self._state))

    def pure_fn(self, x: Tree, state: Tree, rng: Any = None) -> Tree:
      """Returns the outputs and the new state, with the cache if it decodes."""
      x = jax.tree.map(tf.convert_to_tensor, x)
      run: Callable[..., Tree] = self._run
      shapes = None
      if self._by_row:
        self._require_rows_apart(x)
        run, shapes = _by_row(run), [None, 'batch, ...', None, None]
      elif not all(
        each.shape.is_fully_defined() for each in jax.tree.leaves(x)
      ):
        raise ValueError(
          'A layer needs to know its shapes. To leave the batch size open, use '
          'to_tensorflow(layer, by_row=True).'
        )
      if isinstance(rng, jax.Array):
        rng = np.asarray(jax.random.key_data(rng))
      converted = _convert(run, polymorphic_shapes=shapes)
      return converted(list(self.weights), x, state, rng)

    def __call__(self, x: Tree, rng: Any = None) -> Tree:
      if self._decodes:
        raise ValueError(
          'In predict mode the cache travels with the calls: use '
          '`y, state = module.pure_fn(x, state)`, from `module.state` on.'
        )
      y, state = self.pure_fn(x, self.state, rng)
      for old, new in zip(self._state, jax.tree.leaves(state), strict=True):
        old.assign(new)
      return y

  return LayerModule


def _require_rows_apart(run: Callable[[Tree], Tree], rows: Tree) -> None:
  """Raises if changing the odd rows of a random batch changes the even ones."""

  def batch(row: jax.ShapeDtypeStruct, changed: bool) -> np.ndarray:
    values = np.random.default_rng(0).random((4, *row.shape))
    if changed:
      values[1::2] = 1 - values[1::2]
    is_float = jax.numpy.issubdtype(row.dtype, jax.numpy.inexact)
    return (values if is_float else values.round()).astype(row.dtype)

  run = jax.jit(run)
  before, after = (
    jax.tree.leaves(
      run(jax.tree.map(functools.partial(batch, changed=c), rows))
    )
    for c in (False, True)
  )
  for a, b in zip(before, after, strict=True):
    if a.shape[:1] != (4,) or not jax.numpy.allclose(
      a[::2], b[::2], atol=1e-5, equal_nan=True
    ):
      raise ValueError(
        'by_row is for layers that keep their rows apart, and this one mixes '
        'them. Leave it out, and give the batch a fixed size.'
      )


def _by_row(run: Callable[..., Tree]) -> Callable[..., Tree]:
  """Layers need to know their batch size, so each row is a batch of one."""

  def mapped(weights: Tree, x: Tree, state: Tree, rng: Any) -> Tree:
    def one(row: Tree, i: jax.Array) -> Tree:
      key = jax.random.fold_in(jax.random.PRNGKey(0) if rng is None else rng, i)
      y, _ = run(weights, jax.tree.map(lambda a: a[None], row), state, key)
      if any(a.shape[:1] != (1,) for a in jax.tree.leaves(y)):
        raise ValueError('by_row is for layers that keep their rows apart.')
      return jax.tree.map(lambda a: a[0], y)

    rows = jax.numpy.arange(jax.tree.leaves(x)[0].shape[0])
    return jax.vmap(one)(x, rows), state

  return mapped
