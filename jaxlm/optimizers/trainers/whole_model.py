"""One compiled, donated, sharded training step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.core import binding, passes, placement, tree
from jaxlm.core.errors import AuxOutputs
from jaxlm.kernels import hardware, precision
from jaxlm.layers.losses import means
from jaxlm.optimizers.optimizer import Params
from jaxlm.optimizers.trainers import stacked
from jaxlm.optimizers.trainers.base_trainer import (
  BaseTrainer,
  Outcome,
  loss_of,
  unpack,
)
from jaxlm.shapes import Tree
from jaxlm.transforms import repeating
from jaxlm.transforms.scanned import Scanned


def _require_same_in_parts(model_with_loss: tl.Layer) -> None:
  if not means.is_mean(model_with_loss):
    raise ValueError(f'With n_microbatches, {means.REQUIREMENT}')
  if any(x.mode == 'train' for x in tree.find(model_with_loss, tl.BatchNorm)):
    raise ValueError(
      "With n_microbatches, BatchNorm would take each part's statistics for "
      "the batch's. Use LayerNorm, or one microbatch."
    )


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
    compute_dtype: 'float32', 'tensorfloat32', 'bfloat16', or 'auto' for
      bfloat16 where the hardware has it. Weights and slots keep their own
      precision.
    n_microbatches: Runs a batch in this many parts, with the same result. The
      loss must be one Metric, which may be scaled.
    scan: Whether like blocks run as one loop, which compiles once.
    remat: What the gradient keeps of a block, and so does not recompute: its
      input for 'full', and its projections too for 'matmuls'. Any of
      `jax.checkpoint_policies` works. Reversible blocks keep nothing anyway.
    attention_kernel: 'splash', 'cudnn' or 'blockwise', in place of the
      platform's choice for causal attention.
    deterministic: Whether a GPU repeats a step bit for bit, at some cost in
      speed.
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
    scan: bool = False,
    remat: repeating.Policy = None,
    attention_kernel: str | None = None,
    deterministic: bool = False,
  ) -> None:
    options = n_devices, adasum, mesh, compute_dtype, attention_kernel
    super().__init__(model_with_loss, optimizer, *options)
    if n_microbatches < 1:
      raise ValueError(f'n_microbatches must be positive: {n_microbatches}.')
    if n_microbatches > 1:
      _require_same_in_parts(model_with_loss)
    self._n_microbatches = n_microbatches
    self._is_rewritten = scan or remat
    self.stepped = model = repeating.rewrite(model_with_loss, scan, remat)
    self._holders = list(tree.unique(model))
    self._loops = tree.find(model, Scanned)

    # A stack of weights goes by the name of its first.
    rows, self._names = self._stacked_names()
    self._layout = jax.tree.structure(model.weights)
    weights, places = (
      dict(zip(self._names, named.values(), strict=True))
      for named in (
        tree.signatures(model),
        placement.shardings(model, self.mesh),
      )
    )
    plain = tree.signatures(model_with_loss)
    plain_places = placement.shardings(model_with_loss, self.mesh)
    slots = jax.eval_shape(self.optimizer.new_slots, plain)
    self._slot_shapes = binding.at_places(
      slots, self._slot_places(slots, plain, plain_places)
    )
    self._rule = stacked.adapt(self.optimizer, rows, weights, slots)
    if isinstance(self._rule, stacked.Mapped):
      slots = jax.eval_shape(self._rule.new_slots, weights)
      plain, plain_places = weights, places

    everywhere = sharding.replicated(self.mesh)
    self._weight_places = places
    self._places = (
      self._nested(places),
      jax.tree.map(lambda _: everywhere, model.state),
      self._slot_places(slots, plain, plain_places),
    )
    self._shapes = binding.at_places(
      (self._nested(weights), model.state, slots), self._places
    )
    # They are made when they are first needed, since a restore may come first.
    self._slots: Tree = None
    self._slots_exposed = False
    self._step = hardware.jit(
      self._pure_step,
      deterministic,
      donate_argnums=0,
      out_shardings=(self._places, everywhere),
    )

  def _stacked_names(self) -> tuple[stacked.Rows, list[str]]:
    """The weights in each stack, and the names of what a step takes."""
    model, rows = self.model_with_loss, dict[str, Any]()
    with passes.scratch():
      tree.assign(model, 'weights', {x: x for x in tree.signatures(model)})
      for loop in self._loops:
        turns = loop.arrays('weights')
        rows.update(zip(turns[0], zip(*turns, strict=True), strict=True))
        loop.weights = tuple(turns[0])
      return rows, jax.tree.leaves(self.stepped.weights)

  @property
  def slots(self) -> Tree:
    """The optimizer's state."""
    self._slots_exposed = True
    return self.peek_slots()

  @slots.setter
  def slots(self, slots: Tree) -> None:
    self._slots, self._slots_exposed = self._rule.collect(slots), True

  def describe(self) -> str:
    return repeating.describe(self.stepped) if self._is_rewritten else ''

  def slot_shapes(self) -> Tree:
    return self._slot_shapes

  def peek_slots(self) -> Tree:
    return self._rule.spread(
      self._values()[2] if self._slots is None else self._slots
    )

  def give_slots(self, slots: Tree) -> None:
    self._slots = sharding.put(self._rule.collect(slots), self._places[2])
    self._slots_exposed = False

  def _values(self) -> Tree:
    """The weights, state and slots, in their places and ours to donate."""
    for loop in self._loops:
      loop.take_over()
    model = self.stepped
    if any(holder.exposed for holder in self._holders):
      values = sharding.put((model.weights, model.state), self._places[:2])
      model.weights, model.state = hardware.copy(values)
    if self._slots is None:
      new = jax.jit(self._rule.new_slots, out_shardings=self._places[2])
      self._slots = new(self._named(model.weights))
    return model.weights, model.state, self._slots

  @functools.cached_property
  def _true(self) -> Array:
    return sharding.put(np.True_, sharding.replicated(self.mesh))

  def arguments(self, batch: Tree) -> Tree:
    """Shapes and shardings: (weights, state, slots), the batch, the rest."""
    self._require_divisible(batch)
    batch, mesh = shapes.abstract(batch), self.mesh
    places = jax.tree.map(
      lambda x: sharding.batch_sharding(mesh, x.shape), batch
    )
    rest = np.zeros(2, np.uint32), np.int32(0), self._params({}), np.True_
    return (
      self._shapes,
      binding.at_places(batch, places),
      *shapes.abstract(rest),
    )

  def trace(self, batch: Tree) -> Any:
    """The step for batches of such shapes, to inspect, lower or compile."""
    return self._step.trace(*self.arguments(batch))

  def start_step(
    self,
    batch: Tree,
    rng: Array,
    step: int,
    controls: Params,
    after: Outcome | None = None,
  ) -> Outcome:
    params, batch = self._params(controls), self._split(batch)
    model, (*values, _) = self.stepped, self._values()
    if self._slots_exposed:
      self._slots = hardware.copy(sharding.put(self._slots, self._places[2]))
    (model.weights, model.state, self._slots), outcome = self._step(
      (*values, self._slots),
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

  def _named(self, nested: Tree) -> dict[str, Any]:
    return dict(zip(self._names, jax.tree.leaves(nested), strict=True))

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
    weights, key = self._named(weights), jax.random.fold_in(rng, step)
    gradient = self._gradient if self._n_microbatches == 1 else self._accumulate
    (loss, (state, aux)), grads = gradient(weights, state, batch, key)
    weights, slots, stats = self._rule.tree_update(
      step, grads, weights, slots, params, False
    )
    is_sound &= jnp.isfinite(loss + stats['gradients_l2']) & aux.hold()
    new = self._nested(weights), state, slots
    return optax.tree.where(is_sound, new, old), Outcome(
      loss, stats, aux, is_sound
    )

  def _gradient(
    self, weights: Tree, state: Tree, batch: Tree, rng: Array
  ) -> Tree:
    stack, context = unpack(batch, self._context)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def gradient(weights: Tree) -> Tree:
      outputs, *rest = self.stepped.apply(
        stack, self._nested(weights), state, rng, context
      )
      return loss_of(outputs), tuple(rest)

    with precision.of_products(context.dtype):  # For custom gradients.
      results, grads = gradient(weights)
    return results, jax.lax.with_sharding_constraint(grads, self._weight_places)

  def _accumulate(
    self, weights: Tree, state: Tree, batch: Tree, rng: Array
  ) -> Tree:
    """`_gradient` in parts, each weighted by the denominator of its loss."""
    n = self._n_microbatches

    def add(carry: Tree, part: Tree) -> Tree:
      state, sums = carry
      (loss, (state, aux)), grads = self._gradient(weights, state, *part)
      return (
        state,
        optax.tree.add_scale(sums, aux.totals[0], (loss, grads)),
      ), aux

    # Taking every nth row leaves each device a share of every part.
    parts = jax.tree.map(
      lambda x: x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), batch
    )
    zeros = optax.tree.zeros_like((0.0, weights), jnp.float32)
    (state, sums), stacked = jax.lax.scan(
      add, (state, zeros), (parts, jax.random.split(rng, n))
    )
    aux = AuxOutputs()
    aux.absorb(stacked)
    [total] = aux.totals
    loss, grads = optax.tree.scale(1 / jnp.where(total, total, 1), sums)
    return (loss, (state, aux)), grads
