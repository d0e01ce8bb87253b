"""`jaxlm data`."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import click

_BAR = 40


@click.group()
def data() -> None:
  """Look at data sets, and tokenise them.

  A SOURCE is a text, JSON, CSV, TSV, Parquet, Arrow or TFRecord file, which may
  be compressed; a glob; a folder that TFDS prepared or save_to_disk wrote;
  tfds:NAME; or hf:PATH[:SUBSET].
  """


def _source_options(command: Callable[..., None]) -> Callable[..., None]:
  for option in (
    click.option('--tokenizer', default='byte', metavar='FILE|FOLDER|ID'),
    click.option('--data-dir', help='Where TFDS or Hugging Face keeps data.'),
    click.option(
      '--lines', is_flag=True, help='Each line of text is a document.'
    ),
    click.option(
      '--separator',
      default='\n',
      show_default='a newline',
      help='Stands between fields.',
    ),
    click.option(
      '--field',
      'fields',
      multiple=True,
      default=['text'],
      help='Repeat it to join several.',
    ),
    click.option(
      '--split',
      default='train',
      help="Such as 'train[:10%]+test', of each source.",
    ),
  ):
    command = option(command)
  return click.argument('name', metavar='SOURCE...', nargs=-1, required=True)(
    command
  )


def _source(options: dict[str, Any]) -> Any:
  from jaxlm.data import Source

  names = inspect.signature(Source).parameters.keys() & options.keys()
  return Source(**{name: options.pop(name) for name in names})


@data.command()
@_source_options
@click.option('--json', 'as_json', is_flag=True, help='Print JSON.')
def stats(as_json: bool, **options: Any) -> None:
  """Count the documents, and their characters, bytes and tokens."""
  from jaxlm.data.corpora import preparing

  found = preparing.stats(_source(options), **options)
  if as_json:
    click.echo(json.dumps(found))
    return
  columns = 'total', 'min', 'mean', 'max'
  click.echo(f'{found.pop("documents"):,} documents')
  click.echo(' ' * 10 + ''.join(f'{column:>15}' for column in columns))
  for unit, row in found.items():
    click.echo(f'{unit:10}' + ''.join(f'{row[c]:15,.0f}' for c in columns))
  histogram = found['tokens']['histogram']
  click.echo('\nDocuments by tokens')
  for limit, count in histogram.items():
    bar = '#' * -(-_BAR * count // max(histogram.values()))
    click.echo(f'{f"<= {limit:,}":>16} {count:12,} {bar}')


@data.command()
@_source_options
@click.option(
  '--output', '-o', 'folder', required=True, metavar='FOLDER', help='A new one.'
)
@click.option(
  '--end-token',
  metavar='TEXT',
  help="Put after each document; by default the tokenizer's, if it has one.",
)
@click.option(
  '--format',
  default='tokens',
  type=click.Choice(['tokens', 'tfrecords']),
  help='`jaxlm train --data` reads the first.',
)
@click.option(
  '--control-code', metavar='TOKEN', help='To open each row, as in CTRL.'
)
@click.option('--length', type=int, help="Of a control code's TFRecords.")
def prepare(**options: Any) -> None:
  """Tokenise documents once, to train on."""
  from jaxlm.data.corpora import preparing

  manifest = preparing.prepare(_source(options), **options)
  click.echo(
    '{documents:,} documents, {tokens:,} tokens'.format(**manifest), err=True
  )
  click.echo(options['folder'])
