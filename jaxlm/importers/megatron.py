"""Megatron's and DeepSpeed's GPT checkpoints, such as CPM's."""

import pathlib
import warnings
from typing import Any

from jaxlm import layers as tl
from jaxlm import tokenizers
from jaxlm.importers import pretrained, ranks
from jaxlm.importers.hf.config_reader import ConfigReader
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.source import Source
from jaxlm.models import LayerSpec

_BLOCK = 'transformer.layers.{}'
_NAMES = NameTable(
  {
    'Embedding': 'word_embeddings',
    'PositionalEncoding': 'position_embeddings',
    'block_{}.LayerNorm': f'{_BLOCK}.input_layernorm',
    'block_{}.CausalAttention.q': f'{_BLOCK}.attention.query_key_value',
    'block_{}.CausalAttention.k': f'{_BLOCK}.attention.query_key_value',
    'block_{}.CausalAttention.v': f'{_BLOCK}.attention.query_key_value',
    'block_{}.CausalAttention.output': f'{_BLOCK}.attention.dense',
    'block_{}.LayerNorm_1': f'{_BLOCK}.post_attention_layernorm',
    'block_{}.FeedForward.up': f'{_BLOCK}.mlp.dense_h_to_4h',
    'block_{}.FeedForward.down': f'{_BLOCK}.mlp.dense_4h_to_h',
    'LayerNorm': 'transformer.final_layernorm',
    'head': 'output_layer',
  }
)
# Arguments that change the maths and no tensor, and the value that we take.
_OPTIONS = {
  'apply_layernorm_1p': False,
  'apply_residual_connection_post_layernorm': False,
  'position_embedding_type': 'learned_absolute',
  'squared_relu': False,
  'swiglu': False,
  'use_rotary_position_embeddings': False,
  'window_size': None,
}


def find(
  path: pathlib.Path,
  n_heads: int | None,
  tokenizer: tokenizers.Tokenizer | None,
) -> Source | None:
  """The model in a folder of mp_rank files, or in one below it; else None."""
  if (found := ranks.read(path)) is None:
    return None
  folder, arguments, n_ranks = found.folder, found.arguments, len(found.tensors)
  ConfigReader(arguments).require(**_OPTIONS)
  tokenizer = tokenizer or tokenizers.find(path if path.is_dir() else folder)

  def shape(name: str) -> tuple[int, ...]:
    return found.shape(f'{name.format(0)}.weight')

  def argument(*names: str, default: Any) -> Any:
    """Versions of Megatron differ in what they call it."""
    return next(filter(None, map(arguments.get, names)), default)

  max_len, d_model = shape('position_embeddings')
  n_heads = argument('num_attention_heads', default=n_heads)
  d_head = pretrained.head_width(d_model, n_heads, folder)
  if d_model // d_head % n_ranks:
    raise ValueError(f'{n_ranks} ranks cannot share n_heads={n_heads}.')
  names = found.tensors[0]
  blocks = {name.split('.')[2] for name in names if '.layers.' in name}
  uses_tanh = argument('openai_gelu', 'bias_gelu_fusion', default=False)
  uses_tanh |= 'bias_gelu_fusion' not in arguments
  epsilon = float(argument('layernorm_epsilon', 'norm_epsilon', default=1e-5))
  model = {
    'vocab_size': _unpadded(
      n_ranks * shape('word_embeddings')[0],
      n_ranks * argument('make_vocab_size_divisible_by', default=128),
      tokenizer,
    ),
    'd_model': d_model,
    'd_ff': n_ranks * shape(f'{_BLOCK}.mlp.dense_h_to_4h')[0],
    'n_layers': argument('num_layers', default=len(blocks)),
    'n_heads': d_model // d_head,
    'n_kv_heads': d_model // d_head,
    'd_head': d_head,
    'max_len': max_len,
    'positions': 'learned',
    'norm': LayerSpec(tl.LayerNorm, epsilon=epsilon),
    'ff_activation': tl.FastGelu if uses_tanh else tl.Gelu,
    'gated': False,
    'use_bias': True,
    'tie_embeddings': 'output_layer.weight' not in names,
  }
  return pretrained.source(
    model, found.merged(model), _NAMES, folder, tokenizer=tokenizer
  )


def _unpadded(
  n_rows: int, multiple: int, tokenizer: tokenizers.Tokenizer | None
) -> int:
  """The size of a vocabulary that may have been padded to a `multiple`."""
  size = min(tokenizer.vocab_size, n_rows) if tokenizer else n_rows
  if n_rows - size <= multiple:
    return size
  warnings.warn(
    f'The checkpoint has {n_rows} ids and the tokenizer only {size}, which '
    'padding does not explain. Is it the right one?',
    stacklevel=1,
  )
  return n_rows
