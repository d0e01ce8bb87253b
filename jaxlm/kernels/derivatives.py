"""Custom gradients that still allow forward mode and higher derivatives.

`jax.custom_vjp` refuses `jax.jvp`, and JAX cannot transpose a loop whose bounds
are traced. The two tools here lift those limits, and leave a first-order
gradient the program that it would have had without them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxlm.kernels.precision import as_now
from jaxlm.shapes import Tree

_FlatFunction = Callable[..., Sequence[Any]]  # From arrays to a list of them.


def with_custom_gradient(
  primal: Callable[..., Tree],
  forward: Callable[..., tuple[Tree, Tree]],
  backward: Callable[[Tree, Tree], Sequence[Tree]],
) -> Callable[..., Tree]:
  """`primal`, with `forward` and `backward` as its reverse-mode derivative.

  The conventions are those of `jax.custom_vjp`. Forward mode differentiates
  `primal`, and a derivative of the gradient differentiates the other two. All
  three run at the matmul precision in force at the call, though JAX may trace
  them much later. So they must take traced values as arguments, and not close
  over them.

  Args:
    primal: From positional arguments, each a pytree of arrays, to the outputs.
    forward: From the same arguments to the outputs and the residuals.
    backward: From the residuals and the outputs' cotangents, which are float0
      for integers, to a cotangent for each argument. None stands for zeros, in
      place of an array or of a whole subtree.
  """

  def call(*args: Tree) -> Tree:
    function = jax.custom_jvp(as_now(primal))
    rule = functools.partial(
      _jvp, as_now(primal), as_now(forward), as_now(backward)
    )
    function.defjvp(rule, symbolic_zeros=True)
    return function(*args)

  return call


def with_joint_gradient(tree: Tree) -> Tree:
  """The identity, whose gradients are all finished before any of them is used.

  The compiler may otherwise put off a weight's gradient to the end of a step,
  and hold the activations that it needs until then.
  """
  return with_custom_gradient(
    lambda tree: tree,
    lambda tree: (tree, None),
    lambda _, grads: [jax.lax.optimization_barrier(grads)],
  )(tree)


def _jvp(
  primal: Callable[..., Tree],
  forward: Callable[..., tuple[Tree, Tree]],
  backward: Callable[[Tree, Tree], Sequence[Tree]],
  args: tuple[Tree, ...],
  tangents: tuple[Tree, ...],
) -> tuple[Tree, Tree]:
  """The outputs, and their tangents as a linear map that is not yet traced.

  Only when that map is run or transposed is it known which mode is wanted.
  """
  outputs, residuals = forward(*args)
  known, known_tree = jax.tree.flatten((args, residuals))
  tangents_in, args_tree = jax.tree.flatten(tangents)
  varying = [i for i, t in enumerate(tangents_in) if not _is_zero(t)]
  flat_outputs, outputs_tree = jax.tree.flatten(outputs)
  avals = [jax.typeof(y).to_tangent_aval() for y in flat_outputs]
  floats = [i for i, a in enumerate(avals) if a.dtype != jax.dtypes.float0]
  n_args, n_known = len(tangents_in), len(known)

  def push_forward(*operands: Array) -> list[Array]:
    def run(*leaves: Array) -> list[Array]:
      ys = jax.tree.leaves(primal(*jax.tree.unflatten(args_tree, leaves)))
      return [ys[i] for i in floats]

    leaves = operands[:n_args]
    return _partial_jvp(run, leaves, varying, operands[n_known:])[1]

  def pull_back(known: Sequence[Array], cotangents: Sequence[Array]) -> Tree:
    args, residuals = jax.tree.unflatten(known_tree, known)
    given = dict(zip(floats, cotangents, strict=True))
    dy = jax.tree.unflatten(
      outputs_tree,
      [
        given[i] if i in given else ad.zeros_like_aval(aval)
        for i, aval in enumerate(avals)
      ],
    )
    grads = _leaves_like(args, tuple(backward(residuals, dy)))
    return [grads[i] for i in varying]

  rules = _Rules(
    push_forward, push_forward, [avals[i] for i in floats], pull_back, n_known
  )
  found = _tangent_p.bind(
    *known, *(tangents_in[i] for i in varying), rules=rules
  )
  zeros = [zero_from_primal(y, symbolic_zeros=True) for y in flat_outputs]
  return outputs, jax.tree.unflatten(
    outputs_tree, _replaced(zeros, floats, found)
  )


def _leaves_like(args: Tree, grads: Tree) -> list[Array | None]:
  """The gradient of each leaf of `args`, or None where it is zero."""
  found = []

  def add(grad: Array | None, part: Tree) -> None:
    for x in jax.tree.leaves(part):
      if grad is not None and jnp.shape(grad) != jnp.shape(x):
        raise ValueError(
          f'A custom gradient has shape {jnp.shape(grad)}, but its argument '
          f'has shape {jnp.shape(x)}.'
        )
      found.append(grad)

  jax.tree.map(add, grads, args, is_leaf=lambda x: x is None)
  return found


def bounded_loop(
  start: Array,
  stop: Array,
  limit: int,
  body: Callable[[Tree, Array, Tree], Tree],
  operands: Tree,
  carry: Tree,
) -> Tree:
  """`jax.lax.fori_loop` with traced bounds, differentiable in both modes.

  It runs as a while loop. Under a derivative it takes all `limit` turns, and
  skips the body in those outside the bounds.

  Args:
    start: The first index, a scalar that is at least 0.
    stop: One more than the last index, a scalar that is at most `limit`.
    limit: A bound on `stop` that is known while tracing.
    body: From the operands, the index and the carry to the next carry.
    operands: All the traced values that the body reads.
    carry: The first carry.
  """
  body = as_now(body)
  leaves, tree = jax.tree.flatten((start, stop, operands, carry))

  def within_bounds(*leaves: Array) -> list[Array]:
    start, stop, operands, carry = jax.tree.unflatten(tree, leaves)
    turn = functools.partial(body, operands)
    return jax.tree.leaves(jax.lax.fori_loop(start, stop, turn, carry))

  def up_to_limit(*leaves: Array) -> list[Array]:
    start, stop, operands, carry = jax.tree.unflatten(tree, leaves)

    @jax.checkpoint  # Or the scan would stack the operands for every turn.
    def turn(i: Array, carry: Tree) -> Tree:
      is_inside = (start <= i) & (i < stop)
      return jax.lax.cond(
        is_inside, lambda: body(operands, i, carry), lambda: carry
      )

    return jax.tree.leaves(jax.lax.fori_loop(0, limit, turn, carry))

  results = _call(within_bounds, up_to_limit, leaves)
  return jax.tree.unflatten(jax.tree.structure(carry), results)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Rules:
  """What one use of a primitive of this module does.

  Attributes:
    run: From its operands to its results.
    differentiable: The same function, in a form that JAX can differentiate.
    avals: The types of its results.
    transpose: If it is linear in all operands after the first `n_known`: from
      those first operands and the results' cotangents to the others'.
    n_known: See `transpose`.
  """

  run: _FlatFunction
  differentiable: _FlatFunction
  avals: Sequence[Any]
  transpose: Any = None
  n_known: int = 0

  def __repr__(self) -> str:
    return '...'


def _call(
  run: _FlatFunction, differentiable: _FlatFunction, operands: Sequence[Any]
) -> Sequence[Array]:
  """`run(*operands)`, whose derivatives are those of `differentiable`.

  `jax.custom_jvp` will not do, since JAX 0.10 drops its rule inside a scan that
  has been differentiated once.
  """
  jaxpr = jax.make_jaxpr(run)(*operands)
  rules = _Rules(core.jaxpr_as_fun(jaxpr), differentiable, jaxpr.out_avals)
  return _call_p.bind(*operands, rules=rules, call_jaxpr=jaxpr)


def _is_zero(tangent: Any) -> bool:
  is_symbolic = isinstance(tangent, ad.Zero | SymbolicZero)
  return is_symbolic or jax.typeof(tangent).dtype == jax.dtypes.float0


def _replaced(
  items: Sequence[Any], indices: Sequence[int], values: Sequence[Any]
) -> list[Any]:
  new = dict(zip(indices, values, strict=True))
  return [new.get(i, item) for i, item in enumerate(items)]


def _partial_jvp(
  f: _FlatFunction,
  operands: Sequence[Array],
  varying: Sequence[int],
  tangents: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
  """`jax.jvp` in only the operands whose indices are in `varying`."""
  return jax.jvp(
    lambda *xs: list(f(*_replaced(operands, varying, xs))),
    [operands[i] for i in varying],
    list(tangents),
  )


def _run(*operands: Array, rules: _Rules, **_: Any) -> Sequence[Array]:
  return rules.run(*operands)


def _differentiate(
  operands: Sequence[Array], tangents: Sequence[Any], *, rules: _Rules, **_: Any
) -> tuple[list[Array], list[Array]]:
  varying = [i for i, t in enumerate(tangents) if not _is_zero(t)]
  tangents = [tangents[i] for i in varying]
  return _partial_jvp(rules.differentiable, operands, varying, tangents)


def _transpose(
  cotangents: Sequence[Any], *operands: Any, rules: _Rules
) -> list[Any]:
  known, linear = operands[: rules.n_known], operands[rules.n_known :]
  grads = rules.transpose(known, [*map(ad.instantiate_zeros, cotangents)])
  return [None] * len(known) + [
    (ad.Zero(x.aval) if grad is None else grad)
    if ad.is_undefined_primal(x)
    else None
    for x, grad in zip(linear, grads, strict=True)
  ]


def _vmap(axis: Any, f: _FlatFunction, in_axes: Any) -> _FlatFunction:
  """`jax.vmap` over the axis that a batching rule was given."""
  return jax.vmap(f, in_axes, 0, axis.name, axis.size, axis.spmd_name)


def _batch_call(
  axis: Any,
  operands: Sequence[Array],
  dims: Sequence[int | None],
  **params: Any,
) -> tuple[Sequence[Array], list[int | None]]:
  rules, dims = params['rules'], tuple(dims)
  if all(dim is None for dim in dims):
    return _call_p.bind(*operands, **params), [None] * len(rules.avals)
  run, differentiable = (
    _vmap(axis, f, dims) for f in (rules.run, rules.differentiable)
  )
  return _call(run, differentiable, operands), [0] * len(rules.avals)


def _batch_tangent(
  axis: Any,
  operands: Sequence[Array],
  dims: Sequence[int | None],
  *,
  rules: _Rules,
) -> tuple[Sequence[Array], list[int | None]]:
  if all(dim is None for dim in dims):
    return _tangent_p.bind(*operands, rules=rules), [None] * len(rules.avals)
  n = rules.n_known

  def transpose(known: Sequence[Array], cotangents: Sequence[Array]) -> Tree:
    each = _vmap(axis, rules.transpose, (list(dims[:n]), 0))
    return [
      grad if grad is None else unbatch(grad, dim)
      for grad, dim in zip(each(list(known), cotangents), dims[n:], strict=True)
    ]

  def unbatch(grad: Array, dim: int | None) -> Array:
    return grad.sum(0) if dim is None else jnp.moveaxis(grad, 0, dim)

  run = _vmap(axis, rules.run, tuple(dims))
  avals = [
    core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
    for aval in rules.avals
  ]
  batched = _Rules(run, run, avals, transpose, n)
  return _tangent_p.bind(*operands, rules=batched), [0] * len(avals)


def _primitive(name: str, batch: Callable[..., Any]) -> core.Primitive:
  primitive = core.Primitive(name)
  primitive.multiple_results = True
  primitive.def_impl(_run)
  primitive.def_abstract_eval(lambda *_, rules, **__: rules.avals)
  mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=True))
  ad.primitive_jvps[primitive] = _differentiate
  batching.fancy_primitive_batchers[primitive] = batch
  return primitive


# Code that reads jaxprs can treat this one as JAX's own call of that name.
_call_p = _primitive('closed_call', _batch_call)
_tangent_p = _primitive('custom_gradient_tangent', _batch_tangent)
ad.primitive_transposes[_tangent_p] = _transpose
