"""Which experts a token goes to, and what keeps their loads even."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config import configurable
from jaxlm.kernels import matmul, precision
from jaxlm.layers import initializers as init
from jaxlm.layers.basic import divide
from jaxlm.layers.choices import choose_top
from jaxlm.layers.weighted import Weight, Weighted

_SCORES = {'softmax': jax.nn.softmax, 'sigmoid': jax.nn.sigmoid}


@configurable
class Router(Weighted):
  """[batch, length, d] -> (chosen experts, their gates), each [..., top_k].

  It scores in float32 under any compute dtype. It logs `experts/largest_load`,
  the busiest expert's share of a batch's choices times `n_experts`, which is 1
  for even loads; and `experts/unused`, the share of experts that got no token.

  Args:
    n_experts: How many there are.
    top_k: How many each token takes.
    scores: 'softmax' over the experts, or a 'sigmoid' for each.
    normalize: Whether a token's gates are its scores divided by their sum.
    scale: Multiplies the gates.
    n_groups: The experts form so many groups of neighbours. A group's score is
      the sum of its best two.
    top_groups: A token chooses within so many of the best groups.
    balance_loss: Weighs the loss `experts/balance`, which for each token is
      n_experts * sum(f * p). There p is its scores, scaled to add up to 1, and
      f the experts' shares of the choices in its row. So it balances each row's
      real tokens, and no microbatch or mesh changes it.
    z_loss: Weighs the loss `experts/z`, the square of the logits' logsumexp.
    balance_bias: Whether a weight, `bias`, is added to the scores to choose by,
      and not to the gates, as in DeepSeek-V3. Its gradient is each expert's
      share of the whole batch's choices, less an even share.
  """

  def __init__(
    self,
    n_experts: int,
    top_k: int,
    scores: str = 'softmax',
    normalize: bool = True,
    scale: float = 1.0,
    n_groups: int = 1,
    top_groups: int = 1,
    balance_loss: float = 0.01,
    z_loss: float = 0.0,
    balance_bias: bool = False,
  ) -> None:
    if scores not in _SCORES:
      raise ValueError(f"scores is 'softmax' or 'sigmoid', not {scores!r}.")
    if not 0 < top_groups <= n_groups:
      raise ValueError(
        f'top_groups must be from 1 to {n_groups}, not {top_groups}.'
      )
    if (
      not 0
      < top_k
      <= (most := top_groups * divide(n_experts, n_groups, 'n_groups'))
    ):
      raise ValueError(f'top_k must be from 1 to {most}, not {top_k}.')
    small = init.RandomNormalInitializer(0.02)
    weights = {'kernel': Weight(small, (None, n_experts), ('embed', None))}
    if balance_bias:
      weights['bias'] = Weight(init.ConstantInitializer(), (n_experts,))
    super().__init__(weights, n_out=2)
    self._top_k, self._scores = top_k, scores
    self._normalize, self._scale = normalize, scale
    self._n_groups, self._top_groups = n_groups, top_groups
    self._balance_loss, self._z_loss = balance_loss, z_loss
    # In chunks of positions, the balancing loss would see only part of a row.
    self.mixes_positions = bool(balance_loss)
    self.weight_settings = {
      'routing': [top_k, scores, normalize, scale, n_groups, top_groups]
    }

  def forward(self, x: Array) -> tuple[Array, Array]:
    params = self.params
    with precision.of_products(None):
      logits = matmul.project(x.astype(jnp.float32), params['kernel'])
    scores = _SCORES[self._scores](logits)
    chosen = choose_top(
      self._within_groups(scores + params.get('bias', 0)), self._top_k
    )
    is_chosen = chosen[..., None] == jnp.arange(scores.shape[-1])
    gates = jnp.where(is_chosen, scores[..., None, :], 0).sum(-1)
    if self._normalize:
      gates /= gates.sum(-1, keepdims=True) + 1e-20
    self._report(logits, scores, is_chosen.sum(-2) / self._top_k)
    return chosen, gates * self._scale

  def _within_groups(self, scores: Array) -> Array:
    """Puts the experts of all but the best groups last."""
    if self._top_groups == self._n_groups:
      return scores
    groups = scores.reshape(*scores.shape[:-1], self._n_groups, -1)
    best, _ = jax.lax.top_k(groups, min(2, groups.shape[-1]))
    chosen = choose_top(best.sum(-1), self._top_groups)
    is_kept = (chosen[..., None] == jnp.arange(self._n_groups)).any(-2)
    lowest = groups.min((-2, -1), keepdims=True) - 1
    return jnp.where(is_kept[..., None], groups, lowest).reshape(scores.shape)

  def _report(self, logits: Array, scores: Array, shares: Array) -> None:
    """`shares` is [batch, length, experts], each one's of a token's choices."""
    n_experts = scores.shape[-1]
    real = self.context.real_tokens(shares.shape[:2])[..., None]

    def load(axes: tuple[int, ...]) -> Array:
      total = shares.sum(axes, where=real, keepdims=True)
      return total / jnp.maximum(real.sum(axes, keepdims=True), 1)

    self.add_metric('experts/largest_load', n_experts * load((0, 1)).max())
    self.add_metric('experts/unused', (load((0, 1)) == 0).mean())
    if self._z_loss:
      self.add_loss(
        'experts/z', self._z_loss * jax.nn.logsumexp(logits, -1) ** 2
      )
    if self._balance_loss:
      p = scores / (scores.sum(-1, keepdims=True) + 1e-20)
      balance = n_experts * (load((1,)) * p).sum(-1)
      self.add_loss('experts/balance', self._balance_loss * balance)
    if (bias := self.params.get('bias')) is not None:
      # It adds 0 to the loss, and is there for its gradient.
      change = bias - jax.lax.stop_gradient(bias)
      self.add_loss(
        'experts/balance', (change * (shares - 1 / n_experts)).sum(-1)
      )
