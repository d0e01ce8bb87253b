import os

os.environ['NO_GCE_CHECK'] = 'true'
# Test processes share one GPU.
os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'
# The suite's time goes into compiling small programs, not into running them.
os.environ.setdefault('XLA_FLAGS', '--xla_backend_optimization_level=0')

import gin
import jax
import pytest

pytest.register_assert_rewrite('support')
jax.config.update('jax_num_cpu_devices', 8)
jax.config.update('jax_default_matmul_precision', 'highest')


@pytest.fixture(autouse=True)
def _fresh_gin():
  yield
  gin.clear_config()


@pytest.fixture
def compilations():
  """A list that grows by one whenever XLA compiles a program."""
  events = []

  def listen(event, seconds, **details):
    if event.endswith('backend_compile_duration'):
      events.append(details.get('fun_name'))

  jax.monitoring.register_event_duration_secs_listener(listen)
  yield events
  jax.monitoring.unregister_event_duration_listener(listen)
