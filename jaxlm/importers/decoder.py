"""A pretrained model as settings of DecoderLM, and its tensors as weights."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlm import config
from jaxlm import layers as tl
from jaxlm.checkpoints import Saved, Stored
from jaxlm.core import binding
from jaxlm.importers.source import Source
from jaxlm.shapes import ShapeDtype

Shape = tuple[int, ...]
Tensors = Mapping[str, Stored]


class Place(NamedTuple):
  """One of DecoderLM's weights."""

  role: str  # Of its layer, such as 'q' or 'final_norm'.
  block: int | None
  part: str  # 'kernel', 'bias', 'scale' or 'table'.
  name: str
  shape: Shape


class Layout(NamedTuple):
  """How a format stores the weights.

  Attributes:
    name: Gives the tensor for a place. Places that share one lie side by side
      on its output axis.
    transposed: The roles whose kernels are [out, in].
  """

  name: Callable[[Place], str]
  transposed: Collection[str] = ()

  @classmethod
  def of_pytorch(cls, transposed: Collection[str], **modules: str) -> 'Layout':
    """Takes each role's module, with {} for the number of its block."""

    def name(place: Place) -> str:
      suffix = '.bias' if place.part == 'bias' else '.weight'
      return modules[place.role].format(place.block) + suffix

    return cls(name, transposed)

  def table(self, decoder: 'Decoder') -> dict[str, list[Place]]:
    table: dict[str, list[Place]] = {}
    for place in decoder.places():
      table.setdefault(self.name(place), []).append(place)
    return table

  def flips(self, place: Place) -> bool:
    return place.part == 'kernel' and place.role in self.transposed


KERNELS = ('q', 'k', 'v', 'output', 'gate', 'up', 'down', 'head')


@dataclasses.dataclass(frozen=True)
class Decoder:
  """DecoderLM's arguments, with layers by name. The defaults are GPT-2's."""

  vocab_size: int
  d_model: int
  d_ff: int
  n_layers: int
  n_heads: int
  n_kv_heads: int
  d_head: int
  max_len: int
  positions: str | None = 'learned'
  norm: str = 'LayerNorm'
  ff_activation: str = 'FastGelu'
  gated: bool = False
  use_bias: bool = True
  ff_bias: bool = True
  tie_embeddings: bool = True
  scale_embeddings: bool = False
  head_bias: bool = False
  epsilon: float = 1e-5
  rotary_base: float | None = None
  rotary_scaling: tl.LinearScaling | None = None

  def gin(self) -> str:
    arguments = vars(self) | {'start_token': False}
    for key in ('norm', 'ff_activation'):
      arguments[key] = config.Reference('@', f'jaxlm.layers.{arguments[key]}')
    values = {
      config.MODEL: config.Reference('@', 'jaxlm.models.DecoderLM'),
      f'{self.norm}.epsilon': arguments.pop('epsilon'),
    }
    if base := arguments.pop('rotary_base'):
      values['Rotary.base'] = base
    if scaling := arguments.pop('rotary_scaling'):
      kind = type(scaling).__name__
      values['Rotary.scaling'] = config.Reference('@', kind, called=True)
      values |= {f'{kind}.{key}': x for key, x in vars(scaling).items()}
    values |= {f'DecoderLM.{key}': value for key, value in arguments.items()}
    return config.as_text(values)

  def places(self) -> Iterator[Place]:
    d, vocab, wide = self.d_model, self.vocab_size, self.d_ff
    q, kv = self.n_heads * self.d_head, self.n_kv_heads * self.d_head

    def norm(role: str, i: int | None, path: str) -> Iterator[Place]:
      for part in ('scale', 'bias')[: 1 + (self.norm == 'LayerNorm')]:
        yield Place(role, i, part, f'{path}.{part}', (d,))

    def dense(i: int, path: str, bias: bool, **shapes: Shape) -> Iterator[Any]:
      for role, shape in shapes.items():
        yield Place(role, i, 'kernel', f'{path}.{role}.kernel', shape)
        if bias:
          yield Place(role, i, 'bias', f'{path}.{role}.bias', shape[1:])

    yield Place('embedding', None, 'table', 'Embedding.embedding', (vocab, d))
    if self.positions == 'learned':
      name = 'PositionalEncoding.table'
      yield Place('positions', None, 'table', name, (self.max_len, d))
    attention = {'q': (d, q), 'k': (d, kv), 'v': (d, kv), 'output': (q, d)}
    gate = {'gate': (d, wide)} if self.gated else {}
    feed_forward = gate | {'up': (d, wide), 'down': (wide, d)}
    for i in range(self.n_layers):
      block = f'block_{i}'
      yield from norm('first_norm', i, f'{block}.{self.norm}')
      yield from dense(
        i, f'{block}.CausalAttention', self.use_bias, **attention
      )
      yield from norm('second_norm', i, f'{block}.{self.norm}_1')
      yield from dense(i, f'{block}.FeedForward', self.ff_bias, **feed_forward)
    yield from norm('final_norm', None, self.norm)
    if not self.tie_embeddings:
      yield Place('head', None, 'kernel', 'head.kernel', (d, vocab))
    if self.head_bias:
      yield Place('head', None, 'bias', 'head_bias', (vocab,))

  def source(
    self, tensors: Tensors, layout: Layout, path: pathlib.Path, **facts: Any
  ) -> Source:
    """Accounts for every tensor, and reads none yet."""
    if self.n_layers > len(tensors):
      raise ValueError(
        f'{path} has too few tensors for {self.n_layers} blocks.'
      )
    table = layout.table(self)
    binding.require_names(tensors, table, path)
    weights = {}
    for name, places in table.items():
      found, flips = tensors[name], layout.flips(places[0])
      ends = np.cumsum([place.shape[-1] for place in places]).tolist()
      shape = (*places[0].shape[:-1], ends[-1])[:: -1 if flips else 1]
      if not jnp.issubdtype(found.dtype, jnp.floating):
        raise ValueError(
          f'{name} in {path} is not a plain array of floats of 16 or more '
          'bits. Quantised checkpoints are not supported.'
        )
      if found.shape != shape:
        raise ValueError(
          f'{name} has shape {found.shape} in {path}, but the model that it '
          f'describes needs {shape}.'
        )
      for place, start, end in zip(places, [0, *ends], ends, strict=False):
        rows = functools.partial(_part, found, start, end, flips)
        weights[place.name] = Stored(
          place.shape, found.dtype, rows, flips, found.by_rows
        )
    saved = Saved(weights, {}, ShapeDtype((1, 1), 'int32'))
    return Source(self.gin, lambda: saved, pretrained=True, **facts)


def _part(
  fused: Stored, first: int, last: int, flips: bool, start: int, end: int
) -> np.ndarray:
  """Some rows of the part of a tensor that has outputs `first` to `last`."""
  if flips or len(fused.shape) == 1:
    return fused.rows(first + start, first + end)
  return fused.rows(start, end)[:, first:last]


def head_width(d_model: int, n_heads: int | None, path: pathlib.Path) -> int:
  """For formats in which nothing says how a projection splits into heads."""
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
