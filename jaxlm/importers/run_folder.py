"""Our own run folders, which is also what `convert` makes of any source."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Sequence

from jaxlm import config, tokenizers
from jaxlm.checkpoints import Saved, runs, saved
from jaxlm.core import binding
from jaxlm.importers import adapters
from jaxlm.importers.source import Adapter, Source, trained_length
from jaxlm.transforms import lora


def find(
  path: pathlib.Path,
  n_heads: int | None,
  tokenizer: tokenizers.Tokenizer | None,
) -> Source | None:
  """The model of a run folder, or None if `path` is not one."""
  if (found := runs.find(path)) is None:
    return None
  run, label = found
  manifest = run.manifest()

  @functools.cache  # A loaded model outlives its folder.
  def describe() -> str:
    if not manifest['model_from_gin']:
      raise ValueError(
        f'The model of {path} was built in Python, so its config does not '
        'describe it. Use jaxlm.LanguageModel(model_fn, folder).'
      )
    text = run.read_text('config.gin') or ''
    if not (unneeded := manifest.get('training_imports')):
      return text
    kept = [name for name in config.imported(text) if name not in unneeded]
    return config.as_text(config.bindings(text), kept)

  if (run.path / tokenizers.FILE).exists():
    given, tokenizer = tokenizer, tokenizers.load(run.path)
    # The run's own settings stand, such as the <s> that opens a text.
    if given and not given.shares_origin(tokenizer):
      raise ValueError(
        f'{run.path} has its own tokenizer, which gives its ids their meaning, '
        'and the one that was given is another. Leave that out.'
      )
  return Source(
    describe,
    lambda: run.read(label),
    tokenizer,
    manifest.get('end_tokens'),
    manifest['vocab_size'],
    manifest.get('pretrained', False),
    manifest.get('control_codes', ()),
    trained_length=trained_length(run),
    hf_config=manifest.get('hf_config', {}),
  )


def on_base(
  source: Source,
  run: runs.Run,
  label: str,
  find_base: Callable[[str, int | None], tuple[str, Source]],
) -> Source:
  """The merged model of a run that stores an adapter.

  Args:
    source: What `find` gave for the run.
    run: Its folder.
    label: Of the checkpoint.
    find_base: From the recorded path and `n_heads` to the base's name and
      source. It is not called until weights are wanted.
  """
  first = run.manifest()['first_weights']

  @functools.cache
  def opened() -> tuple[Adapter, Saved]:
    path = first['path']
    if 'relative_path' in first and run.is_local and not os.path.exists(path):
      # The two may have moved together.
      nearby = os.path.normpath(run.path / first['relative_path'])
      is_there = os.path.exists(nearby) or runs.find(pathlib.Path(nearby))
      path = nearby if is_there else path
    name, base = find_base(path, first['n_heads'])
    require_first_weights(run, name, adapters.checksum(base))
    facts, own = run.read_adapter(label)
    weights = dict(own.weights)
    return Adapter(base, name, weights, facts['scale'], facts['held']), own

  def read() -> Saved:
    adapter, own = opened()
    settings = {
      key: value
      for key, value in (own.settings or {}).items()
      if not key.endswith(f'.{lora.SCALE}')
    }
    return own._replace(weights=adapters.merged(adapter), settings=settings)

  return dataclasses.replace(source, read=read, adapter=lambda: opened()[0])


def require_first_weights(run: runs.Run, name: str, checksum: str) -> None:
  """Raises if a run records another checksum of the weights it began from."""
  first = run.manifest().get('first_weights') or {}
  if checksum != first.get('checksum', checksum):
    raise ValueError(
      f'{run.path} needs the weights that it began from, and those at {name} '
      f'are others. Give a copy of what {first["path"]} had then, as base= or '
      '--base, or as --init-from to resume.'
    )


def write(
  source: Source,
  path: str | os.PathLike[str],
  imports: Sequence[str] = (),
  bindings: Sequence[str] = (),
) -> None:
  """Makes a new run folder with the source's model, and no training."""
  with saved.new_folder(path) as folder:
    settings = source.model_settings(imports, bindings)
    model = source.model_fn(imports, bindings)(mode='eval')
    binding.load(model, source.weights(imports), 'the source')
    run = runs.Run(folder)
    run.write_manifest(
      converted=True,
      vocab_size=source.vocab_size,
      model_from_gin=True,
      end_tokens=source.end_tokens,
      control_codes=source.control_codes,
      pretrained=source.pretrained,
      trained_length=source.length_limit(bindings),
      hf_config=source.hf_config,
    )
    modules = ['jaxlm.models', 'jaxlm.supervised', *imports]
    run.write_text('config.gin', config.as_text(settings, modules))
    if source.tokenizer is not None:
      run.write_tokenizer(source.tokenizer.to_json())
    # Orbax would hold two more copies, both in writing and in reading.
    model.save_to_file(folder / runs.CONVERTED)
