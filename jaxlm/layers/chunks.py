"""Wrappers that save memory by running a layer on pieces of its inputs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import sharding
from jaxlm.core import lifting, passes, tree
from jaxlm.core.auxiliary import Mean, divisor
from jaxlm.core.layer import Layer
from jaxlm.layers.combinators import Layers
from jaxlm.layers.losses import means
from jaxlm.layers.wrappers import Wrapper
from jaxlm.shapes import Tree


class _InPieces(Wrapper):
  """Keeps the activations of only one piece of its inputs at a time."""

  def _in_pieces(self, inputs: Tree, axis: int, size: int) -> Tree:
    layer, call = self.sublayer, passes.running()
    length = jax.tree.leaves(inputs)[0].shape[axis]
    decodes, captures = 'predict' in tree.modes(layer), call.run.captures
    only_whole = captures and not call.run.keeps_chunks
    if size >= length or passes.initialising() or decodes or only_whole:
      return layer(inputs)
    run = lifting.lift(layer)
    args = run.arguments()
    if captures:
      call.run.aux.captured.update(run(inputs, args).aux.captured)
    context, counted = args.context, args.context.counted
    if counted is not None and counted.shape[axis] != length:
      context = dataclasses.replace(
        context, counted=None
      )  # Another sequence's.

    @jax.checkpoint
    def step(state: Tree, piece: Tree) -> Tree:
      x, context, choices, key = piece
      own = lifting.Arguments(args.weights, state, key, context, choices)
      y, state, aux = run(x, own, captures=False)
      return state, (y, aux)

    # A piece is a run of rows, or every nth position. So each device has a
    # share of every piece when a mesh splits the length.
    counter = 2 * axis  # The axis that counts pieces, once `axis` is two.

    def scan(start: int, end: int, size: int) -> Tree:
      def cut(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        x = jax.lax.slice_in_dim(x, start, end, axis=axis)
        sizes = (size, -1) if axis else (-1, size)
        x = x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, counter, 0)

      pieces = jax.tree.map(cut, (inputs, context, args.choices))
      keys = jax.random.split(self.new_rng(), (end - start) // size)
      layer.state, (y, aux) = jax.lax.scan(step, layer.state, (*pieces, keys))
      return (y, aux.choices), dataclasses.replace(aux, choices={})

    def join(*parts: Array) -> Array:
      if parts[0].ndim == 1:  # A number for each piece.
        return jnp.concatenate(parts)
      parts = tuple(jnp.moveaxis(x, 0, counter) for x in parts)
      merged = [jax.lax.collapse(x, axis, axis + 2) for x in parts]
      return jnp.concatenate(merged, axis)

    even = length - length % size
    results = [scan(0, even, size)]
    results += [scan(even, length, length - even)] if even < length else []
    placed, reported = zip(*results, strict=True)
    outputs, choices = jax.tree.map(join, *placed)
    aux = jax.tree.map(lambda *x: jnp.concatenate(x), *reported)
    self.aux_channel.merge(dataclasses.replace(aux.pooled(), choices=choices))
    if all(y.ndim > 1 for y in jax.tree.leaves(placed[0][0])):
      # A loop over rows has lost their split over devices.
      return outputs if axis else jax.tree.map(_by_rows, outputs)
    if layer.n_out != 1 or not means.is_mean(layer):
      raise ValueError(f'In chunks, {means.REQUIREMENT}')
    [weights] = aux.denominators
    return Mean((outputs * divisor(weights)).sum(), weights.sum()).value


class Chunk(_InPieces):
  """Saves memory by running a layer on `chunk_size` rows at a time.

  A batch that `chunk_size` does not divide runs whole, or is refused if
  `pass_unchunkable` is false.
  """

  def __init__(
    self, layer: Layers, chunk_size: int, pass_unchunkable: bool = True
  ) -> None:
    super().__init__(layer)
    self._size, self._pass_unchunkable = chunk_size, pass_unchunkable

  def forward(self, inputs: Tree) -> Tree:
    own, n = len(jax.tree.leaves(inputs)[0]), _n_shards()
    size, rows = self._size, own * n  # Both are of the whole batch.
    if size > 0 and rows % size and not self._pass_unchunkable:
      raise ValueError(f'chunk_size={size} does not divide {rows} rows.')
    whole = size <= 0 or rows % size
    return self._in_pieces(inputs, 0, own if whole else -(-size // n))


class ChunkPositions(_InPieces):
  """Runs a layer that treats each position alone on `n_tokens` at a time.

  A piece has every nth position of each row, so any length works. A layer that
  ends in a Metric gives the mean over all the pieces. One that mixes positions,
  as a GRU or a convolution does, runs whole.
  """

  def __init__(self, layer: Layers, n_tokens: int) -> None:
    if n_tokens < 1:
      raise ValueError(f'A chunk has at least one token, not {n_tokens}.')
    super().__init__(layer)
    self._n_tokens = n_tokens

  def forward(self, inputs: Tree) -> Tree:
    x = jax.tree.leaves(inputs)[0]
    if any(_mixes_positions(each) for each in tree.layers(self.sublayer)):
      return self.sublayer(inputs)
    n_tokens = -(-self._n_tokens // _n_shards())
    if x.ndim < 3:  # Each row is one token.
      return self._in_pieces(inputs, 0, n_tokens)
    return self._in_pieces(inputs, 1, max(n_tokens // len(x), 1))


def _by_rows(x: Array) -> Array:
  return sharding.constrain(x, 'embed')


def _n_shards() -> int:
  """Into how many parts a `shard_map` around this call has split the batch."""
  mesh = jax.sharding.get_abstract_mesh()
  return mesh.shape['data'] if 'data' in mesh.manual_axes else 1


def _mixes_positions(layer: Layer) -> bool:
  """A layer that does has a mode, since it needs a cache in order to decode."""
  has_mode = layer.mode is not None and not layer.is_noise
  return (has_mode or layer.mixes_positions) and not layer.pointwise
