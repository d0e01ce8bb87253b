"""CTRL's TensorFlow checkpoints."""

import pathlib
import re
from collections.abc import Iterable

from jaxlm import tokenizers
from jaxlm.checkpoints.formats import tensorflow_checkpoint
from jaxlm.importers import pretrained
from jaxlm.importers.hf import ctrl
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.source import Source

# A block's layers, in the order of their names in the checkpoint.
_LAYERS = (
  *('LayerNorm', 'LayerNorm_1'),
  *(f'CausalAttention.{name}' for name in ('q', 'k', 'v', 'output')),
  *('FeedForward.up', 'FeedForward.down'),
)
_SUFFIXES = {'kernel': '/kernel', 'bias': '/bias', 'scale': '/gamma'}
_MAX_LEN = 256  # Not stored: positions have no weights.


def find(
  path: pathlib.Path,
  n_heads: int | None,
  tokenizer: tokenizers.Tokenizer | None,
) -> Source | None:
  """The model in a TensorFlow checkpoint, or None if `path` is not one."""
  if (prefix := tensorflow_checkpoint.find(path)) is None:
    return None
  tensors = {
    name: tensor
    for name, tensor in tensorflow_checkpoint.tensors(prefix).items()
    if 'Adagrad' not in name and name != 'global_step'
  }
  vocab_size, d_model = pretrained.matrix_shape(tensors, 'w', prefix)
  d_head = pretrained.head_width(d_model, n_heads, prefix)
  blocks = _blocks(tensors, prefix)
  names = {
    'Embedding.embedding': 'w',
    'head_bias': 'b',
    'LayerNorm': f'encoder/layer_normalization_{2 * len(blocks)}',
  }
  for i, block in enumerate(blocks):
    names |= {f'block_{i}.{ours}': theirs for ours, theirs in block.items()}
  # A Dense layer's bias is a 'bias', and a norm's a 'beta'.
  for ours, theirs in list(names.items()):
    if 'LayerNorm' in ours:
      names[f'{ours}.bias'] = f'{theirs}/beta'
  up = f'{blocks[0]["FeedForward.up"]}/kernel'
  arguments = ctrl.ARCHITECTURE | {
    'vocab_size': vocab_size,
    'd_model': d_model,
    'd_ff': pretrained.matrix_shape(tensors, up, prefix)[1],
    'n_layers': len(blocks),
    'n_heads': d_model // d_head,
    'n_kv_heads': d_model // d_head,
    'd_head': d_head,
    'max_len': _MAX_LEN,
    'tie_embeddings': True,
  }
  table = NameTable(names, _SUFFIXES, untransposed=['*'])
  tokenizer = tokenizer or tokenizers.find(prefix.parent)
  return pretrained.source(
    arguments, tensors, table, prefix, tokenizer=tokenizer
  )


def _blocks(names: Iterable[str], path: pathlib.Path) -> list[dict[str, str]]:
  """Each block's Keras layers by our names. Keras numbers them as made."""
  layers: dict[int, set[str]] = {0: set()}
  for name in names:
    if match := re.fullmatch(r'(.*layer(?:_(\d+))?/.+)/\w+', name):
      layers.setdefault(int(match[2] or 0), set()).add(match[1])

  def by_number(name: str) -> str:
    return re.sub(r'\d+', lambda number: number[0].zfill(9), name)

  blocks = [
    sorted(layers.get(i, ()), key=by_number) for i in range(len(layers))
  ]
  for i, block in enumerate(blocks):
    if len(block) != len(_LAYERS):
      raise ValueError(
        f'A CTRL block has {len(_LAYERS)} layers, but in {path} block {i} has '
        f'{len(block)}: {", ".join(block)}.'
      )
  return [dict(zip(_LAYERS, block, strict=True)) for block in blocks]
