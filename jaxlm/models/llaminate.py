"""llaminate: a decoder with no vocabulary, on groups of UTF-32 bytes."""

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.basic import divide
from jaxlm.models.decoder_spec import BlockSpec
from jaxlm.models.layer_spec import LayerSpec
from jaxlm.models.parts import depth


class ByteGroupModel(tl.Serial):
  """A Serial on groups of bytes, which `jaxlm.load` wraps in a ByteModel.

  Attributes:
    group_size: The number of bytes at each position.
    binary: Whether it gives a logit for each bit, or else for each byte.
  """

  group_size, binary = 1, True


@configurable
def Llaminate(
  group_size: int = 8,
  d_model: int = 1024,
  d_ff: int = 4096,
  n_layers: int = 12,
  n_heads: int = 16,
  d_head: int | None = None,
  max_len: int = 2048,
  epsilon: float = 1e-6,
  binary: bool = True,
  mode: str = 'train',
) -> tl.Layer:
  """A decoder that reads and predicts groups of UTF-32 bytes, not tokens.

  It maps [batch, length, group_size] bytes to logits for the next position's
  group: [batch, length, 8 * group_size] if `binary`, and else [batch, length,
  group_size]. The model does not shift its input: `byte_group_inputs` does.

  Args:
    group_size: The number of bytes at each position; a character takes 4.
    d_model: The width of the residual stream, a multiple of `group_size`.
    d_ff: The feed-forward width.
    n_layers: The number of blocks.
    n_heads: The number of attention heads.
    d_head: A head's width, by default d_model / n_heads.
    max_len: The longest context, in groups.
    epsilon: Added to the variance in each LayerNorm.
    binary: Whether there is a logit for each bit, or else for each byte.
    mode: 'train', 'eval' or 'predict'.
  """
  block = BlockSpec(
    mixer=LayerSpec(
      tl.CausalAttention,
      n_heads=n_heads,
      max_inference_length=max_len,
      d_head=d_head,
      rotary=LayerSpec(tl.Rotary, max_len=max_len),
      rotate_inputs=True,
      use_bias=False,
    ),
    feed_forward=LayerSpec(
      tl.FeedForward, d_ff=d_ff, activation=tl.Gelu, gated=True, use_bias=False
    ),
    norm=LayerSpec(tl.LayerNorm, epsilon=epsilon, affine=False),
  )
  model = ByteGroupModel(
    tl.Embedding(
      256,
      divide(d_model, group_size, 'group_size'),
      kernel_initializer=tl.RandomUniformInitializer(0.05),
    ),
    tl.Flatten(2),
    [block.build(i, d_model, mode) for i in depth(n_layers)],
    tl.Dense(
      group_size * (8 if binary else 1),
      bias_initializer=tl.ConstantInitializer(),
    ).named('head'),
  )
  model.group_size, model.binary = group_size, binary
  return model
