"""Muon (Jordan et al., 2024)."""

import re
from typing import Any

import jax
import optax
from jax import Array

from jaxlm.config import configurable
from jaxlm.optimizers.base import Chain
from jaxlm.shapes import Tree


@configurable
class Muon(Chain):
  """Orthogonalised momentum for hidden matrices, and AdamW for the rest.

  Args:
    learning_rate: For the matrices.
    adam_ratio: The others' learning rate, as a multiple of that.
    beta: The matrices' momentum.
    weight_decay: The matrices shrink by learning_rate times this at each step.
    adam_b1: Adam's first decay rate.
    adam_b2: Adam's second.
    adam_weights: Matrices whose names match this pattern go to Adam too.
    clip_grad_norm: If given, larger gradients are scaled to this global norm.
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
  ) -> None:
    super().__init__(
      learning_rate,
      clip_grad_norm,
      beta=beta,
      weight_decay=weight_decay,
      adam_b1=adam_b1,
      adam_b2=adam_b2,
    )
    self._adam_ratio, self._adam_weights = adam_ratio, adam_weights

  def chain(self, step: Array, **p: Any) -> optax.GradientTransformation:
    def layout(path: Any, weight: Array) -> Any:
      named = re.search(self._adam_weights, jax.tree_util.keystr(path))
      is_hidden = weight.ndim == 2 and not named
      return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    def layouts(weights: Tree) -> Tree:
      return jax.tree.map_with_path(layout, weights)

    return optax.contrib.muon(
      **p,
      adam_learning_rate=self._adam_ratio * p['learning_rate'],
      muon_weight_dimension_numbers=layouts,
    )
