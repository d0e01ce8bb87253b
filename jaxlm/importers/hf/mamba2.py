"""Mamba-2: blocks of one state space layer each, with no feed-forward."""

import math
from typing import Any

from jaxlm import layers as tl
from jaxlm.importers import layouts
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec

_OURS, _THEIRS = 'block_{}.Mamba2', 'backbone.layers.{}.mixer'
_INPUTS = 'gate', 'x', 'b', 'c', 'step'
_NAMES = NameTable(
  {
    'Embedding': 'backbone.embeddings',
    'block_{}.RMSNorm': 'backbone.layers.{}.norm',
    **{f'{_OURS}.{name}': f'{_THEIRS}.in_proj' for name in _INPUTS},
    **{f'{_OURS}.{name}_conv': f'{_THEIRS}.conv1d' for name in 'xbc'},
    f'{_OURS}.Decay.log_rate': f'{_THEIRS}.A_log',
    f'{_OURS}.Decay.step_bias': f'{_THEIRS}.dt_bias',
    f'{_OURS}.skip.scale': f'{_THEIRS}.D',
    f'{_OURS}.norm': f'{_THEIRS}.norm',
    f'{_OURS}.output': f'{_THEIRS}.out_proj',
    'RMSNorm': 'backbone.norm_f',
    'head': 'lm_head',
  },
  layouts={'*_conv.kernel': layouts.CONV1D},
  renamed={r'\bembedding\.': 'embeddings.'},
)
# Newer versions write infinity as an object, to keep to JSON's grammar.
_NO_LIMITS = [0, math.inf], [0, {'__float__': 'Infinity'}]


def _read_config(config: ConfigReader) -> Arguments:
  config.require(hidden_act='silu')
  if config.get('time_step_limit') not in _NO_LIMITS:
    config.require(time_step_limit=None)
  d_model, expand = config.count('hidden_size', 4096), config.count('expand', 2)
  d_head = config.count('head_dim', 64)
  if config.count('num_heads', 128) * d_head != expand * d_model:
    raise ValueError('num_heads * head_dim must be expand * hidden_size.')
  epsilon = config.number('layer_norm_epsilon', 1e-5)
  mixer = LayerSpec(
    tl.Mamba2,
    d_state=config.count('state_size', 128),
    expand=expand,
    n_groups=config.count('n_groups', 8),
    kernel_size=config.count('conv_kernel', 4),
    conv_bias=config.flag('use_conv_bias', True),
    epsilon=epsilon,
  )
  return {
    'vocab_size': config.count('vocab_size', 32768),
    'd_model': d_model,
    'n_layers': config.count('num_hidden_layers', 64),
    'd_head': d_head,
    'attention': mixer,
    'feed_forward': None,
    'norm': LayerSpec(tl.RMSNorm, epsilon=epsilon),
    'use_bias': config.flag('use_bias', False),
    'tie_embeddings': config.flag('tie_word_embeddings', False),
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  if not (mixer := decoder.settings(tl.Mamba2)):
    raise ValueError('it has no Mamba2')
  return {
    'vocab_size': decoder.vocab_size,
    'hidden_size': decoder.d_model,
    'num_hidden_layers': len(decoder.blocks),
    'num_heads': mixer['expand'] * decoder.d_model // mixer['d_head'],
    'head_dim': mixer['d_head'],
    'state_size': mixer['d_state'],
    'expand': mixer['expand'],
    'n_groups': mixer['n_groups'],
    'conv_kernel': mixer['kernel_size'],
    'use_conv_bias': mixer['conv_bias'],
    'use_bias': mixer['use_bias'],
    'layer_norm_epsilon': decoder.final_norm.keywords.get('epsilon'),
    'tie_word_embeddings': decoder.tie_embeddings,
  }


FAMILY = Family(
  title='Mamba-2',
  architecture='Mamba2ForCausalLM',
  prefix='backbone.',
  names=_NAMES,
  read_config=_read_config,
  write_config=_write_config,
)
