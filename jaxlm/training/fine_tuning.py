"""What an experiment takes from the checkpoint that it starts from."""

import inspect
from collections.abc import Callable
from typing import Any

import gin

from jaxlm import config, data, importers
from jaxlm.training.reporter import say

_TOKENIZER = 'jaxlm.data.text_inputs.tokenizer'


def model_config(source: importers.Source, model: Any) -> str:
  """Gin text for the source's model, or '' if the experiment's own stands.

  With no model of its own, an experiment's bindings change the source's. A
  pretrained model also replaces one that gin binds, all but its dropout.
  """
  if model is not None and not (
    source.pretrained and config.is_bound(config.MODEL)
  ):
    return ''
  written = gin.config_str()
  own = config.settings(written)
  theirs = source.model_settings(config.imported(written))
  kept = {key for key in own if model is None or key.endswith('dropout')}
  values = {key: value for key, value in theirs.items() if key not in kept}
  if replaced := [
    key
    for key, value in values.items()
    if own.get(key, value) != value and key != config.MODEL
  ]:
    say(f"The pretrained model's settings replace {', '.join(replaced)}.")
  return config.as_text(values | {config.MODEL: theirs[config.MODEL]})


def build_inputs(
  inputs: data.Inputs | Callable[..., data.Inputs],
  source: importers.Source | None,
  name: Any,
  gives_model: bool,
) -> data.Inputs:
  """Builds the inputs, with the source's tokenizer if it has one."""
  if source is None or source.tokenizer is None:
    if gives_model and _reads_bytes_unasked(inputs):
      raise ValueError(
        f'{name} has no tokenizer. Give the one that it was trained with, as '
        '--tokenizer or train.init_tokenizer.'
      )
    inputs = inputs() if callable(inputs) else inputs
    if gives_model and isinstance(inputs, data.TextInputs):
      say(f"{name} has no tokenizer, so the config's is used.")
    return inputs

  tokenizer = source.tokenizer
  if callable(inputs):
    takes = 'tokenizer' in inspect.signature(inputs).parameters
    inputs = inputs(tokenizer=tokenizer) if takes else inputs()
  if isinstance(inputs, data.TokenInputs):
    if inputs.tokenizer.to_json() != tokenizer.to_json():
      raise ValueError(
        f'The weights of {name} need the tokenizer stored there.'
      )
    if isinstance(inputs, data.TextInputs) and config.is_bound(_TOKENIZER):
      say(
        'The tokenizer is that of the first weights, not text_inputs.tokenizer.'
      )
  return inputs


def _reads_bytes_unasked(inputs: Any) -> bool:
  is_text = inspect.unwrap(inputs) is inspect.unwrap(data.text_inputs)
  return is_text and not config.is_bound(_TOKENIZER)
