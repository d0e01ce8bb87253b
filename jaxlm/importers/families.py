"""GPT-2, Llama and CTRL, as Hugging Face's configs and tensors have them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlm import layers as tl
from jaxlm.importers.decoder import KERNELS, Decoder, Layout

_ACTIVATIONS = {
  'gelu_new': 'FastGelu',
  'gelu_fast': 'FastGelu',
  'gelu_pytorch_tanh': 'FastGelu',
  'gelu': 'Gelu',
  'relu': 'Relu',
  'relu2': 'SquaredRelu',
  'silu': 'Swish',
  'swish': 'Swish',
}
_SCALINGS = {
  'linear': tl.LinearScaling,
  'llama3': tl.Llama3Scaling,
  'dynamic': tl.DynamicScaling,
  'yarn': tl.YarnScaling,
}
# Options, and the only value of each that jaxlm implements.
_ANY_FAMILY: dict[str, Any] = {
  'add_cross_attention': False,
  'attention_chunk_size': None,
  'is_causal': True,
  'is_encoder_decoder': False,
  'per_layer_config': {},
  'pruned_heads': {},
  'quantization_config': None,
  'transformers_weights': None,
}
# GPT-2's and CTRL's configs take Llama's names too, and prefer them.
_ALIASES = {
  'hidden_size': 'n_embd',
  'max_position_embeddings': 'n_positions',
  'num_attention_heads': 'n_head',
  'num_hidden_layers': 'n_layer',
}
_ORIGINAL = 'original_max_position_embeddings'
_ROTARY_KEYS = ('rope_parameters', 'rope_scaling', 'rope_theta', _ORIGINAL)


class Family(NamedTuple):
  """One `model_type`.

  Attributes:
    architecture: Its class in transformers.
    prefix: Begins tensors' names, unless the model was saved without its head.
    layout: The tensors.
    keys: For a field of Decoder, its key in the config and that key's default.
    fixed: The fields that the config cannot change.
    options: Other keys, and the only value of each that jaxlm implements.
  """

  architecture: str
  prefix: str
  layout: Layout
  keys: Mapping[str, tuple[str, Any]]
  fixed: Mapping[str, Any]
  options: Mapping[str, Any]

  def read(self, config: Mapping[str, Any]) -> Decoder:
    require_options(config, {**_ANY_FAMILY, **self.options})
    kinds = config.get('layer_types') or []
    if kinds != ['full_attention'] * len(kinds):
      raise ValueError(f'jaxlm does not implement layer_types={kinds!r}.')
    aliased = {key: config[x] for x, key in _ALIASES.items() if x in config}
    config, values = {**config, **aliased}, dict(self.fixed)
    for field, (key, default) in self.keys.items():
      value = default if config.get(key) is None else config[key]
      values[field] = value if value is None else _checked(key, value, default)
    d_model, n_heads = values['d_model'], values['n_heads']
    derived = {
      'd_ff': 4 * d_model,
      'n_kv_heads': n_heads,
      'd_head': d_model // n_heads,
    }
    values |= {k: v for k, v in derived.items() if values.get(k) is None}
    if values.get('positions') == 'rotary':
      values |= _read_rotary(config, values['max_len'])
    return Decoder(**values)

  def write(self, decoder: Decoder) -> dict[str, Any]:
    """As much of `decoder` as the family's config can say."""
    values, names = dict(vars(decoder)), reversed(_ACTIVATIONS.items())
    activations = {ours: theirs for theirs, ours in names}
    values['ff_activation'] = activations.get(decoder.ff_activation)
    config = {key: values[field] for field, (key, _) in self.keys.items()}
    if decoder.rotary_base:
      config['rope_theta'] = decoder.rotary_base
    for name, kind in _SCALINGS.items():
      if type(scaling := decoder.rotary_scaling) is kind:
        given = {k: v for k, v in vars(scaling).items() if v is not None}
        config['rope_scaling'] = {'rope_type': name, **given}
    return config

  def others(self, config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a config that `write` does not speak for."""
    own = {*(key for key, _ in self.keys.values()), *_ALIASES, *_ROTARY_KEYS}
    return {key: value for key, value in config.items() if key not in own}


def require_options(config: Mapping[str, Any], only: Mapping[str, Any]) -> None:
  for key, value in only.items():
    if config.get(key) not in (value, None):
      raise ValueError(f'jaxlm does not implement {key}={config[key]!r}.')


def _checked(key: str, value: Any, like: Any) -> Any:
  """`value`, if it is of the kind of `like`. A count may default to None."""
  if isinstance(like, str):
    if not isinstance(value, str) or value not in _ACTIVATIONS:
      raise ValueError(f'jaxlm does not implement {key}={value!r}.')
    return _ACTIVATIONS[value]
  if isinstance(like, bool):
    is_valid, rule = value in (True, False), 'true or false'
  elif isinstance(like, float):
    is_valid = type(value) in (int, float) and 0 < value < math.inf
    rule = 'a positive number'
  else:
    is_valid, rule = type(value) is int and 0 < value < 2**31, 'a count'
  if not is_valid:
    raise ValueError(f'{key} must be {rule}, not {value!r}.')
  return value


def _read_rotary(config: Mapping[str, Any], max_len: int) -> dict[str, Any]:
  given = config.get('rope_scaling') or config.get('rope_parameters') or {}
  if not isinstance(given, dict):
    raise ValueError(f'rope_scaling must be an object, not {given!r}.')
  given = {key: value for key, value in given.items() if value is not None}
  if nested := [k for k, value in given.items() if isinstance(value, dict)]:
    raise ValueError(
      f'jaxlm does not implement rope_parameters for {nested[0]!r} alone.'
    )
  name = str(given.get('rope_type', given.get('type', 'default')))
  base = given.get('rope_theta', config.get('rope_theta', 10000.0))
  values = {'rotary_base': _checked('rope_theta', base, 1.0)}
  only = {'partial_rotary_factor': 1, 'truncate': True, 'mscale_all_dim': 0}
  require_options(given, only)
  if name == 'default':
    return values
  if name not in _SCALINGS:
    raise ValueError(f'jaxlm does not implement rope_type={name!r}.')
  given[_ORIGINAL] = config.get(_ORIGINAL) or given.get(_ORIGINAL, max_len)
  if name == 'dynamic':  # transformers heeds no other length for it.
    given[_ORIGINAL] = max_len
  arguments = {
    field.name: _checked(field.name, given.get(field.name), 1.0)
    for field in dataclasses.fields(_SCALINGS[name])
    if field.name in given or field.name == 'factor'
  }
  return values | {'rotary_scaling': _SCALINGS[name](**arguments)}


GPT2 = Family(
  'GPT2LMHeadModel',
  'transformer.',
  Layout.of_pytorch(
    transposed=['head'],
    embedding='transformer.wte',
    positions='transformer.wpe',
    first_norm='transformer.h.{}.ln_1',
    q='transformer.h.{}.attn.c_attn',
    k='transformer.h.{}.attn.c_attn',
    v='transformer.h.{}.attn.c_attn',
    output='transformer.h.{}.attn.c_proj',
    second_norm='transformer.h.{}.ln_2',
    up='transformer.h.{}.mlp.c_fc',
    down='transformer.h.{}.mlp.c_proj',
    final_norm='transformer.ln_f',
    head='lm_head',
  ),
  keys={
    'vocab_size': ('vocab_size', 50257),
    'd_model': ('n_embd', 768),
    'd_ff': ('n_inner', None),
    'n_layers': ('n_layer', 12),
    'n_heads': ('n_head', 12),
    'max_len': ('n_positions', 1024),
    'ff_activation': ('activation_function', 'gelu_new'),
    'epsilon': ('layer_norm_epsilon', 1e-5),
    'tie_embeddings': ('tie_word_embeddings', True),
  },
  fixed={},
  options={
    'scale_attn_weights': True,
    'scale_attn_by_inverse_layer_idx': False,
  },
)

LLAMA = Family(
  'LlamaForCausalLM',
  'model.',
  Layout.of_pytorch(
    transposed=KERNELS,
    embedding='model.embed_tokens',
    first_norm='model.layers.{}.input_layernorm',
    q='model.layers.{}.self_attn.q_proj',
    k='model.layers.{}.self_attn.k_proj',
    v='model.layers.{}.self_attn.v_proj',
    output='model.layers.{}.self_attn.o_proj',
    second_norm='model.layers.{}.post_attention_layernorm',
    gate='model.layers.{}.mlp.gate_proj',
    up='model.layers.{}.mlp.up_proj',
    down='model.layers.{}.mlp.down_proj',
    final_norm='model.norm',
    head='lm_head',
  ),
  keys={
    'vocab_size': ('vocab_size', 32000),
    'd_model': ('hidden_size', 4096),
    'd_ff': ('intermediate_size', 11008),
    'n_layers': ('num_hidden_layers', 32),
    'n_heads': ('num_attention_heads', 32),
    'n_kv_heads': ('num_key_value_heads', None),
    'd_head': ('head_dim', None),
    'max_len': ('max_position_embeddings', 2048),
    'ff_activation': ('hidden_act', 'silu'),
    'epsilon': ('rms_norm_eps', 1e-6),
    'use_bias': ('attention_bias', False),
    'ff_bias': ('mlp_bias', False),
    'tie_embeddings': ('tie_word_embeddings', False),
  },
  fixed={'positions': 'rotary', 'norm': 'RMSNorm', 'gated': True},
  options={
    'partial_rotary_factor': 1,
    'rope_interleaved': False,
    'sliding_window': None,
  },
)

CTRL = Family(
  'CTRLLMHeadModel',
  'transformer.',
  Layout.of_pytorch(
    transposed=KERNELS,
    embedding='transformer.w',
    first_norm='transformer.h.{}.layernorm1',
    q='transformer.h.{}.multi_head_attention.Wq',
    k='transformer.h.{}.multi_head_attention.Wk',
    v='transformer.h.{}.multi_head_attention.Wv',
    output='transformer.h.{}.multi_head_attention.dense',
    second_norm='transformer.h.{}.layernorm2',
    up='transformer.h.{}.ffn.0',
    down='transformer.h.{}.ffn.2',
    final_norm='transformer.layernorm',
    head='lm_head',
  ),
  keys={
    'vocab_size': ('vocab_size', 246534),
    'd_model': ('n_embd', 1280),
    'd_ff': ('dff', 8192),
    'n_layers': ('n_layer', 48),
    'n_heads': ('n_head', 16),
    'max_len': ('n_positions', 256),
    'tie_embeddings': ('tie_word_embeddings', True),
  },
  fixed={
    'positions': 'sinusoidal',
    'ff_activation': 'Relu',
    'scale_embeddings': True,
    'head_bias': True,
    'epsilon': 1e-6,
  },
  # transformers gives any other value to the last norm alone.
  options={'layer_norm_epsilon': 1e-6},
)

FAMILIES = {'gpt2': GPT2, 'llama': LLAMA, 'ctrl': CTRL}
