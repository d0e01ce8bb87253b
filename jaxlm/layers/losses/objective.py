"""A loss that is a function of per-token log-probabilities, and of extras."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import config
from jaxlm.core import passes
from jaxlm.core.auxiliary import AuxOutputs, Mean
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Parallel, Serial
from jaxlm.layers.losses import metrics
from jaxlm.shapes import Tree

_OWN = 'log_probs', 'entropy', 'weights'  # What needs no extras.


class Terms(NamedTuple):
  """What an Objective's function may return, in place of each token's loss.

  Attributes:
    losses: [batch, ...], such as one for each row or for each pair.
    weights: Of that shape. The loss is the weighted mean.
    metrics: Logged by name: (values, weights), of which it takes the mean.
    maxima: Logged by name: the largest of these values since the last log.
  """

  losses: Array
  weights: Array
  metrics: Mapping[str, tuple[Array, Array]] = {}
  maxima: Mapping[str, Array] = {}


def named_arguments(
  f: Callable[..., Any], offered: Mapping[str, Any], what: str
) -> dict[str, Any]:
  """Those of `offered` that `f` names, or all of them if it takes **kwargs.

  Arguments that gin binds are left to it.
  """
  bound = config.bound_arguments(f)
  offered = {name: x for name, x in offered.items() if name not in bound}
  every = inspect.signature(f).parameters.values()
  parameters = [each for each in every if each.name not in bound]
  for each in parameters:
    is_needed = each.default is each.empty and each.kind != each.VAR_KEYWORD
    if is_needed and each.name not in offered:
      raise ValueError(
        f'{what} takes {each.name!r}, but there are only {", ".join(offered)}.'
      )
  if any(each.kind == each.VAR_KEYWORD for each in parameters):
    return dict(offered)
  return {x.name: offered[x.name] for x in parameters if x.name in offered}


class _Spread(Layer):
  """(targets, weights[, extras]) -> all that the later layers take."""

  def forward(self, inputs: Tree) -> Tree:
    targets, weights, *rest = inputs
    extras = rest[0] if rest else {}
    if not isinstance(extras, Mapping):
      raise ValueError(
        'This objective takes batches of (inputs, targets, weights, extras), '
        'in which extras is a dictionary of arrays.'
      )
    if targets.ndim != 2 or weights.shape != targets.shape:
      raise ValueError('Expected targets and weights of [batch, length].')
    weights = jnp.asarray(weights, jnp.float32)
    by_row = jnp.reshape(extras.get('temperature', 1.0), (-1, 1))
    temperature = jnp.broadcast_to(by_row, targets.shape)
    return targets, weights, temperature, weights, extras


class _LogProbs(Layer):
  """(logits, targets, weights, temperature) -> (log_probs, entropy)."""

  pointwise = True

  def forward(self, inputs: Tree) -> Tree:
    logits, targets, weights, temperature = inputs
    n, counts = logits.shape[-1], weights != 0
    complaint = f"target id {{value}} is outside the model's {n} outputs."
    self.require_below(n, jnp.where(counts, targets, 0), complaint)
    logits = logits.astype(jnp.float32) / temperature[..., None]
    log_probs = jax.nn.log_softmax(logits)
    finite = jnp.maximum(log_probs, jnp.finfo(jnp.float32).min)
    entropy = -(jnp.exp(log_probs) * finite).sum(-1)
    both = metrics.pick(log_probs, targets), entropy
    return tuple(jnp.where(counts, x, 0) for x in both)


class _Apply(Layer):
  """(log_probs, entropy, weights, extras) -> a Metric's inputs, log_probs."""

  def __init__(
    self, f: Callable[..., Any], title: str, needs_reference: bool
  ) -> None:
    super().__init__(4, 4, title)
    self._f, self._needs_reference = f, needs_reference

  def forward(self, inputs: Tree) -> Tree:
    *own, extras = inputs
    log_probs, _, weights = own
    offered = {**extras, **dict(zip(_OWN, own, strict=True))}
    if self._needs_reference and passes.initialising():
      offered.setdefault('reference', log_probs)  # Only its shape counts yet.
    terms = self._f(**named_arguments(self._f, offered, 'The objective'))
    if not isinstance(terms, Terms):
      terms = Terms(terms, weights)
    if jnp.shape(terms.losses) != jnp.shape(terms.weights):
      raise ValueError(
        f'Expected losses of shape {jnp.shape(terms.weights)}, as the weights '
        f'are, not {jnp.shape(terms.losses)}. To give others, return tl.Terms.'
      )
    means = {
      name: [
        Mean(jnp.sum(x * w, where=w != 0, dtype=float), w.sum(dtype=float))
      ]
      for name, (x, w) in jax.lax.stop_gradient(dict(terms.metrics)).items()
    }
    maxima = jax.lax.stop_gradient(dict(terms.maxima))
    self.aux_channel.merge(AuxOutputs(metrics=means, maxima=maxima))
    return terms.losses, terms.losses, terms.weights, log_probs


class Objective(Serial):
  """(logits, targets, weights[, extras]) -> a loss, and the log-probabilities.

  A trainer runs the model's output layer only where the weights are not 0.

  Args:
    f: Gives each token's loss, [batch, length], of which the weighted mean is
      taken; or else `Terms`. It gets what its arguments name: `log_probs` of
      the targets, `entropy` and `weights`, which are [batch, length] and 0
      where the weight is; and any of the batch's `extras`, a dictionary of
      [batch, ...] arrays. Of those, 'temperature' also divides each row's
      logits, and 'segments' marks packed documents.
    name: For the logs.
    reference: Whether a Loop adds the extra 'reference' to batches that lack
      it: the log-probabilities under the weights that training began from.
  """

  def __init__(
    self,
    f: Callable[..., Array | Terms],
    name: str = 'Objective',
    reference: bool = False,
  ) -> None:
    given = {*_OWN, *config.bound_arguments(f)}
    has_extras = not given.issuperset(inspect.signature(f).parameters)
    super().__init__(
      Parallel(None, _Spread(2 + has_extras, 5)),
      _LogProbs(4, 2),
      _Apply(f, name, reference),
      metrics.Metric('Mean', lambda losses, _: losses),
      name=name,
    )
    self.has_extras, self.needs_reference = has_extras, reference
