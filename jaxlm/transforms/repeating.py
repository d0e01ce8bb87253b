"""A model whose blocks run in loops, or are recomputed for the gradient.

A block is a Serial whose name ends in an underscore and a number. The new model
has the old one's leaves, and gives the same outputs and gradients.
"""

import collections
import copy
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxlm.core import lifting, passes, tree
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Parallel, Serial
from jaxlm.layers.reversible.residuals import ReversibleSerial, is_stack
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree
from jaxlm.transforms import likeness
from jaxlm.transforms.scanned import ReversibleScanned, Scanned

Policy = str | Callable[..., Any] | None
_POLICIES = {
  'full': jax.checkpoint_policies.nothing_saveable,
  'matmuls': jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}


class _Remat(Wrapper):
  def __init__(self, layer: Layer, policy: Any) -> None:
    super().__init__(layer)
    self._policy = policy

  def forward(self, inputs: Tree) -> Tree:
    layer, call = self.sublayer, passes.running()
    run = lifting.Lifted(layer, call.scope)
    (y, layer.state, aux), choices = jax.checkpoint(
      lambda *args: run(*args), policy=self._policy
    )(
      inputs,
      layer.weights,
      layer.state,
      call.key,
      call.context,
      run.known_choices(),
    )
    self.aux_outputs.absorb(aux)
    lifting.record(choices)
    return y


def rewrite(model: Layer, scan: bool = False, remat: Policy = None) -> Layer:
  """Takes an initialised model. A Scanned in the result has yet to collect."""
  if not (remat is None or callable(remat) or remat in _POLICIES):
    raise ValueError(
      "remat is None, 'full', 'matmuls' or one of jax.checkpoint_policies, not "
      f'{remat!r}.'
    )
  if not scan and remat is None:
    return model
  policy = _POLICIES[remat] if isinstance(remat, str) else remat
  return _Rewriter(model, scan, policy).visit(model)


def _core(layer: Layer) -> Layer | None:
  """The block that a layer is, or that it does nothing but hold."""
  if not _runs_in_turn(layer):
    return None
  if layer.transparent:
    return _core(layer.sublayers[0]) if len(layer.sublayers) == 1 else None
  return layer if re.search(r'_\d+$', layer.path_name) else None


def _runs_in_turn(layer: Layer) -> bool:
  return type(layer).forward in (Serial.forward, ReversibleSerial.forward)


class _Rewriter:
  def __init__(self, model: Layer, scan: bool, policy: Any) -> None:
    self._scan, self._policy = scan, policy
    uses = list(tree.walk(model))
    self._paths = {layer.own_variables: path for path, layer in uses}
    self._taken = {path for path, _ in uses}
    self._counts = collections.Counter(layer.own_variables for _, layer in uses)

  def visit(self, layer: Layer) -> Layer:
    if (block := _core(layer)) and self._policy and not is_stack(block):
      return _Remat(layer, self._policy)
    # Other layers may reach their sublayers by other ways.
    if not (_runs_in_turn(layer) or isinstance(layer, Parallel | Wrapper)):
      return layer
    scans = self._scan and _runs_in_turn(layer)
    parts = list((self._scanning if scans else self._each)(layer.sublayers))
    if parts == list(layer.sublayers):
      return layer
    twin = copy.copy(layer)
    twin._sublayers = parts
    if isinstance(twin, Wrapper):
      [twin.sublayer] = parts
    return twin

  def _each(self, layers: Sequence[Layer]) -> Iterator[Layer]:
    return map(self.visit, layers)

  def _scanning(self, layers: Sequence[Layer]) -> Iterator[Layer]:
    kinds, start = self._kinds(layers), 0
    while start < len(layers):
      period, end = _longest_cycle(kinds, start)
      if not period:
        yield self.visit(layers[start])
        start += 1
        continue
      cuts = itertools.pairwise(range(start, end + 1, period))
      turns = [[_core(x) or x for x in layers[i:j]] for i, j in cuts]
      paths = [
        [self._paths[block.own_variables] for block in turn] for turn in turns
      ]
      if is_stack(turns[0][0]):
        yield ReversibleSerial(ReversibleScanned(turns, paths))
      else:
        yield Scanned([list(self._each(turn)) for turn in turns], paths)
      start = end

  def _kinds(self, layers: Sequence[Layer]) -> list[Layer | None]:
    """For each block that can be scanned, the first one that is like it."""
    firsts: list[Layer] = []
    kinds: list[Layer | None] = []
    for block in map(_core, layers):
      if block is None or not self._can_scan(block):
        kinds.append(None)
        continue
      first = next((b for b in firsts if likeness.are_alike(b, block)), block)
      firsts += [block] if first is block else []
      kinds.append(first)
    return kinds

  def _can_scan(self, block: Layer) -> bool:
    steps = lifting.unroll(block, passes.Scope(), is_stack)
    return (
      block.n_in == block.n_out
      # A second use of its name, or of any of its layers, needs its own path.
      and self._paths[block.own_variables].rpartition('.')[2] == block.path_name
      and f'{self._paths[block.own_variables]}_1' not in self._taken
      and all(self._counts[slot] == 1 for slot in tree.unique(block))
      # A custom gradient inside would outlive the loop's counter.
      and not any(tree.find(step.layer, ReversibleSerial) for step in steps)
    )


def _longest_cycle(kinds: Sequence[Any], start: int) -> tuple[int, int]:
  """The period and the end of a repeated pattern; 0 if none begins there."""
  best = 0, start
  for period in range(1, (len(kinds) - start) // 2 + 1):
    turn, end = kinds[start : start + period], start + period
    if None in turn or len(set(map(is_stack, turn))) > 1:
      break
    while kinds[end : end + period] == turn:
      end += period
    if end > max(best[1], start + period):
      best = period, end
  return best


def describe(model: Layer) -> str:
  """What `rewrite` has made of a model."""
  loops = tree.find(model, Scanned)
  firsts = [block for loop in loops for block in loop.turns[0]]
  parts = [
    f'{len(loop.turns) * len(loop.turns[0])} blocks run in a loop of '
    f'{len(loop.turns)} turns'
    for loop in loops
  ] or ['No blocks run in a loop']
  recomputes = any(tree.find(each, _Remat) for each in (model, *firsts))
  return f'{", and ".join(parts)}; {"" if recomputes else "no "}remat.'
