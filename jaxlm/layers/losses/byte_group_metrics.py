"""Losses and metrics for models that predict a group of bytes at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.layers.losses.metrics import Metric


def to_bytes(values: Array, binary: bool, threshold: ArrayLike = 0.5) -> Array:
  """Decodes a model's probabilities, or its targets, to int32 [..., n_bytes].

  Args:
    values: Between 0 and 1. If `binary`, [..., 8 * n_bytes] bits with the
      highest of each byte first; otherwise [..., n_bytes] bytes over 256.
    binary: Which of the two.
    threshold: A bit is 1 if its value is above this.
  """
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
  """The loss of a model that predicts a group of bytes at each position.

  The layer takes logits and targets, both [batch, length, width], and weights
  [batch, length]. It divides the weighted sum by the number of positions in
  rows that have any weight, and not by the sum of the weights.

  Args:
    binary: If true, targets are bits and the loss is their mean cross-entropy.
      Otherwise they are bytes over 256, and it is the mean squared error of
      the logits' sigmoid.
  """

  def loss(logits: Array, targets: Array) -> Array:
    if binary:
      return optax.sigmoid_binary_cross_entropy(logits, targets).mean(-1)
    return jnp.square(jax.nn.sigmoid(logits) - targets).mean(-1)

  return _PerPosition('ByteGroupLoss', loss)


@configurable
def ByteGroupAccuracy(
  n_bytes: int | None = None, binary: bool = True, threshold: float = 0.6
) -> Layer:
  """The weighted share of runs of bytes in which every byte is right.

  The layer takes logits, targets and weights, as ByteGroupLoss does.

  Args:
    n_bytes: The length of a run, which divides the bytes of a position. By
      default a run is all of them.
    binary: Whether targets are bits, or else bytes over 256.
    threshold: A bit is predicted to be 1 if its probability is above this.
  """

  def accuracy(logits: Array, targets: Array) -> Array:
    ours, theirs = (
      to_bytes(x, binary, threshold) for x in (jax.nn.sigmoid(logits), targets)
    )
    runs = (ours == theirs).reshape(
      *ours.shape[:-1], -1, n_bytes or ours.shape[-1]
    )
    return runs.all(-1).mean(-1)

  return Metric('ByteGroupAccuracy', accuracy)
