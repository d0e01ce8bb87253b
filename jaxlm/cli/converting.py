"""`jaxlm convert`, `jaxlm export` and `jaxlm tokenizer`."""

from typing import Any

import click

from jaxlm.cli import options


@click.command()
@options.source
@click.argument('run')
def convert(run: str, **arguments: Any) -> None:
  """Write a pretrained model, with its tokenizer, as a new run folder."""
  from jaxlm import importers

  importers.convert(run=run, **arguments)
  click.echo(run)


@click.command('export')
@options.source
@click.argument('out')
@click.option(
  '--format',
  'kind',
  required=True,
  type=click.Choice(['savedmodel', 'stablehlo', 'hf', 'peft']),
  help='The first two hold the whole sampler; hf is for transformers, and '
  'peft is a LoRA adapter alone.',
)
@click.option(
  '--max-len',
  type=int,
  metavar='N',
  help="A sampler's limit on a prompt and its new tokens; a lower one is "
  "faster. By default, the model's context up to 2,048.",
)
@options.precision
def export_model(
  out: str, kind: str, max_len: int | None, **loading: Any
) -> None:
  """Write a model as a new folder, for programs that do not have jaxlm."""
  from jaxlm import export
  from jaxlm.checkpoints import saved

  saved.local(out)  # Before the model is read in vain.
  if kind == 'peft':
    unused = {
      '--max-len': max_len is not None,
      '--dtype': loading.pop('dtype') != 'float32',
      '--quantize': loading.pop('quantize'),
      '--n-heads': loading.pop('n_heads'),
      '-p': loading.pop('bindings'),
    }
    for option in filter(unused.get, unused):
      raise ValueError(f'{option} has no effect on an adapter. Leave it out.')
    export.save_adapter(path=out, **loading)
  else:
    export.save(options.language_model(loading), out, kind, max_len)
  click.echo(out)


@click.group()
def tokenizer() -> None:
  """Make tokenizers."""


@tokenizer.command()
@click.argument('texts', metavar='SOURCE...', nargs=-1, required=True)
@click.option(
  '--output', '-o', required=True, metavar='FILE', help='A new tokenizer.json.'
)
@click.option(
  '--vocab-size', default=8192, help='Including the bytes and special tokens.'
)
@click.option(
  '--field',
  'fields',
  multiple=True,
  default=['text'],
  help='Of a table of records.',
)
@click.option(
  '--special',
  multiple=True,
  metavar='TOKEN',
  help='A text that is always one token; these get the first ids.',
)
def train(
  texts: tuple[str, ...],
  output: str,
  vocab_size: int,
  fields: tuple[str, ...],
  special: tuple[str, ...],
) -> None:
  """Learn byte-level BPE from texts, or from any source of `jaxlm data`."""
  from jaxlm import data, tokenizers
  from jaxlm.checkpoints import saved

  path = saved.local(output)
  path = path / tokenizers.FILE if path.is_dir() else path
  if path.exists():  # A model may depend on it.
    raise FileExistsError(f'{path} exists already. Choose a new file.')
  learned = tokenizers.train_bpe(
    data.Source(texts, fields=fields), vocab_size, special
  )
  if learned.vocab_size < vocab_size:
    click.echo(
      f'No pair of tokens repeats, so there are only {learned.vocab_size}.',
      err=True,
    )
  with saved.replacing(path) as temporary:
    temporary.write_text(learned.to_json(), 'utf-8')
  click.echo(path)
