"""What an experiment takes from the checkpoint that it starts from."""

import inspect
import os
import pathlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm import config, data, hosts, hub, importers, tokenizers
from jaxlm import layers as tl
from jaxlm.checkpoints import location, runs
from jaxlm.checkpoints.runs import Run
from jaxlm.core import binding, tree
from jaxlm.importers import adapters, gin_text
from jaxlm.importers.source import Holding
from jaxlm.optimizers.trainers.execution import Execution
from jaxlm.training import unused
from jaxlm.training.run.reporter import say
from jaxlm.transforms.lora import LoRA

_TOKENIZER = 'jaxlm.data.text_inputs.tokenizer'


def model_config(
  source: importers.Source,
  model: Callable[..., tl.Layer] | None,
  command_line: Sequence[str] = (),
) -> str:
  """Gin text for the source's model, or '' if the experiment's own stands.

  With no model of its own, an experiment's bindings change the source's. A
  pretrained model also replaces one that gin binds, all but its dropout; a
  binding on the `command_line` that it would replace is refused.
  """
  if model is not None and not (
    source.pretrained and config.is_bound(config.MODEL)
  ):
    return ''
  written = gin.config_str()
  own = config.settings(written)
  theirs = source.model_settings(config.imported(written))
  kept = {key for key in own if model is None or key.endswith('dropout')}
  # An experiment says `Rotary.base` for what the source has in a scope.
  plain = gin_text.plain_keys(theirs)
  values = {
    key: value
    for key, value in theirs.items()
    if key not in kept and plain.get(key) not in kept
  }
  in_force = values | {
    plain[key]: values[key] for key in plain if key in values
  }
  if replaced := {
    key: value
    for key, value in in_force.items()
    if own.get(key, value) != value and key != config.MODEL
  }:
    for key in filter(lambda key: unused.is_among(key, command_line), replaced):
      raise ValueError(
        f"The binding of {key} has no effect: the pretrained model's value, "
        f'{replaced[key]!r}, replaces it. Leave it out.'
      )
    say(f"The pretrained model's settings replace {', '.join(replaced)}.")
  return config.as_text(values | {config.MODEL: theirs[config.MODEL]})


def holdings(
  model: tl.Layer, adapter: LoRA, execution: Execution
) -> dict[str, Holding]:
  """How each frozen matrix of an adapter's base is held, unless in float32."""
  is_narrow = execution.context.dtype == jnp.bfloat16
  dtype = adapter.base_dtype or ('bfloat16' if is_narrow else 'float32')
  return {
    name: inputs if dtype == 'int8' else 'bfloat16'
    for name, inputs in binding.product_operands(model).items()
    if dtype != 'float32' and not tree.matches(name, execution.trainable or ())
  }


def whereabouts(
  source: str | os.PathLike[str],
  n_heads: int | None,
  output_dir: str | os.PathLike[str] | None,
) -> dict[str, Any]:
  """JSON with which a run can open its first weights again."""
  found: dict[str, Any] = {'path': os.fspath(source), 'n_heads': n_heads}
  place, run = location(source), runs.find(location(source))
  if run and not run[0].manifest().get('converted'):
    say(
      f'This run will go on needing the present checkpoint of {source}. If '
      'that is to train further, start from a `jaxlm convert` of it instead.'
    )
  if isinstance(place, pathlib.Path) and not hub.is_id(source):
    found['path'] = os.path.abspath(place)
    if output_dir is not None and (own := Run(output_dir)).is_local:
      found['relative_path'] = os.path.relpath(place, own.path)
  return found


def load_first_weights(
  model: tl.Layer,
  find: Callable[[], importers.Source],
  name: str,
  *,
  resumed: Run | None,
  kept: Mapping[str, Any] | None,
  held: Mapping[str, Holding],
  mesh: Mesh | None,
) -> dict[str, Any] | None:
  """Loads what a run begins from, if it is needed. Returns the record of it.

  Args:
    model: Without any adapter.
    find: Opens the source.
    name: Its path or id.
    resumed: The run, if it has a checkpoint.
    kept: If the run goes on using these weights, as a base or as a reference,
      their `whereabouts`.
    held: The weights that are not to be in float32.
    mesh: Where they go.
  """

  def load(source: importers.Source) -> tl.Layer:
    saved = source.weights(config.imported(gin.config_str()))
    if held:
      found = adapters.arrays(saved).items()
      weights = {k: adapters.narrowed(w, held.get(k)) for k, w in found}
      saved = saved._replace(weights=weights, fetch=None)
    binding.load(model, saved, name, True, mesh=mesh, as_held=bool(held))
    return model

  if kept is not None:
    load(source := find())
    return {**kept, 'checksum': adapters.checksum(source)}
  if resumed is None:
    return {'path': name, 'fingerprint': fingerprint(load(find()))}
  require_same_start(resumed, name, lambda: fingerprint(load(find())))
  return resumed.manifest().get('first_weights')


def fingerprint(model: tl.Layer) -> int:
  """A checksum of a corner of each weight, which is the same on any mesh."""

  @jax.jit
  def corners(weights: dict[str, jax.Array]) -> jax.Array:
    parts = (w[(slice(8),) * w.ndim].ravel() for w in weights.values())
    return jnp.concatenate([part.astype(jnp.float32) for part in parts])

  return zlib.crc32(hosts.fetch(corners(tl.named(model))).tobytes())


def require_same_start(
  run: Run, path: str | os.PathLike[str], load: Callable[[], int]
) -> None:
  """Raises if a run that resumes began from other weights than those at `path`.

  They may have moved since, or be gone. `load` reads them, and gives their
  fingerprint.
  """
  first = run.manifest().get('first_weights') or {}
  bound = config.settings(run.read_text('config.gin') or '')
  old = first.get('path', bound.get('train.init_checkpoint'))
  if old in (None, os.fspath(path)):
    return
  try:
    is_same = load() == first.get('fingerprint')
  except FileNotFoundError:
    return
  # With no fingerprint on record, only a move is taken on trust.
  if not is_same and (first or os.path.exists(old)):
    raise ValueError(
      f'{run.path} holds a different experiment: it began from {old}, and '
      f'{path} has other weights. Choose another output folder, or give the '
      'same source to resume.'
    )


def build_inputs(
  inputs: data.Inputs | Callable[..., data.Inputs],
  source: importers.Source | None,
  name: str | os.PathLike[str] | None,
  gives_model: bool,
) -> data.Inputs:
  """Builds the inputs, with the source's tokenizer if it has one.

  Args:
    inputs: The experiment's inputs, or a function that builds them.
    source: The checkpoint of the first weights, if any.
    name: What messages call that checkpoint.
    gives_model: Whether the model is the source's, and not the experiment's.
  """
  if source is None or source.tokenizer is None:
    if gives_model and _reads_bytes_unasked(inputs):
      raise ValueError(
        f'{name} has no tokenizer. Give the one that it was trained with, as '
        '--tokenizer or train.init_tokenizer.'
      )
    inputs = inputs() if callable(inputs) else inputs
    if gives_model and isinstance(inputs, data.TextInputs):
      say(f"{name} has no tokenizer, so the config's is used.")
    return inputs

  tokenizer, takes = source.tokenizer, False
  if callable(inputs):
    takes = 'tokenizer' in inspect.signature(inputs).parameters
    inputs = inputs(tokenizer=tokenizer) if takes else inputs()
  if isinstance(inputs, data.TokenInputs):
    if not inputs.tokenizer.same_as(tokenizer):
      raise ValueError(
        f'The weights of {name} need the tokenizer stored there. Prepare the '
        f'data again, with --tokenizer {name}.'
      )
    if not takes:  # The run stores it, with its chat template.
      inputs.tokenizer = tokenizer
    if isinstance(inputs, data.TextInputs) and config.is_bound(_TOKENIZER):
      say(
        'The tokenizer is that of the first weights, not text_inputs.tokenizer.'
      )
  return inputs


def resumed_inputs(
  inputs: data.Inputs | Callable[..., data.Inputs], run: Run
) -> data.Inputs:
  """Builds the inputs of a run that resumes, with the tokenizer that it stored.

  The files that the config names may give other ids by now, under other
  settings. Another vocabulary is left for `Experiment.require_same` to refuse.
  """
  if not callable(inputs):
    return inputs
  built = inputs()
  takes = 'tokenizer' in inspect.signature(inputs).parameters
  if takes and isinstance(built, data.TokenInputs):
    own, stored = built.tokenizer, tokenizers.find(run.path)
    if stored and own.shares_origin(stored) and not own.same_as(stored):
      return inputs(tokenizer=stored)
  return built


def _reads_bytes_unasked(
  inputs: data.Inputs | Callable[..., data.Inputs],
) -> bool:
  """Whether these are `text_inputs`, left with their default tokenizer."""
  is_text = callable(inputs) and inspect.unwrap(inputs) is inspect.unwrap(
    data.text_inputs
  )
  return is_text and not config.is_bound(_TOKENIZER)
