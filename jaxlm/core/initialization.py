"""Initialisation: one abstract pass, in which each layer learns its shapes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxlm import shapes, sharding
from jaxlm.core import passes, printing, tree
from jaxlm.core.node import Node
from jaxlm.shapes import Tree


class InitPass:
  """Draws the values of a tree of layers into a pass of its own.

  Args:
    root: The tree.
    keep: Whether layers keep the values that they already have.
    shapes_only: Whether layers marked `pure_init` get shapes for weights.
    mesh: If given, each device draws only its own part of a weight.
  """

  def __init__(
    self,
    root: Node,
    keep: bool = False,
    shapes_only: bool = False,
    mesh: Any = None,
  ) -> None:
    self._drawn = passes.Pass(parent=passes.current_pass(), init=self)
    self._root, self._layers = root, tree.unique(root)
    self._keep, self._shapes_only = keep, shapes_only
    self._mesh = mesh if mesh is not None and mesh.size > 1 else None
    self._programs: dict[Any, Any] = {}
    self._done: set[passes.Variables] = set()
    with core.take_current_trace() as trace:
      self._trace = trace

  def initialise(self, signature: Tree) -> None:
    """Draws the values of the whole tree for such inputs, and stores them."""
    root = self._root
    self.draw(root, shapes.signature(signature), root.default_key)
    self._drawn.commit(self._layers)
    # The pass and this object refer to each other, and so outlive their use.
    self._drawn.variables.clear()

  def trace(self, layer: Node, signature: Tree, key: Array | None) -> Tree:
    """Initialises all that a call of `layer` reaches; gives its signature."""
    # What the layers write as they run is abstract, so it goes to a spare pass.
    traced = passes.Pass(self._drawn, init=self)
    with passes.inside(passes.Call(traced, key)):
      outputs = jax.eval_shape(lambda x: layer(x), shapes.abstract(signature))
    self._note_state(traced)
    return shapes.signature(outputs)

  def draw(self, layer: Node, signature: Tree, key: Array | None) -> None:
    """As `trace`, but a lone layer needs no `forward`."""
    if layer.sublayers:
      self.trace(layer, signature, key)
    else:
      self._draw_own(layer, signature, passes.Call(self._drawn, key))

  def draw_nested(
    self, layer: Node, signature: Tree, call: passes.Call, key: Array | None
  ) -> None:
    """Serves an `init` that another layer calls from its own."""
    if key is None and layer.own_variables in self._layers:
      key = call.key
    elif key is None:  # It has no path in the tree, so its caller gives it one.
      path, _ = call.scope.enter('init', transparent=True)
      key = dataclasses.replace(call, path=f'{call.path}/{path}').rng
    # The caller may well compute with the weights.
    shapes_only, self._shapes_only = self._shapes_only, False
    self.draw(layer, signature, key)
    self._shapes_only = shapes_only

  def _note_state(self, traced: passes.Pass) -> None:
    """Records for each layer whether running the model changed its state."""
    for own, after in traced.variables.items():
      before = self._drawn.resolve(own)
      old, new = ([*map(id, jax.tree.leaves(x.state))] for x in (before, after))
      before.state_changed = before.state_changed or old != new

  def prepare(self, layer: Node, signature: Tree, call: passes.Call) -> None:
    """Gives `layer` its values, just before the abstract pass runs it."""
    if not self._draw_own(layer, signature, call):
      return
    for own in tree.unique(layer):
      call.run.variables.pop(own, None)
      variables = call.run.resolve(own)
      variables.weights = jax.tree.map(_stand_in, variables.weights)

  def _draw_own(self, layer: Node, signature: Tree, call: passes.Call) -> bool:
    if layer.own_variables in self._done:
      return False
    self._done.add(layer.own_variables)
    layer.input_signature = signature
    variables = self._drawn.resolve(layer.own_variables)
    # A layer outside the tree, such as a frozen teacher, is not ours to redraw.
    keep = self._keep or layer.own_variables not in self._layers
    if keep and variables.initialised:
      return False
    adopted, length = (
      variables.weights if keep else (),
      variables.trained_length,
    )
    variables.weights, variables.state, variables.cache = (), (), {}
    variables.state_changed = None

    def draw(key: Array | None = None) -> Tree:
      call.own_key = call.own_key if key is None else key
      layer.init_weights_and_state(signature)
      return variables.weights, variables.state

    path, _ = self._layers.get(layer.own_variables, (call.path, layer))
    call = dataclasses.replace(
      call, run=self._drawn, path=path, own_variables=layer.own_variables
    )
    # Under the caller's trace, the values outlive the abstract pass.
    with (
      printing.blamed(layer, 'init_weights_and_state', path, signature),
      core.set_current_trace(self._trace),
      passes.inside(call),
    ):
      if self._shapes_only and layer.pure_init:
        weights, _ = jax.eval_shape(draw)
      elif self._mesh and (layer.pure_init or layer.traceable_init):
        weights, variables.state = self._in_parts(layer, draw, call.rng)
      else:
        weights, _ = draw()
    variables.weights, variables.trained_length = (
      (adopted, length) if jax.tree.leaves(adopted) else (weights, 0)
    )
    variables.initialised = True
    return True

  def _in_parts(
    self, layer: Node, draw: Callable[[Array], Tree], key: Array
  ) -> Tree:
    """`draw(key)`, compiled to leave its results on the mesh."""
    try:
      closed, found = jax.make_jaxpr(draw, return_shape=True)(key)
    except jax.errors.JAXTypeError:  # An initializer that is written in NumPy.
      return draw(key)
    axes = [*layer.weight_axes.values()][: len(jax.tree.leaves(found[0]))]
    axes += [()] * (len(closed.out_avals) - len(axes))
    places = tuple(
      sharding.weight_sharding(self._mesh, x.shape, own)
      for x, own in zip(closed.out_avals, axes, strict=True)
    )
    # Like layers have like programs, and one compilation serves them all.
    name = str(closed.jaxpr), places
    if name not in self._programs:
      self._programs[name] = jax.jit(
        lambda *args: tuple(jax.core.eval_jaxpr(closed.jaxpr, *args)),
        out_shardings=places,
      )
    arrays = self._programs[name](closed.consts, key)
    return jax.tree.unflatten(jax.tree.structure(found), arrays)


def _stand_in(weight: Tree) -> Array:
  if isinstance(weight, jax.ShapeDtypeStruct):
    return jnp.zeros(weight.shape, weight.dtype)
  return weight
