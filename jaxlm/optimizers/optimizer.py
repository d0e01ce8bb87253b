"""Trax's optimizer interface, and its link to Optax."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import optax
from jax import Array
from jax.tree_util import KeyPath

from jaxlm.kernels import precision
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes

# Hyperparameters by name: numbers, which are traced within a compiled step.
Params = dict[str, Any]

# The methods that see all the weights at once, and so may couple them.
_TREE_METHODS = ('chain', 'move', 'new_slots', 'tree_update')


class Optimizer:
  """Updates weights from gradients.

  A subclass writes `init` and `update` for one array, as in Trax, or derives
  from Chain instead. A weight's slots are the state that the optimizer keeps
  for it from step to step, such as Adam's two moments.

  The class attribute `is_per_array` says whether each array's update depends on
  that array alone, `clip_grad_norm` aside. If so, a trainer may `vmap` the
  optimizer over a stack of scanned blocks, which compiles faster. It is true
  for a subclass that writes only `init` and `update`. One that overrides
  `chain`, `move`, `new_slots` or `tree_update` gets False, unless it sets
  `is_per_array = True` itself.

  Args:
    learning_rate: Used where no schedule gives another.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
    **opt_params: Numbers that may change between steps without recompiling.
  """

  is_per_array: ClassVar[bool] = True

  def __init_subclass__(cls, **options: Any) -> None:
    super().__init_subclass__(**options)
    # A declaration holds only for the methods of the class that made it.
    declarer = next(x for x in cls.__mro__ if 'is_per_array' in vars(x))
    for name in _TREE_METHODS:
      if getattr(cls, name, None) is not getattr(declarer, name, None):
        cls.is_per_array = False

  def __init__(
    self,
    learning_rate: float = 0.01,
    clip_grad_norm: float | None = None,
    **opt_params: Any,
  ) -> None:
    self.opt_params: Params = {'learning_rate': learning_rate, **opt_params}
    self.clip_grad_norm = clip_grad_norm
    self.slots: Tree = None

  def for_weights(self, axes: Mapping[str, Axes]) -> Self:
    """Returns the optimizer to use for weights that have these logical axes.

    A trainer calls this once, and then passes weights in dictionaries with the
    same names. By default it returns `self`. An optimizer that treats weights
    by their axes, as Muon does, returns a copy that knows them.

    Args:
      axes: For each weight's name, as in `tl.named`, its logical axes, such as
        ('embed', 'mlp'), or () if its layer declares none.
    """
    return self

  def init(self, weights: Array) -> Tree:
    """Returns the first slots of one weight array, as any tree of arrays."""
    raise NotImplementedError

  def update(
    self,
    step: Array,
    grads: Array,
    weights: Array,
    slots: Tree,
    opt_params: Params,
  ) -> tuple[Array, Tree]:
    """Returns one weight array's new value, and its new slots.

    Args:
      step: The number of earlier steps, an integer scalar.
      grads: The gradient, in float32, with the shape of `weights`.
      weights: The array, in float32.
      slots: What `init` or the last `update` returned for it.
      opt_params: The hyperparameters of this step, such as 'learning_rate'.
    """
    raise NotImplementedError

  def new_slots(self, weights: Tree) -> Tree:
    """Returns the first slots of a tree of weights, and stores nothing."""
    return jax.tree.map(self.init, weights)

  def move(
    self,
    step: Array,
    grads: Tree,
    weights: Tree,
    slots: Tree,
    opt_params: Params,
  ) -> tuple[Tree, Tree]:
    """`update` for a tree of weights, whose gradients are already clipped."""
    return _map_to_pair(
      lambda g, w, s: self.update(step, g, w, s, opt_params),
      grads,
      weights,
      slots,
    )

  def tree_init(self, weight_tree: Tree) -> tuple[Tree, Params]:
    """Sets `slots` for a tree of weights; returns them and `opt_params`."""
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
    """Takes one step on a tree of weights, in float32.

    Args:
      step: The number of earlier steps.
      grad_tree: The gradients, laid out as `weight_tree`.
      weight_tree: Any tree of arrays.
      slots: From `tree_init` or the last step.
      opt_params: The hyperparameters of this step.
      store_slots: Whether to keep the new slots in `self.slots`. Pass False
        under `jit`.

    Returns:
      The new weights in their own dtypes, the new slots, and the global norms
      'gradients_l2' and 'weights_l2' from before the step and any clipping.
    """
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

  A subclass writes `chain(step, **opt_params)`, which returns the
  transformation for one step. Its state is the optimizer's slots.

  As in Trax, a `weight_decay_rate` among the `opt_params` shrinks the weights
  by that share at each step, whatever the learning rate.
  """

  def chain(
    self, step: Array, **opt_params: Any
  ) -> optax.GradientTransformation:
    """Returns the transformation for a step with these hyperparameters."""
    raise NotImplementedError

  def decay_rate(self, step: Array, opt_params: Params) -> Array | float:
    """The share by which every weight shrinks at this step."""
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


class ChainWithAxes(Chain):
  """A Chain that looks up the logical axes of the weights that it updates."""

  _weight_axes: Mapping[str, Axes] = {}

  def for_weights(self, axes: Mapping[str, Axes]) -> Self:
    informed = copy.copy(self)
    informed._weight_axes = dict(axes)
    return informed

  def axes_at(self, path: KeyPath) -> Axes:
    """The logical axes of the weight at a path of a tree; () if unknown."""
    name = jax.tree_util.keystr(path, simple=True, separator='.')
    return tuple(self._weight_axes.get(name, ()))


class Optax(Chain):
  """Any Optax transformation as an Optimizer.

  The transformation has its own learning rate or schedule, so there are no
  `opt_params`. Trainers wrap a bare transformation in this themselves.
  """

  def __init__(self, transformation: optax.GradientTransformation) -> None:
    super().__init__()
    self._transformation, self.opt_params = transformation, {}

  def chain(
    self, step: Array, **opt_params: Any
  ) -> optax.GradientTransformation:
    return self._transformation


def as_optimizer(optimizer: object) -> Optimizer:
  """Wraps an Optax transformation, and refuses all else but an Optimizer."""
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
  """An Optax transformation that treats each array of a tree separately.

  Args:
    init: From a weight to its first slots.
    update: From a gradient and slots to the transformed gradient and new slots.
  """
  return optax.GradientTransformation(
    lambda params: jax.tree.map(init, params),
    lambda updates, state, params=None: _map_to_pair(update, updates, state),
  )


def _map_to_pair(
  f: Callable[..., tuple[Tree, Tree]], first: Tree, *rest: Tree
) -> tuple[Tree, Tree]:
  """`jax.tree.map` of a function that returns a pair, as a pair of trees."""
  pairs = jax.tree.map(f, first, *rest)
  return (
    jax.tree.map(lambda _, pair: pair[0], first, pairs),
    jax.tree.map(lambda _, pair: pair[1], first, pairs),
  )
