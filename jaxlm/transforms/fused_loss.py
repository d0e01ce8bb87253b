"""An output layer and its loss as one operation, which holds few logits."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm import sharding
from jaxlm.core import lifting, passes, tree
from jaxlm.core.auxiliary import divisor
from jaxlm.core.layer import Layer
from jaxlm.kernels import derivatives, hardware
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree, power_of_two

# The most logits on one device at once. Each chunk adds to the gradient of the
# whole output layer, and an accelerator needs thousands of tokens to hide that.
MAX_LOGITS = {'cpu': 2**25, 'gpu': 2**29, 'tpu': 2**28}


class FusedLoss(Wrapper):
  """Runs a pointwise output layer and a Metric on a few positions at a time.

  It has the value and the gradient of its sublayer. Each chunk's gradient is
  taken at once, so unlike `tl.ChunkPositions` it computes no logit twice.
  """

  def forward(self, inputs: tuple[Array, ...]) -> Array:
    n = self._n_chunks(inputs)
    if n == 1 or passes.initialising() or passes.running().run.captures:
      return self.sublayer(inputs)
    run = lifting.lift(self.sublayer)
    args = run.arguments()
    context = dataclasses.replace(args.context, counted=None)
    is_float = [jnp.issubdtype(x.dtype, jnp.floating) for x in inputs]
    floats, ids = (
      [
        x if kind == wanted else None
        for x, kind in zip(inputs, is_float, strict=True)
      ]
      for wanted in (True, False)
    )

    def total(weights: Tree, floats: Tree, rest: Tree) -> Array:
      (ids, context), key, state = rest
      x = tuple(b if a is None else a for a, b in zip(floats, ids, strict=True))
      own = lifting.Arguments(weights, state, key, context)
      mean, _, aux = run(x, own, captures=False)
      return mean * divisor(*aux.denominators)

    # A chunk is every nth position, so that each device keeps its own tokens.
    length = inputs[0].shape[1]
    even, rows = length - length % n, (floats, (ids, context))
    chunks = jax.tree.map(
      lambda x: jnp.moveaxis(
        x[:, :even].reshape(len(x), -1, n, *x.shape[2:]), 2, 0
      ),
      rows,
    )
    keys = jax.random.split(self.rng, n + 1)
    result = _sum(total, args.weights, *chunks, keys[:n], args.state)
    if even < length:
      floats, rest = jax.tree.map(lambda x: x[:, even:], rows)
      result += total(args.weights, floats, (rest, keys[n], args.state))
    # Only the reports of this call are used. The compiler drops its logits,
    # unless a layer reports something about them.
    whole = run(inputs, args)
    mean = result / divisor(*whole.aux.denominators)
    return run.finish(whole._replace(outputs=mean))

  def _n_chunks(self, inputs: tuple[Array, ...]) -> int:
    x, context = inputs[0], self.context
    rows = jax.tree.leaves((inputs, context.valid, context.segments))
    if x.ndim < 3 or any(each.shape[1:2] != x.shape[1:2] for each in rows):
      return 1
    n_logits, most = count_logits(self.sublayer, x)
    return min(power_of_two(math.ceil(n_logits / most)), x.shape[1])


def count_logits(head: Layer, x: Array) -> tuple[int, int]:
  """The logits of an output layer for `x`, and how many to hold at once."""
  shapes = [w.shape for w in tree.signatures(head).values()]
  n_logits = math.prod(x.shape[:-1]) * max(sum(shapes, x.shape[-1:]))
  mesh = sharding.traced_mesh(x)
  return n_logits, MAX_LOGITS[hardware.platform(x)] * (mesh.size if mesh else 1)


def _sum(term: Callable[..., Array], *args: Tree) -> Array:
  """The sum over i of `term(weights, x[i], (rest[i], keys[i], state))`.

  `args` are weights, x, rest, keys and state, and the first two get gradients.
  """

  def primal(
    weights: Tree, x: Tree, rest: Tree, keys: Array, state: Tree
  ) -> Array:
    def step(chunk: Tree) -> Array:
      return term(weights, chunk[0], (*chunk[1:], state))

    return jax.lax.map(step, (x, rest, keys)).sum()

  def forward(
    weights: Tree, x: Tree, rest: Tree, keys: Array, state: Tree
  ) -> Tree:
    def step(sums: Tree, chunk: Tree) -> Tree:
      value, (d_weights, dx) = jax.value_and_grad(term, (0, 1))(
        weights, chunk[0], (*chunk[1:], state)
      )
      return optax.tree.add(sums, d_weights), (value, dx)

    zeros = optax.tree.zeros_like(weights, jnp.float32)
    sums, (values, dx) = jax.lax.scan(step, zeros, (x, rest, keys))
    return values.sum(), (optax.tree.cast_like(sums, weights), dx)

  def backward(grads: Tree, scale: Array) -> Tree:
    scaled = jax.tree.map(lambda g: (g * scale).astype(g.dtype), grads)
    return *scaled, None, None, None

  return derivatives.with_custom_gradient(primal, forward, backward)(*args)
