"""The model families of Hugging Face's transformers, and how to add one."""

import importlib.metadata

from jaxlm.importers.hf import (
  ctrl,
  deepseek_v3,
  gemma3,
  gpt2,
  gpt_neox,
  llama,
  mamba2,
  mistral,
  qwen,
  qwen3_5,
  t5_family,
)
from jaxlm.importers.hf.family import Family

# By the `model_type` of a config.json. An export tries them in this order.
FAMILIES = {
  'gpt2': gpt2.FAMILY,
  'llama': llama.FAMILY,
  'mistral': mistral.MISTRAL,
  'qwen2': qwen.QWEN2,
  'qwen3': qwen.QWEN3,
  'gemma3_text': gemma3.FAMILY,
  'gpt_neox': gpt_neox.FAMILY,
  'mixtral': mistral.MIXTRAL,
  'qwen3_moe': qwen.QWEN3_MOE,
  'deepseek_v3': deepseek_v3.FAMILY,
  'mamba2': mamba2.FAMILY,
  'qwen3_5_text': qwen3_5.FAMILY,
  'ctrl': ctrl.FAMILY,
  't5': t5_family.FAMILY,
}


def register_family(model_type: str, family: Family) -> None:
  """Has this process read and write the folders of one more `model_type`.

  Args:
    model_type: As a config.json has it. One that jaxlm knows is replaced.
    family: Its config functions and its name table.
  """
  if not isinstance(family, Family):
    raise TypeError(f'Expected a Family for {model_type!r}, not {family!r}.')
  FAMILIES[model_type] = family


def families(model_type: str | None) -> dict[str, Family]:
  """`FAMILIES`, with any that an installed package declares for this type."""
  if model_type is not None and model_type not in FAMILIES:
    group = 'jaxlm.families'
    for entry in importlib.metadata.entry_points(group=group, name=model_type):
      register_family(model_type, entry.load())
  return FAMILIES
