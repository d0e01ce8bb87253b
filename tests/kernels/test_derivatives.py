"""Custom gradients and bounded loops, against JAX's own derivatives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats
from support.sweeps import sweep

from jaxlm.kernels.derivatives import bounded_loop, with_custom_gradient

X, W = floats(3), floats(3, 3, seed=1)


def plain(x, rest):
  return jnp.sin(rest['w'] @ x) * rest['n'], rest['n'] + 1


def backward(saved, cotangents):
  (x, rest), (dy, dn) = saved, cotangents
  assert dn.dtype == jax.dtypes.float0
  d = dy * jnp.cos(rest['w'] @ x) * rest['n']
  return d @ rest['w'], {'w': jnp.outer(d, x), 'n': None}


custom = with_custom_gradient(plain, lambda *a: (plain(*a), a), backward)


def powers(x, rest):
  """`plain`, with a loop to `rest['n']`, which is 2."""
  turn = lambda w, i, x: jnp.sin(w @ x) + i  # noqa: E731
  return bounded_loop(rest['n'] - 1, rest['n'] + 1, 4, turn, rest['w'], x), 0


def unrolled_powers(x, rest):
  return jnp.sin(rest['w'] @ (jnp.sin(rest['w'] @ x) + 1)) + 2, 0


def scanned(f):
  return lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), 0), x, length=2)[0]


def over_rows(f):
  """The columns of w are mapped, and w itself is not."""
  return lambda x, w: jax.vmap(f, (1, None))(w + x, w).sum(0)


WRAPPERS = {
  'eager': lambda f: f,
  'transformed': lambda f: over_rows(scanned(jax.checkpoint(jax.jit(f)))),
}


def derivatives(f, wrapper):
  step = WRAPPERS[wrapper](lambda x, w: f(x, {'w': w, 'n': jnp.int32(2)})[0])

  def loss(x, w):
    return (step(x, w) ** 2).sum()

  def each(*args):
    modes = jax.jacfwd, jax.jacrev
    first = [mode(loss, (0, 1))(*args) for mode in modes]
    return first, [a(b(loss, 1))(*args) for a in modes for b in modes]

  return (each if wrapper == 'eager' else jax.jit(each))(X, W)


@pytest.mark.parametrize('wrapper', sweep(WRAPPERS, 'transformed'))
def test_every_mode_passes_through_a_custom_gradient(wrapper):
  assert_close(derivatives(custom, wrapper), derivatives(plain, wrapper), 1e-4)


@pytest.mark.slow
def test_every_mode_passes_through_a_bounded_loop():
  expected = derivatives(unrolled_powers, 'transformed')
  assert_close(derivatives(powers, 'transformed'), expected, 1e-4)


def test_reverse_mode_uses_backward_and_never_traces_the_primal():
  calls = []

  def primal(x, others):
    calls.append('primal')
    return x * others[0]

  f = with_custom_gradient(
    primal, lambda x, others: (x * others[0], ()), lambda _, dy: (7 * dy, None)
  )
  assert jax.grad(f, (0, 1))(2.0, [3.0, 4.0]) == (7, [0, 0])
  assert not calls
  assert jax.jvp(lambda x: f(x, [3.0]), (2.0,), (1.0,)) == (6, 3)


def test_a_gradient_of_the_wrong_shape_is_refused():
  f = with_custom_gradient(jnp.sum, lambda x: (x.sum(), ()), lambda _, g: (g,))
  with pytest.raises(ValueError, match=r'shape \(\), but its argument'):
    jax.grad(f)(X)


@pytest.mark.parametrize('mode', [jax.jacfwd, jax.jacrev])
def test_derivatives_keep_the_precision_of_the_call(mode):
  def f(x):
    with jax.default_matmul_precision('tensorfloat32'):
      return powers(custom(x, {'w': W, 'n': 2})[0], {'w': W, 'n': 2})[0]

  traced = jax.jit(mode(f)).trace(X)
  text = traced.lower(lowering_platforms=('tpu',)).as_text()
  assert set(re.findall(r'precision = \[(\w+)', text)) == {'HIGH'}


def test_derivatives_export_with_a_symbolic_batch():
  def both(f):
    def loss(rows):
      ys = jax.vmap(lambda x: f(x, {'w': W, 'n': 2})[0])(rows)
      return (ys**2).sum()

    return jax.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (x,)))

  rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape('b, 3'), np.float32)
  exported = jax.export.export(both(custom))(rows)
  assert_close(exported.call(W), both(plain)(W))
