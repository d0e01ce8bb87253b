"""What a checkpoint holds of a Loop: the model, the trainers and the data."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm.checkpoints import saved
from jaxlm.checkpoints.runs import Run
from jaxlm.layers import files, tree
from jaxlm.optimizers.steps import BaseTrainer, flatten
from jaxlm.shapes import Tree
from jaxlm.training.tasks import EvalTask, TrainTask

Streams = Mapping[str, Sequence[TrainTask | EvalTask]]


def _own_values(model: tl.Layer, trainer: BaseTrainer) -> dict[str, Any]:
  """A trainer's slots, and any values of its loss layer, such as a head's."""
  values = {'slots': trainer.slots}
  for kind in tree.KINDS:
    models = tl.named(model, kind)
    every = tl.named(trainer.model_with_loss, kind)
    values[kind] = {name: every[name] for name in every if name not in models}
  return values


def capture(
  model: tl.Layer, trainers: Sequence[BaseTrainer], streams: Streams
) -> tuple[dict[str, Tree], dict[str, Any]]:
  """Returns the trees of arrays to save, and the JSON to go with them."""
  weights, state, signature = files.values_of(model)
  trees = {'model': {'weights': weights, 'state': state}}
  if own := flatten([_own_values(model, trainer) for trainer in trainers]):
    trees['trainers'] = own
  return trees, {
    'signature': saved.signature_to_json(signature),
    'optimizers': [type(t.optimizer).__name__ for t in trainers],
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
) -> dict[str, Any]:
  """The inverse of `capture`. Returns the checkpoint's JSON."""
  progress = run.progress(name)
  values = run.read_model(name)
  stored = (
    run.restore(name, 'trainers') if progress['has_trainer_arrays'] else {}
  )
  own = [_own_values(model, trainer) for trainer in trainers]
  wanted = flatten(own)
  optimizers = [type(t.optimizer).__name__ for t in trainers]
  try:
    if optimizers != progress['optimizers']:
      raise ValueError(
        f'It was trained with {", ".join(progress["optimizers"])}.'
      )
    files.fill(model, values, 'its checkpoint')
    files.require_names(stored, wanted, "its optimizer's state")
    stored = files.fitted(stored, wanted, "its optimizer's state")
  except ValueError as error:
    raise ValueError(
      f'{run.path} holds a different experiment: {error} Choose another '
      'output folder.'
    ) from None

  own = jax.tree.unflatten(jax.tree.structure(own), [stored[k] for k in wanted])
  for trainer, entry in zip(trainers, own, strict=True):
    trainer.slots = entry['slots']
    for kind in tree.KINDS:
      tree.assign(trainer.model_with_loss, kind, entry[kind])
  for mode, tasks in streams.items():
    for task, position in zip(tasks, progress['data'][mode], strict=False):
      task.seek(position)
  return progress


def generators() -> list[Any]:
  """The state of Python's and NumPy's global generators, as JSON."""
  state = random.getstate(), np.random.get_state()
  return jax.tree.map(lambda x: np.asarray(x).tolist(), list(state))


def set_generators(states: list[Any]) -> None:
  (version, words, gauss), numpy_state = states
  random.setstate((version, tuple(words), gauss))
  np.random.set_state(tuple(numpy_state))
