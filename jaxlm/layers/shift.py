"""The shift that makes output t a prediction of token t.

In predict mode the caller does the shifting: it feeds a start token, and then
each token in turn.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.core import passes, tree
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Layers
from jaxlm.layers.wrappers import Wrapper


@configurable
class ShiftRight(Layer):
  """Delays each document by `n_positions`, putting zeros in front.

  In predict mode the caller shifts the model's inputs, so a shift of those, of
  ids, or the model's first, does nothing. Any other delays from chunk to chunk.
  """

  def __init__(self, n_positions: int = 1, mode: str = 'train') -> None:
    super().__init__(name=f'ShiftRight({n_positions})', mode=mode)
    self.n_positions = self.shifts_tokens_by = n_positions
    # A model may leave the usual shift out of predict mode.
    self.weight_settings = {} if n_positions == 1 else {'shift': n_positions}

  def forward(self, x: Array) -> Array:
    if self.mode == 'predict' and not _is_past_the_shift(x):
      passes.running().run.has_shifted |= self.n_positions > 0
      return x
    delayed, self.cache = self.context.lookback(x, self.n_positions, self.cache)
    return delayed[-1]


def _is_past_the_shift(x: Array) -> bool:
  """Whether `x` is an activation in a model that has shifted its inputs."""
  return jnp.issubdtype(x.dtype, jnp.floating) and any(
    run.has_shifted and not any(x is y for y in jax.tree.leaves(run.inputs))
    for run in passes.running().run.and_outer()
  )


class Shifted(Wrapper):
  """ShiftRight and then `layer`, for models that have no start token.

  The layer never sees what stands before a document, so its first token has
  position 0. The output that would predict that token is zero.
  """

  shifts_tokens_by, has_start_token, one_position_per_token = 1, False, True

  def __init__(self, layer: Layers, mode: str = 'train') -> None:
    super().__init__(layer, mode)
    self.weight_settings = {'start_token': False}

  def forward(self, x: Array) -> Array:
    context = self.context
    if self.mode == 'predict':
      passes.running().run.has_shifted = True
      started = self.positions(x) > 0
      context = dataclasses.replace(context, valid=started)
      return context.mask(self.sublayer(x, context=context))

    # No output depends on the last token, so it need not fit in max_len, and is
    # not captured. Otherwise an even row keeps it, which aligns the products.
    length = x.shape[1]
    fits = length <= (tree.max_len(self.sublayer) or length)
    is_kept = fits and length % 2 == 0 and not passes.running().run.captures
    n = length if is_kept else max(length - 1, 1)
    counted = context.counted
    if counted is None or counted.shape[1] != length:
      counted = jnp.ones(x.shape[:2], bool)
    # No row's last token counts, whether or not padding follows it.
    counted = jnp.pad(counted[:, 1:], [(0, 0), (0, 1)])
    inner = dataclasses.replace(context, counted=counted)
    x, inner = jax.tree.map(lambda a: a[:, :n], (x, inner))
    y = self.sublayer(x, context=inner)
    y = jnp.pad(y, [(0, 0), (0, length - n)] + [(0, 0)] * (y.ndim - 2))
    return context.lookback(y, 1)[0][-1]
