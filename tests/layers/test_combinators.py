import jax
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, floats, ready

from jaxlm import layers as tl


def random_program(rng, depth):
  """A layer, and the same as (n_in, a function on Python lists)."""
  kind = rng.integers(3, 6) if depth and rng.random() < 0.7 else rng.integers(3)
  if kind == 0:
    indices = rng.integers(3, size=rng.integers(1, 4)).tolist()
    return tl.Select(indices, 3), 3, lambda xs: [xs[i] for i in indices]
  if kind == 1:
    return tl.SubtractTop(), 2, lambda xs: [xs[1] - xs[0]]
  if kind == 2:
    return tl.Dup(), 1, lambda xs: xs * 2
  layers, n_ins, fs = zip(
    *(random_program(rng, depth - 1) for _ in range(3)), strict=True
  )
  parts = list(zip(n_ins, fs, strict=True))
  if kind == 3:
    return (
      tl.Branch(*layers),
      max(n_ins),
      lambda xs: [y for n, f in parts for y in f(xs[:n])],
    )
  if kind == 4:

    def parallel(xs):
      items = iter(xs)
      return [y for n, f in parts for y in f([next(items) for _ in range(n)])]

    return tl.Parallel(*layers), sum(n_ins), parallel

  def serial(xs):
    for n, f in parts:
      if len(xs) < n:
        return None
      xs = f(xs[:n]) + xs[n:]
    return xs

  n_in = next(n for n in range(1, 999) if serial([0] * n))
  return tl.Serial(list(layers)), n_in, serial


@pytest.mark.parametrize('seed', range(30))
def test_random_stack_programs(seed):
  rng = np.random.default_rng(seed)
  layer, n_in, reference = random_program(rng, 3)
  inputs = rng.integers(1000, size=n_in).tolist()
  expected = reference(inputs)
  assert (layer.n_in, layer.n_out) == (n_in, len(expected))
  assert (
    jax.tree.leaves(layer(tuple(inputs) if n_in > 1 else inputs[0])) == expected
  )


def test_small_cases():
  a, b = floats(2, 4), floats(2, 4, seed=1)
  assert tl.Serial()(a) is a
  assert tl.Drop()(a) == ()
  assert_same(tl.Serial(tl.Drop(), tl.Negate())((a, b)), -b)
  assert_same(tl.Serial(tl.Negate())((a, b)), (-a, b))
  assert_same(tl.Concatenate(axis=0)((a, b)), np.vstack([a, b]))
  assert_same(tl.Split()(a), (a[:, :2], a[:, 2:]))
  assert_same(tl.Residual(tl.Swap())((a, b)), (a + b, a))


@pytest.mark.parametrize(
  'build',
  [
    lambda: tl.Fn('f', lambda x, y=1: x),
    lambda: tl.Fn('f', lambda *xs: xs),
    lambda: tl.Parallel(tl.Relu()),
    lambda: tl.Select([2], n_in=2),
    lambda: tl.Serial(tl.Relu),
  ],
)
def test_malformed_combinators_are_refused(build):
  with pytest.raises((ValueError, TypeError)):
    build()


def test_cache_runs_once():
  layer = tl.Cache(tl.Negate())
  fresh = layer.state
  assert [layer(1), layer(2)] == [-1, -1]
  layer.state = fresh
  assert layer(2) == -2


@pytest.mark.parametrize('size', [0, 2, 4])
def test_chunk_keeps_values_and_gradients(size):
  x = floats(6, 5, 4)
  inner = ready(tl.CausalAttention(4), x)
  context = tl.Context(valid=floats(6, 5) > -0.5)

  def loss_and_gradient(layer):
    def loss(weights):
      return context.mask(
        layer.pure_fn(x, weights, (), None, context=context)[0]
      ).sum()

    return jax.jit(jax.value_and_grad(loss))(layer.weights)

  assert_close(
    loss_and_gradient(tl.Chunk(inner, size)), loss_and_gradient(inner)
  )


def test_chunk_really_splits_and_can_refuse():
  centre = tl.Fn('Centre', lambda x: x - x.mean())
  assert_same(tl.Chunk(centre, 2)(np.arange(4.0)), np.array([-0.5, 0.5] * 2))
  with pytest.raises(tl.LayerError, match='does not divide'):
    tl.Chunk(centre, 3, pass_unchunkable=False)(np.arange(4.0))


def test_accelerate_compiles_once_and_spreads_the_batch(compilations):
  x, dense = floats(8, 3), tl.Dense(2)
  model = ready(tl.Accelerate(dense), x)
  assert len(model(x).sharding.device_set) == jax.device_count()
  assert_close(model(x[:3]), dense(x[:3]))
  dense.weights = (np.zeros((3, 2), 'f'), np.ones(2, 'f'))
  compilations.clear()
  assert_same(model(x), np.ones((8, 2)))
  assert not compilations
