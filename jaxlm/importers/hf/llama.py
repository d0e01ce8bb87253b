"""Llama: rotary positions, RMSNorm, grouped heads and a gated feed-forward.

Most later families are Llama with changes, and share these names and keys.
"""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import rope
from jaxlm.importers.hf.config_reader import ConfigReader, activation_name
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec

NAMES = {
  'Embedding': 'model.embed_tokens',
  'block_{}.RMSNorm': 'model.layers.{}.input_layernorm',
  'block_{}.CausalAttention.q': 'model.layers.{}.self_attn.q_proj',
  'block_{}.CausalAttention.k': 'model.layers.{}.self_attn.k_proj',
  'block_{}.CausalAttention.v': 'model.layers.{}.self_attn.v_proj',
  'block_{}.CausalAttention.q_norm': 'model.layers.{}.self_attn.q_norm',
  'block_{}.CausalAttention.k_norm': 'model.layers.{}.self_attn.k_norm',
  'block_{}.CausalAttention.output': 'model.layers.{}.self_attn.o_proj',
  'block_{}.RMSNorm_1': 'model.layers.{}.post_attention_layernorm',
  'block_{}.FeedForward.gate': 'model.layers.{}.mlp.gate_proj',
  'block_{}.FeedForward.up': 'model.layers.{}.mlp.up_proj',
  'block_{}.FeedForward.down': 'model.layers.{}.mlp.down_proj',
  'RMSNorm': 'model.norm',
  'head': 'lm_head',
}
# The fields of a Family that those built on Llama have in common.
SHARED: dict[str, Any] = {
  'prefix': 'model.',
  'alternative_keys': rope.KEYS,
  'dropout_keys': {'attention_dropout': 'attention_dropout'},
}


def read_sizes(config: ConfigReader) -> dict[str, Any]:
  """The arguments that Llama's relatives share, but for their positions."""
  d_model = config.count('hidden_size', 4096)
  n_heads = config.count('num_attention_heads', 32)
  return {
    'vocab_size': config.count('vocab_size', 32000),
    'd_model': d_model,
    'd_ff': config.count('intermediate_size', 11008),
    'n_layers': config.count('num_hidden_layers', 32),
    'n_heads': n_heads,
    'n_kv_heads': config.count('num_key_value_heads', n_heads),
    'd_head': config.count('head_dim', d_model // n_heads),
    'max_len': config.count('max_position_embeddings', 2048),
    'norm': LayerSpec(tl.RMSNorm, epsilon=config.number('rms_norm_eps', 1e-6)),
    'ff_activation': config.activation('hidden_act', 'silu'),
    'gated': True,
    'tie_embeddings': config.flag('tie_word_embeddings', False),
  }


def read_layout(config: ConfigReader) -> dict[str, Any]:
  """`read_sizes`, with the same rotary positions in every block."""
  sizes = read_sizes(config)
  return sizes | {'positions': rope.read(config, sizes['max_len'])}


def write_sizes(decoder: DecoderSpec) -> dict[str, Any]:
  """The inverse of `read_sizes`."""
  attention = decoder.settings(tl.CausalAttention)
  mlp = decoder.settings(tl.FeedForward, tl.MixtureOfExperts)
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
    'tie_word_embeddings': decoder.tie_embeddings,
  }


def write_layout(decoder: DecoderSpec) -> dict[str, Any]:
  """The inverse of `read_layout`."""
  rotary = decoder.settings(tl.CausalAttention).get('rotary')
  return write_sizes(decoder) | rope.write(rotary)


def require_even_heads(decoder: DecoderSpec) -> None:
  """Some config classes insist on this, even with a `head_dim`."""
  if decoder.d_model % decoder.settings(tl.CausalAttention).get('n_heads', 1):
    raise ValueError('n_heads does not divide the width')


def _read_config(config: ConfigReader) -> Arguments:
  config.require(rope_interleaved=False, sliding_window=None)
  config.require_full_attention()
  return read_layout(config) | {
    'use_bias': config.flag('attention_bias', False),
    'ff_bias': config.flag('mlp_bias', False),
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  require_even_heads(decoder)
  return write_layout(decoder) | {
    'attention_bias': decoder.settings(tl.CausalAttention).get('use_bias'),
    'mlp_bias': decoder.settings(tl.FeedForward).get('use_bias'),
  }


FAMILY = Family(
  title='Llama',
  architecture='LlamaForCausalLM',
  names=NameTable(NAMES),
  read_config=_read_config,
  write_config=_write_config,
  **SHARED,
)
