"""Trax's names for JAX's functions. New code can call JAX itself."""

import contextlib
import enum
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import gin
import jax
from jax import (
  Array,
  eval_shape,
  grad,
  jit,
  local_device_count,
  numpy,
  pmap,
  remat,
  value_and_grad,
  vjp,
  vmap,
)
from jax.lax import (
  cond,
  dynamic_slice,
  dynamic_slice_in_dim,
  dynamic_update_slice,
  dynamic_update_slice_in_dim,
  fori_loop,
  lt,
  map,
  psum,
  scan,
  sort_key_val,
  stop_gradient,
  top_k,
)
from jax.nn import logsumexp, sigmoid
from jax.scipy.special import erf, expit

from jaxlm import aliases, shapes
from jaxlm.shapes import Tree

device_count = global_device_count = jax.device_count
nested_map_multiarg = jax.tree.map
tree_flatten = tree_leaves = jax.tree.leaves
random = types.SimpleNamespace(
  **{k: v for k, v in vars(jax.random).items() if not k.startswith('_')},
  get_prng=jax.random.PRNGKey,
)


class Backend(enum.Enum):
  """Trax's backends, of which only JAX is supported."""

  JAX = 'jax'
  TFNP = 'tensorflow-numpy'
  NUMPY = 'numpy'


@gin.configurable(module='jaxlm.fastmath.ops')
def backend(name: str | Backend | None = 'jax') -> dict[str, Any]:
  """Returns Trax's description of the JAX backend, and raises for any other."""
  if (chosen := Backend(name or 'jax')) is not Backend.JAX:
    remedy = (
      'To use a model in TensorFlow, see `jaxlm export --format savedmodel` '
      'and jaxlm.export.to_tensorflow.'
      if chosen is Backend.TFNP
      else 'To run one operation at a time, use jax.disable_jit().'
    )
    raise ValueError(f'jaxlm runs on JAX, not on {chosen.value}. {remedy}')
  return {'name': 'jax', 'np': numpy}


def set_backend(name: str | Backend | None) -> None:
  """Does nothing for JAX, and raises for any other backend."""
  backend(name)


def use_backend(name: str | Backend) -> contextlib.nullcontext[None]:
  """A context that does nothing for JAX, and raises for any other backend."""
  backend(name)
  return contextlib.nullcontext()


def backend_name() -> str:
  """Returns 'jax'."""
  return backend()['name']


def is_backend(name: str | Backend) -> bool:
  """Whether `name` is the backend in use, which is always JAX."""
  return Backend(name) is Backend.JAX


def disable_jit() -> None:
  """Makes JAX run one operation at a time from now on, for debugging."""
  jax.config.update('jax_disable_jit', True)


def abstract_eval(f: Callable[..., Tree]) -> Callable[..., Tree]:
  """A function from the signatures of `f`'s arguments to its result's."""

  def infer(*args: Tree, **kwargs: Tree) -> Tree:
    args, kwargs = shapes.abstract((args, kwargs))
    return shapes.signature(eval_shape(f, *args, **kwargs))

  return infer


def custom_vjp(
  f: Any, f_fwd: Any, f_bwd: Any, nondiff_argnums: Sequence[int] = ()
) -> Any:
  """Returns `f` with a gradient of your own, as `jax.custom_vjp` defines it.

  As in Trax, `f_bwd` returns an entry even for each of `nondiff_argnums`.
  """
  function = jax.custom_vjp(f)
  function.defvjp(f_fwd, f_bwd)
  return function


def _indexed(method: str) -> Callable[[Any, Any, Any], Array]:
  return lambda x, idx, y: getattr(numpy.asarray(x).at[idx], method)(y)


index_update, index_add, index_min, index_max = (
  _indexed(method) for method in ('set', 'add', 'min', 'max')
)


def nested_map(f: Callable[[Any], Any], obj: Tree) -> Tree:
  """Applies `f` to each leaf of a pytree."""
  return jax.tree.map(f, obj)


def nested_stack(objs: Sequence[Tree], axis: int = 0) -> Tree:
  """Stacks the matching leaves of several pytrees along a new axis."""
  return jax.tree.map(lambda *xs: numpy.stack(xs, axis), *objs)


def tree_unflatten(flat: Sequence[Any], tree: Tree) -> tuple[Tree, Any]:
  """Fills `tree` from the start of `flat`, and also returns the rest."""
  n = len(tree_leaves(tree))
  return jax.tree.unflatten(jax.tree.structure(tree), flat[:n]), flat[n:]


sys.modules[f'{__name__}.numpy'] = numpy
aliases.add(__name__, 'ops')
