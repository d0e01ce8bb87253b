"""The commands that score a model: `eval`, `attribute` and `bleu`."""

import json
import math
from typing import Any

import click

from jaxlm.cli import options


@click.command('eval')
@click.option('--text', required=True, metavar='FILE', help='A UTF-8 text.')
@options.source
@options.max_len
@options.precision
@options.mesh
def evaluate(text: str, **loading: Any) -> None:
  """Print a model's loss on a text, as JSON."""
  from jaxlm import data

  contents = data.read_text(text)
  [scores] = options.language_model(loading).score([contents])
  if not len(scores):
    raise ValueError(f'{text} is too short to score.')
  nats = -float(scores.sum(dtype=float))
  results = {
    'tokens': len(scores),
    'loss': nats / len(scores),
    'perplexity': math.exp(nats / len(scores)),
    'bits_per_byte': nats / math.log(2) / len(contents.encode()),
  }
  click.echo(json.dumps(results))


@click.command()
@click.option('--text', required=True, metavar='FILE', help='A UTF-8 text.')
@click.option(
  '--code',
  'codes',
  multiple=True,
  metavar='TOKEN',
  help="A code to rank; by default, all of the model's.",
)
@options.source
@options.max_len
@options.precision
@options.mesh
def attribute(text: str, codes: tuple[str, ...], **loading: Any) -> None:
  """Rank control codes by how well they explain a text, as JSON lines."""
  from jaxlm import data

  contents = data.read_text(text)
  for row in options.language_model(loading).attribute(contents, codes or None):
    click.echo(json.dumps(row._asdict(), ensure_ascii=False))


@click.command()
@click.option(
  '--data', 'name', required=True, metavar='NAME', help='Pairs of texts.'
)
@click.option('--split', default='train', help="Such as 'train[99%:]'.")
@click.option(
  '--fields',
  nargs=2,
  default=('source', 'target'),
  help='Of the source and the reference.',
)
@click.option('--beams', default=4, type=options.beams, metavar='N')
@click.option('--length-penalty', default=1.0, help='As in `jaxlm sample`.')
@click.option(
  '--truncate', is_flag=True, help='Cut the end off a source that is too long.'
)
@options.source
@options.max_len
@options.precision
@options.mesh
def bleu(
  name: str,
  split: str,
  fields: tuple[str, str],
  beams: int,
  length_penalty: float,
  truncate: bool,
  **loading: Any,
) -> None:
  """Translate with beam search, and print sacrebleu's score as JSON."""
  from jaxlm import data, translation

  sources, references = (list(data.Source(name, split, f)) for f in fields)
  lm = options.language_model(loading)
  score = translation.bleu(
    lm, sources, references, beams, length_penalty, truncate
  )
  click.echo(json.dumps(score))
