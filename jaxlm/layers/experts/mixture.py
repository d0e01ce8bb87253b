"""A sparse mixture of feed-forward experts (Shazeer et al., 2017)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxlm import sharding
from jaxlm.config import configurable
from jaxlm.core.layer import Layer
from jaxlm.kernels import experts
from jaxlm.layers import initializers as init
from jaxlm.layers.activations import Swish
from jaxlm.layers.attention.heads import tally
from jaxlm.layers.combinators import Add, Branch, Serial
from jaxlm.layers.experts.router import Router
from jaxlm.layers.feed_forward import FeedForward
from jaxlm.layers.weighted import Weight, Weighted


class Experts(Weighted):
  """(chosen, gates, x) -> the gated sum of the chosen experts' outputs for x.

  `chosen` and `gates` are [batch, length, k], and x is [batch, length, d].
  """

  pointwise = True

  def __init__(
    self,
    d_model: int,
    d_ff: int,
    n_experts: int,
    activation: Layer,
    gated: bool,
    output_initializer: init.Initializer | None,
  ) -> None:
    glorot = init.GlorotUniformInitializer()
    up = Weight(
      glorot,
      (n_experts, d_model, d_ff),
      ('expert', 'embed', 'mlp'),
      input_axes=(1,),
    )
    down = Weight(
      output_initializer or glorot,
      (n_experts, d_ff, d_model),
      ('expert', 'mlp', 'embed'),
      input_axes=(1,),
    )
    weights = ({'gate': up} if gated else {}) | {'up': up, 'down': down}
    super().__init__(weights, n_in=3)
    self._activation, self._n_experts = activation, n_experts
    self.weight_settings = activation.weight_settings

  def forward(self, inputs: tuple[Array, Array, Array]) -> Array:
    chosen, gates, x = inputs
    x, kernels = jnp.asarray(x, self.context.dtype), self.stored
    each = sum(math.prod(w.shape[1:]) for w in kernels.values())
    if tally(chosen.size * each):
      return 0 * x
    if (mesh := sharding.traced_mesh((x, kernels))) is None:
      return self._mix(chosen, gates, x, kernels).astype(x.dtype)
    return self._on_mesh(mesh, chosen, gates, x).astype(x.dtype)

  def _mix(
    self, chosen: Array, gates: Array, x: Array, kernels: dict[str, Any]
  ) -> Array:
    """With some or all of the experts, numbered from 0."""

    def activate(x: Array, up: Array | None = None) -> Array:
      y = self._activation.pure_fn(x, (), (), None)[0]
      return y if up is None else y * up

    shape = x.shape
    x, chosen, gates = (a.reshape(-1, a.shape[-1]) for a in (x, chosen, gates))
    ups = [kernels[name] for name in ('gate', 'up') if name in kernels]
    mean_load = chosen.size // self._n_experts
    y = experts.mix(activate, x, chosen, gates, ups, kernels['down'], mean_load)
    return y.reshape(shape)

  def _on_mesh(self, mesh: Any, chosen: Array, gates: Array, x: Array) -> Array:
    """Each device runs its experts on its tokens, and the results add up."""
    kernels, size = self.params, x.shape[:2]
    # The tokens claim their axes of the mesh, and leave the experts the rest.
    n_experts, _, d_ff = kernels['up'].shape
    axes = 'batch', 'sequence', 'expert', 'mlp'
    *rows, expert, mlp = sharding.weight_sharding(
      mesh, (*size, n_experts, d_ff), axes
    ).spec
    tokens = PartitionSpec(*rows)
    specs = dict.fromkeys(kernels, PartitionSpec(expert, None, mlp))
    specs['down'] = PartitionSpec(expert, mlp)

    def own(chosen: Array, gates: Array, x: Array, kernels: Any) -> Array:
      first = jax.lax.axis_index(expert) * len(kernels['up']) if expert else 0
      y = self._mix(chosen - first, gates, x, kernels)
      return jax.lax.psum(y, tuple(jax.tree.leaves([expert, mlp])))

    narrow = {name: w.astype(x.dtype) for name, w in kernels.items()}
    return jax.shard_map(
      own,
      mesh=mesh,
      in_specs=(tokens, tokens, tokens, specs),
      out_specs=tokens,
      check_vma=False,
    )(chosen, gates, x, narrow)


@configurable
def MixtureOfExperts(
  d_model: int,
  d_ff: int,
  n_experts: int = 8,
  top_k: int = 2,
  d_shared: int = 0,
  router: Callable[[int, int], Layer] = Router,
  activation: Callable[[], Layer] = Swish,
  gated: bool = True,
  output_initializer: init.Initializer | None = None,
) -> Layer:
  """A feed-forward layer in which each token takes `top_k` of `n_experts`.

  No token is dropped, so none depends on another, and the cost follows the
  experts that are chosen. It takes and gives [batch, length, d_model].

  Args:
    d_model: The width of the input and the output.
    d_ff: The width of one expert.
    n_experts: How many there are. The `expert` axis of a mesh splits them.
    top_k: How many each token takes.
    d_shared: The width of a further expert that every token takes, if any.
    router: From (n_experts, top_k) to a layer that is used as `Router` is.
    activation: Makes an elementwise layer without weights.
    gated: Whether the activation gates a second projection.
    output_initializer: For the down projections' kernels.
  """
  routed = [
    Branch(router(n_experts, top_k), []),
    Experts(d_model, d_ff, n_experts, activation(), gated, output_initializer),
  ]
  if not d_shared:
    return Serial(routed, name='MixtureOfExperts')
  shared = FeedForward(
    d_model,
    d_shared,
    activation,
    gated,
    use_bias=False,
    output_initializer=output_initializer,
  )
  return Serial(
    Branch(routed, shared.named('shared')), Add(), name='MixtureOfExperts'
  )
