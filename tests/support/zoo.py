"""Tiny models. Every model and layer that decodes joins MODELS."""

import functools

import jax.numpy as jnp

from jaxlm import layers as tl
from jaxlm import models

TINY = dict(d_model=16, d_ff=24, n_heads=2, max_len=32)

tiny_lm = functools.partial(models.TransformerLM, 11, n_layers=1, **TINY)
tiny_translator = functools.partial(
  models.Transformer, 11, n_encoder_layers=1, n_decoder_layers=1, **TINY
)

SIZE = dict(vocab_size=12, n_layers=2, **TINY)
decoder = functools.partial(models.DecoderLM, **SIZE)


def between_embedding_and_head(*makers):
  return lambda mode: tl.Serial(
    tl.ShiftRight(mode=mode),
    tl.Embedding(12, 16),
    [make(mode=mode) for make in makers],
    tl.Dense(12),
  )


def one_block_twice(mode):
  block = tl.Residual(tl.LayerNorm(), tl.CausalAttention(16, 2, mode=mode))
  return [block, tl.Chunk(block, 2)]


class RunningMean(tl.Layer):
  def __init__(self, mode):
    super().__init__(mode=mode)

  def forward(self, x):
    sums = jnp.cumsum(self.context.mask(x), axis=1)
    sums += 0 if self.cache is None else self.cache
    self.cache = sums[:, -1:]
    return sums / (self.positions(x)[..., None] + 1)


class TraxStyleCounter(tl.Layer):
  def __init__(self, mode):
    super().__init__()
    self._mode = mode

  def init_weights_and_state(self, input_signature):
    if self._mode == 'predict':
      self.state = jnp.zeros((), jnp.int32)

  def forward(self, x):
    positions = jnp.arange(x.shape[1])
    if self._mode == 'predict':
      positions += self.state
      self.state += x.shape[1]
    return x + jnp.sin(positions)[:, None]


def lsh(kind=tl.LSHSelfAttention, **options):
  return functools.partial(kind, **{'chunk_len': 3, 'n_hashes': 2} | options)


def wrapped(kind, **options):
  return lsh(
    tl.PureLSHSelfAttentionWrapper, pure_lsh_implementation=kind, **options
  )


chunked = functools.partial(tl.SelfAttention, chunk_len=4, n_chunks_before=1)
PAIR = dict(input_vocab_size=12, n_encoder_layers=1, n_decoder_layers=1, **TINY)
reformer_lm = functools.partial(
  models.ReformerLM, d_attention_key=6, d_attention_value=4, **SIZE
)
terraformer = functools.partial(
  models.ConfigurableTerraformer, n_decoder_attention_layers=1, **PAIR
)

MODELS = {
  'TransformerLM': functools.partial(models.TransformerLM, **SIZE),
  'TransformerDecoder': functools.partial(models.TransformerDecoder, **SIZE),
  'Transformer': functools.partial(
    models.Transformer, 12, n_encoder_layers=1, n_decoder_layers=2, **TINY
  ),
  'modern': functools.partial(decoder, n_heads=4, n_kv_heads=2, qk_norm=True),
  'windowed': functools.partial(decoder, window=(3, 8), d_head=6),
  'like GPT-2': functools.partial(
    decoder,
    positions='learned',
    norm=tl.LayerNorm,
    ff_activation=tl.FastGelu,
    gated=False,
    use_bias=True,
    tie_embeddings=True,
    start_token=False,
  ),
  'like CTRL': functools.partial(
    decoder,
    positions='sinusoidal',
    scale_embeddings=True,
    head_bias=True,
    start_token=False,
  ),
  'hybrid': functools.partial(
    decoder,
    attention=[
      # Under a tiny epsilon, the norm of a head near 0 magnifies its rounding.
      functools.partial(tl.GatedDeltaNet, n_key_heads=1, epsilon=0.01),
      functools.partial(
        tl.Mamba2, d_state=3, d_head=8, n_groups=2, epsilon=0.01
      ),
      tl.CausalAttention,
    ],
    n_layers=3,
    feed_forward=[None, None, tl.FeedForward],
  ),
  'sandwich': functools.partial(
    decoder,
    attention=functools.partial(tl.CausalAttention, output_gate=True),
    positions=functools.partial(tl.Rotary, fraction=0.5),
    output_norm=tl.RMSNorm,
    residual='parallel',
  ),
  'like DeepSeek': functools.partial(
    decoder,
    n_layers=1,
    attention=functools.partial(
      tl.LatentAttention, d_value=6, d_query_latent=10
    ),
    positions=functools.partial(tl.Rotary, interleaved=True),
    feed_forward=functools.partial(
      tl.MixtureOfExperts,
      d_shared=8,
      router=functools.partial(
        tl.Router, scores='sigmoid', n_groups=4, top_groups=2, balance_bias=True
      ),
    ),
  ),
  'convolutions': between_embedding_and_head(
    functools.partial(tl.CausalConv, 16, 4),
    functools.partial(tl.CausalAttention, 16, 2, use_dconv=True),
  ),
  'shared block': between_embedding_and_head(one_block_twice),
  'own layer': between_embedding_and_head(RunningMean),
  'Trax-style state': between_embedding_and_head(TraxStyleCounter),
  'ReformerLM': functools.partial(
    reformer_lm,
    attention_type=[
      functools.partial(tl.SelfAttention, share_qk=True, bias=True),
      functools.partial(chunked, predict_mem_len=2, predict_drop_len=1),
    ],
    pos_type='axial',
    pos_axial_shape=(5, 7),
    pos_d_axial_embs=(6, 10),
    ff_chunk_size=20,
  ),
  'LSH': functools.partial(
    reformer_lm,
    n_layers=1,
    attention_type=lsh(n_buckets=(2, 2)),
    pos_type='sin-cos',
  ),
  'mixed LSH': functools.partial(
    reformer_lm,
    n_layers=1,
    d_attention_key=8,
    d_attention_value=8,
    attention_type=wrapped(
      tl.MixedLSHSelfAttention,
      std_length=11,
      weights_format='sparse',
      sparsity=2,
    ),
  ),
  'Reformer': functools.partial(models.Reformer, **PAIR),
  'Terraformer': functools.partial(
    terraformer,
    encoder_attention_type=lsh(n_chunks_after=1),
    encoder_decoder_attention_type=wrapped(
      tl.PureLSHSelfAttention, n_buckets=4
    ),
  ),
  'sparse Terraformer': functools.partial(
    terraformer,
    encoder_decoder_attention_type=tl.MultiplicativeConvCausalAttention,
    reversible_encoder=True,
    pos_type=None,
    ff_sparsity=4,
    ff_use_sru=(1, 6),
    loss_sparsity=3,
  ),
  'sparse Transformer': functools.partial(
    models.ConfigurableTransformer,
    encoder_attention_type=chunked,
    encoder_decoder_attention_type=functools.partial(
      tl.ModularCausalAttention, sparsity=4, kernel_size=3
    ),
    enc_dec_attention_sparsity=2,
    ff_sparsity=4,
    ff_sparsity_type='Block',
    **PAIR,
  ),
  'RNNLM': functools.partial(models.RNNLM, 12, 16),
  'GRULM': functools.partial(models.GRULM, 12, 16),
  'ConfigurableTransformerLM': functools.partial(
    models.ConfigurableTransformerLM,
    attention_type=[tl.CausalAttention, lsh(n_chunks_before=0, n_hashes=3)],
    ff_sparsity=(4, 3),
    loss_sparsity=2,
    loss_sparsity_type='local3',
    loss_sparsity_prob=0.5,
    attention_chunk_size=2,
    **SIZE,
  ),
  'long': functools.partial(
    reformer_lm,
    max_len=300,
    attention_type=[
      functools.partial(chunked, chunk_len=16, share_qk=True),
      lsh(chunk_len=8, n_buckets=None),
    ],
  ),
  'T5': functools.partial(
    models.T5,
    12,
    n_encoder_layers=1,
    n_decoder_layers=2,
    n_buckets=6,
    max_distance=7,
    **TINY,
  ),
  'widening Terraformer': functools.partial(
    terraformer,
    encoder_decoder_attention_type=[tl.SelfAttention, chunked, lsh()],
    output_vocab_size=14,
    n_decoder_layers=4,
    n_decoder_attention_layers=2,
    n_layers_forget=1,
    half_before_layer=1,
    double_after_layer=2,
  ),
}
# One model for each kind of cache, for tests that are too long to run on all.
CACHE_KINDS = (
  *('like GPT-2', 'windowed', 'Transformer', 'convolutions', 'shared block'),
  *('own layer', 'ReformerLM', 'LSH', 'mixed LSH', 'sparse Terraformer'),
  *('RNNLM', 'hybrid', 'like DeepSeek', 'T5'),
)
# One model of each family, for the sweeps that compile the most.
FAMILIES = (*CACHE_KINDS, 'modern')
