"""The sampler as a jax.export artifact, with its weights beside it."""

import pathlib

import jax

from jaxlm import shapes
from jaxlm.checkpoints.formats import safetensors_file
from jaxlm.export import sampler


def write(function: sampler.Sampler, folder: pathlib.Path) -> None:
  """Writes sampler.jax, for any batch size and length, and its weights."""
  scope = jax.export.SymbolicScope()
  inputs = {
    name: jax.ShapeDtypeStruct(
      jax.export.symbolic_shape(shape, scope=scope), dtype
    )
    for name, (dtype, shape) in sampler.INPUTS.items()
  }
  # The weights are arguments, since an artifact holds at most 2 GB.
  exported = jax.export.export(
    jax.jit(function.__call__), platforms=sampler.PLATFORMS
  )(shapes.abstract(function.weights), **inputs)
  (folder / 'sampler.jax').write_bytes(exported.serialize())
  safetensors_file.write_arrays(
    folder / 'weights.safetensors', function.weights, {}
  )
