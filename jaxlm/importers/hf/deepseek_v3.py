"""DeepSeek-V3: latent attention, and grouped, sigmoid-routed experts."""

from typing import Any

from jaxlm import layers as tl
from jaxlm.importers.hf import llama, moe, rope
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments
from jaxlm.models import DecoderSpec, LayerSpec
from jaxlm.models.parts import depth

_OURS, _THEIRS = 'block_{}.LatentAttention', 'model.layers.{}.self_attn'
_MLP = 'model.layers.{}.mlp'
_NAMES = {
  **llama.NAMES,
  f'{_OURS}.q_latent': f'{_THEIRS}.q_a_proj',
  f'{_OURS}.q_latent_norm': f'{_THEIRS}.q_a_layernorm',
  f'{_OURS}.latent': f'{_THEIRS}.kv_a_proj_with_mqa',
  f'{_OURS}.k_rotary': f'{_THEIRS}.kv_a_proj_with_mqa',
  f'{_OURS}.latent_norm': f'{_THEIRS}.kv_a_layernorm',
  f'{_OURS}.kv': f'{_THEIRS}.kv_b_proj',
  f'{_OURS}.output': f'{_THEIRS}.o_proj',
  **moe.names('mlp'),
  f'{moe.PATH}.Router.bias': f'{_MLP}.gate.e_score_correction_bias',
  f'{moe.PATH}.shared.gate': f'{_MLP}.shared_experts.gate_proj',
  f'{moe.PATH}.shared.up': f'{_MLP}.shared_experts.up_proj',
  f'{moe.PATH}.shared.down': f'{_MLP}.shared_experts.down_proj',
}
_DEFAULTS = {
  'vocab_size': 129280,
  'hidden_size': 7168,
  'intermediate_size': 18432,
  'num_hidden_layers': 61,
  'num_attention_heads': 128,
  'num_key_value_heads': 128,
  'max_position_embeddings': 4096,
  'q_lora_rank': 1536,
  'norm_topk_prob': True,
  'rope_interleave': True,
}


def _names(arguments: Arguments) -> NameTable:
  has_latent = arguments['attention'].keywords['d_query_latent']
  queries = f'{_THEIRS}.q_b_proj' if has_latent else f'{_THEIRS}.q_proj'
  return NameTable(
    _NAMES | {f'{_OURS}.q': queries, f'{_OURS}.q_rotary': queries},
    by_head={'*.q.kernel': arguments['n_heads']},
    # A block after the last one is for predicting a second token.
    unused=[rf'model\.layers\.{arguments["n_layers"]}\..*'],
  )


def _read_config(config: ConfigReader) -> Arguments:
  dense = llama.read_layout(config)
  config.require_full_attention()
  config.require(
    attention_bias=False,
    moe_layer_freq=1,
    num_key_value_heads=dense['n_heads'],
    scoring_func='sigmoid',
    topk_method='noaux_tc',
  )
  del dense['n_kv_heads']
  dense['d_head'] = config.count('qk_nope_head_dim', 128)
  dense['attention'] = LayerSpec(
    tl.LatentAttention,
    d_value=config.count('v_head_dim', 128),
    d_rotary=config.count('qk_rope_head_dim', 64),
    d_latent=config.count('kv_lora_rank', 512),
    d_query_latent=config.optional_count('q_lora_rank'),
  )
  dense['positions'] = LayerSpec.of(
    dense['positions'], interleaved=config.flag('rope_interleave', False)
  )
  router = LayerSpec(
    tl.Router,
    scores='sigmoid',
    normalize=config.flag('norm_topk_prob', False),
    scale=config.number('routed_scaling_factor', 2.5),
    n_groups=config.count('n_group', 8),
    top_groups=config.count('topk_group', 4),
    balance_loss=0.0,
    balance_bias=True,
  )
  first = config.count('first_k_dense_replace', 3, may_be_zero=True)
  d_ff = config.count('moe_intermediate_size', 2048)
  return moe.in_blocks(
    dense,
    [i >= first for i in depth(dense['n_layers'])],
    d_ff=d_ff,
    n_experts=config.count('n_routed_experts', 256),
    top_k=config.count('num_experts_per_tok', 8),
    d_shared=d_ff * config.count('n_shared_experts', 1, may_be_zero=True),
    router=router,
  )


def _write_config(decoder: DecoderSpec) -> dict[str, Any]:
  if not (attention := decoder.settings(tl.LatentAttention)):
    raise ValueError('it has no LatentAttention')
  config = llama.write_sizes(decoder)
  del config['head_dim']
  n_heads, rotary = attention['n_heads'], attention['rotary']
  config |= rope.write(rotary) | {
    'num_attention_heads': n_heads,
    'num_key_value_heads': n_heads,
    'qk_nope_head_dim': attention['d_head'],
    'qk_rope_head_dim': attention['d_rotary'],
    'v_head_dim': attention['d_value'],
    'kv_lora_rank': attention['d_latent'],
    'q_lora_rank': attention['d_query_latent'],
    'rope_interleave': bool(rotary and rotary.keywords.get('interleaved')),
    'first_k_dense_replace': len(moe.dense_blocks(decoder)),
  }
  if not (mixture := moe.settings(decoder)):
    return config
  return config | {
    'moe_intermediate_size': mixture['d_ff'],
    'n_routed_experts': mixture['n_experts'],
    'num_experts_per_tok': mixture['top_k'],
    'n_shared_experts': mixture['d_shared'] // mixture['d_ff'],
    'norm_topk_prob': mixture.get('normalize'),
    'routed_scaling_factor': mixture.get('scale'),
    'n_group': mixture.get('n_groups'),
    'topk_group': mixture.get('top_groups'),
  }


FAMILY = Family(
  title='DeepSeek-V3',
  architecture='DeepseekV3ForCausalLM',
  names=_names,
  read_config=_read_config,
  write_config=_write_config,
  defaults=_DEFAULTS,
  aliases={'num_local_experts': 'n_routed_experts'},
  **llama.SHARED,
)
