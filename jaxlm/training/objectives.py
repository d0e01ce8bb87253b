"""The losses of post-training: SFT, DPO and GRPO."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.core import tree


@configurable
def SFT() -> tl.Objective:
  """The weighted mean cross-entropy, for batches with few weighted tokens."""
  return tree.mark_stock(tl.Objective(lambda log_probs: -log_probs, 'SFT'))


@configurable
def DPO(beta: float = 0.1, label_smoothing: float = 0.0) -> tl.Objective:
  """Direct preference optimization (Rafailov et al., 2023): a mean over pairs.

  It takes the batches of `data.preference_inputs`. A reply's reward is `beta`
  times its log-probability less the reference's. It logs the rewards, their
  margin, and the accuracy: how often the chosen reply has the higher one.

  Args:
    beta: The higher it is, the nearer the model stays to its reference.
    label_smoothing: The share of pairs that may be the wrong way round.
  """
  if not (0 < beta < math.inf and 0 <= label_smoothing < 0.5):
    raise ValueError(
      "DPO's beta is above 0, and its label_smoothing from 0 to under 0.5, not "
      f'{beta} and {label_smoothing}.'
    )

  def loss(
    log_probs: Array,
    reference: Array,
    weights: Array,
    segments: Array,
    n_pairs: Array,
  ) -> tl.Terms:
    # A row's segments 1 and 2 are a chosen and a rejected reply, and so on.
    most = segments.shape[1] // 2
    rewards = jax.vmap(jax.ops.segment_sum, (0, 0, None))(
      beta * weights * (log_probs - reference), segments, 2 * most + 1
    )
    chosen, rejected = rewards[:, 1::2], rewards[:, 2::2]
    margin, is_pair = chosen - rejected, jnp.arange(most) < n_pairs[:, None]
    losses = jax.nn.softplus(-margin) + label_smoothing * margin
    logged = {
      'accuracy': margin > 0,
      'margin': margin,
      'chosen_reward': chosen,
      'rejected_reward': rejected,
    }
    return tl.Terms(
      losses, is_pair, {k: (x, is_pair) for k, x in logged.items()}
    )

  return tree.mark_stock(tl.Objective(loss, 'DPO', reference=True))


@configurable
def GRPO(
  epsilon: float = 0.2,
  epsilon_high: float | None = None,
  beta: float = 0.0,
  normalization: str = 'token',
  mask_truncated: bool = False,
) -> tl.Objective:
  """Group relative policy optimization (Shao et al., 2024), on `Rollouts`.

  Args:
    epsilon: A token's ratio of the present probability to the sampler's is
      clipped to 1 - epsilon and 1 + epsilon.
    epsilon_high: In place of the second.
    beta: The weight of the KL divergence from the reference. With 0, no
      reference is kept or run.
    normalization: 'token' takes the mean over a batch's tokens, as DAPO does.
      'sequence' takes each completion's mean first, as the paper does.
      'constant' divides each one's sum by max_new_tokens, as Dr. GRPO does.
    mask_truncated: Whether a completion that was cut off has no loss.
  """
  high = epsilon if epsilon_high is None else epsilon_high
  if not all(0 <= x < math.inf for x in (epsilon, high, beta)):
    raise ValueError("GRPO's epsilon, epsilon_high and beta are 0 or more.")
  if normalization not in ('token', 'sequence', 'constant'):
    raise ValueError(
      "normalization is 'token', 'sequence' or 'constant', not "
      f'{normalization!r}.'
    )

  def loss(
    log_probs: Array,
    entropy: Array,
    weights: Array,
    advantages: Array,
    sampled_log_probs: Array,
    **extras: Array,
  ) -> tl.Terms:
    advantages, change = advantages[:, None], log_probs - sampled_log_probs
    ratios = jnp.exp(change)
    gains = ratios * advantages
    clipped = jnp.clip(ratios, 1 - epsilon, 1 + high) * advantages
    losses = -jnp.where(clipped < gains, clipped, gains)
    by_token = {'entropy': entropy, 'clipped': clipped < gains}
    if beta:
      gap = extras['reference'] - log_probs
      # The ratio makes its gradient that of the divergence, on average.
      by_token['kl'] = ratios * (jnp.expm1(gap) - gap)
      losses += beta * by_token['kl']

    logged = _by_completion(weights, extras['rewards'], extras['finished'])
    logged |= {name: (x, weights) for name, x in by_token.items()}
    # After the first update on a batch, the weights are not the sampler's.
    gaps = abs(change) * weights * extras['is_fresh'][:, None]
    if mask_truncated:
      weights *= extras['finished'][:, None]
    if normalization != 'token':
      lengths = jnp.maximum(weights.sum(1), 1)
      if normalization == 'constant':
        lengths = extras['max_new_tokens']
      losses = jnp.sum(losses * weights, 1) / lengths
      weights = jnp.ones(len(losses))
    return tl.Terms(losses, weights, logged, {'log_prob_gap': gaps})

  return tree.mark_stock(tl.Objective(loss, 'GRPO', reference=beta > 0))


def _by_completion(
  weights: Array, rewards: Array, finished: Array
) -> dict[str, tuple[Array, Array]]:
  values = {'reward': rewards, 'length': weights.sum(1), 'finished': finished}
  return {name: (x, weights.any(1)) for name, x in values.items()}


def MeanReward() -> tl.Objective:
  """The metric for held-out `Rollouts`. It logs their lengths too."""

  def reward(weights: Array, rewards: Array, finished: Array) -> tl.Terms:
    logged = _by_completion(weights, rewards, finished)
    return tl.Terms(*logged.pop('reward'), logged)

  return tl.Objective(reward, 'reward')
