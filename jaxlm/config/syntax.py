"""Gin text as plain values, read without importing or calling anything."""

import collections
import itertools
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gin import config_parser

MODEL = 'train.model'
# Of one value. Gin evaluates it by recursion, and anew at each use.
MAX_DEPTH = 50
MAX_PARTS = 100_000


class Reference(NamedTuple):
  """An `@name`, `@name()` or `%name` that has not been looked up."""

  sigil: str
  name: str
  called: bool = False

  def __repr__(self) -> str:
    return self.sigil + self.name + '()' * self.called


class _Unresolved(config_parser.ParserDelegate):
  def __init__(self) -> None:
    self.macros: list[str] = []

  def configurable_reference(self, name: str, evaluate: bool) -> Reference:
    return Reference('@', name, evaluate)

  def macro(self, name: str) -> Reference:
    self.macros.append(name)
    return Reference('%', name)


def statements(text: str, reader: _Unresolved | None = None) -> list[Any]:
  """Gin's own statement objects, with a Reference for each `@` and `%`."""
  try:
    return list(config_parser.ConfigParser(text, reader or _Unresolved()))
  except tokenize.TokenError as error:
    message, (line, _) = error.args
    raise SyntaxError(f'{message}, on line {line}') from None
  except RecursionError:
    raise SyntaxError('its brackets nest too deeply') from None


def bindings(text: str) -> dict[str, Any]:
  """The values that `text` binds, by 'scope/name.argument' or macro name."""
  return {
    '/'.join(filter(None, (s.scope, s.selector)))
    + (f'.{s.arg_name}' if s.arg_name else ''): s.value
    for s in statements(text)
    if isinstance(s, config_parser.BindingStatement)
  }


def require_finite(values: Mapping[str, Any]) -> None:
  """Raises for `bindings` that gin could not evaluate in reasonable bounds.

  A value holds those of the macros that it uses, and the arguments of the
  configurables that it calls. It may not hold itself.
  """
  arguments = collections.defaultdict(list)
  for key in filter(lambda key: '.' in key, values):
    scope, _, selector = key.rpartition('.')[0].rpartition('/')
    arguments[selector.split('.')[-1]].append((key, scope, selector))

  def needs(reference: Reference, scope: str) -> list[tuple[str, str]]:
    """The keys that gin evaluates for a reference, each with its scope."""
    if reference.sigil == '%':
      return [(reference.name, reference.name)] * (reference.name in values)
    own, _, name = reference.name.rpartition('/')
    scope = own or scope
    found = arguments[name.split('.')[-1]] if reference.called else []
    # Of the bindings of one argument, that of the innermost scope counts.
    chosen = {
      key.rpartition('.')[2]: (key, scope)
      for key, within, selector in sorted(found, key=lambda x: len(x[1]))
      if not within or f'{scope}/'.startswith(f'{within}/')
      if f'.{name}'.endswith(f'.{selector}')
      or f'.{selector}'.endswith(f'.{name}')
    }
    return list(chosen.values())

  def walk(
    value: Any, scope: str, path: list[Any], depth: int
  ) -> Iterator[Any]:
    """Yields once for each part of a value, to which the keys `path` lead."""
    if depth > MAX_DEPTH:
      raise ValueError(
        f'The gin value of {path[0][0]} nests more than {MAX_DEPTH} brackets '
        'and references deep. Flatten it.'
      )
    yield
    if isinstance(value, Reference):
      for step in needs(value, scope):
        if step in path:
          loop = [key for key, _ in (*path[path.index(step) :], step)]
          raise ValueError(
            f'A gin value is defined by itself: {" uses ".join(loop)}. Give '
            f'{step[0]} a value that does not.'
          )
        yield from walk(values[step[0]], step[1], [*path, step], depth + 1)
    elif isinstance(value, dict | list | tuple):
      for item in (*value, *value.values()) if type(value) is dict else value:
        yield from walk(item, scope, path, depth + 1)

  for key, value in values.items():
    scope = key.rpartition('/')[0] if '.' in key else key
    parts = walk(value, scope, [(key, scope)], 0)
    if any(True for _ in itertools.islice(parts, MAX_PARTS, None)):
      raise ValueError(
        f'The gin value of {key} has more than {MAX_PARTS:,} parts once its '
        'macros and calls are written out. Use a smaller one.'
      )


def settings(text: str) -> dict[str, Any]:
  """The arguments that `text` binds, with macros replaced by their values."""
  values = bindings(text)
  require_finite(values)

  def expand(value: Any) -> Any:
    if isinstance(value, Reference):
      is_macro = value.sigil == '%' and value.name in values
      return expand(values[value.name]) if is_macro else value
    if isinstance(value, dict):
      return {key: expand(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
      return tuple(map(expand, value))
    return value

  return {key: expand(value) for key, value in values.items() if '.' in key}


def macros(text: str) -> list[str]:
  """The name of each `%macro` that `text` uses."""
  reader = _Unresolved()
  statements(text, reader)
  return reader.macros


def as_text(values: Mapping[str, Any], modules: Iterable[str] = ()) -> str:
  """The inverse of `settings`, with imports of `modules`."""
  lines = [f'import {module}' for module in modules]
  lines += [f'{key} = {value!r}' for key, value in values.items()]
  return '\n'.join(lines) + '\n'


def imported(text: str) -> list[str]:
  """The modules that `text` imports."""
  kind = config_parser.ImportStatement
  return [s.module for s in statements(text) if isinstance(s, kind)]


def model_reference(text: str) -> Reference:
  """Returns the `@name` that gin `text` binds to `train.model`."""
  values = settings(text)
  key = next((k for k in values if f'.{k}'.endswith(f'.{MODEL}')), None)
  if key is None or values[key] is None:
    raise ValueError('The config does not bind train.model.')
  value = values[key]
  if not isinstance(value, Reference) or value.called or value.sigil != '@':
    raise ValueError(f'train.model must be like @DecoderLM, not {value!r}.')
  return value
