"""An adapter as Hugging Face's PEFT library loads it."""

import dataclasses
import functools
import json
import os
import pathlib
import re
import statistics
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm import config as gin_config
from jaxlm.checkpoints.formats import safetensors_file
from jaxlm.decoding import checks
from jaxlm.decoding.lengths import Lengths
from jaxlm.export import tokenizer, transformers_family
from jaxlm.export.transformers_family import Fit
from jaxlm.importers import NameTable, Source, adapters, peft_folder
from jaxlm.importers.layouts import Shape
from jaxlm.importers.peft_folder import STACKS, Factors
from jaxlm.importers.source import Adapter
from jaxlm.transforms import lora
from jaxlm.verification.running import predict_mode

# PEFT names a model's parameters, which may differ from its file's tensors.
_IN_MEMORY = {
  r'\.block_sparse_moe\.': '.mlp.',
  r'\*\.(gate_proj|up_proj|w1|w3)\.weight': 'gate_up_proj',
  r'\*\.(down_proj|w2)\.weight': 'down_proj',
  r'^embed_out\b': 'lm_head',
}
# AutoModelForCausalLM gives the whole of this multimodal model.
_IN_GEMMA3 = {r'^model\.': 'model.language_model.'}
# PEFT refuses to adapt it, as Mamba's fused kernel would bypass the adapter.
_MAMBA_OUTPUT = '.mixer.out_proj.weight'


def write(source: Source, folder: pathlib.Path, imports: Sequence[str]) -> None:
  """Writes a source's adapter, joined with any that are under it."""
  chain: list[Adapter] = []
  base = source
  while base.adapter is not None:
    chain.insert(0, base.adapter())
    base = chain[0].base
  name, scale = chain[0].base_name, chain[-1].scale
  fit, text = _fit(source, base, name, imports)
  table, shapes = _table(fit, base), fit.theirs.weight_shapes()
  shared = peft_folder.shared_embedding(fit.family, table, shapes)
  terms, whole = _joined(chain, scale)

  factors: dict[str, Factors] = {}
  merged: list[str] = []
  for tensor, columns in table.columns(shapes).items():
    if not terms.keys() & columns.keys():
      continue
    if tensor in shared or tensor.endswith(_MAMBA_OUTPUT):
      merged += columns
    else:
      factors[tensor] = _fused(terms, columns)
  if not factors:
    raise ValueError(
      'PEFT can adapt none of the matrices that this adapter does. Export the '
      'merged model with --format hf.'
    )
  originals = functools.cache(lambda: adapters.arrays(base.read()))

  def array(weight: str) -> np.ndarray:
    own = whole[weight] if weight in whole else originals().get(weight)
    if own is None:  # A bias that only their model has.
      return np.zeros(shapes[weight], np.float32)
    # The base's export shortens a table of positions.
    value = adapters.narrowed(own, None)[: shapes[weight][0]]
    changes = terms[weight] if weight in merged else []
    return sum((scale * a @ b for a, b in changes), value)

  changed = {table.tensor(weight) for weight in [*whole, *merged]}
  # A module that PEFT is to save needs its bias too.
  changed |= {re.sub(r'\.weight$', '.bias', tensor) for tensor in changed}
  replaced = table.write(
    [x for x in shapes if table.tensor(x) in changed], array
  )
  embeddings = {table.tensor(x) for x in shapes if x.endswith('.embedding')}
  config = _ranks(factors, scale) | {
    'peft_type': 'LORA',
    'peft_version': '{}.{}.0'.format(*peft_folder.VERSION),
    'task_type': 'SEQ_2_SEQ_LM' if text.takes_source else 'CAUSAL_LM',
    'base_model_name_or_path': _base_name(name, base),
    'inference_mode': True,
    'fan_in_fan_out': bool(table.untransposed),
    **_saved(replaced, {*factors, *shared}, table, shapes),
  }
  safetensors_file.write_arrays(
    folder / peft_folder.WEIGHTS[0],
    _tensors(factors, replaced, embeddings),
    {'format': 'pt'},
  )
  files = tokenizer.write_for_transformers(text, folder)
  for file, fields in (files | {peft_folder.CONFIG: config}).items():
    (folder / file).write_text(json.dumps(fields, indent=2) + '\n', 'utf-8')


def _fit(
  source: Source, base: Source, name: str, imports: Sequence[str]
) -> tuple[Fit, tokenizer.Unloaded]:
  """The base as the hf format has it, and what the tokenizer's files need."""
  origin = base.hf_config.get('config.json', {}).get('model_type')
  fits: list[Fit] = []
  for each in base, source:
    with gin_config.isolated():
      model_fn = each.parse(imports, ())
      model = model_fn(mode='eval')
      limited = predict_mode(model_fn) or model
      max_len = Lengths.of(limited, None, each.trained_length).max_len
      context = fits[0].ours.max_len if fits else max_len
      fits.append(transformers_family.fit(model, context, origin))
  theirs, ours = (fit.config | {'model_type': fit.model_type} for fit in fits)
  if odd := [x for x in theirs | ours if theirs.get(x) != ours.get(x)]:
    raise ValueError(
      f'The adapter was trained with another {odd[0]} than {name} has, and '
      'PEFT cannot change that. Export the merged model with --format hf.'
    )
  own, ends = source.tokenizer, source.end_tokens
  if ends is None:
    ends = [own.end_token] if own and own.end_token is not None else []
  has_start, takes_source = checks.has_start_token(model), model.n_in > 1
  return fits[0], tokenizer.Unloaded(
    own, source.hf_config, ends, max_len, has_start, takes_source
  )


def _table(fit: Fit, base: Source) -> NameTable:
  table = fit.family.table(fit.family.read(fit.config))
  names = dict(table.names)
  renamed = _IN_MEMORY | (_IN_GEMMA3 if base.hf_type == 'gemma3' else {})
  for pattern, replacement in renamed.items():
    names = {key: re.sub(pattern, replacement, x) for key, x in names.items()}
  return dataclasses.replace(table, names=names)


def _base_name(name: str, base: Source) -> str | None:
  if base.hf_type is None:
    warnings.warn(
      f'transformers cannot read {name}, the base of this adapter. Export that '
      'too, with --format hf.',
      stacklevel=1,
    )
    return None
  return os.path.abspath(name) if os.path.exists(name) else name


def _joined(
  chain: Sequence[Adapter], scale: float
) -> tuple[dict[str, list[Factors]], dict[str, Any]]:
  """What adapters do to the first one's base, with all products at one scale.

  Returns:
    By weight, the factors of each product that is added to it; and the weights
    that are replaced before that.
  """
  terms: dict[str, list[Factors]] = {}
  whole = {}
  for adapter in chain:
    own = adapter.weights
    for name in own:
      if not name.endswith((lora.A, lora.B)):
        whole[name] = own[name]
        terms.pop(name, None)  # It was trained from the merged matrix.
    for name in (x.removesuffix(lora.A) for x in own if x.endswith(lora.A)):
      a, b = (adapters.narrowed(own[name + x], None) for x in (lora.A, lora.B))
      terms.setdefault(name, []).append((a, b * (adapter.scale / scale)))
  return terms, whole


def _fused(
  terms: Mapping[str, list[Factors]], columns: Mapping[str, np.ndarray]
) -> Factors:
  """One pair for a tensor, in which b is zero outside each weight's columns."""
  width = sum(map(len, columns.values()))
  blocks: dict[bytes, Factors] = {}  # Weights that share an a share its rank.
  for weight, own in columns.items():
    for a, b in terms.get(weight, ()):
      empty = np.zeros((*b.shape[:-1], width), np.float32)
      blocks.setdefault(a.tobytes(), (a, empty))[1][..., own] += b
  first, second = zip(*blocks.values(), strict=True)
  return np.concatenate(first, -1), np.concatenate(second, -2)


def _ranks(factors: Mapping[str, Factors], scale: float) -> dict[str, Any]:
  """The config's entries for what is adapted, and at which rank."""
  ranks = {
    x.removesuffix('.weight'): a.shape[-1] for x, (a, _) in factors.items()
  }
  usual = statistics.mode(ranks.values())
  others = {re.escape(x): rank for x, rank in ranks.items() if rank != usual}
  stacks = [tensor for tensor in factors if tensor.endswith(STACKS)]
  return {
    'r': usual,
    'lora_alpha': scale * usual,
    'rank_pattern': others,
    'alpha_pattern': {x: scale * rank for x, rank in others.items()},
    'target_modules': [x for x in ranks if x not in stacks],
    'target_parameters': stacks or None,
  }


def _saved(
  replaced: Collection[str],
  fixed: Collection[str],
  table: NameTable,
  shapes: Mapping[str, Shape],
) -> dict[str, Any]:
  """The config's entries for the tensors that replace the base's.

  PEFT keeps its own copy of a module that is replaced whole, unless it has a
  tensor in `fixed`. It loads any other tensor into the base itself.
  """
  kept = {*table.columns(shapes)}.difference(replaced).union(fixed)
  modules = {tensor.rpartition('.')[0] for tensor in replaced}
  copied = {m for m in modules if not any(x.startswith(f'{m}.') for x in kept)}
  has_bias = any(f'{module}.bias' in replaced for module in modules - copied)
  return {
    'modules_to_save': sorted(copied) or None,
    'bias': 'all' if has_bias else 'none',
  }


def _tensors(
  factors: Mapping[str, Factors],
  replaced: Mapping[str, np.ndarray],
  embeddings: Collection[str],
) -> dict[str, np.ndarray]:
  """By PEFT's names. Each wrapper of a module has it as its `base_layer`."""
  tensors, innermost = {}, dict[str, str]()
  for tensor in sorted(factors, key=lambda x: x.endswith(STACKS[0])):
    module, (a, b) = tensor.rpartition('.')[0], factors[tensor]
    wrapper = innermost.get(module, module)
    innermost[module] = f'{wrapper}.base_layer'
    if a.ndim == 3:  # Experts are the major axis in A, and the minor one in B.
      a, b = np.hstack(list(a)), b.swapaxes(0, 1).reshape(-1, b.shape[-1])
    form = 'lora_embedding_{}' if tensor in embeddings else 'lora_{}.weight'
    tensors[f'{wrapper}.{form.format("A")}'] = a.T
    tensors[f'{wrapper}.{form.format("B")}'] = b.T
  for tensor, value in replaced.items():
    module, _, last = tensor.rpartition('.')
    name = f'{innermost.get(module, module)}.{last}'
    tensors[name] = value.mT if last in STACKS else value
  return {peft_folder.PREFIX + name: x for name, x in tensors.items()}
