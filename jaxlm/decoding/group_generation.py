"""Cached generation for a model that predicts groups of bytes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm import layers as tl
from jaxlm.data import byte_groups
from jaxlm.decoding import session, steps
from jaxlm.kernels import hardware
from jaxlm.layers.losses.byte_group_metrics import to_bytes
from jaxlm.models.llaminate import ByteGroupModel
from jaxlm.shapes import Tree


def _next_group(
  model: ByteGroupModel,
  weights: Tree,
  state: Tree,
  groups: Array,
  context: tl.Context,
  noise: Array,
) -> tuple[Array, Tree]:
  logits, state, _ = steps.prefill(model, weights, state, groups, None, context)
  return to_bytes(jax.nn.sigmoid(logits[0] + noise), model.binary), state


class GroupGenerator:
  """Continues a text a position at a time, until the model writes a NUL."""

  def __init__(self, model: ByteGroupModel, window: int, dtype: Any) -> None:
    self._model, self._window, self._dtype = model, window, dtype
    self._weights = jax.device_put(model.weights)
    self._next = hardware.jit(
      functools.partial(_next_group, model), donate_argnums=1
    )

  def __call__(
    self, prompt: str, temperature: float, rng: np.random.Generator
  ) -> Iterator[str]:
    """Yields each position's new characters. Bits are drawn independently.

    A prompt that is longer than the window loses its beginning.
    """
    model, size = self._model, self._model.group_size
    if temperature and not model.binary:
      raise ValueError('Raw bytes have no probabilities; use temperature 0.')
    data = np.pad(byte_groups.to_bytes(prompt), (size, 0)).astype(np.int32)
    # A part-filled position ends a text in training, so it is never fed. Its
    # characters replace the first that the model predicts.
    whole, known = np.split(data, [len(data) // size * size])
    groups, window = list(whole.reshape(-1, size)), self._window
    start, n_fed = max(len(groups) - window, 0), 0
    while True:
      if len(groups) - start > window:
        start, n_fed = len(groups) - max(window // 2, 1), 0
      if not n_fed:
        state = jax.tree.map(jnp.copy, model.state)
      new = np.array(groups[start + n_fed :])
      length = 1 if n_fed else session.bucket(len(new))
      chunk = np.pad(new, [(0, length - len(new)), (0, 0)])[None]
      context = tl.Context(
        np.arange(length)[None] < len(new), dtype=self._dtype
      )
      noise = temperature * rng.logistic(size=size * (8 if model.binary else 1))
      group, state = self._next(self._weights, state, chunk, context, noise)
      groups.append(np.concatenate([known, np.asarray(group)[len(known) :]]))
      text, end, _ = byte_groups.to_text(groups[-1][len(known) :]).partition(
        '\0'
      )
      known, n_fed = known[:0], n_fed + len(new)
      yield text
      if end:
        return
