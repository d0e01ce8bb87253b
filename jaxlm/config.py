"""Gin: registering, parsing, checking and replaying configurations."""

import contextlib
import difflib
import importlib.util
import pathlib
import re
import tokenize
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import gin
from gin import config_parser

T = TypeVar('T')

_PACKAGE = pathlib.Path(__file__).parent
# A wheel has the files inside the package; a checkout has them beside it.
SHIPPED = next(
  (d for d in (_PACKAGE / 'configs', _PACKAGE.parent / 'gin') if d.is_dir()),
  _PACKAGE,
)
# Where Trax has these, which is how its gin files name them.
_GIN_MODULES = {
  'jaxlm.training.lr_schedules': 'jaxlm.supervised.lr_schedules',
  'jaxlm.training.tasks': 'jaxlm.supervised.training',
  'jaxlm.training.trainer_lib': 'jaxlm.supervised.trainer_lib',
}


def configurable(target: T) -> T:
  """Registers a function or class with gin under its public module."""
  module = target.__module__
  public = _GIN_MODULES.get(module, '.'.join(module.split('.')[:2]))
  return gin.configurable(module=public)(target)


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


def _statements(text: str) -> list[Any]:
  """Reads gin's syntax without importing or calling anything."""
  try:
    return list(config_parser.ConfigParser(text, _Unresolved()))
  except tokenize.TokenError as error:
    message, (line, _) = error.args
    raise SyntaxError(f'{message}, on line {line}') from None


def bindings(text: str) -> dict[str, Any]:
  """The values that `text` binds, by 'scope/name.argument' or macro name."""
  return {
    '/'.join(filter(None, (s.scope, s.selector)))
    + (f'.{s.arg_name}' if s.arg_name else ''): s.value
    for s in _statements(text)
    if isinstance(s, config_parser.BindingStatement)
  }


def parse(files: Iterable[str], overrides: Iterable[str] = ()) -> None:
  """Parses files, then single bindings. A bare name may be a shipped file."""
  for file in files:
    _parse_file(file, ())
  for override in overrides:
    _parse_text(override, f'-p {override!r}', ())


def _parse_file(name: str, parents: tuple[pathlib.Path, ...]) -> None:
  folders = [*(p.parent for p in parents[-1:]), pathlib.Path(), SHIPPED]
  found = [(f / name).resolve() for f in folders if (f / name).is_file()]
  # A file may include the shipped one of its own name.
  path = next((p for p in found if p not in parents), None)
  if path is None:
    shipped = ', '.join(sorted(p.name for p in SHIPPED.glob('*.gin')))
    raise FileNotFoundError(
      f'{name} includes itself.'
      if found
      else f'There is no gin file {name}. jaxlm ships {shipped}.'
    )
  _parse_text(path.read_bytes(), str(path), (*parents, path))


def _parse_text(
  source: str | bytes, origin: str, parents: tuple[pathlib.Path, ...]
) -> None:
  """Feeds gin a statement at a time, so that an error can name its line."""
  try:
    text = source if isinstance(source, str) else source.decode('utf-8-sig')
    lines = re.split(r'\r\n?|\n', text)
    statements = _statements('\n'.join(lines))
  except (SyntaxError, UnicodeError) as error:
    raise ValueError(f'{origin} is not valid gin: {error}') from None
  # A block's bindings are parsed with its header.
  heads = [
    s for s in statements if not lines[s.location.line_num - 1][:1].isspace()
  ]
  starts = [s.location.line_num - 1 for s in heads]
  for statement, start, end in zip(
    heads, starts, [*starts[1:], None], strict=False
  ):
    if isinstance(statement, config_parser.IncludeStatement):
      _parse_file(statement.filename, parents)
      continue
    try:
      gin.parse_config('\n'.join(lines[start:end]))
    except (ValueError, KeyError, ImportError) as error:
      cause = str(error).splitlines()[0]
      where = f'{origin}, line {start + 1}' if parents else origin
      raise ValueError(f'{where}: {cause}') from None


def is_bound(key: str) -> bool:
  try:
    gin.query_parameter(key)
  except ValueError:
    return False
  return True


def require_macros() -> None:
  """Names any `%macro` that has no value, which gin's own error does not."""
  reader = _Unresolved()
  list(config_parser.ConfigParser(gin.config_str(), reader))
  for name in reader.macros:
    if not is_bound(f'%{name}') and not is_bound(name):
      raise ValueError(f'The gin macro %{name} is used but never defined.')


def unused_bindings() -> list[str]:
  """Bindings that nothing has read. One in an unknown scope is an error."""
  written = gin.config_str()
  used = bindings(gin.operative_config_str())
  # Gin records a scoped call under the caller's whole scope.
  references = re.findall(r'@([\w./]+)', written)
  scopes = {s for name in (*used, *references) for s in name.split('/')[:-1]}
  read = {key.split('/')[-1] for key in used}
  unused = []
  for key in bindings(written):
    *scope, name = key.split('/')
    for unknown in sorted(set(scope) - scopes) if key not in used else ():
      close = difflib.get_close_matches(unknown, scopes, n=1)
      raise ValueError(
        f'The binding {key} has no effect: nothing is in scope {unknown!r}.'
        + (f' Did you mean {close[0]!r}?' if close else '')
      )
    if name not in read:
      unused.append(key)
  return unused


def snapshot() -> str:
  """The operative config, with any bindings that have not been read so far."""
  written, operative = gin.config_str(), gin.operative_config_str()
  with isolated():
    gin.parse_config(written)
    gin.parse_config(operative)
    return gin.config_str()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
  """Runs a block under an empty config, and then puts the caller's back."""
  # Gin has no public way to save bindings that are Python objects.
  names = ('_CONFIG', '_OPERATIVE_CONFIG', '_IMPORTS', '_SINGLETONS')
  saved = {name: getattr(gin.config, name) for name in names}
  try:
    for name, table in saved.items():
      setattr(gin.config, name, type(table)())
    with gin.unlock_config(), gin.config_scope(None):
      yield
  finally:
    for name, table in saved.items():
      setattr(gin.config, name, table)


def bound_model(text: str) -> Any:
  """What `train.model` is in `text`, which must have been parsed."""
  values = bindings(text)
  key = next((k for k in values if f'.{k}'.endswith('.train.model')), None)
  if key is None:
    raise ValueError('The config does not bind train.model.')
  value = values[key]
  while isinstance(value, Reference) and value.sigil == '%':
    value = values.get(value.name)
  if not isinstance(value, Reference):
    raise ValueError(f'train.model must be like @DecoderLM, not {value!r}.')
  function = gin.get_configurable(value.name)
  return function() if value.called else function


def replay(text: str, imports: Iterable[str] = ()) -> None:
  """Parses a stored config, which may import only jaxlm and `imports`."""
  allowed = ['jaxlm', *imports]
  for statement in _statements(text):
    if isinstance(statement, config_parser.IncludeStatement):
      raise ValueError('A stored config may not include other files.')
    if isinstance(statement, config_parser.ImportStatement) and not any(
      f'{statement.module}.'.startswith(f'{name}.') for name in allowed
    ):
      raise ValueError(
        f'The stored config imports {statement.module}, which would run its '
        f"code. If you trust it, pass imports=['{statement.module}'] or "
        f'--import {statement.module}.'
      )
  for name in imports:
    importlib.import_module(name)
  # Bindings for training need not resolve in order to build the model.
  gin.parse_config(text, skip_unknown=True)
