"""Sublayers as pure functions, for scans and custom gradients."""

from collections.abc import Callable, Iterator

from jax import Array

from jaxlm.core import passes, tree
from jaxlm.core.choices import Choice
from jaxlm.core.context import Context
from jaxlm.core.layer import Layer, Result
from jaxlm.shapes import Tree

Choices = dict[tuple[str, int], Choice]


class Lifted:
  """A layer at its place in a tree: it keeps its paths, and so its keys."""

  def __init__(self, layer: Layer, scope: passes.Scope) -> None:
    self.layer, self.scope = layer, scope.copy()
    # The walk also takes these names, so that later layers get others.
    self.paths = [path for path, _ in tree.walk(layer, scope)]

  def __call__(
    self,
    x: Tree,
    weights: Tree,
    state: Tree,
    key: Array | None,
    context: Context,
    choices: Choices | None = None,
    outputs: dict[str, Tree] | None = None,
  ) -> tuple[Result, Choices]:
    """As `Layer.apply`. It repeats `choices`, and returns all that it made."""
    made = dict(choices or {})
    run = passes.Pass(passes.current_pass(), outputs=outputs, choices=made)
    run.inputs, run.keeps_chunks = x, True
    with passes.inside(passes.Call(run, key, context, self.scope.copy())):
      self.layer.weights, self.layer.state = weights, state
      y = self.layer(x)
      run.require_no_cache_outside(tree.unique(self.layer))
      return Result(y, self.layer.state, run.aux), made

  def known_choices(self) -> Choices:
    """This layer's share of those that the running pass has to repeat."""
    known, paths = passes.running().run.choices or {}, set(self.paths)
    return {key: known[key] for key in known if key[0] in paths}


def unroll(
  layer: Layer, scope: passes.Scope, opens: Callable[[Layer], bool]
) -> Iterator[Lifted]:
  """The layers inside those that `opens` accepts, in order."""
  if not opens(layer):
    yield Lifted(layer, scope)
    return
  _, inner = scope.enter(layer.path_name, layer.transparent)
  for sublayer in layer.sublayers:
    yield from unroll(sublayer, inner, opens)


def record(choices: Choices) -> None:
  """Hands the running pass the choices that a detached layer made."""
  if (made := passes.running().run.choices) is not None:
    made.update(choices)


def is_allowed(layer: Layer) -> bool:
  """False where saving memory has no point, or would hide a layer's outputs."""
  run = passes.running().run
  is_watched = run.init is not None or run.outputs is not None
  return not is_watched and 'predict' not in tree.modes(layer)
