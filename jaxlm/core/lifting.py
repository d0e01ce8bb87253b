"""Sublayers as pure functions, for scans, checkpoints and custom gradients.

A wrapper lifts its sublayer, calls it inside a JAX transform on `arguments()`,
and hands the result to `finish`. It threads nothing else.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax import Array

from jaxlm.core import passes, tree
from jaxlm.core.auxiliary import Choices, Result
from jaxlm.core.context import Context
from jaxlm.core.layer import Layer
from jaxlm.shapes import Tree


class Arguments(NamedTuple):
  """All that a layer reads besides its inputs.

  Attributes:
    weights: Laid out as `layer.weights`.
    state: Laid out as `layer.state`.
    key: That of the whole pass. The layer's own derives from it and its path.
    context: Describes the chunk.
    choices: Those that `tl.choose` has to repeat.
  """

  weights: Tree
  state: Tree
  key: Array | None
  context: Context
  choices: Choices | None = None


class Lifted:
  """A layer as a pure function that keeps its paths, and so its keys.

  Args:
    layer: Any layer.
    scope: That of its caller, from which it takes its names.
  """

  def __init__(self, layer: Layer, scope: passes.Scope) -> None:
    self.layer, self.scope = layer, scope.copy()
    self.paths = [path for path, _ in tree.walk(layer, scope)]

  def arguments(self) -> Arguments:
    """What a plain call of the layer from the running `forward` would read."""
    call, paths = passes.running(), set(self.paths)
    known = call.run.known_choices
    return Arguments(
      tree.gather(self.layer, 'weights'),
      self.layer.state,
      call.key,
      call.context,
      {key: known[key] for key in known if key[0] in paths},
    )

  def __call__(
    self, x: Tree, args: Arguments, captures: bool | None = None
  ) -> Result:
    """Runs the layer. By default it captures outputs if its caller does."""
    outer = passes.current_pass()
    if captures is None:
      captures = outer is not None and outer.captures
    run = passes.Pass(outer, captures=captures, keeps_chunks=True, inputs=x)
    run.known_choices = args.choices or {}
    call = passes.Call(run, args.key, args.context, self.scope.copy())
    with passes.inside(call):
      self.layer.weights, self.layer.state = args.weights, args.state
      y = self.layer(x)
      run.require_no_cache_outside(tree.unique(self.layer))
      return Result(y, self.layer.state, run.aux)

  def finish(self, result: Result) -> Tree:
    """Keeps a result's state and auxiliary outputs, and returns its outputs."""
    self.layer.state = result.state
    passes.running().run.aux.merge(result.aux)
    return result.outputs


def lift(layer: Layer) -> Lifted:
  """Lifts a sublayer of the layer whose `forward` is running."""
  return Lifted(layer, passes.running().scope)


def unroll(
  layer: Layer, scope: passes.Scope, opens: Callable[[Layer], bool]
) -> Iterator[Lifted]:
  """Lifts the layers inside those that `opens` accepts, in order."""
  if not opens(layer):
    yield Lifted(layer, scope)
    return
  _, inner = scope.enter(layer.path_name, layer.transparent)
  for sublayer in layer.sublayers:
    yield from unroll(sublayer, inner, opens)
