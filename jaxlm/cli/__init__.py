"""The `jaxlm` command. Imports wait for a subcommand, so that help is quick."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import click

_MISTAKES = (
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
      if not isinstance(error, _MISTAKES):
        kind = type(error).__name__
        message = f'{kind}: {message} (`jaxlm --debug ...` shows where.)'
      raise click.ClickException(message) from None


@click.group(
  cls=_Commands,
  context_settings={
    'help_option_names': ['-h', '--help'],
    'show_default': True,
  },
)
@click.version_option(package_name='jaxlm')
@click.option('--debug', is_flag=True, help='Show tracebacks.')
def main(debug: bool) -> None:
  """Train language models from gin files, and sample from them."""
  # JAX reads these when it is imported.
  cache = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
  os.environ.setdefault('JAX_COMPILATION_CACHE_DIR', f'{cache}/jaxlm')
  os.environ.setdefault('JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS', '0')
  # So that a config can import the user's own module; last, to shadow nothing.
  sys.path.append(os.getcwd())


def run() -> None:
  """The entry point of a process."""
  # XLA's CPU backend maps its scratch memory anew at each step. With huge pages
  # that costs next to nothing, but glibc reads the setting only at start-up.
  if sys.platform == 'linux' and 'GLIBC_TUNABLES' not in os.environ:
    os.environ['GLIBC_TUNABLES'] = 'glibc.malloc.hugetlb=1'
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
  # When one of Orbax's reads fails, the others each leave a traceback in these.
  logging.getLogger('asyncio').setLevel(logging.CRITICAL)
  sys.unraisablehook = _report_unraisable
  main()


def _report_unraisable(event: Any) -> None:
  if str(event.exc_value) != 'Event loop is closed':
    sys.__unraisablehook__(event)


_Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_mesh: _Decorator = click.option(
  '--mesh', metavar='AXES', help='Such as data=2,fsdp=2,model=2.'
)
_bindings: _Decorator = click.option(
  '-p',
  'bindings',
  multiple=True,
  metavar='BINDING',
  help="A gin binding, such as 'DecoderLM.n_layers=2'.",
)
_imports: _Decorator = click.option(
  '--import',
  'imports',
  multiple=True,
  metavar='MODULE',
  help="A module that the run's config may import.",
)


def _loading(command: Callable[..., None]) -> Callable[..., None]:
  """The options of `jaxlm.load`."""
  for option in (
    _bindings,
    _imports,
    _mesh,
    click.option(
      '--dtype',
      default='float32',
      type=click.Choice(['float32', 'bfloat16', 'auto']),
      help='Of matrix products.',
    ),
    click.option('--tokenizer', help="In place of the run's own."),
  ):
    command = option(command)
  return click.argument('source')(command)


def _parse(configs: tuple[str, ...], bindings: tuple[str, ...]) -> None:
  from jaxlm import config, models, training

  config.parse(configs, bindings)


@main.command()
@click.argument('configs', metavar='CONFIG.gin...', nargs=-1, required=True)
@click.option(
  '--output-dir',
  required=True,
  metavar='RUN',
  help='The run folder; an existing run resumes.',
)
@click.option('--text', metavar='FILE', help='A UTF-8 text to train on.')
@click.option(
  '--steps',
  type=click.IntRange(1),
  metavar='N',
  help='The step at which to stop; the schedule stays as it is.',
)
@click.option(
  '--init-from',
  metavar='SOURCE',
  help='A run or checkpoint to take the first weights from.',
)
@_mesh
@_bindings
def train(
  configs: tuple[str, ...],
  output_dir: str,
  text: str | None,
  steps: int | None,
  init_from: str | None,
  mesh: str | None,
  bindings: tuple[str, ...],
) -> None:
  """Train the experiment of some gin files, such as quickstart.gin."""
  import gin

  from jaxlm.training import trainer_lib

  _parse(configs, bindings)
  for key, value in {
    'jaxlm.data.text_inputs.path': text and os.path.abspath(text),
    'trainer_lib.train.steps': steps,
    'trainer_lib.train.init_checkpoint': init_from
    and os.path.abspath(init_from),
    'trainer_lib.train.mesh': mesh,
  }.items():
    if value is not None:
      gin.bind_parameter(key, value)
  trainer_lib.train(output_dir)
  click.echo(output_dir)


@main.command()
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
@click.option('--seed', default=0, help='The same one gives the same sample.')
@_loading
def sample(source: str, prompt: str, **options: Any) -> None:
  """Stream the prompt and its continuation from a run folder."""
  from jaxlm import language_model

  names = 'tokenizer', 'dtype', 'mesh', 'imports', 'bindings'
  lm = language_model.load(source, **{k: options.pop(k) for k in names})
  shown = '' if lm.takes_source else prompt
  if lm.tokenizer is None:
    options['stop'] = [i for text in options['stop'] for i in _ids(text)]
  separator = ' ' * bool(shown)
  for piece in lm.stream(prompt if lm.tokenizer else _ids(prompt), **options):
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
      f"This run has no tokenizer, so give ids such as '3 7 5', not {text!r}."
    )
  return list(map(int, words))


@main.command('eval')
@click.option('--text', required=True, metavar='FILE', help='A UTF-8 text.')
@_loading
def evaluate(source: str, text: str, **loading: Any) -> None:
  """Print a run's loss on a text, as JSON."""
  import json
  import math

  from jaxlm import data, language_model

  contents = data.read_text(text)
  [scores] = language_model.load(source, **loading).score([contents])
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


@main.command()
@click.argument('sources', metavar='RUN|CONFIG.gin...', nargs=-1, required=True)
@click.option(
  '--tolerance',
  type=float,
  help='Absolute and relative. By default 1e-5; for a run, whose logits are '
  'larger, 1e-4.',
)
@click.option(
  '--length',
  default=256,
  type=click.IntRange(2),
  help='Of the test sequences, if max_len allows.',
)
@_mesh
@_bindings
@_imports
def check(
  sources: tuple[str, ...],
  tolerance: float | None,
  length: int,
  mesh: str | None,
  bindings: tuple[str, ...],
  imports: tuple[str, ...],
) -> None:
  """Test that a model is causal, and that predict mode equals eval mode."""
  import importlib

  import gin

  from jaxlm import config, language_model, testing

  if sources[0].endswith('.gin'):
    for module in imports:
      importlib.import_module(module)
    _parse(sources, bindings)
    config.require_macros()
    model_fn = config.with_vocab_size(config.bound_model(gin.config_str()), 256)
    weights = None
    model_fn(mode='eval')
    config.unused_bindings()
  elif len(sources) > 1 or bindings:
    raise click.UsageError('A run is checked alone, as it was trained.')
  else:
    model_fn = language_model.load(sources[0], imports=imports).model
    weights = model_fn(mode='eval')
  tolerance = tolerance or (1e-5 if weights is None else 1e-4)
  options: dict[str, Any] = {
    'weights': weights,
    'mesh': mesh,
    'length': length,
    'atol': tolerance,
    'rtol': tolerance,
  }
  try:
    click.echo(f'ok  causal: {testing.assert_causal(model_fn, **options):.1e}')
    gaps = testing.assert_eval_equals_predict(model_fn, **options)
  except AssertionError as error:
    raise click.ClickException(str(error)) from None
  for how, gap in gaps.items():
    click.echo(f'ok  eval equals predict {how}: {gap:.1e}')
