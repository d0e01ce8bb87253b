"""Hugging Face's folders and ids."""

import json
import pathlib
import re
from typing import Any

import numpy as np

from jaxlm import hub, tokenizers
from jaxlm.checkpoints import Stored, safetensors_file, torch_file
from jaxlm.importers.decoder import Decoder
from jaxlm.importers.families import FAMILIES, Family
from jaxlm.importers.source import Source
from jaxlm.tokenizers import Tokenizer

_WEIGHTS = ('model.safetensors', 'pytorch_model.bin')
# Constants that older versions of transformers saved with the weights.
_BUFFERS = r'.*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq|pos_encoding)'


def download(name: str) -> pathlib.Path:
  folder = hub.download(name, hub.SMALL_FILES)
  if not (folder / 'config.json').exists():
    raise ValueError(f'{name} has no config.json.')
  _describe(folder, name)  # Before gigabytes are fetched in vain.
  for file in _WEIGHTS:
    if folder.joinpath(f'{file}.index.json').exists():
      shards = _json(folder / f'{file}.index.json').get('weight_map', {})
      return hub.download(name, sorted(set(shards.values())), folder)
    if hub.download(name, [file], folder).joinpath(file).exists():
      break
  return folder


def find(
  path: pathlib.Path, n_heads: int | None, tokenizer: Tokenizer | None
) -> Source | None:
  folder = path.parent if path.name in ('config.json', *_WEIGHTS) else path
  if not (folder / 'config.json').is_file():
    return None
  family, decoder = _describe(folder, folder / 'config.json')
  tensors = _tensors(folder)
  if not any(name.startswith(family.prefix) for name in tensors):
    tensors = {
      ('' if name.startswith('lm_head.') else family.prefix) + name: tensor
      for name, tensor in tensors.items()
    }
  if decoder.tie_embeddings and (head := tensors.pop('lm_head.weight', None)):
    name = family.layout.name(next(decoder.places()))
    table = tensors.setdefault(name, head)
    if not _are_equal(table, head):
      raise ValueError(
        f'lm_head.weight differs from {name} in {folder}, though the config '
        'ties them. To use both, set tie_word_embeddings to false there.'
      )
  return decoder.source(
    tensors,
    family.layout,
    folder,
    tokenizer=tokenizer or _tokenizer(folder),
    end_tokens=_end_tokens(folder, decoder.vocab_size),
  )


def _are_equal(a: Stored, b: Stored) -> bool:
  blocks = a.blocks() if len(a.shape) == 2 and a is not b else []
  return a.shape == b.shape and all(
    np.array_equal(a.rows(*block), b.rows(*block)) for block in blocks
  )


def _json(path: pathlib.Path) -> dict[str, Any]:
  """An object, which is empty if there is no such file."""
  try:
    fields = json.loads(path.read_bytes()) if path.exists() else {}
  except (ValueError, RecursionError) as error:
    raise ValueError(f'{path} is not valid JSON: {error}') from None
  if not isinstance(fields, dict):
    raise ValueError(f'{path} does not hold a JSON object.')
  return fields


def _describe(folder: pathlib.Path, origin: object) -> tuple[Family, Decoder]:
  config = _json(folder / 'config.json')
  if (kind := str(config.get('model_type'))) not in FAMILIES:
    raise ValueError(
      f'{origin} has model_type {kind!r}; jaxlm reads {", ".join(FAMILIES)}.'
    )
  try:
    return FAMILIES[kind], FAMILIES[kind].read(config)
  except ValueError as error:
    raise ValueError(f'{origin}: {error}') from None


def _tensors(folder: pathlib.Path) -> dict[str, Stored]:
  for file in _WEIGHTS:
    index = _json(folder / f'{file}.index.json').get('weight_map', {})
    if shards := [file] * (folder / file).exists() or sorted({*index.values()}):
      break
  else:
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


def _tokenizer(folder: pathlib.Path) -> Tokenizer | None:
  """It begins a text as transformers' does, with Llama's <s> for instance."""
  tokenizer = tokenizers.find(folder)
  if isinstance(tokenizer, tokenizers.HuggingFaceTokenizer):
    tokenizer.follow_template()
  if isinstance(tokenizer, tokenizers.SentencePieceTokenizer) and _json(
    folder / 'tokenizer_config.json'
  ).get('add_bos_token', True):
    tokenizer.put_start_first()
  return tokenizer


def _end_tokens(folder: pathlib.Path, vocab_size: int) -> list[int] | None:
  for name in ('generation_config.json', 'config.json'):
    if (ends := _json(folder / name).get('eos_token_id')) is not None:
      # A small model's config may keep its family's default, which it lacks.
      ends = ends if isinstance(ends, list) else [ends]
      return [i for i in ends if type(i) is int and 0 <= i < vocab_size]
  return None
