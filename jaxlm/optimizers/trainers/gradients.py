"""The gradient of a batch's loss, whole or accumulated over microbatches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.core.auxiliary import AuxOutputs, Mean, Result, total_loss
from jaxlm.shapes import Tree

Named = dict[str, Array]
# (weights, state, batch, key) -> a Result whose output is the scalar loss.
Forward = Callable[[Named, Tree, Tree, Array], Result]


def of_loss(
  forward: Forward,
  weights: Named,
  state: Tree,
  batch: Tree,
  key: Array,
  shardings: Tree,
  n_microbatches: int = 1,
) -> tuple[Result, Named]:
  """Runs `forward`, and differentiates its loss plus those that layers add.

  Args:
    forward: With microbatches, its loss is a mean with one denominator.
    weights: Those to differentiate by.
    state: The model's.
    batch: Arrays with the batch axis first.
    key: For dropout.
    shardings: Of `weights`, and so of their gradient.
    n_microbatches: The batch runs in so many parts, with the same result.

  Returns:
    The total loss with the new state and auxiliary outputs; its gradient.
  """

  def gradient(objective: Callable[[Result], Array], *args: Tree) -> Tree:
    def f(weights: Named) -> tuple[Array, Tree]:
      result = forward(weights, *args)
      return objective(result), result[1:]

    values, grads = jax.value_and_grad(f, has_aux=True)(weights)
    return values, jax.lax.with_sharding_constraint(grads, shardings)

  if (n := n_microbatches) == 1:
    (loss, rest), grads = gradient(
      lambda result: result.outputs + result.aux.added_loss(), state, batch, key
    )
    return Result(loss, *rest), grads

  # Taking every nth row leaves each device a share of every part.
  rows = jax.tree.map(
    lambda x: x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), batch
  )
  parts = rows, jax.random.split(key, n)
  forward = jax.jit(forward, inline=True)  # So that it is traced once.
  whole = _denominators(forward, weights, state, parts)

  def share(result: Result) -> Array:
    """A part's share of the loss, times the whole batch's denominator."""
    loss, _, aux = result
    if whole is None:
      return loss * aux.denominators[0]
    shares = jax.tree.map(
      lambda own, of_batch: Mean(own.total, of_batch.weight),
      aux.losses,
      whole.losses,
      is_leaf=lambda x: isinstance(x, Mean),
    )
    added = total_loss(shares) * _nonzero(whole.denominators[0])
    return loss * aux.denominators[0] + added

  def add(carry: Tree, part: Tree) -> Tree:
    state, sums = carry
    (loss, (state, aux)), grads = gradient(share, state, *part)
    return (state, optax.tree.add(sums, (loss, grads))), aux

  zeros = optax.tree.zeros_like((0.0, weights), jnp.float32)
  (state, sums), stacked = jax.lax.scan(add, (state, zeros), parts)
  aux = AuxOutputs()
  aux.merge(stacked.pooled())
  loss, grads = optax.tree.scale(1 / _nonzero(aux.denominators[0]), sums)
  return Result(loss, state, aux), grads


def _denominators(
  forward: Forward, weights: Named, state: Tree, parts: Tree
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


def _nonzero(x: Array) -> Array:
  return jnp.where(x, x, 1)
