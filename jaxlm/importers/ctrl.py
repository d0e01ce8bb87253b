"""CTRL's TensorFlow checkpoints."""

import pathlib
import re
from collections.abc import Iterable

from jaxlm import tokenizers
from jaxlm.checkpoints.formats import tensorflow_checkpoint
from jaxlm.importers import decoder, families
from jaxlm.importers.source import Source

# A block's layers, in the order of their names.
_ROLES = ('first_norm', 'second_norm', 'q', 'k', 'v', 'output', 'up', 'down')
_MAX_LEN = 256  # Not stored: positions have no weights.


def find(
  path: pathlib.Path,
  n_heads: int | None,
  tokenizer: tokenizers.Tokenizer | None,
) -> Source | None:
  if (prefix := tensorflow_checkpoint.find(path)) is None:
    return None
  tensors = {
    name: tensor
    for name, tensor in tensorflow_checkpoint.tensors(prefix).items()
    if 'Adagrad' not in name and name != 'global_step'
  }
  vocab_size, d_model = decoder.matrix_shape(tensors, 'w', prefix)
  d_head = decoder.head_width(d_model, n_heads, prefix)
  blocks = _blocks(tensors, prefix)

  def name(place: decoder.Place) -> str:
    if place.role in ('embedding', 'head'):
      return 'w' if place.role == 'embedding' else 'b'
    layer = (
      f'encoder/layer_normalization_{2 * len(blocks)}'
      if place.block is None
      else blocks[place.block][place.role]
    )
    norm = {'scale': 'gamma', 'bias': 'beta'}
    return f'{layer}/{norm[place.part] if "norm" in place.role else place.part}'

  model = decoder.Decoder(
    vocab_size=vocab_size,
    d_model=d_model,
    d_ff=decoder.matrix_shape(tensors, f'{blocks[0]["up"]}/kernel', prefix)[1],
    n_layers=len(blocks),
    n_heads=d_model // d_head,
    n_kv_heads=d_model // d_head,
    d_head=d_head,
    max_len=_MAX_LEN,
    **families.CTRL.fixed,
  )
  tokenizer = tokenizer or tokenizers.find(prefix.parent)
  return model.source(
    tensors, decoder.Layout(name), prefix, tokenizer=tokenizer
  )


def _blocks(names: Iterable[str], path: pathlib.Path) -> list[dict[str, str]]:
  """Each block's layers by role. Keras numbers layers as they are made."""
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
    if len(block) != len(_ROLES):
      raise ValueError(
        f'A CTRL block has {len(_ROLES)} layers, but in {path} block {i} has '
        f'{len(block)}: {", ".join(block)}.'
      )
  return [dict(zip(_ROLES, block, strict=True)) for block in blocks]
