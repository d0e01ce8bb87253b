"""The gradient of a batch's loss, whole or accumulated over microbatches."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

from jaxlm.core.auxiliary import AuxOutputs, Mean, Result, divisor, total_loss
from jaxlm.core.errors import LayerError
from jaxlm.shapes import Tree

Named = dict[str, Array]
# The weights to differentiate by, and the frozen ones.
Weights = tuple[Named, Named]
# (weights, state, batch, key) -> a Result whose output is the scalar loss.
Forward = Callable[[Weights, Tree, Tree, Array], Result]
# The last state, the sum of the parts' (loss, gradient), each times the part's
# denominator, and their auxiliary outputs, stacked.
Sums = tuple[Tree, tuple[Array, Named], AuxOutputs]


def of_loss(
  forward: Forward,
  weights: Weights,
  state: Tree,
  batch: Tree,
  key: Array,
  shardings: tuple[Tree, Tree],
  n_microbatches: int = 1,
) -> tuple[Result, Named]:
  """Runs `forward`, and differentiates its loss plus those that layers add.

  Args:
    forward: With microbatches, its loss is a mean with one denominator.
    weights: Those to differentiate by, and the frozen ones.
    state: The model's.
    batch: Arrays with the batch axis first.
    key: For dropout.
    shardings: Of `weights`, and so of their gradient.
    n_microbatches: The batch runs in so many parts, with the same result.

  Returns:
    The total loss with the new state and auxiliary outputs; its gradient.
  """
  if (n := n_microbatches) == 1:
    (loss, rest), grads = _gradient(
      forward,
      lambda result: result.outputs + result.aux.added_loss(),
      shardings[0],
      *(weights, state, batch, key),
    )
    return Result(loss, *rest), grads

  args = weights, state, batch, jax.random.split(key, n)
  state, sums, stacked = _sum_by_replica(
    forward, shardings, *args
  ) or _sum_parts(forward, shardings[0], *args)
  aux = AuxOutputs()
  aux.merge(stacked.pooled())
  loss, grads = optax.tree.scale(1 / divisor(aux.denominators[0]), sums)
  return Result(loss, state, aux), grads


def _gradient(
  forward: Forward,
  objective: Callable[[Result], Array],
  shardings: Tree,
  weights: Weights,
  *args: Tree,
) -> Tree:
  """((the objective, (new state, aux)), its gradient with `shardings`)."""

  def f(trained: Named) -> tuple[Array, Tree]:
    result = forward((trained, weights[1]), *args)
    return objective(result), result[1:]

  values, grads = jax.value_and_grad(f, has_aux=True)(weights[0])
  return values, jax.lax.with_sharding_constraint(grads, shardings)


def _sum_parts(
  forward: Forward,
  shardings: Tree,
  weights: Weights,
  state: Tree,
  batch: Tree,
  keys: Array,
) -> Sums:
  """Runs a microbatch for each key, in a loop."""
  # Taking every nth row leaves each device a share of every part.
  rows = jax.tree.map(
    lambda x: x.reshape(-1, len(keys), *x.shape[1:]).swapaxes(0, 1), batch
  )
  parts = rows, keys
  forward = jax.jit(functools.partial(forward), inline=True)  # Traced once.
  whole = _denominators(forward, weights, state, parts)

  def share(result: Result) -> Array:
    """A part's share of the loss, times the whole batch's denominator."""
    loss, _, aux = result
    if whole is None:
      return loss * divisor(aux.denominators[0])
    shares = jax.tree.map(
      lambda own, of_batch: Mean(own.total, of_batch.weight),
      aux.losses,
      whole.losses,
      is_leaf=lambda x: isinstance(x, Mean),
    )
    added = total_loss(shares) * divisor(whole.denominators[0])
    return loss * divisor(aux.denominators[0]) + added

  def add(carry: Tree, part: Tree) -> Tree:
    state, sums = carry
    (loss, (state, aux)), grads = _gradient(
      forward, share, shardings, weights, state, *part
    )
    return (state, optax.tree.add(sums, (loss, grads))), aux

  zeros = optax.tree.zeros_like((0.0, weights[0]), jnp.float32)
  (state, sums), stacked = jax.lax.scan(add, (state, zeros), parts)
  return state, sums, stacked


def _sum_by_replica(
  forward: Forward, shardings: tuple[Tree, Tree], *args: Tree
) -> Sums | None:
  """`_sum_parts` with one all-reduce, after each device has summed its rows.

  It gives None unless `data` is the mesh's only axis and the weights are whole.
  A whole sum on each device would cost the memory that `fsdp` is there to save.
  Beside other axes, a `shard_map` over `data` alone can abort XLA's
  partitioner, and a `vmap` breaks cuDNN's masks.

  It also gives None if the result might not be one device's, because a device
  would draw noise, update state or report a scalar from its own rows alone.
  """
  places, state = jax.tree.leaves(shardings), jax.tree.leaves(args[1])
  mesh = places[0].mesh
  is_split = any(any(place.spec) for place in places)
  if not 1 < mesh.shape['data'] == mesh.size or is_split or state:
    return None
  shared, by_rows = PartitionSpec(), PartitionSpec('data')

  def replica(*args: Tree) -> Sums:
    state, sums, stacked = _sum_parts(forward, shared, *args)
    return state, jax.lax.psum(sums, 'data'), stacked

  mapped = jax.shard_map(
    replica,
    mesh=mesh,
    in_specs=(shared, shared, by_rows, shared),
    out_specs=(shared, shared, by_rows),
    check_vma=False,
  )
  run = jax.jit(mapped, inline=True)  # So that it is traced once.
  try:
    traced = run.trace(*args)
  except LayerError:  # As from a layer's own `shard_map`.
    return None
  jaxpr, aux = traced.jaxpr.jaxpr, traced.out_info[2]
  *_, reads_keys = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
  is_exact = not (reads_keys or aux.losses or aux.metrics)
  return run(*args) if is_exact and not _names_an_axis(jaxpr) else None


def _names_an_axis(jaxpr: core.Jaxpr) -> bool:
  """Whether it has a sharding constraint that `shard_map` would refuse."""
  places = (x.params.get('sharding') for x in jaxpr.eqns)
  is_named = any(any(getattr(place, 'spec', ())) for place in places)
  return is_named or any(map(_names_an_axis, core.subjaxprs(jaxpr)))


def _denominators(
  forward: Forward, weights: Weights, state: Tree, parts: Tree
) -> AuxOutputs | None:
  """The whole batch's weight for each mean, or None if no loss is added.

  Each mean has its own, which a part must know to weigh one against another.
  They depend on masks alone, so the compiler drops the rest of this pass.
  """
  first = jax.tree.map(lambda x: x[0], parts)
  if not jax.eval_shape(forward, weights, state, *first).aux.losses:
    return None
  stacked = jax.lax.map(lambda part: forward(weights, state, *part).aux, parts)
  return stacked.pooled()
