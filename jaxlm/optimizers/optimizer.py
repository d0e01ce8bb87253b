"""Trax's optimizer interface, and its link to Optax."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from jaxlm.kernels import precision
from jaxlm.shapes import Tree

Params = dict[str, Any]


class Optimizer:
  """Updates weights from gradients.

  A subclass writes `init` and `update` for one array, as in Trax, or derives
  from Chain instead.

  Args:
    learning_rate: Used where no schedule gives another.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
    **opt_params: Numbers that may change between steps without recompiling.
  """

  def __init__(
    self,
    learning_rate: float = 0.01,
    clip_grad_norm: float | None = None,
    **opt_params: Any,
  ) -> None:
    self.opt_params: Params = {'learning_rate': learning_rate, **opt_params}
    self.clip_grad_norm = clip_grad_norm
    self.slots: Tree = None

  def init(self, weights: Array) -> Tree:
    """Returns the slots of one array."""
    raise NotImplementedError

  def update(
    self,
    step: Array,
    grads: Array,
    weights: Array,
    slots: Tree,
    opt_params: Params,
  ) -> tuple[Array, Tree]:
    """Returns one array's new value and slots."""
    raise NotImplementedError

  def new_slots(self, weights: Tree) -> Tree:
    return jax.tree.map(self.init, weights)

  def move(
    self,
    step: Array,
    grads: Tree,
    weights: Tree,
    slots: Tree,
    opt_params: Params,
  ) -> tuple[Tree, Tree]:
    """`update` for a whole tree."""
    return _map_to_pair(
      lambda g, w, s: self.update(step, g, w, s, opt_params),
      grads,
      weights,
      slots,
    )

  def tree_init(self, weight_tree: Tree) -> tuple[Tree, Params]:
    self.slots = self.new_slots(weight_tree)
    return self.slots, self.opt_params

  def tree_update(
    self,
    step: Any,
    grad_tree: Tree,
    weight_tree: Tree,
    slots: Tree,
    opt_params: Params,
    store_slots: bool = True,
  ) -> tuple[Tree, Tree, dict[str, Array]]:
    """Returns the new weights, the new slots, and the norms before the step."""
    grads = optax.tree.cast(grad_tree, 'float32')
    weights = optax.tree.cast(weight_tree, 'float32')
    stats = {
      'gradients_l2': optax.tree.norm(grads),
      'weights_l2': optax.tree.norm(weights),
    }
    if self.clip_grad_norm is not None:
      excess = jax.numpy.maximum(stats['gradients_l2'] / self.clip_grad_norm, 1)
      grads = optax.tree.scale(1 / excess, grads)
    with precision.of_products('float32'):
      weights, new_slots = self.move(step, grads, weights, slots, opt_params)
    if store_slots:
      self.slots = new_slots
    return optax.tree.cast_like(weights, weight_tree), new_slots, stats


class Chain(Optimizer):
  """An optimizer that is an Optax transformation of its `opt_params`.

  As in Trax, a `weight_decay_rate` among them shrinks the weights by that share
  at each step, whatever the learning rate.
  """

  def chain(
    self, step: Array, **opt_params: Any
  ) -> optax.GradientTransformation:
    raise NotImplementedError

  def decay_rate(self, step: Array, opt_params: Params) -> Any:
    return opt_params.get('weight_decay_rate', 0)

  def new_slots(self, weights: Tree) -> Tree:
    chain = self.chain(jax.numpy.zeros((), int), **self.opt_params)
    return chain.init(optax.tree.cast(weights, 'float32'))

  def move(
    self,
    step: Array,
    grads: Tree,
    weights: Tree,
    slots: Tree,
    opt_params: Params,
  ) -> tuple[Tree, Tree]:
    updates, slots = self.chain(step, **opt_params).update(
      grads, slots, weights
    )
    kept = optax.tree.scale(1 - self.decay_rate(step, opt_params), weights)
    return optax.apply_updates(kept, updates), slots


class Optax(Chain):
  """Any Optax transformation as it is, with its own learning rate."""

  def __init__(self, transformation: optax.GradientTransformation) -> None:
    super().__init__()
    self._transformation, self.opt_params = transformation, {}

  def chain(
    self, step: Array, **opt_params: Any
  ) -> optax.GradientTransformation:
    return self._transformation


def as_optimizer(optimizer: Any) -> Optimizer:
  if isinstance(optimizer, optax.GradientTransformation):
    return Optax(optimizer)
  if not isinstance(optimizer, Optimizer):
    raise TypeError(
      'Expected an optimizer such as Adam(), or an Optax transformation; got '
      f'{optimizer!r}.'
    )
  return optimizer


def per_tensor(
  init: Callable[[Array], Tree],
  update: Callable[[Array, Tree], tuple[Array, Tree]],
) -> optax.GradientTransformation:
  """The transformation that does `update(gradient, slots)` to each array."""
  return optax.GradientTransformation(
    lambda params: jax.tree.map(init, params),
    lambda updates, state, params=None: _map_to_pair(update, updates, state),
  )


def _map_to_pair(
  f: Callable[..., tuple[Tree, Tree]], first: Tree, *rest: Tree
) -> tuple[Tree, Tree]:
  pairs = jax.tree.map(f, first, *rest)
  return (
    jax.tree.map(lambda _, pair: pair[0], first, pairs),
    jax.tree.map(lambda _, pair: pair[1], first, pairs),
  )
