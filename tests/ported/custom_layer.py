"""A layer with weights and state, called directly and under `jit`."""

import common
import numpy as np
from trax import fastmath, shapes
from trax import layers as tl
from trax.fastmath import numpy as jnp
from trax.layers import base, core


class Centred(base.Layer):
  def __init__(self, momentum=0.5):
    super().__init__(name='Centred')
    self._momentum = momentum

  def init_weights_and_state(self, input_signature):
    width = input_signature.shape[-1]
    self.weights = fastmath.random.normal(self.rng, (width,))
    self.state = jnp.zeros(width), jnp.zeros(())

  def forward(self, x):
    mean, n_calls = self.state
    self.state = mean + self._momentum * (x.mean(axis=0) - mean), n_calls + 1
    return (x - mean) * self.weights


x = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
with fastmath.use_backend(fastmath.Backend.JAX):
  model = tl.Serial(core.Dense(5), Centred(), tl.Tanh())
  common.seed_weights(model, x)
outputs = [model(x) for _ in range(3)]
model.save_to_file('model.pkl.gz', input_signature=shapes.signature(x))
again = tl.Serial(core.Dense(5), Centred(), tl.Tanh())
again.init_from_file('model.pkl.gz')
pure = fastmath.jit(again.pure_fn)
y, state = pure(x, again.weights, again.state, fastmath.random.get_prng(0))
common.report(
  outputs=outputs,
  compiled=y,
  state=np.append(*state[1]),
  indexed=fastmath.index_add(jnp.ones(3), 1, 2.0),
  doubled=fastmath.nested_map(lambda a: 2 * a, (1, 2)),
  has_devices=fastmath.global_device_count() >= fastmath.local_device_count(),
)
