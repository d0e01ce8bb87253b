"""Prints docs/api.md from the docstrings: `make reference`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

# Each module's public names; None for all that it has.
MODULES = {
  'jaxlm': 'load LanguageModel',
  'jaxlm.layers': None,
  'jaxlm.models': None,
  'jaxlm.decoding': 'Engine Generator PrefixCache Request Sampling',
  'jaxlm.data': None,
  'jaxlm.tokenizers': 'load train_bpe Tokenizer',
  'jaxlm.optimizers': None,
  'jaxlm.supervised.training': None,
  'jaxlm.supervised.trainer_lib': None,
  'jaxlm.supervised.lr_schedules': None,
  'jaxlm.supervised.callbacks': None,
  'jaxlm.supervised.history': None,
  'jaxlm.supervised.decoding': None,
  'jaxlm.training': (
    'SFT DPO GRPO Rollouts rollout_inputs exact_match MeanReward LoRA'
  ),
  'jaxlm.transforms.lora': 'merged',
  'jaxlm.rl': None,
  'jaxlm.rl.space_serializer': 'create SpaceSerializer BoxSpaceSerializer',
  'jaxlm.export': 'save save_adapter to_tensorflow',
  'jaxlm.importers': (
    'convert register_family Family ConfigReader NameTable Layout'
  ),
  'jaxlm.testing': (
    'assert_causal assert_eval_equals_predict assert_isolates_documents'
  ),
  'jaxlm.planning': 'plan',
  'jaxlm.hosts': 'join',
  'jaxlm.shapes': 'ShapeDtype signature splice_signatures',
}
WITH_METHODS = {
  *('LanguageModel', 'Layer', 'Context', 'Tokenizer', 'Optimizer', 'Loop'),
  *('TrainingStepCallback', 'History', 'SerializedModel'),
  *('Weighted', 'LayerCache', 'Engine', 'Generator'),
}


def _is_ours(value: Any) -> bool:
  is_code = inspect.isclass(value) or inspect.isfunction(value)
  return is_code and value.__module__.startswith('jaxlm.')


def _node(value: Any) -> Any:
  return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _arguments(function: Any) -> str:
  """As the source has them, without their types."""
  arguments = _node(inspect.unwrap(function)).args
  arguments.args = [x for x in arguments.args if x.arg not in ('self', 'cls')]
  for node in ast.walk(arguments):
    if isinstance(node, ast.arg):
      node.annotation = None
  return ast.unparse(arguments)


def _signature(name: str, value: Any) -> str:
  if not inspect.isclass(value):
    return f'{name}({_arguments(value)})'
  for node in (_node(x) for x in value.__mro__ if _is_ours(x)):
    if any(getattr(x, 'name', '') == '__init__' for x in node.body):
      return f'{name}({_arguments(value.__init__)})'
  fields = inspect.get_annotations(value)
  return f'{name}({", ".join(fields)})'


def _prose(value: Any) -> str:
  text = re.sub(r'\n {4,}', ' ', inspect.cleandoc(value.__doc__ or ''))
  text = re.sub(r'^ {2}([*\w]+):', r'- `\1`:', text, flags=re.MULTILINE)
  return re.sub(r'^(Args|Attributes|Returns):$', r'\1:\n', text, flags=re.M)


def undocumented() -> list[str]:
  """The public names that have no docstring of their own."""
  return [
    f'{path}.{name}'
    for path in MODULES
    for name, value in _public(path)
    if not ast.get_docstring(_node(inspect.unwrap(value)))
  ]


def _public(path: str) -> list[tuple[str, Any]]:
  module, names = importlib.import_module(path), MODULES[path]
  listed = names.split() if names else sorted(vars(module))
  found = [(name, getattr(module, name)) for name in listed if name[0] != '_']
  return [(name, value) for name, value in found if _is_ours(value)]


def _entry(level: int, name: str, value: Any) -> Iterator[str]:
  yield f'{"#" * level} {name}'
  yield f'`{_signature(name, value)}`'
  if inspect.isfunction(value) or ast.get_docstring(_node(value)):
    yield _prose(value)
  is_in_halves = name in ('Layer', 'LanguageModel')
  classes = reversed(value.__mro__) if is_in_halves else [value]
  members = {k: x for each in classes for k, x in vars(each).items()}
  for key, member in members.items() if name in WITH_METHODS else ():
    if inspect.isfunction(member) and member.__doc__ and key[0] != '_':
      yield from _entry(level + 1, f'{name}.{key}', member)


def reference() -> str:
  parts = [
    '# API reference',
    '`make reference` writes this from the docstrings.',
  ]
  for path in MODULES:
    parts.append(f'## {path}')
    for name, value in _public(path):
      parts += _entry(3, name, value)
  return '\n\n'.join(filter(None, parts)) + '\n'


if __name__ == '__main__':
  print(reference(), end='')
