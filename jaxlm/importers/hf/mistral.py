"""Mistral, a Llama with a sliding window, and Mixtral, which adds experts."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import llama, moe
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec

_DEFAULTS = {
  'intermediate_size': 14336,
  'num_key_value_heads': 8,
  'max_position_embeddings': 131072,
}


def _read_mistral(config: ConfigReader) -> Arguments:
  config.require(layer_types=None)  # That makes it a Ministral.
  window = config.optional_count('sliding_window')
  return llama.read_layout(config) | {'window': window}


def _write_mistral(decoder: DecoderSpec) -> dict[str, Any]:
  window = decoder.settings(tl.CausalAttention).get('window')
  return llama.write_layout(decoder) | {'sliding_window': window}


def _read_mixtral(config: ConfigReader) -> Arguments:
  dense = _read_mistral(config)
  balance = config.number('router_aux_loss_coef', 0.001, may_be_zero=True)
  return moe.in_blocks(
    dense,
    [True],
    d_ff=dense['d_ff'],
    n_experts=config.count('num_local_experts', 8),
    top_k=config.count('num_experts_per_tok', 2),
    router=LayerSpec(tl.Router, balance_loss=balance),
  )


def _write_mixtral(decoder: DecoderSpec) -> dict[str, Any]:
  mixture = moe.settings(decoder)
  return _write_mistral(decoder) | {
    'num_local_experts': mixture.get('n_experts'),
    'num_experts_per_tok': mixture.get('top_k'),
    'router_aux_loss_coef': mixture.get('balance_loss'),
  }


MISTRAL = Family(
  title='Mistral',
  architecture='MistralForCausalLM',
  names=NameTable(llama.NAMES),
  read_config=_read_mistral,
  write_config=_write_mistral,
  defaults=_DEFAULTS | {'sliding_window': 4096},
  **llama.SHARED,
)
MIXTRAL = Family(
  title='Mixtral',
  architecture='MixtralForCausalLM',
  names=NameTable(
    llama.NAMES | moe.names('block_sparse_moe', 'w1', 'w3', 'w2'),
    renamed={
      r'\.mlp\.': '.block_sparse_moe.',
      r'\.gate_proj\.': '.w1.',
      r'\.up_proj\.': '.w3.',
      r'\.down_proj\.': '.w2.',
    },
  ),
  read_config=_read_mixtral,
  write_config=_write_mixtral,
  defaults=_DEFAULTS | {'rms_norm_eps': 1e-5, 'rope_theta': 1e6},
  aliases={'num_experts': 'num_local_experts'},
  **llama.SHARED,
)
