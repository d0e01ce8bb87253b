"""llaminate: a decoder with no vocabulary, on groups of UTF-32 bytes."""

import functools

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.basic import divide
from jaxlm.models.decoder_lm import DecoderBlock
from jaxlm.models.parts import depth


class ByteGroupModel(tl.Serial):
  """A Serial that says how to read its inputs and outputs."""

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
  """[batch, length, group_size] bytes -> logits for the next position.

  There is one for each bit if `binary`, and else one for each byte. The model
  does not shift its input: `byte_group_inputs` does.
  """
  norm = functools.partial(tl.LayerNorm, epsilon=epsilon, affine=False)

  def block(index: int) -> tl.Layer:
    attention = tl.CausalAttention(
      d_model,
      n_heads,
      max_inference_length=max_len,
      mode=mode,
      d_head=d_head,
      rotary=functools.partial(tl.Rotary, max_len=max_len),
      rotate_inputs=True,
      use_bias=False,
    )
    feed_forward = tl.FeedForward(
      d_model, d_ff, tl.Gelu, gated=True, use_bias=False, mode=mode
    )
    return DecoderBlock(index, norm, attention, feed_forward, 0.0, mode)

  model = ByteGroupModel(
    tl.Embedding(
      256,
      divide(d_model, group_size, 'group_size'),
      kernel_initializer=tl.RandomUniformInitializer(0.05),
    ),
    tl.Flatten(2),
    [block(i) for i in depth(n_layers)],
    tl.Dense(
      group_size * (8 if binary else 1),
      bias_initializer=tl.ConstantInitializer(),
    ).named('head'),
  )
  model.group_size, model.binary = group_size, binary
  return model
