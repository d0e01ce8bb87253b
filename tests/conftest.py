"""Sets JAX up for many small programs, and fails unexpected skips in CI."""

import contextlib
import gc
import os
import pathlib

os.environ['NO_GCE_CHECK'] = 'true'
# Test processes share one GPU.
os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'
# The suite's time goes into compiling small programs, not into running them.
# The second flag halves it on JAX 0.10, and later versions ignore it. The
# third spares a GPU from timing kernels.
os.environ.setdefault(
  'XLA_FLAGS',
  '--xla_backend_optimization_level=0 '
  '--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true '
  '--xla_gpu_autotune_level=0',
)
# Workers and their subprocesses share one cache. JAX checks an entry when it
# reads it, and compiles again if another process has written only a part.
os.environ.setdefault(
  'JAX_COMPILATION_CACHE_DIR',
  str(pathlib.Path(__file__).parents[1] / '.jax_cache'),
)
os.environ['JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS'] = '0'

import gin
import jax
import pytest

pytest.register_assert_rewrite('support')
jax.config.update('jax_num_cpu_devices', 8)
jax.config.update('jax_default_matmul_precision', 'highest')
# Tracing makes many objects and little garbage.
gc.set_threshold(50_000)

from support import skips  # noqa: E402


def pytest_addoption(parser):
  parser.addoption(
    '--strict-skips',
    action='store_true',
    help='Fail a test that is skipped for a reason not in support/skips.py.',
  )


def _fail_unexpected_skip(report, config):
  is_skip = report.skipped and not hasattr(report, 'wasxfail')
  if is_skip and config.getoption('strict_skips'):
    reason = report.longrepr[-1].removeprefix('Skipped: ')
    if reason not in skips.EXPECTED:
      report.outcome, report.longrepr = 'failed', f'Unexpected skip: {reason}'
  return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
  return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
  return _fail_unexpected_skip((yield), collector.config)


@pytest.fixture(autouse=True)
def _fresh_gin():
  yield
  gin.clear_config()


@contextlib.contextmanager
def _record_compilations():
  events = []

  def listen(event, seconds, **details):
    if event.endswith('backend_compile_duration'):
      events.append(details.get('fun_name'))

  jax.monitoring.register_event_duration_secs_listener(listen)
  yield events
  jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compilations():
  """A list that grows whenever a program is compiled or read from the cache."""
  with _record_compilations() as events:
    yield events


@pytest.fixture(autouse=True, scope='session')
def _loaded_programs():
  with _record_compilations() as events:
    yield events


@pytest.fixture(autouse=True)
def _unload_programs(_loaded_programs):
  """Each takes some ten memory maps, and Linux allows a process 65,530."""
  if len(_loaded_programs) > 2000:
    _loaded_programs.clear()
    jax.clear_caches()
    gc.collect()
