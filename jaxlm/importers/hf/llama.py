"""Llama: rotary positions, RMSNorm, grouped heads and a gated feed-forward."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import rope
from jaxlm.importers.hf.config_reader import ConfigReader, activation_name
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec

_NAMES = NameTable(
  {
    'Embedding': 'model.embed_tokens',
    'block_{}.RMSNorm': 'model.layers.{}.input_layernorm',
    'block_{}.CausalAttention.q': 'model.layers.{}.self_attn.q_proj',
    'block_{}.CausalAttention.k': 'model.layers.{}.self_attn.k_proj',
    'block_{}.CausalAttention.v': 'model.layers.{}.self_attn.v_proj',
    'block_{}.CausalAttention.output': 'model.layers.{}.self_attn.o_proj',
    'block_{}.RMSNorm_1': 'model.layers.{}.post_attention_layernorm',
    'block_{}.FeedForward.gate': 'model.layers.{}.mlp.gate_proj',
    'block_{}.FeedForward.up': 'model.layers.{}.mlp.up_proj',
    'block_{}.FeedForward.down': 'model.layers.{}.mlp.down_proj',
    'RMSNorm': 'model.norm',
    'head': 'lm_head',
  }
)


def _read_config(config: ConfigReader) -> Arguments:
  config.require(
    partial_rotary_factor=1, rope_interleaved=False, sliding_window=None
  )
  config.require_full_attention()
  d_model = config.count('hidden_size', 4096)
  n_heads = config.count('num_attention_heads', 32)
  max_len = config.count('max_position_embeddings', 2048)
  return {
    'vocab_size': config.count('vocab_size', 32000),
    'd_model': d_model,
    'd_ff': config.count('intermediate_size', 11008),
    'n_layers': config.count('num_hidden_layers', 32),
    'n_heads': n_heads,
    'n_kv_heads': config.count('num_key_value_heads', n_heads),
    'd_head': config.count('head_dim', d_model // n_heads),
    'max_len': max_len,
    'positions': rope.read(config, max_len),
    'norm': LayerSpec(tl.RMSNorm, epsilon=config.number('rms_norm_eps', 1e-6)),
    'ff_activation': config.activation('hidden_act', 'silu'),
    'gated': True,
    'use_bias': config.flag('attention_bias', False),
    'ff_bias': config.flag('mlp_bias', False),
    'tie_embeddings': config.flag('tie_word_embeddings', False),
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  attention, mlp = decoder.blocks[0].settings()
  return {
    'vocab_size': decoder.vocab_size,
    'hidden_size': decoder.d_model,
    'intermediate_size': mlp.get('d_ff'),
    'num_hidden_layers': len(decoder.blocks),
    'num_attention_heads': attention.get('n_heads'),
    'num_key_value_heads': attention.get('n_kv_heads'),
    'head_dim': attention.get('d_head'),
    'max_position_embeddings': decoder.max_len,
    'hidden_act': activation_name(mlp.get('activation')),
    'rms_norm_eps': decoder.final_norm.keywords.get('epsilon'),
    'attention_bias': attention.get('use_bias'),
    'mlp_bias': mlp.get('use_bias'),
    'tie_word_embeddings': decoder.tie_embeddings,
    **rope.write(attention.get('rotary')),
  }


FAMILY = Family(
  title='Llama',
  architecture='LlamaForCausalLM',
  prefix='model.',
  names=_NAMES,
  read_config=_read_config,
  write_config=_write_config,
  alternative_keys=rope.KEYS,
  dropout_keys={'attention_dropout': 'attention_dropout'},
)
