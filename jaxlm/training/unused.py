"""Refusing gin bindings that would have no effect."""

import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any

import gin

from jaxlm import config
from jaxlm.checkpoints.runs import Run
from jaxlm.training.run.reporter import say
from jaxlm.training.tasks import TrainTask


def is_among(key: str, bindings: Sequence[str]) -> bool:
  """Whether one of `bindings` sets `key`, with or without its module."""
  keys = config.bindings('\n'.join(bindings))
  return any(each.split('.')[-2:] == key.split('.')[-2:] for each in keys)


def set_by_schedule(task: TrainTask) -> list[str]:
  """The optimizer's arguments that the schedule replaces, as gin names them."""
  if task.lr_schedule is None:
    return []
  names = getattr(task.lr_schedule, 'controls', ['learning_rate'])
  return [f'{type(task.optimizer).__name__}.{name}' for name in names]


def stored(folder: Any) -> list[str]:
  """The bindings that a run folder, if there is one, was begun with."""
  keys = Run(folder).manifest().get('bound', ()) if folder else ()
  return [f'{key} = None' for key in keys]


def require_effect(
  task: TrainTask,
  overridden: Collection[str],
  command_line: Sequence[str],
  excused: Sequence[str],
  called_later: Collection[str] = (),
) -> None:
  """Raises for a binding that the schedule replaces, or that nothing reads.

  A file may bind what only another experiment uses, so an unread binding there
  gets a warning, as one of `excused` does. A file may also repeat a default, as
  a stored config does. The functions named in `called_later` will read theirs.
  """
  defaults = inspect.signature(type(task.optimizer)).parameters
  settings = config.settings(gin.config_str())
  for key, value in settings.items():
    name = key.rpartition('.')[2]
    if key.endswith(tuple(overridden)) and (
      value != defaults[name].default or is_among(key, command_line)
    ):
      raise ValueError(
        f'The binding of {key} has no effect: the schedule, '
        "train.lr_schedule_fn, overrides it. Bind the schedule's own "
        'arguments, such as cosine.max_value, or train.lr_schedule_fn = None.'
      )

  def is_for_later(key: str) -> bool:
    return re.split('[./]', f'.{key}')[-2] in called_later

  unread = [key for key in config.unused_bindings() if not is_for_later(key)]
  given = [
    binding
    for binding in command_line
    if not all(
      is_among(key, excused) or is_for_later(key)
      for key in config.bindings(binding)
    )
  ]
  config.require_used(given)
  learns = settings.get('text_inputs.tokenizer') == 'bpe'
  if is_among('text_inputs.bpe_size', given) and not learns:
    raise ValueError(
      "text_inputs.bpe_size has no effect unless text_inputs.tokenizer = 'bpe'."
    )
  if unread:
    say(f'Warning: nothing uses these gin bindings: {", ".join(unread)}.')
