"""Declares a model to be one that the test suite covers."""

import functools
import inspect
from typing import Any, TypeVar

from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.layers.attention import latent
from jaxlm.layers.experts import mixture
from jaxlm.layers.recurrent import cells, linear_recurrence, mamba
from jaxlm.layers.sparse import sparse_dense, sparse_feed_forward

L = TypeVar('L', bound=tl.Layer)

# What a stock model may be given to make its layers with.
_PARTS: Any = (
  *(tl.Attention, tl.CausalAttention, tl.SelfAttention, tl.Rotary),
  *(tl.LSHSelfAttention, tl.MixedLSHSelfAttention),
  *(tl.PureLSHSelfAttention, tl.PureLSHSelfAttentionWrapper),
  *(tl.ModularCausalAttention, tl.MultiplicativeConvCausalAttention),
  *(tl.GRUCell, tl.LSTMCell, tl.LayerNorm, tl.RMSNorm),
  *(tl.Elu, tl.FastGelu, tl.Gelu, tl.Glu, tl.HardSigmoid, tl.HardTanh),
  *(tl.LeakyRelu, tl.Relu, tl.Selu, tl.Sigmoid, tl.Softplus, tl.SquaredRelu),
  *(tl.Swish, tl.Tanh, tl.FeedForward, tl.RelativeBias),
  *(
    tl.GatedDeltaNet,
    tl.Mamba2,
    tl.LatentAttention,
    tl.MixtureOfExperts,
    tl.Router,
  ),
)
_TESTED = {x for x in vars(tl).values() if isinstance(x, type)} | {
  *(sparse_dense.LocallyConnected, sparse_dense.LocalConv, sparse_dense.Either),
  *(sparse_feed_forward.OneInN, cells.Blend),
  *(latent.FromLatent, mixture.Experts, linear_recurrence.Decay, mamba.Gain),
}


def stock(model: L, *arguments: Any) -> L:
  """Marks a model as stock, unless one of its arguments makes other layers."""
  layers = tree.layers(model)
  # A subclass of a part, or one that gin gave a part, shows only in the layers.
  if _is_stock(arguments) and all(type(x) in _TESTED for x in layers):
    tree.mark_stock(model)
  return model


def tested(kind: type[L]) -> type[L]:
  """Adds a class of layer to those that a stock model may have."""
  _TESTED.add(kind)
  return kind


def _is_stock(argument: Any) -> bool:
  if isinstance(argument, functools.partial):
    values = *argument.args, *argument.keywords.values()
    return _is_stock([argument.func, *values])
  if isinstance(argument, list | tuple):
    return all(map(_is_stock, argument))
  if isinstance(argument, type):  # Gin gives a class a scope by subclassing it.
    return any(base in _PARTS for base in argument.__mro__)
  return not callable(argument) or any(
    inspect.unwrap(argument) is inspect.unwrap(part) for part in _PARTS
  )
