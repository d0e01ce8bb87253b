"""Outputs that are the bits, or the raw values, of a group of bytes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.losses.metrics import Metric


def to_bytes(values: Any, binary: bool, threshold: Any = 0.5) -> Array:
  """From probabilities of bits, the highest first, or from bytes over 256."""
  if not binary:
    return jnp.clip(jnp.round(256 * values), 0, 255).astype(jnp.int32)
  bits = (values > threshold).reshape(*values.shape[:-1], -1, 8)
  return (bits << np.arange(8, dtype=np.int32)[::-1]).sum(-1)


class _PerPosition(Metric):
  """Divides by the number of positions, and not by the sum of the weights."""

  pointwise = False  # Whether a position counts depends on its whole row.

  def _mean(self, values: Array, weights: Array) -> Array:
    # Rows of zero weight only fill a batch up.
    counted = jnp.broadcast_to(weights.any(1, keepdims=True), weights.shape)
    return super()._mean(values * weights, counted.astype(jnp.float32))


@configurable
def ByteGroupLoss(binary: bool = True) -> Layer:
  """From logits: the bits' mean cross-entropy, or the bytes' squared error."""

  def loss(logits: Array, targets: Array) -> Array:
    if binary:
      return optax.sigmoid_binary_cross_entropy(logits, targets).mean(-1)
    return jnp.square(jax.nn.sigmoid(logits) - targets).mean(-1)

  return _PerPosition('ByteGroupLoss', loss)


@configurable
def ByteGroupAccuracy(
  n_bytes: int | None = None, binary: bool = True, threshold: float = 0.6
) -> Layer:
  """The share of runs of `n_bytes`, or of positions, that are wholly right."""

  def accuracy(logits: Array, targets: Array) -> Array:
    ours, theirs = (
      to_bytes(x, binary, threshold) for x in (jax.nn.sigmoid(logits), targets)
    )
    runs = (ours == theirs).reshape(
      *ours.shape[:-1], -1, n_bytes or ours.shape[-1]
    )
    return runs.all(-1).mean(-1)

  return Metric('ByteGroupAccuracy', accuracy)
