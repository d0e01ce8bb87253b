"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import click

from jaxlm.cli import compilation_cache

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

mesh: Decorator = click.option(
  '--mesh', metavar='AXES', help='Such as data=2,fsdp=2,model=2.'
)
bindings: Decorator = click.option(
  '-p',
  'bindings',
  multiple=True,
  metavar='BINDING',
  help="A gin binding, such as 'DecoderLM.n_layers=2'.",
)
imports: Decorator = click.option(
  '--import',
  'imports',
  multiple=True,
  metavar='MODULE',
  help="A module that the run's config may import.",
)
n_heads: Decorator = click.option(
  '--n-heads',
  type=click.IntRange(1),
  metavar='N',
  help='For a checkpoint that does not store it, such as CPM or CTRL.',
)
tokenizer: Decorator = click.option(
  '--tokenizer',
  metavar='FILE|FOLDER|ID',
  help="In place of the source's or the config's own.",
)
base: Decorator = click.option(
  '--base',
  metavar='SOURCE',
  help="An adapter's base, if it is not where the adapter says.",
)
max_len: Decorator = click.option(
  '--max-len',
  type=click.IntRange(2),
  metavar='N',
  help='How many positions the model reads; by default, those it trained on.',
)
beams = click.IntRange(1, 4096)
_dtype = click.option(
  '--dtype',
  default='float32',
  type=click.Choice(['float32', 'tensorfloat32', 'bfloat16', 'auto']),
  help='Of matrix products.',
)
_quantize = click.option(
  '--quantize',
  type=click.Choice(['int8']),
  help='Holds the large matrices in 8 bits.',
)


def precision(command: Callable[..., None]) -> Callable[..., None]:
  """Adds --dtype and --quantize to a command."""
  return _dtype(_quantize(command))


_SAMPLING = [
  click.option('--temperature', default=1.0, help='0 is greedy.'),
  click.option(
    '--top-k', default=0, help='Keep the k likeliest tokens; 0 keeps all.'
  ),
  click.option(
    '--top-p', default=1.0, help='Keep the fewest tokens with this probability.'
  ),
  click.option(
    '--repetition-penalty',
    default=1.0,
    help='Above 1, discourages earlier tokens.',
  ),
  click.option('--seed', default=0, help='The same one gives the same sample.'),
]


def sampling(command: Callable[..., None]) -> Callable[..., None]:
  """Adds --temperature, --top-k, --top-p, --repetition-penalty and --seed."""
  return functools.reduce(lambda f, add: add(f), reversed(_SAMPLING), command)


_CLUSTER = [
  click.option(
    '--cluster',
    type=click.Choice(['tpu', 'slurm']),
    help='Asks a TPU pod or Slurm for the next three.',
  ),
  click.option('--coordinator', metavar='ADDRESS:PORT', help='Of host 0.'),
  click.option('--n-hosts', type=int, metavar='N', help='All the processes.'),
  click.option('--host-id', type=int, metavar='I', help="This one's, from 0."),
  click.option(
    '--host-timeout',
    'timeout',
    type=click.IntRange(1),
    default=100,
    metavar='SECONDS',
    help='Of silence, after which a host counts as dead.',
  ),
]


def cluster(command: Callable[..., None]) -> Callable[..., None]:
  """Adds the multi-host options, and joins the other hosts if any is given."""

  @functools.wraps(command)
  def joined(timeout: int, **options: Any) -> None:
    names = 'coordinator', 'n_hosts', 'host_id', 'cluster'
    given = {name: options.pop(name) for name in names}
    if any(value is not None for value in given.values()):
      compilation_cache.drop_default()
      from jaxlm import hosts

      hosts.join(**given, timeout=timeout)
    command(**options)

  return functools.reduce(lambda f, add: add(f), reversed(_CLUSTER), joined)


def source(command: Callable[..., None]) -> Callable[..., None]:
  """Adds the SOURCE argument, and the options that say how to load it."""
  for option in (bindings, imports, n_heads, tokenizer, base):
    command = option(command)
  return click.argument('source')(command)


def load(options: dict[str, Any]) -> Any:
  """Calls `jaxlm.load`, and takes its arguments out of `options`."""
  from jaxlm.inference import loading

  names = inspect.signature(loading.load).parameters
  return loading.load(
    **{name: options.pop(name) for name in names if name in options}
  )


def language_model(options: dict[str, Any]) -> Any:
  """`load`, for a command that needs a vocabulary."""
  from jaxlm.inference.language_model import LanguageModel

  if not isinstance(lm := load(options), LanguageModel):
    raise ValueError('This model has no vocabulary, so it can only sample.')
  return lm
