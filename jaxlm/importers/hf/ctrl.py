"""CTRL: sinusoidal positions, scaled embeddings and a bias on the logits."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import gpt2
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import LayerSpec

_EPSILON = 1e-6
# The arguments of DecoderLM that every CTRL has, whatever its format.
ARCHITECTURE: dict[str, Any] = {
  'positions': 'sinusoidal',
  'norm': LayerSpec(tl.LayerNorm, epsilon=_EPSILON),
  'ff_activation': tl.Relu,
  'gated': False,
  'use_bias': True,
  'scale_embeddings': True,
  'head_bias': True,
}

_ATTENTION = 'transformer.h.{}.multi_head_attention'
_NAMES = NameTable(
  {
    'Embedding': 'transformer.w',
    'block_{}.LayerNorm': 'transformer.h.{}.layernorm1',
    'block_{}.CausalAttention.q': f'{_ATTENTION}.Wq',
    'block_{}.CausalAttention.k': f'{_ATTENTION}.Wk',
    'block_{}.CausalAttention.v': f'{_ATTENTION}.Wv',
    'block_{}.CausalAttention.output': f'{_ATTENTION}.dense',
    'block_{}.LayerNorm_1': 'transformer.h.{}.layernorm2',
    'block_{}.FeedForward.up': 'transformer.h.{}.ffn.0',
    'block_{}.FeedForward.down': 'transformer.h.{}.ffn.2',
    'LayerNorm': 'transformer.layernorm',
    'head': 'lm_head',
    'head_bias': 'lm_head.bias',
  }
)


def _read_config(config: ConfigReader) -> Arguments:
  # transformers gives any other value to the last norm alone.
  config.require(layer_norm_epsilon=_EPSILON)
  config.require_full_attention()
  d_model, n_heads = config.count('n_embd', 1280), config.count('n_head', 16)
  return ARCHITECTURE | {
    'vocab_size': config.count('vocab_size', 246534),
    'd_model': d_model,
    'd_ff': config.count('dff', 8192),
    'n_layers': config.count('n_layer', 48),
    'n_heads': n_heads,
    'n_kv_heads': n_heads,
    'd_head': d_model // n_heads,
    'max_len': config.count('n_positions', 256),
    'tie_embeddings': config.flag('tie_word_embeddings', True),
  }


FAMILY = Family(
  title='CTRL',
  architecture='CTRLLMHeadModel',
  prefix='transformer.',
  names=_NAMES,
  read_config=_read_config,
  aliases=gpt2.ALIASES,
)
