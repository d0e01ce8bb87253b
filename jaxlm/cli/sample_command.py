"""`jaxlm sample`."""

import json
import pathlib
from typing import Any, NamedTuple

import click

from jaxlm.cli import options

_SAMPLING = 'temperature', 'top_k', 'top_p', 'repetition_penalty', 'logprobs'
# The options that count only with another, and those that count only without.
_WITH = {
  'beams': ['length_penalty'],
  'prompts': ['samples', 'batch_size'],
  'draft': ['draft_length'],
}
_WITHOUT = {
  'beams': [*_SAMPLING, 'seed', 'draft', 'prompts'],
  'prompts': ['prompt'],
}
_LIMIT, _OUTPUTS = 'max_new_tokens', ('continuation', 'new_tokens')
_MAX_RESULTS = 10**6  # That --samples may multiply a file's records to.
_TYPED = click.core.ParameterSource.COMMANDLINE


@click.command()
@click.option(
  '--prompt',
  default='',
  help="The text to continue, or a two-input model's source. "
  "For a model without a tokenizer, ids such as '3 7 5'.",
)
@click.option(
  '--prompts',
  type=click.Path(exists=True, dir_okay=False, path_type=pathlib.Path),
  metavar='FILE',
  help='A text with a prompt on each line, or records with a field '
  '"prompt". Prints JSON Lines.',
)
@click.option(
  '--samples',
  default=1,
  type=click.IntRange(1, _MAX_RESULTS),
  metavar='N',
  help='For each of those prompts.',
)
@click.option(
  '--batch-size',
  type=click.IntRange(1),
  metavar='N',
  help='How many of them run at once; by default 32 for each device.',
)
@click.option(
  '--max-new-tokens',
  default=200,
  type=click.IntRange(0),
  metavar='N',
  help='It may exceed the context.',
)
@click.option(
  '--truncate',
  is_flag=True,
  help='Keep the end of a prompt that is longer than the context, or the '
  'beginning of a source.',
)
@options.sampling
@click.option(
  '--stop',
  multiple=True,
  metavar='TEXT',
  help="End before this text, as well as at the model's end tokens.",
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
  type=options.beams,
  metavar='N',
  help='Print the best continuation that a beam search of this width finds.',
)
@click.option(
  '--length-penalty',
  default=1.0,
  help='Beams rank by log-probability over length to this power.',
)
@click.option(
  '--draft',
  metavar='SOURCE|lookup',
  help='Guess ahead with a cheaper model, or from repeats in the text. The '
  'result is the same, up to rounding.',
)
@click.option(
  '--draft-length',
  type=click.IntRange(1, 128),
  metavar='N',
  help='How many tokens to guess at a time.',
)
@options.source
@options.max_len
@options.precision
@options.mesh
def sample(**settings: Any) -> None:
  """Stream a prompt and its continuation, or continue a file of prompts."""
  _drop_unused(settings)
  requests = 'prompts' in settings and _read(
    settings.pop('prompts'), settings['samples']
  )
  if settings.get('draft', 'lookup') != 'lookup':
    shared = {k: settings.get(k) for k in ('dtype', 'quantize', 'mesh')}
    own = {'source': settings['draft'], 'imports': settings['imports']}
    settings['draft'] = options.language_model(shared | own)
  needs_ids = {'beams', 'draft', 'batch_size'} & settings.keys()
  lm = (options.language_model if needs_ids else options.load)(settings)
  stop = settings['stop']
  stop = stop if lm.takes_text else [i for text in stop for i in _ids(text)]
  settings['stop'] = stop or None
  if requests:
    _print_all(lm, requests, **settings)
  else:
    _print_one(lm, **settings)


def _drop_unused(settings: dict[str, Any]) -> None:
  """Removes the options that are unset or have no effect; raises if typed."""
  given = {name for name, value in settings.items() if value is not None}
  unused = [
    (name, f'{word} --{other}')
    for word, table in (('with', _WITHOUT), ('without', _WITH))
    for other, names in table.items()
    for name in names
    if (other in given) == (word == 'with')
  ]
  for name, reason in unused:
    if click.get_current_context().get_parameter_source(name) is _TYPED:
      flag = name.replace('_', '-')
      raise click.UsageError(f'--{flag} has no effect {reason}.')
  kept = given - {name for name, _ in unused}
  for name in settings.keys() - kept:
    del settings[name]


class _Request(NamedTuple):
  fields: dict[str, Any]  # To be printed again.
  prompt: Any  # Text or ids.
  max_new_tokens: int | None
  place: str


def _read(path: pathlib.Path, samples: int) -> list[_Request]:
  from jaxlm.data.sources import shards

  requests = []
  shard = shards.of_file(path, lines=True, keep_empty=True)
  for fields, place, *_ in shard.read(0):
    if fields.keys() == {'text'}:
      fields = {'prompt': fields['text']}
    known = {key.lower(): value for key, value in fields.items()}
    prompt = known.get('prompt', known.get('text'))
    n: Any = known.get(_LIMIT)
    if isinstance(n, str) and (n.isdecimal() or not n):  # A cell of CSV.
      n = int(n) if n else None
    is_ids = isinstance(prompt, list) and all(type(i) is int for i in prompt)
    if not (is_ids or isinstance(prompt, str)):
      raise ValueError(f'{place}, has no "prompt" that is a text or ids.')
    if n is not None and not (
      type(n) in (int, float) and n >= 0 and n % 1 == 0
    ):
      raise ValueError(f'{place}: "{_LIMIT}" must be a count, not {n!r}.')
    if taken := known.keys() & {*_SAMPLING, 'seed', 'stop', 'ban', *_OUTPUTS}:
      raise ValueError(
        f'{place}, has "{min(taken)}", which is an option or a result of the '
        'command. Rename or remove it.'
      )
    requests.append(_Request(fields, prompt, n, place))
  if not requests:
    raise ValueError(f'{path} has no prompts.')
  if samples > 1 and samples * len(requests) > _MAX_RESULTS:
    raise ValueError(
      f'--samples {samples} of {len(requests):,} prompts is more than '
      f'{_MAX_RESULTS:,} results. Take fewer, in several runs with other seeds.'
    )
  return requests


def _print_all(
  lm: Any,
  requests: list[_Request],
  samples: int,
  max_new_tokens: int,
  **settings: Any,
) -> None:
  from jaxlm.decoding import checks

  def show(i: int, result: Any) -> None:
    values = [result]
    if 'logprobs' in settings:
      values = [result.output, [_token_json(lm, t) for t in result.tokens]]
    fields = requests[i // samples].fields
    _print_json(fields | dict(zip(_OUTPUTS, values, strict=False)))

  prompts: list[Any] = []
  limits: list[int] = []
  try:
    for _, prompt, n, _ in requests:
      with checks.blaming(len(prompts), 1):
        prompts += [_as_prompt(lm, prompt)] * samples
      limits += [max_new_tokens if n is None else n] * samples
    lm.generate(prompts, limits, on_result=show, **settings)
  except checks.PromptError as error:
    place = requests[error.index // samples].place
    raise ValueError(f'{place}: {error.cause}') from None


def _print_one(lm: Any, prompt: str, beams: int = 0, **settings: Any) -> None:
  given = _as_prompt(lm, prompt)
  if beams:
    pieces = [lm.beam_search([given], beams, **settings)[0][0].output]
  else:
    pieces = lm.stream(given, **settings)
  if 'logprobs' in settings:
    for token in (token for piece in pieces for token in piece.tokens):
      _print_json(_token_json(lm, token))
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


def _print_json(fields: dict[str, Any]) -> None:
  line = json.dumps(fields, ensure_ascii=False, default=str)
  # Half of a surrogate pair goes back to the escape that it was.
  print(line.encode(errors='backslashreplace').decode(), flush=True)


def _token_json(lm: Any, token: Any) -> dict[str, Any]:
  text = lm.tokenizer and lm.tokenizer.decode([token.id])
  return {'text': text, **token._asdict(), 'top': [*token.top.items()]}


def _as_prompt(lm: Any, prompt: Any) -> Any:
  return prompt if lm.takes_text or isinstance(prompt, list) else _ids(prompt)


def _ids(text: str) -> list[int]:
  words = text.replace(',', ' ').split()
  if not all(map(str.isdecimal, words)):
    raise ValueError(
      f"This model has no tokenizer, so give ids such as '3 7 5', not {text!r}."
    )
  return list(map(int, words))
