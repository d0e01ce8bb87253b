"""The names under which gin knows jaxlm's functions and classes."""

import contextvars
from collections.abc import Callable
from typing import TypeVar

import gin

from jaxlm.config import tables

T = TypeVar('T')

# Where Trax has these, which is how its gin files name them.
_GIN_MODULES = {
  'jaxlm.training.lr_schedules': 'jaxlm.supervised.lr_schedules',
  'jaxlm.training.tasks': 'jaxlm.supervised.training',
  'jaxlm.training.trainer_lib': 'jaxlm.supervised.trainer_lib',
}


def configurable(target: T) -> T:
  """Registers a function or class with gin, and returns it.

  Its gin module is its top package, such as `jaxlm.data`, whichever file in
  that it is in. Stored runs hold these names, so they must not change.
  """
  module = target.__module__
  public = _GIN_MODULES.get(module, '.'.join(module.split('.')[:2]))
  with tables.isolated():  # The process's config may be finalized.
    return gin.configurable(module=public)(target)


_vocab_size = contextvars.ContextVar[int | None]('vocab_size', default=None)


@configurable
def tokenizer_vocab_size() -> int:
  """For gin files: the size of the tokenizer that the model is built for."""
  if (size := _vocab_size.get()) is None:
    raise ValueError(
      '@tokenizer_vocab_size() has a value only in `train` with text inputs. '
      'Bind the size itself, or give `plan` a --vocab-size.'
    )
  return size


def with_vocab_size(
  model_fn: Callable[..., T], size: int | None
) -> Callable[..., T]:
  """Wraps `model_fn` so that `@tokenizer_vocab_size()` is `size` as it runs."""

  def build(mode: str) -> T:
    token = _vocab_size.set(size)
    try:
      return model_fn(mode=mode)
    except RecursionError:
      raise ValueError(
        'Building the model never ends. Look for a gin binding that has a '
        'model or layer make itself, as in `DecoderLM.norm = @DecoderLM`.'
      ) from None
    finally:
      _vocab_size.reset(token)

  return build
