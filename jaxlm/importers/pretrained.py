"""Another framework's decoder, as DecoderLM's arguments and weights."""

import pathlib
from collections.abc import Mapping
from typing import Any

from jaxlm import config
from jaxlm.checkpoints import Saved
from jaxlm.core import binding
from jaxlm.importers import gin_text
from jaxlm.importers.layouts import Shape
from jaxlm.importers.name_table import NameTable, Tensors
from jaxlm.importers.source import Source
from jaxlm.models import DecoderSpec, decoder_lm
from jaxlm.shapes import ShapeDtype

# Keyword arguments of DecoderLM. A layer with settings of its own, such as a
# norm's epsilon, is a LayerSpec.
Arguments = Mapping[str, Any]

# Other frameworks' models put nothing before a document by themselves.
_COMMON = {'start_token': False}


def describe(arguments: Arguments) -> DecoderSpec:
  """The description of the imported model that has these arguments."""
  with config.isolated():
    return decoder_lm.describe(**_COMMON | dict(arguments))


def source(
  arguments: Arguments,
  tensors: Tensors,
  names: NameTable,
  path: pathlib.Path,
  **facts: Any,
) -> Source:
  """Matches a checkpoint's tensors to a model's weights, and reads none yet.

  Args:
    arguments: Those of the DecoderLM that the checkpoint holds.
    tensors: The checkpoint's, by their own names. Each must have a use.
    names: The format's table.
    path: Where errors say that the tensors are.
    **facts: Other fields of the Source, such as its `tokenizer`.
  """
  if (n_layers := arguments['n_layers']) > len(tensors):
    raise ValueError(f'{path} has too few tensors for {n_layers} blocks.')
  weights = names.read(tensors, describe(arguments).weight_shapes(), path)
  saved = Saved(weights, {}, ShapeDtype((1, 1), 'int32'))
  text = gin_text.of_decoder(_COMMON | dict(arguments))
  return Source(lambda: text, lambda: saved, pretrained=True, **facts)


def head_width(d_model: int, n_heads: int | None, path: pathlib.Path) -> int:
  """d_model / n_heads, for a format in which the user must give `n_heads`."""
  if n_heads is None:
    raise ValueError(
      f'{path} does not store its number of attention heads. Give it as '
      'n_heads= or --n-heads (CPM has 12 or 32, and CTRL 16).'
    )
  if not isinstance(n_heads, int) or n_heads < 1 or d_model % n_heads:
    raise ValueError(f'n_heads={n_heads} does not divide the width {d_model}.')
  return d_model // n_heads


def matrix_shape(tensors: Tensors, name: str, path: pathlib.Path) -> Shape:
  """The shape of a matrix from which a format's sizes are taken."""
  binding.require_names(tensors.keys() & {name}, [name], path)
  if len(shape := tensors[name].shape) != 2 or not all(shape):
    raise ValueError(f'{name} has shape {shape} in {path}; it is a matrix.')
  return shape
