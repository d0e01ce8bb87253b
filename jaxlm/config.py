"""Gin: registering, parsing, checking and replaying configurations."""

import contextlib
import contextvars
import difflib
import functools
import importlib.util
import os
import pathlib
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import gin
from gin import config_parser

T = TypeVar('T')
MODEL = 'train.model'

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


_vocab_size = contextvars.ContextVar[int | None]('vocab_size', default=None)


@configurable
def tokenizer_vocab_size() -> int:
  """For gin files: the size of the tokenizer that the model is built for."""
  if (size := _vocab_size.get()) is None:
    raise ValueError(
      '@tokenizer_vocab_size() has a value only in `train` with text inputs. '
      'Bind the size itself, or give `plan` a --vocab-size.'
    )
  return size


def with_vocab_size(
  model_fn: Callable[..., T], size: int | None
) -> Callable[..., T]:
  """`model_fn`, during which `@tokenizer_vocab_size()` is `size`."""

  def build(mode: str) -> T:
    token = _vocab_size.set(size)
    try:
      return model_fn(mode=mode)
    finally:
      _vocab_size.reset(token)

  return build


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


def _statements(text: str, reader: _Unresolved | None = None) -> list[Any]:
  """Reads gin's syntax without importing or calling anything."""
  try:
    return list(config_parser.ConfigParser(text, reader or _Unresolved()))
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


def settings(text: str) -> dict[str, Any]:
  """The arguments that `text` binds, with macros replaced by their values."""
  values = bindings(text)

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


def parse(files: Iterable[str], overrides: Sequence[str] = ()) -> None:
  """Parses files, then single bindings. A bare name may be a shipped file."""
  for file in files:
    _parse_file(file, ())
  for override in overrides:
    _parse_text(override, f'-p {override!r}', ())
  used = _macros(gin.config_str())
  for override in overrides:
    for name in bindings(override):
      if '.' not in name and name not in used:
        raise ValueError(f'-p {override!r}: nothing uses a macro %{name}.')


def _parse_file(name: str, parents: tuple[pathlib.Path, ...]) -> None:
  folders = [*(p.parent for p in parents[-1:]), pathlib.Path(), SHIPPED]
  paths = (folder / os.path.expanduser(name) for folder in folders)
  found = [path.resolve() for path in paths if path.is_file()]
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
  """Follows includes itself, so that they are found beside their file."""
  try:
    text = source if isinstance(source, str) else source.decode('utf-8-sig')
    lines = re.split(r'\r\n?|\n', text)
    statements = _statements('\n'.join(lines))
  except (SyntaxError, UnicodeError) as error:
    cause = ' '.join(str(error).split())
    if 'malformed node' in cause:
      cause = (
        'a string needs quotes that the shell keeps, and a reference an @.'
      )
    raise ValueError(f'{origin} is not valid gin: {cause}') from None

  def feed(start: int, end: int | None) -> None:
    try:
      gin.parse_config('\n' * start + '\n'.join(lines[start:end]))
    except (ValueError, KeyError, ImportError) as error:
      line = re.search(r'bindings string line (\d+)', str(error))
      where = f'{origin}, line {line[1]}' if line and parents else origin
      raise ValueError(f'{where}: {str(error).splitlines()[0]}') from None

  start = 0
  for statement in statements:
    if isinstance(statement, config_parser.IncludeStatement):
      feed(start, statement.location.line_num - 1)
      _parse_file(statement.filename, parents)
      start = statement.location.line_num
  feed(start, None)


def is_bound(key: str) -> bool:
  try:
    gin.query_parameter(key)
  except ValueError:
    return False
  return True


def _macros(text: str) -> list[str]:
  reader = _Unresolved()
  _statements(text, reader)
  return reader.macros


def require_macros() -> None:
  """Names any `%macro` that has no value, which gin's own error does not."""
  for name in _macros(gin.config_str()):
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
    if key not in used and (unknown := min(set(scope) - scopes, default='')):
      close = difflib.get_close_matches(unknown, scopes, n=1)
      raise ValueError(
        f'The binding {key} has no effect: nothing is in scope {unknown!r}.'
        + (f' Did you mean {close[0]!r}?' if close else '')
      )
    if name not in read:
      unused.append(key)
  return unused


def require_used(overrides: Iterable[str]) -> None:
  """Raises for a binding that nothing has read."""
  read = [key.split('/') for key in bindings(gin.operative_config_str())]
  for override in overrides:
    for *scope, name in (key.split('/') for key in bindings(override)):
      if not any(
        f'.{used}'.endswith(f'.{name}') or f'.{name}'.endswith(f'.{used}')
        for *within, used in read
        if within[: len(scope)] == scope and ('.' in used) == ('.' in name)
      ):
        raise ValueError(f'{override!r} has no effect on this model.')


def as_text(values: Mapping[str, Any], modules: Iterable[str] = ()) -> str:
  """The inverse of `settings`, with imports of `modules`."""
  lines = [f'import {module}' for module in modules]
  lines += [f'{key} = {value!r}' for key, value in values.items()]
  return '\n'.join(lines) + '\n'


def imported(text: str) -> list[str]:
  """The modules that `text` imports."""
  kind = config_parser.ImportStatement
  return [s.module for s in _statements(text) if isinstance(s, kind)]


def snapshot(overlay: str = '') -> str:
  """The operative config, with any bindings that have not been read so far."""
  texts = gin.config_str(), gin.operative_config_str(), overlay
  with isolated():
    for text in texts:
      gin.parse_config(text)
    return gin.config_str()


def overlaid_model(text: str) -> Callable[..., Any]:
  """The model of `text`, whose bindings hold only while it is being built."""

  def build(mode: str) -> Any:
    saved = gin.config._CONFIG
    gin.config._CONFIG = {key: dict(values) for key, values in saved.items()}
    try:
      with gin.unlock_config():
        gin.parse_config(text)
      return model(mode=mode)
    finally:
      gin.config._CONFIG = saved

  model = bound_model(text)
  return functools.wraps(model)(build)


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


def model_reference(text: str) -> Reference:
  values = settings(text)
  key = next((k for k in values if f'.{k}'.endswith(f'.{MODEL}')), None)
  if key is None or values[key] is None:
    raise ValueError('The config does not bind train.model.')
  value = values[key]
  if not isinstance(value, Reference) or value.called or value.sigil != '@':
    raise ValueError(f'train.model must be like @DecoderLM, not {value!r}.')
  return value


def bound_model(text: str) -> Any:
  """What `train.model` is in `text`, which must have been parsed."""
  return gin.get_configurable(model_reference(text).name)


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
