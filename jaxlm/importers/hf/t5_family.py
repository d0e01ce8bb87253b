"""T5, T5 1.1 and Flan-T5: an encoder and a decoder with a relative bias."""

from typing import Any

from jaxlm.importers.hf.config_reader import ConfigReader, activation_name
from jaxlm.importers.hf.family import Family
from jaxlm.importers.name_table import NameTable
from jaxlm.importers.pretrained import Arguments, ModelKind
from jaxlm.models.t5 import T5Spec

# For each of T5's arguments that is a count, its key and that key's default.
_SIZES = {
  'vocab_size': ('vocab_size', 32128),
  'd_model': ('d_model', 512),
  'd_ff': ('d_ff', 2048),
  'n_encoder_layers': ('num_layers', 6),
  'n_heads': ('num_heads', 8),
  'd_head': ('d_kv', 64),
  'max_len': ('n_positions', 512),
  'n_buckets': ('relative_attention_num_buckets', 32),
  'max_distance': ('relative_attention_max_distance', 128),
}
_IDS = {'decoder_start_token_id': 0, 'pad_token_id': 0}
_PROJECTIONS = {'q': 'q', 'k': 'k', 'v': 'v', 'output': 'o'}


def _names(arguments: Arguments) -> NameTable:
  up = 'wi_1' if arguments['gated'] else 'wi'
  mlp = (
    'FeedForward',
    'DenseReluDense',
    {'gate': 'wi_0', 'up': up, 'down': 'wo'},
  )
  sides = {
    'encoder': [('Attention', 'SelfAttention', _PROJECTIONS), mlp],
    'decoder': [
      ('CausalAttention', 'SelfAttention', _PROJECTIONS),
      ('Attention', 'EncDecAttention', _PROJECTIONS),
      mlp,
    ],
  }
  names = {'encoder.Embedding': 'shared', 'head': 'lm_head'}
  for side, sublayers in sides.items():
    first = f'{side}.block.0.layer.0.SelfAttention'
    names[f'{side}.RelativeBias'] = f'{first}.relative_attention_bias'
    names[f'{side}.RMSNorm'] = f'{side}.final_layer_norm'
    for i, (layer, module, parts) in enumerate(sublayers):
      ours, theirs = f'{side}.block_{{}}', f'{side}.block.{{}}.layer.{i}'
      names[f'{ours}.RMSNorm' + f'_{i}' * (i > 0)] = f'{theirs}.layer_norm'
      for own, other in parts.items():
        names[f'{ours}.{layer}.{own}'] = f'{theirs}.{module}.{other}'
  # The first releases stored a table that cross-attention never read.
  return NameTable(names, unused=[r'.*EncDecAttention\.relative_attention.*'])


def _read_config(config: ConfigReader) -> Arguments:
  config.require(is_decoder=False, **_IDS)
  sizes = {name: config.count(*entry) for name, entry in _SIZES.items()}
  kind = str(config.get('feed_forward_proj', 'relu'))
  name = 'gelu_new' if kind == 'gated-gelu' else kind.removeprefix('gated-')
  implied = config.replace(feed_forward_proj=name)
  key = 'dense_act_fn' if config.get('dense_act_fn') else 'feed_forward_proj'
  is_tied = config.flag('tie_word_embeddings', True)
  return sizes | {
    'n_decoder_layers': config.count(
      'num_decoder_layers', sizes['n_encoder_layers']
    ),
    'ff_activation': implied.activation(key, name),
    'gated': config.flag('is_gated_act', kind.startswith('gated-')),
    'tie_embeddings': is_tied,
    'scale_outputs': config.flag('scale_decoder_outputs', is_tied),
    'epsilon': config.number('layer_norm_epsilon', 1e-6),
  }


def _write_config(spec: T5Spec) -> dict[str, Any]:
  if (name := activation_name(spec.ff_activation)) is None:
    raise ValueError('its ff_activation has no name in transformers.')
  kind = 'gated-' * spec.gated + name
  return {key: getattr(spec, own) for own, (key, _) in _SIZES.items()} | {
    'num_decoder_layers': spec.n_decoder_layers,
    'feed_forward_proj': 'gated-gelu' if kind == 'gated-gelu_new' else kind,
    'dense_act_fn': name,
    'is_gated_act': spec.gated,
    'tie_word_embeddings': spec.tie_embeddings,
    'scale_decoder_outputs': spec.scale_outputs,
    'layer_norm_epsilon': spec.epsilon,
    'is_encoder_decoder': True,
    **_IDS,
  }


FAMILY = Family(
  title='T5',
  architecture='T5ForConditionalGeneration',
  prefix='',
  model=ModelKind(
    name='T5',
    spec=T5Spec,
    describe=T5Spec,
    common={'dropout': 0.0},
    embedding='encoder.Embedding.embedding',
    depths=('n_encoder_layers', 'n_decoder_layers'),
    n_inputs=2,
  ),
  names=_names,
  read_config=_read_config,
  write_config=_write_config,
  embedding_copies=[f'{x}.embed_tokens.weight' for x in ('encoder', 'decoder')],
  ties_by_tensors=True,  # transformers 5 saves any T5's config as tied.
  aliases={
    'head_dim': 'd_kv',
    'hidden_size': 'd_model',
    'num_attention_heads': 'num_heads',
    'num_hidden_layers': 'num_layers',
  },
  dropout_keys={'dropout_rate': 'dropout'},
)
