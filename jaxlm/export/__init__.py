"""A model for other programs: SavedModel, StableHLO or Hugging Face's form."""

import os
from collections.abc import Sequence

from jaxlm import importers, tokenizers
from jaxlm.checkpoints import saved
from jaxlm.export import (
  peft_adapter,
  stablehlo,
  tensorflow,
  tokenizer,
  transformers_folder,
)
from jaxlm.export.sampler import Sampler
from jaxlm.export.tensorflow import to_tensorflow
from jaxlm.inference.language_model import LanguageModel

_SAMPLERS = {'savedmodel': tensorflow.write, 'stablehlo': stablehlo.write}


def save(
  lm: LanguageModel,
  path: str | os.PathLike[str],
  format: str,
  max_len: int | None = None,
) -> None:
  """Writes a new folder, which docs/export.md describes.

  Args:
    lm: From `jaxlm.load` or `jaxlm.LanguageModel`.
    path: It must not exist yet, or be empty.
    format: 'savedmodel', 'stablehlo' or 'hf'.
    max_len: The most tokens, a prompt's and new ones, that a sampler takes in
      a row. By default it is the model's context, up to 2,048.
  """
  if format not in (*_SAMPLERS, 'hf'):
    raise ValueError(
      f"The format is 'savedmodel', 'stablehlo' or 'hf', not {format!r}."
      + " For 'peft', call save_adapter." * (format == 'peft')
    )
  if format == 'hf' and max_len is not None:
    raise ValueError("max_len is for samplers; 'hf' keeps the model's own.")
  with saved.new_folder(path) as folder:
    if format == 'hf':
      transformers_folder.write(lm, folder)
      return
    _SAMPLERS[format](Sampler(lm, max_len), folder)
    tokenizer.write(lm.tokenizer, folder, is_source=lm.takes_source)


def save_adapter(
  source: str | os.PathLike[str],
  path: str | os.PathLike[str],
  *,
  base: str | os.PathLike[str] | None = None,
  tokenizer: tokenizers.Source | None = None,
  imports: Sequence[str] = (),
) -> None:
  """Writes a LoRA adapter as a new folder for PEFT; see docs/export.md.

  Args:
    source: A run that was trained with an adapter, or a PEFT adapter.
    path: It must not exist yet, or be empty.
    base: In place of the base that the adapter names.
    tokenizer: In place of the source's own.
    imports: Modules outside jaxlm that the source's config may import.
  """
  with saved.new_folder(path) as folder:
    found = importers.find(source, tokenizer=tokenizer, base=base)
    if found.adapter is None:
      raise ValueError(
        f'{source} holds no adapter. Train with lora.gin, or export the whole '
        'model with --format hf.'
      )
    peft_adapter.write(found, folder, imports)
