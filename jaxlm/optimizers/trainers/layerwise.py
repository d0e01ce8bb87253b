"""Training with the weights on the host, and one layer on the device."""

import concurrent.futures
import dataclasses
import math
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlm import hosts, shapes, sharding
from jaxlm import layers as tl
from jaxlm.core import lifting, passes, placement, tree
from jaxlm.core.auxiliary import AuxOutputs, Means, total_loss
from jaxlm.data import Packed
from jaxlm.kernels import hardware, precision
from jaxlm.layers.combinators import Layers, as_stack, bare
from jaxlm.layers.reversible import reversal
from jaxlm.layers.reversible.reversal import Record, Stack
from jaxlm.optimizers.optimizer import Optimizer, Params, as_optimizer
from jaxlm.optimizers.trainers import blocks as cutting
from jaxlm.optimizers.trainers.base_trainer import (
  BaseTrainer,
  Outcome,
  flatten,
  loss_of,
  unflatten,
)
from jaxlm.optimizers.trainers.coupling import require_separable
from jaxlm.optimizers.trainers.execution import Execution, Pattern, unpack
from jaxlm.optimizers.trainers.gradients import Named
from jaxlm.shapes import Tree

# What all layers of a stage read: the step's key, and the context's `counted`.
Shared = tuple[Array, Any]
# What a stage's forward pass leaves, with its inputs if they must be kept.
Past = tuple[Stack | None, list[Record], Shared]
# What the whole forward pass leaves: its outputs, and each stage's past.
Trace = tuple[Stack, list[Past]]


def _is_reversible(step: lifting.Lifted) -> bool:
  return isinstance(step.layer, tl.ReversibleLayer)


class _Stage:
  """Layers that visit the device together: all reversible, or all ordinary.

  Args:
    steps: The layers.
    names: The names of each one's weights, laid out as those are.
    owned: The weights that no earlier stage uses, and that this one updates.
    trained: All weights that are not frozen.
    region: The wrapper that sets the context of these layers, if any.
    optimizer: This stage's own.
    execution: How it runs.
  """

  def __init__(
    self,
    steps: Sequence[lifting.Lifted],
    names: Tree,
    owned: Sequence[str],
    trained: Container[str],
    region: cutting.Region | None,
    optimizer: Optimizer,
    execution: Execution,
  ) -> None:
    self.steps, self.names, self.owned = steps, names, owned
    self.optimizer, self._context = optimizer, execution.context
    self.region = region
    self._trained, how = trained, (execution.deterministic, execution.mesh)
    self.is_reversible = _is_reversible(steps[0])
    self.forward = hardware.jit(self._forward, *how)
    self.backward = hardware.jit(self._backward, *how)
    self.update = hardware.jit(self._update, *how)

  def _nested(self, weights: Named) -> Tree:
    return jax.tree.map(weights.__getitem__, self.names)

  def _arguments(
    self, nested: Tree, states: Tree, key: Array, counted: Array | None
  ) -> list[lifting.Arguments]:
    context = dataclasses.replace(self._context, counted=counted)
    every = zip(nested, states, strict=True)
    return [lifting.Arguments(w, state, key, context) for w, state in every]

  def _forward(
    self, stack: Stack, weights: Named, states: Tree, shared: Shared
  ) -> tuple[Stack, AuxOutputs, list[Record]]:
    args = self._arguments(self._nested(weights), states, *shared)
    stack, records = reversal.run_steps(self.steps, stack, args)
    aux = dataclasses.replace(reversal.merged_aux(records), choices={})
    return stack, aux, records

  def _backward(
    self,
    flow: tuple[Stack, Stack, Named],
    weights: Named,
    past: Past,
  ) -> tuple[tuple[Stack, Stack, Named], Named, Array]:
    """`flow` is the stack, its gradient, and those of shared weights so far.

    Returns the next `flow`, the gradients of `owned`, and their norm.
    """
    stack, grads, pending = flow
    (inputs, records, shared), nested = past, self._nested(weights)

    states = [record.state for record in records]
    losses = [record.aux.losses for record in records]
    loss_grads = [jax.grad(total_loss)(x) if x else x for x in losses]

    def rerun(stack: Stack, nested: Tree) -> tuple[Stack, list[Means]]:
      args = self._arguments(nested, states, *shared)
      args = list(map(reversal.replayed, args, records))
      stack, again = reversal.run_steps(self.steps, stack, args)
      return stack, [record.aux.losses for record in again]

    with precision.of_products(self._context.dtype):  # For custom gradients.
      if inputs is None:
        args = self._arguments(nested, states, *shared)
        stack, grads, weight_grads = reversal.undo_steps(
          self.steps, stack, grads, args, records, loss_grads
        )
      else:
        stack, (_, pull) = inputs, jax.vjp(rerun, inputs, nested)
        grads, weight_grads = pull((grads, loss_grads))
    leaves = jax.tree.leaves(self.names), jax.tree.leaves(weight_grads)
    for name, grad in zip(*leaves, strict=True):
      if name in self._trained:
        pending[name] = pending.get(name, 0) + grad
    own = {name: pending.pop(name) for name in self.owned}
    norm = optax.tree.norm(optax.tree.cast(own, 'float32'))
    return (stack, grads, pending), own, norm

  def _update(
    self,
    grads: Named,
    weights: Named,
    slots: Tree,
    step: Any,
    params: Params,
    scale: Any,
  ) -> tuple[Named, Tree, dict[str, Array]]:
    grads = optax.tree.scale(scale, optax.tree.cast(grads, 'float32'))
    own = {name: weights[name] for name in grads}
    return self.optimizer.tree_update(step, grads, own, slots, params, False)


class ReversibleSerialTrainer(BaseTrainer):
  """Trains a model that is larger than the device's memory.

  Weights and slots stay on the host. The forward pass keeps only the inputs of
  ordinary layers; the backward pass undoes, differentiates and updates a layer
  at a time, while threads fetch the next one and store the last. The whole
  gradient never exists.

  The result is Trainer's. With `clip_grad_norm` the backward pass runs twice,
  first for the norm. An optimizer that couples layers in another way, as
  `optax.clip_by_global_norm` does, is refused.

  Args:
    blocks: From `extract_reversible_blocks`, and initialised.
    loss_layer: Likewise. With no blocks, it is the whole model with its loss.
    optimizer_fn: Makes the optimizer of one layer.
    n_devices: How many devices share the batch; by default, all.
    memoize_jit: Has no effect.
    free_accelerators_on_step: Has no effect: nothing stays on them.
    adasum: Refused.
    mesh: Sizes such as 'data=2,model=4', in place of `n_devices`.
    compute_dtype: 'float32', 'tensorfloat32', 'bfloat16' or 'auto'.
    attention_kernel: As for Trainer.
    deterministic: As for Trainer.
    trainable: As for Trainer.
  """

  def __init__(
    self,
    blocks: Sequence[cutting.Block],
    loss_layer: Layers,
    optimizer_fn: Callable[[], Any],
    n_devices: int | None = None,
    memoize_jit: bool = True,
    free_accelerators_on_step: bool = False,
    adasum: bool = False,
    mesh: sharding.MeshLike = None,
    compute_dtype: Any = 'float32',
    attention_kernel: str | None = None,
    deterministic: bool = False,
    trainable: Pattern = None,
  ) -> None:
    execution = Execution.of(locals())
    if hosts.are_several():
      raise ValueError(
        'The memory-efficient trainer runs on one host. On several, split the '
        "weights with a mesh such as 'fsdp=-1'."
      )
    model = cutting.join(blocks, loss_layer)
    super().__init__(model, optimizer_fn(), execution)
    placement.log_replicated(model, self.mesh)
    self._places = placement.shardings(model, self.mesh)
    self._stages = list(self._plan(optimizer_fn, execution))
    groups = [stage.owned for stage in self._stages if stage.owned]
    shapes_of = tree.signatures(model)
    trained = {name: shapes_of[name] for name in self.trainable}
    if not self.optimizer.is_per_array:
      require_separable(self.optimizer, trained, groups)
    self._is_half_updated = False
    weights = tl.on_cpu(tl.named(model))
    tree.assign(model, 'weights', weights)
    with placement.drawing_on_cpu():
      self._slots = [
        jax.jit(s.optimizer.new_slots)(
          {name: weights[name] for name in s.owned}
        )
        for s in self._stages
      ]

  @property
  def slots(self) -> Named:
    """The optimizers' state, under the names that Trainer's would have."""
    self._require_whole_steps()
    return self._named_slots()

  @slots.setter
  def slots(self, slots: Named) -> None:
    self._slots = [unflatten(own, slots) for own in self._slots]
    self._is_half_updated = False

  def slot_shapes(self) -> Tree:
    return shapes.abstract(self._named_slots())

  def _named_slots(self) -> Named:
    return {k: x for slots in self._slots for k, x in flatten(slots).items()}

  def _require_whole_steps(self) -> None:
    """Keeps a step that stopped half way from being saved or trained on."""
    if self._is_half_updated:
      raise FloatingPointError(
        'A step stopped at a gradient that is not finite, or at an error, when '
        'some layers had already been updated. Resume from the last '
        'checkpoint, with other data or a lower learning rate. With '
        'clip_grad_norm, such a gradient changes nothing.'
      )

  def _plan(
    self, optimizer_fn: Callable[[], Any], execution: Execution
  ) -> Iterator[_Stage]:
    model = self.model_with_loss
    groups: list[list[lifting.Lifted]] = []
    regions: list[cutting.Region | None] = []
    for step, region in cutting.unroll(model, passes.Scope()):
      is_like = groups and _is_reversible(groups[-1][0]) == _is_reversible(step)
      # Those without weights ride along.
      if not is_like or region is not regions[-1] or tl.named(step.layer):
        groups.append([])
        regions.append(region)
      groups[-1].append(step)
    with passes.scratch():
      tree.assign(model, 'weights', {name: name for name in tl.named(model)})
      names = [[step.layer.weights for step in group] for group in groups]
    trained = frozenset(self.trainable)
    unowned = set(trained)
    for group, own, region in zip(groups, names, regions, strict=True):
      owned = sorted(unowned.intersection(jax.tree.leaves(own)))
      unowned.difference_update(owned)
      optimizer = as_optimizer(optimizer_fn()).for_weights(self._axes)
      yield _Stage(group, own, owned, trained, region, optimizer, execution)

  def _fetch(self, index: int, with_slots: bool) -> tuple[Named, Tree]:
    stage, slots = self._stages[index], self._slots[index] if with_slots else ()
    held = jax.tree.leaves([step.layer.weights for step in stage.steps])
    weights = dict(zip(jax.tree.leaves(stage.names), held, strict=True))
    places = {name: self._places[name] for name in weights}
    both = places, self._slot_places(slots, weights, places)
    return jax.block_until_ready(jax.device_put((weights, slots), both))

  def _store(self, index: int, weights: Named, slots: Tree) -> None:
    weights, self._slots[index] = jax.block_until_ready(
      tl.on_cpu((weights, slots))
    )
    stage = self._stages[index]
    for step, names in zip(stage.steps, stage.names, strict=True):
      step.layer.weights = jax.tree.map(weights.get, names, step.layer.weights)

  def _visits(
    self, pool: concurrent.futures.Executor, order: range, with_slots: bool
  ) -> Iterator[tuple[int, Named, Tree]]:
    """Each stage's arrays on the device, fetched while the one before runs."""
    coming = pool.submit(self._fetch, order[0], with_slots)
    for index in order:
      arrays = coming.result()
      if index != order[-1]:
        coming = pool.submit(self._fetch, index + order.step, with_slots)
      yield index, *arrays

  def start_step(
    self,
    batch: Tree,
    rng: Array,
    step: int,
    controls: Params,
    after: Outcome | None = None,
  ) -> Outcome:
    """As Trainer's, but it returns only when the step is done.

    A bad batch or loss changes nothing. If a gradient is found not to be finite
    after other layers' updates, it raises, and must be restored to go on.
    """
    self._require_whole_steps()
    if isinstance(batch, Packed):
      raise ValueError(
        'The memory-efficient trainer does not take packed rows. Set '
        'prepared_inputs.isolate = False.'
      )
    stack = jax.tree.map(jnp.asarray, as_stack(self._split(batch)))
    key = jax.random.fold_in(rng, step)
    model, params = self.model_with_loss, self._params(controls)
    norms = {'gradients_l2': 0.0, 'weights_l2': 0.0}
    state, is_sound = model.state, False
    try:
      with concurrent.futures.ThreadPoolExecutor(2) as pool:
        stack, aux, history = self._run_forward(pool, stack, key)
        loss = loss_of(stack) + aux.added_loss()
        is_good = aux.in_range() & jnp.isfinite(loss)
        if (after is None or after.is_sound) and is_good:
          norms = self._descend(pool, (stack, history), step, params)
          is_sound = math.isfinite(norms['gradients_l2'])
    finally:
      if not is_sound:
        model.state = state
    stats = {name: jnp.float32(norm) for name, norm in norms.items()}
    return Outcome.of(loss, stats, aux, jnp.bool(is_sound))

  def _run_forward(
    self, pool: concurrent.futures.Executor, stack: Stack, key: Array
  ) -> tuple[Stack, AuxOutputs, list[Past]]:
    aux, history, order = AuxOutputs(), [], range(len(self._stages))
    masks: dict[Any, Any] = {None: unpack(stack, tl.Context())[1].counted}

    def counted(region: Any, stack: Stack) -> Any:
      """Works a region's mask out at its first stage, from its inputs."""
      if region not in masks:
        inputs = bare(stack[: region.wrapper.n_in])
        outer = counted(region.outer, stack)
        masks[region] = region.wrapper.counted_within(inputs, outer)
      return masks[region]

    for index, weights, _ in self._visits(pool, order, with_slots=False):
      stage = self._stages[index]
      states = [step.layer.state for step in stage.steps]
      shared = key, counted(stage.region, stack)
      kept = None if stage.is_reversible else stack
      # The wait keeps the weights of more stages from piling up on the device.
      stack, more, records = jax.block_until_ready(
        stage.forward(stack, weights, states, shared)
      )
      for step, record in zip(stage.steps, records, strict=True):
        step.layer.state = record.new_state
      # Ranges are enforced with the outcome, where `merge` would do it now.
      aux.merge(dataclasses.replace(more, ranges={}))
      aux.ranges |= more.ranges
      history.append((kept, records, shared))
    return stack, aux, history

  def _gradients(
    self, pool: concurrent.futures.Executor, trace: Trace, with_slots: bool
  ) -> Iterator[tuple[int, Named, Named, Tree, float]]:
    """From the last stage: its index, gradients, weights, slots and norm."""
    stack, history = trace
    grads = jnp.ones_like(stack[0]), *map(reversal.zero_gradient, stack[1:])
    flow: Tree = stack, grads, {}
    order = range(len(self._stages))[::-1]
    for index, weights, slots in self._visits(pool, order, with_slots):
      flow, own, norm = self._stages[index].backward(
        flow, weights, history[index]
      )
      yield index, own, weights, slots, float(norm)
      del own  # Before the next stage makes its own.

  def _descend(
    self,
    pool: concurrent.futures.Executor,
    trace: Trace,
    step: int,
    params: Params,
  ) -> dict[str, float]:
    """Updates each stage; returns the norms of the gradient and the weights."""
    scale, norms = 1.0, {'gradients_l2': 0.0, 'weights_l2': 0.0}
    if (limit := self.optimizer.clip_grad_norm) is not None:
      parts = map(operator.itemgetter(-1), self._gradients(pool, trace, False))
      if not math.isfinite(norm := math.hypot(*parts)):
        return norms | {'gradients_l2': norm}
      # No stage is then over the limit, so its optimizer clips no further.
      scale = limit / norm if norm > limit else 1.0
    settings = np.int32(step), params, np.float32(scale)
    stored = pool.submit(lambda: None)
    for index, *arrays, norm in self._gradients(pool, trace, True):
      norms['gradients_l2'] = math.hypot(norms['gradients_l2'], norm)
      stored.result()
      if not math.isfinite(norm):
        self._require_whole_steps()
        break
      if (stage := self._stages[index]).owned:
        *arrays, stats = stage.update(*arrays, *settings)
        size = math.hypot(norms['weights_l2'], stats['weights_l2'])
        norms['weights_l2'], self._is_half_updated = size, True
        stored = pool.submit(self._store, index, *arrays)
      del arrays
    stored.result()
    self._is_half_updated = False
    return norms
