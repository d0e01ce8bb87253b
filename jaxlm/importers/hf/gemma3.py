"""Gemma 3: sandwich norms, and local and global blocks with their own RoPE."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers import layouts
from jaxlm.importers.hf import llama, rope
from jaxlm.importers.hf.config_reader import FULL, SLIDING, ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec
from jaxlm.models.parts import depth

_NAMES = NameTable(
  llama.NAMES
  | {
    'block_{}.RMSNorm_2': 'model.layers.{}.pre_feedforward_layernorm',
    'block_{}.RMSNorm_3': 'model.layers.{}.post_feedforward_layernorm',
  },
  layouts={'*.scale': layouts.LESS_ONE},
  renamed={
    r'^(model\.)?language_model\.lm_head\.': 'lm_head.',
    r'^(model\.)?language_model\.(model\.)?': 'model.',
  },
  unused=[r'(model\.)?(vision_tower|multi_modal_projector)\..*'],
)
_DEFAULTS = {
  'vocab_size': 262208,
  'hidden_size': 2304,
  'intermediate_size': 9216,
  'num_hidden_layers': 26,
  'num_attention_heads': 8,
  'num_key_value_heads': 4,
  'head_dim': 256,
  'max_position_embeddings': 131072,
  'tie_word_embeddings': True,
}


def _rotary(config: ConfigReader, kind: str, max_len: int) -> LayerSpec:
  given = ConfigReader(config.section('rope_parameters')).section(kind)
  if kind == FULL:
    given |= config.section('rope_scaling')
    base = config.get('rope_theta', 1e6)
  else:
    base = config.get('rope_local_base_freq', 1e4)
  own = ConfigReader({'rope_parameters': given, 'rope_theta': base})
  return rope.read(own, max_len)


def _read_config(config: ConfigReader) -> Arguments:
  config.require(
    attn_logit_softcapping=None,
    final_logit_softcapping=None,
    partial_rotary_factor=1,
    use_bidirectional_attention=False,
  )
  sizes = llama.read_sizes(config)
  period = config.count('sliding_window_pattern', 6)
  blocks = depth(sizes['n_layers'])
  usual = [SLIDING if (i + 1) % period else FULL for i in blocks]
  kinds = config.layer_types(usual, [FULL, SLIDING])
  window = config.count('sliding_window', 4096)
  scale = config.number('query_pre_attn_scalar', 256) ** -0.5
  return sizes | {
    'attention': LayerSpec(tl.CausalAttention, scale=scale),
    'window': [window if kind == SLIDING else None for kind in kinds],
    'positions': [_rotary(config, kind, sizes['max_len']) for kind in kinds],
    'qk_norm': sizes['norm'],
    'output_norm': sizes['norm'],
    'ff_activation': config.activation(
      'hidden_activation', 'gelu_pytorch_tanh'
    ),
    'use_bias': config.flag('attention_bias', False),
    'ff_bias': False,
    'scale_embeddings': True,
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  llama.require_even_heads(decoder)
  config = llama.write_sizes(decoder)
  config |= {'layer_types': [], 'rope_parameters': {}}
  for block in decoder.blocks:
    window = block.mixer.keywords.get('window')
    config['layer_types'].append(kind := SLIDING if window else FULL)
    config |= {'sliding_window': window} if window else {}
    flat = rope.write(block.mixer.keywords.get('rotary'))
    scaling = flat.pop('rope_scaling', {'rope_type': 'default'})
    config['rope_parameters'][kind] = scaling | flat
  attention = decoder.settings(tl.CausalAttention)
  scale, activation = attention.get('scale'), config.pop('hidden_act')
  return config | {
    'hidden_activation': activation,
    'query_pre_attn_scalar': round(scale**-2) if scale else config['head_dim'],
    'attention_bias': attention.get('use_bias'),
  }


FAMILY = Family(
  title='Gemma 3',
  architecture='Gemma3ForCausalLM',
  names=_NAMES,
  read_config=_read_config,
  write_config=_write_config,
  defaults=_DEFAULTS,
  multimodal_type='gemma3',
  **llama.SHARED,
)
