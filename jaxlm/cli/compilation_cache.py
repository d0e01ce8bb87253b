"""The commands' use of JAX's persistent compilation cache."""

import glob
import os
import pathlib
import re
import warnings
from typing import Any

import click

_FOLDER = 'JAX_COMPILATION_CACHE_DIR'
_UNREADABLE = r"Error reading persistent compilation cache entry for '(.+?)':"


def turn_on() -> None:
  """Gives JAX a cache, unless the user has chosen one. Call it before JAX."""
  os.environ.setdefault('JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS', '0')
  if _FOLDER not in os.environ:
    home = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
    os.environ[_FOLDER] = f'{home}/jaxlm'
    click.get_current_context().meta[__name__] = True


def drop_default() -> None:
  """Undoes `turn_on`, before JAX is imported, for a run on several hosts.

  Only host 0 writes to a cache. With a home folder on each host it alone would
  later skip a compilation, and the others would wait for its autotuning.
  """
  if click.get_current_context().meta.get(__name__):
    del os.environ[_FOLDER]


def replace_damaged_entries() -> None:
  """Deletes a program's entries when JAX warns that it cannot read one.

  A kill or a full disk can truncate an entry, and JAX never overwrites one. It
  compiles the program next, and so writes the entry anew.
  """
  show = warnings.showwarning

  def delete_or_show(message: Any, *details: Any) -> None:
    found = re.match(_UNREADABLE, str(message))
    if not (found and _delete(found[1])):
      show(message, *details)

  warnings.showwarning = delete_or_show  # type: ignore[assignment]


def _delete(program: str) -> bool:
  """The warning gives no more of an entry's key than the program's name."""
  folder = pathlib.Path(os.environ.get(_FOLDER, ''))
  entries = list(folder.glob(f'{glob.escape(program)}-*-cache'))
  try:
    for entry in entries:
      entry.unlink(missing_ok=True)
  except OSError:
    return False
  return bool(entries)
