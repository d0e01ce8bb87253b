"""A device's memory in a traced program, without compiling or running it.

The estimate follows the program in order, and keeps an array from where it is
made until its last use. Like XLA's compiler for a GPU, it fuses cheap
operations into their users and into reductions, and updates buffers in place.
It splits an array as the nearest one of known sharding is split.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import NamedSharding

from jaxlm.shapes import Tree
from jaxlm.sharding.meshes import TOKEN_AXES, n_split_axes

# Operations by how a compiler treats their results. All others are stored.
_VIEWS = {
  *('reshape', 'squeeze', 'copy', 'stop_gradient', 'name', 'mesh_cast'),
  *('sharding_constraint', 'view', 'optimization_barrier'),
}
_CHEAP = {
  *('add', 'add_any', 'sub', 'mul', 'neg', 'max', 'min', 'abs', 'sign'),
  *('square', 'integer_pow', 'select_n', 'clamp', 'convert_element_type'),
  *('eq', 'ne', 'lt', 'le', 'gt', 'ge', 'and', 'or', 'xor', 'not', 'is_finite'),
  *('shift_left', 'shift_right_logical', 'bitcast_convert_type', 'iota'),
  *('broadcast_in_dim', 'transpose', 'slice', 'dynamic_slice', 'split', 'pad'),
  *('concatenate', 'stack', 'unstack', 'rev', 'gather'),
  *('exp', 'log', 'tanh', 'logistic', 'div', 'rsqrt', 'sqrt', 'erf'),
  *('erfc', 'log1p', 'expm1', 'pow', 'sin', 'cos', 'one_minus_square', 'tile'),
}
# These are stored, and cheap operations are fused into them.
_SINKS = {'reduce_sum', 'reduce_max', 'reduce_min', 'argmax', 'output'}
_ALLOWANCE = 1.1  # For copies into other layouts, and gaps between buffers.
_CALLS = {
  *('jit', 'closed_call', 'custom_jvp_call', 'custom_vjp_call'),
  *('checkpoint', 'remat2'),
}
_IN_PLACE = {'dynamic_update_slice', 'scatter', 'scatter-add'}


@dataclasses.dataclass(eq=False)
class _Array:
  """One value of the flattened program.

  Attributes:
    operation: The name of the primitive that makes it.
    aval: Its shape and dtype.
    inputs: The operands.
    axes: The mesh axes that split it; None until that is known.
    is_weight: Whether it is a weight, or is split like one, as its gradient is.
    like: Other arrays that are split as it is.
  """

  operation: str
  aval: Any
  inputs: Sequence['_Array'] = ()
  axes: frozenset[str] | None = None
  is_weight: bool = False
  like: Sequence['_Array'] = ()


def bytes_per_device(shapes: Tree) -> int:
  """The bytes that one device holds of a tree of sharded arrays or shapes."""
  return sum(
    math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
    for x in jax.tree.leaves(shapes)
  )


def scratch_bytes(jaxpr: Any, inputs: Tree, n_weights: int) -> int:
  """Estimates the peak bytes of a program on one device, beyond its inputs.

  Args:
    jaxpr: The traced program, such as a training step.
    inputs: A tree of its inputs, as ShapeDtypeStructs with shardings.
    n_weights: How many of the first inputs are weights, state or slots. They
      are donated, and the first outputs take their buffers.
  """
  shapes = jax.tree.leaves(inputs)
  order = [
    _Array(
      'input', x, (), _axes(getattr(x.sharding, 'spec', ())), i < n_weights
    )
    for i, x in enumerate(shapes)
  ]
  outputs = _inline(jaxpr.jaxpr, list(order), order)
  for new, old in zip(outputs[:n_weights], order, strict=False):
    order.append(_Array('output', old.aval, [new], old.axes, True))
  order.append(_Array('end', None, [*order[-n_weights:], *outputs[n_weights:]]))
  order = _scheduled(_without_repeats(order))
  _spread_shardings(order)
  return int(_ALLOWANCE * _peak(order, shapes[0].sharding.mesh.shape))


def _axes(spec: Any) -> frozenset[str]:
  """The mesh axes that a PartitionSpec names."""
  return frozenset(jax.tree.leaves(tuple(spec)))


def _constrained(place: NamedSharding) -> frozenset[str] | None:
  """The mesh axes that split an array under a sharding constraint.

  It is None for the all-gather of a weight on a mesh of three axes, since
  `_peak` counts gathered weights itself.
  """
  axes, has_three = _axes(place.spec), n_split_axes(place.mesh) >= 3
  return None if has_three and axes.isdisjoint(TOKEN_AXES) else axes


def _origin(array: _Array) -> tuple[_Array, Any]:
  """The array that this one is a reshape or cast of, and its own dtype."""
  dtype = array.aval.dtype
  while array.operation in ('reshape', 'convert_element_type'):
    [array] = array.inputs
  return array, dtype


def _same_shape(a: Any, b: Any) -> bool:
  return a.aval.shape == b.aval.shape


def _n_operations(jaxpr: core.Jaxpr) -> int:
  return len(jaxpr.eqns) + sum(map(_n_operations, core.subjaxprs(jaxpr)))


def _append(
  order: list[_Array], operation: str, var: Any, *inputs: _Array, **facts: Any
) -> _Array:
  """Adds an array to the program, with the shape and dtype of `var`."""
  order.append(_Array(operation, var.aval, inputs, **facts))
  return order[-1]


def _inline(
  jaxpr: core.Jaxpr, args: list[_Array], order: list[_Array]
) -> list[_Array]:
  """Flattens a jaxpr and those that it calls; a loop's body appears once.

  It appends the arrays that they make to `order`, and returns the outputs.
  """
  new = functools.partial(_append, order)

  def read(var: Any) -> _Array:
    is_known = not isinstance(var, core.Literal) and var in known
    return known[var] if is_known else new('iota', var)

  known = dict(zip(jaxpr.invars, args, strict=True))
  for eqn in jaxpr.eqns:
    name, params, xs = eqn.primitive.name, eqn.params, [*map(read, eqn.invars)]
    inner = [*core.jaxprs_in_params(params)]
    if name == 'shard_map':
      local = [
        new(
          'view', var, new('view', outer, x, axes=_axes(spec)), axes=_axes(())
        )
        for var, outer, x, spec in zip(
          inner[0].invars, eqn.invars, xs, params['in_specs'], strict=True
        )
      ]
      start, ys = len(order), _inline(inner[0], local, order)
      for each in order[start:]:
        each.axes = _axes(())
      triples = zip(eqn.outvars, ys, params['out_specs'], strict=True)
      ys = [new('view', v, y, axes=_axes(spec)) for v, y, spec in triples]
    elif name in ('scan', 'while', 'cond'):
      ys = _inline_loop(eqn, xs, order)
    elif name in _CALLS:
      if name in ('checkpoint', 'remat2'):
        xs = [new('optimization_barrier', x, x) for x in xs]
      ys = _inline(inner[0], xs, order)
    elif name == 'optimization_barrier':
      ys = [new(name, x, x) for x in xs]
    else:
      axes = _constrained(params['sharding']) if 'constraint' in name else None
      ys = [new(name, var, *xs, axes=axes) for var in eqn.outvars]
    known.update(zip(eqn.outvars, ys, strict=True))
  return [*map(read, jaxpr.outvars)]


def _inline_loop(
  eqn: core.JaxprEqn, xs: list[_Array], order: list[_Array]
) -> list[_Array]:
  """As `_inline`, for one turn of a loop or a conditional's longest branch."""
  new = functools.partial(_append, order)
  is_loop = eqn.primitive.name != 'cond'
  body = max(core.jaxprs_in_params(eqn.params), key=_n_operations)
  xs = xs[len(xs) - len(body.invars) :]
  # Carries are the first outputs, and the last inputs that are not sliced.
  whole = [i for i, v in enumerate(body.invars) if _same_shape(xs[i], v)]
  n_carried = sum(map(_same_shape, eqn.outvars, body.outvars))
  carried = whole[len(whole) - n_carried :] if is_loop else []
  kept = [x for i, x in enumerate(xs) if i not in carried]
  # A carry has one buffer, from its first value to its last.
  made = [new('loop', xs[i], xs[i], *kept, like=[xs[i]]) for i in carried]
  for i, carry in zip(carried, made, strict=True):
    xs[i] = carry
  made += [new('loop', var, *xs) for var in eqn.outvars[len(carried) :]]
  parts = [
    x if _same_shape(x, v) else new('dynamic_slice', v, x, like=[x])
    for v, x in zip(body.invars, xs, strict=True)
  ]
  pairs = list(zip(made, _inline(body, parts, order), strict=True))
  for y, row in pairs:
    y.like = [*y.like, row]
  writes = [new('output', row, row) for _, row in pairs]
  end = new('end', made[0], *xs, *writes)
  # A row that several layers have read is stacked only once.
  stacks = {(_origin(row), _size(y)): y for y, row in pairs}
  return [
    new('view', y, stacks[_origin(row), _size(y)], end) for y, row in pairs
  ]


def _without_repeats(order: list[_Array]) -> list[_Array]:
  """Leaves unused each cast or reshape that repeats an earlier one."""
  first: dict[Any, _Array] = {}
  same: dict[_Array, _Array] = {}
  for array in order:
    array.inputs = [same.get(x, x) for x in array.inputs]
    if array.operation in ('reshape', 'convert_element_type'):
      key = *array.inputs, array.aval.shape, array.aval.dtype
      same[array] = first.setdefault(key, array)
  return order


def _scheduled(order: list[_Array]) -> list[_Array]:
  """Removes dead code, and moves each view or slice to just before its use."""
  needed = {order[-1]}
  for array in reversed(order):
    needed.update(array.inputs if array in needed else ())
  done: dict[_Array, None] = {}

  def add(array: _Array) -> None:
    for x in array.inputs:
      if x not in done:
        add(x)
    done[array] = None

  for array in order:
    if array in needed and array.operation not in {*_VIEWS, 'dynamic_slice'}:
      add(array)
  return list(done)


def _size(array: _Array) -> int:
  return 0 if array.operation == 'end' else math.prod(array.aval.shape)


def _spread_shardings(order: list[_Array]) -> None:
  """Sets the `axes` of every array, as sharding propagation would.

  A sharding spreads through operations that keep an array's size, and one of
  more axes goes first. An array that none reaches is split as its largest input
  that is not a weight.
  """
  neighbours = collections.defaultdict(list)
  for array in order:
    mixes = array.operation in ('dot_general', 'loop', 'end')
    same = [x for x in array.inputs if _size(x) == _size(array) > 1]
    for other in (*array.like, *([] if mixes else same)):
      neighbours[array].append(other)
      neighbours[other].append(array)
  known = {array: array.axes for array in order if array.axes is not None}
  for n_axes in sorted(set(map(len, known.values())), reverse=True):
    queue = [array for array, axes in known.items() if len(axes) == n_axes]
    for array in queue:
      for other in neighbours[array]:
        other.is_weight |= array.is_weight
        if other.axes is None:
          other.axes = array.axes
          queue.append(other)
  for array in order:
    if array.axes is None:
      data = [x for x in array.inputs if not x.is_weight and x.axes]
      array.axes = max(data, key=_size).axes if data else frozenset()


def _stored(order: list[_Array]) -> Iterator[tuple[_Array, set[_Array]]]:
  """Yields each array that is not fused away, and the buffers that it reads."""
  users: dict[_Array, list[str]] = collections.defaultdict(list)
  for array in reversed(order):
    for x in array.inputs:
      is_view = array.operation in _VIEWS - {'optimization_barrier'}
      users[x] += users[array] if is_view else [array.operation]
  fusing = _CHEAP | _SINKS
  buffers: dict[_Array, set[_Array]] = {}
  for array in order:
    reads = set().union(*(buffers[x] for x in array.inputs))
    kind, own = array.operation, users[array]
    fuses = fusing.issuperset(own)
    n_large = sum(2 * _size(x) > _size(array) for x in reads)
    if kind in _VIEWS | _IN_PLACE:
      buffers[array] = buffers[array.inputs[0]]
      yield array, reads
    elif kind in _CHEAP and fuses and (n_large < 3 or len(own) < 2):
      buffers[array] = reads
    else:
      buffers[array] = {array}
      yield array, reads


def _peak(order: list[_Array], mesh: Mapping[str, int]) -> int:
  """The most bytes that are live at once on a device, given the mesh sizes."""

  def n_bytes(array: _Array, gathered: Sequence[str] = ()) -> int:
    axes = (array.axes or frozenset()) - set(gathered)
    size = _size(array) // math.prod(mesh[axis] for axis in axes)
    size *= 2 if array.operation == 'random_bits' else 1  # Threefry's pair.
    return size and size * array.aval.dtype.itemsize

  spans: dict[Any, list[int]] = {}  # The first and last step, and the bytes.
  for step, (array, reads) in enumerate(_stored(order)):
    for buffer in reads & spans.keys():
      spans[buffer][1] = step
    if array.operation not in {'input', 'output', *_VIEWS, *_IN_PLACE}:
      # An elementwise result or a carry takes the place of its operand.
      first = step + (array.operation in {*_CHEAP, 'loop'})
      spans[array] = [first, step, n_bytes(array)]
    # A product needs whole weights, and makes whole gradients.
    for x in (array, *array.inputs) if array.operation == 'dot_general' else ():
      if x.is_weight and n_bytes(x, TOKEN_AXES) > n_bytes(x):
        spans.setdefault((x,), [step, step, n_bytes(x, TOKEN_AXES)])[1] = step
  changes = [0] * (len(order) + 1)
  for first, last, size in spans.values():
    changes[first] += size
    changes[last + 1] -= size
  return max(itertools.accumulate(changes))
