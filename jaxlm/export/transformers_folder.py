"""A folder that transformers loads, for a model of one of its families."""

import json
import pathlib

import numpy as np

from jaxlm import importers
from jaxlm import layers as tl
from jaxlm.checkpoints.formats import safetensors_file
from jaxlm.core import tree
from jaxlm.decoding import checks
from jaxlm.export import tokenizer, transformers_config, transformers_family
from jaxlm.export.transformers_family import Fit, refusal
from jaxlm.inference.language_model import LanguageModel
from jaxlm.tokenizers import transformers_files

_COMPARED_LENGTH = 63
_TOLERANCE = 1e-4  # As a share of the largest logit.


def write(lm: LanguageModel, folder: pathlib.Path) -> None:
  """Writes the weights, config and tokenizer, and checks them by an import."""
  if lm.dtype is not None or lm.quantize:  # Its weights may have been rounded.
    raise ValueError(
      'The hf format is float32; load the model with that dtype, and do not '
      'quantize it.'
    )
  model = lm.model('eval')
  # transformers is not to read positions that were never trained.
  origin = lm.hf_config.get('config.json', {}).get('model_type')
  with lm.bindings():
    fit = transformers_family.fit(model, lm.max_len, origin)
  safetensors_file.write_arrays(
    folder / 'model.safetensors', _tensors(model, fit), {'format': 'pt'}
  )
  files = transformers_config.files(lm, fit)
  files |= tokenizer.write_for_transformers(lm, folder)
  forced = transformers_files.FORCED_CLASSES.get(fit.model_type)
  own = files.get(transformers_files.CONFIG)
  if forced and own and transformers_files.class_name(own) != forced:
    raise refusal(
      f'it is a {fit.family.title}, whose text transformers would split as '
      f"{forced} does, and not as the model's own tokenizer"
    )
  for name, fields in files.items():
    (folder / name).write_text(json.dumps(fields, indent=2) + '\n', 'utf-8')
  _require_same(lm, importers.find(folder), fit.ours.vocab_size)


def _tensors(model: tl.Layer, fit: Fit) -> dict[str, np.ndarray]:
  """The model's weights in float32, named and laid out as its family's."""
  weights, shapes = tl.named(model), fit.theirs.weight_shapes()
  if extra := [name for name in weights if name not in shapes]:
    raise refusal(f'they have no place for {tree.some(extra)}')

  def array(name: str) -> np.ndarray:
    if name not in weights:  # A bias that only their model has.
      return np.zeros(shapes[name], np.float32)
    own = np.asarray(weights[name], np.float32)
    if name == 'PositionalEncoding.table':
      own = own[: fit.theirs.max_len]
    if own.shape != shapes[name]:
      raise refusal(f'{name} has shape {own.shape}, not {shapes[name]}')
    return own

  return fit.family.table(fit.family.read(fit.config)).write(shapes, array)


def _require_same(
  lm: LanguageModel, written: importers.Source, vocab_size: int
) -> None:
  """Raises unless the export has the model's settings, and gives its logits."""
  exported = LanguageModel(written.model_fn(), written.read())
  transformers_family.require_same_settings(
    lm.model('eval'), exported.model('eval')
  )
  n_start = len(tokenizer.opening(lm))
  length = min(
    _COMPARED_LENGTH, (lm.max_len or checks.NO_LIMIT) - lm.has_start_token
  )
  tokens = np.random.default_rng(0).integers(vocab_size, size=(1, length))
  source = tokens[:, ::-1] if lm.takes_source else None
  own = np.asarray(lm.logits(tokens, source))
  opened = np.pad(tokens, [(0, 0), (n_start, 0)])
  theirs = np.asarray(exported.logits(opened, source))[:, n_start:]
  gap = np.abs(theirs - own).max()
  if not gap <= _TOLERANCE * np.abs(own).max():
    raise refusal(
      'a layer has a setting that they lack, so the logits of the export '
      f'differ by {gap:.2g}'
    )
