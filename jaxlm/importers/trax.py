"""The output folders of Trax's trainer."""

import functools
import pathlib
import re
from typing import Any

from jaxlm import checkpoints, config, layers, models
from jaxlm.importers.source import Source
from jaxlm.tokenizers import Tokenizer


def find(
  path: pathlib.Path, n_heads: int | None, tokenizer: Tokenizer | None
) -> Source | None:
  """The model in a Trax output folder, or None if `path` is another folder.

  It also takes a lone file of weights, which does not describe its model.
  """
  if path.is_dir() and not (path / 'model.pkl.gz').exists():
    return None
  file = (path if path.is_dir() else path.parent) / 'config.gin'
  describe = functools.cache(lambda: _translate(file, path))
  return Source(describe, lambda: checkpoints.read(path), tokenizer)


def _translate(file: pathlib.Path, path: pathlib.Path) -> str:
  """The config's model, in our names. Its imports and training are left out."""
  if not path.is_dir() and not path.name.endswith('.pkl.gz'):
    raise ValueError(
      f'{path} is one file, which describes no model. Give the folder of a '
      'checkpoint, or use jaxlm.LanguageModel(model_fn, path).'
    )
  text = file.read_text('utf-8-sig') if file.exists() else ''
  try:
    model = config.model_reference(text)
  except ValueError:
    raise ValueError(
      f'{path} has no config.gin that binds train.model, so nothing describes '
      'its model. Use jaxlm.LanguageModel(model_fn, path).'
    ) from None
  by_name: dict[str, dict[str, Any]] = {}
  for key, value in config.settings(text).items():
    selector, _, argument = key.rpartition('.')
    scope, name = _split(selector)
    by_name.setdefault(name, {})[f'{scope}{name}.{argument}'] = value

  values = {config.MODEL: _ours(model, file)}
  for name, bound in by_name.items():
    if _module(name):
      values |= {key: _ours(value, file) for key, value in bound.items()}
  return config.as_text(values)


def _split(selector: str) -> tuple[str, str]:
  """The scopes with their slash, and the name without its module."""
  scope, slash, name = selector.rpartition('/')
  return scope + slash, name.rpartition('.')[2]


def _module(name: str) -> str | None:
  """Where jaxlm has a layer or model of this name."""
  found = (m.__name__ for m in (layers, models) if hasattr(m, name))
  return next(found, None) if re.match('[A-Z]', name) else None


def _ours(value: Any, file: pathlib.Path) -> Any:
  if isinstance(value, config.Reference):
    scope, name = _split(value.name)
    if not (module := _module(name)):
      raise ValueError(f'{file} uses {value}, which jaxlm does not implement.')
    return value._replace(name=f'{scope}{module}.{name}')
  if isinstance(value, tuple):
    return tuple(_ours(item, file) for item in value)
  return value
