"""One compiled, donated, sharded training step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.core import binding, passes, placement, tree
from jaxlm.core.auxiliary import Result
from jaxlm.kernels import hardware, precision
from jaxlm.layers.losses import means
from jaxlm.optimizers.optimizer import Params
from jaxlm.optimizers.trainers import blocks, gradients, stacked
from jaxlm.optimizers.trainers.base_trainer import (
  BaseTrainer,
  Outcome,
  loss_of,
)
from jaxlm.optimizers.trainers.execution import Execution, Pattern, unpack
from jaxlm.optimizers.trainers.gradients import Named, Weights
from jaxlm.shapes import Tree
from jaxlm.transforms import repeating
from jaxlm.transforms.scan_layer import Scanned


def _require_same_in_parts(model_with_loss: tl.Layer) -> None:
  if not means.is_mean(model_with_loss):
    raise ValueError(f'With n_microbatches, {means.REQUIREMENT}')
  if mixing := [x for x in tree.layers(model_with_loss) if x.mixes_rows]:
    raise ValueError(
      f"With n_microbatches, {mixing[0].name} would take each part's "
      "statistics for the batch's. Use LayerNorm, or one microbatch."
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
    attention_kernel: 'splash', 'cudnn', 'cudnn_varlen' or 'blockwise', in place
      of the platform's choice.
    deterministic: Whether a GPU repeats a step bit for bit, at some cost in
      speed.
    trainable: A glob such as '*.lora_*', or a list of them, over the names of
      `tl.named` and the paths of layers. Other weights are frozen: they get no
      gradient, no optimizer state and no copy. By default all weights train.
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
    trainable: Pattern = None,
  ) -> None:
    super().__init__(model_with_loss, optimizer, Execution.of(locals()))
    if n_microbatches < 1:
      raise ValueError(f'n_microbatches must be positive: {n_microbatches}.')
    if n_microbatches > 1:
      _require_same_in_parts(model_with_loss)
    self._n_microbatches = n_microbatches
    self._is_rewritten, self._is_deterministic = scan or remat, deterministic
    trained = set(self.trainable)
    masks = {
      own: tuple(name in trained for name in tree.own_names(layer, path))
      for own, (path, layer) in tree.unique(model_with_loss).items()
    }
    # A stack of weights trains or is frozen as a whole.
    model = repeating.rewrite(
      model_with_loss,
      scan,
      remat,
      lambda x: tuple(map(masks.get, tree.unique(x))),
    )
    self.stepped = model = blocks.fuse_loss(model)
    self._holders = list(tree.unique(model))
    self._loops = tree.find(model, Scanned)

    # A stack of weights goes by the name of its first.
    rows, self._names = self._stacked_names()
    self._frozen = frozenset(self._names) - trained
    self._layout = jax.tree.structure(model.weights)
    (weights, frozen), (places, self._frozen_places) = (
      self._partition(list(named.values()))
      for named in (
        tree.signatures(model),
        placement.shardings(model, self.mesh),
      )
    )
    self._frozen_shapes = binding.at_places(frozen, self._frozen_places)
    rows = {name: row for name, row in rows.items() if name in trained}
    plain = {
      k: x for k, x in tree.signatures(model_with_loss).items() if k in trained
    }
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
    self._places = (
      places,
      jax.tree.map(lambda _: everywhere, model.state),
      self._slot_places(slots, plain, plain_places),
    )
    self._shapes = binding.at_places(
      (weights, model.state, slots), self._places
    )
    # They are made when they are first needed, since a restore may come first.
    self._slots: Tree = None
    self._slots_exposed = False
    self._step = hardware.jit(
      self._pure_step,
      deterministic,
      self.mesh,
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
      self._values()[0][2] if self._slots is None else self._slots
    )

  def give_slots(self, slots: Tree) -> None:
    self._slots = sharding.put(self._rule.collect(slots), self._places[2])
    self._slots_exposed = False

  def _values(self) -> tuple[tuple[Named, Tree, Tree], Named]:
    """(weights, state, slots), which a step may donate; the frozen weights."""
    for loop in self._loops:
      loop.take_over()
    model = self.stepped
    is_exposed = any(
      own.exposed or own.not_copied - self._frozen for own in self._holders
    )
    (weights, frozen), state = self._partition(model.weights), model.state
    if is_exposed:
      values = sharding.put((weights, state), self._places[:2])
      weights, state = hardware.copy(values)
      frozen = sharding.put(frozen, self._frozen_places)
      model.weights, model.state = self._nested(weights | frozen), state
    if self._slots is None:
      new = jax.jit(self._rule.new_slots, out_shardings=self._places[2])
      self._slots = new(weights)
    return (weights, state, self._slots), frozen

  def snapshot(self, index: int) -> Callable[[Tree], Array]:
    def present() -> tuple[Named, Named, Tree]:
      for loop in self._loops:
        loop.take_over()
      with passes.scratch():  # So that the next step need not copy them.
        return *self._partition(self.stepped.weights), self.stepped.state

    def output(kept: Tree, frozen: Named, batch: Tree) -> Array:
      return self._apply(kept[0] | frozen, kept[1], batch, None).outputs[index]

    weights, _, state = present()
    kept = hardware.copy(sharding.put((weights, state), self._places[:2]))
    run = hardware.jit(output, self._is_deterministic, self.mesh)
    return lambda batch: run(
      kept,
      sharding.put(present()[1], self._frozen_places),
      sharding.shard_batch(batch, self.mesh),
    )

  def _apply(
    self, weights: Named, state: Tree, batch: Tree, rng: Array | None
  ) -> Result:
    stack, context = unpack(batch, self._context)
    return self.stepped.apply(stack, self._nested(weights), state, rng, context)

  @functools.cached_property
  def _true(self) -> Array:
    return sharding.put(np.True_, sharding.replicated(self.mesh))

  def arguments(self, batch: Tree) -> Tree:
    """Shapes and shardings: (weights, state, slots), batch, frozen, others."""
    self._require_divisible(batch)
    batch, mesh = shapes.abstract(batch), self.mesh
    places = jax.tree.map(
      lambda x: sharding.batch_sharding(mesh, x.shape), batch
    )
    rest = np.zeros(2, np.uint32), np.int32(0), self._params({}), np.True_
    return (
      self._shapes,
      binding.at_places(batch, places),
      self._frozen_shapes,
      *shapes.abstract(rest),
    )

  def trace(self, batch: Tree) -> jax.stages.Traced:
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
    model, ((*values, _), frozen) = self.stepped, self._values()
    if self._slots_exposed:
      self._slots = hardware.copy(sharding.put(self._slots, self._places[2]))
    (weights, model.state, self._slots), outcome = self._step(
      (*values, self._slots),
      batch,
      frozen,
      rng,
      np.int32(step),
      params,
      self._true if after is None else after.is_sound,
    )
    model.weights, self._slots_exposed = self._nested(weights | frozen), False
    for own in self._holders:
      own.exposed, own.not_copied = False, self._frozen
    return outcome

  def _partition(self, nested: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights that train and the frozen ones, by name."""
    named = dict(zip(self._names, jax.tree.leaves(nested), strict=True))
    frozen = {name: named.pop(name) for name in sorted(self._frozen)}
    return named, frozen

  def _nested(self, named: dict[str, Any]) -> Tree:
    return jax.tree.unflatten(self._layout, [named[n] for n in self._names])

  def _pure_step(
    self,
    old: tuple[Named, Tree, Tree],
    batch: Tree,
    frozen: Named,
    rng: Array,
    step: Array,
    params: Params,
    is_sound: Array,
  ) -> tuple[Tree, Outcome]:
    weights, state, slots = old

    def forward(both: Weights, state: Tree, batch: Tree, rng: Array) -> Result:
      outputs, state, aux = self._apply(both[0] | both[1], state, batch, rng)
      return Result(loss_of(outputs), state, aux)

    key, n = jax.random.fold_in(rng, step), self._n_microbatches
    places = self._places[0], self._frozen_places
    with precision.of_products(self._context.dtype):  # For custom gradients.
      (loss, state, aux), grads = gradients.of_loss(
        forward, (weights, frozen), state, batch, key, places, n
      )
    weights, slots, stats = self._rule.tree_update(
      step, grads, weights, slots, params, False
    )
    is_sound &= jnp.isfinite(loss + stats['gradients_l2']) & aux.in_range()
    new = optax.tree.where(is_sound, (weights, state, slots), old)
    return new, Outcome.of(loss, stats, aux, is_sound)
