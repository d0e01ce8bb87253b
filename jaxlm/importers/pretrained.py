"""Another framework's model, as the arguments and weights of one of ours."""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

from jaxlm import config
from jaxlm.checkpoints import Saved
from jaxlm.core import binding
from jaxlm.importers import gin_text
from jaxlm.importers.layouts import Shape
from jaxlm.importers.name_table import NameTable, Tensors
from jaxlm.importers.source import Source
from jaxlm.models import DecoderSpec, decoder_lm
from jaxlm.models.description import Description
from jaxlm.shapes import one_token

# A model's keyword arguments. A layer with settings of its own, such as a
# norm's epsilon, is a LayerSpec.
Arguments = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelKind:
  """One of `jaxlm.models`, as what a checkpoint is read into.

  Attributes:
    name: That of its function.
    spec: The class of its descriptions.
    describe: Gives one of those, for that function's keyword arguments.
    common: Arguments that every imported one has.
    embedding: The name of the weight that a tied head reads.
    depths: The arguments that count its blocks.
    n_inputs: 2 if it takes a source.
  """

  name: str
  spec: type[Description]
  describe: Callable[..., Description]
  common: Arguments
  embedding: str = 'Embedding.embedding'
  depths: tuple[str, ...] = ('n_layers',)
  n_inputs: int = 1


DECODER = ModelKind(
  name='DecoderLM',
  spec=DecoderSpec,
  describe=decoder_lm.describe,
  # Other frameworks' models put nothing before a document by themselves.
  common={'start_token': False},
)


def describe(arguments: Arguments, model: ModelKind = DECODER) -> Description:
  """The description of the imported model that has these arguments."""
  with config.isolated():
    return model.describe(**{**model.common, **arguments})


def source(
  arguments: Arguments,
  tensors: Tensors,
  names: NameTable,
  path: pathlib.Path,
  model: ModelKind = DECODER,
  **facts: Any,
) -> Source:
  """Matches a checkpoint's tensors to a model's weights, and reads none yet.

  Args:
    arguments: Those of the model that the checkpoint holds.
    tensors: The checkpoint's, by their own names. Each must have a use.
    names: The format's table.
    path: Where errors say that the tensors are.
    model: What `arguments` are for.
    **facts: Other fields of the Source, such as its `tokenizer`.
  """
  if (n_layers := sum(arguments[name] for name in model.depths)) > len(tensors):
    raise ValueError(f'{path} has too few tensors for {n_layers} blocks.')
  shapes = describe(arguments, model).weight_shapes()
  weights = names.read(tensors, shapes, path)
  saved = Saved(weights, {}, one_token(model.n_inputs))
  text = gin_text.of_model(model.name, {**model.common, **arguments})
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
