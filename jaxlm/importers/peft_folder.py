"""LoRA adapters as Hugging Face's PEFT library saves them."""

import dataclasses
import pathlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlm import hub, tokenizers
from jaxlm.checkpoints import Saved, Stored
from jaxlm.checkpoints.formats import safetensors_file, torch_file
from jaxlm.checkpoints.saved import read_json
from jaxlm.core import binding, tree
from jaxlm.importers import adapters, hf, layouts
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.layouts import Shape
from jaxlm.importers.name_table import NameTable, Tensors
from jaxlm.importers.source import Adapter, Source
from jaxlm.transforms import lora

# [..., inputs, rank] and [..., rank, outputs].
Factors = tuple[np.ndarray, np.ndarray]

CONFIG = 'adapter_config.json'
WEIGHTS = 'adapter_model.safetensors', 'adapter_model.bin'
PREFIX = 'base_model.model.'
# The stacks of experts in transformers 5. PEFT wraps them in this order, so
# if both are adapted, the first one's factors are under `base_layer`.
STACKS = 'gate_up_proj', 'down_proj'
# Some versions before this one swap the two factors of a stack.
VERSION = 0, 22

_FACTOR = r'(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))'
# With bias='all', a saved module's bias has two more names, which go unread.
_SPARE = r'\.(original_module|modules_to_save)(?=\..*bias$)'
_CHOICES: dict[str, tuple[Any, ...]] = {
  'peft_type': ('LORA',),
  'task_type': (None, 'CAUSAL_LM', 'SEQ_2_SEQ_LM'),
  # Most of the others also change the base's weights.
  'init_lora_weights': (None, True, False, 'gaussian', 'eva', 'orthogonal'),
}
# Any other option must be off, so that one from a later PEFT is refused too.
_UNDERSTOOD = (
  *_CHOICES,
  *('base_model_name_or_path', 'revision', 'peft_version', 'r', 'lora_alpha'),
  *('use_rslora', 'rank_pattern', 'alpha_pattern', 'target_parameters'),
  # The tensors show what these did.
  *('target_modules', 'exclude_modules', 'modules_to_save', 'bias'),
  *('layers_to_transform', 'layers_pattern', 'ensure_weight_tying'),
  # These matter only in training, or together with an option that is refused.
  *('auto_mapping', 'inference_mode', 'lora_dropout', 'fan_in_fan_out'),
  *('eva_config', 'corda_config', 'loftq_config', 'runtime_config'),
  *('megatron_core', 'qalora_group_size'),
)


def download(name: str, folder: pathlib.Path) -> pathlib.Path:
  """Fetches an adapter's weights into the `folder` that has its config."""
  _read_config(folder)
  for file in WEIGHTS:
    if hub.download(name, [file], folder).joinpath(file).exists():
      break
  return folder


def find(
  path: pathlib.Path,
  tokenizer: tokenizers.Tokenizer | None,
  base: object,
  find_base: Callable[[str], tuple[str, Source]],
) -> Source | None:
  """The merged model of a folder that has an adapter_config.json, or None.

  Args:
    path: The folder, or one of the adapter's files.
    tokenizer: If given, `find_base` gives it to the base.
    base: What the user gave in place of the base that is named, or None.
    find_base: From the recorded name to the base's name and source.
  """
  folder = path.parent if path.name in (CONFIG, *WEIGHTS) else path
  if not (folder / CONFIG).is_file():
    return None
  config, tensors = _read_config(folder), _tensors(folder)
  named = config.get('base_model_name_or_path')
  if base is None and not named:
    raise ValueError(f'{folder} names no base. Give it as base= or --base.')
  if base is None and (revision := config.get('revision', 'main')) != 'main':
    raise ValueError(
      f'{folder} is for revision {revision!r} of {named}. Give a copy of that '
      'as base= or --base.'
    )
  name, source = find_base(str(named))
  if not (model := source.hf_config.get('config.json')):
    raise ValueError(
      f'{folder} has the names of transformers, and {name} did not come from '
      'there. Export that with --format hf, and give the result as the base.'
    )
  family = hf.families(kind := model['model_type'])[kind]
  table, saved = family.table(family.read(model)), source.read()
  shapes = {key: x.shape for key, x in dict(saved.weights).items()}
  shared = shared_embedding(family, table, shapes)
  whole = {
    key.replace('.base_layer', ''): tensor
    for key, tensor in tensors.items()
    if not re.fullmatch(_FACTOR, key)
  }
  try:
    factors = dict(_factors(tensors, config))
  except (ValueError, re.error) as error:
    raise ValueError(f'{folder}: {error}') from None
  weights = _our_factors(factors, table, shapes, shared, folder)
  weights |= _our_weights(whole, config, table, shapes, shared, folder)
  adapter = Adapter(source, name, weights, 1.0)
  if tokenizer is None and (own := tokenizers.find(folder)):
    source = dataclasses.replace(
      source, tokenizer=tokenizers.for_model(own, folder)
    )

  def read() -> Saved:
    return saved._replace(weights=adapters.merged(adapter), fetch=None)

  return dataclasses.replace(
    source, read=read, adapter=lambda: adapter, hf_type=None
  )


def shared_embedding(
  family: Family, table: NameTable, weights: Collection[str]
) -> list[str]:
  """The embedding's tensor and those tied to it, or [] if there are none."""
  tied = [] if 'head.kernel' in weights else [table.tensor('head.kernel')]
  copies = [*family.embedding_copies, *tied]
  return copies and [table.tensor(family.model.embedding), *copies]


def _read_config(folder: pathlib.Path) -> ConfigReader:
  fields = read_json(folder / CONFIG)
  odd = [key for key, x in _CHOICES.items() if fields.get(key) not in x]
  odd += [key for key, x in fields.items() if x and key not in _UNDERSTOOD]
  if odd:
    raise ValueError(
      f'{folder / CONFIG}: jaxlm does not implement '
      f'{odd[0]}={fields.get(odd[0])!r}. Merge the adapter in PEFT instead.'
    )
  return ConfigReader(fields)


def _tensors(folder: pathlib.Path) -> dict[str, Stored]:
  safe, pickled = (folder / file for file in WEIGHTS)
  if safe.exists():
    found = safetensors_file.tensors(safe)
  elif pickled.exists():
    found = torch_file.tensors(torch_file.read(pickled), pickled)
  else:
    raise FileNotFoundError(f'{folder} has no {" or ".join(WEIGHTS)}.')
  if not found:
    raise ValueError(f'The adapter in {folder} has no tensors.')
  return {
    name.removeprefix(PREFIX): tensor
    for name, tensor in found.items()
    if (plain := re.sub(_SPARE, '', name)) == name or plain not in found
  }


def _is_listed(name: str, endings: Collection[str]) -> bool:
  return any(f'.{name}'.endswith(f'.{ending}') for ending in endings)


def _factors(
  tensors: Tensors, config: ConfigReader
) -> Iterator[tuple[str, Factors]]:
  """Each adapted matrix's name in transformers, and its scaled factors."""
  modules: dict[str, dict[str, np.ndarray]] = {}
  for name, tensor in tensors.items():
    if match := re.fullmatch(_FACTOR, name):
      if len(tensor.shape) != 2 or not jnp.issubdtype(
        tensor.dtype, jnp.floating
      ):
        raise ValueError(f'{name} is not a matrix of floats.')
      pair = modules.setdefault(match[1], {})
      pair[match[2] or match[3]] = tensor.read('float32').T
  parameters = config.listed('target_parameters')
  for wrapper, pair in modules.items():
    if len(pair) != 2:
      raise ValueError(f'{wrapper} has only one of lora_A and lora_B.')
    module = wrapper.removesuffix('.base_layer')
    is_stack = module.endswith('.experts')
    candidates = (f'{module}.{x}' for x in (STACKS if is_stack else ['weight']))
    targets = [x for x in candidates if _is_listed(x, parameters)]
    target = targets[-1 if module == wrapper else 0] if targets else wrapper
    rank, scale = _rank_and_scale(config, target)
    a, b = pair['A'], pair['B'] * np.float32(scale)
    if is_stack and not targets:
      raise ValueError(f'target_parameters has nothing of {module}.')
    n_experts = a.shape[1] // rank if is_stack else 1
    if not a.shape[1] == len(b) == n_experts * rank > 0:
      raise ValueError(
        f'the factors of {target} have shapes {a.T.shape} and {b.T.shape}, but '
        f'the config gives it rank {rank}.'
      )
    if not is_stack:
      yield target.removesuffix('.weight') + '.weight', (a, b)
      continue
    version = re.findall(r'\d+', str(config.get('peft_version')))
    if len(a) == b.shape[1] and tuple(map(int, version)) < VERSION:
      raise ValueError(
        f'{target} is square, so its shapes do not show the layout that this '
        'peft_version gave its factors.'
      )
    kinds = target.rpartition('.')[2].removesuffix('_proj').split('_')
    for kind, part in zip(kinds, np.array_split(b, len(kinds), 1), strict=True):
      for i in range(n_experts):
        own = a[:, i * rank : (i + 1) * rank], part[i::n_experts]
        yield f'{module}.{i}.{kind}_proj.weight', own


def _rank_and_scale(config: ConfigReader, target: str) -> tuple[int, float]:
  for key, patterns in ('r', 'rank_pattern'), ('lora_alpha', 'alpha_pattern'):
    for pattern, value in config.section(patterns).items():
      if re.fullmatch(rf'(.*\.)?({pattern})', target):
        config = config.replace(**{key: value})
        break
  rank, alpha = config.count('r', 8), config.number('lora_alpha', 8, True)
  return rank, alpha / (rank**0.5 if config.flag('use_rslora', False) else rank)


def _our_factors(
  given: Mapping[str, Factors],
  table: NameTable,
  shapes: Mapping[str, Shape],
  shared: Collection[str],
  folder: pathlib.Path,
) -> dict[str, Any]:
  """The weights that a tensor fuses all get its a, and their own part of b."""
  factors = {
    own: pair for name, pair in given.items() if (own := table.rename(name))
  }
  if tied := [name for name in shared if name in factors]:
    raise ValueError(
      f'{folder} adapts {tied[0]}, which the base ties to another layer. jaxlm '
      'keeps one matrix for both.'
    )
  weights: dict[str, np.ndarray] = {}
  for tensor, columns in table.columns(shapes).items():
    shape = shapes[next(iter(columns))]
    count = shape[0] if '*' in tensor else 1
    names = [tensor.replace('*', str(i)) for i in range(count)]
    if not (pairs := {x: factors.pop(x) for x in names if x in factors}):
      continue
    binding.require_names(pairs, names, folder)
    rank = len(pairs[names[0]][1])
    width = sum(map(len, columns.values()))
    needed = (*shape['*' in tensor : -1], rank), (rank, width)
    for name, (a, b) in pairs.items():
      if (a.shape, b.shape) != needed:
        raise ValueError(
          f'The factors of {name} have shapes {a.T.shape} and {b.T.shape} in '
          f'{folder}, but the base needs {needed[0][::-1]} and {(width, rank)}.'
        )
    stacks = map(np.stack, zip(*pairs.values(), strict=True))
    a, b = stacks if '*' in tensor else pairs[tensor]
    for weight, part in columns.items():
      weights |= {weight + lora.A: a, weight + lora.B: b[..., part]}
  if factors:
    raise ValueError(
      f'{folder} adapts {tree.some(list(factors))}, which its base lacks.'
    )
  return weights


def _our_weights(
  given: Tensors,
  config: ConfigReader,
  table: NameTable,
  shapes: Mapping[str, Shape],
  shared: list[str],
  folder: pathlib.Path,
) -> dict[str, Stored]:
  """The tensors that replace the base's, as our weights."""
  tensors = table.standard(layouts.unstacked(given), folder)
  if copies := {x: tensors.pop(x) for x in shared if x in tensors}:
    # PEFT copies a module that it is to save, and so unties it.
    saved = config.listed('modules_to_save')
    is_untied = any(
      table.rename(x) in shared and _is_listed(x.rpartition('.')[0], saved)
      for x in given
    )
    first, *others = (x.read('float32') for x in copies.values())
    if (is_untied and len(copies) < len(shared)) or not all(
      np.array_equal(first, x) for x in others
    ):
      raise ValueError(
        f'{folder} does not give {" and ".join(shared)} the same values, and '
        'the base ties them. jaxlm keeps one matrix for both.'
      )
    tensors[shared[0]] = next(iter(copies.values()))
  replaced = {
    weight: shape
    for weight, shape in shapes.items()
    if table.tensor(weight).replace('*', '0') in tensors
  }
  return table.read(tensors, replaced, folder)
