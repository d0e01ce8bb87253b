"""How a training step runs, as one value that is passed along."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm import layers as tl
from jaxlm import sharding
from jaxlm.data import Packed, inputs
from jaxlm.kernels import hardware
from jaxlm.kernels.attention import dispatch
from jaxlm.shapes import Tree
from jaxlm.transforms import repeating

Pattern = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Execution:
  """The arguments that `train`, Loop and the trainers share. See Trainer."""

  mesh: Mesh
  compute_dtype: Any = 'float32'
  attention_kernel: str | None = None
  scan: bool = False
  remat: repeating.Policy = None
  deterministic: bool = False
  adasum: bool = False
  trainable: Pattern = None

  @classmethod
  def of(cls, arguments: Mapping[str, Any]) -> Self:
    """Takes what it has fields for from a function's `locals()`."""
    names = {field.name for field in dataclasses.fields(cls)} & set(arguments)
    mesh = sharding.make_mesh(arguments['mesh'], arguments.get('n_devices'))
    return cls(**{name: arguments[name] for name in names} | {'mesh': mesh})

  def __post_init__(self) -> None:
    if self.adasum:
      raise ValueError('adasum is not implemented.')
    if self.attention_kernel not in (None, *dispatch.KERNELS):
      raise ValueError(
        f'attention_kernel is None or one of {", ".join(dispatch.KERNELS)}, '
        f'not {self.attention_kernel!r}.'
      )

  @property
  def context(self) -> tl.Context:
    """What the layers are told of it."""
    dtype = hardware.compute_dtype(self.compute_dtype)
    return tl.Context(dtype=dtype, kernel=self.attention_kernel)


def unpack(batch: Tree, context: tl.Context) -> tuple[Tree, tl.Context]:
  """A batch as the model's stack, and a context that describes its rows.

  Packed rows give their segments. With (inputs, targets, weights), a row ends
  at its last weight that is not 0, and added losses leave out the rest.
  """
  if inputs.has_extras(batch):
    return tuple(batch), unpack(inputs.without_extras(batch), context)[1]
  if isinstance(batch, Packed):
    context = dataclasses.replace(context, segments=batch.segments)
    batch = batch[:-1]
  if not (isinstance(batch, tuple | list) and len(batch) == 3):
    return batch, context
  weights = batch[2]
  if not isinstance(weights, jax.Array) or weights.ndim != 2:
    return batch, context
  places = jnp.arange(weights.shape[1])
  last = jnp.where(weights != 0, places, -1).max(1, keepdims=True, initial=-1)
  return batch, dataclasses.replace(context, counted=places <= last)
