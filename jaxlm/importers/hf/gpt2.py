"""GPT-2: learned positions, LayerNorm, and one fused projection for q, k, v."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf.config_reader import ConfigReader, activation_name
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec

# The config takes Llama's names for its sizes too, and prefers them.
ALIASES = {
  'hidden_size': 'n_embd',
  'max_position_embeddings': 'n_positions',
  'num_attention_heads': 'n_head',
  'num_hidden_layers': 'n_layer',
}

_NAMES = NameTable(
  {
    'Embedding': 'transformer.wte',
    'PositionalEncoding': 'transformer.wpe',
    'block_{}.LayerNorm': 'transformer.h.{}.ln_1',
    'block_{}.CausalAttention.q': 'transformer.h.{}.attn.c_attn',
    'block_{}.CausalAttention.k': 'transformer.h.{}.attn.c_attn',
    'block_{}.CausalAttention.v': 'transformer.h.{}.attn.c_attn',
    'block_{}.CausalAttention.output': 'transformer.h.{}.attn.c_proj',
    'block_{}.LayerNorm_1': 'transformer.h.{}.ln_2',
    'block_{}.FeedForward.up': 'transformer.h.{}.mlp.c_fc',
    'block_{}.FeedForward.down': 'transformer.h.{}.mlp.c_proj',
    'LayerNorm': 'transformer.ln_f',
    'head': 'lm_head',
  },
  untransposed=['block_*'],  # They are Conv1D modules, and not Linear ones.
)


def _read_config(config: ConfigReader) -> Arguments:
  config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
  config.require_full_attention()
  d_model, n_heads = config.count('n_embd', 768), config.count('n_head', 12)
  epsilon = config.number('layer_norm_epsilon', 1e-5)
  return {
    'vocab_size': config.count('vocab_size', 50257),
    'd_model': d_model,
    'd_ff': config.count('n_inner', 4 * d_model),
    'n_layers': config.count('n_layer', 12),
    'n_heads': n_heads,
    'n_kv_heads': n_heads,
    'd_head': d_model // n_heads,
    'max_len': config.count('n_positions', 1024),
    'positions': 'learned',
    'norm': LayerSpec(tl.LayerNorm, epsilon=epsilon),
    'ff_activation': config.activation('activation_function', 'gelu_new'),
    'gated': False,
    'use_bias': True,
    'tie_embeddings': config.flag('tie_word_embeddings', True),
  }


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  attention = decoder.settings(tl.CausalAttention)
  mlp = decoder.settings(tl.FeedForward)
  return {
    'vocab_size': decoder.vocab_size,
    'n_embd': decoder.d_model,
    'n_inner': mlp.get('d_ff'),
    'n_layer': len(decoder.blocks),
    'n_head': attention.get('n_heads'),
    'n_positions': decoder.max_len,
    'n_ctx': decoder.max_len,
    'activation_function': activation_name(mlp.get('activation')),
    'layer_norm_epsilon': decoder.final_norm.keywords.get('epsilon'),
    'tie_word_embeddings': decoder.tie_embeddings,
  }


FAMILY = Family(
  title='GPT-2',
  architecture='GPT2LMHeadModel',
  prefix='transformer.',
  names=_NAMES,
  read_config=_read_config,
  write_config=_write_config,
  aliases=ALIASES,
  required_keys=['n_ctx'],  # llama.cpp's converter takes the context from it.
  dropout_keys={
    'embd_pdrop': 'dropout',
    'resid_pdrop': 'dropout',
    'attn_pdrop': 'attention_dropout',
  },
)
