"""One compiled, donated, sharded training step.

As in Trax, this module also has the names of the reversible trainer.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlm import layers as tl
from jaxlm import sharding
from jaxlm.kernels import hardware
from jaxlm.layers import tree
from jaxlm.layers.errors import Notes
from jaxlm.optimizers.base import Params
from jaxlm.optimizers.blocks import (  # noqa: F401
  extract_reversible_blocks,
  init_reversible_blocks,
)
from jaxlm.optimizers.reversible import ReversibleSerialTrainer  # noqa: F401
from jaxlm.optimizers.steps import BaseTrainer, Outcome, loss_of, unpack
from jaxlm.shapes import Tree

# device_put may share buffers even when told not to.
_copy = jax.jit(functools.partial(jax.tree.map, jnp.copy))


class Trainer(BaseTrainer):
  """Trains a layer that maps a batch to a scalar loss.

  The layer holds the weights: each step starts from them and replaces them.
  Buffers are reused in place, unless something else has read them since the
  last step, so weights that a caller has kept stay valid.

  Args:
    model_with_loss: An initialised layer.
    optimizer: An Optimizer, or an Optax transformation.
    n_devices: How many devices share the batch; by default, all.
    adasum: Trax's other way to combine gradients, which is refused.
    mesh: Sizes such as 'data=2,model=4', in place of `n_devices`.
    compute_dtype: 'float32', 'bfloat16', or 'auto' for bfloat16 where the
      hardware has it. Weights and slots keep their own precision.
    n_microbatches: Runs a batch in this many parts, with the same result.
  """

  def __init__(
    self,
    model_with_loss: tl.Layer,
    optimizer: Any,
    n_devices: int | None = None,
    adasum: bool = False,
    mesh: sharding.MeshLike = None,
    compute_dtype: Any = 'float32',
    n_microbatches: int = 1,
  ) -> None:
    model = model_with_loss
    super().__init__(model, optimizer, n_devices, adasum, mesh, compute_dtype)
    if n_microbatches < 1:
      raise ValueError(f'n_microbatches must be positive: {n_microbatches}.')
    self._n_microbatches = n_microbatches
    self._holders = list(tree.unique(model))

    everywhere = sharding.replicated(self.mesh)
    places, weights = tree.shardings(model, self.mesh), tl.named(model)
    self._names, self._layout = list(weights), jax.tree.structure(model.weights)

    slots = jax.eval_shape(self.optimizer.new_slots, weights)
    self._places = (
      self._nested(places),
      everywhere,
      self._slot_places(slots, weights, places),
    )
    self.slots = jax.jit(
      self.optimizer.new_slots, out_shardings=self._places[2]
    )(jax.device_put(weights, places))
    self._true = jax.device_put(np.True_, everywhere)
    self._step = hardware.jit(
      self._pure_step,
      donate_argnums=0,
      out_shardings=(self._places, everywhere),
    )

  @property
  def slots(self) -> Tree:
    """The optimizer's state."""
    self._slots_exposed = True
    return self._slots

  @slots.setter
  def slots(self, slots: Tree) -> None:
    self._slots, self._slots_exposed = slots, True

  def start_step(
    self,
    batch: Tree,
    rng: Array,
    step: int,
    learning_rate: float | None,
    after: Outcome | None = None,
  ) -> Outcome:
    params, batch = self._params(learning_rate), self._split(batch)

    model = self.model_with_loss
    exposed = any(holder.exposed for holder in self._holders)
    values = [model.weights, model.state, self._slots]
    for i, copy in enumerate((exposed, exposed, self._slots_exposed)):
      if copy:
        values[i] = _copy(jax.device_put(values[i], self._places[i]))
    (model.weights, model.state, self._slots), outcome = self._step(
      tuple(values),
      batch,
      rng,
      np.int32(step),
      params,
      self._true if after is None else after.is_sound,
    )
    self._slots_exposed = False
    for holder in self._holders:
      holder.exposed = False
    return outcome

  def _nested(self, named: dict[str, Any]) -> Tree:
    return jax.tree.unflatten(self._layout, [named[n] for n in self._names])

  def _pure_step(
    self,
    old: Tree,
    batch: Tree,
    rng: Array,
    step: Array,
    params: Params,
    is_sound: Array,
  ) -> tuple[Tree, Outcome]:
    weights, state, slots = old
    weights = dict(zip(self._names, jax.tree.leaves(weights), strict=True))
    whole = self._n_microbatches == 1
    (loss, (state, notes)), grads = (
      self._gradient if whole else self._accumulate
    )(weights, state, batch, jax.random.fold_in(rng, step))
    weights, slots, stats = self.optimizer.tree_update(
      step, grads, weights, slots, params, store_slots=False
    )
    is_sound &= jnp.isfinite(loss + stats['gradients_l2']) & notes.hold()
    new = self._nested(weights), state, slots
    return optax.tree.where(is_sound, new, old), Outcome(
      loss, stats, notes, is_sound
    )

  def _gradient(
    self, weights: Tree, state: Tree, batch: Tree, rng: Array
  ) -> Tree:
    stack, context = unpack(batch, self._context)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def gradient(weights: Tree) -> Tree:
      outputs, *rest = self.model_with_loss.apply(
        stack, self._nested(weights), state, rng, context
      )
      return loss_of(outputs), tuple(rest)

    return gradient(weights)

  def _accumulate(
    self, weights: Tree, state: Tree, batch: Tree, rng: Array
  ) -> Tree:
    """`_gradient` in parts, each weighted by the denominator of its loss."""
    n = self._n_microbatches

    def add(carry: Tree, part: Tree) -> Tree:
      state, sums = carry
      (loss, (state, notes)), grads = self._gradient(weights, state, *part)
      if len(notes.totals) != 1:
        raise ValueError(
          'Microbatches need a loss that is one tl.Metric, so that each part '
          f'can be weighted by its tokens; this one has {len(notes.totals)}.'
        )
      return (
        state,
        optax.tree.add_scale(sums, notes.totals[0], (loss, grads)),
      ), notes

    # Taking every nth row leaves each device a share of every part.
    parts = jax.tree.map(
      lambda x: x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), batch
    )
    zeros = optax.tree.zeros_like((0.0, weights), jnp.float32)
    (state, sums), stacked = jax.lax.scan(
      add, (state, zeros), (parts, jax.random.split(rng, n))
    )
    notes = Notes()
    notes.absorb(stacked)
    [total] = notes.totals
    loss, grads = optax.tree.scale(1 / jnp.where(total, total, 1), sums)
    return (loss, (state, notes)), grads
