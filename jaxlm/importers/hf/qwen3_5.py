"""Qwen3.5: Gated DeltaNet in most blocks, and gated attention in the others."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers import layouts
from jaxlm.importers.hf import llama, rope
from jaxlm.importers.hf.config_reader import FULL, ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec
from jaxlm.models.parts import depth

_LINEAR = 'linear_attention'
_OURS, _THEIRS = 'block_{}.GatedDeltaNet', 'model.layers.{}.linear_attn'
_NAMES = {
  **llama.NAMES,
  'block_{}.CausalAttention.gate': 'model.layers.{}.self_attn.q_proj',
  **{f'{_OURS}.{name}': f'{_THEIRS}.in_proj_qkv' for name in 'qkv'},
  **{f'{_OURS}.{name}_conv': f'{_THEIRS}.conv1d' for name in 'qkv'},
  f'{_OURS}.gate': f'{_THEIRS}.in_proj_z',
  f'{_OURS}.rate': f'{_THEIRS}.in_proj_b',
  f'{_OURS}.step': f'{_THEIRS}.in_proj_a',
  f'{_OURS}.Decay.log_rate': f'{_THEIRS}.A_log',
  f'{_OURS}.Decay.step_bias': f'{_THEIRS}.dt_bias',
  f'{_OURS}.RMSNorm': f'{_THEIRS}.norm',
  f'{_OURS}.output': f'{_THEIRS}.out_proj',
}
_DEFAULTS = {
  'vocab_size': 248320,
  'intermediate_size': 12288,
  'num_attention_heads': 16,
  'num_key_value_heads': 4,
  'head_dim': 256,
  'max_position_embeddings': 32768,
  'partial_rotary_factor': 0.25,
}


def _names(arguments: Arguments) -> NameTable:
  return NameTable(
    _NAMES,
    by_head={'*.CausalAttention.q.*': arguments.get('n_heads', 1)},
    layouts={
      '*_conv.kernel': layouts.CONV1D,
      '*.GatedDeltaNet.RMSNorm.scale': None,
      '*.scale': layouts.LESS_ONE,
    },
    renamed={r'^(model\.)?language_model\.': 'model.'},
    unused=[r'((model\.)?visual|mtp)\..*'],
  )


def _read_config(config: ConfigReader) -> Arguments:
  # transformers gives the convolutions this activation too.
  config.require(hidden_act='silu', attn_output_gate=True)
  sizes = llama.read_sizes(config)
  period = config.count('full_attention_interval', 4)
  blocks = depth(sizes['n_layers'])
  usual = [_LINEAR if (i + 1) % period else FULL for i in blocks]
  kinds = config.layer_types(usual, [FULL, _LINEAR])
  linear = LayerSpec(
    tl.GatedDeltaNet,
    n_heads=config.count('linear_num_value_heads', 32),
    n_key_heads=config.count('linear_num_key_heads', 16),
    d_head=config.count('linear_key_head_dim', 128),
    d_value=config.count('linear_value_head_dim', 128),
    kernel_size=config.count('linear_conv_kernel_dim', 4),
    epsilon=sizes['norm'].keywords['epsilon'],
  )
  if FULL not in kinds:
    of_attention = 'n_heads', 'n_kv_heads', 'd_head', 'max_len'
    kept = {k: v for k, v in sizes.items() if k not in of_attention}
    return kept | {'attention': linear}
  full = LayerSpec(tl.CausalAttention, output_gate=True)
  return sizes | {
    'attention': [full if kind == FULL else linear for kind in kinds],
    # On text, the three sections of its multimodal RoPE have one position.
    'positions': rope.read(config, sizes['max_len'], may_be_partial=True),
    'qk_norm': sizes['norm'],
    'use_bias': config.flag('attention_bias', False),
    'ff_bias': False,
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  attention = decoder.settings(tl.CausalAttention)
  linear = decoder.settings(tl.GatedDeltaNet)
  config = llama.write_layout(decoder) | {
    'layer_types': [
      _LINEAR if block.has(tl.GatedDeltaNet) else FULL
      for block in decoder.blocks
    ],
    'partial_rotary_factor': rope.fraction(attention.get('rotary')),
    'attention_bias': attention.get('use_bias'),
    'linear_num_value_heads': linear.get('n_heads'),
    'linear_num_key_heads': linear.get('n_key_heads'),
    'linear_key_head_dim': linear.get('d_head'),
    'linear_value_head_dim': linear.get('d_value'),
    'linear_conv_kernel_dim': linear.get('kernel_size'),
  }
  return {key: value for key, value in config.items() if value is not None}


FAMILY = Family(
  title='Qwen3.5',
  architecture='Qwen3_5ForCausalLM',
  names=_names,
  read_config=_read_config,
  write_config=_write_config,
  defaults=_DEFAULTS,
  multimodal_type='qwen3_5',
  **llama.SHARED,
)
