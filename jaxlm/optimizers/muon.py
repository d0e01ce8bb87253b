"""Muon (Jordan et al., 2024)."""

import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jaxlm.config import configurable
from jaxlm.kernels import hardware, precision
from jaxlm.optimizers.optimizer import ChainWithAxes
from jaxlm.shapes import Tree
from jaxlm.sharding import Axes


class _MatrixView(NamedTuple):
  """Which axes of a weight index its matrices, their rows and their columns."""

  batch: tuple[int, ...]
  inputs: tuple[int, ...]
  outputs: tuple[int, ...]

  @property
  def _order(self) -> tuple[int, ...]:
    return *self.batch, *self.inputs, *self.outputs

  def to_matrices(self, x: Array) -> Array:
    """From the weight's shape to [*batch, d_in, d_out]."""
    d_in = math.prod(x.shape[i] for i in self.inputs)
    batch = (x.shape[i] for i in self.batch)
    return x.transpose(self._order).reshape(*batch, d_in, -1)

  def from_matrices(self, matrices: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_matrices`, for a weight of this shape."""
    order = self._order
    x = matrices.reshape([shape[i] for i in order])
    return x.transpose([order.index(i) for i in range(len(shape))])


def _matrix_view(axes: Axes, ndim: int) -> _MatrixView | None:
  """How a weight with these logical axes is a matrix; None if it is not one."""
  batch = tuple(i for i, axis in enumerate(axes) if axis == 'expert')
  rest = tuple(i for i in range(ndim) if i not in batch)
  names = tuple(axis for axis in axes if axis != 'expert')
  if names in (('heads', None), ('heads', 'head_dim')) and len(rest) == 2:
    return None  # A vector for each head, such as a bias.
  if len(rest) == 2:
    return _MatrixView(batch, rest[:1], rest[1:])
  if len(rest) == 3 and {'heads', 'embed'} <= set(names):
    embed = axes.index('embed')
    heads = tuple(i for i in rest if i != embed)
    if embed == rest[-1]:
      return _MatrixView(batch, heads, (embed,))
    return _MatrixView(batch, (embed,), heads)
  return None


def _axes_from_name(name: str) -> Axes:
  """For a weight whose axes are not known, those of a built-in namesake.

  This makes `tree_update` on `tl.named(model)` do what a trainer does.
  """
  if re.search(r'\b([qkv]_bias|base_\d+_digit_\d+)\b', name):
    return 'heads', None
  found = re.search(
    r'(?:Self|EncDec)Attention(?:_\d+)?\.(q|k|v|output)\b', name
  )
  if found is None:
    return ()
  return (
    ('heads', None, 'embed') if found[1] == 'output' else ('heads', 'embed')
  )


def _orthogonalise(matrices: list[Array], dtype: DTypeLike) -> list[Array]:
  """Five Newton-Schulz steps, which bring singular values close to 1.

  Optax has this too, but takes each matrix alone and in float32. Stacked by
  shape and in bfloat16, it runs and compiles several times faster.

  Args:
    matrices: Each is [..., d_in, d_out], where leading axes are a batch.
    dtype: Of the iteration.

  Returns:
    Arrays of the same shapes, times sqrt(d_out / d_in) if that is above 1.
  """
  results = list(matrices)
  wide = [m.mT if m.shape[-2] > m.shape[-1] else m for m in matrices]
  for shape in sorted({m.shape for m in wide}):
    group = [i for i, m in enumerate(wide) if m.shape == shape]
    x = jnp.stack([wide[i] for i in group])
    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8

    def improve(_: Array, x: Array) -> Array:
      gram = x @ x.mT
      return 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x

    with precision.of_products(dtype):
      x = jax.lax.fori_loop(0, 5, improve, x.astype(dtype)).astype(jnp.float32)
    for i, m in zip(group, x, strict=True):
      d_in, d_out = matrices[i].shape[-2:]
      results[i] = (m.mT if d_in > d_out else m) * max(1, d_out / d_in) ** 0.5
  return results


@configurable
class Muon(ChainWithAxes):
  """Orthogonalised momentum for hidden matrices, and Adam for the rest.

  A weight's logical axes say whether it is a matrix. An 'expert' axis is a
  batch: each expert's matrix is orthogonalised alone. Apart from that, a matrix
  has two axes, or three that include 'embed' and 'heads', and then all heads
  form one matrix. ('heads', None) and ('heads', 'head_dim') are a vector for
  each head. A weight whose layer declares no axes is a matrix if it has two.

  Args:
    learning_rate: For the matrices.
    adam_ratio: The others' learning rate, as a multiple of that.
    beta: The matrices' momentum.
    weight_decay: The matrices shrink by learning_rate times this at each step.
    adam_b1: The decay rate of Adam's average of the gradient.
    adam_b2: The decay rate of Adam's average of the squared gradient.
    adam_weights: Matrices whose names match this regular expression go to Adam
      too: by default embeddings, position tables and the output layer.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
    dtype: Of the orthogonalisation, named as a Trainer's `compute_dtype`.
  """

  is_per_array = True

  def __init__(
    self,
    learning_rate: float = 0.02,
    adam_ratio: float = 0.2,
    beta: float = 0.95,
    weight_decay: float = 0.0,
    adam_b1: float = 0.9,
    adam_b2: float = 0.99,
    adam_weights: str = r'\b(embedding|table|head)\b',
    clip_grad_norm: float | None = None,
    dtype: DTypeLike = 'auto',
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      beta=beta,
      weight_decay=weight_decay,
      adam_b1=adam_b1,
      adam_b2=adam_b2,
    )
    self._dtype = hardware.compute_dtype(dtype) or jnp.float32
    self._adam_ratio, self._adam_weights = adam_ratio, adam_weights

  def _view(self, path: KeyPath, weight: Array) -> _MatrixView | None:
    """How the weight at `path` is orthogonalised; None if it goes to Adam."""
    name = jax.tree_util.keystr(path)
    if re.search(self._adam_weights, name):
      return None
    return _matrix_view(
      self.axes_at(path) or _axes_from_name(name), weight.ndim
    )

  def _orthogonalised(self, grads: Tree) -> Tree:
    """Orthogonalises a tree that holds only the gradients of matrices."""
    pairs, layout = jax.tree.flatten_with_path(grads)
    views = [(view, x) for path, x in pairs if (view := self._view(path, x))]
    matrices = _orthogonalise(
      [view.to_matrices(x) for view, x in views], self._dtype
    )
    return jax.tree.unflatten(
      layout,
      [
        view.from_matrices(m, x.shape)
        for (view, x), m in zip(views, matrices, strict=True)
      ],
    )

  def chain(self, step: Array, **p: Any) -> optax.GradientTransformation:
    def kind(path: KeyPath, weight: Array) -> str:
      return 'muon' if self._view(path, weight) else 'adam'

    muon = optax.chain(
      optax.trace(p['beta'], nesterov=True),
      optax.stateless(lambda grads, _: self._orthogonalised(grads)),
      optax.add_decayed_weights(p['weight_decay']),
      optax.scale(-p['learning_rate']),
    )
    adam = optax.adam(
      self._adam_ratio * p['learning_rate'], p['adam_b1'], p['adam_b2']
    )
    return optax.partition(
      {'muon': muon, 'adam': adam},
      lambda weights: jax.tree.map_with_path(kind, weights),
    )
