"""Cached generation for a model that predicts groups of bytes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlm.data import byte_groups
from jaxlm.decoding import session
from jaxlm.layers.losses.byte_group_metrics import to_bytes
from jaxlm.models.llaminate import ByteGroupModel


@functools.partial(jax.jit, static_argnums=2)
def _sample(logits: Array, noise: Array, binary: bool) -> Array:
  return to_bytes(jax.nn.sigmoid(logits[0] + noise), binary)


class GroupGenerator:
  """Continues a text a position at a time, until the model writes a NUL."""

  def __init__(self, model: ByteGroupModel, window: int, dtype: Any) -> None:
    self._model, self._window, self._dtype = model, window, dtype

  def __call__(
    self, prompt: str, temperature: float, rng: np.random.Generator
  ) -> Iterator[str]:
    """Yields each position's new characters. Bits are sampled independently.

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
    start, prefill = max(len(groups) - window, 0), None
    while True:
      if len(groups) - start > window:
        start, prefill = len(groups) - max(window // 2, 1), None
      if prefill is None:
        rows = [np.array(groups[start:])]
        prefill = session.Session(model, rows, None, self._dtype, window)
      else:
        prefill.feed(groups[-1][None, None])
      noise = temperature * rng.logistic(size=size * (8 if model.binary else 1))
      group = _sample(prefill.logits, noise, model.binary)
      groups.append(np.concatenate([known, np.asarray(group)[len(known) :]]))
      text, end, _ = byte_groups.to_text(groups[-1][len(known) :]).partition(
        '\0'
      )
      known = known[:0]
      yield text
      if end:
        return
