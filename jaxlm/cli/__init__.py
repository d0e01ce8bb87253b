"""The `jaxlm` command. Imports wait for a subcommand, so that help is quick."""

import gc
import logging
import os
import re
import sys
import warnings
from typing import Any

import click

from jaxlm.cli import (
  chat_command,
  compilation_cache,
  converting,
  data_commands,
  eval_command,
  experiments,
  sample_command,
)

_USER_ERRORS = (
  ValueError,
  OSError,
  EOFError,
  ImportError,
  SyntaxError,
  FloatingPointError,
)


class _Commands(click.Group):
  def invoke(self, ctx: click.Context) -> Any:
    try:
      return super().invoke(ctx)
    except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
      raise
    except Exception as error:
      if ctx.params['debug']:
        raise
      # Gin appends every configurable that was on the stack.
      message = str(error).split('\n  In call to configurable')[0]
      if not isinstance(error, _USER_ERRORS):
        kind = type(error).__name__
        message = f'{kind}: {message} (`jaxlm --debug ...` shows where.)'
      raise click.ClickException(message) from None


@click.group(
  cls=_Commands,
  commands=[
    experiments.train,
    experiments.plan,
    experiments.check,
    sample_command.sample,
    chat_command.chat,
    eval_command.evaluate,
    eval_command.attribute,
    eval_command.bleu,
    converting.convert,
    converting.export_model,
    converting.tokenizer,
    data_commands.data,
  ],
  context_settings={
    'help_option_names': ['-h', '--help'],
    'show_default': True,
  },
)
@click.version_option(package_name='jaxlm')
@click.option('--debug', is_flag=True, help='Show tracebacks.')
def main(debug: bool) -> None:
  """Train, import, sample from and export language models.

  A SOURCE is a run folder, another framework's checkpoint, or a Hugging Face id
  such as openai-community/gpt2.
  """
  compilation_cache.turn_on()
  # So that a config can import the user's own module; last, to shadow nothing.
  sys.path.append(os.getcwd())


def run(arguments: list[str] | None = None) -> None:
  """The entry point of a process."""
  # XLA's CPU backend maps its scratch memory anew at each step. With huge pages
  # that costs next to nothing, but glibc reads the setting only at start-up.
  is_tuned = sys.platform != 'linux' or 'GLIBC_TUNABLES' in os.environ
  if not is_tuned and _is_the_whole_program():
    os.environ['GLIBC_TUNABLES'] = 'glibc.malloc.hugetlb=1'
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
  # Importing and tracing make many objects and little garbage.
  gc.set_threshold(200_000)
  # When one of Orbax's reads fails, the others each leave a traceback in these.
  logging.getLogger('asyncio').setLevel(logging.CRITICAL)
  sys.unraisablehook = _report_unraisable
  warnings.formatwarning = lambda message, *_, **__: f'Warning: {message}\n'
  compilation_cache.replace_damaged_entries()
  try:
    main(arguments)
  except SystemExit as end:
    jax = sys.modules.get('jax')
    if end.code and jax and jax.distributed.is_initialized():
      from jaxlm import hosts

      hosts.abort()
    raise


def _is_the_whole_program() -> bool:
  """Whether Python was started on jaxlm, and not on a script or a debugger.

  Only then does starting it again repeat nothing.
  """
  words = (w for w in sys.orig_argv[1:] if not re.fullmatch('-[a-zA-Z]', w))
  return os.path.basename(next(words, '')) in ('jaxlm', 'jaxlm.trainer')


def _report_unraisable(event: Any) -> None:
  if str(event.exc_value) != 'Event loop is closed':
    sys.__unraisablehook__(event)
