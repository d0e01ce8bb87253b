"""Runs a model on whole rows or in chunks, and records each layer's outputs."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm import hosts, sharding
from jaxlm import layers as tl
from jaxlm.core import passes, tree
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.core.lifting import Arguments, Lifted
from jaxlm.kernels import hardware
from jaxlm.shapes import Tree

# Arrays by their layer's path, in the order of computation; '' is the model.
Outputs = dict[str, list[np.ndarray]]
CHOICE = 'choice of '  # Begins the path of a `tl.choose`'s (winner, margin).
# What a model that is not for decoding raises for mode='predict'.
REFUSALS = ValueError, NotImplementedError, AssertionError


def predict_mode(model_fn: Callable[..., tl.Layer]) -> tl.Layer | None:
  """The model in predict mode, or None if it is not for decoding."""
  try:
    return model_fn(mode='predict')
  except REFUSALS:
    return None


def token_shift(model: tl.Layer) -> tuple[str, int]:
  """The path of the layer that shifts the tokens and how far, or ('', 0)."""
  for path, layer in tree.walk(model):
    if layer.shifts_tokens_by:
      return path, layer.shifts_tokens_by
  return '', 0


class Runner:
  """A compiled model.

  Args:
    model: An initialised layer.
    sources: Its inputs but for the last, which each call gives.
    weights: In place of the model's own.
    jit: Compiles it.
    **context: Fields of every call's Context.
  """

  def __init__(
    self,
    model: tl.Layer,
    sources: Sequence[np.ndarray],
    weights: Tree = None,
    jit: Callable[..., Any] = hardware.jit,
    **context: Any,
  ) -> None:
    self.model, self._sources, self._context = model, sources, context
    self._weights = model.weights if weights is None else weights
    self._mesh = sharding.mesh_of(self._weights)
    self._order: list[str] = []
    self._program = jit(self._apply, static_argnums=0)
    self._last_arguments: Any = None

  def _apply(self, every_layer: bool, *args: Any) -> Any:
    inputs, weights, state, context = args
    run = Lifted(self.model, passes.Scope())
    own = Arguments(weights, state, None, context)
    y, state, aux = run(inputs, own, captures=every_layer)
    kept = self._comparable(aux.captured) | {'': jax.tree.leaves(y)[:1]}
    made = {f'{CHOICE}{key}': list(x) for key, x in aux.choices.items()}
    aux = AuxOutputs(ranges=aux.ranges)
    self._order = list(kept)
    return kept, made, state, aux

  def _comparable(self, captured: dict[str, Tree]) -> dict[str, Tree]:
    """Leaves out what has yet to be shifted, which differs between modes."""
    layers, paths = dict(tree.walk(self.model)), list(captured)
    shift, _ = token_shift(self.model)
    if shift in captured and layers[shift].has_start_token:
      paths = paths[paths.index(shift) :]
    shifts = {
      path
      for path, layer in layers.items()
      if layer.shifts_tokens_by is not None and layer.has_start_token
    }
    return {
      path: [
        x
        for x in jax.tree.leaves(captured[path])
        if jnp.issubdtype(jnp.result_type(x), jnp.floating) or path in shifts
      ]
      for path in paths
    }

  def __call__(
    self, x: np.ndarray, every_layer: bool, state: Tree = None, **context: Any
  ) -> tuple[Outputs, Tree]:
    """The outputs for [batch, length, ...] inputs, and the new state."""
    inputs = (*self._sources, x) if self._sources else x
    inputs, own = sharding.shard_batch(
      (inputs, tl.Context(**self._context, **context)), self._mesh
    )
    state = self.model.state if state is None else state
    self._last_arguments = every_layer, inputs, self._weights, state, own
    outputs, choices, state, aux = self._program(*self._last_arguments)
    outputs, choices, aux = hosts.fetch((outputs, choices, aux))
    aux.enforce()
    ordered = {path: outputs[path] for path in self._order if path in outputs}
    at_target = functools.partial(self._at_target, x.shape[1])
    return ordered | jax.tree.map(at_target, choices), state

  def _at_target(self, length: int, x: np.ndarray) -> np.ndarray:
    """A Terraformer's decoder has each row's real source before its target."""
    if not self._sources or x.shape[1:2] != (
      self._sources[0].shape[1] + length,
    ):
      return x
    starts = np.count_nonzero(self._sources[0], axis=1, keepdims=True)
    return x[np.arange(len(x))[:, None], starts + np.arange(length)]

  def has_low_precision(self) -> bool:
    """Whether the last call's program has numbers of 16 or 8 bits."""
    text = self._program.lower(*self._last_arguments).as_text()
    return bool(re.search(r'[x<](b?f16|f8\w+|i8)>', text))

  def decode(
    self, tokens: np.ndarray, chunks: Sequence[np.ndarray], every_layer: bool
  ) -> Outputs:
    """Feeds [batch, length, ...] tokens in chunks, and joins the outputs.

    A chunk is given as its [batch, size] validity. In all, each row needs at
    least `length` real places; any more get tokens whose outputs are dropped.
    """
    batch, length = tokens.shape[:2]
    valid = np.concatenate(chunks, axis=1)
    rows = np.arange(batch)[:, None]
    places = np.argsort(~valid, axis=1, kind='stable')[:, :length]
    # Padding repeats real values, so that a layer that reads it shows.
    spread = tokens[:, np.arange(valid.shape[1]) % length][::-1].copy()
    spread[rows, places] = tokens
    ends = np.cumsum([chunk.shape[1] for chunk in chunks])
    results, state = [], None
    for x, chunk in zip(np.split(spread, ends[:-1], 1), chunks, strict=True):
      own = None if chunk.all() else chunk
      outputs, state = self(x, every_layer, state, valid=own)
      results.append(outputs)

    def join(parts: Sequence[np.ndarray]) -> np.ndarray:
      if [p.shape[:2] for p in parts] != [c.shape for c in chunks]:
        return np.zeros(0)  # Not a value for each position.
      return np.concatenate(parts, axis=1)[rows, places]

    # A layer's outputs may change in number once it has a cache.
    return {
      path: [*map(join, zip(*(r[path] for r in results), strict=True))]
      for path in results[0]
      if all(
        path in r and len(r[path]) == len(results[0][path]) for r in results
      )
    }
