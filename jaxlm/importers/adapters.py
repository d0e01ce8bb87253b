"""Merging an adapter into its base, and checking that it is the right base."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import xxhash

from jaxlm.checkpoints import Saved, Stored
from jaxlm.core import tree
from jaxlm.importers.source import Adapter, Holding, Source
from jaxlm.kernels import int8
from jaxlm.transforms import lora


def arrays(saved: Saved) -> dict[str, Any]:
  """A checkpoint's weights on the host. Any that are `Stored` stay so."""
  if isinstance(saved.weights, list):
    raise ValueError(
      "This run needs first weights that have names, and Trax's have none. "
      'Run `jaxlm convert` on it first.'
    )
  if saved.fetch is None:
    return saved.weights
  return saved.fetch(saved.weights)[0]


def _floats(weight: Any, dtype: Any = np.float32) -> np.ndarray:
  is_lazy = isinstance(weight, Stored)
  return weight.read(dtype) if is_lazy else np.asarray(weight, dtype)


def checksum(source: Source) -> str:
  """Of every weight in float32, so that it does not depend on the format."""
  digest = xxhash.xxh3_64()
  for part in _checked_parts(source):
    digest.update(part)
  return digest.hexdigest()


def _checked_parts(source: Source) -> Iterator[Any]:
  if source.adapter is None:
    weights = arrays(source.read())
  else:  # Merged weights are rounded differently from machine to machine.
    adapter = source.adapter()
    weights = dict(adapter.weights)
    facts = checksum(adapter.base), adapter.scale, adapter.held
    yield json.dumps(facts, sort_keys=True).encode()
  for name in sorted(weights):
    yield f'{name}{tuple(weights[name].shape)}'.encode()
    yield _floats(weights[name]).ravel().view(np.uint8)


def narrowed(weight: Any, holding: Holding | None) -> Any:
  """A base's weight as a run holds it: in float32, in bfloat16 or in 8 bits."""
  if holding is None or holding == 'bfloat16':
    return _floats(weight, jnp.bfloat16 if holding else np.float32)
  return int8.quantize(_floats(weight), tuple(holding))


def merged(adapter: Adapter) -> dict[str, Any]:
  """The weights of the model that an adapter makes of its base, by name.

  They are lazy, so that one matrix at a time is in memory twice.
  """
  base, own = arrays(adapter.base.read()), adapter.weights
  _require_fit(base, own)

  def lazy(name: str) -> Stored:
    def rows(start: int, end: int) -> np.ndarray:
      held = narrowed(own.get(name, base[name]), adapter.held.get(name))
      weight = _floats(int8.dequantize(held))
      if name + lora.A in own:
        a, b = (_floats(own[name + x]) for x in (lora.A, lora.B))
        weight = weight + adapter.scale * a @ b
      return weight[start:end]

    return Stored(base[name].shape, np.dtype('float32'), rows, by_rows=False)

  changed = (x for x in base if x + lora.A in own or x in adapter.held)
  whole = {name: own[name] for name in own if name in base}
  return base | whole | {name: lazy(name) for name in changed}


def _require_fit(base: Mapping[str, Any], own: Mapping[str, Any]) -> None:
  matrices = (x.removesuffix(lora.A).removesuffix(lora.B) for x in own)
  if extra := [name for name in dict.fromkeys(matrices) if name not in base]:
    raise ValueError(f"The adapter's base has no {tree.some(extra)}.")
