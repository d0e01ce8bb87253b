"""Mixtures of experts, against running every expert on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.sweeps import sweep
from support.training import KEY, LOSS, three_steps
from support.zoo import decoder

from jaxlm import costs, optimizers
from jaxlm import layers as tl

pytestmark = pytest.mark.accelerator
GROUPED = dict(
  scores='sigmoid', scale=2.5, n_groups=4, top_groups=2, balance_bias=True
)


def mixture(d_shared=0, gated=True, d_ff=5, **routing):
  router = functools.partial(tl.Router, **routing)
  return tl.MixtureOfExperts(6, d_ff, 12, 3, d_shared, router, gated=gated)


def short_names(layer):
  return {k.partition('.')[2]: w for k, w in tl.named(layer).items()}


def dense_gates(
  w, x, scores='softmax', normalize=True, scale=1, n_groups=1, top_groups=1, **_
):
  """[batch, length, experts], which is 0 for all but three."""
  p = getattr(jax.nn, scores)(x @ w['Router.kernel'])
  rank = (p + w.get('Router.bias', 0)).reshape(*p.shape[:2], n_groups, -1)
  of_group = jnp.sort(rank)[..., -2:].sum(-1)
  is_out = of_group < jnp.sort(of_group)[..., -top_groups, None]
  rank = jnp.where(is_out[..., None], -jnp.inf, rank).reshape(p.shape)
  gates = p * (rank >= jnp.sort(rank)[..., -3, None])
  return scale * gates / (gates.sum(-1, keepdims=True) if normalize else 1)


def dense(w, x, **routing):
  hidden = jnp.einsum('bld,edf->blef', x, w['Experts.up'])
  if 'Experts.gate' in w:
    hidden *= jax.nn.silu(jnp.einsum('bld,edf->blef', x, w['Experts.gate']))
  else:
    hidden = jax.nn.silu(hidden)
  y = jnp.einsum(
    'ble,blef,efd->bld', dense_gates(w, x, **routing), hidden, w['Experts.down']
  )
  if 'shared.up.kernel' in w:
    hidden = jax.nn.silu(x @ w['shared.gate.kernel']) * (
      x @ w['shared.up.kernel']
    )
    y += hidden @ w['shared.down.kernel']
  return y


def check(layer, x, **routing):
  """Compares outputs and gradients, and returns the weights' by name."""
  named, layout = short_names(layer), jax.tree.structure(layer.weights)
  dy = floats(*x.shape, seed=4) / 10

  def own(w, x):
    weights = jax.tree.unflatten(layout, [w[name] for name in named])
    return layer.pure_fn(x, weights, layer.state, None)[0]

  @functools.partial(jax.jit, static_argnums=0)
  def run(f):
    y, pullback = jax.vjp(f, named, x)
    return y, *pullback(dy)

  actual = run(own)
  assert_close(actual, run(functools.partial(dense, **routing)))
  return actual[1]


@pytest.mark.parametrize(
  ('shape', 'options', 'routing'),
  [
    ((3, 37), dict(d_shared=7), GROUPED),
    ((1, 1), dict(d_ff=8), dict(normalize=False)),
    pytest.param((2, 700), dict(gated=False), {}, marks=pytest.mark.slow),
  ],
)
def test_outputs_and_gradients(shape, options, routing):
  x = floats(*shape, 6)
  check(ready(mixture(**options, **routing), x), x, **routing)


def test_no_token_is_dropped_when_all_choose_the_same_experts():
  x = floats(3, 37, 6)
  layer = ready(mixture(balance_bias=True), x)
  favour = np.float32(np.isin(range(12), [2, 3, 11])) * 9
  layer.weights = jax.tree.map(
    lambda w: favour if w.ndim == 1 else w, layer.weights
  )
  grads = check(layer, x)['Experts.down']
  assert np.flatnonzero(abs(grads).sum((1, 2))).tolist() == [2, 3, 11]
  values = layer.apply(x, layer.weights, layer.state).aux.values()
  assert_close(
    [values['experts/largest_load'], values['experts/unused']], [4, 0.75]
  )


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
  x, dx = floats(2, 20, 6), floats(2, 20, 6, seed=3)
  layer = ready(mixture(), x)

  def own(x):
    return layer.pure_fn(x, layer.weights, layer.state, None)[0]

  @functools.partial(jax.jit, static_argnums=0)
  def run(f):
    grad = jax.grad(lambda x: jnp.sin(f(x)).sum() / 10)
    return (
      jax.jvp(f, [x], [dx]),
      jax.jvp(grad, [x], [dx]),
      jax.grad(lambda x: (grad(x) * dx).sum())(x),
    )

  assert_close(run(own), run(functools.partial(dense, short_names(layer))))


@pytest.mark.slow
def test_the_added_losses_count_each_rows_real_tokens():
  x, lengths = floats(2, 20, 6), (20, 7)
  layer = ready(mixture(balance_loss=0.5, z_loss=0.1), x)
  context = tl.Context(counted=np.arange(20) < np.c_[list(lengths)])
  values = layer.apply(
    x, layer.weights, layer.state, context=context
  ).aux.values()
  w, balance, z = short_names(layer), [], []
  for row, n in zip(x, lengths, strict=True):
    logits = row[:n] @ w['Router.kernel']
    shares = (dense_gates(w, row[None, :n])[0] > 0).mean(0) / 3
    balance += list(12 * jax.nn.softmax(logits) @ shares)
    z += list(jax.nn.logsumexp(logits, -1) ** 2)
  assert_close(values['experts/balance'], 0.5 * np.mean(balance))
  assert_close(values['experts/z'], 0.1 * np.mean(z))


@pytest.mark.slow
def test_the_bias_alone_evens_the_loads():
  x = floats(8, 64, 6) + 2  # A common direction, which some experts favour.
  layer = ready(mixture(scores='sigmoid', balance_loss=0, balance_bias=True), x)
  model = tl.Serial(layer, tl.Fn('Nothing', lambda y: 0 * y.sum()))
  trainer = optimizers.Trainer(
    model, optimizers.Adam(0.01), 1, trainable='*.bias'
  )

  def largest_load():
    aux = layer.apply(x, layer.weights, layer.state).aux
    return aux.values()['experts/largest_load']

  assert largest_load() > 3
  for step in range(300):
    trainer.one_step(x, KEY, step)
  assert largest_load() < 1.2


sparse_lm = functools.partial(
  decoder,
  n_layers=2,
  feed_forward=functools.partial(
    tl.MixtureOfExperts,
    router=functools.partial(tl.Router, **GROUPED, z_loss=0.01),
  ),
)
WAYS = {
  'data=2,expert=4': {},
  'fsdp=2,expert=2,model=2': dict(scan=True),
  'sequence=2,expert=4': dict(remat='full'),
  'data=2': dict(n_microbatches=2),
}


@functools.cache
def on_one_device():
  return three_steps(sparse_lm, 'data=1')


@pytest.mark.slow
@pytest.mark.parametrize('mesh', sweep(WAYS, *WAYS))
def test_meshes_and_microbatches_train_as_one_device_does(mesh):
  if jax.device_count() < 8:
    pytest.skip('It needs 8 devices.')
  assert_close(three_steps(sparse_lm, mesh, **WAYS[mesh]), on_one_device())


def test_flops_follow_the_experts_that_are_chosen():
  def flops(n_experts, top_k):
    layer = tl.MixtureOfExperts(8, 16, n_experts, top_k)
    model = tl.Serial(tl.Embedding(11, 8), layer, tl.Dense(11), LOSS())
    batch = ids(2, 5), ids(2, 5), np.ones((2, 5), 'f')
    return costs.training_flops(ready(model, batch), batch) / (6 * 10)

  assert flops(4, 2) == 8 * 4 + 2 * 3 * 8 * 16 + 8 * 11
  assert flops(32, 1) == 8 * 32 + 3 * 8 * 16 + 8 * 11


@pytest.mark.parametrize(
  ('options', 'message'),
  [
    (dict(top_k=9), 'top_k must be from 1 to 8'),
    (dict(top_k=3, n_groups=4), 'top_k must be from 1 to 2'),
    (dict(top_k=1, n_groups=3), 'n_groups=3'),
    (dict(top_k=1, top_groups=2), 'top_groups'),
    (dict(top_k=1, scores='relu'), 'softmax'),
  ],
)
def test_impossible_routing_is_refused(options, message):
  with pytest.raises(ValueError, match=message):
    tl.Router(8, **options)
