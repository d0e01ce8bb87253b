"""Which of XLA's options a program gets."""

import jax
import pytest

from jaxlm import costs, sharding
from jaxlm.kernels import hardware

OVERLAP = 'xla_gpu_enable_latency_hiding_scheduler'


def options(mesh, **more):
  h100s = sharding.abstract_mesh(mesh, costs.DEVICES['h100'].abstract)
  return hardware.compiler_options(h100s, **more)


def test_options_go_by_the_programs_devices(monkeypatch):
  monkeypatch.delenv('XLA_FLAGS', raising=False)
  assert OVERLAP in options('fsdp=2')
  assert OVERLAP not in options('data=1')
  assert all(name.startswith('xla_gpu') for name in options('fsdp=2'))
  assert options('data=1', deterministic=True)['xla_gpu_autotune_level'] == 0
  own = hardware.compiler_options(sharding.make_mesh('data=2'), True)
  assert own == hardware.compiler_options() == hardware.OPTIONS['cpu']


def test_xla_flags_have_the_last_word(monkeypatch):
  monkeypatch.setenv('XLA_FLAGS', f'--xla_dump_to=a --{OVERLAP}=false')
  assert OVERLAP not in options('fsdp=2')


@pytest.mark.parametrize('kind', hardware.OPTIONS)
def test_this_jax_knows_every_option(kind):
  jax.jit(abs, compiler_options=hardware.OPTIONS[kind]).lower(1.0).compile()
