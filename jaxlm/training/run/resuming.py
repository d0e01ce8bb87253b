"""What a checkpoint holds of a Loop: the model, the trainers and the data."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm import layers as tl
from jaxlm import shapes
from jaxlm.checkpoints import saved
from jaxlm.checkpoints.runs import Run
from jaxlm.core import binding, passes, tree
from jaxlm.optimizers.trainers.base_trainer import (
  BaseTrainer,
  flatten,
  unflatten,
)
from jaxlm.shapes import Tree
from jaxlm.training.tasks import EvalTask, TrainTask

Streams = Mapping[str, Sequence[TrainTask | EvalTask]]


def _loss_values(model: tl.Layer, trainer: BaseTrainer) -> dict[str, Any]:
  """Any values of a trainer's loss layer, such as a head's."""
  with passes.scratch():
    return {
      kind: tl.named(
        trainer.model_with_loss, kind, tree.signatures(model, kind)
      )
      for kind in tree.KINDS
    }


def _frozen(model: tl.Layer, trainers: Sequence[BaseTrainer]) -> set[str]:
  return set(tree.signatures(model)).difference(
    *(t.trainable for t in trainers)
  )


def capture(
  model: tl.Layer,
  trainers: Sequence[BaseTrainer],
  streams: Streams,
  adapter: Mapping[str, Any] | None,
) -> tuple[dict[str, Tree], dict[str, Any]]:
  """Returns the trees of arrays to save, and the JSON to go with them.

  The next step may reuse those arrays' memory. If there is JSON on an
  `adapter`, the frozen weights are its base's, and are left out.
  """
  every = [
    {'slots': t.peek_slots(), **_loss_values(model, t)} for t in trainers
  ]
  base = _frozen(model, trainers) if adapter else ()
  with passes.scratch():
    weights, state, signature, _, declared, _ = binding.values_of(model, base)
  trees = {'model': {'weights': weights, 'state': state}}
  if own := flatten(every):
    trees['trainers'] = own
  return trees, {
    'signature': saved.signature_to_json(signature),
    'settings': declared,
    'optimizers': [type(t.optimizer).__name__ for t in trainers],
    **({'adapter': adapter} if adapter else {}),
    'has_trainer_arrays': bool(own),
    'data': {
      mode: [task.position() for task in tasks]
      for mode, tasks in streams.items()
    },
  }


def restore(
  run: Run,
  name: str,
  model: tl.Layer,
  trainers: Sequence[BaseTrainer],
  streams: Streams,
  mesh: Mesh | None,
  adapter: Mapping[str, Any] | None,
) -> dict[str, Any]:
  """The inverse of `capture`. Returns the checkpoint's JSON."""
  progress = run.progress(name)
  values = run.read_model(name)
  has_arrays = progress['has_trainer_arrays']
  stored = run.shapes(name, 'trainers') if has_arrays else {}
  own = [
    {'slots': t.slot_shapes(), **shapes.abstract(_loss_values(model, t))}
    for t in trainers
  ]
  base = _frozen(model, trainers) if adapter else ()
  weights = {k: x for k, x in tree.signatures(model).items() if k not in base}
  wanted = flatten(own)
  optimizers = [type(t.optimizer).__name__ for t in trainers]
  try:
    if optimizers != progress['optimizers']:
      raise ValueError(
        f'It was trained with {", ".join(progress["optimizers"])}.'
      )
    binding.require_names(values.weights, weights, 'its checkpoint')
    binding.checked(dict(values.weights), weights, 'its checkpoint')
    binding.require_same_settings(model, values.settings, 'its checkpoint')
    binding.require_names(stored, wanted, "its optimizer's state")
    binding.checked(stored, wanted, "its optimizer's state")
  except ValueError as error:
    raise ValueError(
      f'{run.path} holds a different experiment: {error} Choose another '
      'output folder.'
    ) from None

  if adapter:
    for kind, arrays in run.restore(name, 'model').items():
      tree.assign(model, kind, jax.device_put(arrays))
  else:
    binding.bind(model, values, 'its checkpoint', mesh=mesh)
  if has_arrays:
    stored = binding.placed(run.restore(name, 'trainers', wanted), wanted)
  own = unflatten(own, stored)
  for trainer, entry in zip(trainers, own, strict=True):
    trainer.give_slots(entry['slots'])
    for kind in tree.KINDS:
      tree.assign(trainer.model_with_loss, kind, entry[kind])
  for mode, tasks in streams.items():
    for task, position in zip(tasks, progress['data'][mode], strict=False):
      task.seek(position)
  return progress


def seed_generators(seed: int | None) -> None:
  """As in Trax, whose data streams draw on the global ones."""
  if seed is not None:
    random.seed(seed)
    np.random.seed(seed)


def generators() -> list[Any]:
  """The state of Python's and NumPy's global generators, as JSON."""
  state = random.getstate(), np.random.get_state()
  return jax.tree.map(lambda x: np.asarray(x).tolist(), list(state))


def set_generators(states: list[Any]) -> None:
  (version, words, gauss), numpy_state = states
  random.setstate((version, tuple(words), gauss))
  np.random.set_state(tuple(numpy_state))
