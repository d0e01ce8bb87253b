"""Qwen2, with biases on q, k and v, and Qwen3, which normalises q and k."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import llama, moe
from jaxlm.importers.hf.config_reader import FULL, SLIDING, ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec
from jaxlm.models.parts import depth

_DEFAULTS = {
  'vocab_size': 151936,
  'intermediate_size': 22016,
  'num_key_value_heads': 32,
  'max_position_embeddings': 32768,
  'sliding_window': 4096,
}
_MOE_DEFAULTS = _DEFAULTS | {
  'hidden_size': 2048,
  'intermediate_size': 6144,
  'num_hidden_layers': 24,
  'num_key_value_heads': 4,
}


def _window(config: ConfigReader) -> int | None:
  is_used = config.flag('use_sliding_window', False)
  return config.optional_count('sliding_window') if is_used else None


def _read_dense(config: ConfigReader) -> dict[str, Any]:
  arguments, window = llama.read_layout(config), _window(config)
  first = config.count('max_window_layers', 28, may_be_zero=True)
  blocks = depth(arguments['n_layers'])
  usual = [SLIDING if window and i >= first else FULL for i in blocks]
  kinds = config.layer_types(usual, [FULL, SLIDING] if window else [FULL])
  windows = [window if kind == SLIDING else None for kind in kinds]
  return arguments | {'window': windows, 'ff_bias': False}


def _write_dense(decoder: DecoderSpec) -> dict[str, Any]:
  windows = [block.mixer.keywords.get('window') for block in decoder.blocks]
  window = next(filter(None, windows), None)
  return llama.write_layout(decoder) | {
    'use_sliding_window': bool(window),
    'sliding_window': window,
    'layer_types': [SLIDING if x else FULL for x in windows],
  }


def _read_qwen2(config: ConfigReader) -> Arguments:
  attention = LayerSpec(tl.CausalAttention, output_bias=False)
  return _read_dense(config) | {'use_bias': True, 'attention': attention}


def _as_qwen3(
  config: ConfigReader, arguments: dict[str, Any]
) -> dict[str, Any]:
  has_bias = config.flag('attention_bias', False)
  return arguments | {'use_bias': has_bias, 'qk_norm': arguments['norm']}


def _write_qwen3(decoder: DecoderSpec) -> dict[str, Any]:
  has_bias = decoder.settings(tl.CausalAttention).get('use_bias')
  return _write_dense(decoder) | {'attention_bias': has_bias}


def _read_moe(config: ConfigReader) -> Arguments:
  dense = _as_qwen3(config, llama.read_layout(config))
  step, plain = (
    config.count('decoder_sparse_step', 1),
    config.listed('mlp_only_layers'),
  )
  blocks = depth(dense['n_layers'])
  router = LayerSpec(
    tl.Router,
    normalize=config.flag('norm_topk_prob', False),
    balance_loss=config.number('router_aux_loss_coef', 0.001, may_be_zero=True),
  )
  return moe.in_blocks(
    dense | {'window': _window(config)},
    [i not in plain and (i + 1) % step == 0 for i in blocks],
    d_ff=config.count('moe_intermediate_size', 768),
    n_experts=config.count('num_experts', 128),
    top_k=config.count('num_experts_per_tok', 8),
    router=router,
  )


def _write_moe(decoder: DecoderSpec) -> dict[str, Any]:
  mixture, config = moe.settings(decoder), _write_qwen3(decoder)
  del config['layer_types']  # Its window is for all blocks.
  return config | {
    'decoder_sparse_step': 1,
    'mlp_only_layers': moe.dense_blocks(decoder),
    'moe_intermediate_size': mixture.get('d_ff'),
    'num_experts': mixture.get('n_experts'),
    'num_experts_per_tok': mixture.get('top_k'),
    'norm_topk_prob': mixture.get('normalize'),
    'router_aux_loss_coef': mixture.get('balance_loss'),
  }


QWEN2 = Family(
  title='Qwen2',
  architecture='Qwen2ForCausalLM',
  names=NameTable(llama.NAMES),
  read_config=_read_qwen2,
  write_config=_write_dense,
  defaults=_DEFAULTS,
  **llama.SHARED,
)
QWEN3 = Family(
  title='Qwen3',
  architecture='Qwen3ForCausalLM',
  names=NameTable(llama.NAMES),
  read_config=lambda config: _as_qwen3(config, _read_dense(config)),
  write_config=_write_qwen3,
  defaults=_DEFAULTS | {'head_dim': 128},
  **llama.SHARED,
)
QWEN3_MOE = Family(
  title='Qwen3-MoE',
  architecture='Qwen3MoeForCausalLM',
  names=NameTable(llama.NAMES | moe.names('mlp')),
  read_config=_read_moe,
  write_config=_write_moe,
  defaults=_MOE_DEFAULTS,
  aliases={'num_local_experts': 'num_experts'},
  **llama.SHARED,
)
