"""Muon (Jordan et al., 2024)."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.kernels import hardware, precision
from jaxlm.optimizers.optimizer import Chain
from jaxlm.shapes import Tree

_HEADED = r'(Self|EncDec)Attention(_\d+)?\.(q|k|v|output)\b'
_VECTORS = r'\b([qkv]_bias|base_\d+_digit_\d+)\b'  # Though they have two axes.


def _orthogonalise(grads: Tree, dtype: Any) -> Tree:
  """Five Newton-Schulz steps, which bring singular values close to 1.

  Optax has this too, but takes each matrix alone and in float32. Stacked by
  shape and in bfloat16, it runs and compiles several times faster.
  """
  matrices, layout = jax.tree.flatten(grads)
  wide = [m.T if len(m) > m.shape[1] else m for m in matrices]
  for shape in sorted({m.shape for m in wide}):
    group = [i for i, m in enumerate(wide) if m.shape == shape]
    x = jnp.stack([wide[i] for i in group])
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8

    def improve(_: Array, x: Array) -> Array:
      gram = x @ x.mT
      return 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x

    with precision.of_products(dtype):
      x = jax.lax.fori_loop(0, 5, improve, x.astype(dtype)).astype(jnp.float32)
    for i, m in zip(group, x, strict=True):
      d_in, d_out = matrices[i].shape
      matrices[i] = (m.T if d_in > d_out else m) * max(1, d_out / d_in) ** 0.5
  return jax.tree.unflatten(layout, matrices)


def _orthogonalise_with_heads(grads: Tree, dtype: Any) -> Tree:
  """An attention kernel with an axis of heads counts as one matrix."""

  def heads_beside(path: Any, x: Array) -> Array:
    is_output = x.ndim == 2 or jax.tree_util.keystr(path).endswith(".output']")
    return x.reshape(-1, 1, x.shape[-1]) if is_output else x.swapaxes(0, 1)

  views = jax.tree.map_with_path(heads_beside, grads)
  matrices = _orthogonalise(
    jax.tree.map(lambda x: x.reshape(len(x), -1), views), dtype
  )
  return jax.tree.map(
    lambda m, view, x: m.reshape(view.shape).swapaxes(0, 1).reshape(x.shape),
    matrices,
    views,
    grads,
  )


@configurable
class Muon(Chain):
  """Orthogonalised momentum for hidden matrices, and Adam for the rest.

  Args:
    learning_rate: For the matrices.
    adam_ratio: The others' learning rate, as a multiple of that.
    beta: The matrices' momentum.
    weight_decay: The matrices shrink by learning_rate times this at each step.
    adam_b1: Adam's first decay rate.
    adam_b2: Adam's second.
    adam_weights: Matrices whose names match this pattern go to Adam too.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
    dtype: Of the orthogonalisation, named as a Trainer's `compute_dtype`.
  """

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
    dtype: Any = 'auto',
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

  def chain(self, step: Array, **p: Any) -> optax.GradientTransformation:
    def kind(path: Any, weight: Array) -> str:
      name = jax.tree_util.keystr(path)
      has_heads = weight.ndim == 3 and re.search(_HEADED, name)
      is_matrix = (weight.ndim == 2 or has_heads) and not re.search(
        _VECTORS, name
      )
      is_hidden = is_matrix and not re.search(self._adam_weights, name)
      return 'muon' if is_hidden else 'adam'

    muon = optax.chain(
      optax.trace(p['beta'], nesterov=True),
      optax.stateless(
        lambda grads, _: _orthogonalise_with_heads(grads, self._dtype)
      ),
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
