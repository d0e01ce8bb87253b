"""Records a tiny random model of each decoder family from transformers.

Run it in this folder, in an environment that has transformers and PyTorch.
Each folder gets the checkpoint, and `io.npz` with tokens and their logits.
"""

import json
import pathlib

import numpy as np
import safetensors.torch
import torch
import transformers

# No two sizes are equal, so that a swap of any two shows.
SIZES = {
  'vocab_size': 31,
  'hidden_size': 24,
  'intermediate_size': 10,
  'num_hidden_layers': 3,
  'num_attention_heads': 4,
  'max_position_embeddings': 200,
}
LLAMA = SIZES | {
  'num_key_value_heads': 2,
  'head_dim': 8,
  'rms_norm_eps': 0.01,
  'rope_parameters': {'rope_type': 'default', 'rope_theta': 50.0},
}
WINDOW = {'use_sliding_window': True, 'sliding_window': 7}
YARN = {
  'rope_type': 'yarn',
  'rope_theta': 50.0,
  'factor': 4.0,
  'original_max_position_embeddings': 50,
  'mscale': 1.5,
  'mscale_all_dim': 0.7,
}
GEMMA = LLAMA | {
  'sliding_window': 7,
  'sliding_window_pattern': 2,
  'query_pre_attn_scalar': 5,
  'rope_parameters': {
    'sliding_attention': {'rope_type': 'default', 'rope_theta': 20.0},
    'full_attention': {
      'rope_type': 'linear',
      'factor': 3.0,
      'rope_theta': 90.0,
    },
  },
}
DEEPSEEK = SIZES | {
  'num_key_value_heads': 4,
  'rms_norm_eps': 0.01,
  'moe_intermediate_size': 5,
  'n_routed_experts': 9,
  'n_shared_experts': 3,
  'n_group': 3,
  'topk_group': 2,
  'num_experts_per_tok': 3,
  'first_k_dense_replace': 1,
  'kv_lora_rank': 11,
  'q_lora_rank': 13,
  'qk_nope_head_dim': 7,
  'qk_rope_head_dim': 6,
  'v_head_dim': 9,
  'rope_parameters': YARN,
}
QWEN3_5 = LLAMA | {
  'full_attention_interval': 2,
  'linear_conv_kernel_dim': 3,
  'linear_key_head_dim': 7,
  'linear_value_head_dim': 5,
  'linear_num_key_heads': 3,
  'linear_num_value_heads': 6,
  'rope_parameters': {
    'rope_type': 'default',
    'rope_theta': 50.0,
    'partial_rotary_factor': 0.75,
    'mrope_section': [1, 1, 1],
  },
}
CONFIGS = {
  'qwen2': LLAMA | WINDOW | {'max_window_layers': 1},
  'qwen3': LLAMA
  | WINDOW
  | {'max_window_layers': 2, 'attention_bias': True}
  | {'tie_word_embeddings': True},
  'mistral': LLAMA | {'sliding_window': 7},
  'gemma3_text': GEMMA,
  'gpt_neox': SIZES
  | {'layer_norm_eps': 0.01, 'rotary_pct': 0.7, 'rotary_emb_base': 50},
  'mixtral': LLAMA | {'sliding_window': 7, 'num_local_experts': 5},
  'qwen3_moe': LLAMA
  | {'num_experts': 6, 'num_experts_per_tok': 3, 'moe_intermediate_size': 5}
  | {'mlp_only_layers': [1]},
  'deepseek_v3': DEEPSEEK,
  'mamba2': {
    'vocab_size': 31,
    'hidden_size': 10,
    'num_hidden_layers': 2,
    'expand': 3,
    'num_heads': 6,
    'head_dim': 5,
    'state_size': 7,
    'n_groups': 2,
    'chunk_size': 16,
    'use_bias': True,
    'layer_norm_epsilon': 0.01,
  },
  'qwen3_5_text': QWEN3_5,
}
VISION = {'hidden_size': 4, 'intermediate_size': 4, 'patch_size': 1}


def record(name, config, auto=transformers.AutoModelForCausalLM, **saving):
  # Its default path for experts takes only widths that are multiples of 4.
  model = auto.from_config(config, experts_implementation='eager').eval()
  with torch.no_grad():
    for key, weight in model.state_dict().items():
      is_matrix = weight.ndim > 1 and 'conv' not in key
      scale = weight.shape[-1] ** -0.5 if is_matrix else 0.3
      weight.copy_((weight + scale * torch.randn_like(weight)).bfloat16())
    tokens = torch.randint(3, 31, (2, 70))
    logits = model(tokens).logits
  pathlib.Path(name).mkdir(exist_ok=True)
  np.savez(f'{name}/io.npz', tokens=tokens.int(), logits=logits)
  model.bfloat16().save_pretrained(f'{name}/checkpoint', **saving)
  pathlib.Path(f'{name}/checkpoint/generation_config.json').unlink()


def config(model_type, **settings):
  settings = json.loads(json.dumps(settings))  # The class changes its input.
  return transformers.AutoConfig.for_model(model_type, **settings)


def other_layouts():
  """Stacked experts, a block that predicts a second token, and images."""
  record(
    'mixtral_stacked',
    config('mixtral', **CONFIGS['mixtral'] | {'num_hidden_layers': 1}),
    save_original_format=False,
  )
  plain = DEEPSEEK | {'q_lora_rank': None, 'rope_interleave': False}
  plain |= {'num_hidden_layers': 1, 'first_k_dense_replace': 0}
  plain |= {'norm_topk_prob': False, 'rope_parameters': None}
  name = 'deepseek_v3_stacked'
  record(name, config('deepseek_v3', **plain), save_original_format=False)
  file = f'{name}/checkpoint/model.safetensors'
  second = {'model.layers.1.eh_proj.weight': torch.ones(2, 2)}
  safetensors.torch.save_file(safetensors.torch.load_file(file) | second, file)

  auto, short = (
    transformers.AutoModelForImageTextToText,
    {'num_hidden_layers': 2},
  )
  vision = VISION | {'num_hidden_layers': 1, 'num_attention_heads': 1}
  gemma = config(
    'gemma3',
    text_config=GEMMA | short,
    vision_config=vision | {'image_size': 2},
    mm_tokens_per_image=1,
  )
  record('gemma3', gemma, auto)
  vision = VISION | {'depth': 1, 'num_heads': 1, 'num_position_embeddings': 4}
  qwen = config(
    'qwen3_5',
    text_config=QWEN3_5 | short,
    vision_config=vision | {'out_hidden_size': 24},
  )
  record('qwen3_5', qwen, auto)


if __name__ == '__main__':
  torch.manual_seed(0)
  for model_type, settings in CONFIGS.items():
    record(model_type, config(model_type, **settings))
  other_layouts()
