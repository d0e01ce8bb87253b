"""`jaxlm chat`."""

import json
import sys
from typing import Any

import click

from jaxlm.cli import options


def _as_object(_: Any, __: Any, text: str) -> dict[str, Any]:
  try:
    return {**json.loads(text)}
  except (ValueError, TypeError):
    raise click.BadParameter(f'{text!r} is not a JSON object.') from None


@click.command()
@click.option('--system', metavar='TEXT', help='The system message.')
@click.option(
  '--template-arguments',
  default='{}',
  callback=_as_object,
  metavar='JSON',
  help='For the chat template, such as \'{"enable_thinking": false}\'.',
)
@click.option(
  '--max-new-tokens',
  default=1000,
  type=click.IntRange(1),
  metavar='N',
  help='In one reply.',
)
@options.sampling
@options.source
@options.max_len
@options.precision
@options.mesh
def chat(
  system: str | None, template_arguments: dict[str, Any], **settings: Any
) -> None:
  """Talk to a model that has a chat template, a line for each turn.

  Ctrl-C cuts a reply short, and Ctrl-D ends the conversation.
  """
  from jaxlm.decoding import PrefixCache

  lm, cache = options.language_model(settings), PrefixCache()
  messages = [] if system is None else [{'role': 'system', 'content': system}]

  def prompt(line: str) -> str:
    asked = [*messages, {'role': 'user', 'content': line}]
    return lm.chat_prompt(asked, template_arguments=template_arguments)

  prompt('')  # So that a model without a template fails before any typing.
  while (line := _read_line()) is not None:
    if not line:
      continue
    pieces = []
    try:
      for piece in lm.stream(prompt(line), prefix_cache=cache, **settings):
        pieces.append(piece)
        print(piece, end='', flush=True)
    except KeyboardInterrupt:
      pass
    print(flush=True)
    messages.append({'role': 'user', 'content': line})
    messages.append({'role': 'assistant', 'content': ''.join(pieces)})


def _read_line() -> str | None:
  """The next line without the spaces around it, or None after the last."""
  if sys.stdin.isatty():
    click.echo('> ', nl=False, err=True)
  line = sys.stdin.readline()
  return line.removeprefix('\ufeff').strip() if line else None
