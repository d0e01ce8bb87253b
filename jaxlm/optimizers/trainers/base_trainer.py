"""What the two trainers share: their checks, and the report of a step."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.core import tree
from jaxlm.core.auxiliary import AuxOutputs
from jaxlm.optimizers.optimizer import Params, as_optimizer
from jaxlm.optimizers.trainers.execution import Execution
from jaxlm.shapes import Tree


class Outcome(NamedTuple):
  """What a step reports; it may still be running.

  Attributes:
    loss: The training loss, with all that layers have added to it.
    stats: The norms of the gradient and of the weights.
    aux: The range checks, the loss's denominator, and any maxima.
    is_sound: Whether the update was applied.
    added_loss: The part of `loss` that layers added.
    reported: What layers gave `add_loss` and `add_metric`, by name.
  """

  loss: Array
  stats: dict[str, Array]
  aux: AuxOutputs
  is_sound: Array
  added_loss: Array | float
  reported: dict[str, Array]

  @classmethod
  def of(
    cls, loss: Array, stats: dict[str, Array], aux: AuxOutputs, is_sound: Array
  ) -> 'Outcome':
    checks = AuxOutputs(
      denominators=aux.denominators, ranges=aux.ranges, maxima=aux.maxima
    )
    return cls(loss, stats, checks, is_sound, aux.added_loss(), aux.values())

  def checked(self) -> 'Outcome':
    """Waits for the step, and raises if it had to be skipped."""
    outcome = jax.tree.map(np.asarray, self)
    outcome.aux.enforce()
    loss, norm = outcome.loss, outcome.stats['gradients_l2']
    if not math.isfinite(loss + norm):
      raise FloatingPointError(
        f'The loss ({loss:.4g}) or the norm of its gradient ({norm:.4g}) is '
        'not finite, so the update was skipped. Check the data, or lower the '
        'learning rate.'
      )
    return outcome


def loss_of(outputs: Tree) -> Array:
  """The scalar on top of a model's stack, in float32."""
  # Items of the batch that the loss does not use stay under it.
  loss = outputs[0] if isinstance(outputs, tuple) else outputs
  if loss.shape:
    raise ValueError(f'The loss must be a scalar, not {loss.shape}.')
  return loss.astype(jnp.float32)


def flatten(values: Tree) -> dict[str, Any]:
  """Each array under its dotted path."""
  return {
    jax.tree_util.keystr(path, simple=True, separator='.'): leaf
    for path, leaf in jax.tree.leaves_with_path(values)
  }


def unflatten(like: Tree, named: Mapping[str, Any]) -> Tree:
  arrays = [named[key] for key in flatten(like)]
  return jax.tree.unflatten(jax.tree.structure(like), arrays)


def weight_of(path: Any, names: Container[str]) -> str:
  """The name of the weight whose slot lies at `path`, if any."""
  return next((k.key for k in path if getattr(k, 'key', '') in names), '')


class BaseTrainer:
  """A subclass writes `start_step`, and keeps the optimizer's `slots`."""

  slots: Tree
  _n_microbatches = 1

  def __init__(
    self,
    model_with_loss: tl.Layer,
    optimizer: Any,
    execution: Execution,
  ) -> None:
    if 'predict' in tree.modes(model_with_loss):
      raise ValueError("A model to train is built with mode='train'.")
    if not tree.signatures(model_with_loss):
      raise ValueError(
        'The model has no weights to train; call its init first.'
      )
    self.model_with_loss = model_with_loss
    entries = tree.entries(model_with_loss, 'weights')
    self._axes = {name: axes for name, _, axes in entries}
    self.optimizer = as_optimizer(optimizer).for_weights(self._axes)
    self.mesh, self._context = execution.mesh, execution.context
    pattern = '*' if execution.trainable is None else execution.trainable
    # The names of the weights that it updates.
    self.trainable = tree.matching(model_with_loss, pattern)
    if not self.trainable:
      raise ValueError('trainable is an empty list; None trains every weight.')

  def describe(self) -> str:
    """Any news of how it runs the model."""
    return ''

  def snapshot(self, index: int) -> Callable[[Tree], Array]:
    """A function from a batch to output `index`, with the present weights.

    It holds a copy of those that train, and shares the frozen ones.
    """
    raise ValueError(
      'An objective with a reference needs the trainer of the whole model. '
      'Turn use_memory_efficient_trainer off, and set remat.'
    )

  def slot_shapes(self) -> Tree:
    """Those of `slots`, with their shardings, if they lie on the mesh."""
    return shapes.abstract(self.slots)

  def peek_slots(self) -> Tree:
    """`slots`, for a caller that is done with them before the next step."""
    return self.slots

  def give_slots(self, slots: Tree) -> None:
    """Sets `slots`, for a caller that has no more use for them."""
    self.slots = slots

  def one_step(
    self,
    batch: Tree,
    rng: Array,
    step: int = 0,
    learning_rate: float | None = None,
  ) -> tuple[Array, dict[str, Array]]:
    """Updates the weights, and returns the loss before it and some statistics.

    Those are norms, and what layers gave `add_loss` and `add_metric`. A bad id
    or a non-finite loss raises, and changes nothing.
    """
    controls = {} if learning_rate is None else {'learning_rate': learning_rate}
    outcome = self.start_step(batch, rng, step, controls).checked()
    return outcome.loss, outcome.reported | outcome.stats | {
      'loss': outcome.loss
    }

  def start_step(
    self,
    batch: Tree,
    rng: Array,
    step: int,
    controls: Params,
    after: Outcome | None = None,
  ) -> Outcome:
    """`one_step` without the wait. Its key is `rng` with `step` folded in.

    `controls` replace some of the optimizer's `opt_params`. If the unchecked
    step `after` was skipped, so is this one.
    """
    raise NotImplementedError

  def _params(self, controls: Params) -> Params:
    own = self.optimizer.opt_params
    if controls and not own:
      raise ValueError(
        'An Optax transformation has its own learning rate, so it takes no '
        'schedule. Give Optax the schedule instead.'
      )
    if unknown := controls.keys() - own.keys():
      raise ValueError(
        f'The schedule sets {", ".join(sorted(unknown))}, but the optimizer '
        f'has only {", ".join(own)}.'
      )
    params = own | controls
    return {name: np.float32(value) for name, value in params.items()}

  def _split(self, batch: Tree) -> Tree:
    batch = tuple(batch) if isinstance(batch, list) else batch
    self._require_divisible(batch)
    return sharding.shard_batch(batch, self.mesh)

  def _require_divisible(self, batch: Tree) -> None:
    n_shards, n_parts = sharding.n_batch_shards(self.mesh), self._n_microbatches
    rows = jax.tree.leaves(batch)[0].shape[0]
    if rows % (n_shards * n_parts):
      raise ValueError(
        f'A batch of {rows} rows does not divide among {n_shards} devices and '
        f'{n_parts} microbatches. Make it a multiple of {n_shards * n_parts}, '
        'or use fewer.'
      )

  def _slot_places(
    self, slots: Tree, weights: Mapping[str, Any], places: Mapping[str, Any]
  ) -> Tree:
    """The optimizer sees weights by name, and its slots lie where they do."""

    def place(path: Any, slot: Array) -> Any:
      name = weight_of(path, places)
      fits = name and slot.shape == weights[name].shape
      return places[name] if fits else sharding.replicated(self.mesh)

    return jax.tree.map_with_path(place, slots)
