"""Layers that use only public names, as a researcher's would."""

import functools

import jax
import jax.numpy as jnp
from support.zoo import decoder

from jaxlm import layers as tl

CAPACITIES = []  # Of each cache that OwnAttention has made.


class History(tl.LayerCache):
  """Has time as its first axis, so that no default would do."""

  values: jax.Array
  length: jax.Array

  axes = {'values': (None, 'batch', 'mlp')}  # noqa: RUF012

  def rewind(self, n):
    return self.replace(length=self.length - n)

  def resize(self, capacity):
    more = max(capacity - len(self.values), 0)
    return self.replace(
      values=jnp.pad(self.values, [(0, more), (0, 0), (0, 0)])
    )


class OwnAttention(tl.Weighted):
  """One head whose keys are its values. Its temperature is constant state."""

  def __init__(self, d_model, max_inference_length, mode, **unused):
    kernel = tl.Weight(
      tl.GlorotUniformInitializer(),
      (None, d_model),
      ('embed', 'mlp'),
      input_axes=(0,),
    )
    super().__init__({'kernel': kernel}, mode=mode)
    self.max_len = max_inference_length

  def init_weights_and_state(self, input_signature):
    super().init_weights_and_state(input_signature)
    self.state = jnp.float32(4)

  def forward(self, x):
    values, positions = self.project(x), self.positions(x)
    numbers = self.context.mask(jnp.broadcast_to(positions, x.shape[:2]), -1)
    keys = numbers
    if self.mode == 'predict':
      if (cache := self.cache) is None:
        CAPACITIES.append(size := self.context.capacity or self.max_len)
        empty = jnp.zeros((size, len(x), values.shape[-1]), values.dtype)
        cache = History(empty, jnp.zeros((len(x), 1), int))
      places = jnp.where(numbers < 0, len(cache.values), numbers)
      rows = jnp.arange(len(x))[:, None]
      self.cache = cache = History(
        cache.values.at[places, rows].set(values, mode='drop'),
        cache.length + self.context.count(x.shape[1]),
      )
      values, keys = cache.values.swapaxes(0, 1), jnp.arange(len(cache.values))
      keys = jnp.where(keys < cache.length, keys, -1)
    visible = (keys[:, None] >= 0) & (keys[:, None] <= numbers[..., None])
    scores = x @ values.swapaxes(1, 2) / self.state
    return jax.nn.softmax(jnp.where(visible, scores, -1e30)) @ values


outside_lm = functools.partial(decoder, attention=OwnAttention)
