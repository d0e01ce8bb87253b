"""Layers that route a stack of arrays through other layers.

Index 0 is the top of the stack. Wherever a layer is expected, a list means
Serial, and None or [] means the identity.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.weighted import project_jointly
from jaxlm.shapes import Tree

Layers = Layer | Sequence[Any] | None


def _flatten(layers: Layers) -> Iterator[Layer]:
  if isinstance(layers, Layer):
    yield layers
  elif isinstance(layers, list | tuple):
    for each in layers:
      yield from _flatten(each)
  elif layers is not None:
    hint = ' Did you forget to call it?' if callable(layers) else ''
    raise TypeError(f'Expected a layer or a list, got {layers!r}.{hint}')


def as_layer(layers: Layers) -> Layer:
  return layers if isinstance(layers, Layer) else Serial(layers)


def as_stack(inputs: Tree, at_least: int = 1) -> tuple[Tree, ...]:
  stack = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
  if len(stack) < at_least:
    raise ValueError(f'Expected {at_least} inputs, got {len(stack)}.')
  return stack


def bare(stack: Sequence[Tree]) -> Tree:
  return stack[0] if len(stack) == 1 else tuple(stack)


def _feed(layer: Layer, stack: tuple[Tree, ...]) -> tuple[Tree, ...]:
  """Runs `layer` on the top of `stack`, and returns its outputs."""
  outputs = layer(bare(stack[: layer.n_in]))
  if layer.n_out == 1:
    return (outputs,)
  if not isinstance(outputs, tuple | list) or len(outputs) != layer.n_out:
    raise ValueError(f'{layer.name} did not return its {layer.n_out} outputs.')
  return tuple(outputs)


def in_turn(
  layers: Sequence[Layer], stack: tuple[Tree, ...]
) -> tuple[Tree, ...]:
  for layer in layers:
    stack = _feed(layer, stack) + stack[layer.n_in :]
  return stack


class Combinator(Layer):
  """Takes part in its sublayers' paths only if it is given a name."""

  def __init__(
    self, n_in: int, n_out: int, name: str | None, **kwargs: Any
  ) -> None:
    super().__init__(n_in, n_out, name, **kwargs)
    self.transparent = name is None

  @property
  def path_name(self) -> str:
    return self.given_name or self.name

  def shown_as(self, name: str, children: Sequence[Layer]) -> Layer:
    self._name, self.sublayers_to_print = name, children
    return self


class Serial(Combinator):
  """Runs layers in turn; each pops its inputs and pushes its outputs."""

  def __init__(
    self,
    *sublayers: Layers,
    name: str | None = None,
    sublayers_to_print: Sequence[Layer] | None = None,
  ) -> None:
    layers = list(_flatten(sublayers))
    depth = n_in = 0 if layers else 1
    for layer in layers:
      n_in += max(layer.n_in - depth, 0)
      depth = max(depth - layer.n_in, 0) + layer.n_out
    super().__init__(
      n_in, depth, name, sublayers_to_print=sublayers_to_print, sublayers=layers
    )
    self.pointwise = all(layer.pointwise for layer in layers)

  def with_sublayers(self, sublayers: Sequence[Layer]) -> Self:
    twin = super().with_sublayers(sublayers)
    twin.pointwise = all(layer.pointwise for layer in sublayers)
    return twin

  def forward(self, inputs: Tree) -> Tree:
    return bare(in_turn(self.sublayers, as_stack(inputs, self.n_in)))


class Block(Serial):
  """A named Serial that `scan` and `remat` take as a unit.

  Neighbouring blocks that differ only in their names and weights share a loop.
  """

  is_block = True

  def __init__(self, *sublayers: Layers, name: str) -> None:
    super().__init__(*sublayers, name=name)


def is_serial(layer: Layer) -> bool:
  """Whether a layer runs as a plain Serial does."""
  return type(layer).forward is Serial.forward


def is_plain_list(layer: Layer) -> bool:
  """Whether a layer is a Serial with no name or appearance of its own."""
  is_anonymous = layer.transparent and layer.sublayers_to_print is None
  return is_anonymous and is_serial(layer)


def _first(layer: Layer) -> Layer:
  """The layer that gets a layer's inputs first, within any Serials."""
  opens = is_serial(layer) and layer.sublayers
  return _first(layer.sublayers[0]) if opens else layer


class Parallel(Combinator):
  """Gives consecutive slices of the stack to its layers."""

  def __init__(self, *sublayers: Layers, name: str | None = None) -> None:
    layers = [as_layer(layer) for layer in sublayers]
    if len(layers) < 2 or not all(layer.n_in for layer in layers):
      raise ValueError('Parallel takes two or more layers, each with inputs.')
    n_in = sum(layer.n_in for layer in layers)
    n_out = sum(layer.n_out for layer in layers)
    super().__init__(n_in, n_out, name, sublayers=layers)

  def forward(self, inputs: Tree) -> Tree:
    stack = as_stack(inputs, self.n_in)
    outputs: list[Tree] = []
    starts = itertools.accumulate((x.n_in for x in self.sublayers), initial=0)
    project_jointly(
      (_first(layer), stack[i])
      for layer, i in zip(self.sublayers, starts, strict=False)
    )
    for layer in self.sublayers:
      outputs.extend(_feed(layer, stack))
      stack = stack[layer.n_in :]
    return bare([*outputs, *stack])


def Branch(*layers: Layers, name: str | None = None) -> Layer:
  """Gives each layer the top of the stack, and joins their outputs."""
  if len(layers) == 1:
    return as_layer(layers[0])
  parallel = Parallel(*layers)
  copies = [i for layer in parallel.sublayers for i in range(layer.n_in)]
  branch = Serial(Select(copies), parallel, name=name)
  return branch.shown_as(name or 'Branch', parallel.sublayers)


def Residual(
  *layers: Layers, shortcut: Layers = None, name: str | None = None
) -> Layer:
  """Adds the output of `layers` to that of `shortcut`, by default the input."""
  body = as_layer(layers[0] if len(layers) == 1 else layers)
  residual = Serial(Branch(shortcut, body), Add(), name=name)
  if shortcut is not None:
    return residual
  shown = body.sublayers if is_plain_list(body) else [body]
  return residual.shown_as(name or 'Residual', shown)


class PureLayer(Combinator):
  """A function of the inputs, passed bare or as one tuple, as a layer."""

  def __init__(
    self,
    forward_fn: Callable[[Tree], Tree],
    n_in: int = 1,
    n_out: int = 1,
    name: str = 'PureLayer',
  ) -> None:
    super().__init__(n_in, n_out, name)
    self._forward_fn = forward_fn

  def forward(self, inputs: Tree) -> Tree:
    if self.n_in > 1 and len(as_stack(inputs, self.n_in)) > self.n_in:
      raise ValueError(f'Expected {self.n_in} inputs, got {len(inputs)}.')
    outputs = self._forward_fn(inputs)
    return () if outputs is None else outputs


def Fn(name: str, f: Callable[..., Tree], n_out: int = 1) -> Layer:
  """A layer without weights, which has one input for each argument of `f`."""
  parameters = inspect.signature(f).parameters.values()
  for p in parameters:
    if p.default is not p.empty or p.kind > p.POSITIONAL_OR_KEYWORD:
      raise ValueError(
        f'Fn counts the arguments of {name}, so it cannot take {p}: no '
        'default, variable or keyword-only arguments.'
      )
  n_in = len(parameters)
  return PureLayer(f if n_in == 1 else lambda xs: f(*xs), n_in, n_out, name)


def Select(
  indices: Sequence[int], n_in: int | None = None, name: str | None = None
) -> Layer:
  """Pops `n_in` items and pushes those at `indices`."""
  n_in = max(indices) + 1 if n_in is None else n_in
  if not all(-n_in <= i < n_in for i in indices):
    raise ValueError(f'Select cannot take {indices} from {n_in} inputs.')

  def select(inputs: Tree) -> Tree:
    stack = (inputs,) if n_in == 1 else inputs
    return bare([stack[i] for i in indices])

  name = name or f'Select{list(indices)}'.replace(' ', '')
  return PureLayer(select, n_in, len(indices), name)


def Dup() -> Layer:
  """(a,) -> (a, a)."""
  return Select([0, 0], name='Dup')


def Swap() -> Layer:
  """(a, b) -> (b, a)."""
  return Select([1, 0], name='Swap')


def Drop() -> Layer:
  """Pops the top of the stack."""
  return Select([], n_in=1, name='Drop')


def Add() -> Layer:
  """(a, b) -> a + b."""
  return Fn('Add', lambda a, b: a + b)


def SubtractTop() -> Layer:
  """(top, under) -> under - top."""
  return Fn('SubtractTop', lambda top, under: under - top)


def Multiply() -> Layer:
  """(a, b) -> a * b."""
  return Fn('Multiply', lambda a, b: a * b)


def Gate() -> Layer:
  """(memory, gate, candidate) -> gate * memory + (1 - gate) * candidate."""
  return Fn('Gate', lambda old, gate, new: gate * old + (1 - gate) * new)


@configurable
def Concatenate(n_items: int = 2, axis: int = -1) -> Layer:
  """Joins the top `n_items` arrays along `axis`."""
  name = 'Concatenate' if axis == -1 else f'Concatenate_axis{axis}'
  return PureLayer(
    lambda xs: jnp.concatenate(as_stack(xs), axis), n_in=n_items, name=name
  )


def Split(n_items: int = 2, axis: int = -1) -> Layer:
  """Cuts an array into `n_items` equal parts along `axis`."""
  return Fn('Split', lambda x: bare(jnp.split(x, n_items, axis)), n_items)
