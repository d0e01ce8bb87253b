"""Recognises a checkpoint, and maps its names and layout to a model's."""

import os
from collections.abc import Sequence

from jaxlm import config, hub, tokenizers
from jaxlm.checkpoints import location, runs, saved
from jaxlm.importers import (
  huggingface,
  megatron,
  peft_folder,
  run_folder,
  tensorflow_ctrl,
  trax,
)
from jaxlm.importers.hf import register_family
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.layouts import Layout
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.source import Source

Path = str | os.PathLike[str]


def find(
  source: Path,
  n_heads: int | None = None,
  tokenizer: tokenizers.Source | None = None,
  base: Path | None = None,
) -> Source:
  """Recognises a checkpoint and checks its tensors, but reads no weights yet.

  Args:
    source: A folder, a file or a Hugging Face id; see docs/pretrained.md.
    n_heads: The number of attention heads, for a format that does not store it.
    tokenizer: In place of the source's own.
    base: For an adapter, in place of the base that it names.
  """
  return _find(source, n_heads, tokenizer, base, ())


def _find(
  source: Path,
  n_heads: int | None,
  tokenizer: tokenizers.Source | None,
  base: Path | None,
  adapters: tuple[str, ...],
  bare: bool = False,
) -> Source:
  """`adapters` are the sources that have led here, each to its base.

  With `bare` an id may lack its owner, as when an adapter names 'gpt2'.
  """

  def find_base(
    named: str,
    n_heads: int | None = None,
    tokenizer: tokenizers.Source | None = None,
  ) -> tuple[str, Source]:
    name, chain = os.fspath(base or named), (*adapters, os.fspath(source))
    try:
      if name in chain:
        raise FileNotFoundError(f'{name} holds an adapter on itself.')
      return name, _find(name, n_heads, tokenizer, None, chain, base is None)
    except FileNotFoundError as error:
      raise FileNotFoundError(
        f'{source} holds an adapter, and its base cannot be found. Put that '
        f'back{"" if adapters else ", or load with base= or --base"}. {error}'
      ) from None

  path = location(source)
  if hub.is_id(source, bare):
    path = huggingface.download(str(source))
  elif not (
    path.exists() or runs.find(path) or os.path.exists(f'{path}.index')
  ):
    raise FileNotFoundError(
      f'There is no file or folder {source}. A Hugging Face id includes its '
      'owner, as in openai-community/gpt2.'
    )
  given = None if tokenizer is None else tokenizers.load(tokenizer)
  found = peft_folder.find(
    path, given, base, lambda named: find_base(named, tokenizer=given)
  )
  for importer in (run_folder, huggingface, megatron, tensorflow_ctrl, trax):
    found = found or importer.find(path, n_heads, given)
  if found is None:
    raise ValueError(
      f'{source} is not a run folder or a checkpoint: it has no run.json, '
      'config.json, adapter_config.json, mp_rank files, TensorFlow .index or '
      'model.pkl.gz.'
    )
  if (run := runs.find(path)) and run[0].has_adapter():
    found = run_folder.on_base(found, *run, find_base)
  if base is not None and found.adapter is None:
    raise ValueError(f'{source} holds no adapter, so it takes no base.')
  if n_heads is not None:
    settings = config.settings(found.describe()).items()
    stored = [value for key, value in settings if key.endswith('.n_heads')]
    if n_heads not in stored:
      raise ValueError(
        f'{source} stores its number of heads, and it is not {n_heads}.'
      )
  return found


def convert(
  source: Path,
  run: Path,
  n_heads: int | None = None,
  tokenizer: tokenizers.Source | None = None,
  imports: Sequence[str] = (),
  bindings: Sequence[str] = (),
  base: Path | None = None,
) -> None:
  """Writes anything that `jaxlm.load` reads as a new run folder, in float32.

  Args:
    source: A folder, a file or a Hugging Face id; see docs/pretrained.md.
    run: The folder to write. It must not exist yet, or be empty.
    n_heads: The number of attention heads, for a format that does not store it.
    tokenizer: In place of the source's own.
    imports: Modules outside jaxlm that the source's config may import.
    bindings: Changes to the model that keep its weights, in gin's syntax.
    base: For an adapter, which is merged, in place of the base that it names.
  """
  saved.local(run)  # Before a download in vain.
  found = find(source, n_heads, tokenizer, base)
  run_folder.write(found, run, imports, bindings)
