"""An output layer that runs only at the positions that have a loss."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.core import lifting, passes
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree
from jaxlm.transforms import fused_loss

# With fewer logits than this, sorting would cost more than it saves.
MIN_LOGITS = 2**22
# About the fewest positions in a chunk that pay for reading an output layer.
MIN_POSITIONS = 256
_N_CHUNKS = 8  # Of a large batch, or more if its logits would not fit.


class SparseHead(Wrapper):
  """Runs pointwise layers on (x, targets, weights, ...), where weights are set.

  The layers must give [batch, length] arrays that are 0 at other positions.
  Each row's weighted positions go first, in chunks, and empty chunks are
  skipped. The gradient computes a chunk again, so few logits are held at once.
  """

  def forward(self, inputs: tuple[Array, ...]) -> Tree:
    x, _, weights, *_ = inputs
    n_logits, most = fused_loss.count_logits(self.sublayer, x)
    if (
      n_logits < MIN_LOGITS
      or passes.initialising()
      or passes.running().run.captures
    ):
      return self.sublayer(inputs)
    batch, length = weights.shape
    n = min(_N_CHUNKS, math.ceil(weights.size / MIN_POSITIONS))
    size = math.ceil(length / max(n, n_logits / most))
    order = jnp.argsort(weights == 0, axis=1)

    def chunks(x: Array) -> Array:
      x = jnp.take_along_axis(x, jnp.expand_dims(order, range(2, x.ndim)), 1)
      padding = [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2)
      x = jnp.pad(x, padding, 'edge')
      return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def joined(y: Array) -> Array:
      y = y.swapaxes(0, 1).reshape(batch, -1)
      return jnp.take_along_axis(y, jnp.argsort(order, axis=1), 1)

    run = lifting.lift(self.sublayer)
    args = run.arguments()
    # Only the reports of this call are used, so the compiler drops its logits.
    whole = run(inputs, args)
    rows = dict.fromkeys(['valid', 'segments', 'counted'])
    args = args._replace(context=dataclasses.replace(args.context, **rows))

    @jax.checkpoint
    def step(chunk: tuple[Array, ...]) -> Tree:
      zeros = tuple(jnp.zeros((batch, size)) for _ in whole.outputs)
      return jax.lax.cond(
        chunk[2].any(), lambda: run(chunk, args).outputs, lambda: zeros
      )

    outputs = jax.lax.map(step, tuple(map(chunks, inputs)))
    return run.finish(whole._replace(outputs=tuple(map(joined, outputs))))
