"""`jaxlm sample` and `jaxlm eval`."""

import json
import math
from typing import Any

import click

from jaxlm.cli import options

_SAMPLING = (
  'temperature',
  'top_k',
  'top_p',
  'repetition_penalty',
  'logprobs',
  'seed',
)
_TYPED = click.core.ParameterSource.COMMANDLINE


@click.command()
@click.option(
  '--prompt',
  default='',
  help="The text to continue, or a two-input model's source. "
  "For a model without a tokenizer, ids such as '3 7 5'.",
)
@click.option(
  '--max-new-tokens',
  default=200,
  type=click.IntRange(0),
  metavar='N',
  help='It may exceed the context.',
)
@click.option('--temperature', default=1.0, help='0 is greedy.')
@click.option(
  '--top-k', default=0, help='Keep the k likeliest tokens; 0 keeps all.'
)
@click.option(
  '--top-p', default=1.0, help='Keep the fewest tokens with this probability.'
)
@click.option(
  '--repetition-penalty',
  default=1.0,
  help='Above 1, discourages earlier tokens.',
)
@click.option(
  '--stop', multiple=True, metavar='TEXT', help='End before this text.'
)
@click.option(
  '--ban', multiple=True, type=int, metavar='ID', help='Never sample this id.'
)
@click.option(
  '--logprobs',
  type=click.IntRange(0),
  metavar='K',
  help='Print a line of JSON for each token, with its log-probability and the '
  'K likeliest ids.',
)
@click.option(
  '--beams',
  type=click.IntRange(1),
  metavar='N',
  help='Print the best continuation that a beam search of this width finds.',
)
@click.option(
  '--length-penalty',
  default=1.0,
  help='Beams rank by log-probability over length to this power.',
)
@click.option('--seed', default=0, help='The same one gives the same sample.')
@options.source
@options.precision
@options.mesh
def sample(prompt: str, **settings: Any) -> None:
  """Stream the prompt and its continuation."""
  n_beams = settings.pop('beams')
  for name in _SAMPLING if n_beams else ['length_penalty']:
    del settings[name]
    if click.get_current_context().get_parameter_source(name) is _TYPED:
      flag, word = name.replace('_', '-'), 'with' if n_beams else 'without'
      raise click.UsageError(f'--{flag} has no effect {word} --beams.')
  lm = (options.language_model if n_beams else options.load)(settings)
  given, stop = prompt if lm.takes_text else _ids(prompt), settings['stop']
  stop = stop if lm.takes_text else [i for text in stop for i in _ids(text)]
  settings['stop'] = [*stop, *lm.end_tokens]

  if n_beams:
    pieces = [lm.beam_search([given], n_beams, **settings)[0][0].output]
  else:
    pieces = lm.stream(given, **settings)
  if settings.get('logprobs') is not None:
    for token in (token for piece in pieces for token in piece.tokens):
      text = lm.tokenizer and lm.tokenizer.decode([token.id])
      fields = {'text': text, **token._asdict(), 'top': [*token.top.items()]}
      print(json.dumps(fields, ensure_ascii=False), flush=True)
    return
  shown = '' if lm.takes_source else prompt
  separator = ' ' * bool(shown)
  for piece in pieces:
    if not isinstance(piece, str):
      piece, separator = separator + ' '.join(map(str, piece)), ' '
    # The prompt waits for the first piece, so that an error prints nothing.
    print(shown + piece, end='', flush=True)
    shown = ''
  print(shown)


def _ids(text: str) -> list[int]:
  words = text.replace(',', ' ').split()
  if not all(map(str.isdecimal, words)):
    raise ValueError(
      f"This model has no tokenizer, so give ids such as '3 7 5', not {text!r}."
    )
  return list(map(int, words))


@click.command('eval')
@click.option('--text', required=True, metavar='FILE', help='A UTF-8 text.')
@options.source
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
@click.option('--beams', default=4, type=click.IntRange(1), metavar='N')
@click.option('--length-penalty', default=1.0, help='As in `jaxlm sample`.')
@options.source
@options.precision
@options.mesh
def bleu(
  name: str,
  split: str,
  fields: tuple[str, str],
  beams: int,
  length_penalty: float,
  **loading: Any,
) -> None:
  """Translate with beam search, and print sacrebleu's score as JSON."""
  from jaxlm import data, translation

  sources, references = (list(data.Source(name, split, f)) for f in fields)
  lm = options.language_model(loading)
  click.echo(
    json.dumps(translation.bleu(lm, sources, references, beams, length_penalty))
  )
