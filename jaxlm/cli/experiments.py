"""`jaxlm train`, `jaxlm plan` and `jaxlm check`."""

import os
from collections.abc import Sequence
from typing import Any

import click

from jaxlm.cli import options


def _absolute(name: str | None) -> str | None:
  """Makes a local path absolute, and leaves a Hugging Face id as it is."""
  is_local = name and os.path.exists(name.partition('/')[0] or '/')
  return os.path.abspath(name) if name and is_local else name


def _parse(
  configs: Sequence[str], imports: Sequence[str], bindings: Sequence[str]
) -> None:
  from jaxlm import config

  config.parse(configs, [*(f'import {name}' for name in imports), *bindings])


def _bind(values: dict[str, Any]) -> None:
  """Binds the options that were given. '{}' in a key stands for the inputs."""
  import gin

  from jaxlm import config
  from jaxlm.training import unused

  bound = config.settings(gin.config_str()).get('train.inputs')
  inputs = getattr(bound, 'name', 'jaxlm.data.text_inputs')
  given = click.get_current_context().params['bindings']
  for template, value in values.items():
    if value is None:
      continue
    key = template.format(inputs)
    if unused.is_among(key, given) and gin.query_parameter(key) != value:
      raise ValueError(
        f'-p {".".join(key.split(".")[-2:])} has no effect: an option sets it '
        f'to {value!r}. Give one of the two.'
      )
    try:
      gin.bind_parameter(key, value)
    except ValueError:
      option = key.rpartition('.')[2]
      raise ValueError(
        f"The config's inputs, {inputs}, take no --{option}."
      ) from None


def _bind_data(text: str | None, data: tuple[str, ...]) -> None:
  path = text and os.path.abspath(os.path.expanduser(text))
  _bind(
    {
      'jaxlm.data.text_inputs.path': path,
      '{}.data': [*map(_absolute, data)] or None,
    }
  )


_text = click.option(
  '--text',
  metavar='FILE',
  help='A text to train on, or records such as JSON Lines.',
)
_data = click.option(
  '--data',
  multiple=True,
  metavar='NAME',
  help="A prepared folder, a file or a data set, as the config's inputs take.",
)


@click.command()
@click.argument('configs', metavar='CONFIG.gin...', nargs=-1)
@click.option(
  '--output-dir',
  required=True,
  metavar='RUN',
  help='The run folder; an existing run resumes.',
)
@_text
@_data
@click.option(
  '--steps',
  type=click.IntRange(1),
  metavar='N',
  help='The step at which to stop; the schedule stays as it is.',
)
@click.option(
  '--init-from',
  metavar='SOURCE',
  help='A run, checkpoint or Hugging Face id to fine-tune.',
)
@options.n_heads
@options.tokenizer
@options.mesh
@options.bindings
@options.imports
@options.cluster
def train(
  configs: tuple[str, ...],
  output_dir: str,
  text: str | None,
  data: tuple[str, ...],
  steps: int | None,
  init_from: str | None,
  n_heads: int | None,
  tokenizer: str | None,
  mesh: str | None,
  bindings: tuple[str, ...],
  imports: tuple[str, ...],
) -> None:
  """Train the experiment of some gin files, such as quickstart.gin."""
  from absl import logging

  from jaxlm import hosts
  from jaxlm.training import trainer_lib

  # Orbax logs a traceback in each of its threads before it raises.
  logging.get_absl_logger().setLevel('CRITICAL')

  if not configs and not bindings:
    raise click.UsageError('Give a gin file, such as quickstart.gin.')
  if n_heads and not init_from:
    raise click.UsageError('--n-heads describes the source of --init-from.')
  _parse(configs, imports, bindings)
  _bind_data(text, data)
  owner = 'trainer_lib.train.init_' if init_from else '{}.'
  _bind(
    {
      'trainer_lib.train.steps': steps,
      'trainer_lib.train.init_checkpoint': _absolute(init_from),
      'trainer_lib.train.init_n_heads': n_heads,
      f'{owner}tokenizer': _absolute(tokenizer),
      'trainer_lib.train.mesh': mesh,
    }
  )
  trainer_lib.train(output_dir, command_line=bindings)
  if hosts.is_chief():
    click.echo(output_dir)


@click.command()
@click.argument('configs', metavar='CONFIG.gin...', nargs=-1, required=True)
@click.option(
  '--device',
  required=True,
  metavar='KIND',
  help='tpu-v4, tpu-v5e, tpu-v5p, tpu-v6e, a100, h100 or h200.',
)
@options.mesh
@click.option(
  '--n-devices',
  type=click.IntRange(1),
  metavar='N',
  help='For a mesh that has a size of -1, or for none.',
)
@_text
@_data
@click.option(
  '--vocab-size',
  type=click.IntRange(1),
  metavar='N',
  help='For a config that takes it from data that are not given.',
)
@click.option(
  '--compile',
  is_flag=True,
  help="Compile the step too, and print the compiler's memory and the bytes "
  'of each kind of collective. For a GPU; it needs jaxlm[cuda], and no card.',
)
@options.bindings
@options.imports
def plan(
  configs: tuple[str, ...],
  text: str | None,
  data: tuple[str, ...],
  bindings: tuple[str, ...],
  imports: tuple[str, ...],
  **target: Any,
) -> None:
  """Print an experiment's memory and FLOPs, with no accelerator."""
  # A run may be using the accelerator that is here.
  os.environ['JAX_PLATFORMS'] = 'cpu'
  from jaxlm import config, planning

  _parse(configs, imports, bindings)
  _bind_data(text, data)
  config.require_macros()
  click.echo(planning.plan(**target))


@click.command()
@click.argument(
  'sources', metavar='SOURCE|CONFIG.gin...', nargs=-1, required=True
)
@click.option(
  '--tolerance',
  type=float,
  help='Absolute and relative. By default 1e-5; for trained weights, whose '
  'logits are larger, 1e-4.',
)
@click.option(
  '--length',
  default=256,
  type=click.IntRange(2),
  help='Of the test sequences, if max_len allows.',
)
@options.mesh
@options.bindings
@options.imports
@options.n_heads
@options.base
def check(
  sources: tuple[str, ...],
  tolerance: float | None,
  length: int,
  mesh: str | None,
  bindings: tuple[str, ...],
  imports: tuple[str, ...],
  n_heads: int | None,
  base: str | None,
) -> None:
  """Test that a model is causal, and that predict mode equals eval mode."""
  import importlib

  import gin

  from jaxlm import config, testing

  if sources[0].endswith('.gin'):
    for module in imports:
      importlib.import_module(module)
    _parse(sources, (), bindings)
    config.require_macros()
    model_fn = config.with_vocab_size(config.bound_model(gin.config_str()), 256)
    weights = None
    if hasattr(model_fn(mode='eval'), 'group_size'):
      raise ValueError('This model has no vocabulary, so it can only sample.')
    config.unused_bindings()
  elif len(sources) > 1 or bindings:
    raise click.UsageError('A run is checked alone, as it was trained.')
  else:
    model_fn = options.language_model(
      {
        'source': sources[0],
        'n_heads': n_heads,
        'imports': imports,
        'base': base,
      }
    ).model
    weights = model_fn(mode='eval')
  tolerance = tolerance or (1e-5 if weights is None else 1e-4)
  settings: dict[str, Any] = {
    'weights': weights,
    'mesh': mesh,
    'length': length,
    'atol': tolerance,
    'rtol': tolerance,
  }
  try:
    click.echo(f'ok  causal: {testing.assert_causal(model_fn, **settings):.1e}')
    gaps = testing.assert_eval_equals_predict(model_fn, **settings)
  except AssertionError as error:
    raise click.ClickException(str(error)) from None
  for how, gap in gaps.items():
    click.echo(f'ok  eval equals predict {how}: {gap:.1e}')
  _check_packing(model_fn, settings)


def _check_packing(model_fn: Any, settings: dict[str, Any]) -> None:
  """Tests that packed documents do not see each other, in a custom model.

  A leak is an error only if the config packs rows.
  """
  import gin

  from jaxlm import config, testing

  model, bound = model_fn(mode='eval'), config.settings(gin.config_str())
  if model.is_stock or model.n_in > 1:
    return
  try:
    gap = testing.assert_isolates_documents(model_fn, **settings)
    click.echo(f'ok  packed documents: {gap:.1e}')
  except (AssertionError, ValueError) as error:
    packs = 'prepared_inputs' in repr(bound.get('train.inputs'))
    if packs and bound.get('prepared_inputs.isolate', True):
      raise click.ClickException(str(error)) from None
    click.echo(f'--  not for packed rows. {error}')
