"""Errors that name a layer and the line of the user's that made it."""

import pathlib
import sys
import traceback

import gin

_LIBRARIES = tuple(
  f'{pathlib.Path(file).parents[up]}/'
  for file, up in ((__file__, 1), (gin.__file__, 0))
)


class LayerError(ValueError):
  """A failure inside a layer; the message says which, and on what inputs."""


def creation_site() -> str:
  """The innermost line on the stack that is neither jaxlm's nor gin's."""
  frame = sys._getframe()
  while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
    frame = frame.f_back
  return f'{frame.f_code.co_filename}:{frame.f_lineno}'


def failure_site(error: Exception, method: str) -> str:
  """Where in a method of the user's own an error arose, if it did."""
  for frame in traceback.extract_tb(error.__traceback__):
    if frame.name == method and not frame.filename.startswith(_LIBRARIES):
      return f' ({frame.filename}:{frame.lineno})'
  return ''
