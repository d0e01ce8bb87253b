"""Losses and metrics: (outputs, targets[, weights]) -> a scalar."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.core.auxiliary import divisor
from jaxlm.core.layer import Layer
from jaxlm.layers.basic import ArgMax, LogSoftmax
from jaxlm.layers.combinators import Fn, Serial


class Metric(Layer):
  """The mean of `f(outputs, targets)`, weighted by a third input.

  It reports its total weight, so that the means of microbatches and of
  evaluation batches combine exactly.

  Args:
    name: The layer's name.
    f: Gives a value for each target. It gets the outputs in float32.
    weighted: Whether there is a third input.
    categorical: Whether targets are ids into the outputs' last axis. Those
      with any weight must be in range.
    fused: A promise that `f` treats each position alone, so that large logits
      may be computed a few positions at a time.
  """

  pointwise = True

  def __init__(
    self,
    name: str,
    f: Callable[[Array, Array], Array],
    weighted: bool = True,
    categorical: bool = False,
    fused: bool = False,
  ) -> None:
    super().__init__(n_in=2 + weighted, name=name)
    self._f, self._categorical, self.fused = f, categorical, fused

  @property
  def path_name(self) -> str:
    return self.given_name or self.name

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    outputs, targets, *rest = inputs
    weights = rest[0] if rest else jnp.ones(targets.shape)
    if not self._categorical and outputs.shape == (*targets.shape, 1):
      outputs = outputs[..., 0]
    expected = outputs.shape[:-1] if self._categorical else outputs.shape
    if targets.shape != expected:
      raise ValueError(f'Expected targets of shape {expected}.')
    if self._categorical:
      n = outputs.shape[-1]
      complaint = f"target id {{value}} is outside the model's {n} outputs."
      self.require_below(n, jnp.where(weights != 0, targets, 0), complaint)
    values = self._f(outputs.astype(jnp.float32), targets)
    return self._mean(values, jnp.asarray(weights, jnp.float32))

  def _mean(self, values: Array, weights: Array) -> Array:
    if weights.ndim != values.ndim:
      raise ValueError(f'Expected weights of shape {values.shape}.')
    total = jnp.broadcast_to(weights, values.shape).sum()
    self.aux_channel.denominators.append(total)
    weighted = jnp.where(weights != 0, values * weights, 0)
    return weighted.sum() / divisor(total)


class _SequenceMetric(Metric):
  """The share of rows in which `f` is true wherever there is weight."""

  pointwise = False

  def _mean(self, values: Array, weights: Array) -> Array:
    right = jnp.all(values | (weights == 0), axis=range(1, values.ndim))
    return super()._mean(right, jnp.ones(right.shape))


def pick(scores: Array, ids: Array) -> Array:
  """scores[..., ids], for scores of [..., n] and ids of [...]."""
  # Unlike a gather, this fuses with the softmax and shards by vocabulary.
  chosen = ids[..., None] == jnp.arange(scores.shape[-1])
  return jnp.where(chosen, scores, 0).sum(-1)


def _cross_entropy(
  label_smoothing: float | None = None, cutoff: float = 0.0
) -> Callable[[Array, Array], Array]:
  if not 0 <= (label_smoothing or 0) <= 1:
    raise ValueError(f'label_smoothing is from 0 to 1, not {label_smoothing}.')

  def loss(logits: Array, targets: Array) -> Array:
    expected = pick(logits, targets)
    if label_smoothing:
      expected += label_smoothing * (logits.mean(-1) - expected)
    nats = jax.nn.logsumexp(logits, axis=-1) - expected
    return jnp.maximum(nats - cutoff, 0) if cutoff else nats

  return loss


def _is_top(logits: Array, targets: Array) -> Array:
  return logits.argmax(-1) == targets


@configurable
def WeightedCategoryCrossEntropy(
  label_smoothing: float | None = None, cutoff: float = 0.0
) -> Layer:
  """(logits [..., n], target ids, weights) -> the weighted mean cross-entropy.

  A position counts only for its loss above `cutoff`.
  """
  loss = _cross_entropy(label_smoothing, cutoff)
  return Metric(
    'WeightedCategoryCrossEntropy', loss, categorical=True, fused=True
  )


@configurable
def CategoryCrossEntropy(label_smoothing: float | None = None) -> Layer:
  """(logits [..., n], target ids [...]) -> their mean cross-entropy."""
  loss = _cross_entropy(label_smoothing)
  return Metric(
    'CategoryCrossEntropy', loss, weighted=False, categorical=True, fused=True
  )


@configurable
def CrossEntropyLoss() -> Layer:
  """(log-probabilities [..., n], target ids, weights) -> mean cross-entropy."""
  return Metric(
    'CrossEntropyLoss', lambda x, t: -pick(x, t), categorical=True, fused=True
  )


@configurable
def CrossEntropyLossWithLogSoftmax() -> Layer:
  """(logits [..., n], target ids, weights) -> their mean cross-entropy."""
  name = 'CrossEntropyLossWithLogSoftmax'
  return Serial(LogSoftmax(), CrossEntropyLoss(), name=name)


def BitsPerByte(tokens_per_byte: float) -> Layer:
  """Cross-entropy in a unit that does not depend on the tokenizer."""
  nats, scale = _cross_entropy(), tokens_per_byte / math.log(2)
  return Metric(
    'BitsPerByte', lambda x, t: scale * nats(x, t), categorical=True, fused=True
  )


@configurable
def BinaryCrossEntropy() -> Layer:
  """(logits, targets of 0 or 1) -> their mean sigmoid cross-entropy."""
  loss = optax.sigmoid_binary_cross_entropy
  return Metric('BinaryCrossEntropy', loss, weighted=False)


@configurable
def BinaryCrossEntropyLoss() -> Layer:
  """(probabilities, targets of 0 or 1, weights) -> the mean cross-entropy."""

  def loss(p: Array, targets: Array) -> Array:
    return -jnp.log(jnp.where(targets, p, 1 - p))

  return Metric('BinaryCrossEntropyLoss', loss)


@configurable
def L2Loss() -> Layer:
  """(outputs, targets, weights) -> the weighted mean squared error."""
  return Metric('L2Loss', lambda x, targets: jnp.square(x - targets))


@configurable
def SmoothL1Loss() -> Layer:
  """(outputs, targets, weights) -> the mean Huber loss, with delta 1."""
  return Metric('SmoothL1Loss', optax.huber_loss)


@configurable
def CategoryAccuracy() -> Layer:
  """(logits [..., n], target ids) -> how often the top logit is the target."""
  return Metric(
    'CategoryAccuracy', _is_top, weighted=False, categorical=True, fused=True
  )


@configurable
def WeightedCategoryAccuracy() -> Layer:
  """(logits [..., n], target ids, weights) -> the weighted top-1 accuracy."""
  return Metric(
    'WeightedCategoryAccuracy', _is_top, categorical=True, fused=True
  )


@configurable
def MaskedSequenceAccuracy() -> Layer:
  """(logits, target ids, weights) -> the share of rows with no error."""
  return _SequenceMetric('MaskedSequenceAccuracy', _is_top, categorical=True)


@configurable
def Accuracy(classifier: Layer = ArgMax()) -> Layer:
  """(outputs, targets, weights) -> how often `classifier` gives the target."""
  return Serial(classifier, Metric('Matches', jnp.equal), name='Accuracy')


@configurable
def SequenceAccuracy(classifier: Layer = ArgMax()) -> Layer:
  """(outputs, targets, weights) -> the share of rows classified rightly."""
  matches = _SequenceMetric('Matches', jnp.equal)
  return Serial(classifier, matches, name='SequenceAccuracy')


def WeightedSum() -> Layer:
  """(values, weights) -> the sum of their products."""
  return Fn('WeightedSum', lambda values, weights: jnp.sum(values * weights))
