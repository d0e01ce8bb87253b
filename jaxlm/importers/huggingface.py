"""Hugging Face's folders and ids. `hf/` has a file for each model family."""

import pathlib
import re
from typing import Any

import numpy as np

from jaxlm import hub, tokenizers
from jaxlm.checkpoints import Stored
from jaxlm.checkpoints.formats import safetensors_file, torch_file
from jaxlm.checkpoints.saved import read_json
from jaxlm.importers import hf, layouts, peft_folder, pretrained
from jaxlm.importers.hf.family import Family, text_config
from jaxlm.importers.pretrained import Arguments
from jaxlm.importers.source import Source
from jaxlm.tokenizers import Tokenizer, transformers_files

_WEIGHTS = ('model.safetensors', 'pytorch_model.bin')
# Constants that older versions of transformers saved with the weights.
_BUFFERS = r'.*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq|pos_encoding)'


def download(name: str) -> pathlib.Path:
  """Fetches a model's config, tokenizer and weights, and gives their folder."""
  folder = hub.download(name, hub.SMALL_FILES)
  if (folder / peft_folder.CONFIG).exists():
    return peft_folder.download(name, folder)
  if not (folder / 'config.json').exists():
    raise ValueError(f'{name} has no config.json.')
  _read_config(folder, name)  # Before gigabytes are fetched in vain.
  for file in _WEIGHTS:
    if shards := _shards(folder, file):
      return hub.download(name, shards, folder)
    if hub.download(name, [file], folder).joinpath(file).exists():
      break
  return folder


def find(
  path: pathlib.Path, n_heads: int | None, tokenizer: Tokenizer | None
) -> Source | None:
  """The model in a folder that has a config.json, or else None."""
  folder = (
    path.parent
    if path.name.startswith(('config.json', *_WEIGHTS)) and path.is_file()
    else path
  )
  if not (folder / 'config.json').is_file():
    return None
  family, config, arguments = _read_config(folder, folder / 'config.json')
  names = family.table(arguments)
  tensors = names.standard(layouts.unstacked(_tensors(folder)), folder)
  head_name = names.tensor('head.kernel')
  if not any(name.startswith(family.prefix) for name in tensors):
    of_head = head_name.removesuffix('weight')
    tensors = {
      ('' if name.startswith(of_head) else family.prefix) + name: tensor
      for name, tensor in tensors.items()
    }
  table = names.tensor(family.model.embedding)
  for name in family.embedding_copies:
    if not _merge(tensors, name, table):
      raise ValueError(
        f'{name} differs from {table} in {folder}; jaxlm takes one embedding.'
      )
  if family.ties_by_tensors:
    is_tied = _merge(tensors, head_name, table)
    arguments = {**arguments, 'tie_embeddings': is_tied}
  elif arguments.get('tie_embeddings') and not _merge(
    tensors, head_name, table
  ):
    raise ValueError(
      f'{head_name} differs from {table} in {folder}, though the config '
      'ties them. To use both, set tie_word_embeddings to false there.'
    )
  tokenizer = tokenizer or tokenizers.find(folder)
  files = transformers_files.model_files(folder) | {'config.json': config}
  return pretrained.source(
    arguments,
    tensors,
    names,
    folder,
    family.model,
    tokenizer=tokenizer and tokenizers.for_model(tokenizer, folder),
    end_tokens=transformers_files.token_ids(
      files, 'eos_token_id', arguments['vocab_size']
    ),
    hf_config=files,
    hf_type=read_json(folder / 'config.json')['model_type'],
  )


def _merge(tensors: dict[str, Stored], copy: str, original: str) -> bool:
  """Keeps a tensor only as `original`, or returns False if the two differ."""
  if (found := tensors.get(copy)) is not None:
    if not _are_equal(tensors.setdefault(original, found), found):
      return False
    del tensors[copy]
  return True


def _are_equal(a: Stored, b: Stored) -> bool:
  blocks = a.blocks() if a.shape and a is not b else []
  return a.shape == b.shape and all(
    np.array_equal(a.rows(*block), b.rows(*block)) for block in blocks
  )


def _read_config(
  folder: pathlib.Path, origin: object
) -> tuple[Family, dict[str, Any], Arguments]:
  """A folder's family, its language model's config, and what that reads as."""
  config = read_json(folder / 'config.json')
  known = hf.families(kind := str(config.get('model_type', '')))
  within = {x.multimodal_type: k for k, x in known.items() if x.multimodal_type}
  if kind not in known and kind not in within:
    raise ValueError(
      f'{origin} has model_type {kind!r}; jaxlm reads '
      f'{", ".join(sorted([*known, *within]))}. docs/families.md shows how to '
      'add another.'
    )
  try:
    if kind not in known:
      config = text_config(config, kind := within[kind])
    return known[kind], config, known[kind].read(config)
  except ValueError as error:
    raise ValueError(f'{origin}: {error}') from None


def _shards(folder: pathlib.Path, file: str) -> list[str]:
  """The files that an index names in place of `file`."""
  index = read_json(folder / f'{file}.index.json')
  return sorted(set(index.get('weight_map', {}).values()))


def _tensors(folder: pathlib.Path) -> dict[str, Stored]:
  choices = (
    [f] if (folder / f).exists() else _shards(folder, f) for f in _WEIGHTS
  )
  if (shards := next(filter(None, choices), None)) is None:
    raise FileNotFoundError(f'{folder} has no {" or ".join(_WEIGHTS)}.')
  tensors: dict[str, Stored] = {}
  for shard in shards:
    path = folder / pathlib.Path(shard).name
    if not path.exists():
      raise FileNotFoundError(f'{folder} lacks {shard}, which its index names.')
    found = (
      safetensors_file.tensors(path)
      if path.suffix == '.safetensors'
      else torch_file.tensors(torch_file.read(path), path)
    )
    if twice := found.keys() & tensors.keys():
      raise ValueError(f'{min(twice)} is in more than one file of {folder}.')
    tensors |= found
  return {k: v for k, v in tensors.items() if not re.fullmatch(_BUFFERS, k)}
