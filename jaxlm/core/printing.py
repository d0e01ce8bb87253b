"""Layers as text: a printed tree, and errors that say which layer failed."""

import contextlib
from collections.abc import Iterator

import jax

from jaxlm import config, shapes
from jaxlm.core import passes, tree
from jaxlm.core.errors import LayerError, failure_site
from jaxlm.core.node import Node
from jaxlm.shapes import Tree


def describe(arrays: Tree) -> str:
  """Shapes and dtypes, such as 'int32[2, 5], float32[2]'."""
  signature = shapes.signature(arrays)
  return ', '.join(map(str, jax.tree.leaves(signature))) or 'nothing'


def locate(layer: Node, path: str) -> str:
  """How an error names a layer."""
  return f'{layer.name} (at {path}, created in {layer.site})'


@contextlib.contextmanager
def blamed(layer: Node, method: str, path: str, inputs: Tree) -> Iterator[None]:
  """Runs a layer's method under its gin config, and names it in any error."""
  try:
    with config.using(layer.gin_tables):
      yield
  except LayerError:
    raise
  except Exception as error:
    unready = (
      method == 'forward'
      and layer.has_own_init
      and not passes.resolve(layer.own_variables).initialised
      and not tree.has_weights(layer)
    )
    cause = (
      'it has no weights yet. Call init(signature) on the model, and list '
      'every layer that another calls among its sublayers.'
      if unready
      else f'{type(error).__name__}: {error}{failure_site(error, method)}'
    )
    raise LayerError(
      f'{locate(layer, path)} failed in {method} on {describe(inputs)}: {cause}'
    ) from error


def render(layer: Node) -> str:
  """One line a layer; after `init`, with output shapes and weight counts."""
  rows = list(_rows(layer, '', set()))
  width = max(len(text) for text, _ in rows)
  return '\n'.join(f'{text:{width}}  {facts}'.rstrip() for text, facts in rows)


def _rows(
  layer: Node, indent: str, seen: set[passes.Variables]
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
