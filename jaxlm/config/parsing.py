"""Parsing into the active gin config, and checks of what it holds."""

import difflib
import functools
import importlib.util
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gin
from gin import config_parser

from jaxlm.config import syntax, tables
from jaxlm.config.syntax import bindings

_PACKAGE = pathlib.Path(__file__).parents[1]
# A wheel has the files inside the package; a checkout has them beside it.
SHIPPED = next(
  (d for d in (_PACKAGE / 'configs', _PACKAGE.parent / 'gin') if d.is_dir()),
  _PACKAGE,
)


def parse(files: Iterable[str], overrides: Sequence[str] = ()) -> None:
  """Parses files, then single bindings. A bare name may be a shipped file."""
  for file in files:
    _parse_file(file, ())
  for override in overrides:
    _parse_text(override, f'-p {override!r}', ())
  written = gin.config_str()
  syntax.require_finite(bindings(written))
  used = syntax.macros(written)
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
    statements = syntax.statements('\n'.join(lines))
  except (SyntaxError, UnicodeError) as error:
    cause = ' '.join(str(error).split())
    if 'malformed node' in cause:
      cause = (
        'a string needs quotes that the shell keeps, and a reference an @.'
      )
    raise ValueError(f'{origin} is not valid gin: {cause}') from None

  # Gin cannot even print a value that nests too deeply.
  syntax.require_finite(bindings('\n'.join(lines)))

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
  """Whether the active config binds a key, such as 'train.steps' or '%size'."""
  try:
    gin.query_parameter(key)
  except ValueError:
    return False
  return True


def bound_arguments(f: Callable[..., Any]) -> set[str]:
  """The arguments of `f` that gin binds; none if it is no configurable."""
  try:
    return set(gin.get_bindings(f, resolve_references=False))
  except ValueError:
    return set()


def require_macros() -> None:
  """Raises for a `%macro` that is undefined or circular, and names it."""
  written = gin.config_str()
  syntax.require_finite(bindings(written))
  for name in syntax.macros(written):
    if not is_bound(f'%{name}') and not is_bound(name):
      raise ValueError(f'The gin macro %{name} is used but never defined.')


def unused_bindings() -> list[str]:
  """Returns the keys that nothing has read. Raises for an unknown scope."""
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
  """Raises if nothing has read one of these command-line bindings."""
  read = [key.split('/') for key in bindings(gin.operative_config_str())]
  for override in overrides:
    for *scope, name in (key.split('/') for key in bindings(override)):
      if not any(
        f'.{used}'.endswith(f'.{name}') or f'.{name}'.endswith(f'.{used}')
        for *within, used in read
        if within[: len(scope)] == scope and ('.' in used) == ('.' in name)
      ):
        raise ValueError(f'{override!r} has no effect on this model.')


def snapshot(overlay: str = '') -> str:
  """The operative config, with any bindings that have not been read so far."""
  texts = gin.config_str(), gin.operative_config_str(), overlay
  with tables.isolated():
    for text in texts:
      gin.parse_config(text)
    return gin.config_str()


def overlaid_model(text: str) -> Callable[..., Any]:
  """Returns the model function of gin `text`, with bindings of its own."""

  def build(mode: str) -> Any:
    with tables.using(tables.branch()):
      gin.parse_config(text)
      return model(mode=mode)

  model = bound_model(text)
  return functools.wraps(model)(build)


def bound_model(text: str) -> Any:
  """Returns the function that parsed gin `text` binds to `train.model`."""
  return gin.get_configurable(syntax.model_reference(text).name)


def replay(text: str, imports: Iterable[str] = ()) -> None:
  """Parses a stored config, which may import only jaxlm and `imports`."""
  allowed = ['jaxlm', *imports]
  for statement in syntax.statements(text):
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
  syntax.require_finite(bindings(text))
  for name in imports:
    importlib.import_module(name)
  # Bindings for training need not resolve in order to build the model.
  gin.parse_config(text, skip_unknown=True)
