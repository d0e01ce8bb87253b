"""GPT-NeoX and Pythia: parallel residuals, and RoPE on part of each head."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import rope
from jaxlm.importers.hf.config_reader import ConfigReader, activation_name
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec

_BLOCK = 'gpt_neox.layers.{}'
_NAMES = {
  'Embedding': 'gpt_neox.embed_in',
  'block_{}.LayerNorm': f'{_BLOCK}.input_layernorm',
  'block_{}.CausalAttention.q': f'{_BLOCK}.attention.query_key_value',
  'block_{}.CausalAttention.k': f'{_BLOCK}.attention.query_key_value',
  'block_{}.CausalAttention.v': f'{_BLOCK}.attention.query_key_value',
  'block_{}.CausalAttention.output': f'{_BLOCK}.attention.dense',
  'block_{}.LayerNorm_1': f'{_BLOCK}.post_attention_layernorm',
  'block_{}.FeedForward.up': f'{_BLOCK}.mlp.dense_h_to_4h',
  'block_{}.FeedForward.down': f'{_BLOCK}.mlp.dense_4h_to_h',
  'LayerNorm': 'gpt_neox.final_layer_norm',
  'head': 'embed_out',
}


def _names(arguments: Arguments) -> NameTable:
  return NameTable(
    _NAMES,
    by_head={'*.CausalAttention.q.*': arguments['n_heads']},
    renamed={r'^lm_head\.': 'embed_out.'},
    unused=[r'.*\.attention\.(masked_)?bias'],
  )


def _read_config(config: ConfigReader) -> Arguments:
  config.require_full_attention()
  d_model = config.count('hidden_size', 6144)
  n_heads = config.count('num_attention_heads', 64)
  max_len = config.count('max_position_embeddings', 2048)
  rotary = config.replace(
    rope_theta=config.number('rotary_emb_base', 10000.0),
    partial_rotary_factor=config.number('rotary_pct', 0.25),
  )
  epsilon = config.number('layer_norm_eps', 1e-5)
  is_parallel = config.flag('use_parallel_residual', True)
  return {
    'vocab_size': config.count('vocab_size', 50432),
    'd_model': d_model,
    'd_ff': config.count('intermediate_size', 24576),
    'n_layers': config.count('num_hidden_layers', 44),
    'n_heads': n_heads,
    'n_kv_heads': n_heads,
    'd_head': d_model // n_heads,
    'max_len': max_len,
    'positions': rope.read(rotary, max_len, may_be_partial=True),
    'norm': LayerSpec(tl.LayerNorm, epsilon=epsilon),
    'residual': 'parallel' if is_parallel else 'sequential',
    'ff_activation': config.activation('hidden_act', 'gelu'),
    'gated': False,
    'use_bias': config.flag('attention_bias', True),
    'ff_bias': True,
    'tie_embeddings': config.flag('tie_word_embeddings', False),
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  attention = decoder.settings(tl.CausalAttention)
  mlp, rotary = decoder.settings(tl.FeedForward), attention.get('rotary')
  positions = rope.write(rotary)
  return {
    'vocab_size': decoder.vocab_size,
    'hidden_size': decoder.d_model,
    'intermediate_size': mlp.get('d_ff'),
    'num_hidden_layers': len(decoder.blocks),
    'num_attention_heads': attention.get('n_heads'),
    'max_position_embeddings': decoder.max_len,
    'rotary_emb_base': positions.pop('rope_theta', None),
    'rotary_pct': rope.fraction(rotary),
    'layer_norm_eps': decoder.final_norm.keywords.get('epsilon'),
    'use_parallel_residual': decoder.blocks[0].residual == 'parallel',
    'hidden_act': activation_name(mlp.get('activation')),
    'attention_bias': attention.get('use_bias'),
    'tie_word_embeddings': decoder.tie_embeddings,
    **positions,
  }


FAMILY = Family(
  title='GPT-NeoX',
  architecture='GPTNeoXForCausalLM',
  prefix='gpt_neox.',
  names=_names,
  read_config=_read_config,
  write_config=_write_config,
  alternative_keys=rope.KEYS,
  dropout_keys={
    'hidden_dropout': 'dropout',
    'attention_dropout': 'attention_dropout',
  },
)
