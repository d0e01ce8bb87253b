"""The commands that score a model: `eval`, `attribute` and `bleu`."""

import json
import math
from typing import Any

import click

from jaxlm.cli import options

_text = click.option(
  '--text',
  required=True,
  metavar='FILE',
  help='A text, or records such as JSON Lines; it may be compressed.',
)
_field = click.option(
  '--field',
  'fields',
  multiple=True,
  default=['text'],
  help='Of records; repeat it to join several.',
)


@click.command('eval')
@_text
@_field
@options.source
@options.max_len
@options.precision
@options.mesh
def evaluate(text: str, fields: tuple[str, ...], **loading: Any) -> None:
  """Print a model's loss on a text, or on each record alone, as JSON."""
  import numpy as np

  from jaxlm import data
  from jaxlm.decoding import checks

  documents = data.read_documents(text, fields)
  lm = options.language_model(loading)
  tokenizer = checks.required(lm.tokenizer)
  try:
    rows = [checks.encode(each, tokenizer) for each in documents]
  except ValueError as error:
    raise ValueError(f'{text}: {error}') from None
  n_bytes = sum(len(each.encode()) for each in documents)
  if not lm.has_start_token and not tokenizer.conventions.prefix:
    # Each document's first token has no score, so its bytes do not count.
    n_bytes -= sum(len(tokenizer.decode(ids[:1]).encode()) for ids in rows)
  scores = np.concatenate(lm.score(rows))
  if not len(scores) or n_bytes < 1:
    raise ValueError(f'{text} is too short to score.')
  nats = -float(scores.sum(dtype=float))
  results = {
    'tokens': len(scores),
    'loss': nats / len(scores),
    'perplexity': math.exp(nats / len(scores)),
    'bits_per_byte': nats / math.log(2) / n_bytes,
  }
  click.echo(json.dumps(results))


@click.command()
@_text
@_field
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
def attribute(
  text: str, fields: tuple[str, ...], codes: tuple[str, ...], **loading: Any
) -> None:
  """Rank control codes by how well they explain a text, as JSON lines."""
  from jaxlm import data

  contents = data.read_text(text, fields)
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
