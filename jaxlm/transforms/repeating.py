"""Scan and remat: a model whose blocks run in loops, or are recomputed.

The new model has the old one's leaves, and gives the same outputs and
gradients.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxlm.core import lifting, passes, replacing, tree
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Parallel, Serial
from jaxlm.layers.reversible.residuals import (
  ReversibleSerial,
  is_stack,
  runs_in_turn,
)
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree
from jaxlm.transforms import likeness
from jaxlm.transforms.scan_layer import ReversibleScanned, Scanned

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
    run = lifting.lift(self.sublayer)
    checkpointed = jax.checkpoint(lambda *x: run(*x), policy=self._policy)
    return run.finish(checkpointed(inputs, run.arguments()))


def rewrite(
  model: Layer,
  scan: bool = False,
  remat: Policy = None,
  group: Callable[[Layer], Hashable] = lambda block: None,
) -> Layer:
  """Applies scan and remat to the blocks of an initialised model.

  Args:
    model: Is left as it is.
    scan: Whether neighbouring blocks that are alike become one Scanned, which
      has yet to `collect` their weights.
    remat: What the gradient keeps of each block, or None for everything.
    group: Blocks share a loop only if this gives them one value.
  """
  if not (remat is None or callable(remat) or remat in _POLICIES):
    raise ValueError(
      "remat is None, 'full', 'matmuls' or one of jax.checkpoint_policies, not "
      f'{remat!r}.'
    )
  if not scan and remat is None:
    return model
  policy = _POLICIES[remat] if isinstance(remat, str) else remat
  blocks = _Blocks(model, group)

  def visit(path: str, layer: Layer) -> Layer | None:
    if layer in blocks.found:
      return _Remat(layer, policy) if policy and not is_stack(layer) else layer
    return None if _can_enter(layer) else layer

  return replacing.rewrite(model, visit, blocks.in_loops if scan else None)


def _bare(layer: Layer) -> Layer:
  """A layer without the unnamed Serials that do nothing but hold it."""
  holds_one = layer.transparent and len(layer.sublayers) == 1
  return (
    _bare(layer.sublayers[0]) if holds_one and runs_in_turn(layer) else layer
  )


def _can_enter(layer: Layer) -> bool:
  """Whether a layer gives the same results with its sublayers rewritten."""
  is_plain = runs_in_turn(layer) or isinstance(layer, Parallel | Wrapper)
  return is_plain or layer.only_calls_sublayers


def _named_parts(layer: Layer) -> Iterator[Layer]:
  """The nearest layers within a layer that add to the names of weights."""
  for each in layer.sublayers if _can_enter(layer) else ():
    yield from _named_parts(each) if each.transparent else [each]


def _outlines(layers: Iterable[Layer]) -> dict[Layer, tuple[type, ...]]:
  """The classes within each of those that is a Serial with weights."""
  return {
    each: tuple(type(x) for x in tree.layers(each))
    for each in layers
    if runs_in_turn(each) and tree.has_weights(each)
  }


def _is_stage(layer: Layer) -> bool:
  """Whether a layer holds blocks: declared ones, or like ones of two names."""
  outlines = _outlines(_named_parts(layer))
  kinds = {(outline, each.path_name) for each, outline in outlines.items()}
  repeats = len({outline for outline, _ in kinds}) < len(kinds)
  return repeats or any(each.is_block for each in tree.layers(layer))


def _keeps_shapes(layer: Layer) -> bool:
  before, after = (
    [x.shape for x in jax.tree.leaves(signature)]
    for signature in (layer.input_signature, layer.traced_outputs)
  )
  return before == after != []


def _find_blocks(layers: Sequence[Layer]) -> Iterator[Layer]:
  """The blocks among some named neighbours, and within them.

  Besides those that declare it, a Serial that holds no blocks is one if a
  neighbour has the same structure, or if it keeps the shapes of its inputs.
  """
  outlines = _outlines(each for each in layers if not each.is_block)
  counts = collections.Counter(outlines.values())
  for each in layers:
    is_block = each.is_block
    if each in outlines and not _is_stage(each):
      is_block = counts[outlines[each]] > 1 or _keeps_shapes(each)
    yield from [each] if is_block else _find_blocks(list(_named_parts(each)))


class _Blocks:
  """The blocks of a model, and the loops that they can share."""

  def __init__(self, model: Layer, group: Callable[[Layer], Hashable]) -> None:
    self.found, self._group = (
      set(_find_blocks(list(_named_parts(Serial(model))))),
      group,
    )
    uses = list(tree.walk(model))
    self._paths = {layer: path for path, layer in uses}
    self._taken = {path for path, _ in uses}
    self._counts = collections.Counter(x.own_variables for _, x in uses)

  def in_loops(self, layer: Layer, parts: list[Layer]) -> list[Layer]:
    """A layer's rewritten sublayers, with each run of like blocks as a loop."""
    if not runs_in_turn(layer):
      return parts
    originals = [_bare(each) for each in layer.sublayers]
    kinds, start, result = self._kinds(originals), 0, []
    while start < len(parts):
      period, end = _longest_cycle(kinds, start)
      if not period:
        result.append(parts[start])
        start += 1
        continue
      cuts = list(itertools.pairwise(range(start, end + 1, period)))
      groups = [[_bare(x) for x in parts[i:j]] for i, j in cuts]
      paths = [[self._paths[x] for x in originals[i:j]] for i, j in cuts]
      if is_stack(originals[start]):
        result.append(ReversibleSerial(ReversibleScanned(groups, paths)))
      else:
        result.append(Scanned(groups, paths))
      start = end
    return result

  def _kinds(self, layers: Sequence[Layer]) -> list[Layer | None]:
    """For each block that can be scanned, the first one that is like it."""
    firsts: list[Layer] = []
    kinds: list[Layer | None] = []
    for block in layers:
      if block not in self.found or not self._can_scan(block):
        kinds.append(None)
        continue
      peers = (x for x in firsts if self._group(x) == self._group(block))
      first = next((x for x in peers if likeness.are_alike(x, block)), block)
      firsts += [block] if first is block else []
      kinds.append(first)
    return kinds

  def _can_scan(self, block: Layer) -> bool:
    steps = lifting.unroll(block, passes.Scope(), is_stack)
    return (
      block.n_in == block.n_out
      # A second use of its name, or of any of its layers, needs its own path.
      and self._paths[block].rpartition('.')[2] == block.path_name
      and f'{self._paths[block]}_1' not in self._taken
      and all(self._counts[own] == 1 for own in tree.unique(block))
      # A custom gradient inside would outlive the loop's counter.
      and not any(tree.find(step.layer, ReversibleSerial) for step in steps)
    )


def _longest_cycle(kinds: Sequence[Any], start: int) -> tuple[int, int]:
  """The period and the end of a repeated pattern; 0 if none begins there."""
  best = 0, start
  for period in range(1, (len(kinds) - start) // 2 + 1):
    cycle, end = kinds[start : start + period], start + period
    if None in cycle or len(set(map(is_stack, cycle))) > 1:
      break
    while kinds[end : end + period] == cycle:
      end += period
    if end > max(best[1], start + period):
      best = period, end
  return best


def describe(model: Layer) -> str:
  """What `rewrite` has made of a model."""
  loops = tree.find(model, Scanned)
  firsts = [block for loop in loops for block in loop.groups[0]]
  parts = [
    f'{len(loop.groups) * len(loop.groups[0])} blocks run in a loop of '
    f'{len(loop.groups)} turns'
    for loop in loops
  ] or ['No blocks run in a loop']
  recomputes = any(tree.find(each, _Remat) for each in (model, *firsts))
  return f'{", and ".join(parts)}; {"" if recomputes else "no "}remat.'
