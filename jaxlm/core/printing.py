"""A tree of layers as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax

from jaxlm import shapes
from jaxlm.core import passes, tree
from jaxlm.shapes import Tree

if TYPE_CHECKING:
  from jaxlm.core.layer import Layer


def describe(arrays: Tree) -> str:
  signature = shapes.signature(arrays)
  return ', '.join(map(str, jax.tree.leaves(signature))) or 'nothing'


def locate(layer: 'Layer', path: str) -> str:
  """How an error names a layer."""
  return f'{layer.name} (at {path}, created in {layer.site})'


def render(layer: 'Layer') -> str:
  """One line a layer; after `init`, with output shapes and weight counts."""
  rows = list(_rows(layer, '', set()))
  width = max(len(text) for text, _ in rows)
  return '\n'.join(f'{text:{width}}  {facts}'.rstrip() for text, facts in rows)


def _rows(
  layer: 'Layer', indent: str, seen: set[passes.Variables]
) -> Iterator[tuple[str, str]]:
  text = (
    indent + (f'{layer.given_name}: ' if layer.given_name else '') + layer.name
  )
  text += f'_in{layer.n_in}' * (layer.n_in != 1)
  text += f'_out{layer.n_out}' * (layer.n_out != 1)
  facts = []
  if layer.input_signature is not None and not indent:
    facts.append(describe(layer.input_signature))
  if layer.traced_outputs is not None:
    facts.append(f'-> {describe(layer.traced_outputs)}')
  if n := tree.n_weights(layer):
    facts.append(f'({n:,} {"shared " * (layer.own_variables in seen)}weights)')
  seen.add(layer.own_variables)

  children = layer.sublayers_to_print
  children = layer.sublayers if children is None else children
  yield text + '[' * bool(children), ' '.join(facts)
  for child in children:
    yield from _rows(child, indent + '  ', seen)
  if children:
    yield indent + ']', ''
